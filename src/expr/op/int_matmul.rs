//! The exact product of 8-bit integers.

use super::{first, one};
use crate::{
    base::{DType, Result, Shape},
    expr::{Expr, assign, graph::Definition},
    harness::{BORDERS, Harness, Match, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// The product of `I8` matrices of `(batch.., m, k)` and `(batch.., k, n)`, as `I32`s that wrap. `k` is not 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct IntMatmul;

/// A sum of this many products of bytes is exact in `f32`.
const EXACT_TERMS: usize = 1024;

impl Primitive for IntMatmul {
    fn name(&self) -> &'static str {
        "int_matmul"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [a, b] = exactly(inputs)?;
        let shape = Shape::product(&a.shape, &b.shape)?;
        require!(
            a.dtype == DType::I8 && a.shape[a.shape.len() - 1] > 0,
            a.shape[..a.shape.len() - 2] == b.shape[..b.shape.len() - 2]
        );
        Ok([Spec { shape, dtype: DType::I32 }].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[0].len() as f64 * *inputs[1].shape.last()? as f64)
    }
}

impl Definition for IntMatmul {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [a, b] = first(inputs).map(|factor| factor.cast(DType::F32));
        let terms = a.0.shape[a.0.shape.len() - 1];
        let parts = (0..terms).step_by(EXACT_TERMS).map(|first| {
            let part = first..terms.min(first + EXACT_TERMS);
            a.clone().slice(-1, part.clone()).matmul(b.clone().slice(-2, part)).cast(DType::I32)
        });
        one(parts.reduce(|sum, part| sum + part).expect("there are terms"))
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for index in 0..30 {
        let [m, n] = [(); 2].map(|()| harness.dice.pick(&BORDERS[..23]));
        let k = if index < 3 { 2500 } else { harness.dice.pick(&BORDERS) };
        let batch = harness.dice.pick(&[1, 1, 2]);
        let [a, b] = [[batch, m, k], [1, k, n]].map(|shape| {
            let (dtype, values) = harness.dice.pick(&[
                (DType::I8, Values::Whole(-128, 128)),
                (DType::I8, Values::Whole(-128, -126)),
                (DType::U8, Values::Whole(0, 256)),
            ]);
            harness.input(shape, dtype, values)
        });
        let c = harness.output([batch, m, n], DType::I32, Values::SMALL);
        harness.case("int_matmul", Match::Exact, [&a, &b], [&c], |[a, b], [c]| {
            assign(c, Expr::from(a.clone()).int_matmul(b))
        });
    }
}
