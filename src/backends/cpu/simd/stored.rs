//! Storage types that are widened to the compute type as they are loaded into a register.
#![cfg_attr(target_arch = "aarch64", allow(unsafe_code))]

use bytemuck::Pod;
use fearless_simd::prelude::*;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::real::{Real, Vector};

/// A type that is loaded as `T`: `T` itself, a 16-bit float, or the `i8` of a quantised key-value cache.
pub trait Stored<T: Real>: Pod {
    /// Loads and widens the first `V::LEN` values. `V::LEN` is 4, 8 or 16.
    fn load<S: Simd, V: Vector<S, Element = T>>(simd: S, values: &[Self]) -> V;
    fn widened(self) -> T;
}

impl<T: Real> Stored<T> for T {
    #[inline(always)]
    fn load<S: Simd, V: Vector<S, Element = T>>(simd: S, values: &[T]) -> V {
        V::from_slice(simd, &values[..V::LEN])
    }

    #[inline(always)]
    fn widened(self) -> T {
        self
    }
}

impl<T: Real> Stored<T> for bf16 {
    #[inline(always)]
    fn load<S: Simd, V: Vector<S, Element = T>>(simd: S, values: &[bf16]) -> V {
        widen(simd, values, |narrow, wide| {
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = simd.level().as_avx2() {
                return x86::from_bf16(avx2, narrow, wide);
            }
            wide.iter_mut().zip(narrow).for_each(|(wide, &narrow)| *wide = narrow.widened());
        })
    }

    #[inline(always)]
    fn widened(self) -> T {
        T::of(f32::from_bits(u32::from(self.to_bits()) << 16).into())
    }
}

impl<T: Real> Stored<T> for f16 {
    #[inline(always)]
    fn load<S: Simd, V: Vector<S, Element = T>>(simd: S, values: &[f16]) -> V {
        widen(simd, values, |narrow, wide| {
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = simd.level().as_avx2() {
                return x86::from_f16(avx2, narrow, wide);
            }
            #[cfg(target_arch = "aarch64")]
            if simd.level().as_neon().is_some() {
                return from_f16_by_neon(narrow, wide);
            }
            narrow.convert_to_f32_slice(wide);
        })
    }

    #[inline(always)]
    fn widened(self) -> T {
        T::of(self.to_f32().into())
    }
}

impl Stored<f32> for i8 {
    #[inline(always)]
    fn load<S: Simd, V: Vector<S, Element = f32>>(simd: S, values: &[i8]) -> V {
        let values = &values[..V::LEN];
        V::from_fn(
            simd,
            #[inline(always)]
            |lane| values[lane].into(),
        )
    }

    #[inline(always)]
    fn widened(self) -> f32 {
        self.into()
    }
}

#[inline(always)]
fn widen<S: Simd, V: Vector<S>, W>(simd: S, values: &[W], convert: impl Fn(&[W], &mut [f32])) -> V {
    let mut wide = [0.0; 16];
    convert(&values[..V::LEN], &mut wide[..V::LEN]);
    V::from_slice(simd, bytemuck::cast_slice(&wide[..V::LEN]))
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use half::{bf16, f16};

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn from_bf16(_avx2: Avx2, narrow: &[bf16], wide: &mut [f32]) {
            // One shuffle moves each value to the top of its lane. An index byte of 0x80 produces a zero.
            let places =
                cast([0u32, 1, 2, 3, 4, 5, 6, 7].map(|lane| 0x0100_8080 + lane * 0x0202_0000));
            for (wide, &narrow) in
                wide.as_chunks_mut::<8>().0.iter_mut().zip(narrow.as_chunks::<8>().0)
            {
                *wide =
                    cast(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(narrow)), places));
            }
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn from_f16(_avx2: Avx2, narrow: &[f16], wide: &mut [f32]) {
            for (wide, &narrow) in
                wide.as_chunks_mut::<8>().0.iter_mut().zip(narrow.as_chunks::<8>().0)
            {
                *wide = cast(_mm256_cvtph_ps(cast(narrow)));
            }
        }
    );
}

/// Uses inline assembly, because the intrinsic is not stable in the oldest Rust that the crate supports.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn from_f16_by_neon(narrow: &[f16], wide: &mut [f32]) {
    use std::arch::{aarch64::*, asm};
    for (wide, &narrow) in wide.as_chunks_mut::<4>().0.iter_mut().zip(narrow.as_chunks::<4>().0) {
        let (from, to): (uint16x4_t, float32x4_t);
        from = bytemuck::cast(narrow);
        // SAFETY: the instruction is part of NEON, and touches only these registers.
        unsafe {
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) to, in(vreg) from, options(pure, nomem, nostack))
        };
        *wide = bytemuck::cast(to);
    }
}

/// Calls `$function::<$T, W>`, where `W` is the storage type of `$dtype` and `$T` is its compute type.
macro_rules! with_stored {
    ($dtype:expr, $function:ident::<$T:ty>($($argument:expr),*)) => {
        // The condition is a constant, so no code is generated for widening to `f64`.
        if const { size_of::<$T>() == 8 } {
            $function::<$T, $T>($($argument),*)
        } else {
            match $dtype {
                $crate::base::DType::F16 => $function::<$T, half::f16>($($argument),*),
                $crate::base::DType::BF16 => $function::<$T, half::bf16>($($argument),*),
                _ => $function::<$T, $T>($($argument),*),
            }
        }
    };
}

pub(crate) use with_stored;
