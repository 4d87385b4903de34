//! The error function and the normal distribution.

use std::f64::consts::FRAC_1_SQRT_2;

use super::*;

#[inline(always)]
pub fn erf<S, V: Lanes<S>>(x: V) -> V {
    let near_zero = x.mul_add(polynomial(x * x, V::Element::ERF_TAIL), x);
    // Beyond 6 the result is 1, and a larger square would only send `exp` down its slow path.
    let size = at_most(x.abs(), 6.0);
    let further_out = x.all(1.0) - exp(-(size * size)) * scaled_erfc(size);
    size.simd_lt(x.all(1.0)).select(near_zero, further_out.copysign(x))
}

/// Returns the standard normal CDF `Φ(x)`, which is accurate in its lower tail too, and `exp(-x² / 2)`.
#[inline(always)]
pub fn normal<S, V: Lanes<S>>(x: V) -> (V, V) {
    let bell = exp(x * x * x.all(-0.5));
    let size = at_most(x.abs() * x.all(FRAC_1_SQRT_2), V::Element::ERFC_LIMIT);
    let tail = bell * x.all(0.5) * scaled_erfc(size);
    (x.simd_lt(x.all(0.0)).select(tail, x.all(1.0) - tail), bell)
}

/// `erfc(x) exp(x²)` for `x >= 0`.
#[inline(always)]
fn scaled_erfc<S, V: Lanes<S>>(x: V) -> V {
    let inverse = x.all(1.0) / (x + x.all(2.0));
    inverse * polynomial((x - x.all(2.0)) * inverse, V::Element::SCALED_ERFC)
}
