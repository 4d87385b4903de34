//! Reference kernels for gather and scatter along the first axis.

use super::{Reference, collect};
use crate::{
    base::{Bounds, Combine, Result, error, sort_positions_by_key},
    expr::op::{Gather, Scatter},
    table::{Call, Input, Op},
};

pub fn gather(_: &Reference, &Gather { bounds, .. }: &Gather, call: Call) -> Result<()> {
    let ([source, index], mut output) = call.operands();
    let [count, width] = source.shape().as_matrix();
    for (to, from) in rows(index, bounds, count)?.into_iter().enumerate() {
        for column in 0..width {
            output.set(to * width + column, source.get(from * width + column)?)?;
        }
    }
    Ok(())
}

pub fn scatter(
    _: &Reference,
    &Scatter { combine, bounds, .. }: &Scatter,
    call: Call,
) -> Result<()> {
    let (inputs, ([], mut output)) = (call.inputs, call.operands());
    let (source, index, source_index) = (&inputs[0], &inputs[1], inputs.get(2));
    let [count, width] = output.shape().as_matrix();
    let targets = rows(index, bounds, count)?;
    let sources = source_index.map(|index| rows(index, bounds, source.shape()[0])).transpose()?;
    let mut moves = collect(targets.len(), Ok)?;
    sort_positions_by_key(&mut moves, |i| targets[i]);

    let (op, dtype) =
        (if combine == Combine::Add { Op::Add } else { Op::Copy }, output.dtype().compute());
    for to_one_row in moves.chunk_by(|&i, &j| targets[i] == targets[j]) {
        for column in 0..width {
            let position = targets[to_one_row[0]] * width + column;
            let mut value = output.get(position)?;
            for &i in to_one_row {
                let new =
                    source.get(sources.as_ref().map_or(i, |rows| rows[i]) * width + column)?;
                value = op.apply(dtype, [new, value, new, value]);
            }
            output.set(position, value)?;
        }
    }
    Ok(())
}

fn rows(index: &Input, bounds: Bounds, count: usize) -> Result<Vec<usize>> {
    collect(index.len(), |i| {
        let value = index.get(i)?;
        bounds
            .resolve(value, count)
            .ok_or_else(|| error!(Index, "index {value} is outside 0..{count}"))
    })
}
