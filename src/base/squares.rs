//! Sums of squares that are right wherever the result itself is in range.
//!
//! The plain sum is kept if it is finite and not tiny. Otherwise the values are summed again, scaled down
//! or up by a power of two, which loses no digit.

use super::DType;

/// `sum(x²) / divisor`, or the square root of that: a variance, a standard deviation or a norm.
#[derive(Clone, Copy, Debug)]
pub struct Squares {
    pub divisor: f64,
    pub takes_root: bool,
}

impl Squares {
    /// Values are divided by this where their plain sum overflows, and multiplied where it is tiny.
    pub fn rescaling(dtype: DType) -> f64 {
        2f64.powi(if dtype == DType::F64 { 700 } else { 90 })
    }

    /// Below this sum, squares that underflowed may have counted.
    pub fn least_sum(dtype: DType) -> f64 {
        2f64.powi(if dtype == DType::F64 { -900 } else { -90 })
    }
}
