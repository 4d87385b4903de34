//! Gives dense slices of operands, and copies an operand if its layout requires that.

use bytemuck::Pod;

use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{permuted, permuted_mut},
        simd::Real,
    },
    base::{Element, Result},
    memory::HostBuffer,
    table::{Arg, EvalCall, Input, Op, Output, Program, Step},
};

pub const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
/// The inverse of the permutation `CHANNELS_LAST`.
const CHANNELS_SECOND: [usize; 4] = [0, 3, 1, 2];

pub enum Dense<'a, T> {
    InPlace(&'a [T]),
    Copied(HostBuffer, usize),
}

impl<'a, T: Element + Pod> Dense<'a, T> {
    /// The elements of `input` in row-major order, after its axes are permuted by `order`.
    pub fn of(cpu: &Cpu, input: &'a Input, order: [usize; 4]) -> Result<Self> {
        match permuted(input, order).into_slice::<T>() {
            // Pairs of bf16 are read as words.
            Some(values) if values.as_ptr().cast::<u32>().is_aligned() => {
                Ok(Dense::InPlace(values))
            }
            _ => Dense::copied(cpu, input, order),
        }
    }

    fn copied(cpu: &Cpu, input: &Input, order: [usize; 4]) -> Result<Self> {
        let (input, len) = (permuted(input, order), input.len());
        let mut buffer = cpu.buffer::<T>(len)?;
        copy(cpu, &input, Output::over(buffer.as_mut_slice::<T>(len), input.shape())?)?;
        Ok(Dense::Copied(buffer, len))
    }

    pub fn values(&self) -> &[T] {
        match self {
            Dense::InPlace(values) => values,
            Dense::Copied(buffer, len) => buffer.as_slice(*len),
        }
    }
}

pub fn copy(cpu: &Cpu, from: &Input, output: Output) -> Result<()> {
    let steps = &[Step::new(Op::Copy, from.dtype(), &[Arg::Input(0)])];
    let program = Program { steps, scalars: &[], inputs: std::slice::from_ref(from) };
    eval::eval(cpu, EvalCall { program, output })
}

/// Calls `write` to fill all of `output` as a row-major slice. A strided output goes through a temporary buffer.
pub fn write_dense<T: Real>(
    cpu: &Cpu,
    output: &mut Output,
    write: &dyn Fn(&mut [T]),
) -> Result<()> {
    if let Some(values) = output.as_mut_slice() {
        write(values);
        return Ok(());
    }
    let mut buffer = cpu.buffer::<T>(output.len())?;
    let values = buffer.as_mut_slice(output.len());
    write(values);
    let values = Output::over(values, output.shape())?;
    copy(cpu, &values, output.reborrow())
}

/// Calls `work` with an NCHW view of `values`, which are stored with their channels last.
pub fn as_image<T: Element + Pod>(
    values: &mut [T],
    [n, channels, height, width]: [usize; 4],
    work: impl FnOnce(&mut Output) -> Result<()>,
) -> Result<()> {
    work(&mut permuted_mut(
        &mut Output::over(values, &[n, height, width, channels])?,
        CHANNELS_SECOND,
    ))
}
