//! The cases of convolutions, poolings, attention and rotations, each against its decomposition.

use super::{
    harness::{Harness, Match},
    operand::Values,
};
use crate::{
    base::{DType, Pairs, Shape},
    blob::View,
    expr::{Attend, Expr, Pool, Slide, assign, update, update_all},
};

/// A layer's input `[n, channels, height, width]`, then its outputs and its groups.
type Sizes = ([usize; 4], [usize; 2]);

pub fn check(harness: &mut Harness) {
    for _ in 0..70 {
        let dice = &mut harness.dice;
        let groups = dice.pick(&[1, 1, 1, 2, 3, 17]);
        let [each, outputs] =
            [(); 2].map(|()| if groups == 17 { 1 } else { dice.pick(&[1, 2, 3, 8, 17]) });
        let image = [1 + dice.below(3), each * groups, dice.pick(&[1, 5, 8]), 5 + dice.below(9)];
        let mut pair = |choices: &[usize]| [(); 2].map(|()| dice.pick(choices));
        let [size, stride, dilation] = [&[1, 2, 3][..], &[1, 1, 2, 3], &[1, 1, 2]].map(&mut pair);
        let (before, after) = (pair(&[0, 1, 3]), pair(&[0, 2]));
        let before = [if image[2] == 1 { 4 } else { before[0] }, before[1]];
        let slide =
            Slide::new().stride(stride).dilation(dilation).padding(before).padding_after(after);
        convolution(harness, (image, [outputs * groups, groups]), size, slide);
        let pool =
            Pool::new(size).stride(stride).dilation(dilation).padding(size.map(|taps| taps / 2));
        pooling(harness, [image[0], image[1], image[2].max(3), image[3]], pool);
    }
    // Those with a method of their own, and with several blocks of it.
    for (sizes, size, padding) in [
        (([2, 16, 7, 7], [32, 1]), 3, 1),
        (([1, 32, 19, 18], [16, 1]), 3, 0),
        (([9, 16, 3, 4], [16, 1]), 3, 2),
        (([1, 304, 3, 3], [16, 1]), 3, 2),
        (([1, 16, 3, 3], [272, 1]), 3, 2),
        (([1, 40, 3, 3], [300, 1]), 3, 1),
        (([2, 300, 4, 5], [70, 1]), 1, 0),
        (([3, 3, 30, 31], [7, 1]), 5, 2),
        (([3, 20, 30, 31], [20, 20]), 3, 1),
    ] {
        convolution(harness, sizes, [size; 2], Slide::new().padding(padding));
    }
    for _ in 0..40 {
        let [queries, keys] = [(); 2].map(|()| harness.dice.pick(&[1, 2, 5, 16, 25, 49, 65]));
        let widths = [(); 2].map(|()| harness.dice.pick(&[1, 3, 8, 16, 17, 32]));
        attention(harness, [queries, keys], widths);
        rotary(harness);
    }
    for (lengths, widths) in
        [([400, 200], [4, 3]), ([130, 260], [8, 8]), ([2, 400], [16, 16]), ([7, 9], [70, 130])]
    {
        attention(harness, lengths, widths);
    }
}

/// The gradient of `x` where that of `y` is `dy`, which the kernel gets as it lies in memory.
fn pulled_back<'a, const N: usize>(
    y: Expr<'a>,
    dy: &View<'a>,
    xs: [&View<'a>; N],
) -> [Expr<'a>; N] {
    let loss = y.clone().sum(..).with_grad([y], |_| [dy.clone().expr()]);
    xs.map(|x| loss.grad(x.clone()))
}

/// The operands are small whole numbers, so any order of summation is exact, and so are Winograd's mixes.
fn convolution(
    harness: &mut Harness,
    (image, [outputs, groups]): Sizes,
    [height, width]: [usize; 2],
    slide: Slide,
) {
    let (dtype, slide) = (harness.dice.float_dtype(), slide.groups(groups));
    let weights = [outputs, image[1] / groups, height, width];
    let [x, w] = [image, weights].map(|shape| harness.input(shape, dtype, Values::SMALL));
    let blank = |shape| Expr::from(0.0).broadcast(shape);
    let shape = blank(image).conv(blank(weights), slide).shape().expect("the window fits");
    let (dy, bias) = (
        harness.input(&shape, dtype, Values::SMALL),
        harness.input([outputs, 1, 1], dtype, Values::SMALL),
    );
    let [y, dx, dw] = [shape, image.into(), weights.into()]
        .map(|shape| harness.output(shape, dtype, Values::SMALL));
    let name = format!("with {slide:?}");
    harness.case(format!("conv {name}"), Match::Exact, [&x, &w], [&y], |[x, w], [y]| {
        assign(y, x.conv(w, slide))
    });
    harness.case(
        format!("conv and a tail {name}"),
        Match::Exact,
        [&x, &w, &bias],
        [&y],
        |[x, w, bias], [y]| update(y, |y| (x.conv(w, slide) + bias).relu() - y),
    );
    harness.case(
        format!("conv_transpose {name}"),
        Match::Exact,
        [&x, &w, &dy],
        [&dx],
        |[x, w, dy], [dx]| {
            let [gradient] = pulled_back(x.conv(w, slide), dy, [x]);
            update(dx, |old| gradient * 2 + old * x)
        },
    );
    harness.case(
        format!("conv's weights {name}"),
        Match::Exact,
        [&x, &w, &dy],
        [&dw],
        |[x, w, dy], [dw]| {
            let [gradient] = pulled_back(x.conv(w, slide), dy, [w]);
            assign(dw, gradient)
        },
    );
}

