//! Launches element-wise programs.

use smallvec::SmallVec;

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{EVAL, PASS, TRANSPOSE},
    code::Code,
    launch::{Launch, MAX_MEMBER_LEN, Member},
};
use crate::{
    base::Result,
    table::{EvalCall, EvalPass},
};

/// The side length of the tiles in `source/transpose.cl`.
const SIDE: usize = 32;
const MAX_TURNS: usize = 4;
/// With fewer quads than this, a large device has enough threads to give each quad its own.
const MANY_QUADS: usize = 1 << 19;

pub fn eval(gpu: &Gpu, EvalCall { program, output }: EvalCall) -> Result<()> {
    run(gpu, &Code::of(&program)?, &Operand::all(&output, program.inputs)?, output.shape())
}

pub fn eval_all(gpu: &Gpu, passes: &[EvalPass]) -> Result<()> {
    // Run every check that can reject a pass before any pass writes.
    let mut ready = SmallVec::<[(Code, Operands); 8]>::new();
    for pass in passes {
        let operands = pass.outputs.iter().map(|output| &**output).chain(pass.program.inputs);
        let (code, operands) =
            (Code::of_pass(pass)?, operands.map(Operand::of).collect::<Result<Operands>>()?);
        gpu.require_dtypes(Some(&code), &operands)?;
        ready.push((code, operands));
    }
    // An optimiser has one pass for each parameter. Passes that differ only in their buffers and lengths share a
    // multi-tensor launch.
    let mut batches = Vec::<(VectorPass, Vec<Member>)>::new();
    for (pass, (code, operands)) in passes.iter().zip(&ready) {
        let shape = pass.outputs[0].shape();
        let mut outer = Axes::following(operands, 0, shape, 0..shape.len());
        let columns = outer.pop(operands.len());
        if !outer.0.is_empty() || columns.extent > MAX_MEMBER_LEN {
            run_pass((pass, code), operands, [outer, columns.into()], |it, quads| {
                it.run_threads(gpu, quads)
            })?;
            continue;
        }
        let member = Member { operands, len: columns.extent as u32 };
        let vector_pass = VectorPass { pass, code, columns };
        match batches
            .iter_mut()
            .find(|(other, members)| other.fits(&vector_pass, [members[0].operands, operands]))
        {
            Some((_, members)) => members.push(member),
            None => batches.push((vector_pass, vec![member])),
        }
    }
    for (vector_pass, members) in &batches {
        let run = |member: &Member, extent, launch: &dyn Fn(&mut Launch, usize) -> Result<()>| {
            let sets = [Axes::default(), Axis { extent, ..vector_pass.columns.clone() }.into()];
            run_pass((vector_pass.pass, vector_pass.code), member.operands, sets, launch)
        };
        let alone =
            |it: &Member| run(it, it.len as usize, &|launch, quads| launch.run_threads(gpu, quads));
        // Each member carries its own length, so the launch's length is a fixed placeholder.
        run(&members[0], 4, &|launch, _| launch.run_members(gpu, members, &alone))?;
    }
    Ok(())
}

/// A pass whose operands are all one-dimensional, so that it can join a multi-tensor launch.
struct VectorPass<'a> {
    pass: &'a EvalPass<'a>,
    code: &'a Code,
    columns: Axis,
}

impl VectorPass<'_> {
    /// Whether the same kernel can run both passes, given the operands of each.
    fn fits(&self, other: &VectorPass, [own, others]: [&[Operand]; 2]) -> bool {
        let kind = |it: &Operand| (it.dtype, it.offset, it.buffer.is_some());
        (&self.code.steps, &self.code.scalars) == (&other.code.steps, &other.code.scalars)
            && (self.pass.results, &self.columns.strides)
                == (other.pass.results, &other.columns.strides)
            && own.iter().map(kind).eq(others.iter().map(kind))
    }
}

/// Sets up the launch of one pass, and calls `run` with the launch and its number of quads.
fn run_pass(
    (pass, code): (&EvalPass, &Code),
    operands: &[Operand],
    [outer, columns]: [Axes; 2],
    run: impl FnOnce(&mut Launch, usize) -> Result<()>,
) -> Result<()> {
    let (quads, outputs) = (outer.count() * columns.count().div_ceil(4), pass.outputs.len());
    let (sets, results) = (
        [Axes::default(), outer, columns],
        pass.results.iter().rfold(0, |word, &step| word << 6 | u64::from(step)),
    );
    let mut launch = Launch::new(&PASS, operands, &sets);
    launch.program(code, 0).quads().writes((1 << outputs) - 1);
    run(launch.constant("OUTPUTS", outputs as u64).constant("RESULTS", results), quads)
}

/// Evaluates `code` into the first operand, iterating in that operand's memory order.
pub fn run(gpu: &Gpu, code: &Code, operands: &[Operand], shape: &[usize]) -> Result<()> {
    let mut outer = Axes::following(operands, 0, shape, 0..shape.len());
    let columns = outer.pop(operands.len());
    let crosses = |input: usize| {
        let (index, rows) =
            outer.0.iter().enumerate().min_by_key(|(_, axis)| axis.distance(input))?;
        let fills_tiles = rows.extent.min(columns.extent) >= SIDE / 4;
        let is_nearer = rows.distance(input) < columns.strides[input].unsigned_abs();
        (is_nearer && fills_tiles && operands[input].buffer.is_some()).then_some((input, index))
    };
    let Some((crossing, rows)) = (1..operands.len()).find_map(crosses) else {
        let quads = outer.count() * columns.extent.div_ceil(4);
        let turns = turns(operands, quads);
        let sets = [Axes::default(), outer, columns.into()];
        return Launch::new(&EVAL, operands, &sets)
            .program(code, 0)
            .quads()
            .variant("MAX_TURNS", MAX_TURNS as u64)
            .constant("TURNS", turns as u64)
            .run_threads(gpu, quads.div_ceil(turns));
    };
    let rows = outer.0.remove(rows);
    let (height, width) = (rows.extent, columns.extent);
    let tiles = outer.count() * height.div_ceil(SIDE) * width.div_ceil(SIDE);
    Launch::new(&TRANSPOSE, operands, &[outer, rows.into(), columns.into()])
        .program(code, 1 << crossing)
        .constant("CROSSING", crossing as u64)
        .count("ROWS", height)
        .count("COLUMNS", width)
        .run(gpu, tiles)
}

/// The number of quads for each thread. Memory reaches its full bandwidth only with enough bytes in flight.
fn turns(operands: &[Operand], quads: usize) -> usize {
    let widest = operands.iter().map(|operand| operand.dtype.size()).max().unwrap_or(1);
    if quads < MANY_QUADS { 1 } else { (size_of::<f32>() / widest).clamp(1, MAX_TURNS) }
}
