//! GEMM micro-kernels that need only AVX-512F.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Tiles, assembly, operands::TileOperands, run_on, unit::Unit};
use crate::backends::cpu::{
    math,
    memory::Prefetcher,
    simd::{Avx512F, Lanes, Real},
};

/// # Safety
///
/// As for [`super::run`].
#[target_feature(enable = "avx512f")]
pub unsafe fn run<T: Real, const R: usize, const N: usize, const PACKS: bool>(
    token: Avx512F,
    tiles: &Tiles<T>,
    prefetcher: &mut Prefetcher,
) {
    // SAFETY: the caller vouches for the tiles.
    unsafe { run_on::<T, _, R, N, PACKS>(token, tiles, prefetcher) }
}

impl<T: Real> Unit<T> for Avx512F {
    type Register = __m512;
    const LANES: usize = 64 / size_of::<T>();

    #[inline(always)]
    fn splat(self, value: T) -> __m512 {
        Avx512F::splat(self, value).0
    }

    #[inline(always)]
    fn load(self, values: &[T]) -> __m512 {
        // SAFETY: the `Avx512F` token exists, and the mask keeps the load within `values`.
        unsafe { _mm512_maskz_loadu_ps(mask_of(values), values.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, register: __m512, values: &mut [T]) {
        let mask = mask_of(values);
        // SAFETY: the `Avx512F` token exists, and the mask keeps the store within `values`.
        unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr().cast(), mask, register) }
    }

    #[inline(always)]
    fn add(self, x: __m512, y: __m512) -> __m512 {
        (self.vector::<T>(x) + self.vector(y)).0
    }

    #[inline(always)]
    fn relu(self, x: __m512) -> __m512 {
        math::relu(self.vector::<T>(x)).0
    }

    #[inline(always)]
    fn clamp(self, x: __m512, [low, high]: [T; 2]) -> __m512 {
        math::clamp_to_numbers(
            self.vector(x),
            Avx512F::splat(self, low),
            Avx512F::splat(self, high),
        )
        .0
    }

    #[inline(always)]
    fn mul(self, x: __m512, y: __m512) -> __m512 {
        (self.vector::<T>(x) * self.vector(y)).0
    }

    #[inline(always)]
    fn mul_add(self, x: __m512, y: __m512, z: __m512) -> __m512 {
        self.vector::<T>(x).mul_add(self.vector(y), self.vector(z)).0
    }

    #[inline(always)]
    unsafe fn sum_full_tile<const PACKS: bool>(
        self,
        operands: TileOperands<T>,
        sums: &mut [__m512],
    ) -> bool {
        let is_full = sums.len() == 24;
        if is_full {
            // SAFETY: the `Avx512F` token exists, and the caller vouches for the operands.
            sums.copy_from_slice(unsafe { assembly::avx512::<T, PACKS>(operands) }.as_flattened());
        }
        is_full
    }
}

/// A mask with one bit for every four bytes of `values`, up to the size of a register.
#[inline(always)]
fn mask_of<T>(values: &[T]) -> __mmask16 {
    ((1u32 << (size_of_val(values) / 4).min(16)) - 1) as __mmask16
}
