//! AVX2 loads and stores of sixteen `F32`, `F16` or `BF16` values, which are `f32` in registers. The `half` crate uses
//! some of the same instructions, but makes a function call for every eight values.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use fearless_simd::{Avx2, Simd};

use super::rounding::round_to_bf16;
use crate::base::DType;

const LEN: usize = 16;

/// Converts as many values as fill whole packets of 16, and returns their number.
#[inline]
pub fn convert(
    avx2: Avx2,
    (from, source): (DType, &[u8]),
    (to, target): (DType, &mut [u8]),
) -> usize {
    #[inline(always)]
    fn run(avx2: Avx2, from: DType, source: &[u8], to: DType, target: &mut [u8]) {
        for (source, target) in
            source.chunks_exact(LEN * from.size()).zip(target.chunks_exact_mut(LEN * to.size()))
        {
            // SAFETY: each chunk is a packet of its dtype.
            unsafe { store(avx2, load(avx2, source.as_ptr(), from), target.as_mut_ptr(), to) }
        }
    }
    let len = source.len() / from.size();
    avx2.vectorize(
        #[inline(always)]
        || match (from, to) {
            (DType::F16, DType::F32) => run(avx2, DType::F16, source, DType::F32, target),
            (DType::BF16, DType::F32) => run(avx2, DType::BF16, source, DType::F32, target),
            (DType::F32, DType::F16) => run(avx2, DType::F32, source, DType::F16, target),
            (DType::F32, DType::BF16) => run(avx2, DType::F32, source, DType::BF16, target),
            _ => unreachable!("expected a 16-bit float and f32, but found {from} and {to}"),
        },
    );
    len - len % LEN
}

/// # Safety
///
/// `from` must point to `LEN` values of `dtype`.
#[inline(always)]
pub unsafe fn load(_: Avx2, from: *const u8, dtype: DType) -> [f32; LEN] {
    // SAFETY: the caller vouches for a packet of this dtype.
    let halves: [__m256; 2] = unsafe {
        let narrow = from.cast::<__m128i>();
        match dtype {
            DType::F16 => [
                _mm256_cvtph_ps(narrow.read_unaligned()),
                _mm256_cvtph_ps(narrow.add(1).read_unaligned()),
            ],
            DType::BF16 => {
                let (bits, zero) = (
                    _mm256_permute4x64_epi64::<0xd8>(_mm256_loadu_si256(from.cast())),
                    _mm256_setzero_si256(),
                );
                bytemuck::cast([
                    _mm256_unpacklo_epi16(zero, bits),
                    _mm256_unpackhi_epi16(zero, bits),
                ])
            }
            _ => from.cast::<[__m256; 2]>().read_unaligned(),
        }
    };
    bytemuck::cast(halves)
}

/// # Safety
///
/// `to` must have room for `LEN` values of `dtype`.
#[inline(always)]
pub unsafe fn store(_: Avx2, packet: [f32; LEN], to: *mut u8, dtype: DType) {
    let [low, high]: [__m256; 2] = bytemuck::cast(packet);
    // SAFETY: the caller vouches for a packet of this dtype, and the token proves AVX2.
    unsafe {
        match dtype {
            DType::F16 => {
                to.cast::<__m128i>()
                    .write_unaligned(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low));
                to.cast::<__m128i>()
                    .add(1)
                    .write_unaligned(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high));
            }
            DType::BF16 if _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(low, high)) != 0 => {
                let mut narrow = [0u16; LEN];
                for (to, value) in narrow.iter_mut().zip(packet) {
                    *to = (round_to_bf16(value).to_bits() >> 16) as u16;
                }
                to.cast::<[u16; LEN]>().write_unaligned(narrow)
            }
            DType::BF16 => {
                let both = _mm256_packus_epi32(to_bf16(low), to_bf16(high));
                _mm256_storeu_si256(to.cast(), _mm256_permute4x64_epi64::<0xd8>(both));
            }
            _ => to.cast::<[__m256; 2]>().write_unaligned([low, high]),
        }
    }
}

/// Rounds each lane to `bf16`, and leaves the bits in the low half of the lane. No lane may be NaN.
#[inline(always)]
unsafe fn to_bf16(x: __m256) -> __m256i {
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let bits = _mm256_castps_si256(x);
        let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        _mm256_srli_epi32::<16>(_mm256_add_epi32(
            _mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)),
            is_odd,
        ))
    }
}
