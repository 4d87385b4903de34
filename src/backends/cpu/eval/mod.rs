//! Element-wise programs.
//!
//! A program runs one tile at a time, each step as a tight loop over the tile, so that its
//! intermediate values stay in the first-level cache.

mod cast;
mod chain;
mod compile;
mod direct;
mod float_ops;
mod lane_ops;
mod machine;
mod stream;

pub use compile::Compiled;
pub use machine::Machine;

use super::{
    Cpu,
    memory::{
        Grid, GridMut, MergedAxes, arrange_all, arrange_mut, in_memory_order, innermost, merge,
    },
    threads::Tiling,
};
use crate::kernels::{Input, Output, Program};

/// Elements in a block, which is the least that a thread takes.
const BLOCK: usize = 1 << 14;

#[inline]
pub fn eval(cpu: &Cpu, program: &Program, output: &mut Output) {
    if output.len() > BLOCK || !direct::run(cpu.isa, program, output) {
        compile_and_run(cpu, program, output);
    }
}

fn compile_and_run(cpu: &Cpu, program: &Program, output: &mut Output) {
    let compiled = Compiled::new(cpu.isa, program);
    let cost = output.len().saturating_mul(Compiled::cost(program)) / 8;
    if cpu.threads_for(cost) == 1
        && let Some((output, inputs)) = GridMut::flat(output, program.inputs)
    {
        return Machine::new(&compiled).run(inputs, None, output);
    }

    let (groups, is_transposing) = choose_axes(program.inputs, output);
    let inputs = arrange_all(program.inputs, &groups);
    let mut output = arrange_mut(output, &groups);
    let tiling = match output.shape()[groups.len() - 2..] {
        [rows, columns] if is_transposing => {
            let width =
                columns.min((BLOCK / rows).max(BLOCK.isqrt()).next_multiple_of(stream::PACKET));
            Tiling::new(output.shape(), [(BLOCK / width).next_multiple_of(stream::PACKET), width])
        }
        _ => Tiling::by_length(output.shape(), BLOCK * (output.len() / BLOCK / 64).clamp(1, 16)),
    };
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let mut machine = Machine::new(&compiled);
        for (block, output) in blocks {
            let part = |input| Grid::plane(input, block.plane).part(block.corner, block.size);
            machine.run(inputs.iter().map(part), None, output);
        }
    });
}

/// Follows the output through memory. If an input runs along another axis, that one becomes the
/// rows, so that a square of the two is near in both.
fn choose_axes(inputs: &[Input], output: &Output) -> (MergedAxes, bool) {
    let order = in_memory_order(0..output.shape().len(), output);
    let mut groups = merge(order, output.shape(), inputs.iter().chain([&**output]));
    let columns = innermost(&mut groups);
    let runs_along = |input: &Input| {
        let nearer =
            |&index: &usize| (1..columns.stride(input)).contains(&groups[index].stride(input));
        (0..groups.len()).filter(nearer).min_by_key(|&index| groups[index].stride(input))
    };
    let crossing = inputs.iter().find_map(runs_along);
    let rows = match crossing {
        Some(index) => groups.remove(index),
        None => innermost(&mut groups),
    };
    groups.extend([rows, columns]);
    (groups, crossing.is_some())
}
