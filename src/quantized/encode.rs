//! Quantises floats to encoded blocks, in the layout that files use.

use half::f16;

use super::fit::{self, Levels};
use crate::{
    base::{
        DType, Encoding, GROUP, Result,
        blocks::{Blocks, Floor, RUN},
        codes, error,
    },
    expr::Expr,
};

/// The smallest positive `f16`, which is also the spacing of all `f16`s below 6e-5.
const F16_STEP: f32 = 1.0 / (1 << 24) as f32;

/// For blocks of 256 weights, scales below this value are rounded up. Rounding them down would clip the block's largest
/// weights.
const COARSE_SCALE: f32 = 64.0 * F16_STEP;

/// How `Q8_0`, `Q5_0` and `Q4_0` treat a scale that is subnormal as an `f16`.
#[derive(Clone, Copy)]
pub enum TinyScales {
    /// As in llama.cpp, the codes are chosen before the scale is rounded.
    AsReference,
    /// The scale is rounded up, and the codes are chosen for the rounded scale.
    RoundedUp,
}

/// Encodes the rows of `weights` into `bytes`. A block that has a non-finite weight gets a non-finite scale, which
/// [`is_finite`] detects.
pub fn rows(weights: Expr, encoding: Encoding, tiny: TinyScales, bytes: &mut [u8]) -> Result<()> {
    weights.dtype()?.require_float("the matrix")?;
    let coarse = match tiny {
        TinyScales::AsReference => 0.0,
        TinyScales::RoundedUp => f16::MIN_POSITIVE.to_f32(),
    };
    let layout = || encoding.blocks().expect("this is a block encoding");
    let encode: &dyn Fn(&[f32], &mut [u8]) = match encoding {
        Encoding::Q8_0 => &|weights, block| by_peak(layout(), weights, coarse, block),
        Encoding::Q4_0 | Encoding::Q5_0 => {
            &|weights, block| by_extreme(layout(), weights, coarse, block)
        }
        Encoding::Q4_K | Encoding::Q5_K => &|weights, block| with_floors(layout(), weights, block),
        Encoding::Q6_K => &|weights, block| with_signed_scales(layout(), weights, block),
        Encoding::I8 => &i8_row,
        Encoding::F32 | Encoding::F16 | Encoding::BF16 => {
            bytes.copy_from_slice(weights.cast(encoding.dtype()).eval()?.view().into_bytes()?);
            return Ok(());
        }
        _ => {
            return Err(error!(
                Unsupported,
                "{encoding} is read-only: floats cannot be quantised to it"
            ));
        }
    };
    bytes.fill(0);
    let floats = weights.cast(DType::F32).eval()?;
    // The number of weights that are encoded together.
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

/// Whether all the weights of an encoded row are finite.
pub fn is_finite(encoding: Encoding, blocks: &[u8]) -> bool {
    // This uses `fold`, because `all` would not be vectorised.
    let are_finite = |halves: &[u8], exponent: u16| {
        let halves = halves.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        halves.fold(true, |so_far, half| so_far & (half & exponent != exponent))
    };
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
            let layout = encoding.blocks().expect("the remaining encodings have blocks");
            let floats = layout.first_half..layout.first_half + 2 * layout.floats();
            blocks.chunks(layout.bytes).all(|it| are_finite(&it[floats.clone()], 0x7c00))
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

/// Writes `value` as the block's `f16` number `index`, and returns the rounded value.
fn put_float(layout: &Blocks, block: &mut [u8], index: usize, value: f32) -> f32 {
    let rounded = f16::from_f32(value);
    block[layout.first_half + 2 * index..][..2].copy_from_slice(&rounded.to_le_bytes());
    rounded.to_f32()
}

fn put_codes(
    layout: &Blocks,
    block: &mut [u8],
    first: usize,
    values: &[f32],
    code: impl Fn(f32) -> i8,
) {
    for (first, values) in (first..).step_by(RUN).zip(values.as_chunks::<RUN>().0) {
        layout.codes.put(block, first, values.map(&code));
    }
}

/// If the magnitude of `scale` is below `coarse`, rounds it away from zero to an `f16`.
fn round_up(scale: f32, coarse: f32) -> f32 {
    match scale.abs() < coarse {
        true => ((scale.abs() / F16_STEP).ceil() * F16_STEP).copysign(scale),
        false => scale,
    }
}

/// Encodes a `Q8_0` block: the largest magnitude maps to the code 127.
fn by_peak(layout: &Blocks, weights: &[f32], coarse: f32, block: &mut [u8]) {
    let scale = round_up(fit::peak(weights) / 127.0, coarse);
    let inverse = fit::inverse(scale);
    put_float(layout, block, 0, scale);
    put_codes(layout, block, 0, weights, |weight| {
        // Ties round away from zero.
        let scaled = weight * inverse;
        (scaled + 0.5f32.next_down().copysign(scaled)) as i32 as i8
    });
}

/// Encodes a `Q4_0` or `Q5_0` block: the weight with the largest magnitude maps to the most negative code, which has no
/// positive counterpart.
fn by_extreme(layout: &Blocks, weights: &[f32], coarse: f32, block: &mut [u8]) {
    let zero = layout.codes.zero;
    let scale = round_up(fit::extreme(weights) / -f32::from(zero), coarse);
    let (inverse, middle) = (fit::inverse(scale), f32::from(zero) + 0.5);
    put_float(layout, block, 0, scale);
    put_codes(layout, block, 0, weights, |weight| {
        ((weight * inverse + middle) as u8).min(2 * zero - 1).wrapping_sub(zero).cast_signed()
    });
}

fn with_floors(layout: &Blocks, weights: &[f32], block: &mut [u8]) {
    let (Some(scales), Floor::OfSubBlock(floors)) = (layout.scales, layout.floor) else {
        unreachable!("Q4_K and Q5_K have sub-block scales and floors")
    };
    let (groups, range) = (weights.as_chunks::<32>().0, layout.codes.range());
    let levels: [Levels; 8] =
        std::array::from_fn(|group| fit::with_floor(&groups[group], range[1]));
    let lists = [(0, scales, levels.map(|it| it.step)), (1, floors, levels.map(|it| -it.floor))];
    let [steps, depths] = lists.map(|(index, list, values)| {
        let unit = round_up(fit::peak(&values) / list.range()[1], COARSE_SCALE);
        let unit = put_float(layout, block, index, unit);
        let multiples = values.map(|value| fit::nearest(value * fit::inverse(unit), list.range()));
        list.put(block, 0, multiples.map(|it| it as i8));
        multiples.map(|multiple| unit * multiple)
    });
    for (index, group) in groups.iter().enumerate() {
        let codes = Levels { step: steps[index], floor: -depths[index] }.codes(group, range);
        put_codes(layout, block, 32 * index, &codes, |code| code as i8);
    }
}

fn with_signed_scales(layout: &Blocks, weights: &[f32], block: &mut [u8]) {
    let (groups, range) = (weights.as_chunks::<16>().0, layout.codes.range());
    let scales = layout.scales.expect("Q6_K has sub-block scales");
    let steps: [f32; 16] =
        std::array::from_fn(|group| fit::through_zero(&groups[group], range).step);
    let unit = round_up(fit::extreme(&steps) / scales.range()[0], COARSE_SCALE);
    let unit = put_float(layout, block, 0, unit);
    for (index, group) in groups.iter().enumerate() {
        let mut multiple = fit::nearest(steps[index] * fit::inverse(unit), scales.range());
        if unit.abs() == F16_STEP {
            // The block's scale (`unit`) is already the smallest `f16`, so its multiples are small and coarsely
            // rounded. Search for the best one.
            multiple = fit::best_multiple(group, range, unit, multiple);
        }
        scales.put(block, index, [multiple as i8]);
        let codes = Levels { step: unit * multiple, floor: 0.0 }.codes(group, range);
        put_codes(layout, block, 16 * index, &codes, |code| code as i8);
    }
}
