//! The exponential function, `expm1` and `tanh`.

use std::f64::consts::LOG2_E;

use super::*;

#[inline(always)]
pub fn exp<S, V: Lanes<S>>(x: V) -> V {
    // The fast and slow paths give the same bits, so a lane's result does not depend on its neighbours.
    if x.abs().simd_lt(x.all(V::Element::EXP_NORMAL)).all_true() {
        let (n, rest) = split(x);
        return (rest + x.all(1.0)) * two_to_the(n);
    }
    let [low, high] = V::Element::EXP_RANGE;
    // A multiplication that underflows is slow, and masked scores produce many such lanes, so they are replaced by 0
    // first.
    let vanishes = x.simd_lt(x.all(low));
    let (n, rest) = split(vanishes.select(x.all(0.0), at_most(x, high)));
    // Scale in two steps, since 2ⁿ itself may be outside the normal range.
    let half = round_product(n, 0.5);
    vanishes.select(x.all(0.0), (rest + x.all(1.0)) * two_to_the(half) * two_to_the(n - half))
}

/// `eˣ` for an `x` of at most about 0. Returns 0 where the result is so small that multiplying by it might give a
/// subnormal.
#[inline(always)]
pub fn exp_or_zero<S, V: Lanes<S>>(x: V) -> V {
    let (rest, scale) = exp_in_parts(x);
    x.simd_lt(x.all(-0.75 * V::Element::EXP_NORMAL)).select(x.all(0.0), rest.mul_add(scale, scale))
}

#[inline(always)]
pub fn expm1<S, V: Lanes<S>>(x: V) -> V {
    let (n, rest) = split(at_most(at_least(x, -SATURATED), V::Element::EXP_RANGE[1]));
    let half = round_product(n, 0.5);
    let (first, second) = (two_to_the(n - half), two_to_the(half));
    (rest.mul_add(first, first - two_to_the(-half)) * second).copysign(x)
}

#[inline(always)]
pub fn tanh<S, V: Lanes<S>>(x: V) -> V {
    let (rest, scale) = exp_in_parts(at_most(x.abs() + x.abs(), SATURATED));
    let grown = rest.mul_add(scale, scale - x.all(1.0));
    (grown / (grown + x.all(2.0))).copysign(x)
}

/// From this `x` upwards, `e⁻ˣ` is lost in rounding when added to 1, even in `f64`.
const SATURATED: f64 = 40.0;

/// Returns `rest` and `scale` such that `eˣ = scale (1 + rest)`, provided that `eˣ` is a normal float.
#[inline(always)]
pub(super) fn exp_in_parts<S, V: Lanes<S>>(x: V) -> (V, V) {
    let (n, rest) = split(x);
    (rest, two_to_the(n))
}

/// `n` and `rest` such that `eˣ = 2ⁿ (1 + rest)`.
#[inline(always)]
fn split<S, V: Lanes<S>>(x: V) -> (V, V) {
    let [high, low] = V::Element::LN_2;
    let n = round_product(x, LOG2_E);
    let r = n.mul_add(x.all(-low), n.mul_add(x.all(-high), x));
    (n, (r * r).mul_add(polynomial(r, V::Element::EXPM1_TAIL), r))
}

/// `2ⁿ`, for a whole `n` for which the result is a normal float.
#[inline(always)]
pub(super) fn two_to_the<S, V: Lanes<S>>(n: V) -> V {
    // The sum has the biased exponent in its lowest bits.
    let biased = n + n.all(first_without_fraction::<V::Element>() + V::Element::EXPONENT_BIAS);
    V::from_bits(biased.to_bits() << V::Element::FRACTION_BITS)
}
