//! Runs a kernel on each matrix of a batch.

use super::{Cpu, Number, take, team::Team};
use crate::{
    backends::cpu::threads::FirstError,
    base::{Error, ErrorKind, Result, Shape},
    expr::op::Linalg,
    table::{Call, Primitive},
};

/// Small matrices are grouped into tasks of at least this many floating-point operations.
const TASK_FLOPS: usize = 1 << 16;

/// A kernel for one matrix. It gets its threads, scratch, inputs and outputs. The message of an `Argument` error is
/// appended to "the matrix", so it reads like "is singular".
type MatrixKernel<'k, T, const I: usize, const O: usize> =
    &'k (dyn Fn(Team, &mut [T], [&[T]; I], [&mut [T]; O]) -> Result<()> + Sync);

pub struct Batch<'a> {
    cpu: &'a Cpu,
    call: Call<'a>,
    pub operation: Linalg,
    /// The rows and the columns of the first input.
    pub size: [usize; 2],
    leading: Shape,
}

impl<'a> Batch<'a> {
    pub fn new(cpu: &'a Cpu, operation: Linalg, call: Call<'a>) -> Self {
        let shape = call.inputs()[0].shape();
        let (leading, size) = shape.split_last_chunk().expect("the call is checked");
        Batch { cpu, call, operation, size: *size, leading: leading.into() }
    }

    /// The number of right-hand sides: the columns of the last input.
    pub fn right_sides(&self) -> usize {
        self.call.inputs().last().map_or(0, |b| b.shape()[b.shape().len() - 1])
    }

    /// Runs `kernel` on each matrix. If several matrices fail, the error is for the earliest in the batch.
    pub fn each<T: Number, const I: usize, const O: usize>(
        self,
        scratch: usize,
        kernel: MatrixKernel<T, I, O>,
    ) -> Result<()> {
        let (cpu, count) = (self.cpu, self.leading.iter().product::<usize>());
        let flops = self.operation.flops(&self.call.input_specs()).unwrap_or(0.0) as usize;
        let inputs: [&[T]; I] =
            std::array::from_fn(|at| self.call.inputs()[at].as_slice().unwrap_or_default());
        let mut outputs =
            self.call.into_outputs::<O>().map(|it| it.into_mut_slice::<T>().unwrap_or_default());
        if outputs.iter().all(|it| it.is_empty()) {
            return Ok(());
        }
        let (input_lens, output_lens) =
            (inputs.map(|it| it.len() / count), outputs.each_ref().map(|it| it.len() / count));
        // A small matrix takes much longer than its flop count suggests, so add an overhead.
        let each = flops / count + 64 * input_lens[0] + 256;
        let (per_task, is_shared) = (TASK_FLOPS.div_ceil(each), count >= cpu.threads);
        let tasks = (0..count).step_by(per_task).map(|first| {
            let len = per_task.min(count - first);
            (
                first..first + len,
                std::array::from_fn::<_, O, _>(|at| take(&mut outputs[at], len * output_lens[at])),
            )
        });

        let failure = FirstError::default();
        let cost = if is_shared { each.saturating_mul(count) / 32 } else { 0 };
        cpu.for_each_item(tasks, cost, |_, (matrices, mut outputs)| {
            let mut at = matrices.start;
            let done = cpu.buffer::<T>(scratch).and_then(|mut buffer| {
                matrices.into_iter().try_for_each(|matrix| {
                    at = matrix;
                    let inputs = std::array::from_fn(|it| {
                        &inputs[it][matrix * input_lens[it]..][..input_lens[it]]
                    });
                    let outputs = std::array::from_fn(|it| take(&mut outputs[it], output_lens[it]));
                    kernel(
                        Team { cpu, has_helpers: !is_shared },
                        buffer.as_mut_slice(scratch),
                        inputs,
                        outputs,
                    )
                })
            });
            failure.note(at, done);
        });
        failure.finish().map_err(|(at, error)| placed(error, at, &self.leading))
    }
}

fn placed(error: Error, at: usize, leading: &[usize]) -> Error {
    if error.kind() != ErrorKind::Argument {
        return error;
    }
    let place = Vec::from_iter(
        (0..leading.len())
            .map(|axis| at / leading[axis + 1..].iter().product::<usize>() % leading[axis]),
    );
    let message = match leading {
        [] => format!("the matrix {error}"),
        _ => format!("the matrix at {place:?} of the batch {error}"),
    };
    Error::new(ErrorKind::Argument, message)
}