fn pooling(harness: &mut Harness, image: [usize; 4], pool: Pool) {
    let (dtype, values) =
        (harness.dice.float_dtype(), harness.dice.pick(&[Values::SMALL, Values::Special]));
    let pool = if harness.dice.below(2) == 0 { pool } else { pool.ceil() };
    let shape =
        Expr::from(0.0).broadcast(image).max_pool(pool.clone()).shape().expect("the window fits");
    let (x, dy) =
        (harness.input(image, dtype, values), harness.input(&shape, dtype, Values::SMALL));
    let [y, dx] = [shape, image.into()].map(|shape| harness.output(shape, dtype, Values::SMALL));
    harness.case(format!("max_pool with {pool:?}"), Match::Exact, [&x], [&y], |[x], [y]| {
        update(y, |y| x.max_pool(pool.clone()).minimum(y + 2))
    });
    harness.case(
        format!("its gradient with {pool:?}"),
        Match::Exact,
        [&x, &dy],
        [&dx],
        |[x, dy], [dx]| {
            let [gradient] = pulled_back(x.max_pool(pool.clone()), dy, [x]);
            assign(dx, gradient)
        },
    );
}

fn attention(harness: &mut Harness, [queries, keys]: [usize; 2], [width, value_width]: [usize; 2]) {
    let (dtype, n) = (harness.dice.float_dtype(), 1 + harness.dice.below(2));
    let [heads, key_heads] = harness.dice.pick(&[[1, 1], [2, 2], [4, 2], [3, 1]]);
    let shapes = [
        [n, heads, queries, width],
        [n, key_heads, keys, width],
        [n, key_heads, keys, value_width],
        [n, heads, queries, value_width],
    ];
    let [q, k, v, dy] = shapes.map(|shape| harness.input(shape, dtype, Values::Moderate));
    let [dq, dk, dv, y] = shapes.map(|shape| harness.output(shape, dtype, Values::SMALL));
    let (mask_shape, mask_dtype) = (
        harness.dice.pick(&[[n, 1, 1, keys], [1, heads, queries, keys]]),
        harness.dice.pick(&[DType::Bool, dtype]),
    );
    let (mask, kind) =
        (harness.input(mask_shape, mask_dtype, Values::Whole(0, 2)), harness.dice.below(4));
    let name = format!("attention, causal {}, masked {}", kind & 1 == 1, kind > 1);
    harness.case(
        name,
        Match::Close,
        [&q, &k, &v, &dy, &mask],
        [&y, &dq, &dk, &dv],
        |[q, k, v, dy, mask], outputs| {
            let how = Attend::new().scale(0.25 / width as f64);
            let how = if kind & 1 == 1 { how.causal() } else { how };
            let y = q.attention(k, v, if kind > 1 { how.mask(mask) } else { how });
            // At about 1, the errors of these long sums are within a few roundings.
            let [dq, dk, dv] = pulled_back(y.clone(), dy, [q, k, v]).map(|it| it / 16);
            update_all(outputs.each_mut(), |_| [y, dq, dk, dv])
        },
    );
}

fn rotary(harness: &mut Harness) {
    let (dtype, pairs) =
        (harness.dice.float_dtype(), harness.dice.pick(&[Pairs::Halves, Pairs::Neighbours]));
    let (outer, half) = (harness.dice.shape(0..=3, &[1, 3, 40]), harness.dice.pick(&[1, 3, 8, 33]));
    let shape = Shape::of(outer.iter().copied().chain([2 * half]));
    let angles = harness.input([outer.last().copied().unwrap_or(1), half], dtype, Values::Moderate);
    let (x, y) = (
        harness.input(&shape, dtype, Values::Moderate),
        harness.output(&shape, dtype, Values::SMALL),
    );
    harness.case("rotary", Match::Close, [&x, &angles], [&y], |[x, angles], [y]| {
        assign(y, x.rotary(pairs, if outer.is_empty() { angles.flatten(0) } else { angles.into() }))
    });
}
