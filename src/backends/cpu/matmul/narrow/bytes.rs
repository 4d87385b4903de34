//! Quantises activations to int8, after applying the same Hadamard rotation that `I8` weights have had.

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::{i32x8, i32x16, prelude::*, u8x32};

use crate::{
    backends::cpu::{
        Cpu,
        matmul::int8::{Group, load, magnitudes, multiplier, quantize},
        memory::{Grid, prefetch_bytes},
        simd::{Isa, vectorize},
    },
    base::{GROUP, LEAST_PEAK, Result, codes::SIGNS},
    memory::{HostBuffer, List},
};

/// The codes of one block.
type Words = [u32; GROUP / 4];

/// Quantises one row of `values`, a whole number of blocks, into `codes`. `rotated` is scratch. Returns the scale and
/// the sum of the codes. It also prefetches the memory `ahead` elements past each block.
pub fn round_row(
    isa: Isa,
    values: &[f32],
    ahead: isize,
    rotated: &mut [f32],
    codes: &mut [u32],
) -> (f32, i32) {
    let blocks = values.as_chunks().0;
    let rotated = &mut rotated.as_chunks_mut::<GROUP>().0[..blocks.len()];
    vectorize!(isa, simd => {
        let (mut peaks, mut sums) = (i32x16::splat(simd, 0), i32x16::splat(simd, 0));
        for (values, to) in blocks.iter().zip(&mut *rotated) {
            prefetch_bytes(values.as_ptr().wrapping_offset(ahead), size_of_val(values));
            let block = rotate(simd, values);
            peaks = peaks.max(magnitudes(block));
            block[0].store_slice(&mut to[..16]);
            block[1].store_slice(&mut to[16..]);
        }
        let [scale, inverse] = scale_of(peaks.reduce_max().cast_unsigned());
        for (block, codes) in rotated.iter().zip(codes.as_chunks_mut().0) {
            sums += round(load(simd, block), inverse, codes);
        }
        (scale, if scale.is_nan() { 0 } else { sums.reduce_sum() })
    })
}

/// A batch of images quantised to int8, with one scale for each image.
pub struct RoundedImages {
    codes: HostBuffer,
    words: usize,
    pub scales: List<f32>,
}

impl RoundedImages {
    /// Each image must be a whole number of blocks.
    pub fn new(cpu: &Cpu, values: &[f32], images: usize) -> Result<RoundedImages> {
        /// The number of blocks in one task.
        const RUN: usize = 512;
        let (blocks, words) = (values.as_chunks::<GROUP>().0, values.len() / 4);
        let (each, mut codes) = (blocks.len() / images, cpu.buffer::<u32>(words)?);
        let peaks: List<_> = (0..images).map(|_| AtomicU32::new(0)).collect();
        let of_images = blocks
            .chunks(each)
            .zip(codes.as_mut_slice::<u32>(words).as_chunks_mut().0.chunks_mut(each));
        let runs = of_images.zip(peaks.iter()).flat_map(|((blocks, codes), peak)| {
            blocks
                .chunks(RUN)
                .zip(codes.chunks_mut(RUN))
                .map(move |(blocks, codes)| (blocks, codes, peak))
        });
        let mut runs: List<_> = runs.collect();
        cpu.for_each_item(runs.iter(), values.len(), |_, &(blocks, _, peak)| {
            vectorize!(cpu.isa, simd => {
                let mut peaks = i32x16::splat(simd, 0);
                for values in blocks {
                    peaks = peaks.max(magnitudes(rotate(simd, values)));
                }
                peak.fetch_max(peaks.reduce_max().cast_unsigned(), Ordering::Relaxed);
            })
        });
        cpu.for_each_item(runs.iter_mut(), values.len(), |_, (blocks, codes, peak)| {
            let [_, inverse] = scale_of(peak.load(Ordering::Relaxed));
            vectorize!(cpu.isa, simd => for (values, codes) in blocks.iter().zip(&mut **codes) {
                round(rotate(simd, values), inverse, codes);
            })
        });
        drop(runs);
        let scales = peaks.iter().map(|peak| scale_of(peak.load(Ordering::Relaxed))[0]).collect();
        Ok(RoundedImages { codes, words, scales })
    }

    pub fn words(&self) -> &[u32] {
        self.codes.as_slice(self.words)
    }
}

/// Sets `sums` to the sum of each row times `factor`. A row is a whole number of int8 blocks, and at most one K block.
pub fn sum_rows(isa: Isa, rows: Grid, factor: i32, sums: &mut [i32]) {
    const EVEN_BYTES: i32 = 0x00ff_00ff;
    vectorize!(isa, simd => for (row, sum) in rows.each_row::<u8>().zip(sums) {
        // The bytes are made unsigned, and added up in the halves of each word.
        let mut halves = i32x8::splat(simd, 0);
        for block in row.as_chunks::<GROUP>().0 {
            let words: i32x8<_> = (u8x32::from_slice(simd, block) ^ 0x80).bitcast();
            halves += (words & EVEN_BYTES) + ((words >> 8u32) & EVEN_BYTES);
        }
        *sum = (((halves & 0xffff) + (halves >> 16u32)).reduce_sum() - 128 * row.len() as i32) * factor;
    })
}

/// From the bits of the largest magnitude, returns the scale of the codes and the multiplier that turns values into
/// codes.
#[inline(always)]
fn scale_of(peak: u32) -> [f32; 2] {
    match f32::from_bits(peak) {
        peak if !peak.is_finite() => [f32::NAN, 0.0],
        peak if peak <= LEAST_PEAK => [0.0; 2],
        // Rotating both operands has made their product 32 times smaller.
        peak => [peak / 127.0 * GROUP as f32, multiplier(peak)],
    }
}

/// Applies the same rotation that `base/codes.rs` applies to the weights.
#[inline(always)]
fn rotate<S: Simd>(simd: S, values: &[f32; GROUP]) -> Group<S> {
    let (block, signs, shrink) = (load(simd, values), load(simd, &SIGNS), 1.0 / GROUP as f32);
    let mut block = [block[0] * (signs[0] * shrink), block[1] * (signs[1] * shrink)];
    for _ in 0..GROUP.ilog2() {
        let (even, odd) = block[0].deinterleave(block[1]);
        block = [even + odd, even - odd];
    }
    block
}

/// Quantises one block into `codes`. Returns 16 sums of two codes each.
#[inline(always)]
fn round<S: Simd>(block: Group<S>, inverse: f32, codes: &mut Words) -> i32x16<S> {
    let ([low, high], bytes) = quantize(block, inverse);
    bytes.store_slice(bytemuck::cast_slice_mut(codes));
    low + high
}
