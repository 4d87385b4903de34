//! Micro-kernels that read their left operand through two lists of offsets: one for its rows, and one along K.
//!
//! The im2col patches of a convolution can be addressed in this way, and so can their transpose. Neither needs to be
//! copied.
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

/// The two slices are the offsets of the rows and the offsets along K.
pub type IndirectKernel<T> = unsafe fn(Isa, &Tiles<T>, [&[usize]; 2], &mut Prefetcher);

macro_rules! table {
    ($run:ident) => { const { &table!($run: 3, ROWS) } };
    ($run:ident: $($rows:expr),*) => {
        [$([$run::<T, $rows, 1> as IndirectKernel<T>, $run::<T, $rows, 2>, $run::<T, $rows, 3>, $run::<T, $rows, 4>]),*]
    };
}

/// The micro-kernel for strips of at most `rows` rows.
pub fn kernel<T: Real>(rows: usize, vectors: usize) -> IndirectKernel<T> {
    table!(run)[usize::from(rows > 3)][vectors - 1]
}

/// As [`kernel`], for operands whose elements are pairs of bf16. Each vector of a row of `b` lies in its own quarter of
/// the panel.
#[cfg(target_arch = "x86_64")]
pub fn kernel_for_pairs<T: Real>(rows: usize, vectors: usize) -> IndirectKernel<T> {
    if const { size_of::<T>() != 4 } {
        unreachable!("the sums of bf16 are `f32`s")
    } else {
        table!(run_pairs)[usize::from(rows > 3)][vectors - 1]
    }
}

/// # Safety
///
/// As for [`run`]. The processor must have `vdpbf16ps`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn run_pairs<T: Real, const R: usize, const N: usize>(
    isa: Isa,
    tiles: &Tiles<T>,
    offsets: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};

    let token = isa.avx512f.expect("`vdpbf16ps` implies AVX-512F");
    // SAFETY: both vector types are 64 plain bytes.
    let pairs = |vector| unsafe { std::mem::transmute::<__m512, __m512bh>(vector) };
    let add_dot = |a, b, sum| _mm512_dpbf16_ps(sum, pairs(b), pairs(a));
    // SAFETY: the caller vouches for the tiles.
    unsafe {
        run_with::<T, _, R, N>(token, tiles, offsets, prefetcher, tiles.panel_stride / 4, add_dot)
    }
}

/// # Safety
///
/// As for [`super::run`], but `offsets` lists the rows and the positions along K: `a` must be valid at the sum of any
/// two offsets, one from each list. `c` needs only as many rows as are listed, and `strips` is not read.
unsafe fn run<T: Real, const R: usize, const N: usize>(
    isa: Isa,
    tiles: &Tiles<T>,
    offsets: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = isa.avx512f {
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
        unreachable!("this SIMD level has no tile of this width")
    }
}

/// # Safety
///
/// As for [`run`], with the vectors of `unit`.
#[inline(always)]
unsafe fn run_on<T: Real, U: Unit<T>, const R: usize, const N: usize>(
    unit: U,
    tiles: &Tiles<T>,
    offsets: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
) {
    // SAFETY: the caller vouches for the tiles.
    unsafe {
        run_with::<T, U, R, N>(
            unit,
            tiles,
            offsets,
            prefetcher,
            U::LANES,
            #[inline(always)]
            |a, b, sum| unit.mul_add(a, b, sum),
        )
    }
}

/// # Safety
///
/// As for [`run_on`], where the vectors of a row of `b` lie `vector_stride` elements apart.
#[inline(always)]
unsafe fn run_with<T: Real, U: Unit<T>, const R: usize, const N: usize>(
    unit: U,
    tiles: &Tiles<T>,
    [rows, k_offsets]: [&[usize]; 2],
    prefetcher: &mut Prefetcher,
    vector_stride: usize,
    mul_add: impl Fn(U::Register, U::Register, U::Register) -> U::Register,
) {
    for (strip, rows) in rows.chunks(R).enumerate() {
        // A short strip repeats its last row, and the extra sums are discarded.
        let mut starts = [tiles.a; R];
        for (row, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(rows[row.min(rows.len() - 1)]);
        }
        for panel in 0..tiles.panels {
            let place = tiles.place::<U, R, N>([strip * R, panel], rows.len());
            let mut b = tiles.b.wrapping_add(panel * tiles.panel_stride);
            let (mut ahead, step) = prefetcher.next_walk().unwrap_or((b.cast(), 0));
            let mut sums = [[unit.splat(T::default()); N]; R];
            for &k_offset in k_offsets {
                // Tiles that are one vector wide are bound by their loads, and their few weights stay in the cache.
                if N > 1 {
                    prefetch(ahead);
                }
                let mut b_vectors = sums[0];
                for (vector, b_vector) in b_vectors.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for a row of `b` for each offset along K.
                    *b_vector = unit.load(unsafe {
                        slice::from_raw_parts(b.add(vector * vector_stride), U::LANES)
                    });
                }
                for row in 0..R {
                    // SAFETY: the caller vouches for the sum of these two offsets.
                    let weight = unit.splat(unsafe { *starts[row].add(k_offset) });
                    for vector in 0..N {
                        sums[row][vector] = mul_add(weight, b_vectors[vector], sums[row][vector]);
                    }
                }
                (b, ahead) = (b.wrapping_offset(tiles.b_stride), ahead.wrapping_offset(step / 4));
            }
            // SAFETY: the caller vouches for these rows of `c`.
            unsafe { tiles.store(unit, sums, place) };
        }
    }
}
