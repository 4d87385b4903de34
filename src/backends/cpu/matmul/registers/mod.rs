//! The float micro-kernels. Each keeps a tile of `c`, a few rows by a few vectors, in registers for a whole K block.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod assembly;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod indirect;
mod operands;
mod store;
mod unit;

use std::slice;

use fearless_simd::prelude::*;
use operands::TileOperands;
pub use store::Place;
pub use unit::{Portable, Unit};

use crate::backends::cpu::{
    epilogue::Prefix,
    memory::{Prefetcher, prefetch},
    simd::{Isa, Native, Real, vectorize},
};

pub const ROWS: usize = 6;

/// The number of vectors in a row of a tile: 2 with 16 vector registers, and 4 with 32.
#[inline(always)]
pub const fn vectors_for(f32_lanes: usize) -> usize {
    if f32_lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Whether a tile of this many vectors can run on portable vectors of this width. No code is generated for other
/// combinations.
const fn is_portable(f32_lanes: usize, vectors: usize) -> bool {
    vectors <= vectors_for(f32_lanes) && (f32_lanes < 16 || cfg!(target_arch = "x86"))
}

/// The work of one micro-kernel call: some strips of `a` and `c`, and the panels of `b` that they are multiplied by.
pub struct Tiles<'a, T> {
    pub a: *const T,
    pub a_stride: isize,
    pub b: *const T,
    pub b_stride: isize,
    pub panel_stride: usize,
    /// Where a packing kernel writes the panels, one after another.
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

    /// The destination of the tile at this row and panel. This also prefetches the destination if the tile takes long
    /// enough to hide the latency. Otherwise it prefetches the destination of a later strip.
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

type TileKernel<T> = unsafe fn(Isa, &Tiles<T>, &mut Prefetcher);

pub fn kernel<T: Real>(rows: usize, vectors: usize) -> TileKernel<T> {
    macro_rules! table {
        ($($rows:literal)*) => {
            [$([run::<T, $rows, 1, false>, run::<T, $rows, 2, false>, run::<T, $rows, 3, false>, run::<T, $rows, 4, false>]),*]
        };
    }
    let table: &[[TileKernel<T>; 4]; ROWS] = const { &table!(1 2 3 4 5 6) };
    table[rows - 1][vectors - 1]
}

/// The micro-kernel for a full tile that also packs the panels as it reads them.
pub fn packing_kernel<T: Real>(vectors: usize) -> TileKernel<T> {
    if vectors == 2 { run::<T, ROWS, 2, true> } else { run::<T, ROWS, 4, true> }
}

/// # Safety
///
/// `a`, `b`, the prefix, `c` and, with `PACKS`, `copy` must be valid for all the tiles. Nothing else may access `c` or
/// `copy`. The strips must have `R` rows, and `N` must be the fewest vectors that cover `columns`.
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
        unreachable!("this SIMD level has no tile of this width")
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
            // If the prefetcher has nothing to fetch, each panel prefetches one row of the next strip.
            let next_row =
                tiles.a.wrapping_offset((first_row + (R + panel % R) as isize) * tiles.a_stride);
            let (ahead, ahead_step) =
                prefetcher.next_walk().unwrap_or((next_row.cast(), 4 * size_of::<T>() as isize));
            let operands = TileOperands {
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
            unsafe { tiles.store(unit, accumulate::<T, U, R, N, PACKS>(unit, operands), place) };
        }
    }
}

/// # Safety
///
/// `operands` must be valid for `R` rows of `a` and `N` vectors in each row of `b`, and with `PACKS` for the copy of
/// those vectors.
#[inline(always)]
unsafe fn accumulate<T: Real, U: Unit<T>, const R: usize, const N: usize, const PACKS: bool>(
    unit: U,
    operands: TileOperands<T>,
) -> [[U::Register; N]; R] {
    let (mut sums, mut first) = ([[unit.splat(T::default()); N]; R], 0);
    let fours = TileOperands { count: operands.count - operands.count % 4, ..operands };
    if R == ROWS && fours.count > 0 {
        // SAFETY: the caller vouches for the operands, and `fours.count` is a nonzero multiple of 4.
        if unsafe { unit.sum_full_tile::<PACKS>(fours, sums.as_flattened_mut()) } {
            first = fours.count;
        }
    }
    // SAFETY: the caller vouches for the operands at every index below `operands.count`.
    unsafe {
        if N > 2 || (size_of::<U::Register>() == 64 && R * N > 10) {
            // If this loop were unrolled, this many sums would spill from their registers, which halves the speed.
            for k_index in first..operands.count {
                prefetch(
                    operands.ahead.wrapping_offset((k_index / 4) as isize * operands.ahead_step),
                );
                add_k_step::<T, U, R, N, PACKS>(unit, operands, k_index, &mut sums);
            }
            return sums;
        }
        for four in first / 4..operands.count / 4 {
            prefetch(operands.ahead.wrapping_offset(four as isize * operands.ahead_step));
            for k_index in 0..4 {
                add_k_step::<T, U, R, N, PACKS>(unit, operands, 4 * four + k_index, &mut sums);
            }
        }
        for k_index in operands.count - operands.count % 4..operands.count {
            add_k_step::<T, U, R, N, PACKS>(unit, operands, k_index, &mut sums);
        }
    }
    sums
}

/// # Safety
///
/// As for [`accumulate`], and `k_index` must be less than `operands.count`.
#[inline(always)]
unsafe fn add_k_step<T: Real, U: Unit<T>, const R: usize, const N: usize, const PACKS: bool>(
    unit: U,
    operands: TileOperands<T>,
    k_index: usize,
    sums: &mut [[U::Register; N]; R],
) {
    let lanes = U::LANES;
    let (b, mut b_vectors) =
        (operands.b.wrapping_offset(k_index as isize * operands.b_stride), sums[0]);
    for (vector, b_vector) in b_vectors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these vectors.
        *b_vector = unit.load(unsafe { slice::from_raw_parts(b.add(vector * lanes), lanes) });
        if PACKS {
            // SAFETY: the caller also vouches for the copy of these vectors.
            unit.store(*b_vector, unsafe {
                slice::from_raw_parts_mut(operands.copy.add((k_index * N + vector) * lanes), lanes)
            });
        }
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these rows.
        let weight = unsafe { *operands.a.offset(row as isize * operands.a_stride).add(k_index) };
        let weight = unit.splat(weight);
        for vector in 0..N {
            sums[vector] = unit.mul_add(weight, b_vectors[vector], sums[vector]);
        }
    }
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests;
