//! Conversions between 16-bit floats and `f32`, the type that they compute in.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{f16, slice::HalfFloatSliceExt};

use super::{
    grid::{Grid, GridMut, with_width},
    rounding::round_to_bf16,
};
use crate::{backends::cpu::simd::Isa, base::DType};

/// Converts one contiguous row from 16-bit floats to `f32`, or the reverse.
pub fn convert_row(isa: Isa, from: Grid, mut to: GridMut) {
    let dtype = to.view().dtype();
    let target = with_width!(dtype, W => cast_slice_mut(to.row::<W>(0)));
    convert_bytes(isa, (from.dtype(), from.bytes_of_row(0)), (dtype, target));
}

#[inline]
pub fn widen_f16(isa: Isa, from: &[f16], to: &mut [f32]) {
    convert_bytes(isa, (DType::F16, cast_slice(from)), (DType::F32, cast_slice_mut(to)));
}

#[inline]
pub fn narrow_f16(isa: Isa, from: &[f32], to: &mut [f16]) {
    convert_bytes(isa, (DType::F32, cast_slice(from)), (DType::F16, cast_slice_mut(to)));
}

#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, unused_mut))]
fn convert_bytes(
    isa: Isa,
    (from, mut source): (DType, &[u8]),
    (to, mut target): (DType, &mut [u8]),
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = isa.level.as_avx2() {
        let done = super::halves::convert(avx2, (from, source), (to, target));
        (source, target) = (&source[done * from.size()..], &mut target[done * to.size()..]);
    }
    if !source.is_empty() {
        convert_plainly(from, source, to, target);
    }
}

fn convert_plainly(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    match (from, to) {
        (DType::F16, _) => {
            cast_slice::<_, f16>(source).convert_to_f32_slice(cast_slice_mut(target))
        }
        (_, DType::F16) => {
            cast_slice_mut::<_, f16>(target).convert_from_f32_slice(cast_slice(source))
        }
        (DType::BF16, _) => {
            let pairs =
                cast_slice_mut::<_, u32>(target).iter_mut().zip(cast_slice::<_, u16>(source));
            pairs.for_each(|(to, &from)| *to = u32::from(from) << 16)
        }
        _ => {
            let pairs =
                cast_slice_mut::<_, u16>(target).iter_mut().zip(cast_slice::<_, f32>(source));
            pairs.for_each(|(to, &from)| *to = (round_to_bf16(from).to_bits() >> 16) as u16)
        }
    }
}
