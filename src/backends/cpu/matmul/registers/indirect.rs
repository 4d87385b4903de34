//! Tiles whose left factor is read through two lists of offsets: one for its rows, and one for its terms.
//!
//! The patches of a convolution are such a matrix, and so is their transpose. Neither needs to be copied.
#![allow(unsafe_code)]

use std::slice;

use fearless_simd::prelude::*;

use super::{
    ROWS, Tiles,
    unit::{Portable, Unit},
};
use crate::backends::cpu::{
    memory::{Prefetcher, prefetch},
    simd::{Isa, Native, Real, vectorize},
};

/// Takes the offsets of the rows, then those of the terms.
type Kernel<T> = unsafe fn(Isa, &Tiles<T>, [&[usize]; 2], &mut Prefetcher);

/// For strips of at most `rows` rows.
pub fn kernel<T: Real>(rows: usize, vectors: usize) -> Kernel<T> {
    macro_rules! table {
        ($($rows:expr),*) => { [$([run::<T, $rows, 1>, run::<T, $rows, 2>, run::<T, $rows, 3>, run::<T, $rows, 4>]),*] };
    }
    let table: &[[Kernel<T>; 4]; 2] = const { &table!(3, ROWS) };
    table[usize::from(rows > 3)][vectors - 1]
}

/// # Safety
///
/// As for [`super::run`], but the `offsets` give the rows and the terms: `a` must reach the sum of any two, one from
/// each list. `c` needs only as many rows as are listed, and `strips` is not read.
unsafe fn run<T: Real, const R: usize, const N: usize>(
    isa: Isa,
    tiles: &Tiles<T>,
    offsets: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = isa.foundation {
        return token.vectorize(
            #[inline(always)]
            // SAFETY: the caller vouches for the tiles.
            || unsafe { run_on::<T, _, R, N>(token, tiles, offsets, prefetcher) },
        );
    }
    // SAFETY: the caller vouches for the tiles.
    vectorize!(isa, simd => unsafe { run_portably::<_, T, R, N>(simd, tiles, offsets, prefetcher) });
}

/// # Safety
///
/// As for [`run`].
#[inline(always)]
unsafe fn run_portably<S: Simd, T: Real, const R: usize, const N: usize>(
    simd: S,
    tiles: &Tiles<T>,
    offsets: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    if const { super::is_portable(S::f32s::LEN, N) } {
        let unit = Portable::<S, Native<S, T>>::new(simd);
        // SAFETY: the caller vouches for the tiles.
        unsafe { run_on::<T, _, R, N>(unit, tiles, offsets, prefetcher) }
    } else {
        unreachable!("this level has no such tile")
    }
}

/// # Safety
///
/// As for [`run`], with the vectors of `unit`.
#[inline(always)]
unsafe fn run_on<T: Real, U: Unit<T>, const R: usize, const N: usize>(
    unit: U,
    tiles: &Tiles<T>,
    [rows, terms]: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    for (strip, rows) in rows.chunks(R).enumerate() {
        // A short strip repeats its last row, and drops those sums.
        let mut starts = [tiles.a; R];
        for (row, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(rows[row.min(rows.len() - 1)]);
        }
        for panel in 0..tiles.panels {
            let place = tiles.place::<U, R, N>([strip * R, panel], rows.len());
            let mut b = tiles.b.wrapping_add(panel * tiles.panel_stride);
            let (mut ahead, step) = prefetcher.next_walk().unwrap_or((b.cast(), 0));
            let mut sums = [[unit.splat(T::default()); N]; R];
            for &term in terms {
                // Narrow tiles have no load to spare, and their few weights stay in the cache.
                if N > 1 {
                    prefetch(ahead);
                }
                let mut factors = sums[0];
                for (vector, factor) in factors.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for a row of `b` for each term.
                    *factor = unit
                        .load(unsafe { slice::from_raw_parts(b.add(vector * U::LANES), U::LANES) });
                }
                for row in 0..R {
                    // SAFETY: the caller vouches for the sum of these two offsets.
                    let weight = unit.splat(unsafe { *starts[row].add(term) });
                    for vector in 0..N {
                        sums[row][vector] =
                            unit.mul_add(weight, factors[vector], sums[row][vector]);
                    }
                }
                (b, ahead) = (b.wrapping_offset(tiles.b_stride), ahead.wrapping_offset(step / 4));
            }
            // SAFETY: the caller vouches for these rows of `c`.
            unsafe { tiles.store(unit, sums, place) };
        }
    }
}
