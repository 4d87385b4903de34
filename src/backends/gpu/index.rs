//! Reading and writing rows by index.

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::{GATHER, SCATTER},
    launch::Launch,
    sort::{Entries, Key},
};
use crate::{
    base::Result,
    kernels::{Gather, Scatter},
};

pub fn gather(gpu: &Gpu, Gather { bounds, index, source, output }: Gather) -> Result<()> {
    let operands = [
        Operand::of(&output)?.into_bits(),
        Operand::of(&source)?.into_bits(),
        Operand::of(&index)?,
    ];
    Launch::new(&GATHER, &operands, &by_rows(&operands, output.shape(), index.len()))
        .constant("BOUNDS", bounds as u64)
        .count("ROWS", source.shape()[0])
        .count("WIDTH", output.len() / index.len())
        .count("ITEMS", output.len())
        .run_threads(gpu, output.len())
}

pub fn scatter(gpu: &Gpu, call: Scatter) -> Result<()> {
    let Scatter { accumulate, bounds, index, source_index, source, output } = call;
    let [rows, width] = output.shape().as_matrix();
    let mut moves = Entries::new(gpu, 1, index.len())?;
    moves.sort_by(&index, Key::Row(bounds, rows))?;

    let elements = [Operand::of(&output)?, Operand::of(&source)?].into_iter();
    let mut operands: Operands =
        elements.map(|it| if accumulate { it } else { it.into_bits() }).collect();
    operands.push(moves.operand());
    operands.extend(source_index.as_ref().map(Operand::of).transpose()?);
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
