//! The few vector instructions that a tile needs.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::operands::TileOperands;
use crate::backends::cpu::{
    math,
    simd::{Real, Vector},
};

/// A vector unit of this processor, with lanes of `T`.
pub trait Unit<T>: Copy {
    type Register: Copy;
    const LANES: usize;

    fn splat(self, value: T) -> Self::Register;
    /// Lanes past the end of `values` are 0.
    fn load(self, values: &[T]) -> Self::Register;
    /// Stores as many lanes as `values` has room for.
    fn store(self, register: Self::Register, values: &mut [T]);
    fn add(self, x: Self::Register, y: Self::Register) -> Self::Register;
    fn mul(self, x: Self::Register, y: Self::Register) -> Self::Register;
    fn relu(self, x: Self::Register) -> Self::Register;
    /// Neither bound is NaN.
    fn clamp(self, x: Self::Register, bounds: [T; 2]) -> Self::Register;
    fn mul_add(self, x: Self::Register, y: Self::Register, z: Self::Register) -> Self::Register;

    /// Computes the sums of six rows, if there is assembly for a tile of `sums.len()` registers. Returns whether it
    /// did.
    ///
    /// # Safety
    ///
    /// `operands` must be valid for that tile and, with `PACKS`, for the copy of its panel. `operands.count` must be a
    /// nonzero multiple of 4.
    unsafe fn sum_full_tile<const PACKS: bool>(
        self,
        operands: TileOperands<T>,
        sums: &mut [Self::Register],
    ) -> bool;
}

/// Vectors `V` at the SIMD level `S`.
#[derive(Clone, Copy)]
pub struct Portable<S, V>(S, PhantomData<V>);

impl<S, V> Portable<S, V> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Portable(simd, PhantomData)
    }
}

impl<S: Simd, T: Real, V: SimdFloat<S, Element = T>> Unit<T> for Portable<S, V> {
    type Register = V;
    const LANES: usize = V::LEN;

    #[inline(always)]
    fn splat(self, value: T) -> V {
        V::splat(self.0, value)
    }

    #[inline(always)]
    fn load(self, values: &[T]) -> V {
        match values.len() == V::LEN {
            true => V::from_slice(self.0, values),
            false => Vector::from_partial(values, self.splat(T::default())),
        }
    }

    #[inline(always)]
    fn store(self, register: V, values: &mut [T]) {
        match values.len() == V::LEN {
            true => register.store_slice(values),
            false => register.store_partial(values),
        }
    }

    #[inline(always)]
    fn add(self, x: V, y: V) -> V {
        x + y
    }

    #[inline(always)]
    fn relu(self, x: V) -> V {
        math::relu(x)
    }

    #[inline(always)]
    fn clamp(self, x: V, [low, high]: [T; 2]) -> V {
        math::clamp_to_numbers(x, self.splat(low), self.splat(high))
    }

    #[inline(always)]
    fn mul(self, x: V, y: V) -> V {
        x * y
    }

    #[inline(always)]
    fn mul_add(self, x: V, y: V, z: V) -> V {
        x.mul_add(y, z)
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    unsafe fn sum_full_tile<const PACKS: bool>(
        self,
        operands: TileOperands<T>,
        sums: &mut [V],
    ) -> bool {
        #[cfg(target_arch = "x86_64")]
        if sums.len() == 12 && S::f32s::LEN == 8 && size_of::<V>() == 32 {
            // SAFETY: only AVX2 has eight lanes, and the caller vouches for the operands.
            let bits = unsafe { super::assembly::avx2::<T, PACKS>(operands) };
            for (sum, &bits) in sums.iter_mut().zip(bits.as_flattened()) {
                *sum = self.load(bytemuck::cast_slice(&bytemuck::cast::<_, [u64; 4]>(bits)));
            }
            return true;
        }
        false
    }
}
