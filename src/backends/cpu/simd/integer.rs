//! The trait that integer kernels are generic over. All its arithmetic wraps.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use bytemuck::Pod;

use crate::base::Element;

pub trait Integer:
    Element
    + Pod
    + Ord
    + Not<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    /// The unsigned type of the same width. Wrapping operations give the same bits for both, so they share kernels.
    type Unsigned: Integer;
    const BITS: u32;
    const IS_SIGNED: bool;
    const ZERO: Self;
    const ONE: Self;
    const RANGE: [Self; 2];

    fn of(bits: u64) -> Self;
    /// The value as 64 bits, sign-extended if the type is signed.
    fn bits(self) -> u64;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The upper half of the product.
    fn high_product(self, other: Self) -> Self;
    /// Division that rounds towards zero, and gives 0 for a divisor of 0.
    fn over(self, other: Self) -> Self;
    /// Shifts left. Here and in `right`, `count` must be less than the type's width in bits.
    fn left(self, count: u32) -> Self;
    fn right(self, count: u32) -> Self;

    #[inline(always)]
    fn cast<T: Integer>(self) -> T {
        T::of(self.bits())
    }

    /// All ones if the value is negative, and otherwise 0.
    #[inline(always)]
    fn sign_mask(self) -> Self {
        if Self::IS_SIGNED { self.right(Self::BITS - 1) } else { Self::ZERO }
    }
}

macro_rules! integers {
    ($($type:ty: $unsigned:ty, $wide:ty;)*) => {$(
        impl Integer for $type {
            type Unsigned = $unsigned;
            const BITS: u32 = <$type>::BITS;
            const IS_SIGNED: bool = <$type>::MIN != 0;
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const RANGE: [Self; 2] = [<$type>::MIN, <$type>::MAX];

            #[inline(always)]
            fn of(bits: u64) -> Self { bits as $type }
            #[inline(always)]
            fn bits(self) -> u64 { self as u64 }
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn high_product(self, other: Self) -> Self {
                ((self as $wide).wrapping_mul(other as $wide) >> Self::BITS) as $type
            }
            #[inline(always)]
            fn over(self, other: Self) -> Self { if other == 0 { 0 } else { self.wrapping_div(other) } }
            #[inline(always)]
            fn left(self, count: u32) -> Self { self.wrapping_shl(count) }
            #[inline(always)]
            fn right(self, count: u32) -> Self { self.wrapping_shr(count) }
        }
    )*};
}

integers! {
    u8: u8, u16; u16: u16, u32; u32: u32, u64; u64: u64, u128;
    i8: u8, i16; i16: u16, i32; i32: u32, i64; i64: u64, i128;
}

/// Evaluates the body with `$I` naming the type of an integer dtype, or `u8` for bools.
macro_rules! with_integer {
    ($dtype:expr, $I:ident => $body:expr) => {
        with_integer!(@match $dtype, $I, $body; I8: i8, U16: u16, I16: i16, U32: u32, I32: i32, U64: u64, I64: i64)
    };
    (@match $dtype:expr, $I:ident, $body:expr; $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::base::DType::$variant => {
                type $I = $type;
                $body
            })*
            _ => {
                type $I = u8;
                $body
            }
        }
    };
}

pub(crate) use with_integer;
