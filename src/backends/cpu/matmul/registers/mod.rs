//! The inner loops: a few rows of `c` by a few vectors, kept in registers for a whole slab.
#![allow(unsafe_code)]

use std::slice;

use fearless_simd::prelude::*;

use super::terms::Terms;
use crate::backends::cpu::{
    caches::{Upcoming, prefetch},
    simd::{Isa, Native, Real, Vector, lanes, vectorize},
};

pub const ROWS: usize = 6;

/// The vectors in a row of a tile: 2 where there are 16 registers, 4 where there are 32.
#[inline(always)]
pub fn vectors_for(f32_lanes: usize) -> usize {
    if f32_lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Some strips of rows of `a` and `c`, and the panels that they meet.
pub struct Tiles<T> {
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
}

type Kernel<T> = unsafe fn(Isa, &Tiles<T>, &mut Upcoming);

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
/// `a`, `b`, `c` and, if it `PACKS`, `copy` must reach all the tiles, and the last two have no other
/// user. The strips must have `R` rows, and `N` vectors must be the fewest that cover the `columns`.
unsafe fn run<T: Real, const R: usize, const N: usize, const PACKS: bool>(
    isa: Isa,
    tiles: &Tiles<T>,
    upcoming: &mut Upcoming,
) {
    vectorize!(isa, simd => {
        assert!(N <= vectors_for(lanes::<_, f32>(simd)));
        // SAFETY: the caller vouches for the tiles.
        unsafe { run_on::<_, T, Native<_, T>, R, N, PACKS>(simd, tiles, upcoming) }
    });
}

/// # Safety
///
/// As for [`run`], with vectors `V`.
#[inline(always)]
unsafe fn run_on<
    S: Simd,
    T: Real,
    V: SimdFloat<S, Element = T>,
    const R: usize,
    const N: usize,
    const PACKS: bool,
>(
    simd: S,
    tiles: &Tiles<T>,
    upcoming: &mut Upcoming,
) {
    for strip in 0..tiles.strips {
        let first_row = (strip * R) as isize;
        for panel in 0..tiles.panels {
            let c = tiles
                .c
                .wrapping_offset(first_row * tiles.c_stride)
                .wrapping_add(panel * tiles.columns);
            for row in 0..R {
                prefetch(
                    c.wrapping_offset(row as isize * tiles.c_stride)
                        .wrapping_add(tiles.columns - 1),
                );
            }
            // With nothing else to fetch, each panel fetches one row of the next strip.
            let next_row =
                tiles.a.wrapping_offset((first_row + (R + panel % R) as isize) * tiles.a_stride);
            let (ahead, ahead_step) =
                upcoming.next_walk().unwrap_or((next_row.cast(), 4 * size_of::<T>() as isize));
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
            unsafe {
                let sums = accumulate::<S, T, V, R, N, PACKS>(simd, terms);
                // The tests are known in each arm, so the stores of a full tile have none between them.
                match (tiles.beta != T::default(), tiles.columns - (N - 1) * V::LEN) {
                    (false, last) if last == V::LEN && R == ROWS => {
                        store(simd, tiles, sums, c, false, last)
                    }
                    (true, last) if last == V::LEN && R == ROWS => {
                        store(simd, tiles, sums, c, true, last)
                    }
                    (reads_c, last) => store(simd, tiles, sums, c, reads_c, last),
                }
            }
        }
    }
}

/// # Safety
///
/// `terms` must reach `R` rows of `a` and `N` vectors of `b`, and their copy if it `PACKS`.
#[inline(always)]
unsafe fn accumulate<
    S: Simd,
    T: Real,
    V: SimdFloat<S, Element = T>,
    const R: usize,
    const N: usize,
    const PACKS: bool,
>(
    simd: S,
    terms: Terms<T>,
) -> [[V; N]; R] {
    let zero = V::splat(simd, T::default());
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
    let (mut sums, mut first) = ([[zero; N]; R], 0);
    #[cfg(target_arch = "x86_64")]
    if R == ROWS && N == 2 && S::f32s::LEN == 8 && size_of::<V>() == 32 && terms.count >= 4 {
        first = terms.count - terms.count % 4;
        // SAFETY: only AVX2 has eight lanes, and the caller vouches for the terms.
        let bits = unsafe { super::avx2::accumulate::<T, PACKS>(Terms { count: first, ..terms }) };
        for row in 0..R {
            for vector in 0..N {
                sums[row][vector] = SimdBase::from_slice(
                    simd,
                    bytemuck::cast_slice(&bytemuck::cast::<_, [u64; 4]>(bits[row][vector])),
                );
            }
        }
    }
    // SAFETY: the caller vouches for all these terms.
    unsafe {
        if N > 2 {
            // Unrolled, so many sums would spill from their registers, which halves the speed.
            for term in 0..terms.count {
                prefetch(terms.ahead.wrapping_offset((term / 4) as isize * terms.ahead_step));
                add_term::<S, T, V, R, N, PACKS>(simd, terms, term, &mut sums);
            }
            return sums;
        }
        for four in first / 4..terms.count / 4 {
            prefetch(terms.ahead.wrapping_offset(four as isize * terms.ahead_step));
            for term in 0..4 {
                add_term::<S, T, V, R, N, PACKS>(simd, terms, 4 * four + term, &mut sums);
            }
        }
        for term in terms.count - terms.count % 4..terms.count {
            add_term::<S, T, V, R, N, PACKS>(simd, terms, term, &mut sums);
        }
    }
    sums
}

/// # Safety
///
/// As for [`accumulate`], with a `term` below their count.
#[inline(always)]
unsafe fn add_term<
    S: Simd,
    T: Real,
    V: SimdFloat<S, Element = T>,
    const R: usize,
    const N: usize,
    const PACKS: bool,
>(
    simd: S,
    terms: Terms<T>,
    term: usize,
    sums: &mut [[V; N]; R],
) {
    let lanes = V::LEN;
    let (b, mut factors) = (terms.b.wrapping_offset(term as isize * terms.b_stride), sums[0]);
    for (vector, factor) in factors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these vectors.
        *factor = SimdBase::from_slice(simd, unsafe {
            slice::from_raw_parts(b.add(vector * lanes), lanes)
        });
        if PACKS {
            // SAFETY: and for their copy.
            factor.store_slice(unsafe {
                slice::from_raw_parts_mut(terms.copy.add((term * N + vector) * lanes), lanes)
            });
        }
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these rows.
        let weight = unsafe { *terms.a.offset(row as isize * terms.a_stride).add(term) };
        let weight = V::splat(simd, weight);
        for vector in 0..N {
            sums[vector] = weight.mul_add(factors[vector], sums[vector]);
        }
    }
}

