//! Operations that a table may run in one call, and that are otherwise made of its ten entries.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use super::{Output, Program, Source, example::example};
use crate::memory::List;

/// What [`Kernels::offers`](super::Kernels::offers) is asked about: one for each variant of [`Fused`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FusedOp {
    /// [`Fused::EvalAll`]
    EvalAll,
    /// [`Fused::RmsNorm`]
    RmsNorm,
}

/// The call of a fused operation. A table gets only those that it offers.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fused<'a> {
    /// Element-wise programs with several outputs each. No pass reads what another writes, and a
    /// failure must come before any of them writes.
    #[non_exhaustive]
    EvalAll {
        /// At least one.
        passes: Passes<'a>,
    },
    /// `x / sqrt(mean(x²) + eps)` along the last axis.
    #[non_exhaustive]
    RmsNorm {
        /// Not negative.
        eps: f64,
        /// The values `x`.
        source: Source<'a>,
        /// Of any float dtype.
        output: Output<'a>,
    },
}

/// A slice of passes.
pub struct Passes<'a>(pub(crate) List<Pass<'a>>);

/// One loop over the elements of outputs that have one shape.
#[non_exhaustive]
pub struct Pass<'a> {
    /// It reads the outputs as [`Arg::Output`](super::Arg::Output). Each output after the first counts
    /// as an input against the table's [`Fusion`](super::Fusion).
    pub program: Program<'a>,
    /// For each output, the step that gives its value, in its compute dtype. No two are the same.
    pub results: &'a [u16],
    pub(crate) outputs: List<Output<'a>>,
}

impl<'a> Pass<'a> {
    /// The most outputs of one pass.
    pub(crate) const MAX_OUTPUTS: usize = 32;

    /// From 1 to 32.
    ///
    #[doc = example!(pass: "assert_eq!(passes[0].outputs().len(), 2);")]
    pub fn outputs(&mut self) -> &mut [Output<'a>] {
        &mut self.outputs
    }
}

impl FusedOp {
    pub(crate) const ALL: [FusedOp; 2] = [FusedOp::EvalAll, FusedOp::RmsNorm];
}

impl Fused<'_> {
    pub(crate) fn op(&self) -> FusedOp {
        match self {
            Fused::EvalAll { .. } => FusedOp::EvalAll,
            Fused::RmsNorm { .. } => FusedOp::RmsNorm,
        }
    }
}

/// The fused operations of one table.
#[derive(Clone, Copy)]
pub(crate) struct Offers(u32);

impl Offers {
    pub fn new(offers: impl Fn(FusedOp) -> bool) -> Offers {
        Offers(FusedOp::ALL.into_iter().filter(|&op| offers(op)).map(|op| 1 << op as u32).sum())
    }

    #[inline]
    pub fn has(self, op: FusedOp) -> bool {
        self.0 >> op as u32 & 1 == 1
    }
}

impl<'a> Deref for Passes<'a> {
    type Target = [Pass<'a>];

    fn deref(&self) -> &[Pass<'a>] {
        &self.0
    }
}

impl DerefMut for Passes<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl fmt::Debug for Passes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Pass { program, results, outputs } = self;
        write!(f, "steps {results:?} of {program:?} to {:?}", &outputs[..])
    }
}
