//! The element-wise functions that have no opcode. `docs/accuracy.md` has their errors.

use std::f64::consts::{E, FRAC_PI_2, LN_2, PI};

use half::{bf16, f16};

use crate::{
    base::DType,
    expr::{
        Expr,
        graph::{Function, Typing},
    },
};

/// The coefficients for `f32` and for `f64`, highest power first, from `scripts/fit_polynomials.py`.
type Polynomial = [&'static [f64]; 2];

/// `(atan(a) - a) / a³` in `a²`, for `|a| <= 1`
const ATAN_TAIL: Polynomial = [
    &[
        -0.00238699732,
        0.0135077714,
        -0.035871539,
        0.0625016944,
        -0.0865688043,
        0.110337641,
        -0.142785687,
        0.199997393,
        -0.333333317,
    ],
    &[
        1.806195461861215e-05,
        -0.00019996189377901382,
        0.0010496035084968515,
        -0.0034958859739163094,
        0.008368931178450162,
        -0.015535152475414177,
        0.023696731580048622,
        -0.031277189066996385,
        0.03749486812535247,
        -0.04260356632601652,
        0.04737749579527779,
        -0.052579733342841106,
        0.05881506877793656,
        -0.06666564699289104,
        0.07692298971033217,
        -0.09090908590891934,
        0.11111111093490827,
        -0.14285714285384132,
        0.1999999999999753,
        -0.3333333333333333,
    ],
];

/// `(asin(t) - t) / t³` in `t²`, for `|t| <= 1/2`
const ASIN_TAIL: Polynomial = [
    &[0.0380850236, 0.0265545422, 0.0450013801, 0.0749885507, 0.166666724],
    &[
        0.028169218060881414,
        -0.010749050339697808,
        0.01603551434914882,
        0.0078029494773533175,
        0.011875494382636922,
        0.013929652902326633,
        0.017355259955786323,
        0.02237204763174451,
        0.03038194736709848,
        0.044642857103423646,
        0.07500000000020764,
        0.1666666666666665,
    ],
];

/// 1 vanishes beside this even in `f64`, and its square is still an `f32`.
const LARGE: f64 = 1e17;

pub fn of<'a>(function: Function, typing: Typing, x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let dtype = typing.dtype();
    match function {
        Function::Tan => x.clone().sin() / x.cos(),
        Function::Asin => {
            let (is_small, angle) = reduced_asin(&x, dtype);
            is_small.select(&angle, FRAC_PI_2 - &angle * 2).copysign(x)
        }
        Function::Acos => {
            let (is_small, angle) = reduced_asin(&x, dtype);
            let angle = angle.copysign(&x);
            is_small.select(FRAC_PI_2 - &angle, &angle * 2 + x.lt(0).select(PI, 0))
        }
        Function::Atan => {
            let size = x.clone().abs();
            let angle = odd_series(size.clone().recip().minimum(&size), ATAN_TAIL, dtype);
            size.gt(1).select(FRAC_PI_2 - &angle, angle).copysign(x)
        }
        Function::Atan2 => atan2(x, y, dtype),
        Function::Sinh => {
            let (exponent, factor) = halved_exponential(&x);
            let grown = exponent.expm1();
            let bounded = grown.clone().minimum(LARGE);
            ((grown + &bounded / (&bounded + 1)) * factor).copysign(x)
        }
        Function::Cosh => {
            let (exponent, factor) = halved_exponential(&x);
            let power = exponent.exp();
            (power.clone().recip() + power) * factor
        }
        Function::Asinh => {
            let (size, square) = (x.clone().abs(), x.clone().square());
            let excess = &square / ((&square + 1).sqrt() + 1);
            log_of_doubled(size, excess).copysign(x)
        }
        Function::Acosh => {
            let above = &x - 1;
            let excess = (&above * (x + 1).abs()).sqrt();
            log_of_doubled(above, excess)
        }
        Function::Atanh => {
            let size = x.clone().abs();
            ((&size * 2 / (1.0 - &size)).log1p() * 0.5).copysign(x)
        }
        Function::Hypot => hypot(x, y, dtype),
        Function::LogAddExp => {
            // Two equal infinities have no difference.
            let gap = x.clone().eq(&y).select(0, -(&x - &y).abs());
            x.maximum(y) + gap.softplus()
        }
        Function::NextAfter => nextafter(x, y, dtype),
        Function::Trunc if dtype.is_float() => x.clone().abs().floor().copysign(x),
        Function::Trunc => x.clone().lt(0).select(x.clone().ceil(), x.floor()),
        Function::Remainder | Function::FloorDivide => {
            let divide = if dtype.is_float() { divide_floats } else { divide_integers };
            let [quotient, remainder] = divide(x, y);
            if function == Function::Remainder { remainder } else { quotient }
        }
        Function::IntegerPow => integer_pow(x.held_as(dtype), y, dtype),
    }
}

/// `a + a³ tail(a²)`
fn odd_series(a: Expr, tail: Polynomial, dtype: DType) -> Expr {
    let (square, tail) = (a.clone().square(), tail[usize::from(dtype == DType::F64)]);
    let sum = tail[1..].iter().fold(Expr::from(tail[0]), |sum, &next| sum * &square + next);
    sum * square * &a + a
}

