//! Evaluates fused element-wise programs.
//!
//! A program runs one tile at a time, each step as a tight loop over the tile, so that its intermediate values stay in
//! the L1 cache. A *lane* is one element, and a *packet* is 16 lanes. A *counter* is an input with no memory behind it,
//! whose values follow from their indices, as with `arange`.

mod cast;
mod chain;
mod choose;
mod compile;
mod direct;
mod division;
mod float_ops;
#[cfg(target_arch = "x86_64")]
mod half_ops;
mod integer_ops;
mod lane_ops;
mod machine;
pub mod small;
mod stream;
mod tiles;

use std::slice;

use compile::compile_alike;
pub use compile::{Compiled, is_copy};
pub use machine::Machine;

use super::{
    Cpu,
    memory::{
        Grid, GridMut, MergedAxes, SMALL_PLANE, Streamer, arrange_all, arrange_mut, convert,
        in_memory_order, innermost, merge,
    },
    threads::Tiling,
};
use crate::{
    base::{Result, Scalar, with_element},
    memory::List,
    table::{Arg, EvalCall, EvalPass, Input, Op, Output, Program, Step},
};

/// The number of elements in a block, which is the smallest unit of work for a thread.
const BLOCK: usize = 1 << 14;

const LONG_ROW: usize = 512;

#[inline]
pub fn eval(cpu: &Cpu, EvalCall { program, mut output }: EvalCall) -> Result<()> {
    let (len, result) = (output.len(), [program.steps.len() as u16 - 1]);
    if len <= BLOCK && direct::run(cpu.isa, &program, &mut output) {
        return Ok(());
    }
    if small::suits(&program, len, 1) {
        small::reserve()?;
        small::run(cpu.isa, &program, &result, slice::from_mut(&mut output));
    } else if program.inputs.is_empty()
        && !program.uses(Arg::Output(0))
        && small::suits(&program, 1, 1)
    {
        fill(cpu, &program, output)?;
    } else {
        let compiled = Compiled::with_results(cpu.isa, &program, &result, &[output.dtype()]);
        compiled.reserve()?;
        run(cpu, &compiled, &program, slice::from_mut(&mut output));
    }
    Ok(())
}

/// Copies `input` to `output`. The two have the same shape, and dtypes that compute in the same type.
pub fn copy(cpu: &Cpu, input: &Input, output: Output) -> Result<()> {
    let steps = &[Step::new(Op::Copy, input.dtype(), &[Arg::Input(0)])];
    eval(
        cpu,
        EvalCall {
            program: Program { steps, scalars: &[], inputs: slice::from_ref(input) },
            output,
        },
    )
}

pub fn clear(cpu: &Cpu, output: Output) -> Result<()> {
    let (steps, scalars) =
        (&[Step::new(Op::Copy, output.dtype(), &[Arg::Scalar(0)])], &[Scalar::Int(0)]);
    eval(cpu, EvalCall { program: Program { steps, scalars, inputs: &[] }, output })
}

/// Runs a program that reads no operand: computes its single value once, and fills the output with it.
fn fill(cpu: &Cpu, program: &Program, mut output: Output) -> Result<()> {
    let (dtype, mut word) = (output.dtype(), [0u64]);
    small::reserve()?;
    with_element!(dtype, T => {
        let mut value = [<T as bytemuck::Zeroable>::zeroed()];
        small::run(cpu.isa, program, &[program.steps.len() as u16 - 1], &mut [Output::over(&mut value, &[1])?]);
        bytemuck::cast_slice_mut::<_, u8>(&mut word)[..size_of::<T>()].copy_from_slice(bytemuck::cast_slice(&value));
    });
    let (value, bytes) =
        (GridMut::over(&mut word, dtype, [1, 1]).into_view(), output.len() * dtype.size());
    let (groups, _) = choose_axes(&[], slice::from_ref(&output));
    let mut output = arrange_mut(&mut output, &groups);
    let tiling = Tiling::by_length(output.shape(), 16 * BLOCK / dtype.size());
    cpu.for_each_block(&mut output, &tiling, bytes / 16, &|blocks| {
        for (block, output) in blocks {
            match bytes > cpu.cached_bytes() / 2 {
                true => Streamer::convert(cpu.isa, value.repeated(block.size), output),
                false => convert(cpu.isa, value.repeated(block.size), output),
            }
        }
    });
    Ok(())
}

pub fn eval_all(cpu: &Cpu, passes: &mut [EvalPass]) -> Result<()> {
    // An optimiser applies one program to all its parameters, so consecutive identical passes share their compiled
    // code.
    let (mut programs, mut numbers) = (List::new(), List::with_capacity(passes.len()));
    let mut last_compiled = None;
    for pass in &*passes {
        let is_small = small::suits(&pass.program, pass.outputs[0].len(), pass.outputs.len());
        if is_small {
            small::reserve()?;
        } else if !last_compiled.is_some_and(|last| compile_alike(last, pass)) {
            let stored: List<_> = pass.outputs.iter().map(|output| output.dtype()).collect();
            let compiled = Compiled::with_results(cpu.isa, &pass.program, pass.results, &stored);
            compiled.reserve()?;
            programs.push(compiled);
            last_compiled = Some(pass);
        }
        numbers.push((!is_small).then(|| programs.len() - 1));
    }
    for (pass, number) in passes.iter_mut().zip(numbers) {
        match number {
            Some(number) => run(cpu, &programs[number], &pass.program, &mut pass.outputs),
            None => small::run(cpu.isa, &pass.program, pass.results, &mut pass.outputs),
        }
    }
    Ok(())
}

