//! The step kernels of `cast`. A 16-bit float is held as an `f32`, both as a cast's input and as its result.

use fearless_simd::{f32x16, i32x16, prelude::*, u8x32};
use half::f16;

use super::{
    lane_ops::{lanes, moving, packets},
    stream::{PACKET, StepKernel, Stream, array},
};
use crate::{
    backends::cpu::{
        memory::{narrow_f16, round_to_bf16, widen_f16, with_width},
        simd::{Integer, Isa, Real, vectorize, vectorize_plainly, with_integer},
    },
    base::{DType, Element, Scalar},
    table::Op,
};

pub fn kernel(from: DType, to: DType) -> StepKernel {
    use DType::*;
    match (from, to) {
        (F32, BF16) => lanes!(f32, |x| round_to_bf16(x)),
        (F32, F16) => round_to_f16,
        (F32, F64) => lanes!(f32, |x| f64::from(x)),
        (F64, F32) => lanes!(f64, |x| x as f32),
        (F64, F16 | BF16) => to_half::<f64>(to),
        (F32, Bool) => lanes!(f32, |x| u8::from(x != 0.0)),
        (F64, Bool) => lanes!(f64, |x| u8::from(x != 0.0)),
        (F32, I32) => |isa, stream| {
            vectorize!(isa, simd => stream.map_packets::<f32, i32, 1>(#[inline(always)] |[x]| {
                f32x16::simd_from(simd, x).to_int_precise::<i32x16<_>>().into()
            }))
        },
        (F32, I8) => to_bytes::<{ i8::MIN as i32 }>,
        (F32, U8) => to_bytes::<0>,
        (F32, _) if to != F32 => with_integer!(to, I => packets!(f32, |x| to_integers::<_, I>(x))),
        (F64, _) if to != F64 => with_integer!(to, I => packets!(f64, |x| to_integers::<_, I>(x))),
        (_, Bool) => with_width!(from, W => lanes!(W, |x| u8::from(x != 0))),
        (_, F16 | BF16) => with_integer!(from, I => to_half::<I>(to)),
        (_, F32) if from != F32 => {
            with_integer!(from, I => packets!(I, |x| to_floats::<_, f32>(x)))
        }
        (_, F64) if from != F64 => {
            with_integer!(from, I => packets!(I, |x| to_floats::<_, f64>(x)))
        }
        _ if from.size() == to.size() => with_width!(from, W => moving::<W>(Op::Copy))
            .expect("`Copy` has a kernel for every width"),
        _ => with_integer!(from, I => with_width!(to, W => resizing::<I, W>())),
    }
}

/// Casts `f32` to `i8` or `u8`. This has its own kernel because quantised models do it after each layer, and the
/// compiler does not vectorise [`to_integers`] for bytes.
fn to_bytes<const LEAST: i32>(isa: Isa, stream: &Stream) {
    vectorize!(isa, simd => stream.map_packets::<f32, u8, 1>(#[inline(always)] |[x]| {
        let whole: i32x16<_> = f32x16::simd_from(simd, x).to_int_precise();
        let whole = whole.max(LEAST).min(LEAST + 255);
        let (low, high) = whole.narrow(whole).split();
        low.narrow(high).bitcast::<u8x32<_>>().split().0.into()
    }))
}

/// The kernel that casts between integers of different widths. Only widening depends on the sign, so signed and
/// unsigned types share the narrowing kernels.
fn resizing<I: Integer, W: Integer>() -> StepKernel {
    fn each<I: Integer, W: Integer>() -> StepKernel {
        lanes!(I, |x| x.cast::<W>())
    }
    if const { I::BITS < W::BITS } {
        each::<I, W>()
    } else if const { I::BITS > W::BITS } {
        each::<I::Unsigned, W>()
    } else {
        unreachable!("a cast between equal widths is a copy")
    }
}

/// The magic number for converting between floats and integers. Adding it to a whole number of at most a third of its
/// size leaves that number in the lowest bits of the sum.
#[inline(always)]
fn shift<F: Real>() -> F {
    F::of((3u64 << (F::FRACTION_BITS - 1)) as f64)
}

/// Whether all of these integers are small enough to convert through the `f64` [`shift`].
#[inline(always)]
pub fn are_small<I: Integer>(x: [I; PACKET]) -> bool {
    let offset = u64::from(I::IS_SIGNED) << 49;
    x.iter().fold(0, |bits, x| bits | x.bits().wrapping_add(offset)) >> 50 == 0
}

