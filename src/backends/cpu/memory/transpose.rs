//! Transposing copies, in square tiles whose rows are 128-bit vectors or, with AVX2, cache lines.
#![allow(unsafe_code)]

use bytemuck::Pod;
use fearless_simd::{prelude::*, u8x16, u16x8, u32x4, u64x2};

use super::{
    caches::prefetch,
    grid::{Grid, GridMut},
    pieces,
};
use crate::{
    backends::cpu::simd::{Isa, vectorize},
    base::DType,
};

pub trait Transposable: Pod {
    type Row<S: Simd>: SimdBase<S, Element = Self>;
    const SIDE: usize = 16 / size_of::<Self>();
}

macro_rules! transposable {
    ($($type:ty: $row:ident),*) => {$(
        impl Transposable for $type {
            type Row<S: Simd> = $row<S>;
        }
    )*};
}

transposable!(u8: u8x16, u16: u16x8, u32: u32x4, u64: u64x2);

/// Writes the transpose of `from` to `to`, which must be at least one tile tall and wide. The tiles at the edges
/// overlap their neighbours.
pub fn in_tiles<W: Transposable>(isa: Isa, from: Grid, to: GridMut) {
    let to = to.into_view();
    let fits = |grid: Grid| grid.has_dense_rows() && grid.dtype().size() == size_of::<W>();
    assert!(fits(from) && fits(to) && to.dtype() != DType::Bool && from.t().size() == to.size());
    let [tall, wide] = to.size();
    assert!(tall.min(wide) >= W::SIDE);
    let side =
        |grid: Grid| (grid.start().expect("dense rows have memory").cast::<W>(), grid.strides()[0]);
    let pair = Pair { from: side(from), to: side(to), tall, wide };
    // SAFETY: `pair` describes these two grids, and `to` came as a `GridMut`.
    unsafe {
        match tall.min(wide) < 4 * W::SIDE {
            true => vectorize!(isa, simd => pair.in_runs(simd)),
            false => vectorize!(isa, simd => pair.in_bands(simd)),
        }
    }
}

/// The source and the target of a transpose, each as a start address and a row stride, and the target's size. Nothing
/// else may use the target.
///
/// The methods take `self` by value: behind a reference, the fields would be loaded again after each store.
#[derive(Clone, Copy)]
struct Pair<W> {
    from: (*mut W, isize),
    to: (*mut W, isize),
    tall: usize,
    wide: usize,
}

impl<W: Transposable> Pair<W> {
    /// The source and target addresses of the target's element at `row` and `column`.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> (*const W, *mut W) {
        let ((from, from_stride), (to, to_stride)) = (self.from, self.to);
        (
            from.wrapping_offset(column as isize * from_stride).wrapping_add(row),
            to.wrapping_offset(row as isize * to_stride).wrapping_add(column),
        )
    }

    /// # Safety
    ///
    /// The pair must describe a valid source and an exclusively borrowed target, at least one tile tall and wide.
    #[inline(always)]
    unsafe fn square_near<S: Simd>(self, simd: S, row: usize, column: usize) {
        let (from, to) = self.at(row.min(self.tall - W::SIDE), column.min(self.wide - W::SIDE));
        // SAFETY: both tiles lie within their matrices.
        unsafe { square(simd, from, self.from.1, to, self.to.1) }
    }

    /// Transposes a thin matrix in runs along its longer side. Each run is short enough for its cache lines to stay in
    /// the cache.
    ///
    /// # Safety
    ///
    /// As for [`Pair::square_near`].
    #[inline(always)]
    unsafe fn in_runs<S: Simd>(self, simd: S) {
        let is_wide = self.wide > self.tall;
        let [length, breadth] =
            if is_wide { [self.wide, self.tall] } else { [self.tall, self.wide] };
        let steps =
            if is_wide { [self.from.1, 1] } else { [1, self.to.1] }.map(|it| it * W::SIDE as isize);
        for run in pieces(length, 128) {
            for across in (0..breadth).step_by(W::SIDE) {
                let across = across.min(breadth - W::SIDE);
                let corner = |along| if is_wide { [across, along] } else { [along, across] };
                let ([row, column], [last_row, last_column]) = (corner(run.start), corner(length));
                let (mut from, mut to) = self.at(row, column);
                // SAFETY: the loop covers only whole tiles within the run, and the caller vouches for the pair.
                unsafe {
                    for _ in 0..run.len() / W::SIDE {
                        square(simd, from, self.from.1, to, self.to.1);
                        (from, to) = (from.wrapping_offset(steps[0]), to.wrapping_offset(steps[1]));
                    }
                    if !run.len().is_multiple_of(W::SIDE) {
                        self.square_near(simd, last_row, last_column);
                    }
                }
            }
        }
    }

    /// Transposes in bands that are one cache line of the target wide, so that each line is written completely once it
    /// is begun.
    ///
    /// # Safety
    ///
    /// As for [`Pair::square_near`].
    #[inline(always)]
    unsafe fn in_bands<S: Simd>(self, simd: S) {
        let line = 4 * W::SIDE;
        for band in pieces(self.wide, line) {
            #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
            let mut first = 0;
            #[cfg(target_arch = "x86_64")]
            if size_of::<W>() >= 4
                && crate::backends::cpu::simd::lanes::<S, f32>(simd) >= 8
                && band.len() == line
            {
                while first + line <= self.tall {
                    let (from, to) = self.at(first, band.start);
                    // SAFETY: eight or more `f32` lanes imply AVX2, and both tiles lie within their matrices.
                    unsafe {
                        match size_of::<W>() {
                            4 => avx2::square(from.cast(), self.from.1, to.cast(), self.to.1),
                            _ => avx2::wide_square(from.cast(), self.from.1, to.cast(), self.to.1),
                        }
                    }
                    first += line;
                }
            }
            // Prefetch the source of the rows below this target, which a later call will need.
            band.clone().for_each(|column| prefetch(self.at(self.tall + line - 1, column).0));
            for row in (first..self.tall).step_by(W::SIDE) {
                for column in band.clone().step_by(W::SIDE) {
                    // SAFETY: the caller vouches for the pair.
                    unsafe { self.square_near(simd, row, column) };
                }
            }
        }
    }
}

