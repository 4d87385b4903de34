//! `sinh`, `cosh` and the inverse hyperbolic functions.

use std::f64::consts::{E, LN_2};

use super::*;
use crate::table::series::{ASINH_TAIL, LARGE};

#[inline(always)]
pub fn sinh<S, V: Lanes<S>>(x: V) -> V {
    let (rest, scale) = exp_in_parts(x.abs());
    let grown = rest.mul_add(scale, scale - x.all(1.0));
    unless_far_out(x, (grown + grown / (grown + x.all(1.0))) * x.all(0.5)).copysign(x)
}

#[inline(always)]
pub fn cosh<S, V: Lanes<S>>(x: V) -> V {
    let (rest, scale) = exp_in_parts(x.abs());
    let power = rest.mul_add(scale, scale);
    unless_far_out(x, power.mul_add(x.all(0.5), x.all(0.5) / power))
}

/// Returns `exp(|x|) / 2` in the lanes where `exp(|x|)` is close to overflow or beyond, and `near` in the others.
#[inline(always)]
fn unless_far_out<S, V: Lanes<S>>(x: V, near: V) -> V {
    // Test whether all lanes are near, not whether any is far. On NEON the second test compiles to a maximum, which a
    // signalling NaN makes wrong.
    let is_near = x.abs().simd_le(x.all(V::Element::EXP_NORMAL));
    if is_near.all_true() {
        return near;
    }
    is_near.select(near, exp(x.abs() - x.all(1.0)) * x.all(E / 2.0))
}

#[inline(always)]
pub fn asinh<S, V: Lanes<S>>(x: V) -> V {
    let (size, one) = (x.abs(), x.all(1.0));
    let is_large = size.simd_gt(x.all(LARGE));
    let logarithm = log(is_large.select(size, size + size.mul_add(size, one).sqrt()));
    let far = is_large.select(logarithm + x.all(LN_2), logarithm);
    size.simd_le(one).select(odd_series(size, ASINH_TAIL), far).copysign(x)
}

#[inline(always)]
pub fn acosh<S, V: Lanes<S>>(x: V) -> V {
    let (above, is_large) = (x - x.all(1.0), x.simd_gt(x.all(LARGE)));
    let logarithm = log1p(is_large.select(x, above + (above * (x.abs() + x.all(1.0))).sqrt()));
    is_large.select(logarithm + x.all(LN_2), logarithm)
}

#[inline(always)]
pub fn atanh<S, V: Lanes<S>>(x: V) -> V {
    let size = x.abs();
    (log1p((size + size) / (x.all(1.0) - size)) * x.all(0.5)).copysign(x)
}
