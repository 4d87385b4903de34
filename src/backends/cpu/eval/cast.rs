//! The kernels of `cast`: from one lane to a dtype, and on to that dtype's lane.

use bytemuck::Pod;
use half::{bf16, f16};

use super::{
    lane_ops::{lanes, map_lanes},
    stream::{Kernel, PACKET, array},
};
use crate::{
    backends::cpu::{
        memory::{narrow_f16, round_to_bf16, widen_f16},
        simd::{vectorize, vectorize_plainly},
    },
    base::{DType, Element},
};

pub fn kernel(lane: DType, target: DType) -> Kernel {
    match (lane, target) {
        (DType::F32, DType::BF16) => lanes!(f32, |x| round_to_bf16(x)),
        (DType::F32, DType::F16) => |isa, stream| {
            stream.map_packets(|[mut values]| {
                let mut rounded = [f16::ZERO; PACKET];
                narrow_f16(isa, &values, &mut rounded);
                widen_f16(isa, &rounded, &mut values);
                values
            })
        },
        (DType::F32, DType::F64) => lanes!(f32, |x| f64::from(x)),
        (DType::F64, DType::F32) => lanes!(f64, |x| x as f32),
        (DType::F64, DType::I64) => |isa, stream| {
            vectorize_plainly!(
                isa,
                stream.map_packets(
                    #[inline(always)]
                    |[x]| truncated(x)
                )
            )
        },
        (DType::I32, DType::F32) => lanes!(i32, |x| x as f32),
        (DType::I32, DType::I64) => lanes!(i32, |x| i64::from(x)),
        (DType::I64, DType::I32) => lanes!(i64, |x| x as i32),
        (DType::I64, DType::F64) => lanes!(i64, |x| x as f64),
        (DType::Bool, DType::F32) => lanes!(u8, |x| f32::from(x)),
        (DType::Bool, DType::I64) => lanes!(u8, |x| i64::from(x)),
        (DType::F32, _) => from::<f32>(target),
        (DType::F64, _) => from::<f64>(target),
        (DType::I32, _) => from::<i32>(target),
        (DType::I64, _) => from::<i64>(target),
        (DType::U64, _) => from::<u64>(target),
        _ => from::<u8>(target),
    }
}

/// As `as`, whose test of the range would keep it from vectors.
#[inline(always)]
fn truncated(values: [f64; PACKET]) -> [i64; PACKET] {
    // The sum of this and a small whole number has that in its lowest bits.
    const SHIFT: f64 = (3u64 << 51) as f64;
    if values.iter().fold(true, |all, x| all & (x.abs() < SHIFT / 3.0)) {
        let bits = |x: f64| x.to_bits() as i64;
        return array(
            #[inline(always)]
            |lane| bits(values[lane].trunc() + SHIFT) - bits(SHIFT),
        );
    }
    values.map(|x| x as i64)
}

fn from<A: Element + Pod>(target: DType) -> Kernel {
    match target {
        DType::Bool => through::<A, bool, u8>(),
        DType::U8 => through::<A, u8, i32>(),
        DType::I8 => through::<A, i8, i32>(),
        DType::U16 => through::<A, u16, i32>(),
        DType::I16 => through::<A, i16, i32>(),
        DType::U32 => through::<A, u32, i64>(),
        DType::I32 => through::<A, i32, i32>(),
        DType::U64 => through::<A, u64, u64>(),
        DType::I64 => through::<A, i64, i64>(),
        DType::F16 => through::<A, f16, f32>(),
        DType::BF16 => through::<A, bf16, f32>(),
        DType::F32 => through::<A, f32, f32>(),
        DType::F64 => through::<A, f64, f64>(),
    }
}

/// Compiled for the baseline only: there are 78 of these.
fn through<A: Element + Pod, Target: Element, Lane: Element + Pod>() -> Kernel {
    |_, stream| {
        map_lanes!(stream, A, |x| {
            Lane::from_scalar(Target::from_scalar(x.to_scalar()).to_scalar())
        })
    }
}
