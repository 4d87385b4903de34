//! [`Element`], the Rust types that a blob can hold, and the conversions between them.

use half::{bf16, f16};

use super::{DType, Scalar};

/// A Rust type that a blob can hold: `bool`, the integers up to 64 bits, [`struct@f16`], [`bf16`],
/// `f32` and `f64`. Sealed.
pub trait Element: Copy + Send + Sync + 'static + Convert {
    /// The [`DType`] that corresponds to this type.
    const DTYPE: DType;
}

/// The conversions behind `cast`. Users cannot name it, which seals [`Element`].
pub trait Convert: bytemuck::NoUninit + bytemuck::Zeroable + bytemuck::CheckedBitPattern {
    #[doc(hidden)]
    fn to_scalar(self) -> Scalar;
    #[doc(hidden)]
    fn from_scalar(value: Scalar) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, |$this:ident| $to:expr, |$value:ident| $from:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Convert for $type {
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                let $this = self;
                $to
            }

            #[inline(always)]
            fn from_scalar($value: Scalar) -> Self {
                $from
            }
        }
    };
}

macro_rules! primitives {
    ($($type:ty: $dtype:ident as $variant:ident),*) => {$(
        element!($type, $dtype, |x| Scalar::$variant(x.into()), |value| match value {
            Scalar::Bool(x) => x.into(),
            Scalar::Int(x) => x as $type,
            Scalar::UInt(x) => x as $type,
            Scalar::Float(x) => x as $type,
        });
    )*};
}

primitives!(u8: U8 as UInt, u16: U16 as UInt, u32: U32 as UInt, u64: U64 as UInt);
primitives!(i8: I8 as Int, i16: I16 as Int, i32: I32 as Int, i64: I64 as Int);
primitives!(f32: F32 as Float, f64: F64 as Float);
element!(bool, Bool, |x| Scalar::Bool(x), |value| value.to_f64() != 0.0);
element!(f16, F16, |x| Scalar::Float(x.into()), |value| f16::from_f32(round_to_odd(value)));
element!(bf16, BF16, |x| Scalar::Float(x.into()), |value| bf16::from_f32(round_to_odd(value)));

/// Converts to `f32` with round-to-odd: an inexact result gets an odd last bit. A second rounding to 16 bits then
/// cannot see a false tie.
#[inline]
fn round_to_odd(value: Scalar) -> f32 {
    let nearest = f32::from_scalar(value);
    let excess = match value {
        Scalar::Int(x) => (nearest as i128 - i128::from(x)) as f64,
        Scalar::UInt(x) => (nearest as i128 - i128::from(x)) as f64,
        _ => f64::from(nearest) - value.to_f64(),
    };
    if nearest.to_bits() % 2 == 1 || !nearest.is_finite() || excess == 0.0 {
        nearest
    } else if excess > 0.0 {
        nearest.next_down()
    } else {
        nearest.next_up()
    }
}

/// Evaluates the body with `$T` naming the Rust type of a dtype.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::base::with_element!(@match $dtype, $T, $body;
            Bool: bool, U8: u8, I8: i8, U16: u16, I16: i16, U32: u32, I32: i32, U64: u64, I64: i64,
            F16: half::f16, BF16: half::bf16, F32: f32, F64: f64)
    };
    (@match $dtype:expr, $T:ident, $body:expr; $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::base::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}

pub(crate) use with_element;
