//! Integer division, for which no SIMD level has a vector instruction.
//!
//! Division by one divisor for all lanes becomes a multiplication, following Granlund and Montgomery (1994). Otherwise
//! the lanes are divided as floats. As long as the float type holds the dividend exactly, rounding never carries the
//! quotient to the next whole number.

use super::{
    cast::{are_small, from_small, whole_bits},
    stream::{PACKET, StepKernel, Stream, array},
};
use crate::{
    backends::cpu::simd::{Integer, Isa, Real, vectorize_plainly},
    table::Op,
};

pub fn kernel<T: Integer>(op: Op) -> StepKernel {
    match op {
        Op::Div => |isa, stream| divide::<T>(isa, stream, Op::Div),
        Op::FloorDiv => |isa, stream| divide::<T>(isa, stream, Op::FloorDiv),
        _ => |isa, stream| divide::<T>(isa, stream, Op::Remainder),
    }
}

#[inline(never)]
fn divide<T: Integer>(isa: Isa, stream: &Stream, op: Op) {
    let (floors, gives_rest) = (T::IS_SIGNED && op != Op::Div, op == Op::Remainder);
    let Some(divisor) = stream.uniform::<T>(1).filter(|&divisor| divisor > T::ONE) else {
        return vectorize_plainly!(
            isa,
            stream.map_packets::<T, T, 2>(
                #[inline(always)]
                |[x, y]| {
                    let quotients = quotients(x, y, floors);
                    if !gives_rest {
                        return quotients;
                    }
                    array(
                        #[inline(always)]
                        |at| {
                            if y[at] == T::ZERO {
                                T::ZERO
                            } else {
                                x[at].minus(quotients[at].times(y[at]))
                            }
                        },
                    )
                }
            )
        );
    };
    let (factor, shift) = reciprocal(divisor);
    // The multiplier is passed as a stream argument and reloaded for each vector, which stops the compiler from
    // widening it.
    macro_rules! each {
        (|$x:ident, $factor:ident| $result:expr) => {
            stream.with_second(factor, |stream| {
                vectorize_plainly!(
                    isa,
                    stream.map_lanes::<T, T, 2>(
                        #[inline(always)]
                        |[$x, $factor]| $result
                    )
                )
            })
        };
    }
    // For a negative `x`, the complement `!x` is not negative, and `!(!x / divisor)` is the floored quotient.
    let floored = |x: T, factor| times(x ^ x.sign_mask(), factor, shift) ^ x.sign_mask();
    if gives_rest {
        each!(|x, factor| x.minus(floored(x, factor).times(divisor)))
    } else if const { !T::IS_SIGNED } || floors {
        each!(|x, factor| floored(x, factor))
    } else {
        let with_sign = |x: T, sign: T| (x ^ sign).minus(sign);
        each!(|x, factor| with_sign(
            times(with_sign(x, x.sign_mask()), factor, shift),
            x.sign_mask()
        ))
    }
}

/// The magic multiplier and the shift that replace division by `divisor`, which must be 2 or more.
fn reciprocal<T: Integer>(divisor: T) -> (T, u32) {
    let (divisor, shift) = (u128::from(divisor.bits()), (divisor.bits() - 1).ilog2());
    // For an unsigned type the multiplier needs one more bit than the type has. `times` adds that top bit's
    // contribution itself.
    let factor = match T::IS_SIGNED {
        true => (1u128 << (T::BITS + shift)).div_ceil(divisor),
        false => (((2 << shift) - divisor) << T::BITS) / divisor + 1,
    };
    (T::of(factor as u64), shift)
}

/// Divides `x` by multiplying it with the result of [`reciprocal`]. Both `x` and `factor` are read as unsigned. With a
/// signed `T`, `x` must be at most the magnitude of `T`'s minimum.
#[inline(always)]
fn times<T: Integer>(x: T, factor: T, shift: u32) -> T {
    let x = x.cast::<T::Unsigned>();
    let high = x.high_product(factor.cast());
    let high = if T::IS_SIGNED { high } else { x.minus(high).right(1).plus(high) };
    high.right(shift).cast()
}

#[inline(always)]
fn quotients<T: Integer>(x: [T; PACKET], y: [T; PACKET], floors: bool) -> [T; PACKET] {
    if const { T::BITS <= 16 } {
        by_floats::<T, f32>(x, y, floors)
    } else if T::BITS <= 32 || are_small(x) && are_small(y) {
        by_floats::<T, f64>(x, y, floors)
    } else {
        one_by_one(x, y, floors)
    }
}

#[inline(always)]
fn by_floats<T: Integer, F: Real>(x: [T; PACKET], y: [T; PACKET], floors: bool) -> [T; PACKET] {
    let exact: [F; PACKET] = array(
        #[inline(always)]
        |at| from_small::<T, F>(x[at]) / from_small::<T, F>(y[at]),
    );
    let whole: [F; PACKET] = match floors {
        true => array(
            #[inline(always)]
            |at| exact[at].floored(),
        ),
        false => array(
            #[inline(always)]
            |at| exact[at].truncated(),
        ),
    };
    array(
        #[inline(always)]
        |at| if y[at] == T::ZERO { T::ZERO } else { whole_bits(whole[at]) },
    )
}

#[inline(never)]
fn one_by_one<T: Integer>(x: [T; PACKET], y: [T; PACKET], floors: bool) -> [T; PACKET] {
    array(|at| {
        let (x, y, quotient) = (x[at], y[at], x[at].over(y[at]));
        let is_over = floors & (y != T::ZERO) & (quotient.times(y) != x) & (x ^ y < T::ZERO);
        quotient.minus(T::of(is_over.into()))
    })
}