/// Converts an integer to a float. Before AVX-512, no vector instruction converts 64-bit integers, so they go through
/// [`shift`] and must pass [`are_small`].
#[inline(always)]
pub fn from_small<I: Integer, F: Real>(x: I) -> F {
    match I::BITS {
        64 => {
            F::of(f64::from_bits(shift::<f64>().to_bits().wrapping_add(x.bits())) - shift::<f64>())
        }
        _ => F::from_scalar(x.to_scalar()),
    }
}

/// Converts a float that holds a small whole number to an integer, keeping its low bits.
#[inline(always)]
pub fn whole_bits<F: Real, I: Integer>(x: F) -> I {
    (x + shift::<F>()).as_whole().minus(shift::<F>().as_whole()).cast()
}

#[inline(always)]
fn to_floats<I: Integer, F: Real>(x: [I; PACKET]) -> [F; PACKET] {
    if I::BITS < 64 || are_small(x) {
        array(
            #[inline(always)]
            |at| from_small(x[at]),
        )
    } else {
        one_by_one(x)
    }
}

/// Converts floats to integers with the same results as `as`, whose own range checks would prevent vectorisation.
#[inline(always)]
fn to_integers<F: Real, I: Integer>(x: [F; PACKET]) -> [I; PACKET] {
    #[inline(always)]
    fn saturated<F: Real, I: Integer>(x: F) -> I {
        let [least, most] = I::RANGE.map(|end| F::from_scalar(end.to_scalar()));
        let above = if x > least {
            x
        } else if x <= least {
            least
        } else {
            F::default()
        };
        whole_bits((if above < most { above } else { most }).truncated())
    }
    if const { I::BITS <= 16 } {
        return array(
            #[inline(always)]
            |at| saturated(x[at]),
        );
    }
    let wide: [f64; PACKET] = array(
        #[inline(always)]
        |at| x[at].to_f64(),
    );
    if const { I::BITS <= 32 } {
        return array(
            #[inline(always)]
            |at| saturated(wide[at]),
        );
    }
    // A large value or a NaN gives bits that `are_small` rejects, so such packets take the scalar path.
    let whole: [I; PACKET] = array(
        #[inline(always)]
        |at| whole_bits(wide[at].truncated()),
    );
    if are_small(whole) { whole } else { one_by_one(x) }
}

#[inline(never)]
fn one_by_one<A: Element, B: Element>(x: [A; PACKET]) -> [B; PACKET] {
    x.map(|x| B::from_scalar(x.to_scalar()))
}

fn to_half<A: Element + bytemuck::Pod>(dtype: DType) -> StepKernel {
    #[inline(never)]
    fn run<A: Element + bytemuck::Pod>(isa: Isa, stream: &Stream, dtype: DType) {
        vectorize_plainly!(
            isa,
            stream.map_lanes::<A, f32, 1>(
                #[inline(always)]
                |[x]| odd_if_inexact(x)
            )
        );
        kernel(DType::F32, dtype)(isa, &stream.on_result());
    }
    match dtype {
        DType::F16 => |isa, stream| run::<A>(isa, stream, DType::F16),
        _ => |isa, stream| run::<A>(isa, stream, DType::BF16),
    }
}

/// Converts to `f32` with round-to-odd: low bits are dropped, and the last kept bit is set if any dropped bit was.
/// Rounding that result to a 16-bit float then has no double-rounding error.
#[inline(always)]
fn odd_if_inexact<A: Element>(x: A) -> f32 {
    let odd = |bits: u64, lost: u64| (bits | ((bits & lost) + lost)) & !lost;
    let within_f64 = |size: u64| if size >> 53 == 0 { size } else { odd(size, 0x7ff) } as f64;
    let x = match x.to_scalar() {
        Scalar::Int(x) if size_of::<A>() == 8 => within_f64(x.unsigned_abs()).copysign(x as f64),
        Scalar::UInt(x) if size_of::<A>() == 8 => within_f64(x),
        x => x.to_f64(),
    };
    // Even subnormal `f32`s can hold these 16 bits, over the whole range of `bf16`.
    f64::from_bits(odd(x.to_bits(), (1 << 37) - 1)) as f32
}

fn round_to_f16(isa: Isa, stream: &Stream) {
    vectorize_plainly!(
        isa,
        stream.map_packets(
            #[inline(always)]
            |[mut values]: [[f32; PACKET]; 1]| {
                let mut narrow = [f16::ZERO; PACKET];
                narrow_f16(isa, &values, &mut narrow);
                widen_f16(isa, &narrow, &mut values);
                values
            }
        )
    )
}
