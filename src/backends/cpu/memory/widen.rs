//! Lanes: the few types that kernels compute in. Narrow dtypes widen to them on load.

use bytemuck::Pod;
use half::{f16, slice::HalfFloatSliceExt};

use super::grid::{Grid, GridMut};
use crate::{
    backends::cpu::simd::{Isa, vectorize},
    base::DType::{self, *},
};

/// The dtype that holds a value of `dtype` during a computation.
#[inline]
pub fn lane(dtype: DType) -> DType {
    match dtype {
        U8 | I8 | U16 | I16 => I32,
        U32 => I64,
        _ => dtype.compute(),
    }
}

/// Widens or narrows one dense row.
pub fn convert_row(isa: Isa, from: Grid, mut to: GridMut) {
    match (from.dtype(), to.view().dtype()) {
        (U8, I32) => map(isa, from, to, |x: u8| i32::from(x)),
        (I8, I32) => map(isa, from, to, |x: i8| i32::from(x)),
        (U16, I32) => map(isa, from, to, |x: u16| i32::from(x)),
        (I16, I32) => map(isa, from, to, |x: i16| i32::from(x)),
        (U32, I64) => map(isa, from, to, |x: u32| i64::from(x)),
        (BF16, F32) => map(isa, from, to, |x: u16| u32::from(x) << 16),
        (F16, F32) => widen_f16(isa, from.row(0), to.row(0)),
        (I32, U8 | I8) => map(isa, from, to, |x: i32| x as u8),
        (I32, U16 | I16) => map(isa, from, to, |x: i32| x as u16),
        (I64, U32) => map(isa, from, to, |x: i64| x as u32),
        (F32, BF16) => map(isa, from, to, |x: f32| (round_to_bf16(x).to_bits() >> 16) as u16),
        (F32, F16) => narrow_f16(isa, from.row(0), to.row(0)),
        (from, to) => unreachable!("neither of {from} and {to} is the other's lane"),
    }
}

fn map<A: Pod, B: Pod>(isa: Isa, from: Grid, mut to: GridMut, convert: impl Fn(A) -> B) {
    let (from, to) = (from.row::<A>(0), to.row::<B>(0));
    vectorize!(isa, _ => for (to, &from) in to.iter_mut().zip(from) {
        *to = convert(from);
    });
}

/// The nearest `bf16`, ties to even, as an `f32`.
#[inline(always)]
pub fn round_to_bf16(x: f32) -> f32 {
    const QUIET: u32 = 0x0040_0000;
    let bits = x.to_bits();
    let rounded =
        if x.is_nan() { bits | QUIET } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    f32::from_bits(rounded & 0xffff_0000)
}

#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn widen_f16(isa: Isa, from: &[f16], to: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = isa.level.as_avx2() {
        return f16c::widen(avx2, from, to);
    }
    from.convert_to_f32_slice(to);
}

#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn narrow_f16(isa: Isa, from: &[f32], to: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = isa.level.as_avx2() {
        return f16c::narrow(avx2, from, to);
    }
    to.convert_from_f32_slice(from);
}

/// `half` has these instructions too, but makes a call for every eight values.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::{f16, slice::HalfFloatSliceExt};

    fearless_simd::kernel!(
        pub fn widen(_avx2: Avx2, from: &[f16], to: &mut [f32]) {
            let ((from, from_rest), (to, to_rest)) =
                (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
            for (to, &from) in to.iter_mut().zip(from) {
                *to = cast(_mm256_cvtph_ps(cast(from)));
            }
            if !from_rest.is_empty() {
                from_rest.convert_to_f32_slice(to_rest);
            }
        }
    );

    fearless_simd::kernel!(
        pub fn narrow(_avx2: Avx2, from: &[f32], to: &mut [f16]) {
            let ((from, from_rest), (to, to_rest)) =
                (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
            for (to, &from) in to.iter_mut().zip(from) {
                *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(from)));
            }
            if !from_rest.is_empty() {
                to_rest.convert_from_f32_slice(from_rest);
            }
        }
    );
}
