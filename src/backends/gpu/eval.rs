//! Element-wise programs.

use super::{
    Gpu,
    axes::{Axes, Operand},
    catalogue::{EVAL, TRANSPOSE},
    code::Code,
    launch::Launch,
};
use crate::{base::Result, kernels::Eval};

/// The side of the squares of `source/transpose.cl`.
const SIDE: usize = 32;
const MAX_TURNS: usize = 4;
/// With fewer quads than this, a large device has a thread to spare for each.
const MANY_QUADS: usize = 1 << 19;

pub fn eval(gpu: &Gpu, Eval { program, output }: Eval) -> Result<()> {
    run(gpu, &Code::of(&program)?, &Operand::all(&output, program.inputs)?, output.shape())
}

/// Sets the first operand, following it through memory.
pub fn run(gpu: &Gpu, code: &Code, operands: &[Operand], shape: &[usize]) -> Result<()> {
    let mut outer = Axes::following(operands, 0, shape, 0..shape.len());
    let columns = outer.pop(operands.len());
    let crosses = |input: usize| {
        let (index, rows) =
            outer.0.iter().enumerate().min_by_key(|(_, axis)| axis.distance(input))?;
        let fills_squares = rows.extent.min(columns.extent) >= SIDE / 4;
        let is_nearer = rows.distance(input) < columns.strides[input].unsigned_abs();
        (is_nearer && fills_squares && operands[input].buffer.is_some()).then_some((input, index))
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
    let squares = outer.count() * height.div_ceil(SIDE) * width.div_ceil(SIDE);
    Launch::new(&TRANSPOSE, operands, &[outer, rows.into(), columns.into()])
        .program(code, 1 << crossing)
        .constant("CROSSING", crossing as u64)
        .count("ROWS", height)
        .count("COLUMNS", width)
        .run(gpu, squares)
}

/// The quads for each thread. Memory reaches its full speed only with enough bytes asked for at once.
fn turns(operands: &[Operand], quads: usize) -> usize {
    let widest = operands.iter().map(|operand| operand.dtype.size()).max().unwrap_or(1);
    if quads < MANY_QUADS { 1 } else { (size_of::<f32>() / widest).clamp(1, MAX_TURNS) }
}
