//! Convolutions and max pooling. Their decompositions copy out all im2col patches.

use super::{Scatter, first, one, pulled_back};
use crate::{
    base::{Bounds, Combine, Convolution, DType, Result, Shape, Track, Window, keepdims},
    expr::{
        Expr, Pool, Slide, assign,
        compose::positions,
        concat,
        grad::Backward,
        graph::{Definition, Flow},
        update,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Images, Primitive, Programs, Spec, Traits, exactly, require},
};

/// One of the three variants of a convolution: forward, transposed, or the gradient of the weights. The gradients of
/// each variant are the other two.
///
/// The two inputs are floats of one dtype, except that bf16 may be mixed with `f32` if the call's precision allows
/// bf16. All operands have rank 4, and none is empty. The forward and transposed variants may have an epilogue, like a
/// [`Matmul`](crate::kernels::op::Matmul).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Convolve {
    /// The variant, which decides what the inputs and the output are.
    pub form: Convolution,
    /// The sliding window, whose size equals the weights' last two axes.
    pub window: Window,
    /// The number of groups, which divides the numbers of input and output channels.
    pub groups: usize,
    /// The output's height and width.
    pub size: [usize; 2],
}

impl Primitive for Convolve {
    fn name(&self) -> &'static str {
        match self.form {
            Convolution::Forward => "conv",
            Convolution::Transposed => "conv_transpose",
            Convolution::Weights => "conv_weights",
        }
    }

    fn traits(&self) -> Traits {
        let factors = if self.groups == 1 { 2 } else { 0 };
        let traits = Traits { shared: 2, rounds_inputs: true, factors, ..SLIDES };
        match self.form {
            Convolution::Weights => {
                Traits { programs: Programs::None, images: Images::Reads, ..traits }
            }
            _ => traits,
        }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([a, b], groups) = (exactly(inputs)?, self.groups);
        require!(is_image(a) && a.shape.len() == b.shape.len() && groups > 0);
        let leading = match self.form {
            Convolution::Forward => [a.shape[0], b.shape[0]],
            Convolution::Transposed => [a.shape[0], b.shape[1].saturating_mul(groups)],
            Convolution::Weights => [b.shape[1], a.shape[1] / groups],
        };
        let output = sized(a, leading, self.size);
        let [x, w, y] = self.form.roles([a, b, &output]).map(|it| it.shape.as_image());
        require!(
            x[0] == y[0] && w[0] == y[1] && w[1] * groups == x[1] && w[0].is_multiple_of(groups),
            self.window.is_valid() && w[2..] == self.window.size.map(|taps| taps as usize),
        );
        Ok([output].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        let output = &self.infer(inputs).ok()?[0];
        let [_, w, y] = self.form.roles([&inputs[0], &inputs[1], output]);
        Some(2.0 * y.len() as f64 * (w.len() / w.shape[0]) as f64)
    }
}

impl Definition for Convolve {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([a, b], Convolve { form, window, groups, .. }) = (first(inputs), *self);
        let shape = &Expr::call(*self, [a.clone(), b.clone()]).extents()?;
        let [x, w, y] = form.roles([&a.0.shape, &b.0.shape, shape]).map(Shape::clone);
        let (patches, outputs, k) =
            (Patches::new(window, &x, &y)?, w[0] / groups, w.count()? / w[0]);
        let (n, places) = (x[0], y[2..].iter().product());
        let unfolded = |x| patches.of(x, 0.0).map(|it| it.reshape([n, groups, k, places]));
        let weights = |w: Expr<'a>| w.reshape([groups, outputs, k]);
        let results = |y: Expr<'a>| y.reshape([n, groups, outputs, places]);
        let sums = match form {
            Convolution::Forward => weights(b).matmul(unfolded(a)?),
            Convolution::Transposed => {
                patches.folded(weights(b).swap_axes(-1, -2).matmul(results(a)))?
            }
            Convolution::Weights => results(b).matmul(unfolded(a)?.swap_axes(-1, -2)).sum(0),
        };
        one(sums.reshape(shape))
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        use Convolution::*;
        let (inputs, dy) = (at.inputs::<2>(), at.upstream(0));
        for (position, [x, other]) in
            [[0, 1], [1, 0]].map(|it| it.map(|at| inputs[at].clone())).into_iter().enumerate()
        {
            let (form, factors) = match (self.form, position, dy.clone()) {
                _ if !at.wants(position) => continue,
                (Forward, 0, dy) => (Transposed, [dy, other]),
                (Forward, _, dy) => (Weights, [other, dy]),
                (Transposed, 0, dy) => (Forward, [dy, other]),
                (Transposed, _, dy) => (Weights, [dy, other]),
                (Weights, 0, dy) => (Transposed, [other, dy]),
                (Weights, _, dy) => (Forward, [other, dy]),
            };
            at.give(
                position,
                Expr::call(Convolve { form, size: x.0.shape.image_size(), ..*self }, factors),
            );
        }
        Ok(())
    }
}

