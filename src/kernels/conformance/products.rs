//! Conformance cases for `Matmul`. The operands hold small integers, so any order of summation is exact.

use crate::{
    base::DType,
    expr::{dot, update},
    harness::{BORDERS, Harness, Match, Placement, Values},
    ops::{batch_gemm, gemm},
};

pub fn check(harness: &mut Harness) {
    // Test every tile height, with widths around each multiple of the vector width.
    for m in 1..=13 {
        BORDERS[..20].iter().for_each(|&n| in_every_transpose(harness, [m, n, 1 + (m + n) % 9]));
    }
    for size in BORDERS {
        for sizes in
            [[size, 5, 11], [7, size, 6], [7, 9, size], [1, size, 37], [size, 1, 37], [1, 5, size]]
        {
            in_every_transpose(harness, sizes);
        }
    }
    for sizes in [
        [50, 70, 290],
        [97, 260, 33],
        [8, 130, 70],
        [14, 133, 71],
        [290, 100, 65],
        [20, 32, 9],
        [1, 2100, 9],
        [1, 3, 4200],
        [1030, 3, 2],
        [4, 5, 0],
        [0, 5, 4],
    ] {
        in_every_transpose(harness, sizes);
    }
    (0..400).for_each(|_| batched(harness));
}

fn in_every_transpose(harness: &mut Harness, [m, n, k]: [usize; 3]) {
    for transposes in 0..8 {
        let dtype = harness.dice.float_dtype();
        let (alpha, beta) =
            (harness.dice.pick(&[1.0, 1.0, -0.5]), harness.dice.pick(&[0.0, 0.0, 1.0, 2.0]));
        let plain = harness.dice.pick(&[Placement::Dense, Placement::Padded]);
        let placement =
            |bit: u8| if transposes >> bit & 1 == 1 { Placement::Transposed } else { plain };
        let a = harness.placed([m, k], dtype, Values::SMALL, placement(0));
        let mut b = harness.placed([k, n], dtype, Values::SMALL, placement(1));
        b.blob.keep_packed(harness.dice.below(4) == 0);
        let c_dtype = harness.dice.pick(&[dtype, dtype.compute()]);
        let old =
            if beta == 0.0 && harness.dice.below(2) == 0 { Values::Nan } else { Values::SMALL };
        let c = harness.placed([m, n], c_dtype, old, placement(2));
        harness.case(
            format_args!("gemm({alpha}, {beta})"),
            Match::Exact,
            [&a, &b],
            [&c],
            |[a, b], [c]| gemm(alpha, beta, a, b, c),
        );
    }
}

fn batched(harness: &mut Harness) {
    let dtype = harness.dice.float_dtype();
    let batch =
        harness.dice.shape(0..=3, &[2, 3]).iter().map(|&extent| extent.min(3)).collect::<Vec<_>>();
    let [m, n, k] = [(); 3].map(|()| harness.dice.pick(&[1, 2, 5, 16, 19, 50]));
    let shape = |matrix: [usize; 2]| [&batch[..], &matrix].concat();
    let a = harness.input(shape([m, k]), dtype, Values::SMALL);
    let b_shape = if harness.dice.below(2) == 0 { vec![k, n] } else { shape([k, n]) };
    let (b, bias) =
        (harness.input(b_shape, dtype, Values::SMALL), harness.input([n], dtype, Values::SMALL));
    let (c, mask) = (
        harness.output(shape([m, n]), dtype, Values::SMALL),
        harness.output(shape([m, n]), DType::Bool, Values::SMALL),
    );

    let alpha = harness.dice.pick(&[2.0, 0.0]);
    harness.case("batch_gemm", Match::Exact, [&a, &b], [&c], |[a, b], [c]| {
        batch_gemm(alpha, -1, a, b, c)
    });
    match harness.dice.below(3) {
        0 => {
            harness.case("an epilogue", Match::Exact, [&a, &b, &bias], [&c], |[a, b, bias], [c]| {
                update(c, |_| (dot(a, b) + bias).relu())
            })
        }
        1 => harness.case(
            "an epilogue that reads its output",
            Match::Exact,
            [&a, &b, &bias],
            [&c],
            |[a, b, bias], [c]| update(c, |c| dot(a, b).maximum(c.clone()) * c - bias),
        ),
        _ => harness.case(
            "an epilogue to bool",
            Match::Exact,
            [&a, &b, &bias],
            [&mask],
            |[a, b, bias], [mask]| update(mask, |mask| dot(a, b).gt(bias) | mask),
        ),
    }
}
