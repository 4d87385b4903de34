//! The cases of `fused`. `reference` offers none, so each is held to its own decomposition.

use super::{
    BORDERS,
    harness::{Harness, Match},
    operand::Values,
};
use crate::{
    base::{DType, Shape},
    expr::{Expr, assign, update, update_all},
};

pub fn check(harness: &mut Harness) {
    for _ in 0..100 {
        let shape = harness.dice.shape(0..=5, &BORDERS);
        several_outputs(harness, shape);
        let shape = harness.dice.shape(1..=4, &BORDERS);
        rms_norm(harness, shape);
    }
    for shape in [[3000, 10], [130, 259], [2, 9001], [0, 4]] {
        several_outputs(harness, shape.into());
        rms_norm(harness, shape.into());
    }
}

fn several_outputs(harness: &mut Harness, shape: Shape) {
    use DType::*;
    let dtype = harness.dice.pick(&[F32, F32, F64, F16, I8, U64]);
    let x = harness.input(&shape, dtype, Values::Moderate);
    let [a, b] = [(); 2].map(|()| harness.output(&shape, dtype, Values::Moderate));
    let flags = harness.output(&shape, Bool, Values::SMALL);
    let other_shape = harness.dice.shape(0..=2, &BORDERS);
    let other = harness.output(other_shape, dtype, Values::Moderate);
    harness.case("update_all", Match::Exact, [&x], [&a, &b, &flags, &other], |[x], outputs| {
        update_all(outputs.each_mut(), |[a, b, flags, other]| {
            let shared = a.clone() * 3 + x;
            [flags.select(shared.clone(), b.clone()), shared.clone() - a, shared.gt(b), other * 2]
        })
    });
}

fn rms_norm(harness: &mut Harness, shape: Shape) {
    let (dtype, eps) = (harness.dice.float_dtype(), harness.dice.pick(&[0.5, 1e-6]));
    let x = harness.input(&shape, dtype, Values::Moderate);
    let y = harness.output(&shape, dtype, Values::Moderate);
    harness.case("rms_norm in place", Match::Close, [], [&y], |[], [y]| {
        update(y, |x| x.rms_norm(eps))
    });
    harness.case("rms_norm", Match::Close, [&x], [&y], |[x], [y]| {
        assign(y, Expr::from(x).rms_norm(eps))
    });
}
