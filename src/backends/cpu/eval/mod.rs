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
use crate::{
    base::Result,
    kernels::{Eval, Input, Output, Pass, Program},
    memory::List,
};

/// Elements in a block, which is the least that a thread takes.
const BLOCK: usize = 1 << 14;

const LONG_ROW: usize = 512;

#[inline]
pub fn eval(cpu: &Cpu, Eval { program, mut output }: Eval) -> Result<()> {
    if output.len() > BLOCK || !direct::run(cpu.isa, &program, &mut output) {
        let compiled = Compiled::new(cpu.isa, &program);
        compiled.reserve()?;
        run(cpu, &compiled, &program, std::slice::from_mut(&mut output));
    }
    Ok(())
}

pub fn eval_all(cpu: &Cpu, passes: &mut [Pass]) -> Result<()> {
    let compile = |pass: &Pass| Compiled::with_results(cpu.isa, &pass.program, pass.results);
    let compiled: List<Compiled> = passes.iter().map(compile).collect();
    compiled.iter().try_for_each(Compiled::reserve)?;
    for (pass, compiled) in passes.iter_mut().zip(compiled.iter()) {
        run(cpu, compiled, &pass.program, &mut pass.outputs);
    }
    Ok(())
}

fn run(cpu: &Cpu, compiled: &Compiled, program: &Program, outputs: &mut [Output]) {
    let len = outputs[0].len();
    let cost = len.saturating_mul(Compiled::cost(program) + 2 * (outputs.len() - 1)) / 8;
    if cpu.threads_for(cost) == 1
        && let Some((mut outputs, inputs)) = GridMut::flat(outputs, program.inputs)
    {
        return Machine::new(compiled).run(inputs, None, &mut outputs);
    }

    let (groups, is_transposing) = choose_axes(program.inputs, outputs);
    let inputs = arrange_all(program.inputs, &groups);
    let mut outputs: List<_> =
        outputs.iter_mut().map(|output| arrange_mut(output, &groups)).collect();
    let shape = outputs[0].shape();
    let tiling = match shape[groups.len() - 2..] {
        [rows, columns] if is_transposing => {
            let width =
                columns.min((BLOCK / rows).max(BLOCK.isqrt()).next_multiple_of(stream::PACKET));
            Tiling::new(shape, [(BLOCK / width).next_multiple_of(stream::PACKET), width])
        }
        _ => Tiling::by_length(shape, BLOCK * (len / BLOCK / 64).clamp(1, 16)),
    };
    cpu.for_each_block_of_all(&mut outputs, &tiling, cost, &|blocks| {
        let mut machine = Machine::new(compiled);
        for (block, mut outputs) in blocks.of_all() {
            let part = |input| Grid::plane(input, block.plane).part(block.corner, block.size);
            machine.run(inputs.iter().map(part), None, &mut outputs);
        }
    });
}

/// Follows the first output through memory. If another operand runs along another axis, that one becomes the
/// rows, so that a square of the two is near in both.
fn choose_axes(inputs: &[Input], outputs: &[Output]) -> (MergedAxes, bool) {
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
    // Long rows are read as well in any order, and more of them make larger blocks.
    let longest = (0..groups.len()).max_by_key(|&index| groups[index].extent(output.shape()));
    let rows = match crossing.or(longest.filter(|_| columns.extent(output.shape()) >= LONG_ROW)) {
        Some(index) => groups.remove(index),
        None => innermost(&mut groups),
    };
    groups.extend([rows, columns]);
    (groups, crossing.is_some())
}
