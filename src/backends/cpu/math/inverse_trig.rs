//! The inverse trigonometric functions and `hypot`.

use std::f64::consts::{FRAC_PI_2, PI};

use super::*;
use crate::table::series::{ASIN_TAIL, ATAN_TAIL};

#[inline(always)]
pub fn asin<S, V: Lanes<S>>(x: V) -> V {
    let (is_small, angle) = reduced_asin(x);
    is_small.select(angle, angle.mul_add(x.all(-2.0), x.all(FRAC_PI_2))).copysign(x)
}

#[inline(always)]
pub fn acos<S, V: Lanes<S>>(x: V) -> V {
    let (is_small, angle) = reduced_asin(x);
    let (angle, start) = (angle.copysign(x), x.simd_lt(x.all(0.0)).select(x.all(PI), x.all(0.0)));
    is_small.select(x.all(FRAC_PI_2) - angle, angle.mul_add(x.all(2.0), start))
}

/// Returns whether `|x| <= 1/2`, and an angle: `asin(|x|)` in that case, and `acos(|x|) / 2` otherwise.
#[inline(always)]
fn reduced_asin<S, V: Lanes<S>>(x: V) -> (V::Mask, V) {
    let is_small = x.abs().simd_le(x.all(0.5));
    let sine = is_small.select(x.abs(), x.abs().mul_add(x.all(-0.5), x.all(0.5)).sqrt());
    (is_small, odd_series(sine, ASIN_TAIL))
}

#[inline(always)]
pub fn atan<S, V: Lanes<S>>(x: V) -> V {
    let is_steep = x.abs().simd_gt(x.all(1.0));
    let angle = odd_series(is_steep.select(x.all(1.0) / x.abs(), x.abs()), ATAN_TAIL);
    is_steep.select(x.all(FRAC_PI_2) - angle, angle).copysign(x)
}

#[inline(always)]
pub fn atan2<S, V: Lanes<S>>(y: V, x: V) -> V {
    let is_steep = y.abs().simd_gt(x.abs());
    let (low, high) = (is_steep.select(x, y).abs(), is_steep.select(y, x).abs());
    // The quotient of two zeros or two infinities is NaN, so use 0 and 1 for them.
    let angle = odd_series(low.simd_eq(high).select(relu_grad(high), low / high), ATAN_TAIL);
    let angle = is_steep.select(x.all(FRAC_PI_2) - angle, angle);
    x.all(1.0).copysign(x).simd_lt(x.all(0.0)).select(x.all(PI) - angle, angle).copysign(y)
}

#[inline(always)]
pub fn hypot<S, V: Lanes<S>>(x: V, y: V) -> V {
    let (sum, infinity) = (x.mul_add(x, y * y), x.all(f64::INFINITY));
    let is_small = sum.simd_lt(x.all(V::Element::MIN_NORMAL * 1e17));
    let holds = !is_small & sum.simd_lt(infinity);
    if holds.all_true() {
        return sum.sqrt();
    }
    // Scaling by a power of 2 is exact, and brings the squares into the normal range.
    let power = x.all((V::Element::EXPONENT_BIAS * 0.7).floor());
    let scale = holds.select(x.all(1.0), two_to_the(is_small.select(power, -power)));
    let (a, b) = (x * scale, y * scale);
    let is_infinite = x.abs().simd_eq(infinity) | y.abs().simd_eq(infinity);
    is_infinite.select(infinity, a.mul_add(a, b * b).sqrt() / scale)
}
