//! A run-time check of values, for composite operations.

use crate::{
    base::{DType, Result, ensure},
    expr::{Expr, graph::Definition},
    memory::Few,
    table::{Call, Primitive, Spec, Traits, exactly, require},
};

/// Returns its one input, a single bool, if that is true. Otherwise it gives an `Argument` error with this message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verify(&'static str);

impl Primitive for Verify {
    fn name(&self) -> &'static str {
        "verify"
    }

    fn traits(&self) -> Traits {
        Traits::ON_HOST
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [holds] = exactly(inputs)?;
        require!(holds.dtype == DType::Bool && holds.len() == 1);
        Ok([holds.clone()].into())
    }

    fn run_on_host(&self, call: Call) -> Result<()> {
        let ([holds], mut output) = call.operands();
        ensure!(holds.as_slice() == Some(&[true][..]), Argument, "{}", self.0);
        output.set(0, holds.get(0)?)
    }
}

impl Definition for Verify {}

impl Expr<'_> {
    /// Returns the same values, but evaluating them gives an error with `message` unless all of `conditions` are true.
    /// On a GPU the host waits for the check, as it does for a check of indices.
    pub(crate) fn provided(self, conditions: Self, message: &'static str) -> Self {
        Expr::call(Verify(message), [conditions.all(..)]).select(&self, self.clone().zeros_like())
    }
}
