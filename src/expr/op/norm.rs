//! Layer norm and RMS norm, and their gradient.

use super::{first, one, softmax::row_cases};
use crate::{
    base::{Result, ensure, keepdims},
    expr::{
        Expr,
        grad::Backward,
        graph::{Definition, Flow},
    },
    harness::{Harness, Values},
    memory::Few,
    table::{Primitive, Spec, Traits, exactly, require},
};

/// Computes `x / sqrt(mean(x²) + eps)` along the last axis. A layer norm first subtracts the mean from `x`.
///
/// Its one input is a float array, which may be overwritten in place. A layer norm has no decomposition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// The term that is added under the square root. It is not negative.
    pub eps: f64,
    /// True for a layer norm, and false for an RMS norm.
    pub centres: bool,
}

impl Primitive for Norm {
    fn name(&self) -> &'static str {
        if self.centres { "layer_norm" } else { "rms_norm" }
    }

    fn traits(&self) -> Traits {
        Traits::ROWS
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([x], eps) = (exactly(inputs)?, self.eps);
        x.shape.axis(-1)?;
        ensure!(eps >= 0.0, Argument, "eps is {eps}, but must be 0 or more");
        Ok([x.clone()].into())
    }
}

impl Definition for Norm {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        match first(inputs) {
            _ if self.centres => Ok(Few::EMPTY),
            [x] if x.0.shape.last() == Some(&0) => one(x * 1.0),
            [x] => one(normalised(x, self.eps).0),
        }
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let [x] = at.inputs();
        at.give(0, Expr::call(NormBackward { norm: *self }, [at.upstream(0), x]));
        Ok(())
    }
}

/// Computes the gradient of a [`Norm`]: `(dy - mean(dy) - y * mean(dy * y)) / root` along the last axis, where `y` is
/// the norm's result and `root` is its divisor. An RMS norm does not subtract `mean(dy)`.
///
/// The inputs are the upstream gradient `dy`, which may be overwritten in place, and the norm's input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormBackward {
    /// The forward operation.
    pub norm: Norm,
}

impl Primitive for NormBackward {
    fn name(&self) -> &'static str {
        "norm_backward"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, ..Traits::ROWS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [dy, x] = exactly(inputs)?;
        require!(dy.shape == x.shape);
        self.norm.infer(&inputs[..1])
    }
}

impl Definition for NormBackward {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([dy, x], Norm { eps, centres }) = (first(inputs), self.norm);
        let mean = |rows: Expr<'a>| rows.mean(keepdims(-1));
        let centred = |rows: Expr<'a>| if centres { &rows - mean(rows.clone()) } else { rows };
        // Centre twice: the second mean corrects the rounding error of the first.
        let (normal, root) = normalised(centred(centred(x)), eps);
        let along = mean(dy.clone().mul_or_zero(normal.clone()));
        one((centred(dy) - normal.mul_or_zero(along)).div_or_zero(root))
    }
}

/// Returns the rows divided by their root mean square, and that root mean square.
fn normalised(x: Expr, eps: f64) -> (Expr, Expr) {
    // Divide by the largest magnitude first, so that no square overflows or underflows.
    let unit = x.clone().abs().max(keepdims(-1)).maximum(eps.sqrt()).detach();
    let x = x / &unit;
    let root = (x.clone().square().mean(keepdims(-1)) + (eps.sqrt() / &unit).square()).sqrt();
    (x / &root, root * unit)
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(150, 1..=4) {
        let norm = Norm { eps: 0.5, centres: harness.dice.below(2) == 0 };
        row_cases(harness, &shape, Values::Moderate, norm);
    }
}