fn run(cpu: &Cpu, compiled: &Compiled, program: &Program, outputs: &mut [Output]) {
    let len = outputs[0].len();
    let cost = len.saturating_mul(Compiled::cost(program) + 2 * (outputs.len() - 1)) / 8;
    let streams = len > 16 * BLOCK && bytes_in_memory(program.inputs, outputs) > cpu.cached_bytes();
    if cpu.threads_for(cost) == 1
        && let Some((mut outputs, inputs)) = GridMut::flat(outputs, program.inputs)
    {
        return Machine::new(compiled).streaming(streams).run(inputs, None, &mut outputs);
    }

    let (groups, order) = choose_axes(program.inputs, outputs);
    let inputs = arrange_all(program.inputs, &groups);
    let mut outputs: List<_> =
        outputs.iter_mut().map(|output| arrange_mut(output, &groups)).collect();
    let shape = outputs[0].shape();
    let tiling = match (order, &shape[groups.len() - 2..]) {
        (Order::Crossed, &[rows, columns]) => {
            let width = columns.min((BLOCK / rows).max(LONG_ROW).next_multiple_of(stream::PACKET));
            Tiling::new(shape, [(BLOCK / width).next_multiple_of(128), width])
        }
        (Order::Interleaved, _) => Tiling::by_length(shape, BLOCK / 4).planes_first(true),
        _ => Tiling::by_length(shape, BLOCK * (len / BLOCK / 16).clamp(1, 16)),
    };
    cpu.for_each_block_of_all(&mut outputs, &tiling, cost, &|blocks| {
        let mut machine = Machine::new(compiled).streaming(streams);
        for (block, mut outputs) in blocks.of_all() {
            let part = |input| Grid::plane(input, block.plane).part(block.corner, block.size);
            machine.run(inputs.iter().map(part), None, &mut outputs);
        }
    });
}

fn bytes_in_memory(inputs: &[Input], outputs: &[Output]) -> usize {
    let in_memory =
        inputs.iter().filter(|it| !it.is_counter()).chain(outputs.iter().map(|it| &**it));
    let bytes = in_memory.map(|it| it.layout().without_repeats().len() * it.dtype().size());
    bytes.sum()
}

#[derive(Clone, Copy)]
enum Order {
    Plain,
    /// Some operand is transposed: its smallest stride leads from one row to the next.
    Crossed,
    /// The rows are an outer axis, because the inner axes are short.
    Interleaved,
}

/// Merges and orders the axes to follow the first output through memory. If another operand has its smallest stride
/// along a different axis, that axis becomes the rows, so that a tile has good locality in both operands.
fn choose_axes(inputs: &[Input], outputs: &[Output]) -> (MergedAxes, Order) {
    let (output, operands) = (&outputs[0], inputs.iter().chain(outputs.iter().map(|it| &**it)));
    let order = in_memory_order(0..output.shape().len(), output);
    let mut groups = merge(order, output.shape(), operands.clone());
    let columns = innermost(&mut groups);
    let runs_along = |input: &Input| {
        let nearer =
            |&index: &usize| (1..columns.stride(input)).contains(&groups[index].stride(input));
        (0..groups.len()).filter(nearer).min_by_key(|&index| groups[index].stride(input))
    };
    let crossing = operands.clone().find_map(runs_along);
    // Long rows are read equally fast in any order, and the longest axis gives the most rows and so the largest blocks.
    let longest = (0..groups.len()).max_by_key(|&index| groups[index].extent(output.shape()));
    let extent = |index: usize| groups[index].extent(output.shape());
    let (inner, width) = (crossing.or(groups.len().checked_sub(1)), columns.extent(output.shape()));
    // Only a plane that is transposed in square tiles gains anything from its size, so other planes count as small up
    // to a higher limit.
    let is_small = |rows: usize| {
        let has_tiles = crossing.is_some() && rows >= 4;
        rows * width < SMALL_PLANE * if has_tiles { 1 } else { 4 }
    };
    let (rows, order) = match (inner, longest) {
        (Some(inner), Some(longest))
            if is_small(extent(inner)) && extent(longest) > 4 * extent(inner) =>
        {
            (Some(longest), Order::Interleaved)
        }
        _ if crossing.is_some() => (crossing, Order::Crossed),
        _ => (if width >= LONG_ROW { longest } else { inner }, Order::Plain),
    };
    let rows = rows.map(|index| groups.remove(index)).unwrap_or_default();
    groups.extend([rows, columns]);
    (groups, order)
}
