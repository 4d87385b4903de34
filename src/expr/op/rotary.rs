//! Rotary position embeddings.

use super::{first, one};
use crate::{
    base::{Pairs, Result, Shape},
    expr::{
        Expr, assign,
        compose::positions,
        grad::Backward,
        graph::{Definition, Flow},
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Applies rotary position embeddings (RoPE): each pair `(a, b)` along the last axis becomes
/// `(a cos - b sin, b cos + a sin)`.
///
/// The inputs are a float array whose last axis has an even size, the cosines, and the sines. The cosines and the sines
/// have half that size on the last axis, and have the compute dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rotary {
    /// Which elements form a pair.
    pub pairs: Pairs,
}

impl Primitive for Rotary {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn traits(&self) -> Traits {
        Traits::FLOATS
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x, cos, sin] = exactly(inputs)?;
        let last = x.shape.axis(-1)?;
        let half =
            Spec { shape: x.shape.with_extent(last, x.shape[last] / 2), dtype: x.dtype.compute() };
        require!(x.shape[last].is_multiple_of(2) && *cos == half && *sin == half);
        Ok([x.clone()].into())
    }
}

impl Definition for Rotary {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x, cos, sin] = first(inputs);
        let (shape, dtype) = (x.extents()?, x.own_dtype());
        let (x, axis) = self.paired(x)?;
        let sign = (positions(2)? * 2 - 1).cast(dtype.compute());
        let sign = if self.pairs == Pairs::Halves { sign.unsqueeze(1) } else { sign };
        let turned = &x * cos.unsqueeze(axis) + x.flip(axis) * (sin.unsqueeze(axis) * sign);
        one(turned.cast(dtype).reshape(shape))
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let ([x, cos, sin], dy) = (at.inputs(), at.upstream(0));
        at.give(0, Expr::call(*self, [dy.clone(), cos, -sin]));
        if at.wants(1) || at.wants(2) {
            let ((dy, axis), (x, _)) = (self.paired(dy)?, self.paired(x)?);
            let [[da, db], [a, b]] =
                [dy, x].map(|it| [it.clone().index(axis, 0), it.index(axis, 1)]);
            at.give(1, da.clone().mul_or_zero(a.clone()) + db.clone().mul_or_zero(b.clone()));
            at.give(2, db.mul_or_zero(a) - da.mul_or_zero(b));
        }
        Ok(())
    }
}

impl Rotary {
    /// Reshapes the rows so that the two elements of each pair lie along an axis of their own. Returns the rows and
    /// that axis.
    fn paired(self, rows: Expr) -> Result<(Expr, isize)> {
        let shape = rows.extents()?;
        let (outer, half) = (&shape[..shape.len() - 1], shape[shape.len() - 1] / 2);
        let (inner, axis) =
            if self.pairs == Pairs::Halves { ([2, half], -2) } else { ([half, 2], -1) };
        let real = rows.own_dtype().compute();
        Ok((rows.cast(real).reshape(Shape::of(outer.iter().copied().chain(inner))), axis))
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for _ in 0..40 {
        let (dtype, pairs) =
            (harness.dice.float_dtype(), harness.dice.pick(&[Pairs::Halves, Pairs::Neighbours]));
        let (outer, half) =
            (harness.dice.shape(0..=3, &[1, 3, 40]), harness.dice.pick(&[1, 3, 8, 33]));
        let shape = Shape::of(outer.iter().copied().chain([2 * half]));
        let angles =
            harness.input([outer.last().copied().unwrap_or(1), half], dtype, Values::Moderate);
        let (x, y) = (
            harness.input(&shape, dtype, Values::Moderate),
            harness.output(&shape, dtype, Values::SMALL),
        );
        harness.case("rotary", Match::Close, [&x, &angles], [&y], |[x, angles], [y]| {
            assign(
                y,
                x.rotary(pairs, if outer.is_empty() { angles.flatten(0) } else { angles.into() }),
            )
        });
    }
}
