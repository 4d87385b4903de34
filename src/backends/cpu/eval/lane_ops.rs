//! Step kernels that are written lane by lane, for the compiler to vectorise. They treat bools as bytes.

use std::ops::Sub;

use bytemuck::Pod;

use super::stream::{StepKernel, Stream};
use crate::{
    backends::cpu::simd::{Isa, Real},
    table::Op,
};

/// A kernel that sets each lane of the result from the arguments' lanes, which are of type `$T`.
macro_rules! lanes {
    ($T:ty, |$($arg:ident),*| $result:expr) => {
        |isa, stream| $crate::backends::cpu::simd::vectorize_plainly!(
            isa,
            stream.map_lanes::<$T, _, _>(#[inline(always)] |[$($arg),*]| $result)
        )
    };
}

/// Like `lanes!`, but the closure gets and returns whole packets.
macro_rules! packets {
    ($T:ty, |$($arg:ident),*| $result:expr) => {
        |isa, stream| $crate::backends::cpu::simd::vectorize_plainly!(
            isa,
            stream.map_packets::<$T, _, _>(#[inline(always)] |[$($arg),*]| $result)
        )
    };
}

pub(super) use {lanes, packets};

/// The kernels of `Copy` and `Select`, which only move bits, for any lane type as wide as `W`.
pub fn moving<W: Pod>(op: Op) -> Option<StepKernel> {
    Some(match op {
        Op::Copy => lanes!(W, |x| x),
        Op::Select => {
            |isa, stream| crate::backends::cpu::simd::vectorize_plainly!(isa, stream.select::<W>())
        }
        _ => return None,
    })
}

pub fn equality<T: Pod + PartialEq>(op: Op) -> Option<StepKernel> {
    Some(match op {
        Op::Eq => lanes!(T, |x, y| u8::from(x == y)),
        Op::Ne => lanes!(T, |x, y| u8::from(x != y)),
        _ => return None,
    })
}

pub fn order<T: Pod + PartialOrd>(op: Op) -> Option<StepKernel> {
    fn swapped<T: Pod + PartialOrd>(op: Op, isa: Isa, stream: &Stream) {
        order::<T>(op).expect("`Lt` and `Le` have kernels")(isa, &stream.swapped());
    }
    Some(match op {
        Op::Lt => lanes!(T, |x, y| u8::from(x < y)),
        Op::Le => lanes!(T, |x, y| u8::from(x <= y)),
        Op::Gt => |isa, stream| swapped::<T>(Op::Lt, isa, stream),
        Op::Ge => |isa, stream| swapped::<T>(Op::Le, isa, stream),
        _ => return None,
    })
}

/// The kernels that take floats and give bools.
#[expect(clippy::eq_op, reason = "NaN is what differs from itself, and inf - inf is NaN")]
pub fn testing<T: Real + Sub<Output = T>>(op: Op) -> Option<StepKernel> {
    Some(match op {
        Op::IsNan => lanes!(T, |x| u8::from(x != x)),
        Op::IsFinite => lanes!(T, |x| u8::from(x - x == T::zeroed())),
        Op::IsInf => lanes!(T, |x| u8::from(x.magnitude() == T::of(f64::INFINITY))),
        Op::Signbit => lanes!(T, |x| u8::from(x.has_sign_bit())),
        _ => return equality::<T>(op).or_else(|| order::<T>(op)),
    })
}
