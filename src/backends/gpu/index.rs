//! Gather and scatter: reading and writing rows by index.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{GATHER, SCATTER},
    code::Code,
    eval,
    launch::Launch,
    sort::{Entries, Key},
};
use crate::{
    base::{Combine, Result},
    expr::op::{Gather, Scatter, SliceScatter},
    table::Call,
};

pub fn gather(gpu: &Gpu, &Gather { bounds, .. }: &Gather, call: Call) -> Result<()> {
    let ([source, index], output) = call.operands();
    let operands =
        [Operand::of(&output)?.into_bits(), Operand::of(source)?.into_bits(), Operand::of(index)?];
    Launch::new(&GATHER, &operands, &by_rows(&operands, output.shape(), index.len()))
        .constant("BOUNDS", bounds as u64)
        .count("ROWS", source.shape()[0])
        .count("WIDTH", output.len() / index.len())
        .count("ITEMS", output.len())
        .run_threads(gpu, output.len())
}

pub fn slice_scatter(
    gpu: &Gpu,
    &SliceScatter { axis, start }: &SliceScatter,
    call: Call,
) -> Result<()> {
    let ([values], mut output) = call.operands();
    let slice = output.picked_mut(axis, start, 1, values.shape()[axis]);
    eval::run(
        gpu,
        &Code::copy(values.dtype()),
        &[Operand::of(&slice)?, Operand::of(values)?],
        values.shape(),
    )
}

pub fn scatter(gpu: &Gpu, &Scatter { combine, bounds, .. }: &Scatter, call: Call) -> Result<()> {
    let (inputs, accumulate, ([], output)) =
        (call.inputs, combine == Combine::Add, call.operands());
    let (source, index) = (&inputs[0], &inputs[1]);
    let [rows, width] = output.shape().as_matrix();
    let mut moves = Entries::new(gpu, 1, index.len())?;
    moves.sort_by(index, Key::Row(bounds, rows))?;

    let elements = [Operand::of(&output)?, Operand::of(source)?].into_iter();
    let mut operands: Operands =
        elements.map(|it| if accumulate { it } else { it.into_bits() }).collect();
    operands.push(moves.operand());
    operands.extend(inputs.get(2).map(Operand::of).transpose()?);
    Launch::new(&SCATTER, &operands, &by_rows(&operands, output.shape(), index.len()))
        .constant("ACCUMULATES", accumulate)
        .constant("BOUNDS", bounds as u64)
        .count("SOURCE_ROWS", source.shape()[0])
        .count("WIDTH", width)
        .count("MOVES", index.len())
        .run_threads(gpu, index.len().saturating_mul(width))
}

fn by_rows(operands: &[Operand], shape: &[usize], indices: usize) -> [Axes; 2] {
    [Axis::of(operands, 0, indices).into(), Axes::of(operands, shape, 1..shape.len())]
}
