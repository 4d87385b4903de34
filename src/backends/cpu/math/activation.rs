//! Activation functions and their derivatives.

use super::*;
use crate::table::Op;

#[inline(always)]
pub fn relu<S, V: Lanes<S>>(x: V) -> V {
    at_least(x, 0.0)
}

#[inline(always)]
pub fn relu_grad<S, V: Lanes<S>>(x: V) -> V {
    x.simd_gt(x.all(0.0)).select(x.all(1.0), x.all(0.0))
}

#[inline(always)]
pub fn sign<S, V: Lanes<S>>(x: V) -> V {
    let zero = x.all(0.0);
    x.abs().simd_gt(zero).select(x.all(1.0).copysign(x), x + zero)
}

#[inline(always)]
pub fn sigmoid<S, V: Lanes<S>>(x: V) -> V {
    let small = exp(-x.abs());
    x.simd_lt(x.all(0.0)).select(small, x.all(1.0)) / (small + x.all(1.0))
}

#[inline(always)]
pub fn silu<S, V: Lanes<S>>(x: V) -> V {
    finite_below(x) * sigmoid(x)
}

#[inline(always)]
pub fn softplus<S, V: Lanes<S>>(x: V) -> V {
    relu(x) + log1p(exp(-x.abs()))
}

#[inline(always)]
pub fn stanh<S, V: Lanes<S>>(x: V) -> V {
    let [height, slope] = Op::STANH;
    tanh(x * x.all(slope)) * x.all(height)
}

#[inline(always)]
pub fn stanh_grad<S, V: Lanes<S>>(y: V) -> V {
    let [height, slope] = Op::STANH;
    y.all(height * slope) - y.all(slope / height) * (y * y)
}

#[inline(always)]
pub fn gelu_tanh<S, V: Lanes<S>>(x: V) -> V {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    const SQRT_8_OVER_PI: f64 = 1.595_769_121_605_730_8;
    finite_below(x)
        * sigmoid(x * (x * x).mul_add(x.all(0.044715 * SQRT_8_OVER_PI), x.all(SQRT_8_OVER_PI)))
}

#[inline(always)]
pub fn gelu_grad<S, V: Lanes<S>>(x: V) -> V {
    const FRAC_1_SQRT_2PI: f64 = 0.398_942_280_401_432_7;
    let (below, bell) = normal(x);
    (finite(x) * x.all(FRAC_1_SQRT_2PI)).mul_add(bell, below)
}

#[inline(always)]
pub fn silu_grad<S, V: Lanes<S>>(x: V) -> V {
    let small = exp(-x.abs());
    let upper = x.all(1.0) / (small + x.all(1.0));
    let lower = small * upper;
    (finite(x) * lower).mul_add(upper, x.simd_lt(x.all(0.0)).select(lower, upper))
}

/// `ln(eˣ + eʸ)`
#[inline(always)]
pub fn log_add_exp<S, V: Lanes<S>>(x: V, y: V) -> V {
    // The difference of two equal infinities is NaN, so equal arguments use 0 instead.
    maximum(x, y) + softplus(x.simd_eq(y).select(x.all(0.0), -(x - y).abs()))
}
