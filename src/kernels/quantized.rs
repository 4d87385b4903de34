//! The call that reads a quantised matrix.

use super::{Input, Output, Program};
use crate::base::Encoding;

/// A product with a [`Quantized`](crate::Quantized), or a reading of its rows. How that lies in memory
/// is private, so a table of your own offers this only to hand it on to a built-in one.
#[derive(Debug)]
pub struct QuantizedCall<'a> {
    pub(crate) encoding: Encoding,
    /// Dense, and laid out as `base/encoding.rs` says.
    pub(crate) panels: Input<'a>,
    /// The matrix's, without the padding.
    pub(crate) rows: usize,
    pub(crate) reading: Reading<'a>,
    pub(crate) output: Output<'a>,
}

#[derive(Debug)]
pub(crate) enum Reading<'a> {
    /// From `f32`s that are `(.., terms)` to `(.., rows)`. The epilogue is as a matmul's.
    Product { x: Input<'a>, epilogue: Option<Program<'a>> },
    /// From a vector of indices, which have been checked, to `(indices, terms)` `f32`s.
    Rows { index: Input<'a> },
}

impl QuantizedCall<'_> {
    /// The length of a row.
    pub(crate) fn terms(&self) -> usize {
        self.panels.shape()[1] * self.encoding.block_len()
    }
}
