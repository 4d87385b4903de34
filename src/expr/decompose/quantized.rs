//! Quantised matrices, dequantised whole. Bits are taken apart by arithmetic on `f32`s, which is
//! exact for bytes and which every table has.

use crate::{
    base::{DType, Encoding, GROUP, INFER, LEAST_PEAK, PANEL, Result, Shape, keepdims},
    expr::{Expr, concat, stack},
};

pub fn linear<'a>(
    encoding: Encoding,
    [x, panels]: [Expr<'a>; 2],
    shape: &Shape,
) -> Result<Expr<'a>> {
    let weights = matrix(encoding, panels, shape[shape.len() - 1])?;
    Ok(if encoding.has_blocks() { rounded(x)? } else { x }.matmul(weights.t()))
}

/// To 8 bits, with a scale for each group.
fn rounded(x: Expr) -> Result<Expr> {
    let shape = x.extents()?;
    let groups = x.reshape([shape.count()? / GROUP, GROUP]);
    let peak = groups.clone().abs().max(keepdims(1));
    let inverse = peak.clone().gt(LEAST_PEAK).select(127 / &peak, 0);
    Ok(((groups * inverse).round() * (peak / 127)).reshape(shape))
}

/// `(rows, terms)`
pub fn matrix(encoding: Encoding, panels: Expr, rows: usize) -> Result<Expr> {
    let [count, blocks, _] = panels.extents()?.dims()?;
    let values = match encoding.has_blocks() {
        true => of_blocks(encoding, panels, [count, blocks]),
        false => panels.swap_axes(1, 2).cast(DType::F32),
    };
    Ok(values.reshape([count * PANEL, blocks * encoding.block_len()]).slice(0, ..rows))
}

/// The weights of each block, one block after another.
fn of_blocks<'a>(encoding: Encoding, panels: Expr<'a>, [count, blocks]: [usize; 2]) -> Expr<'a> {
    let ([words, halves], all) = (encoding.parts(), count * PANEL * blocks);
    let [bytes, halves] = panels.split(2, [4 * words * PANEL, 2 * halves * PANEL]);
    let by_blocks = |part: Expr<'a>, unit: usize| {
        let part = part.reshape([count, blocks, INFER, PANEL, unit]).move_axis(3, 1);
        part.reshape([all, INFER]).cast(DType::F32)
    };
    let (bytes, scales) =
        (by_blocks(bytes, 4), from_f16(by_blocks(halves, 2).reshape([all, INFER, 2])));
    // The fields of each run of so many bytes, the lowest first, as runs of their own.
    let fields = |bytes: Expr<'a>, run: usize, width: i32| {
        let runs = bytes.reshape([all, INFER, run]);
        stack(2, (0..8 / width).map(|field| bits(&runs, field * width, width))).flatten(1)
    };
    let scaled = |codes: Expr<'a>, scales: Expr<'a>, len: usize| {
        codes.reshape([all, INFER, len]) * scales.unsqueeze(2)
    };
    match encoding {
        Encoding::Q4_0 => (fields(bytes, 16, 4) - 8) * scales,
        Encoding::Q4_K => {
            let [first, second, third, codes] = bytes.split(1, [4, 4, 4, 128]);
            let sixes = |own: Expr<'a>, nibble: i32| {
                concat(1, [bits(&own, 0, 6), bits(&third, nibble, 4) + bits(&own, 6, 2) * 16])
            };
            let [scale, depth] = scales.split(1, [1, 1]);
            scaled(fields(codes, 32, 4), sixes(first, 0) * scale, 32)
                - (sixes(second, 4) * depth).unsqueeze(2)
        }
        Encoding::Q6_K => {
            let [low, high, steps] = bytes.split(1, [128, 64, 16]);
            scaled(fields(low, 64, 4) + fields(high, 32, 2) * 16 - 32, signed(steps) * scales, 16)
        }
        _ => signed(bytes) * scales,
    }
}

fn bits<'a>(whole: &Expr<'a>, lowest: i32, count: i32) -> Expr<'a> {
    let above = |bit: i32| (whole * 0.5f64.powi(bit)).floor();
    above(lowest) - above(lowest + count) * 2f64.powi(count)
}

fn signed(bytes: Expr) -> Expr {
    &bytes - bits(&bytes, 7, 1) * 256
}

/// From the two bytes along the last axis, of a finite value.
fn from_f16(bytes: Expr) -> Expr {
    let whole = bytes.clone().index(2, 0) + bytes.index(2, 1) * 256;
    let exponent = bits(&whole, 10, 5);
    let significand = bits(&whole, 0, 10) + exponent.clone().minimum(1) * 1024;
    let (exponent, sign) = (exponent.maximum(1), 1 - bits(&whole, 15, 1) * 2);
    (0..5).fold(significand * sign * 0.5f64.powi(25), |value, bit| {
        value * bits(&exponent, bit, 1).gt(0).select(2f64.powi(1 << bit), 1)
    })
}
