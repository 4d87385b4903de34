//! The step kernels for integers and bools. Each type computes at its own width.

use super::{
    division,
    lane_ops::{equality, lanes, moving, order, packets},
    stream::{PACKET, StepKernel, Stream, array},
};
use crate::{
    backends::cpu::simd::{Integer, Isa, vectorize_plainly},
    table::Op,
};

pub fn kernel<T: Integer>(op: Op) -> Option<StepKernel> {
    Some(match op {
        Op::Abs | Op::Relu if !T::IS_SIGNED => moving::<T::Unsigned>(Op::Copy)?,
        Op::Abs if const { T::IS_SIGNED } => {
            lanes!(T, |x| (x ^ x.sign_mask()).minus(x.sign_mask()))
        }
        Op::Relu if const { T::IS_SIGNED } => lanes!(T, |x| x.max(T::ZERO)),
        Op::Sign => lanes!(T, |x| x.min(T::ONE) | x.sign_mask()),
        Op::ReluGrad => lanes!(T, |x| x.max(T::ZERO).min(T::ONE)),
        Op::Maximum => lanes!(T, |x, y| x.max(y)),
        Op::Minimum => lanes!(T, |x, y| x.min(y)),
        Op::Clamp => lanes!(T, |x, low, high| x.max(low).min(high)),
        Op::Shr => shift_right::<T>,
        Op::Div | Op::FloorDiv | Op::Remainder => division::kernel::<T>(op),
        Op::IntegerPow => packets!(T, |x, y| power(x, y)),
        _ => return order::<T>(op).or_else(|| without_sign::<T::Unsigned>(op)),
    })
}

fn without_sign<T: Integer>(op: Op) -> Option<StepKernel> {
    Some(match op {
        Op::Floor | Op::Ceil | Op::Round | Op::Trunc => moving::<T>(Op::Copy)?,
        Op::IsNan | Op::IsInf => lanes!(T, |_x| 0u8),
        Op::IsFinite => lanes!(T, |_x| 1u8),
        Op::Not => lanes!(u8, |x| x ^ 1),
        Op::Neg => lanes!(T, |x| T::ZERO.minus(x)),
        Op::Square => lanes!(T, |x| x.times(x)),
        Op::Add => lanes!(T, |x, y| x.plus(y)),
        Op::Sub => lanes!(T, |x, y| x.minus(y)),
        Op::Mul => lanes!(T, |x, y| x.times(y)),
        Op::MulAdd => lanes!(T, |x, y, z| x.times(y).plus(z)),
        Op::MulAddMul => lanes!(T, |x, y, z, w| x.times(y).plus(z.times(w))),
        Op::BitAnd | Op::And => lanes!(T, |x, y| x & y),
        Op::BitOr | Op::Or => lanes!(T, |x, y| x | y),
        Op::BitXor => lanes!(T, |x, y| x ^ y),
        Op::Shl => lanes!(T, |x, y| if is_within(y) { x.left(y.cast()) } else { T::ZERO }),
        _ => return equality::<T>(op),
    })
}

#[inline(always)]
fn is_within<T: Integer>(count: T) -> bool {
    count.cast::<T::Unsigned>() < Integer::of(T::BITS.into())
}

fn shift_right<T: Integer>(isa: Isa, stream: &Stream) {
    // Shifting all lanes by the same count takes one instruction, at any lane width.
    match stream.uniform::<T>(1).filter(|&count| is_within(count)).map(T::cast::<u32>) {
        Some(count) => vectorize_plainly!(
            isa,
            stream.map_lanes(
                #[inline(always)]
                |[x]: [T; 1]| x.right(count)
            )
        ),
        None => {
            let each: StepKernel =
                lanes!(T, |x, y| if is_within(y) { x.right(y.cast()) } else { x.sign_mask() });
            each(isa, stream)
        }
    }
}

/// Exponentiation by squaring. A negative exponent gives 0, unless the base is 1 or -1.
#[inline(always)]
fn power<T: Integer>(x: [T; PACKET], y: [T; PACKET]) -> [T; PACKET] {
    let is_unit = |x: T| (x == T::ONE) | (x == !T::ZERO);
    let mut product: [T; PACKET] = array(
        #[inline(always)]
        |at| if (y[at] < T::ZERO) & !is_unit(x[at]) { T::ZERO } else { T::ONE },
    );
    let (mut square, mut bits) = (
        x,
        array::<T, PACKET>(
            #[inline(always)]
            |at| y[at].max(y[at] & T::ONE),
        ),
    );
    let mut union = bits.iter().fold(T::ZERO, |union, &bits| union | bits);
    while union != T::ZERO {
        let factor = |at: usize| if bits[at] & T::ONE == T::ZERO { T::ONE } else { square[at] };
        product = array(
            #[inline(always)]
            |at| product[at].times(factor(at)),
        );
        square = array(
            #[inline(always)]
            |at| square[at].times(square[at]),
        );
        (bits, union) = (
            array(
                #[inline(always)]
                |at| bits[at].right(1),
            ),
            union.right(1),
        );
    }
    product
}
