//! The kernels that are written lane by lane, for the compiler to vectorise. Bools are bytes here.

use std::ops::Sub;

use bytemuck::Pod;

use super::stream::{Kernel, Stream};
use crate::{
    backends::cpu::simd::{Isa, vectorize, vectorize_plainly},
    kernels::Op,
};

/// Sets each lane of a stream's result from the arguments' lanes, which are of type `$T`.
macro_rules! map_lanes {
    ($stream:expr, $T:ty, |$($arg:ident),*| $result:expr) => {
        $stream.map_packets::<$T, _, _>(#[inline(always)] |[$($arg),*]| {
            super::stream::array(#[inline(always)] |lane| {
                $(let $arg = $arg[lane];)*
                $result
            })
        })
    };
}

/// A kernel that does that.
macro_rules! lanes {
    ($T:ty, $($function:tt)*) => {
        |isa, stream| vectorize!(isa, _ => map_lanes!(stream, $T, $($function)*))
    };
}

/// The same, for a loop that gains nothing from AVX-512.
macro_rules! plain_lanes {
    ($T:ty, $($function:tt)*) => {
        |isa, stream| vectorize_plainly!(isa, map_lanes!(stream, $T, $($function)*))
    };
}

pub(super) use {lanes, map_lanes};

/// The kernels that only move lanes of the width of `W`.
pub fn moving<W: Pod>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Copy => {
            |isa, stream| vectorize!(isa, _ => stream.map_packets::<W, W, 1>(#[inline(always)] |[x]| x))
        }
        Op::Select => |isa, stream| vectorize!(isa, _ => stream.select::<W>()),
        _ => return None,
    })
}

/// The kernels that give bools.
#[expect(clippy::eq_op, reason = "NaN is what differs from itself, and inf - inf is NaN")]
pub fn testing<T: Pod + PartialOrd + Sub<Output = T>>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Eq => lanes!(T, |x, y| u8::from(x == y)),
        Op::Ne => lanes!(T, |x, y| u8::from(x != y)),
        Op::Lt => lanes!(T, |x, y| u8::from(x < y)),
        Op::Le => lanes!(T, |x, y| u8::from(x <= y)),
        Op::Gt => |isa, stream| swapped::<T>(Op::Lt, isa, stream),
        Op::Ge => |isa, stream| swapped::<T>(Op::Le, isa, stream),
        Op::IsNan => lanes!(T, |x| u8::from(x != x)),
        Op::IsFinite => lanes!(T, |x| u8::from(x - x == T::zeroed())),
        _ => return None,
    })
}

fn swapped<T: Pod + PartialOrd + Sub<Output = T>>(op: Op, isa: Isa, stream: &Stream) {
    testing::<T>(op).expect("a comparison")(isa, &stream.swapped());
}

/// The kernels that pick among integers or bools.
pub fn ordering<T: Pod + Ord>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Maximum => lanes!(T, |x, y| x.max(y)),
        Op::Minimum => lanes!(T, |x, y| x.min(y)),
        Op::Clamp => lanes!(T, |x, low, high| x.max(low).min(high)),
        _ => return None,
    })
}

pub fn logic(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Not => lanes!(u8, |x| x ^ 1),
        Op::And => lanes!(u8, |x, y| x & y),
        Op::Or => lanes!(u8, |x, y| x | y),
        _ => return None,
    })
}

macro_rules! arithmetic {
    ($name:ident: $T:ty, $($op:pat => $kernel:expr),*) => {
        pub fn $name(op: Op) -> Option<Kernel> {
            Some(match op {
                Op::Sign => lanes!($T, |x| x.cmp(&0) as $T),
                Op::Floor | Op::Ceil | Op::Round => moving::<$T>(Op::Copy)?,
                Op::Relu => lanes!($T, |x| Ord::max(x, 0)),
                Op::ReluGrad => lanes!($T, |x| <$T>::from(x > 0)),
                // No level has a vector instruction for this.
                Op::Div => |_, stream| map_lanes!(stream, $T, |x, y| if y == 0 { 0 } else { x.wrapping_div(y) }),
                Op::Shr => plain_lanes!($T, |x, y| match y as u64 {
                    count if count < <$T>::BITS.into() => x >> count,
                    _ => x >> (<$T>::BITS - 1) >> 1,
                }),
                $($op => $kernel,)*
                _ => return None,
            })
        }
    };
    (signed $name:ident: $T:ty) => {
        arithmetic!($name: $T,
            Op::Neg => lanes!($T, |x| x.wrapping_neg()),
            Op::Abs => lanes!($T, |x| x.wrapping_abs()),
            Op::Square => lanes!($T, |x| x.wrapping_mul(x)),
            Op::Add => lanes!($T, |x, y| x.wrapping_add(y)),
            Op::Sub => lanes!($T, |x, y| x.wrapping_sub(y)),
            Op::Mul => lanes!($T, |x, y| x.wrapping_mul(y)),
            Op::BitAnd => plain_lanes!($T, |x, y| x & y),
            Op::BitOr => plain_lanes!($T, |x, y| x | y),
            Op::BitXor => plain_lanes!($T, |x, y| x ^ y),
            Op::Shl => plain_lanes!($T, |x, y| if (0..<$T>::BITS as $T).contains(&y) { x << y } else { 0 }),
            Op::MulAdd => lanes!($T, |x, y, z| x.wrapping_mul(y).wrapping_add(z)),
            Op::MulAddMul => lanes!($T, |x, y, z, w| x.wrapping_mul(y).wrapping_add(z.wrapping_mul(w)))
        );
    };
}

arithmetic!(signed arithmetic_i32: i32);
arithmetic!(signed arithmetic_i64: i64);
// What wraps has the same bits with and without a sign.
arithmetic!(arithmetic_u64: u64,
    Op::Abs => moving::<u64>(Op::Copy)?,
    op @ (Op::Neg | Op::Square | Op::Add | Op::Sub | Op::Mul | Op::MulAdd | Op::MulAddMul) => arithmetic_i64(op)?,
    op @ (Op::BitAnd | Op::BitOr | Op::BitXor | Op::Shl) => arithmetic_i64(op)?
);
