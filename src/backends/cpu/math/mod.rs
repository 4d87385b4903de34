//! Vectorised maths functions, each written once for `f32` and `f64`. `docs/accuracy.md` has the measured errors.

mod activation;
mod erf;
mod exact;
mod exp;
mod gelu;
mod hyperbolic;
mod inverse_trig;
mod log;
mod pow;
mod trig;

pub use activation::*;
pub use erf::*;
pub use exact::*;
pub use exp::*;
pub use gelu::gelu;
pub use hyperbolic::*;
pub use inverse_trig::*;
pub use log::*;
pub use pow::{Pow, root};
pub use trig::*;

use super::simd::{Constants, Lanes, Mask};
use crate::table::series::Polynomial;

/// The greater, or NaN if either is.
#[inline(always)]
pub fn maximum<S, V: Lanes<S>>(x: V, y: V) -> V {
    (x.simd_gt(y) | x.is_nan()).select(x, y)
}

/// The lesser, or NaN if either is.
#[inline(always)]
pub fn minimum<S, V: Lanes<S>>(x: V, y: V) -> V {
    (x.simd_lt(y) | x.is_nan()).select(x, y)
}

/// Clamps `x` to `low..=high`. The result is NaN if any of the three arguments is.
#[inline(always)]
pub fn clamp<S, V: Lanes<S>>(x: V, low: V, high: V) -> V {
    minimum(maximum(x, low), high)
}

/// As [`clamp`], with half the work, for bounds that are not NaN.
#[inline(always)]
pub fn clamp_to_numbers<S, V: Lanes<S>>(x: V, low: V, high: V) -> V {
    let raised = x.simd_le(low).select(low, x);
    raised.simd_ge(high).select(high, raised)
}

/// `x * y`, but 0 where either is 0, even if the other is infinite or NaN.
#[inline(always)]
pub fn mul_or_zero<S, V: Lanes<S>>(x: V, y: V) -> V {
    let zero = x.all(0.0);
    (x.simd_eq(zero) | y.simd_eq(zero)).select(zero, x * y)
}

/// `x / y`, but 0 where `x` is 0, even if `y` is 0 or NaN.
#[inline(always)]
pub fn div_or_zero<S, V: Lanes<S>>(x: V, y: V) -> V {
    x.simd_eq(x.all(0.0)).select(x.all(0.0), x / y)
}

/// `min(x, limit)`, but a NaN in `x` stays NaN.
#[inline(always)]
fn at_most<S, V: Lanes<S>>(x: V, limit: f64) -> V {
    x.simd_gt(x.all(limit)).select(x.all(limit), x)
}

/// `max(x, limit)`, but a NaN in `x` stays NaN.
#[inline(always)]
fn at_least<S, V: Lanes<S>>(x: V, limit: f64) -> V {
    x.simd_lt(x.all(limit)).select(x.all(limit), x)
}

/// Clamps `x` from below. Use it to multiply `x` by a function that is 0 for very negative `x`, where `-∞ * 0` would
/// give NaN.
#[inline(always)]
fn finite_below<S, V: Lanes<S>>(x: V) -> V {
    at_least(x, -1e30)
}

/// Like [`finite_below`], for a function that is 0 at both ends.
#[inline(always)]
fn finite<S, V: Lanes<S>>(x: V) -> V {
    at_most(finite_below(x), 1e30)
}

/// Evaluates a polynomial by Horner's rule. The coefficients start with the highest power.
#[inline(always)]
fn polynomial<S, V: Lanes<S>>(x: V, coefficients: &[f64]) -> V {
    // A long polynomial is bound by the latency of its dependent steps, so all but its last few coefficients run as two
    // independent chains in `x²`.
    let chained = if coefficients.len() > 10 { (coefficients.len() - 3) & !1 } else { 0 };
    let mut sum = if chained > 0 {
        in_two_chains(x, &coefficients[..chained])
    } else {
        x.all(coefficients[0])
    };
    for &coefficient in &coefficients[chained.max(1)..] {
        sum = sum.mul_add(x, x.all(coefficient));
    }
    sum
}

/// `a + a³ tail(a²)`
#[inline(always)]
fn odd_series<S, V: Lanes<S>>(a: V, tail: Polynomial) -> V {
    let square = a * a;
    (a * square).mul_add(polynomial(square, tail[usize::from(size_of::<V::Element>() == 8)]), a)
}

/// The smallest power of two above which all floats are whole numbers.
#[inline(always)]
fn first_without_fraction<T: Constants>() -> f64 {
    (1u64 << T::FRACTION_BITS) as f64
}

/// Rounds `x * factor` to a whole number, by adding and subtracting a large constant. The product must be small
/// compared with that constant.
#[inline(always)]
fn round_product<S, V: Lanes<S>>(x: V, factor: f64) -> V {
    let shift = x.all(1.5 * first_without_fraction::<V::Element>());
    x.mul_add(x.all(factor), shift) - shift
}

/// Like [`polynomial`], for an even number of coefficients. Two independent chains in `x²` halve the latency.
#[inline(always)]
fn in_two_chains<S, V: Lanes<S>>(x: V, coefficients: &[f64]) -> V {
    let (square, mut odd, mut even) = (x * x, x.all(coefficients[0]), x.all(coefficients[1]));
    for &[higher, lower] in coefficients[2..].as_chunks().0 {
        (odd, even) = (odd.mul_add(square, x.all(higher)), even.mul_add(square, x.all(lower)));
    }
    odd.mul_add(x, even)
}
