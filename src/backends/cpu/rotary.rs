//! Rotary position embeddings (RoPE).

use super::{
    Cpu,
    memory::{
        Grid, GridMut, Purpose, SMALL_PLANE, Scratch, arrange, arrange_all, arrange_mut, as_lines,
        convert, in_rows_of,
    },
    simd::{Real, vectorize_plainly, with_real},
    threads::Tiling,
};
use crate::{
    base::{Pairs, Result},
    expr::op::Rotary,
    table::{Call, Input, Output},
};

/// The number of elements in a block, unless a single row is longer.
const BLOCK: usize = 1 << 11;

pub fn rotate(cpu: &Cpu, &Rotary { pairs }: &Rotary, call: Call) -> Result<()> {
    let ([input, turns @ ..], mut output) = call.operands::<3>();
    let (groups, interleaves) = as_lines(
        &[&output, input, &turns[0], &turns[1]],
        SMALL_PLANE / input.shape()[input.shape().len() - 1],
    );
    let (input, turns) = (arrange(input, &groups), arrange_all(turns, &groups));
    with_real!(input.dtype(), T => run::<T>(cpu, (pairs, interleaves), [&input, &turns[0], &turns[1]], arrange_mut(&mut output, &groups)))
}

fn run<T: Real>(
    cpu: &Cpu,
    (pairs, interleaves): (Pairs, bool),
    inputs: [&Input; 3],
    mut output: Output,
) -> Result<()> {
    let (width, cost) = (output.shape()[output.shape().len() - 1], output.len() / 2);
    let tiling = Tiling::new(output.shape(), [BLOCK / width, width]).planes_first(interleaves);
    let len = tiling.block_size()[0] * width;
    Purpose::Operand.reserve::<T>(4 * len)?;
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let mut scratch = Scratch::new(Purpose::Operand);
        for (block, mut output) in blocks {
            let mut rooms = scratch.get::<T>(4 * len).chunks_mut(len);
            let mut room = || rooms.next().expect("the scratch has a part for each operand");
            let staged = inputs.map(|input| {
                let grid = Grid::plane(input, block.plane)
                    .rows(block.corner[0]..block.corner[0] + block.size[0]);
                in_rows_of(cpu.isa, grid, room())
            });
            let mut spare =
                (!output.view().has_rows_of::<T>()).then(|| GridMut::dense(room(), block.size));
            let mut target = spare.as_mut().map_or(output.reborrow(), GridMut::reborrow);
            vectorize_plainly!(
                cpu.isa,
                for row in 0..block.size[0] {
                    turn::<T>(
                        pairs,
                        staged[0].row(row),
                        staged[1].row(row),
                        staged[2].row(row),
                        target.row(row),
                    );
                }
            );
            if let Some(spare) = spare {
                convert(cpu.isa, spare.view(), output);
            }
        }
    });
    Ok(())
}

#[inline(always)]
fn turn<T: Real>(pairs: Pairs, x: &[T], cos: &[T], sin: &[T], y: &mut [T]) {
    let turns = cos.iter().zip(sin);
    let turned = |a: T, b: T, (&cos, &sin): (&T, &T)| [a * cos - b * sin, b * cos + a * sin];
    if pairs == Pairs::Neighbours {
        for ((y, &[a, b]), turn) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(turns) {
            *y = turned(a, b, turn);
        }
        return;
    }
    let ((first, second), (to_first, to_second)) =
        (x.split_at(cos.len()), y.split_at_mut(cos.len()));
    for (((to_a, to_b), (&a, &b)), turn) in
        to_first.iter_mut().zip(to_second).zip(first.iter().zip(second)).zip(turns)
    {
        [*to_a, *to_b] = turned(a, b, turn);
    }
}