/// Whether `|x|` is at most 1/2, and its inverse sine if so, or else half its inverse cosine.
fn reduced_asin<'a>(x: &Expr<'a>, dtype: DType) -> (Expr<'a>, Expr<'a>) {
    let size = x.clone().abs();
    let sine = (&size * -0.5 + 0.5).sqrt().minimum(&size);
    (size.le(0.5), odd_series(sine, ASIN_TAIL, dtype))
}

fn atan2<'a>(y: Expr<'a>, x: Expr<'a>, dtype: DType) -> Expr<'a> {
    let (height, width) = (y.clone().abs(), x.clone().abs());
    let (low, high) = (height.clone().minimum(&width), height.clone().maximum(&width));
    // Two zeros or two infinities have no quotient.
    let slope = (&high - &low).gt(0).select(low / &high, high.sign());
    let angle = odd_series(slope, ATAN_TAIL, dtype);
    let angle = (height - width).gt(0).select(FRAC_PI_2 - &angle, angle);
    x.signbit().select(PI - &angle, angle).copysign(y)
}

/// `a` and `b` such that `b exp(a)` is half of `exp(|x|)`, and overflows only where that does.
fn halved_exponential<'a>(x: &Expr<'a>) -> (Expr<'a>, Expr<'a>) {
    let size = x.clone().abs();
    let is_large = size.clone().gt(64);
    (is_large.clone().select(&size - 1, size), is_large.select(E / 2.0, 0.5))
}

/// `log(1 + x + excess)`, where `excess` nears `x` as that grows, and may have overflowed.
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

/// Adding a little over half a last place rounds to the neighbour, as Rump, Zimmermann, Boldo and
/// Melquiond have shown. Small values are scaled up, so that this step is itself normal.
fn nextafter<'a>(x: Expr<'a>, y: Expr<'a>, dtype: DType) -> Expr<'a> {
    let (digits, least, greatest) = match dtype {
        DType::F16 => (11, f16::from_bits(1).into(), f16::MAX.into()),
        DType::BF16 => (8, bf16::from_bits(1).into(), bf16::MAX.into()),
        DType::F32 => (24, f32::from_bits(1).into(), f32::MAX.into()),
        _ => (53, f64::from_bits(1), f64::MAX),
    };
    let (half_place, direction) = (0.5f64.powi(digits), (&y - &x).sign());
    let scale = x.clone().abs().lt(1).select(2f64.powi(60), 1);
    let scaled = &x * &scale;
    let step =
        (scaled.clone().abs() * (half_place * (1.0 + 2.0 * half_place))).maximum(&scale * least);
    let next = x
        .clone()
        .is_inf()
        .select(direction.clone() * greatest, (scaled + step * &direction) / scale);
    let next = next.copysign(x.clone().eq(0).select(direction, &x));
    x.eq(&y).select(y, next).cast(dtype)
}

/// The quotient, rounded down, and its remainder.
fn divide_floats<'a>(x: Expr<'a>, y: Expr<'a>) -> [Expr<'a>; 2] {
    let (rest, ratio) = (x.clone().fmod(&y), &x / (&y * 1.0));
    let is_one_over = (rest.clone().sign() * &y).lt(0);
    let quotient = ((x - &rest) / &y).round() - is_one_over.clone().select(1, 0);
    [
        y.clone().eq(0).select(&ratio, quotient.copysign(&ratio)),
        is_one_over.select(&rest + &y, rest).copysign(y),
    ]
}

fn divide_integers<'a>(x: Expr<'a>, y: Expr<'a>) -> [Expr<'a>; 2] {
    // Scalars alone may yet be computed as floats.
    let quotient = &x / &y;
    let quotient =
        if let Typing::Loose(_) = quotient.0.result { quotient.trunc() } else { quotient };
    let rest = x - &quotient * &y;
    let is_one_over = (rest.clone().sign() * y.clone().sign()).lt(0);
    let remainder = y.clone().eq(0).select(0, is_one_over.clone().select(&rest + y, rest));
    [quotient - is_one_over.select(1, 0), remainder]
}

/// By squaring, for each bit of the power.
fn integer_pow<'a>(x: Expr<'a>, power: Expr<'a>, dtype: DType) -> Expr<'a> {
    let squares = std::iter::successors(Some(x.clone()), |square| Some(square.clone().square()));
    if let Some(known @ 1..) = power.0.constant.and_then(|it| it.to_whole()) {
        let factors = (0..=known.ilog2()).zip(squares).filter(|(bit, _)| known >> bit & 1 == 1);
        return factors.map(|(_, square)| square).reduce(|a, b| a * b).expect("a bit is set");
    }
    let power = power.held_as(dtype);
    let factor = |(bit, square): (usize, Expr<'a>)| ((&power >> bit) & 1).eq(1).select(square, 1);
    let product = (0..8 * dtype.size()).zip(squares).map(factor).fold(Expr::from(1), |a, b| a * b);
    (power.lt(0) & x.abs().ne(1)).select(0, product)
}
