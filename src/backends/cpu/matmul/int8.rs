//! The steps that quantise a group of 32 activations to int8, for block-quantised weights and for `I8` weights alike.

use fearless_simd::{f32x16, i32x8, i32x16, prelude::*};

use crate::base::{GROUP, LEAST_PEAK};

/// One group of activations.
pub type Group<S> = [f32x16<S>; 2];

#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32; GROUP]) -> Group<S> {
    [f32x16::from_slice(simd, &values[..16]), f32x16::from_slice(simd, &values[16..])]
}

/// The larger magnitude in each lane, as integer bits. In that order, NaN is greater than every number.
#[inline(always)]
pub fn magnitudes<S: Simd>([low, high]: Group<S>) -> i32x16<S> {
    low.abs().bitcast::<i32x16<S>>().max(high.abs().bitcast::<i32x16<S>>())
}

/// The multiplier that turns values of magnitudes up to `peak` into codes.
#[inline(always)]
pub fn multiplier(peak: f32) -> f32 {
    if peak > LEAST_PEAK { 127.0 / peak } else { 0.0 }
}

/// Rounds each value times `multiplier`. Returns the codes twice: one in each lane, and packed into bytes.
#[inline(always)]
pub fn quantize<S: Simd>([low, high]: Group<S>, multiplier: f32) -> ([i32x16<S>; 2], i32x8<S>) {
    let low: i32x16<S> = (low * multiplier).round_ties_even().to_int();
    let high: i32x16<S> = (high * multiplier).round_ties_even().to_int();
    let (first, second) = low.saturating_narrow(high).split();
    ([low, high], first.saturating_narrow(second).bitcast())
}