/// Max pooling: the greatest element under each position of a window, or -∞ if there is none. NaN propagates.
///
/// Its one input is a float array of shape `(n, channels, height, width)`. It may have an epilogue, like a
/// [`Matmul`](crate::kernels::op::Matmul).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MaxPool {
    /// The window that slides over each channel.
    pub window: Window,
    /// The output's height and width.
    pub size: [usize; 2],
}

impl Primitive for MaxPool {
    fn name(&self) -> &'static str {
        "max_pool"
    }

    fn traits(&self) -> Traits {
        SLIDES
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x] = exactly(inputs)?;
        require!(is_image(x) && self.window.is_valid());
        Ok([sized(x, [x.shape[0], x.shape[1]], self.size)].into())
    }
}

impl Definition for MaxPool {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let shape = Expr::call(*self, first::<1>(inputs)).extents()?;
        let patches = Patches::new(self.window, &inputs[0].0.shape, &shape)?;
        one(patches.of(inputs[0].clone(), f64::NEG_INFINITY)?.max(2).reshape(shape))
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let [x] = at.inputs();
        at.give(0, Expr::call(MaxPoolBackward { pool: *self }, [at.upstream(0), x]));
        Ok(())
    }
}

/// The gradient of max pooling. Each window's gradient goes to the first of its greatest elements, or to its first NaN.
///
/// The inputs are the upstream gradient of a [`MaxPool`]'s output, and the pooling's input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MaxPoolBackward {
    /// The forward operation.
    pub pool: MaxPool,
}

impl Primitive for MaxPoolBackward {
    fn name(&self) -> &'static str {
        "max_pool_backward"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, programs: Programs::None, ..SLIDES }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [dy, x] = exactly(inputs)?;
        require!(self.pool.infer(&inputs[1..])?[0].shape == dy.shape);
        Ok([x.clone()].into())
    }
}

impl Definition for MaxPoolBackward {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([dy, x], window) = (first(inputs), self.pool.window);
        let (shape, patches) = (x.extents()?, Patches::new(window, &x.0.shape, &dy.0.shape)?);
        let (values, taps) = (patches.of(x, f64::NEG_INFINITY)?, patches.places.extents()?[0]);
        let is_greatest = values.clone().eq(values.clone().max(keepdims(2))) | values.is_nan();
        let may_win = is_greatest & patches.places.clone().lt(patches.image[2]);
        let wins = may_win.cast(DType::U8).argmax(keepdims(2)).eq(positions(taps)?.unsqueeze(1));
        one(patches.folded(wins.select(dy.flatten(2).unsqueeze(2), 0))?.reshape(shape))
    }
}

const SLIDES: Traits =
    Traits { programs: Programs::Epilogue, images: Images::Writes, ..Traits::FLOATS };

/// Whether `x` has the rank of an image. In the graph, an image may have no height axis.
pub(super) fn is_image(x: &Spec) -> bool {
    (3..=4).contains(&x.shape.len())
}

/// Returns the spec of an image with the rank and the dtype of `like`.
pub(super) fn sized(like: &Spec, leading: [usize; 2], size: [usize; 2]) -> Spec {
    like.with_shape(Shape::of(
        leading.into_iter().chain(size[4 - like.shape.len()..].iter().copied()),
    ))
}

