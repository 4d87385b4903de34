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
    /// The nearest `f64`.
    ///
    /// ```
    /// # use blobmath::kernels::Scalar;
    /// assert_eq!(Scalar::Int(-3).to_f64(), -3.0);
    /// ```
    #[inline(always)]
    pub fn to_f64(self) -> f64 {
        f64::from_scalar(self)
    }

    /// The value that an element of `dtype` has after a `cast` of this one.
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

    /// A whole number as a value of the type that `dtype` computes in, if that holds it.
    pub(crate) fn exactly_as(self, dtype: DType) -> Option<Scalar> {
        Some(self.cast(dtype.compute())).filter(|converted| converted.to_whole() == self.to_whole())
    }

    /// The value as it enters arithmetic with an operand of `dtype`.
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
