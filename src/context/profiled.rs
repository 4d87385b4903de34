//! The kernel table wrapper that a profiling context uses. It times each call and records how much work the call did.

use std::time::Instant;

use super::profile::{Profiler, Work};
use crate::{
    base::Result,
    table::{Arg, Call, Input, Kernels, Programs},
};

pub struct ProfiledKernels {
    pub table: Box<dyn Kernels>,
    pub profiler: Profiler,
}

impl Kernels for ProfiledKernels {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.table)
    }

    fn run(&self, call: Call) -> Result<()> {
        let (work, start) = (work_of(&call), Instant::now());
        self.table.run(call)?;
        self.table.synchronize()?;
        self.profiler.record(work, start.elapsed());
        Ok(())
    }
}

fn work_of(call: &Call) -> Work {
    let (operation, inputs) = (call.operation, call.input_specs());
    let largest = call.outputs.iter().max_by_key(|it| it.len()).expect("a call has an output");
    let shapes = match (operation.traits().programs, &inputs[..]) {
        (Programs::Input(_), [x]) => format!("{} {} to {}", x.dtype, x.shape, largest.shape()),
        (_, [a, b, ..]) => match operation.packed_weights() {
            Some((encoding, [rows, k])) => {
                format!("{} {} {encoding} ({rows},{k})", a.dtype, a.shape)
            }
            None => format!("{} {} {}", a.dtype, a.shape, b.shape),
        },
        (_, [x]) => format!("{} {}", x.dtype, x.shape),
        (_, []) => format!("{} {}", largest.dtype(), largest.shape()),
    };
    let bytes = operation.bytes(&inputs).unwrap_or_else(|| bytes_of_operands(call));
    Work { kernel: call.name(), shapes, flops: operation.flops(&inputs).unwrap_or(0.0), bytes }
}

/// Estimates the bytes that a call moves: one pass over each operand, plus a second pass over any output that is also
/// read. Broadcast elements count once.
fn bytes_of_operands(call: &Call) -> f64 {
    let reads = call.passes.iter().flat_map(|pass| {
        (0..pass.results.len()).map(|output| pass.program.uses(Arg::Output(output as u16)))
    });
    let read = call.outputs.iter().zip(reads).filter(|(_, is_read)| *is_read).map(|it| it.0);
    let outputs = call.outputs.iter().chain(&call.outputs[..call.in_place]).chain(read);
    let inputs = call.inputs.iter().chain(call.passes.iter().flat_map(|pass| pass.program.inputs));
    let bytes = |it: &Input| it.layout().without_repeats().len() as f64 * it.dtype().size() as f64;
    inputs.chain(outputs.map(|it| &**it)).filter(|it| !it.is_counter()).map(bytes).sum()
}
