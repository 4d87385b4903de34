//! The product for one block of the output.

use std::ops::Range;

use super::{Arithmetic, factor::Factor};
use crate::backends::cpu::{
    epilogue::Prefix,
    memory::{Grid, GridMut},
    simd::{Isa, Real},
};

/// `c = alpha a b + beta c` and then the prefix, where `c` has dense rows of `T`.
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    pub isa: Isa,
    pub arithmetic: Arithmetic,
    pub is_gemv: bool,
    pub alpha: T,
    pub beta: T,
    pub a: Grid<'a>,
    pub b: Factor<'a, T>,
    /// The terms in a slab.
    pub depth: usize,
    /// What the last slab fetches for the epilogue: see `Prefetcher::beside`.
    pub beside: isize,
    pub prefix: Prefix<'a>,
}

/// Takes some rows of `c` once they are complete.
pub type Finish<'a> = &'a mut dyn FnMut(Range<usize>, GridMut);

impl<T: Real> Product<'_, T> {
    pub fn terms(&self) -> usize {
        self.a.size()[1]
    }

    /// The product of some terms alone, for some columns, and without the prefix.
    pub fn part(&self, terms: Range<usize>, columns: Range<usize>) -> Self {
        Product {
            a: self.a.columns(terms.clone()),
            b: self.b.part(terms, columns),
            prefix: Prefix::NONE,
            ..*self
        }
    }

    /// The factor of `c` when the terms from `first` on are added to it.
    pub fn beta_at(&self, first: usize) -> T {
        if first == 0 { self.beta } else { T::of(1.0) }
    }
}
