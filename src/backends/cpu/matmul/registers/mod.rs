//! The inner loops: a few rows of `c` by a few vectors, kept in registers for a whole slab.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod assembly;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod indirect;
mod store;
mod terms;
mod unit;

use std::slice;

use fearless_simd::prelude::*;
pub use store::Place;
use terms::Terms;
pub use unit::{Portable, Unit};

use crate::backends::cpu::{
    epilogue::Prefix,
    memory::{Prefetcher, prefetch},
    simd::{Isa, Native, Real, vectorize},
};

pub const ROWS: usize = 6;

/// The vectors in a row of a tile: 2 where there are 16 registers, 4 where there are 32.
#[inline(always)]
pub const fn vectors_for(f32_lanes: usize) -> usize {
    if f32_lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Whether a tile of this many vectors can run on portable vectors of this width. No code is made for the others.
const fn is_portable(f32_lanes: usize, vectors: usize) -> bool {
    vectors <= vectors_for(f32_lanes) && (f32_lanes < 16 || cfg!(target_arch = "x86"))
}

/// Some strips of rows of `a` and `c`, and the panels that they meet.
pub struct Tiles<'a, T> {
    pub a: *const T,
    pub a_stride: isize,
    pub b: *const T,
    pub b_stride: isize,
    pub panel_stride: usize,
    /// Where a kernel that packs leaves the panels, one after another.
    pub copy: *mut T,
    pub c: *mut T,
    pub c_stride: isize,
    pub depth: usize,
    pub strips: usize,
    pub panels: usize,
    /// The columns of `c` for each panel.
    pub columns: usize,
    pub alpha: T,
    pub beta: T,
    pub prefix: Prefix<'a, T>,
}

impl<T: Real> Tiles<'_, T> {
    #[inline]
    pub fn skip_rows(&mut self, rows: usize) {
        self.prefix = self.prefix.at([rows, 0]);
        self.a = self.a.wrapping_offset(rows as isize * self.a_stride);
        self.c = self.c.wrapping_offset(rows as isize * self.c_stride);
    }

    /// Where the tile at this row and panel goes. This also prefetches those elements if the tile's sums take long enough to
    /// hide the wait, and otherwise a later strip's.
    #[inline(always)]
    fn place<U: Unit<T>, const R: usize, const N: usize>(
        &self,
        [row, panel]: [usize; 2],
        rows: usize,
    ) -> Place<T> {
        let corner = [row, panel * self.columns];
        let start = self.c.wrapping_offset(row as isize * self.c_stride).wrapping_add(corner[1]);
        let place = Place {
            start,
            stride: self.c_stride,
            corner,
            rows,
            last_len: self.columns - (N - 1) * U::LANES,
        };
        let strips = match self.depth * self.panels * N {
            ..128 => 4,
            128..512 => 2,
            _ => usize::from(self.depth < 128),
        };
        place.prefetch::<U, R, N>(strips, &self.prefix);
        place
    }

    /// # Safety
    ///
    /// As for [`Place::store`].
    #[inline(always)]
    unsafe fn store<U: Unit<T>, const R: usize, const N: usize>(
        &self,
        unit: U,
        mut sums: [[U::Register; N]; R],
        place: Place<T>,
    ) {
        if self.alpha != T::of(1.0) {
            for sum in sums.as_flattened_mut() {
                *sum = unit.mul(*sum, unit.splat(self.alpha));
            }
        }
        // SAFETY: the caller vouches for the place.
        unsafe { place.store(unit, sums, self.beta, &self.prefix) }
    }
}

type Kernel<T> = unsafe fn(Isa, &Tiles<T>, &mut Prefetcher);

pub fn kernel<T: Real>(rows: usize, vectors: usize) -> Kernel<T> {
    macro_rules! table {
        ($($rows:literal)*) => {
            [$([run::<T, $rows, 1, false>, run::<T, $rows, 2, false>, run::<T, $rows, 3, false>, run::<T, $rows, 4, false>]),*]
        };
    }
    let table: &[[Kernel<T>; 4]; ROWS] = const { &table!(1 2 3 4 5 6) };
    table[rows - 1][vectors - 1]
}

/// For a full tile, whose panels it also packs.
pub fn packing_kernel<T: Real>(vectors: usize) -> Kernel<T> {
    if vectors == 2 { run::<T, ROWS, 2, true> } else { run::<T, ROWS, 4, true> }
}

/// # Safety
///
/// `a`, `b`, the prefix, `c` and, if it `PACKS`, `copy` must reach all the tiles, and the last two have no other
/// user. The strips must have `R` rows, and `N` vectors must be the fewest that cover the `columns`.
unsafe fn run<T: Real, const R: usize, const N: usize, const PACKS: bool>(
    isa: Isa,
    tiles: &Tiles<T>,
    prefetcher: &mut Prefetcher,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = isa.avx512f {
        // SAFETY: the token shows AVX-512F, and the caller vouches for the tiles.
        return unsafe { avx512::run::<T, R, N, PACKS>(token, tiles, prefetcher) };
    }
    // SAFETY: the caller vouches for the tiles.
    vectorize!(isa, simd => unsafe { run_portably::<_, T, R, N, PACKS>(simd, tiles, prefetcher) });
}