/// # Safety
///
/// As for [`run`], with `c` at the columns of one of the tiles, whose last vector has `last_len`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]
unsafe fn store<S: Simd, T: Real, V: SimdFloat<S, Element = T>, const R: usize, const N: usize>(
    simd: S,
    tiles: &Tiles<T>,
    sums: [[V; N]; R],
    c: *mut T,
    reads_c: bool,
    last_len: usize,
) {
    let lanes = V::LEN;
    let (alpha, beta) = (V::splat(simd, tiles.alpha), V::splat(simd, tiles.beta));
    for row in 0..R {
        for vector in 0..N {
            let sum = sums[row][vector] * alpha;
            let start =
                c.wrapping_offset(row as isize * tiles.c_stride).wrapping_add(vector * lanes);
            if vector + 1 < N || last_len == lanes {
                // SAFETY: these columns are within the row, which has no other user.
                let c = unsafe { slice::from_raw_parts_mut(start, lanes) };
                let sum = if reads_c { beta.mul_add(V::from_slice(simd, c), sum) } else { sum };
                sum.store_slice(c);
            } else {
                // SAFETY: as above.
                let c = unsafe { slice::from_raw_parts_mut(start, last_len) };
                let sum =
                    if reads_c { beta.mul_add(Vector::from_partial(c, sum), sum) } else { sum };
                sum.store_partial(c);
            }
        }
    }
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests;
