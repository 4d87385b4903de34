//! The matrix product for one block of the output.

use std::ops::Range;

use super::{Arithmetic, right_operand::RightOperand};
use crate::backends::cpu::{
    epilogue::Prefix,
    memory::{Grid, GridMut},
    simd::{Isa, Real},
};

/// `c = alpha a b + beta c`, followed by the epilogue's prefix. `c` has dense rows of `T`.
#[derive(Clone, Copy)]
pub struct BlockProduct<'a, T> {
    pub isa: Isa,
    pub arithmetic: Arithmetic,
    pub is_gemv: bool,
    pub alpha: T,
    pub beta: T,
    pub a: Grid<'a>,
    pub b: RightOperand<'a, T>,
    /// The depth of a K block.
    pub depth: usize,
    /// The offset of an epilogue input that the last K block prefetches: see `Prefetcher::beside`.
    pub beside: isize,
    pub prefix: Prefix<'a>,
}

/// A callback that receives rows of `c` once they are complete.
pub type Finish<'a> = &'a mut dyn FnMut(Range<usize>, GridMut);

impl<T: Real> BlockProduct<'_, T> {
    pub fn k(&self) -> usize {
        self.a.size()[1]
    }

    /// The product over `k_range` only, for `columns` only, and without the prefix.
    pub fn part(&self, k_range: Range<usize>, columns: Range<usize>) -> Self {
        BlockProduct {
            a: self.a.columns(k_range.clone()),
            b: self.b.part(k_range, columns),
            prefix: Prefix::NONE,
            ..*self
        }
    }

    /// The `beta` for the K block that starts at `first`. Every K block but the first adds to `c`.
    pub fn beta_at(&self, first: usize) -> T {
        if first == 0 { self.beta } else { T::of(1.0) }
    }
}
