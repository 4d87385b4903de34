//! From floats to the blocks of a file.

use half::f16;

use super::fit::{self, Line};
use crate::{
    base::{DType, Encoding, GROUP, Result, codes},
    expr::Expr,
};

/// The smallest positive `f16`, and the distance between all those below 6e-5.
const F16_STEP: f32 = 1.0 / (1 << 24) as f32;

/// Rounding a smaller scale of `Q4_K` or `Q6_K` down would clip the largest weights of its block.
const COARSE_SCALE: f32 = 64.0 * F16_STEP;

/// How `Q8_0` and `Q4_0` treat a scale that is subnormal as an `f16`.
#[derive(Clone, Copy)]
pub enum TinyScales {
    /// As in llama.cpp, the codes are chosen before the scale is rounded.
    AsReference,
    /// The scale is rounded up, and the codes are chosen for the rounded scale.
    RoundedUp,
}

/// A block with a weight that is not finite gets a scale that is not, for [`is_finite`] to find.
pub fn rows(weights: Expr, encoding: Encoding, tiny: TinyScales, bytes: &mut [u8]) -> Result<()> {
    weights.dtype()?.require_float("the matrix")?;
    let coarse = match tiny {
        TinyScales::AsReference => 0.0,
        TinyScales::RoundedUp => f16::MIN_POSITIVE.to_f32(),
    };
    let encode: &dyn Fn(&[f32], &mut [u8]) = match encoding {
        Encoding::Q8_0 => &|weights, block| q8_0(weights, coarse, block),
        Encoding::Q4_0 => &|weights, block| q4_0(weights, coarse, block),
        Encoding::Q4_K => &q4_k,
        Encoding::Q6_K => &q6_k,
        Encoding::I8 => &i8_row,
        Encoding::F32 | Encoding::F16 | Encoding::BF16 => {
            bytes.copy_from_slice(weights.cast(encoding.dtype()).eval()?.view().into_bytes()?);
            return Ok(());
        }
    };
    let floats = weights.cast(DType::F32).eval()?;
    // The weights that are encoded together.
    let len = if encoding == Encoding::I8 { floats.shape()[1] } else { encoding.block_len() };
    let blocks = floats.as_slice::<f32>()?.chunks(len);
    for (weights, block) in blocks.zip(bytes.chunks_mut(encoding.row_bytes(len))) {
        match fit::peak(weights).is_finite() {
            true => encode(weights, block),
            false => block.fill(0xff),
        }
    }
    Ok(())
}

/// Whether all the weights of a row are finite.
pub fn is_finite(encoding: Encoding, blocks: &[u8]) -> bool {
    // Not `all`, which would not be vectorised.
    let are_finite = |halves: &[u8], exponent: u16| {
        let halves = halves.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        halves.fold(true, |so_far, half| so_far & (half & exponent != exponent))
    };
    let (first, len) = (encoding.starts()[1], 2 * encoding.parts()[1]);
    match encoding {
        Encoding::F32 => blocks
            .as_chunks()
            .0
            .iter()
            .fold(true, |so_far, &it| so_far & f32::from_le_bytes(it).is_finite()),
        Encoding::F16 => are_finite(blocks, 0x7c00),
        Encoding::BF16 => are_finite(blocks, 0x7f80),
        Encoding::I8 => blocks.first_chunk().is_some_and(|&scale| {
            let scale = f32::from_le_bytes(scale);
            scale.is_sign_positive() && (scale * codes::OFFSET * GROUP as f32).is_finite()
        }),
        _ => {
            blocks.chunks(encoding.block_bytes()).all(|it| are_finite(&it[first..][..len], 0x7c00))
        }
    }
}

fn i8_row(weights: &[f32], row: &mut [u8]) {
    let rotate = |block: &[f32; GROUP]| {
        let mut block = std::array::from_fn(|at| block[at] * (codes::SIGNS[at] / GROUP as f32));
        codes::hadamard(&mut block);
        block
    };
    let rotated = Vec::from_iter(weights.as_chunks().0.iter().map(rotate)).into_flattened();
    let (scale, (header, bytes)) = (fit::peak(&rotated).abs() / 127.0, row.split_at_mut(4));
    header.copy_from_slice(&scale.to_le_bytes());
    for (byte, value) in bytes.iter_mut().zip(rotated) {
        let code = if scale > 0.0 { (value / scale).clamp(-127.0, 127.0) } else { 0.0 };
        *byte = (code + codes::OFFSET + 0.5) as u8;
    }
}

