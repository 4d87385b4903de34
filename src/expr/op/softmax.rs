//! Softmax along an axis, and its gradient.

use super::{first, one, pulled_back};
use crate::{
    base::{Result, Shape, keepdims},
    blob::View,
    expr::{
        Expr, assign,
        grad::Backward,
        graph::{Definition, Flow},
        update,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Computes softmax or log-softmax along an axis. The maximum is subtracted first, for numerical stability.
///
/// Its one input is a float array, which may be overwritten in place. It has no decomposition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Softmax {
    /// The axis along which the values sum to 1.
    pub axis: usize,
    /// True for log-softmax.
    pub log: bool,
}

impl Primitive for Softmax {
    fn name(&self) -> &'static str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn traits(&self) -> Traits {
        Traits::ROWS
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x] = exactly(inputs)?;
        require!(self.axis < x.shape.len());
        Ok([x.clone()].into())
    }
}

impl Definition for Softmax {
    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let backward = SoftmaxBackward { axis: self.axis, log: self.log };
        at.give(0, Expr::call(backward, [at.upstream(0), at.output(0)]));
        Ok(())
    }
}

/// Computes the gradient of softmax, `y * (dy - sum(dy * y))`, or of log-softmax, `dy - exp(y) * sum(dy)`. In each
/// multiplication, 0 times anything is 0.
///
/// The inputs are the upstream gradient `dy`, which may be overwritten in place, and the result `y` of a [`Softmax`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SoftmaxBackward {
    /// The axis of the sums.
    pub axis: usize,
    /// Whether `y` is the logarithm of the softmax.
    pub log: bool,
}

impl Primitive for SoftmaxBackward {
    fn name(&self) -> &'static str {
        "softmax_backward"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, ..Traits::ROWS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [dy, y] = exactly(inputs)?;
        require!(self.axis < y.shape.len() && dy.shape == y.shape);
        Ok([dy.clone()].into())
    }
}

impl Definition for SoftmaxBackward {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [dy, y] = first(inputs);
        let total = |rows: Expr<'a>| rows.sum(keepdims(self.axis as isize));
        one(match self.log {
            true => &dy - y.exp().mul_or_zero(total(dy.clone())),
            false => y.clone().mul_or_zero(&dy - total(dy.clone().mul_or_zero(y))),
        })
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(200, 1..=4) {
        let (axis, log) = (harness.dice.below(shape.len()), harness.dice.below(2) == 0);
        let values = harness.dice.pick(&[Values::Special, Values::Moderate, Values::Moderate]);
        row_cases(harness, &shape, values, Softmax { axis, log });
    }
}

/// Adds the cases for a row-wise operation and for its gradient, each both in place and out of place.
pub(super) fn row_cases(
    harness: &mut Harness,
    shape: &Shape,
    values: Values,
    operation: impl Definition + Copy,
) {
    let (dtype, name) = (harness.dice.float_dtype(), format!("{operation:?}"));
    let (x, y) = (harness.input(shape, dtype, values), harness.output(shape, dtype, values));
    harness.case(format_args!("{name} in place"), Match::Close, [], [&y], |[], [y]| {
        update(y, |x| Expr::call(operation, [x]))
    });
    harness.case(&name, Match::Close, [&x], [&y], |[x], [y]| {
        assign(y, Expr::call(operation, [x.into()]))
    });

    // Make `x` an output so that it is not broadcast. The gradient of a broadcast `x` would be a long sum with
    // cancellation.
    let [x, dx] = [(); 2].map(|()| harness.output(shape, dtype, Values::Moderate));
    let dy = harness.input(shape, dtype, Values::Moderate);
    fn backward<'a>(operation: impl Definition, x: &View<'a>, dy: Expr<'a>) -> Expr<'a> {
        let [dx] = pulled_back(Expr::call(operation, [x.clone().expr()]), dy, [x]);
        dx
    }
    harness.case(
        format_args!("{name} backward in place"),
        Match::Close,
        [&x],
        [&dx],
        |[x], [dx]| update(dx, |dy| backward(operation, x, dy)),
    );
    harness.case(
        format_args!("{name} backward"),
        Match::Close,
        [&x, &dy],
        [&dx],
        |[x, dy], [dx]| assign(dx, backward(operation, x, dy.into())),
    );
}
