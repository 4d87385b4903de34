//! Logarithms.

use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E, LOG10_E};

use super::*;

#[derive(Clone, Copy)]
enum Base {
    E,
    Two,
    Ten,
}

#[inline(always)]
pub fn log<S, V: Lanes<S>>(x: V) -> V {
    log_to(Base::E, x)
}

#[inline(always)]
pub fn log2<S, V: Lanes<S>>(x: V) -> V {
    log_to(Base::Two, x)
}

#[inline(always)]
pub fn log10<S, V: Lanes<S>>(x: V) -> V {
    log_to(Base::Ten, x)
}

#[inline(always)]
fn log_to<S, V: Lanes<S>>(base: Base, x: V) -> V {
    let (zero, infinity) = (x.all(0.0), x.all(f64::INFINITY));
    let is_normal_or_more = x.simd_ge(x.all(V::Element::MIN_NORMAL));
    if (is_normal_or_more & x.simd_lt(infinity)).all_true() {
        return log_of_scaled(base, x, zero);
    }
    let (lifted, lift) = made_normal(x);
    let finite = x.simd_lt(infinity).select(log_of_scaled(base, lifted, lift), x);
    x.simd_eq(zero).select(-infinity, x.simd_lt(zero).select(x.all(f64::NAN), finite))
}

#[inline(always)]
pub fn log1p<S, V: Lanes<S>>(x: V) -> V {
    let sum = x + x.all(1.0);
    // A first-order correction for the rounding error of `1 + x`.
    let lost = (x - (sum - x.all(1.0))) / sum;
    let result = log(sum) + lost.abs().simd_lt(x.all(f64::INFINITY)).select(lost, x.all(0.0));
    x.simd_eq(x.all(0.0)).select(x, result)
}

/// Multiplies subnormal lanes by a power of two that makes them normal. Returns the result and that power's exponent,
/// which is 0 for the unchanged lanes.
#[inline(always)]
pub(super) fn made_normal<S, V: Lanes<S>>(x: V) -> (V, V) {
    let is_normal = x.simd_ge(x.all(V::Element::MIN_NORMAL));
    let lifted = is_normal.select(x, x * x.all(first_without_fraction::<V::Element>()));
    (lifted, is_normal.select(x.all(0.0), x.all(V::Element::FRACTION_BITS.into())))
}

/// Returns `n` and `f` such that `x / 2ˡⁱᶠᵗ = 2ⁿ (1 + f)`, with `1 + f` between √½ and √2. `x` must be positive and
/// normal.
#[inline(always)]
pub(super) fn exponent_and_fraction<S, V: Lanes<S>>(x: V, lift: V) -> (V, V) {
    let border = x.all(FRAC_1_SQRT_2).to_bits();
    let shifted = x.to_bits() + (x.all(1.0).to_bits() - border);
    let f = V::from_bits((shifted & !x.all(f64::NEG_INFINITY).to_bits()) + border) - x.all(1.0);
    let whole = first_without_fraction::<V::Element>();
    let biased = V::from_bits(shifted >> V::Element::FRACTION_BITS | x.all(whole).to_bits());
    (biased - x.all(whole + V::Element::EXPONENT_BIAS) - lift, f)
}

/// The logarithm of `x / 2ˡⁱᶠᵗ`, for a positive, normal `x`.
#[inline(always)]
fn log_of_scaled<S, V: Lanes<S>>(base: Base, x: V, lift: V) -> V {
    let (n, f) = exponent_and_fraction(x, lift);

    // ln(1 + f) = 2 atanh(s), and 2s = f - s f keeps the rounding of s out of the leading term.
    let s = f / (f + x.all(2.0));
    let square = s * s;
    let correction = square.mul_sub(polynomial(square, V::Element::LOG_TAIL), f);
    match base {
        Base::E => {
            let [high, low] = V::Element::LN_2;
            n.mul_add(x.all(high), f + s.mul_add(correction, n * x.all(low)))
        }
        Base::Two => s.mul_add(correction, f).mul_add(x.all(LOG2_E), n),
        Base::Ten => {
            // The first part of `log₁₀ 2` has so few bits that its product with `n` is exact.
            let [high, low] = [1233.0 / 4096.0, 4.605038981195214e-6];
            let small = s.mul_add(correction, f).mul_add(x.all(LOG10_E), n * x.all(low));
            n.mul_add(x.all(high), small)
        }
    }
}
