//! [`Scalar`], a single value of any dtype.

use std::fmt;

use super::{Convert, DType, Result, ensure, with_element};

/// One value of any dtype, held without loss.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A `bool`.
    Bool(bool),
    /// A signed integer.
    Int(i64),
    /// An unsigned integer.
    UInt(u64),
    /// A float.
    Float(f64),
}

impl Scalar {
    /// Converts the value to the nearest `f64`.
    ///
    /// ```
    /// # use blobmath::kernels::Scalar;
    /// assert_eq!(Scalar::Int(-3).to_f64(), -3.0);
    /// ```
    #[inline(always)]
    pub fn to_f64(self) -> f64 {
        f64::from_scalar(self)
    }

    /// Converts the value to `dtype`, by the same rules as an array's `cast`.
    ///
    /// ```
    /// # use blobmath::{DType, kernels::Scalar};
    /// assert_eq!(Scalar::Float(300.7).cast(DType::U8), Scalar::UInt(255));
    /// ```
    #[inline]
    pub fn cast(self, dtype: DType) -> Scalar {
        with_element!(dtype, T => T::from_scalar(self).to_scalar())
    }

    /// The value as an integer, unless it is a fraction, not finite or beyond 128 bits.
    #[inline(always)]
    pub(crate) fn to_whole(self) -> Option<i128> {
        match self {
            Scalar::Bool(x) => Some(x.into()),
            Scalar::Int(x) => Some(x.into()),
            Scalar::UInt(x) => Some(x.into()),
            Scalar::Float(x) => {
                (x.fract() == 0.0 && x.abs() < i128::MAX as f64).then_some(x as i128)
            }
        }
    }

    /// Converts a whole number to the compute dtype of `dtype`. Returns `None` if that would change its value.
    pub(crate) fn exactly_as(self, dtype: DType) -> Option<Scalar> {
        Some(self.cast(dtype.compute())).filter(|converted| converted.to_whole() == self.to_whole())
    }

    /// Converts the value for arithmetic with an operand of `dtype`. Unless `dtype` is a float, the conversion must be
    /// exact.
    #[inline]
    pub(crate) fn beside(self, dtype: DType) -> Result<Scalar> {
        let converted = self.cast(dtype.compute());
        ensure!(
            dtype.is_float() || converted.to_whole() == self.to_whole(),
            Argument,
            "the scalar is {self}, which {dtype} cannot hold exactly"
        );
        Ok(converted)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Scalar::Bool(x) => x.fmt(f),
            Scalar::Int(x) => x.fmt(f),
            Scalar::UInt(x) => x.fmt(f),
            Scalar::Float(x) => write!(f, "{x:?}"),
        }
    }
}
