//! Batches of tiny matrix products, vectorised across the batch: each lane computes a different product.

use fearless_simd::prelude::*;

use crate::{
    backends::cpu::{
        Cpu,
        epilogue::Epilogue,
        memory::{
            Grid, GridMut, MergedAxes, MergedAxis, Purpose, Scratch, arrange, arrange_all,
            arrange_mut, convert, innermost, merge,
        },
        simd::{Real, Wide, vectorize},
        threads::Tiling,
    },
    base::Result,
    table::{Input, Output, Program},
};

/// How many products are interleaved in scratch.
const LANES: usize = 16;

/// If the three matrices have more elements than this, transposing them takes longer than setting up the tiled path.
const MOST_ELEMENTS: usize = 640;

/// Returns whether this path applied. Any `alpha` and `beta` must be part of the epilogue.
pub fn multiply<T: Real>(
    cpu: &Cpu,
    [a, b]: [&Input; 2],
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<bool> {
    let (shape, rank) = (output.shape().clone(), output.shape().len());
    let [m, k, n] = [shape[rank - 2], a.shape()[rank - 1], shape[rank - 1]];
    if k == 0
        || a.packed().or(b.packed()).is_some()
        || m.saturating_add(n).saturating_mul(k).saturating_add(m * n) > MOST_ELEMENTS
    {
        return Ok(false);
    }
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    let mut batch = merge(0..rank - 2, &shape, extras.iter().chain([a, b, output]));
    let lanes = innermost(&mut batch);
    let c = Turned::of(&batch, &lanes, extras.iter().chain([&**output]));
    if lanes.extent(&shape) < LANES / 2 || c.lines > 1 {
        return Ok(false);
    }
    let turned = [a, b].map(|operand| Turned::of(&batch, &lanes, [operand].into_iter()));
    let operands = [arrange(a, &turned[0].groups), arrange(b, &turned[1].groups)];
    let (extras, mut output) = (arrange_all(extras, &c.groups), arrange_mut(output, &c.groups));
    let epilogue = Epilogue::new(cpu.isa, epilogue, None, |at| Grid::plane(&extras[at], 0))?;
    Purpose::Operand.reserve::<T>(LANES * MOST_ELEMENTS)?;
    let (tiling, cost) = (
        Tiling::new(output.shape(), [LANES, m * n]),
        output.len() * (k + 8) / 4 + a.len() + b.len(),
    );
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (mut epilogue, mut scratch) = (epilogue.rest(), Scratch::new(Purpose::Operand));
        let (left, rest) = scratch.get::<T>(LANES * MOST_ELEMENTS).split_at_mut(LANES * m * k);
        let (right, sums) = rest.split_at_mut(LANES * k * n);
        for (block, output) in blocks {
            for ((operand, turned), room) in operands.iter().zip(&turned).zip([&mut *left, right]) {
                if block.size[0] < LANES {
                    room.fill(T::default());
                }
                for (line, room) in room.chunks_mut(room.len() / turned.lines).enumerate() {
                    let from =
                        Grid::plane(operand, block.plane * turned.lines + line).rows(block.rows());
                    convert(
                        cpu.isa,
                        from,
                        GridMut::dense(room, [from.size()[1], LANES]).t().rows(0..block.size[0]),
                    );
                }
            }
            let steps = [turned[0].steps([m, k]), turned[1].steps([k, n]), c.steps([m, n])];
            vectorize!(cpu.isa, simd => side_by_side(simd, [m, k, n], steps, [left, right], sums));
            let sums = Grid::dense(sums, [m * n, LANES]).t().rows(0..block.size[0]);
            epilogue.run(
                |at| Grid::plane(&extras[at], block.plane).rows(block.rows()),
                Some(sums),
                output,
            );
        }
    });
    Ok(true)
}

/// An arrangement of operands as planes with one row for each product. Within a row, the elements follow the memory
/// order of the last operand.
struct Turned {
    groups: MergedAxes,
    /// The number of planes for each matrix. It is more than 1 if the matrix's two axes cannot be merged.
    lines: usize,
    is_by_columns: bool,
}

impl Turned {
    fn of<'a>(
        batch: &MergedAxes,
        lanes: &MergedAxis,
        operands: impl Iterator<Item = &'a Input<'a>> + Clone,
    ) -> Turned {
        let last = operands.clone().last().expect("there is an operand");
        let (shape, rank) = (last.shape(), last.shape().len());
        let is_by_columns = Grid::plane(last, 0).is_crossed();
        let axes = if is_by_columns { [rank - 1, rank - 2] } else { [rank - 2, rank - 1] };
        let mut own = merge(axes, shape, operands);
        let (inner, outer) = (innermost(&mut own), innermost(&mut own));
        let lines = outer.extent(shape);
        Turned {
            groups: batch.iter().cloned().chain([outer, lanes.clone(), inner]).collect(),
            lines,
            is_by_columns,
        }
    }

    /// The row stride and the column stride, in vectors.
    fn steps(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.is_by_columns { [1, rows] } else { [columns, 1] }
    }
}

#[inline(always)]
fn side_by_side<S: Simd, T: Real>(
    simd: S,
    [m, k, n]: [usize; 3],
    [a, b, c]: [[usize; 2]; 3],
    operands: [&[T]; 2],
    sums: &mut [T],
) {
    let [left, right] = [operands[0].as_chunks::<LANES>().0, operands[1].as_chunks::<LANES>().0];
    let (width, zero) = (Wide::<S, T>::LEN, Wide::<S, T>::splat(simd, T::default()));
    for row in 0..m {
        for column in 0..n {
            let mut totals = [zero; 2];
            for k_index in 0..k {
                let (x, y) =
                    (&left[row * a[0] + k_index * a[1]], &right[k_index * b[0] + column * b[1]]);
                for (part, total) in totals.iter_mut().enumerate().take(LANES / width) {
                    let x = Wide::<S, T>::from_slice(simd, &x[part * width..][..width]);
                    *total = x.mul_add(
                        Wide::<S, T>::from_slice(simd, &y[part * width..][..width]),
                        *total,
                    );
                }
            }
            let sum = &mut sums[(row * c[0] + column * c[1]) * LANES..][..LANES];
            for (sum, total) in sum.chunks_exact_mut(width).zip(totals) {
                total.store_slice(sum);
            }
        }
    }
}