/// # Safety
///
/// As for [`run`].
#[inline(always)]
unsafe fn run_portably<S: Simd, T: Real, const R: usize, const N: usize, const PACKS: bool>(
    simd: S,
    tiles: &Tiles<T>,
    prefetcher: &mut Prefetcher,
) {
    if const { is_portable(S::f32s::LEN, N) } {
        let unit = Portable::<S, Native<S, T>>::new(simd);
        // SAFETY: the caller vouches for the tiles.
        unsafe { run_on::<T, _, R, N, PACKS>(unit, tiles, prefetcher) }
    } else {
        unreachable!("this level has no such tile")
    }
}

/// # Safety
///
/// As for [`run`], with the vectors of `unit`.
#[inline(always)]
unsafe fn run_on<T: Real, U: Unit<T>, const R: usize, const N: usize, const PACKS: bool>(
    unit: U,
    tiles: &Tiles<T>,
    prefetcher: &mut Prefetcher,
) {
    for strip in 0..tiles.strips {
        let first_row = (strip * R) as isize;
        for panel in 0..tiles.panels {
            let place = tiles.place::<U, R, N>([strip * R, panel], R);
            // With nothing else to fetch, each panel fetches one row of the next strip.
            let next_row =
                tiles.a.wrapping_offset((first_row + (R + panel % R) as isize) * tiles.a_stride);
            let (ahead, ahead_step) =
                prefetcher.next_walk().unwrap_or((next_row.cast(), 4 * size_of::<T>() as isize));
            let terms = Terms {
                a: tiles.a.wrapping_offset(first_row * tiles.a_stride),
                a_stride: tiles.a_stride,
                b: tiles.b.wrapping_add(panel * tiles.panel_stride),
                b_stride: tiles.b_stride,
                copy: tiles.copy.wrapping_add(panel * tiles.depth * tiles.columns),
                count: tiles.depth,
                ahead,
                ahead_step,
            };
            // SAFETY: the caller vouches for the tiles, and this is one of them.
            unsafe { tiles.store(unit, accumulate::<T, U, R, N, PACKS>(unit, terms), place) };
        }
    }
}

/// # Safety
///
/// `terms` must reach `R` rows of `a` and `N` vectors of `b`, and their copy if it `PACKS`.
#[inline(always)]
unsafe fn accumulate<T: Real, U: Unit<T>, const R: usize, const N: usize, const PACKS: bool>(
    unit: U,
    terms: Terms<T>,
) -> [[U::Register; N]; R] {
    let (mut sums, mut first) = ([[unit.splat(T::default()); N]; R], 0);
    let fours = Terms { count: terms.count - terms.count % 4, ..terms };
    if R == ROWS && fours.count > 0 {
        // SAFETY: the caller vouches for these terms, and there are some fours of them.
        if unsafe { unit.sum_full_tile::<PACKS>(fours, sums.as_flattened_mut()) } {
            first = fours.count;
        }
    }
    // SAFETY: the caller vouches for all these terms.
    unsafe {
        if N > 2 || (size_of::<U::Register>() == 64 && R * N > 10) {
            // Unrolled, so many sums would spill from their registers, which halves the speed.
            for term in first..terms.count {
                prefetch(terms.ahead.wrapping_offset((term / 4) as isize * terms.ahead_step));
                add_term::<T, U, R, N, PACKS>(unit, terms, term, &mut sums);
            }
            return sums;
        }
        for four in first / 4..terms.count / 4 {
            prefetch(terms.ahead.wrapping_offset(four as isize * terms.ahead_step));
            for term in 0..4 {
                add_term::<T, U, R, N, PACKS>(unit, terms, 4 * four + term, &mut sums);
            }
        }
        for term in terms.count - terms.count % 4..terms.count {
            add_term::<T, U, R, N, PACKS>(unit, terms, term, &mut sums);
        }
    }
    sums
}

/// # Safety
///
/// As for [`accumulate`], with a `term` below their count.
#[inline(always)]
unsafe fn add_term<T: Real, U: Unit<T>, const R: usize, const N: usize, const PACKS: bool>(
    unit: U,
    terms: Terms<T>,
    term: usize,
    sums: &mut [[U::Register; N]; R],
) {
    let lanes = U::LANES;
    let (b, mut factors) = (terms.b.wrapping_offset(term as isize * terms.b_stride), sums[0]);
    for (vector, factor) in factors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these vectors.
        *factor = unit.load(unsafe { slice::from_raw_parts(b.add(vector * lanes), lanes) });
        if PACKS {
            // SAFETY: and for their copy.
            unit.store(*factor, unsafe {
                slice::from_raw_parts_mut(terms.copy.add((term * N + vector) * lanes), lanes)
            });
        }
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these rows.
        let weight = unsafe { *terms.a.offset(row as isize * terms.a_stride).add(term) };
        let weight = unit.splat(weight);
        for vector in 0..N {
            sums[vector] = unit.mul_add(weight, factors[vector], sums[vector]);
        }
    }
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests;
