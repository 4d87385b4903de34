//! The trigonometric functions.

use std::f64::consts::FRAC_2_PI;

use super::*;
use crate::backends::cpu::simd::Real;

/// `sin(2πt)` for `|t| <= 1/4`.
#[inline(always)]
fn sin_near_zero<S, V: Lanes<S>>(t: V) -> V {
    t * polynomial(t * t, V::Element::SIN_TURNS)
}

/// The cosine and sine of `2π * turns`, for `turns` in `[0, 1]`. The range reduction is exact.
#[inline(always)]
pub fn point_on_circle<S, V: Lanes<S>>(turns: V) -> (V, V) {
    let t = turns - round_product(turns, 1.0);
    let from_axis = t.abs().min(t.all(0.5) - t.abs());
    (sin_near_zero(t.all(0.25) - t.abs()), sin_near_zero(from_axis.copysign(t)))
}

#[inline(always)]
pub fn sin<S, V: Lanes<S>>(x: V) -> V {
    shifted_sine(x, 0.0, libm::sin)
}

#[inline(always)]
pub fn cos<S, V: Lanes<S>>(x: V) -> V {
    shifted_sine(x, 1.0, libm::cos)
}

#[inline(always)]
pub fn tan<S, V: Lanes<S>>(x: V) -> V {
    let (quarters, sine, cosine) = reduced(x);
    let is_even = (quarters * x.all(0.5)).simd_eq(round_product(quarters, 0.5));
    let result = is_even.select(sine, -cosine) / is_even.select(cosine, sine);
    where_reduced_well(x, sine, result, libm::tan)
}

/// The sine of `x` plus `shift` quarter turns.
#[inline(always)]
fn shifted_sine<S, V: Lanes<S>>(x: V, shift: f64, scalar: fn(f64) -> f64) -> V {
    let (quarters, sine, cosine) = reduced(x);
    // The quadrant, reduced to the range from -2 to 2.
    let quadrant = quarters + x.all(shift);
    let quadrant = round_product(quadrant, 0.25).mul_add(x.all(-4.0), quadrant);
    let upper = quadrant.abs().simd_eq(x.all(1.0)).select(cosine, sine);
    let result = (quadrant - x.all(0.5)).abs().simd_gt(x.all(1.0)).select(-upper, upper);
    where_reduced_well(x, result, result, scalar)
}

/// Range reduction: returns the nearest whole number of quarter turns, and the sine and cosine of the remaining angle.
#[inline(always)]
fn reduced<S, V: Lanes<S>>(x: V) -> (V, V, V) {
    let (quarters, mut r) = (round_product(x, FRAC_2_PI), x);
    for part in V::Element::HALF_PI {
        r = quarters.mul_add(x.all(-part), r);
    }
    let z = r * r;
    let sine = (r * z).mul_add(polynomial(z, V::Element::SIN_TAIL), r).copysign(r);
    let cosine = z.mul_add(z.mul_add(polynomial(z, V::Element::COS_TAIL), x.all(-0.5)), x.all(1.0));
    (quarters, sine, cosine)
}

/// Returns `result`, but recomputes it with the `scalar` function in the lanes where the range reduction loses
/// precision: where `x` is large, or where `factor`, a factor of the result, is close to zero.
#[inline(always)]
fn where_reduced_well<S, V: Lanes<S>>(x: V, factor: V, result: V, scalar: fn(f64) -> f64) -> V {
    let limit = x.all((1u64 << V::Element::FRACTION_BITS.div_ceil(2)) as f64);
    let holds = x.abs().simd_lt(limit) & factor.abs().simd_ge(x.abs() * x.all(1e-6));
    if holds.all_true() {
        return result;
    }
    let mut lanes = x;
    map_scalars(lanes.as_mut_slice(), scalar);
    holds.select(result, lanes)
}

#[cold]
#[inline(never)]
fn map_scalars<T: Real>(values: &mut [T], function: fn(f64) -> f64) {
    values.iter_mut().for_each(|value| *value = T::of(function(value.to_f64())));
}
