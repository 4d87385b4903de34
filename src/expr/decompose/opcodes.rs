//! The optional opcodes, for tables that do not know them. These are right, but not quick.

use super::{functions, trigonometry};
use crate::{
    base::{DType, Scalar},
    expr::{Expr, graph::Typing},
    kernels::Op,
};

pub fn of<'a>(op: Op, typing: Typing, x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    let dtype = typing.dtype();
    match op {
        Op::Log2 => logarithm(x, 2.0, 0.0),
        // A subnormal may be the nearest float to a power of ten, and yet far from it.
        Op::Log10 => logarithm(x, 10.0, if dtype == DType::F64 { 1e-308 } else { 1e-38 }),
        Op::Copysign => copysign(x, y),
        Op::Fmod => fmod(x, y, dtype),
        Op::Shl | Op::Shr => shift(op, x.held_as(dtype), y.held_as(dtype)),
        Op::BitAnd | Op::BitOr | Op::BitXor => {
            let [x, y] = [x, y].map(|it| it.held_as(dtype).cast(DType::U64));
            let both = and(x.clone(), y.clone(), 8 * dtype.size());
            match op {
                Op::BitAnd => both,
                Op::BitOr => x + y - both,
                _ => x + y - both * 2,
            }
            .cast(dtype)
        }
        Op::MulOrZero => (x.clone().eq(0) | y.clone().eq(0)).select(0.0, x * y),
        Op::DivOrZero => x.clone().eq(0).select(0.0, x * 1.0 / y),
        Op::IsInf => !(x.clone().is_finite() | x.is_nan()),
        Op::Signbit => Expr::from(1).copysign(x).lt(0),
        Op::LogAddExp
        | Op::NextAfter
        | Op::Trunc
        | Op::Remainder
        | Op::FloorDiv
        | Op::IntegerPow => functions::of(op, typing, x, y),
        _ => trigonometry::of(op, dtype, x, y),
    }
}

/// It is whole at each power of the base above `least`.
fn logarithm(x: Expr, base: f64, least: f64) -> Expr {
    let rough = x.clone().log() / base.ln();
    let whole = rough.clone().round();
    (Expr::from(base).pow(&whole).eq(&x) & x.gt(least)).select(whole, rough)
}

/// No other opcode can see the sign of NaN, so that counts as positive.
fn copysign<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    // A scalar would not otherwise take the dtype of `y`.
    let size = Expr::from(true).select(x.abs() * 1.0, &y);
    (y.clone().lt(0) | y.recip().lt(0)).select(-&size, size)
}

/// Long division in base 2, of which every step is exact.
fn fmod<'a>(x: Expr<'a>, y: Expr<'a>, dtype: DType) -> Expr<'a> {
    let binades: i32 = if dtype == DType::F64 { 2098 } else { 277 };
    let (divisor, mut rest) = (y.abs(), x.clone().abs());
    for doublings in (0..binades).rev() {
        // No one float holds that power of 2.
        let thirds = [0, 1, 2].map(|part| 2f64.powi((doublings + part) / 3));
        let multiple = thirds.into_iter().fold(divisor.clone(), |product, factor| product * factor);
        let less = &rest - multiple;
        rest = less.clone().ge(0).select(less, rest);
    }
    (x.clone().is_finite() & divisor.gt(0)).select(rest.copysign(x), f64::NAN)
}

fn whole(value: u64) -> Expr<'static> {
    Expr::scalar(Scalar::UInt(value))
}

/// Takes the lowest bit off a `u64`.
fn next_bit<'a>(x: &mut Expr<'a>) -> Expr<'a> {
    let half = &*x / 2;
    std::mem::replace(x, half.clone()) - half * 2
}

fn and<'a>(mut x: Expr<'a>, mut y: Expr<'a>, bits: usize) -> Expr<'a> {
    (0..bits).fold(whole(0), |sum, bit| sum + next_bit(&mut x) * next_bit(&mut y) * whole(1 << bit))
}

fn shift<'a>(op: Op, x: Expr<'a>, count: Expr<'a>) -> Expr<'a> {
    let (dtype, mut count) = (x.own_dtype(), count.cast(DType::U64));
    let is_within = count.clone().lt(64);
    let factor = |power: Expr<'a>, bit: u32| {
        power * next_bit(&mut count).eq(1).select(whole(1 << (1 << bit)), 1)
    };
    let power = (0..6).fold(whole(1), factor);
    if op == Op::Shl {
        return is_within.select(x.cast(DType::U64) * power, 0).cast(dtype);
    }
    // A negative number is the complement of one that is not.
    let is_negative = x.clone().lt(0);
    let complement = |it: Expr<'a>| is_negative.clone().select(!&it, it);
    complement(is_within.select(complement(x).cast(DType::U64) / power, 0).cast(dtype))
}
