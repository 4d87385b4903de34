//! Multiplies many rows by packed weights with GEMMs, decoding the weights one band of columns at a time.

use super::with_sums;
use crate::{
    backends::{
        gpu::{Gpu, axes::Operand, code::Code, eval, matmul, quantized},
        pieces::pieces,
    },
    base::{DType, PANEL, Result},
    expr::op::Linear,
    table::Call,
};

/// Up to this many rows use the quantised kernel instead. Decoding a weight costs about as much as multiplying it by 30
/// rows, but the limit is higher so that, during generation, the bits of a row's result do not depend on the batch
/// size.
const MOST_OWN_ROWS: usize = 72;

pub fn suits(gpu: &Gpu, rows: usize) -> bool {
    rows > MOST_OWN_ROWS && gpu.goes_via_gemm(true)
}

pub fn run(gpu: &Gpu, op: &Linear, call: Call) -> Result<()> {
    let (precision, epilogue, ([x, panels], output)) =
        (call.precision, call.epilogue(), call.operands());
    let (rows, columns, depth) = (x.len() / op.depth, op.rows, op.depth);
    // For block encodings bf16 is acceptable: the quantised kernel would round `x` to int8, which loses more accuracy.
    let own_dtype = if op.encoding.has_blocks() { DType::BF16 } else { DType::F32 };
    let dtype = gpu.operand_dtype(own_dtype, precision);
    let band = (4 * gpu.piece_len()).div_ceil(depth).next_multiple_of(PANEL).min(columns);
    let (left, right) = (gpu.scratch(x.len(), dtype)?, gpu.scratch(band * depth, dtype)?);
    let copy = [Operand::dense(&left, dtype, x.shape()), Operand::of(x)?];
    eval::run(gpu, &Code::copy(DType::F32), &copy, x.shape())?;

    let strides = Operand::dense(&left, dtype, output.shape()).strides;
    with_sums(gpu, (&output, epilogue), DType::F32, &strides, |sums| {
        let sums = sums.with_strides(&[columns as isize, 1]);
        pieces(columns, band).try_for_each(|band| {
            let (part, weights) = (
                Linear { rows: band.len(), ..*op },
                Operand::dense(&right, dtype, &[depth, band.len()]),
            );
            quantized::expand(
                gpu,
                &part,
                Operand::of(panels)?.from(0, band.start / PANEL),
                &weights,
            )?;
            let factors = [Operand::dense(&left, dtype, &[rows, depth]), weights];
            let shape = [rows, band.len(), depth];
            matmul::plain(gpu, factors, &sums.from(1, band.start), &shape, false, precision)
        })
    })
}
