//! A `Line` is a sequence of vectors that holds either one long row, or several short rows with one row in each lane.
//!
//! Row statistics are vectors in both cases, so the same kernel serves both layouts.

use std::{marker::PhantomData, ops::Range};

use fearless_simd::prelude::*;

use super::staging::SHORTEST_ALONE;
use crate::backends::cpu::{
    math,
    memory::{Grid, GridMut, pieces},
    simd::{Real, Vector, fold_vectors},
};

pub struct Line<'a, S, T, V> {
    simd: S,
    vector: PhantomData<V>,
    pub x: &'a [T],
    pub y: &'a mut [T],
    /// The rows of the block that this line holds, the first in lane 0.
    pub rows: Range<usize>,
    is_one_row: bool,
    /// The distance between consecutive vectors, in elements.
    step: usize,
    vectors: usize,
}

#[inline(always)]
pub fn for_each_line<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
    simd: S,
    x: Grid,
    y: GridMut,
    mut visit: impl FnMut(Line<S, T, V>),
) {
    let ([rows, len], lanes) = (x.size(), V::LEN);
    let is_one_row = len >= SHORTEST_ALONE;
    let (x, mut y) = if is_one_row { (x, y) } else { (x.t(), y.t()) };
    for rows_here in pieces(rows, if is_one_row { 1 } else { lanes }) {
        let (first, mut side_by_side) = (rows_here.start, None);
        let (x, y, step, vectors) = if is_one_row {
            (x.row(first), y.row(first), lanes, len.div_ceil(lanes))
        } else {
            let (x, y) = x.flattened().zip(y.flattened()).expect("short rows are staged");
            (&x.row(0)[first..], &mut side_by_side.insert(y).row(0)[first..], rows, len)
        };
        visit(Line { simd, vector: PhantomData, x, y, rows: rows_here, is_one_row, step, vectors });
    }
}

impl<S: Simd, T: Real, V: SimdFloat<S, Element = T>> Line<'_, S, T, V> {
    /// The index in `x` and `y` of element `k` of the row in `lane`.
    #[inline(always)]
    pub fn position(&self, lane: usize, k: usize) -> usize {
        if self.is_one_row { k } else { k * self.step + lane }
    }

    #[inline(always)]
    pub fn all(&self, value: f64) -> V {
        V::splat(self.simd, T::of(value))
    }

    /// `y = f(x)`
    #[inline(always)]
    pub fn map(&mut self, f: impl Fn(V) -> V) {
        // The last vector of a row overlaps the one before it, which is harmless because `x` is not modified.
        let (x, last) = (self.x, self.x.len() - V::LEN);
        let y = &mut self.y[..x.len()];
        for vector in 0..self.vectors {
            let at = (vector * self.step).min(last);
            f(V::from_slice(self.simd, &x[at..][..V::LEN])).store_slice(&mut y[at..][..V::LEN]);
        }
    }

    /// `y = f(y)`
    #[inline(always)]
    pub fn update(&mut self, f: impl Fn(V) -> V) {
        self.combine(
            #[inline(always)]
            |_, y| f(y),
        );
    }

    /// `y = f(x, y)`
    #[inline(always)]
    pub fn combine(&mut self, f: impl Fn(V, V) -> V) {
        let (simd, lanes, last) = (self.simd, V::LEN, self.y.len() - V::LEN);
        let x = &self.x[..self.y.len()];
        if self.is_one_row {
            let last_vector = f(self.load(x, last), self.load(self.y, last));
            for (x, y) in x.chunks_exact(lanes).zip(self.y.chunks_exact_mut(lanes)) {
                f(V::from_slice(simd, x), V::from_slice(simd, y)).store_slice(y);
            }
            last_vector.store_slice(&mut self.y[last..]);
        } else {
            for at in (0..self.vectors).map(|vector| vector * self.step) {
                f(self.load(x, at), self.load(self.y, at)).store_slice(&mut self.y[at..at + lanes]);
            }
        }
    }

    /// Writes `exp(x - max)`, and returns the maximum and the sum of what it wrote.
    #[inline(always)]
    pub fn exponentials(&mut self) -> (V, V) {
        // The maximum may ignore a NaN, but the sum will propagate it.
        let max = self.max();
        self.map(
            #[inline(always)]
            |x| math::exp(x - max),
        );
        (
            max,
            self.sum_of(
                self.y,
                #[inline(always)]
                |y| y,
            ),
        )
    }

    /// Returns the `total` of [`Line::exponentials`] minus the 1 that the maximum contributes. If the other terms are
    /// small, adding them to that 1 has lost their digits, so they are summed again without it.
    #[inline(always)]
    pub fn sum_beside_the_greatest(&self, total: V) -> V {
        let (one, is_small) = (total.all(1.0), total.simd_lt(total.all(2.0)));
        if !is_small.any_true() {
            return total - one;
        }
        let others = self.sum_of(
            self.y,
            #[inline(always)]
            |y| y.simd_lt(one).select(y, y.all(0.0)),
        );
        is_small.select(others, total - one)
    }

    /// The maximum of `x` in each row. A NaN may or may not propagate.
    #[inline(always)]
    pub fn max(&self) -> V {
        let max = self.fold(
            [self.x; 2],
            f64::NEG_INFINITY,
            #[inline(always)]
            |x, _| x,
            #[inline(always)]
            |a, b| a.max(b),
        );
        if self.is_one_row { SimdBase::splat(self.simd, max.reduce_max()) } else { max }
    }

    /// The sum of `term` over each row of `values`, which is `x` or `y`.
    #[inline(always)]
    pub fn sum_of(&self, values: &[T], term: impl Fn(V) -> V) -> V {
        self.sum(
            [values; 2],
            #[inline(always)]
            |x, _| term(x),
        )
    }

    /// The sum of `term(x, y)` over each row.
    #[inline(always)]
    pub fn sum_of_pairs(&self, term: impl Fn(V, V) -> V) -> V {
        self.sum([self.x, self.y], term)
    }

    #[inline(always)]
    fn sum(&self, values: [&[T]; 2], term: impl Fn(V, V) -> V) -> V {
        let sum = self.fold(
            values,
            0.0,
            term,
            #[inline(always)]
            |a, b| a + b,
        );
        if self.is_one_row { SimdBase::splat(self.simd, sum.reduce_sum()) } else { sum }
    }

    #[inline(always)]
    fn fold(
        &self,
        [x, y]: [&[T]; 2],
        identity: f64,
        term: impl Fn(V, V) -> V,
        join: impl Fn(V, V) -> V,
    ) -> V {
        let identity = self.all(identity);
        if self.is_one_row {
            return fold_vectors([x, y], identity, term, join);
        }
        let mut total = identity;
        for at in (0..self.vectors).map(|vector| vector * self.step) {
            total = join(total, term(self.load(x, at), self.load(y, at)));
        }
        total
    }

    #[inline(always)]
    fn load(&self, values: &[T], at: usize) -> V {
        SimdBase::from_slice(self.simd, &values[at..at + V::LEN])
    }
}
