//! Decompositions of the opcodes that a kernel table may lack. This file has the ones for rounding, division and the
//! like; `trigonometry` has the rest.

use super::trigonometry;
use crate::{
    base::DType,
    expr::{Expr, graph::Typing},
    table::Op,
};

pub fn of<'a>(op: Op, typing: Typing, x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let dtype = typing.dtype();
    match op {
        Op::LogAddExp => {
            // The difference of two equal infinities would be NaN.
            let gap = x.clone().eq(&y).select(0, -(&x - &y).abs());
            x.maximum(y) + gap.softplus()
        }
        Op::NextAfter => nextafter(x, y, dtype),
        Op::Trunc if dtype.is_float() => x.clone().abs().floor().copysign(x),
        Op::Trunc => x.clone().lt(0).select(x.clone().ceil(), x.floor()),
        Op::Remainder | Op::FloorDiv => {
            let divide = if dtype.is_float() { divide_floats } else { divide_integers };
            let [quotient, remainder] = divide(x, y);
            if op == Op::Remainder { remainder } else { quotient }
        }
        Op::IntegerPow => integer_pow(x.held_as(dtype), y, dtype),
        Op::IsInf => !(x.clone().is_finite() | x.is_nan()),
        Op::Signbit => Expr::from(1).copysign(x).lt(0),
        _ => trigonometry::of(op, dtype, x, y),
    }
}

/// Adding a little more than half an ulp rounds to the neighbouring float, as Rump, Zimmermann, Boldo and Melquiond
/// have shown. Small values are scaled up first, so that the step is not subnormal.
fn nextafter<'a>(x: Expr<'a>, y: Expr<'a>, dtype: DType) -> Expr<'a> {
    let (digits, least, greatest) = match dtype {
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

/// Returns the quotient, rounded down, and the matching remainder.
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
    // Operands that are all scalars may still end up being computed as floats, so truncate their quotient.
    let quotient = &x / &y;
    let quotient =
        if let Typing::Loose(_) = quotient.0.result { quotient.trunc() } else { quotient };
    let rest = x - &quotient * &y;
    let is_one_over = (rest.clone().sign() * y.clone().sign()).lt(0);
    let remainder = y.clone().eq(0).select(0, is_one_over.clone().select(&rest + y, rest));
    [quotient - is_one_over.select(1, 0), remainder]
}

/// Exponentiation by squaring, with one step for each bit of the power.
fn integer_pow<'a>(x: Expr<'a>, power: Expr<'a>, dtype: DType) -> Expr<'a> {
    let squares = std::iter::successors(Some(x.clone()), |square| Some(square.clone().square()));
    let power = power.held_as(dtype);
    let factor = |(bit, square): (usize, Expr<'a>)| ((&power >> bit) & 1).eq(1).select(square, 1);
    let product = (0..8 * dtype.size()).zip(squares).map(factor).fold(Expr::from(1), |a, b| a * b);
    (power.lt(0) & x.abs().ne(1)).select(0, product)
}
