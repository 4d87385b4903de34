//! Float operations that depend on exact values: remainders, floor division and `nextafter`. They are written lane by
//! lane.

use crate::backends::cpu::simd::{Integer, Real};

/// As C's `fmod`.
#[inline(always)]
pub fn fmod<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    // Below this limit, the rounded quotient is either right or one too large, and the remainder is exact in both
    // cases.
    let limit = T::of((1u64 << T::FRACTION_BITS) as f64);
    let (mut rests, mut holds, zero) = (x, true, T::default());
    for lane in 0..N {
        let (size, divisor) = (x[lane].magnitude(), y[lane].magnitude());
        let quotient = (size / divisor).truncated();
        let rest = quotient.fused(zero - divisor, size);
        holds &= (quotient < limit) & (rest < divisor);
        rests[lane] = (rest + if rest < zero { divisor } else { zero }).with_sign_of(x[lane]);
    }
    if holds { rests } else { one_by_one(x, y) }
}

#[inline(never)]
fn one_by_one<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    std::array::from_fn(|lane| T::of(x[lane].to_f64() % y[lane].to_f64()))
}

/// Whether the truncated quotient, whose remainder is `rest`, is one above the floored quotient.
#[inline(always)]
fn is_one_over<T: Real>(rest: T, y: T) -> bool {
    let zero = T::default();
    (rest < zero) & (y > zero) | (rest > zero) & (y < zero)
}

/// The remainder with the sign of `y`, as Python's `%`.
#[inline(always)]
pub fn remainder<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    let mut rests = fmod(x, y);
    for lane in 0..N {
        let (rest, y) = (rests[lane], y[lane]);
        rests[lane] = if is_one_over(rest, y) { rest + y } else { rest }.with_sign_of(y);
    }
    rests
}

/// The floored quotient that matches [`remainder`], as Python's `//`.
#[inline(always)]
pub fn floor_divide<T: Real, const N: usize>(x: [T; N], y: [T; N]) -> [T; N] {
    let mut results = fmod(x, y);
    for lane in 0..N {
        let (x, y, rest) = (x[lane], y[lane], results[lane]);
        let (ratio, over) = (x / y, T::of(if is_one_over(rest, y) { 1.0 } else { 0.0 }));
        let quotient = ((x - rest) / y).rounded() - over;
        results[lane] = if y == T::default() { ratio } else { quotient.with_sign_of(ratio) };
    }
    results
}

/// As C's `nextafter`.
#[inline(always)]
pub fn next_after<T: Real>(x: T, y: T) -> T {
    let (bits, one) = (x.as_whole(), T::Whole::ONE);
    let next =
        T::from_whole(if (x < y) == x.has_sign_bit() { bits.minus(one) } else { bits.plus(one) });
    let next = if x == T::default() { T::from_whole(one).with_sign_of(y) } else { next };
    let otherwise = if x == y { y } else { x + y };
    if (x < y) | (x > y) { next } else { otherwise }
}
