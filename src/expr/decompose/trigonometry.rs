//! Decompositions of the trigonometric and hyperbolic opcodes, and of `hypot`. `docs/accuracy.md` lists their errors.

use std::f64::consts::{E, FRAC_PI_2, LN_2, PI};

use crate::{
    base::DType,
    expr::Expr,
    table::{
        Op,
        series::{ASIN_TAIL, ATAN_TAIL, LARGE, Polynomial},
    },
};

pub fn of<'a>(op: Op, dtype: DType, x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    match op {
        Op::Tan => x.clone().sin() / x.cos(),
        Op::Asin => {
            let (is_small, angle) = reduced_asin(&x, dtype);
            is_small.select(&angle, FRAC_PI_2 - &angle * 2).copysign(x)
        }
        Op::Acos => {
            let (is_small, angle) = reduced_asin(&x, dtype);
            let angle = angle.copysign(&x);
            is_small.select(FRAC_PI_2 - &angle, &angle * 2 + x.lt(0).select(PI, 0))
        }
        Op::Atan => {
            let size = x.clone().abs();
            let angle = odd_series(size.clone().recip().minimum(&size), ATAN_TAIL, dtype);
            size.gt(1).select(FRAC_PI_2 - &angle, angle).copysign(x)
        }
        Op::Atan2 => atan2(x, y, dtype),
        Op::Sinh => {
            let (exponent, factor) = halved_exponential(&x);
            let grown = exponent.expm1();
            let bounded = grown.clone().minimum(LARGE);
            ((grown + &bounded / (&bounded + 1)) * factor).copysign(x)
        }
        Op::Cosh => {
            let (exponent, factor) = halved_exponential(&x);
            let power = exponent.exp();
            (power.clone().recip() + power) * factor
        }
        Op::Asinh => {
            let (size, square) = (x.clone().abs(), x.clone().square());
            let excess = &square / ((&square + 1).sqrt() + 1);
            log_of_doubled(size, excess).copysign(x)
        }
        Op::Acosh => {
            let above = &x - 1;
            let excess = (&above * (x + 1).abs()).sqrt();
            log_of_doubled(above, excess)
        }
        Op::Atanh => {
            let size = x.clone().abs();
            ((&size * 2 / (1.0 - &size)).log1p() * 0.5).copysign(x)
        }
        _ => hypot(x, y, dtype),
    }
}

/// `a + a³ tail(a²)`
fn odd_series(a: Expr, tail: Polynomial, dtype: DType) -> Expr {
    let (square, tail) = (a.clone().square(), tail[usize::from(dtype == DType::F64)]);
    let sum = tail[1..].iter().fold(Expr::from(tail[0]), |sum, &next| sum * &square + next);
    sum * square * &a + a
}

/// Returns whether `|x|` is at most 1/2, and an angle: `asin(|x|)` if it is, and otherwise `acos(|x|) / 2`.
fn reduced_asin<'a>(x: &Expr<'a>, dtype: DType) -> (Expr<'a>, Expr<'a>) {
    let size = x.clone().abs();
    let sine = (&size * -0.5 + 0.5).sqrt().minimum(&size);
    (size.le(0.5), odd_series(sine, ASIN_TAIL, dtype))
}

fn atan2<'a>(y: Expr<'a>, x: Expr<'a>, dtype: DType) -> Expr<'a> {
    let (height, width) = (y.clone().abs(), x.clone().abs());
    let (low, high) = (height.clone().minimum(&width), height.clone().maximum(&width));
    // The quotient of two zeros or two infinities would be NaN.
    let slope = (&high - &low).gt(0).select(low / &high, high.sign());
    let angle = odd_series(slope, ATAN_TAIL, dtype);
    let angle = (height - width).gt(0).select(FRAC_PI_2 - &angle, angle);
    x.signbit().select(PI - &angle, angle).copysign(y)
}

/// Returns `a` and `b` such that `b exp(a)` equals `exp(|x|) / 2`, and overflows only if that value does.
fn halved_exponential<'a>(x: &Expr<'a>) -> (Expr<'a>, Expr<'a>) {
    let size = x.clone().abs();
    let is_large = size.clone().gt(64);
    (is_large.clone().select(&size - 1, size), is_large.select(E / 2.0, 0.5))
}

/// Computes `log(1 + x + excess)`, where `excess` approaches `x` for large `x`, and may have overflowed.
fn log_of_doubled<'a>(x: Expr<'a>, excess: Expr<'a>) -> Expr<'a> {
    let is_large = x.clone().gt(LARGE);
    is_large.clone().select(&x, &x + excess).log1p() + is_large.select(LN_2, 0)
}

fn hypot<'a>(x: Expr<'a>, y: Expr<'a>, dtype: DType) -> Expr<'a> {
    // Scaling by a power of 2 is exact, and keeps the squares within the normal range.
    let [limit, factor] =
        if dtype == DType::F64 { [500, 600] } else { [60, 90] }.map(|it| 2f64.powi(it));
    let (x, y) = (x.abs(), y.abs());
    let greater = x.clone().maximum(&y);
    let scale = greater
        .clone()
        .gt(limit)
        .select(factor.recip(), greater.lt(limit.recip()).select(factor, 1));
    let length = ((&x * &scale).square() + (&y * &scale).square()).sqrt() / scale;
    (x.eq(f64::INFINITY) | y.eq(f64::INFINITY)).select(f64::INFINITY, length)
}
