//! The kernels that are written lane by lane, for the compiler to vectorise. Bools are bytes here.

use std::ops::Sub;

use bytemuck::Pod;

use super::stream::{Kernel, array};
use crate::{backends::cpu::simd::vectorize, kernels::Op};

/// A kernel that sets each lane from the arguments' lanes, which are of type `$T`.
macro_rules! lanes {
    ($T:ty, |$($arg:ident),*| $result:expr) => {
        |isa, stream| vectorize!(isa, _ => stream.map_lanes::<$T, _, _>(#[inline(always)] |[$($arg),*]| $result))
    };
}

pub(super) use lanes;

/// The kernels that only move lanes of the width of `W`.
pub fn moving<W: Pod>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Copy => {
            |isa, stream| vectorize!(isa, _ => stream.map_packets(#[inline(always)] |packet| packet.arg::<W>(0)))
        }
        Op::Select => |isa, stream| {
            vectorize!(isa, _ => stream.map_packets(#[inline(always)] |packet| {
                let (holds, x, y) = (packet.arg::<u8>(0), packet.arg::<W>(1), packet.arg::<W>(2));
                array(#[inline(always)] |lane| {
                    let (x, y) = (x[lane], y[lane]);
                    if holds[lane] != 0 { x } else { y }
                })
            }))
        },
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
        Op::Gt => lanes!(T, |x, y| u8::from(x > y)),
        Op::Ge => lanes!(T, |x, y| u8::from(x >= y)),
        Op::IsNan => lanes!(T, |x| u8::from(x != x)),
        Op::IsFinite => lanes!(T, |x| u8::from(x - x == T::zeroed())),
        _ => return None,
    })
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
    ($($name:ident: $T:ty),*) => {$(
        pub fn $name(op: Op) -> Option<Kernel> {
            Some(match op {
                Op::Neg => lanes!($T, |x| x.wrapping_neg()),
                Op::Abs => lanes!($T, |x| x.abs_diff(0)),
                Op::Sign => lanes!($T, |x| x.cmp(&0) as $T),
                Op::Square => lanes!($T, |x| x.wrapping_mul(x)),
                Op::Floor | Op::Ceil | Op::Round => moving::<$T>(Op::Copy)?,
                Op::Relu => lanes!($T, |x| Ord::max(x, 0)),
                Op::ReluGrad => lanes!($T, |x| <$T>::from(x > 0)),
                Op::Add => lanes!($T, |x, y| x.wrapping_add(y)),
                Op::Sub => lanes!($T, |x, y| x.wrapping_sub(y)),
                Op::Mul => lanes!($T, |x, y| x.wrapping_mul(y)),
                // No level has a vector instruction for this.
                Op::Div => |_, stream| stream.map_lanes(|[x, y]: [$T; 2]| if y == 0 { 0 } else { x.wrapping_div(y) }),
                Op::MulAdd => lanes!($T, |x, y, z| x.wrapping_mul(y).wrapping_add(z)),
                Op::MulAddMul => lanes!($T, |x, y, z, w| x.wrapping_mul(y).wrapping_add(z.wrapping_mul(w))),
                _ => return None,
            })
        }
    )*};
}

arithmetic!(arithmetic_i32: i32, arithmetic_i64: i64, arithmetic_u64: u64);
