//! Runs large calls as plain matrix products (GEMMs), which cuBLAS computes on the tensor cores.
//!
//! The operands are first laid out as matrices, one bounded piece at a time. That costs a few passes over memory, so
//! each file here sets the size above which it pays off. Those sizes come from counting instructions and bytes.

pub mod attention;
pub mod convolution;
pub mod linear;

use super::{
    Gpu,
    axes::{Operand, Operands},
    code::FIRST_RESULT,
    eval,
    matmul::scaling,
};
use crate::{
    base::{DType, Precision, Result},
    table::{Input, Program},
};

/// The number of multiply-adds needed to make up for the extra launches.
const LEAST_WORK: usize = 1 << 22;

/// The fastest cuBLAS kernels need rows whose length is a multiple of this many elements.
const ALIGNMENT: usize = 8;

impl Gpu {
    fn goes_via_gemm(&self, pays: bool) -> bool {
        let hardware = &self.queue.hardware;
        hardware.via_gemm.unwrap_or(pays && hardware.driver.properties().has_blas)
    }

    /// The number of elements in a piece of scores, which should fit in a large GPU's last-level cache. Pieces of a
    /// GEMM operand are four times as large.
    fn piece_len(&self) -> usize {
        (self.queue.hardware.driver.properties().largest_allocation / 64).clamp(1, 1 << 23)
    }

    /// The dtype in which an operand of `dtype` is laid out for the GEMM.
    fn operand_dtype(&self, dtype: DType, precision: Precision) -> DType {
        let may_be_bf16 = dtype == DType::BF16 || dtype == DType::F32 && precision.allows_bf16();
        match (may_be_bf16, self.queue.hardware.driver.properties().has_bf16) {
            (true, true) => DType::BF16,
            (true, false) => DType::F32,
            (false, _) => dtype,
        }
    }
}

/// Has `multiply` write the sums with these `strides`, and applies the epilogue. If the output has the same strides and
/// dtype and there is no epilogue, the sums go straight into it. Otherwise they go through scratch.
fn with_sums(
    gpu: &Gpu,
    (output, epilogue): (&Input, Option<Program>),
    real: DType,
    strides: &[isize],
    multiply: impl FnOnce(Operand) -> Result<()>,
) -> Result<()> {
    let operands = Operand::all(output, epilogue.map_or(&[], |it| it.inputs))?;
    let lies_so =
        |axis: usize| output.shape()[axis] == 1 || output.strides()[axis] == strides[axis];
    if epilogue.is_none() && output.dtype() == real && (0..strides.len()).all(lies_so) {
        return multiply(operands[0].clone());
    }
    let mut code = scaling(real, 1.0, 0.0, operands.len());
    epilogue.map_or(Ok(()), |epilogue| code.append(&epilogue, FIRST_RESULT))?;
    let scratch = gpu.scratch(output.len(), real)?;
    let sums = Operand::dense(&scratch, real, &[]).with_strides(strides);
    multiply(sums.clone())?;
    let operands: Operands = operands.iter().cloned().chain([sums]).collect();
    eval::run(gpu, &code, &operands, output.shape())
}
