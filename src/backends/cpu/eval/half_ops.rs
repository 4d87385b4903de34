//! Step kernels for the cheap opcodes on 16-bit floats, which convert to and from `f32` in registers. Converting each
//! operand through scratch would take several times as long as the arithmetic.
#![allow(unsafe_code)]

use fearless_simd::{Avx2, f32x16, prelude::*};

use super::{
    float_ops::with_cheap_ops,
    stream::{PACKET, StepKernel, Stream, array},
};
use crate::{
    backends::cpu::{
        math,
        memory::halves::{load, store},
        simd::{Isa, Vector, vectorize_plainly},
    },
    base::DType,
    table::Op,
};

type Packet = f32x16<Avx2>;

/// Returns a kernel whose operands may each be `F32`, `F16` or `BF16`. Its results are bit-identical to those of the
/// `F32` kernel with separate conversions.
pub fn kernel(isa: Isa, op: Op) -> Option<StepKernel> {
    macro_rules! cheap {
        ($($op:ident => |$($arg:ident),*| $result:expr;)*) => {
            match op {
                $(Op::$op => |isa, stream| map(isa, stream, #[inline(always)] |[$($arg),*]| $result),)*
                Op::Copy | Op::Cast(DType::F32) => |isa, stream| map(isa, stream, #[inline(always)] |[x]| x),
                Op::Neg => |isa, stream| change_sign(isa, stream, [!0, SIGN]),
                Op::Abs => |isa, stream| change_sign(isa, stream, [!SIGN, 0]),
                Op::Copysign => copy_sign,
                _ => return None,
            }
        };
    }
    isa.level.as_avx2()?;
    Some(with_cheap_ops!(cheap))
}

const SIGN: u16 = 0x8000;

/// Computes `x & kept ^ flipped` on the bits of each value, where the two masks are written for 16-bit floats.
fn change_sign(isa: Isa, stream: &Stream, [kept, flipped]: [u16; 2]) {
    let ([from], to) = stream.dtypes();
    if from != to {
        let [kept, flipped] = [kept, flipped].map(|bits| (bits as u32 & SIGN as u32) << 16);
        return map(
            isa,
            stream,
            #[inline(always)]
            move |[x]| Packet::from_bits(x.to_bits() & (kept | !0 >> 1) ^ flipped),
        );
    }
    let quieted = quieting(to);
    vectorize_plainly!(
        isa,
        stream.map_lanes::<u16, u16, 1>(
            #[inline(always)]
            move |[x]| quieted(x) & kept ^ flipped
        )
    );
}

fn copy_sign(isa: Isa, stream: &Stream) {
    let (from, to) = stream.dtypes();
    if from != [to; 2] || to == DType::F32 {
        return map(
            isa,
            stream,
            #[inline(always)]
            |[x, y]| x.copysign(y),
        );
    }
    let quieted = quieting(to);
    vectorize_plainly!(
        isa,
        stream.map_lanes::<u16, u16, 2>(
            #[inline(always)]
            move |[x, y]| quieted(x) & !SIGN | y & SIGN
        )
    );
}

/// Returns a function that makes a signalling NaN quiet, as a round trip through `f32` would.
#[inline(always)]
fn quieting(dtype: DType) -> impl Fn(u16) -> u16 + Copy {
    let (infinity, quiet) =
        if dtype == DType::F16 { (0x7c00i16, 0x0200u16) } else { (0x7f80, 0x0040) };
    #[inline(always)]
    move |x| x | quiet & ((infinity - (x & !SIGN) as i16) >> 15) as u16
}

fn token(isa: Isa) -> Avx2 {
    isa.level.as_avx2().expect("the 16-bit kernels are chosen only with AVX2")
}

#[inline(always)]
fn map<const N: usize>(isa: Isa, stream: &Stream, compute: impl Fn([Packet; N]) -> Packet) {
    let (avx2, (from, to)) = (token(isa), stream.dtypes::<N>());
    assert!(from.iter().chain([&to]).all(|dtype| dtype.compute() == DType::F32));
    let widths: [usize; N] = array(|arg| from[arg].size());
    avx2.vectorize(
        #[inline(always)]
        move || {
            // With local copies, the compiler knows that no store can change these values.
            let (from, to, compute) = (from, to, compute);
            stream.for_each(
                widths,
                to.size(),
                PACKET,
                stream.all(),
                #[inline(always)]
                move |place| {
                    // SAFETY: the stream vouches for these packets and their dtypes, and the token proves AVX2.
                    unsafe {
                        let args = array(
                            #[inline(always)]
                            |arg| Packet::simd_from(avx2, load(avx2, place.args[arg], from[arg])),
                        );
                        store(avx2, compute(args).into(), place.result, to)
                    }
                },
            )
        },
    );
}
