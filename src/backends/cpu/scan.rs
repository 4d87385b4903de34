//! Scans: cumulative sums, products, maxima and minima. Sums and products accumulate in 64 bits, so that sums of `f32`
//! do not drift.

use bytemuck::cast_slice_mut;

use super::{
    Cpu,
    memory::{Grid, GridMut, arrange, arrange_mut, as_lines, convert, pieces},
    reduce::{Add, Combine, Extreme, Lane, Mul},
    simd::{Isa, vectorize_plainly, with_integer},
    threads::Tiling,
};
use crate::{
    base::{DType, Reducer, Result},
    expr::op::Scan,
    table::Call,
};

/// The elements that pass through scratch at once.
const TILE: usize = 2048;
/// The most lines that are scanned side by side.
const LINES: usize = 256;

/// A range of positions from several lines, converted to their compute type.
struct Tile<'a> {
    values: &'a mut [u64],
    /// Rows, then columns.
    size: [usize; 2],
    /// Whether each column is a line, rather than each row.
    is_across: bool,
    /// The running total of each line. The first tile of a line initialises it.
    totals: &'a mut [u64],
    is_first: bool,
}

pub fn scan(cpu: &Cpu, &Scan { reducer, .. }: &Scan, call: Call) -> Result<()> {
    let (input, ([], mut output)) = (call.source(), call.operands());
    let (groups, interleaves) = as_lines(&[&output, input.unwrap_or(&output)], 8);
    let input = input.map(|input| arrange(input, &groups));
    let mut output = arrange_mut(&mut output, &groups);
    let (dtype, last) = (output.dtype().compute(), groups.len() - 1);
    let (lines, len) = (output.shape()[last - 1], output.shape()[last]);
    let [between, along] = [last - 1, last].map(|axis| output.strides()[axis].unsigned_abs());
    // Each total depends on the previous one. That latency costs more than transposing the lines and scanning them side
    // by side.
    let is_across = lines >= 8;
    let side_by_side =
        if between < along { LINES } else { (TILE / len).clamp(1, LINES).next_multiple_of(16) };
    let (tiling, cost) = (
        Tiling::new(output.shape(), [side_by_side, len]).planes_first(interleaves),
        2 * output.len(),
    );
    let kernel = kernel(reducer, dtype);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let (values, totals) = (&mut [0; TILE], &mut [0; LINES]);
        for (block, mut output) in blocks {
            let input = input
                .as_ref()
                .map(|it| Grid::plane(it, block.plane).part(block.corner, block.size));
            for steps in pieces(len, TILE / block.size[0]) {
                let from = input.unwrap_or(output.view()).columns(steps.clone());
                let from = if is_across { from.t() } else { from };
                let size = from.size();
                convert(cpu.isa, from, GridMut::over(values, dtype, size));
                kernel(
                    cpu.isa,
                    Tile { values, size, is_across, totals, is_first: steps.start == 0 },
                );
                let to = output.columns(steps);
                convert(
                    cpu.isa,
                    GridMut::over(values, dtype, size).view(),
                    if is_across { to.t() } else { to },
                );
            }
        }
    });
    Ok(())
}

fn kernel(reducer: Reducer, dtype: DType) -> fn(Isa, Tile) {
    fn of<T: Lane, Total: Lane>(reducer: Reducer) -> fn(Isa, Tile) {
        match reducer {
            Reducer::Sum => run::<T, Total, Add>,
            Reducer::Prod => run::<T, Total, Mul>,
            _ => extremes::<T>(reducer),
        }
    }
    fn extremes<T: Lane>(reducer: Reducer) -> fn(Isa, Tile) {
        if reducer == Reducer::Max {
            run::<T, T, Extreme<true>>
        } else {
            run::<T, T, Extreme<false>>
        }
    }
    match dtype {
        DType::F32 => of::<f32, f64>(reducer),
        DType::F64 => of::<f64, f64>(reducer),
        DType::I64 => of::<i64, i64>(reducer),
        DType::U64 => of::<u64, u64>(reducer),
        _ => with_integer!(dtype, I => extremes::<I>(reducer)),
    }
}

fn run<T: Lane, Total: Lane, C: Combine>(isa: Isa, tile: Tile) {
    let Tile { values, size: [rows, columns], is_across, totals, is_first } = tile;
    let widen = |value: T| Total::from_scalar(value.to_scalar());
    let narrow = |total: Total| T::from_scalar(total.to_scalar());
    let totals = &mut cast_slice_mut::<_, Total>(totals)[..if is_across { columns } else { rows }];
    if is_first {
        totals.fill(C::identity());
    }
    let rows = cast_slice_mut::<_, T>(values)[..rows * columns].chunks_exact_mut(columns);
    if is_across {
        return vectorize_plainly!(
            isa,
            for row in rows {
                for (value, total) in row.iter_mut().zip(&mut *totals) {
                    *total = C::two(*total, widen(*value));
                    *value = narrow(*total);
                }
            }
        );
    }
    for (row, kept) in rows.zip(totals) {
        let (mut total, (pairs, rest)) = (*kept, row.as_chunks_mut::<2>());
        // Each total depends on the previous one, so combining a pair first halves the latency. Products do not do
        // this, because a pair might overflow where the sequential product would not.
        for [a, b] in pairs {
            let (first, second) = (widen(*a), widen(*b));
            let middle = C::two(total, first);
            total = if C::REGROUPS {
                C::two(total, C::two(first, second))
            } else {
                C::two(middle, second)
            };
            (*a, *b) = (narrow(middle), narrow(total));
        }
        for value in rest {
            total = C::two(total, widen(*value));
            *value = narrow(total);
        }
        *kept = total;
    }
}