/// Writes a scale, and returns what it has become.
fn put_scale(scale: f32, to: &mut [u8]) -> f32 {
    let rounded = f16::from_f32(scale);
    to[..2].copy_from_slice(&rounded.to_le_bytes());
    rounded.to_f32()
}

/// Rounds a scale whose magnitude is below `coarse` away from zero, to an `f16`.
fn round_up(scale: f32, coarse: f32) -> f32 {
    match scale.abs() < coarse {
        true => ((scale.abs() / F16_STEP).ceil() * F16_STEP).copysign(scale),
        false => scale,
    }
}

fn q8_0(weights: &[f32], coarse: f32, block: &mut [u8]) {
    let scale = round_up(fit::peak(weights) / 127.0, coarse);
    let inverse = fit::inverse(scale);
    put_scale(scale, block);
    for (code, weight) in block[2..].iter_mut().zip(weights) {
        // Halves round away from zero.
        let scaled = weight * inverse;
        *code = (scaled + 0.5f32.next_down().copysign(scaled)) as i32 as u8;
    }
}

fn q4_0(weights: &[f32], coarse: f32, block: &mut [u8]) {
    // The extreme weight gets the code that has no opposite.
    let scale = round_up(fit::extreme(weights) / -8.0, coarse);
    let inverse = fit::inverse(scale);
    put_scale(scale, block);
    let code = |weight: &f32| ((weight * inverse + 8.5) as u8).min(15);
    for ((byte, low), high) in block[2..].iter_mut().zip(weights).zip(&weights[16..]) {
        *byte = code(low) | code(high) << 4;
    }
}

fn q4_k(weights: &[f32], block: &mut [u8]) {
    let groups = weights.as_chunks::<32>().0;
    let lines: [Line; 8] = std::array::from_fn(|group| fit::with_floor(&groups[group], 15.0));
    let mut sixes = |values: [f32; 8], at: usize| {
        let unit = put_scale(round_up(fit::peak(&values) / 63.0, COARSE_SCALE), &mut block[at..]);
        (unit, values.map(|value| fit::nearest(value * fit::inverse(unit), [0.0, 63.0]) as u8))
    };
    let (scale, steps) = sixes(lines.map(|line| line.step), 0);
    let (depth, floors) = sixes(lines.map(|line| -line.floor), 2);
    for index in 0..4 {
        block[4 + index] = steps[index] | steps[4 + index] >> 4 << 6;
        block[8 + index] = floors[index] | floors[4 + index] >> 4 << 6;
        block[12 + index] = steps[4 + index] & 15 | floors[4 + index] << 4;
    }
    block[16..].fill(0);
    for (index, group) in groups.iter().enumerate() {
        let line = Line {
            step: scale * f32::from(steps[index]),
            floor: -depth * f32::from(floors[index]),
        };
        for (byte, code) in
            block[16 + index / 2 * 32..].iter_mut().zip(line.codes(group, [0.0, 15.0]))
        {
            *byte |= (code as u8) << (index % 2 * 4);
        }
    }
}

fn q6_k(weights: &[f32], block: &mut [u8]) {
    let (groups, range) = (weights.as_chunks::<16>().0, [-32.0, 31.0]);
    let steps: [f32; 16] =
        std::array::from_fn(|group| fit::through_zero(&groups[group], range).step);
    block.fill(0);
    let scale = put_scale(round_up(fit::extreme(&steps) / -128.0, COARSE_SCALE), &mut block[208..]);
    for (index, group) in groups.iter().enumerate() {
        let mut step = fit::nearest(steps[index] * fit::inverse(scale), [-128.0, 127.0]);
        if scale.abs() == F16_STEP {
            // The scale cannot shrink any further, so the steps are small and coarsely rounded.
            step = fit::best_multiple(group, range, scale, step);
        }
        block[192 + index] = step as i8 as u8;
        let (half, first) = (index / 8, index % 8 * 16);
        for (at, code) in (first..).zip(Line { step: scale * step, floor: 0.0 }.codes(group, range))
        {
            let code = (code + 32.0) as u8;
            block[64 * half + at % 64] |= (code & 15) << (at / 64 * 4);
            block[128 + 32 * half + at % 32] |= code >> 4 << (at / 32 * 2);
        }
    }
}