/// # Safety
///
/// Each pointer must point to `SIDE` rows of `SIDE` elements, and nothing else may use the elements of `to`.
#[inline(always)]
unsafe fn square<S: Simd, W: Transposable>(
    simd: S,
    from: *const W,
    from_stride: isize,
    to: *mut W,
    to_stride: isize,
) {
    let load = |row: usize| {
        // SAFETY: the caller vouches for this row.
        let row =
            unsafe { std::slice::from_raw_parts(from.offset(row as isize * from_stride), W::SIDE) };
        W::Row::from_slice(simd, row)
    };
    let mut rows = [load(0); 16];
    (1..W::SIDE).for_each(|row| rows[row] = load(row));
    // Each perfect shuffle of the rows swaps one bit of the row index with one of the column index.
    for _ in 0..W::SIDE.ilog2() {
        let before = rows;
        for pair in 0..W::SIDE / 2 {
            (rows[2 * pair], rows[2 * pair + 1]) =
                before[pair].interleave(before[pair + W::SIDE / 2]);
        }
    }
    for (index, row) in rows[..W::SIDE].iter().enumerate() {
        // SAFETY: the caller vouches for this row.
        row.store_slice(unsafe {
            std::slice::from_raw_parts_mut(to.offset(index as isize * to_stride), W::SIDE)
        });
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use crate::backends::cpu::memory::prefetch;

    /// Transposes a tile of 16 by 16. It reads and writes whole cache lines at once, because the lines of a wide matrix
    /// may evict each other.
    ///
    /// # Safety
    ///
    /// The processor must have AVX2. Each pointer must point to 16 rows of 16 elements, and nothing else may use the
    /// elements of `to`.
    #[inline(always)]
    pub unsafe fn square(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
        // SAFETY: the caller vouches for the processor and the rows.
        unsafe {
            let mut left = [[_mm256_setzero_ps(); 4]; 4];
            for (quarter, left) in left.iter_mut().enumerate() {
                *left = columns(from.add(4 * quarter), from_stride);
            }
            for (quarter, left) in left.into_iter().enumerate() {
                let right = columns(from.offset(8 * from_stride).add(4 * quarter), from_stride);
                for row in 0..4 {
                    let to = to.offset((4 * quarter + row) as isize * to_stride);
                    _mm256_storeu_ps(to, left[row]);
                    _mm256_storeu_ps(to.add(8), right[row]);
                    // Prefetch the target of the next band.
                    prefetch(to.wrapping_add(16));
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`square`], with 8 rows of 8 elements.
    #[inline(always)]
    pub unsafe fn wide_square(
        from: *const f64,
        from_stride: isize,
        to: *mut f64,
        to_stride: isize,
    ) {
        for column in [0, 2, 4, 6] {
            for row in [0, 4] {
                // SAFETY: the caller vouches for the processor and the rows.
                unsafe {
                    let (from, to) = (
                        from.offset(row * from_stride + column),
                        to.offset(column * to_stride + row),
                    );
                    let even = _mm256_loadu2_m128d(from.offset(2 * from_stride), from);
                    let odd =
                        _mm256_loadu2_m128d(from.offset(3 * from_stride), from.offset(from_stride));
                    _mm256_storeu_pd(to, _mm256_unpacklo_pd(even, odd));
                    _mm256_storeu_pd(to.offset(to_stride), _mm256_unpackhi_pd(even, odd));
                }
            }
        }
    }

    /// Loads eight rows of four elements, and returns the four columns. The loads fill both 128-bit halves of each
    /// vector, so no shuffle has to cross the halves.
    ///
    /// # Safety
    ///
    /// The processor must have AVX2, and `from` must point to eight rows of four elements.
    #[inline(always)]
    unsafe fn columns(from: *const f32, stride: isize) -> [__m256; 4] {
        // SAFETY: the caller vouches for the processor and the rows.
        unsafe {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (row, pair) in (0..).zip(&mut rows) {
                *pair =
                    _mm256_loadu2_m128(from.offset((row + 4) * stride), from.offset(row * stride));
            }
            let [a, b, c, d] = rows;
            let (low_ab, low_cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let (high_ab, high_cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
                _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
                _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
                _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
            ]
        }
    }
}
