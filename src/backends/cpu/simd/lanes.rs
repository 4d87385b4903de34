//! The vector operations that the maths functions need, as a trait of our own, so that they also run on vector types
//! that `fearless_simd` lacks.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Shl, Shr, Sub};

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, SimdMask};

use super::real::{Real, Vector};

/// A vector that holds `LEN` floats and nothing else, at the SIMD level whose token is `S`. The methods have the same
/// meaning as in `fearless_simd`.
pub trait Lanes<S>:
    Copy
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    type Element: Real;
    type Mask: Mask<S, Self>;
    type Bits: Copy
        + Not<Output = Self::Bits>
        + Add<Output = Self::Bits>
        + Sub<Output = Self::Bits>
        + BitAnd<Output = Self::Bits>
        + BitOr<Output = Self::Bits>
        + Shl<u32, Output = Self::Bits>
        + Shr<u32, Output = Self::Bits>;
    const LEN: usize;

    fn all(self, value: f64) -> Self;
    fn as_mut_slice(&mut self) -> &mut [Self::Element];
    fn to_bits(self) -> Self::Bits;
    fn from_bits(bits: Self::Bits) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn round_ties_even(self) -> Self;
    fn min(self, other: Self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn mul_sub(self, factor: Self, term: Self) -> Self;
    fn simd_eq(self, other: Self) -> Self::Mask;
    fn simd_lt(self, other: Self) -> Self::Mask;
    fn simd_le(self, other: Self) -> Self::Mask;
    fn simd_gt(self, other: Self) -> Self::Mask;
    fn simd_ge(self, other: Self) -> Self::Mask;
    fn is_nan(self) -> Self::Mask;
}

pub trait Mask<S, V>:
    Copy + Not<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self>
{
    fn select(self, if_so: V, if_not: V) -> V;
    fn all_true(self) -> bool;
}

macro_rules! forward {
    ($($Trait:ident::$name:ident($($arg:ident),*) -> $Result:ty;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: V),*) -> $Result {
            $Trait::$name(self, $($arg),*)
        }
    )*};
}

impl<S: Simd, V: Vector<S>> Lanes<S> for V {
    type Element = V::Element;
    type Mask = V::Mask;
    type Bits = V::Bits;
    const LEN: usize = V::LEN;

    #[inline(always)]
    fn all(self, value: f64) -> V {
        Vector::all(self, value)
    }

    #[inline(always)]
    fn as_mut_slice(&mut self) -> &mut [V::Element] {
        SimdBase::as_mut_slice(self)
    }

    #[inline(always)]
    fn from_bits(bits: V::Bits) -> V {
        SimdFloat::from_bits(bits)
    }

    forward! {
        SimdFloat::to_bits() -> V::Bits;
        SimdBase::abs() -> V;
        SimdFloat::sqrt() -> V;
        SimdFloat::round_ties_even() -> V;
        SimdBase::min(other) -> V;
        SimdFloat::copysign(sign) -> V;
        SimdFloat::mul_add(factor, term) -> V;
        SimdFloat::mul_sub(factor, term) -> V;
        SimdBase::simd_eq(other) -> V::Mask;
        SimdBase::simd_lt(other) -> V::Mask;
        SimdBase::simd_le(other) -> V::Mask;
        SimdBase::simd_gt(other) -> V::Mask;
        SimdBase::simd_ge(other) -> V::Mask;
        SimdFloat::is_nan() -> V::Mask;
    }
}

impl<S: Simd, V: Vector<S>> Mask<S, V> for V::Mask {
    #[inline(always)]
    fn select(self, if_so: V, if_not: V) -> V {
        Select::select(self, if_so, if_not)
    }

    #[inline(always)]
    fn all_true(self) -> bool {
        SimdMask::all_true(self)
    }
}
