//! The power function.

use std::f64::consts::{LN_2, LOG2_E};

use fearless_simd::prelude::*;

use super::{
    at_least, at_most, exp, exponent_and_fraction, log, made_normal, polynomial, round_product,
    two_to_the,
};
use crate::backends::cpu::simd::{Constants, Real, Vector, Wide};

/// `xʸ`, with the special cases of C's `pow`.
pub trait Pow: Real {
    fn pow<S: Simd>(simd: S, x: Wide<S, Self>, y: Wide<S, Self>) -> Wide<S, Self>;
}

/// `pow(x, 0.5)`, which differs from `sqrt` at -0 and -∞.
#[inline(always)]
pub fn root<S: Simd, V: Vector<S>>(x: V) -> V {
    x.simd_eq(x.all(f64::NEG_INFINITY)).select(x.abs(), x.sqrt() + x.all(0.0))
}

impl Pow for f32 {
    #[inline(always)]
    fn pow<S: Simd>(_: S, x: Wide<S, f32>, y: Wide<S, f32>) -> Wide<S, f32> {
        // The exponential amplifies the logarithm's error, so both run in `f64`.
        let (lifted, lift) = made_normal(x.abs());
        let (n, f) = exponent_and_fraction(lifted, lift);
        let n = x
            .simd_eq(x.all(0.0))
            .select(x.all(f64::NEG_INFINITY), x.is_finite().select(n, x.abs()));
        let [n, f, y_wide] = [n.widen(), f.widen(), y.widen()];
        with_special_cases(
            x,
            y,
            to_half_the_digits(n.0, f.0, y_wide.0).narrow(to_half_the_digits(n.1, f.1, y_wide.1)),
        )
    }
}

/// Computes `(2ⁿ (1 + f))ʸ` to 32 bits of precision by Taylor series, for results within the range of `f32`.
#[inline(always)]
fn to_half_the_digits<S: Simd, V: Vector<S>>(n: V, f: V, y: V) -> V {
    const ATANH: [f64; 7] =
        [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    const EXP: [f64; 9] = [
        1.0 / 40320.0,
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ];
    let s = f / (f + f.all(2.0));
    let power = y * (s * f.all(LOG2_E)).mul_add(polynomial(s * s, &ATANH), n);
    let power = at_most(at_least(power, -200.0), 200.0);
    let whole = round_product(power, 1.0);
    polynomial((power - whole) * f.all(LN_2), &EXP) * two_to_the(whole)
}

impl Pow for f64 {
    /// There is no wider type to absorb the logarithm's error, so the logarithm is a double-double (a sum of two
    /// floats). That needs fused multiply-adds. Without them, the scalar `libm::pow` is used.
    #[inline(always)]
    fn pow<S: Simd>(simd: S, x: Wide<S, f64>, y: Wide<S, f64>) -> Wide<S, f64> {
        #[cfg(target_arch = "x86_64")]
        let fuses = simd.level().as_avx2().is_some();
        #[cfg(not(target_arch = "x86_64"))]
        let fuses = cfg!(target_arch = "aarch64");
        if !fuses {
            return Wide::<S, f64>::from_fn(simd, |lane| libm::pow(x[lane], y[lane]));
        }
        let [high, low] = log_in_two(x.abs());
        let product = y * high;
        let size = exp_of_two(product, y.mul_add(low, y.mul_sub(high, product)));
        // At 0 and ∞ the double-double sums are NaN, but the plain logarithm is exact.
        let is_usual =
            x.abs().simd_gt(x.all(0.0)) & x.is_finite() & product.abs().simd_lt(x.all(800.0));
        let size =
            if is_usual.all_true() { size } else { is_usual.select(size, exp(y * log(x.abs()))) };
        with_special_cases(x, y, size)
    }
}

/// Applies the signs and special cases of C's `pow`. `size` is `|x|ʸ` in the lanes where no special case applies.
#[inline(always)]
fn with_special_cases<S: Simd, V: Vector<S>>(x: V, y: V, size: V) -> V {
    let (zero, one, half) = (x.all(0.0), x.all(1.0), y * y.all(0.5));
    let is_whole = y.simd_eq(y.trunc());
    let is_odd = is_whole & half.simd_ne(half.trunc());
    let is_complex = x.simd_lt(zero) & x.is_finite() & !is_whole;
    let is_one = y.simd_eq(zero) | x.simd_eq(one) | x.simd_eq(-one) & y.is_infinite();
    is_one.select(one, is_complex.select(x.all(f64::NAN), is_odd.select(size.copysign(x), size)))
}

/// Fast2Sum: returns the rounded sum and its rounding error. `large` must have the greater magnitude, or be 0.
#[inline(always)]
fn sum_in_two<S: Simd, V: Vector<S>>(large: V, small: V) -> [V; 2] {
    let sum = large + small;
    [sum, large - sum + small]
}

/// `ln x` as a double-double with about 64 bits of precision, for a positive, finite `x`.
#[inline(always)]
fn log_in_two<S: Simd, V: Vector<S>>(x: V) -> [V; 2] {
    /// `(2 atanh(s) - 2s - 2s³ / 3) / s⁵` in `s²`, by Taylor's series.
    const TAIL: [f64; 10] = {
        let (mut all, mut index) = ([0.0; 10], 0);
        while index < all.len() {
            all[index] = 2.0 / (23 - 2 * index) as f64;
            index += 1;
        }
        all
    };
    let (lifted, lift) = made_normal(x);
    let ((n, f), two) = (exponent_and_fraction(lifted, lift), x.all(2.0));
    let [under, under_low] = sum_in_two(two, f);
    let inverse = under.recip();
    let s = f * inverse;
    let s_low = (-s).mul_add(under_low, (-s).mul_add(under, f)) * inverse;

    let square = s * s;
    let cube = square * s;
    let cube_low = s.mul_sub(s, square).mul_add(s, square.mul_sub(s, cube));
    let [factor, factor_low] = sum_in_two(x.all(2.0 / 3.0), square * polynomial(square, &TAIL));
    let factor_low = factor_low + x.all(f64::EPSILON / 6.0);
    let tail = cube * factor;
    let tail_low = cube.mul_add(factor_low, cube_low.mul_add(factor, cube.mul_sub(factor, tail)));
    // The derivative of `2 atanh(s)` is `2 / (1 - s²)`.
    let derivative = square.mul_add(square.mul_add(two, two), two);

    let [high, low] = V::Element::LN_2;
    let [near, near_low] = sum_in_two(s + s, tail);
    let [all, all_low] = sum_in_two(n * x.all(high), near);
    sum_in_two(all, n.mul_add(x.all(low), s_low.mul_add(derivative, tail_low) + near_low + all_low))
}

/// The exponential of the double-double `x + x_low`. It rounds only once, so that exactly representable powers come out
/// exact.
#[inline(always)]
fn exp_of_two<S: Simd, V: Vector<S>>(x: V, x_low: V) -> V {
    let ([high, low], n) = (V::Element::LN_2, round_product(x, LOG2_E));
    let (rough, small) = (n.mul_add(x.all(-high), x), n.mul_add(x.all(-low), x_low));
    let [r, r_low] = sum_in_two(rough, small);
    let [sum, sum_low] = sum_in_two(x.all(1.0), r);
    let rest = (r * r).mul_add(polynomial(r, V::Element::EXPM1_TAIL), r_low.mul_add(sum, sum_low));
    let half = round_product(n, 0.5);
    (sum + rest) * two_to_the(half) * two_to_the(n - half)
}
