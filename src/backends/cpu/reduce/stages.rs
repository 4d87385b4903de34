//! Two-stage reductions through scratch, for layouts in which a single stage would have tiny planes.

use std::slice;

use super::reduce;
use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{MergedAxes, MergedAxis, arrange_mut},
    },
    base::{Dims, Reducer, Result, Shape},
    table::{Arg, Input, Op, Output, Program, ReduceCall, Step},
};

/// Reduces into scratch whose axes have the inputs' memory `order`, then copies that to an output with a different
/// order.
pub fn in_another_order(
    cpu: &Cpu,
    ReduceCall { reducer, program, shape, axes, output }: ReduceCall,
    order: &[usize],
) -> Result<()> {
    let call = Partial { reducer, program, shape, axes };
    call.then(cpu, order, &output.shape().clone(), output, &|results, output| {
        eval::copy(cpu, results, output)
    })
}

/// For reduced axes that cannot be merged: reduces the `longest` group into scratch first, and then the rest.
pub fn longest_first(
    cpu: &Cpu,
    ReduceCall { reducer, program, shape, axes, output }: ReduceCall,
    longest: &MergedAxis,
    order: &[usize],
) -> Result<()> {
    let first: Dims<usize> = axes.iter().copied().filter(|&axis| longest.contains(axis)).collect();
    let left = Shape::of(
        (0..shape.len()).map(|axis| if longest.contains(axis) { 1 } else { shape[axis] }),
    );
    Partial { reducer, program, shape, axes: &first }.then(
        cpu,
        order,
        &left,
        output,
        &|results, output| {
            let steps = &[Step::new(Op::Copy, results.dtype(), &[Arg::Input(0)])];
            let program = Program { steps, scalars: &[], inputs: slice::from_ref(results) };
            reduce(cpu, ReduceCall { reducer, program, shape: &left, axes, output })
        },
    )
}

/// The first stage: a reduction that has no output yet.
struct Partial<'a> {
    reducer: Reducer,
    program: Program<'a>,
    shape: &'a Shape,
    axes: &'a [usize],
}

impl Partial<'_> {
    /// Reduces into scratch of shape `left`, whose axes lie in memory in `order`. Then calls `finish` with that scratch
    /// and the output.
    fn then(
        self,
        cpu: &Cpu,
        order: &[usize],
        left: &Shape,
        output: Output,
        finish: &dyn Fn(&Input, Output) -> Result<()>,
    ) -> Result<()> {
        let (Partial { reducer, program, shape, axes }, dtype) = (self, output.dtype().compute());
        let bytes = dtype.size_of(left.count()?)?;
        let (mut buffer, extents) =
            (cpu.buffer::<u8>(bytes)?, Shape::of(order.iter().map(|&axis| left[axis])));
        let mut results = Output::over_bytes(buffer.as_mut_slice(bytes), dtype, &extents)?;
        let place =
            |axis| order.iter().position(|&it| it == axis).expect("`order` lists every axis");
        let back: MergedAxes = (0..order.len()).map(place).map(MergedAxis::single).collect();
        let mut results = arrange_mut(&mut results, &back);
        reduce(cpu, ReduceCall { reducer, program, shape, axes, output: results.reborrow() })?;
        finish(&results, output)
    }
}
