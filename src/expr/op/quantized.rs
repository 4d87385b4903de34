//! The operations on the panels of a quantised matrix, which `base/encoding.rs` describes. Their cases
//! are with those of `Quantized`.
//!
//! The decompositions dequantise the whole matrix. They take bits apart by arithmetic on `f32`s, which is
//! exact for bytes and which every table has.

use super::{first, one};
use crate::{
    base::{
        Bounds, DType, Encoding, GROUP, INFER, LEAST_PEAK, PANEL, Result, Shape, ensure, keepdims,
    },
    expr::{
        Expr,
        compose::positions,
        concat,
        grad::Backward,
        graph::{Definition, Flow},
        stack,
    },
    memory::Few,
    table::{Indices, Primitive, Programs, Spec, Traits, exactly, require},
};

/// Multiplies `f32`s of `(.., terms)` by the transpose of the matrix. The inputs are those, and the panels.
/// It may have an epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub encoding: Encoding,
    /// The matrix's, without the padding.
    pub rows: usize,
}

impl Linear {
    /// The length of a row, if these are the matrix's panels.
    pub fn terms(&self, panels: &Shape) -> Result<usize> {
        let [count, blocks, _] = panels.dims()?;
        require!(count == self.rows.div_ceil(PANEL));
        Ok(blocks * self.encoding.block_len())
    }
}

impl Primitive for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn traits(&self) -> Traits {
        Traits { programs: Programs::Epilogue, ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x, panels] = exactly(inputs)?;
        let (shape, terms) = (&x.shape, self.terms(&panels.shape)?);
        ensure!(
            shape.last() == Some(&terms),
            Shape,
            "x is {shape}, but its last extent must be {terms}"
        );
        require!(x.dtype == DType::F32);
        Ok([x.with_shape(shape.with_extent(shape.len() - 1, self.rows))].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[0].len() as f64 * self.rows as f64)
    }
}

impl Definition for Linear {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x, panels] = first(inputs);
        let weights = matrix(self.encoding, panels, self.rows)?;
        one(if self.encoding.has_blocks() { rounded(x)? } else { x }.matmul(weights.t()))
    }

    fn flow(&self, input: usize) -> Flow {
        if input == 0 { Flow::Passes } else { FROZEN }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        // It is as if `x` had not been rounded. The weights are dequantised a band at a time.
        const BAND_WEIGHTS: usize = 1 << 22;
        let ([_, panels], dy) = (at.inputs(), at.upstream(0));
        let (all, height) =
            (positions(self.rows)?, BAND_WEIGHTS.div_ceil(self.terms(&panels.0.shape)?));
        let bands = (0..self.rows).step_by(height).map(|first| {
            let band = first..self.rows.min(first + height);
            let weights =
                Expr::call(Dequantize(*self), [panels.clone(), all.clone().slice(0, band.clone())]);
            dy.clone().slice(-1, band).matmul(weights)
        });
        at.give(0, bands.reduce(|sum, band| sum + band).expect("a matrix has rows"));
        Ok(())
    }
}

/// Some rows of the matrix as `f32`s. The inputs are the panels, and a vector of indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dequantize(pub Linear);

impl Primitive for Dequantize {
    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn traits(&self) -> Traits {
        Traits::OWN_DTYPE
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [panels, index] = exactly(inputs)?;
        let [count] = index.shape.dims()?;
        Ok([Spec { shape: [count, self.0.terms(&panels.shape)?].into(), dtype: DType::F32 }].into())
    }

    fn indices(&self, _: &Shape) -> Option<Indices> {
        Some(Indices::below(self.0.rows, Bounds::Check))
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        Some(self.infer(inputs).ok()?[0].bytes())
    }
}

impl Definition for Dequantize {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [panels, index] = first(inputs);
        one(matrix(self.0.encoding, panels, self.0.rows)?.take(0, index))
    }

    fn flow(&self, _: usize) -> Flow {
        FROZEN
    }
}

const FROZEN: Flow = Flow::Stops("quantised weights are frozen");

/// To 8 bits, with a scale for each group.
fn rounded(x: Expr) -> Result<Expr> {
    let shape = x.extents()?;
    let groups = x.reshape([shape.count()? / GROUP, GROUP]);
    let peak = groups.clone().abs().max(keepdims(1));
    let inverse = peak.clone().gt(LEAST_PEAK).select(127 / &peak, 0);
    Ok(((groups * inverse).round() * (peak / 127)).reshape(shape))
}

/// `(rows, terms)`
fn matrix(encoding: Encoding, panels: Expr, rows: usize) -> Result<Expr> {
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