/// The indices for im2col: which element of an image lies under each kernel tap at each position of the window.
pub(super) struct Patches {
    /// Row-major indices into one channel, with shape `(taps, positions)`. A tap in the padding has the index one past
    /// the last element.
    places: Expr<'static>,
    /// The number of images, the number of channels, and the number of elements in each channel.
    image: [usize; 3],
}

impl Patches {
    pub fn new(window: Window, image: &Shape, result: &Shape) -> Result<Patches> {
        let [rows, columns] = window.tracks(&image.as_image(), &result.as_image());
        let under = |track: Track, [taps, places]: [[usize; 4]; 2]| -> Result<_> {
            let element = positions(track.taps)?.reshape(taps) * track.dilation
                + (positions(track.positions)?.reshape(places) * track.stride
                    - track.padding as i64);
            Ok((element.clone().ge(0) & element.clone().lt(track.extent), element))
        };
        let (has_row, row) = under(rows, [[rows.taps, 1, 1, 1], [1, 1, rows.positions, 1]])?;
        let (has_column, column) =
            under(columns, [[1, columns.taps, 1, 1], [1, 1, 1, columns.positions]])?;
        let len = rows.extent * columns.extent;
        let places = (has_row & has_column).select(row * columns.extent + column, len);
        let places = places.reshape([rows.taps * columns.taps, rows.positions * columns.positions]);
        Ok(Patches { places, image: [image[0], image[1], len] })
    }

    /// Gathers the patches (im2col), with shape `(n, channels, taps, positions)`. The padding has the value `outside`.
    pub fn of<'a>(&self, image: Expr<'a>, outside: impl Into<Expr<'a>>) -> Result<Expr<'a>> {
        let [n, channels, _] = self.image;
        let outside = outside.into().cast(image.own_dtype()).broadcast([n, channels, 1]);
        concat(2, [image.reshape(self.image), outside]).gather(2, Bounds::Clip, self.places.clone())
    }

    /// The reverse of `of` (col2im): adds each value of the patches to the image element under its tap.
    fn folded<'a>(&self, patches: Expr<'a>) -> Result<Expr<'a>> {
        let ([n, channels, len], count) = (self.image, self.places.extents()?.count()?);
        let shape = Shape::from([n, channels, len + 1]);
        let zeros = Expr::from(0).cast(patches.own_dtype()).broadcast(&shape);
        let args = [zeros, patches.reshape([n, channels, count]), self.places.clone().flatten(0)];
        Ok(Expr::call(Scatter { combine: Combine::Add, bounds: Bounds::Clip, axis: 2 }, args)
            .slice(2, ..len))
    }
}

/// A layer's input shape `[n, channels, height, width]`, and then its numbers of output channels and groups.
type Sizes = ([usize; 4], [usize; 2]);

pub(super) fn cases(harness: &mut Harness) {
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
    // Shapes that take a specialised algorithm, including some that need several of its blocks.
    for (sizes, size, padding) in [
        (([2, 16, 7, 7], [32, 1]), 3, 1),
        (([1, 32, 19, 18], [16, 1]), 3, 0),
        (([2, 16, 9, 6], [24, 1]), 3, 1),
        (([1, 16, 5, 5], [277, 1]), 3, 1),
        (([2, 9, 6, 23], [9, 9]), 5, 2),
        (([1, 5, 4, 9], [5, 5]), 3, 1),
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
}

/// The operands are small integers, so any order of summation is exact, and so are the Winograd transforms.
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
            let [gradient] = pulled_back(x.conv(w, slide), dy.clone(), [x]);
            update(dx, |old| gradient * 2 + old * x)
        },
    );
    harness.case(
        format!("conv's weights {name}"),
        Match::Exact,
        [&x, &w, &dy],
        [&dw],
        |[x, w, dy], [dw]| {
            let [gradient] = pulled_back(x.conv(w, slide), dy.clone(), [w]);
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
            let [gradient] = pulled_back(x.max_pool(pool.clone()), dy.clone(), [x]);
            assign(dx, gradient)
        },
    );
}
