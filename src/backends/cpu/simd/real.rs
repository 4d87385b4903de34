//! The float types that kernels are written over, and their vectors.

use bytemuck::Pod;
use fearless_simd::{SimdFloatElement, f32x16, f64x8, prelude::*};

use super::{constants::Constants, integer::Integer};
use crate::base::{Element, Scalar};

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + Element + Pod + Constants {
    /// A vector of 512 bits at any SIMD level. Where that takes several registers, their long dependency chains
    /// overlap.
    type Wide<S: Simd>: SimdFloat<S, Element = Self>;

    /// The signed integer of the same width.
    type Whole: Integer;

    fn truncated(self) -> Self;
    fn floored(self) -> Self;
    /// Rounds to the nearest whole number, with ties to even.
    fn rounded(self) -> Self;
    /// `self * factor + term`, rounded once.
    fn fused(self, factor: Self, term: Self) -> Self;

    #[inline(always)]
    fn as_whole(self) -> Self::Whole {
        bytemuck::cast(self)
    }

    #[inline(always)]
    fn from_whole(bits: Self::Whole) -> Self {
        bytemuck::cast(bits)
    }

    #[inline(always)]
    fn has_sign_bit(self) -> bool {
        self.as_whole() < Self::Whole::ZERO
    }

    #[inline(always)]
    fn magnitude(self) -> Self {
        Self::from_whole(self.as_whole() & Self::Whole::RANGE[1])
    }

    #[inline(always)]
    fn is_finite(self) -> bool {
        self.magnitude() < Self::of(f64::INFINITY)
    }

    #[inline(always)]
    fn with_sign_of(self, other: Self) -> Self {
        Self::from_whole(self.magnitude().as_whole() | other.as_whole() & Self::Whole::RANGE[0])
    }

    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::from_scalar(Scalar::Float(value))
    }

    #[inline(always)]
    fn to_f64(self) -> f64 {
        self.to_scalar().to_f64()
    }
}

macro_rules! reals {
    ($($type:ty: $wide:ident, $whole:ty;)*) => {$(
        impl Real for $type {
            type Wide<S: Simd> = $wide<S>;
            type Whole = $whole;

            #[inline(always)]
            fn truncated(self) -> Self { self.trunc() }
            #[inline(always)]
            fn floored(self) -> Self { self.floor() }
            #[inline(always)]
            fn rounded(self) -> Self { self.round_ties_even() }
            #[inline(always)]
            fn fused(self, factor: Self, term: Self) -> Self { self.mul_add(factor, term) }
        }
    )*};
}

reals! {
    f32: f32x16, i32;
    f64: f64x8, i64;
}

/// Evaluates the body with `$T` naming the type that a float dtype computes in.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == $crate::base::DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}

pub(crate) use with_real;

/// The widest vector of `T` at level `S`.
pub type Native<S, T> = <T as SimdFloatElement>::Native<S>;

pub type Wide<S, T> = <T as Real>::Wide<S>;

#[inline(always)]
pub fn lanes<S: Simd, T: Real>(_: S) -> usize {
    Native::<S, T>::LEN
}

/// A vector of `f32` or `f64`.
pub trait Vector<S: Simd>: SimdFloat<S, Element: Real> {
    /// A vector of this type with `value` in every lane.
    #[inline(always)]
    fn all(self, value: f64) -> Self {
        Self::splat(self.token(), Real::of(value))
    }

    /// Loads fewer values than there are lanes, and takes the rest from `padding`.
    #[inline(always)]
    fn from_partial(values: &[Self::Element], padding: Self) -> Self {
        Self::from_fn(
            padding.token(),
            #[inline(always)]
            |lane| values.get(lane).copied().unwrap_or(padding[lane]),
        )
    }

    /// Stores as many lanes as `values` has room for.
    #[inline(always)]
    fn store_partial(self, values: &mut [Self::Element]) {
        // A loop over all lanes is unrolled, whereas a loop over `values` would become a call of `memcpy`.
        for lane in 0..Self::LEN {
            if let Some(value) = values.get_mut(lane) {
                *value = self[lane];
            }
        }
    }
}

impl<S: Simd, V: SimdFloat<S, Element: Real>> Vector<S> for V {}

#[inline(always)]
pub fn load<S: Simd, V: Vector<S>>(simd: S, values: &[V::Element], at: usize) -> V {
    V::from_slice(simd, &values[at..at + V::LEN])
}
