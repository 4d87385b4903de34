//! Scatters rows by index along the first axis. A *move* combines one source row into one output row.

use bytemuck::Pod;

use super::{BLOCK, CHUNK, Resolved, Resolver, by_rows, columns_of, part};
use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{
            CACHE_LINE, Grid, GridMut, Purpose, Scratch, arrange, arrange_mut, convert, pieces,
            prefetch_bytes, with_width,
        },
        reduce::{Combine, Extreme},
        simd::{Isa, vectorize_plainly},
        sort::{Entries, Entry},
        threads::Tiling,
    },
    base::{self, Bounds, DType, Result},
    expr::op::{Scatter, SliceScatter},
    table::{Call, Input, Output},
};

/// The indices of a scatter: each move's target row, and optionally its source row. Without `sources`, move `i` reads
/// source row `i`.
#[derive(Clone, Copy)]
struct Indices<'a> {
    bounds: Bounds,
    targets: &'a Input<'a>,
    sources: Option<&'a Input<'a>>,
}

/// A chunk of moves with resolved indices, to be applied to one block of the output.
#[derive(Clone, Copy)]
struct Moves<'a> {
    isa: Isa,
    targets: &'a [usize],
    sources: Option<&'a [usize]>,
    /// The block's first row.
    first: usize,
}

type ScatterKernel = fn(Moves, Grid, GridMut);

pub fn slice_scatter(
    cpu: &Cpu,
    &SliceScatter { axis, start }: &SliceScatter,
    call: Call,
) -> Result<()> {
    let ([values], mut output) = call.operands();
    eval::copy(cpu, values, output.picked_mut(axis, start, 1, values.shape()[axis]))
}

pub fn scatter(cpu: &Cpu, &Scatter { combine, bounds, .. }: &Scatter, call: Call) -> Result<()> {
    let (inputs, ([], output)) = (call.inputs, call.operands());
    let (source, indices) =
        (&inputs[0], Indices { bounds, targets: &inputs[1], sources: inputs.get(2) });
    if combine == base::Combine::Max {
        return keep_greatest(cpu, indices, source, output);
    }
    let kernel: ScatterKernel = match source.dtype() {
        dtype if combine == base::Combine::Replace => {
            with_width!(dtype, W => |moves, source, output| moves.make(source, output, |_, new: W| new))
        }
        DType::F16 | DType::BF16 => return add_halves(cpu, indices, source, output),
        DType::F32 => add_floats,
        DType::F64 => |moves, source, output| moves.make(source, output, |a: f64, b| a + b),
        dtype => {
            with_width!(dtype, W => |moves, source, output| moves.make(source, output, W::wrapping_add))
        }
    };
    run(cpu, indices, source, output, kernel)
}

fn add_floats(moves: Moves, source: Grid, output: GridMut) {
    moves.make(source, output, |a: f32, b| a + b)
}

fn keep_greatest(cpu: &Cpu, indices: Indices, source: &Input, output: Output) -> Result<()> {
    type Max = Extreme<true>;
    let kernel: ScatterKernel = match source.dtype() {
        DType::F32 => |moves, source, output| moves.make(source, output, Max::two::<f32>),
        DType::F64 => |moves, source, output| moves.make(source, output, Max::two::<f64>),
        DType::I64 => |moves, source, output| moves.make(source, output, Max::two::<i64>),
        _ => |moves, source, output| moves.make(source, output, Max::two::<u64>),
    };
    run(cpu, indices, source, output, kernel)
}

/// Runs a scatter. Each thread owns some columns or some rows of the output, and scans all moves for the ones that
/// write to its part.
fn run(
    cpu: &Cpu,
    indices: Indices,
    source: &Input,
    mut output: Output,
    kernel: ScatterKernel,
) -> Result<()> {
    [false, true].into_iter().try_for_each(Resolver::reserve)?;
    let (Indices { bounds, targets, sources }, counts) =
        (indices, [&*output, source].map(|it| it.shape()[0]));
    let run_block = |source: Grid, first: usize, mut output: GridMut| {
        let [mut to, mut from] =
            [0, 1].map(|at| Resolver::new(cpu.isa, bounds, counts[at], at == 1));
        output.as_bits(|mut output| {
            for some in pieces(targets.len(), CHUNK) {
                let sources = sources.map(|sources| from.resolve(part(sources, some.clone())));
                let source = if sources.is_some() { source } else { source.rows(some.clone()) };
                let moves = Moves {
                    isa: cpu.isa,
                    targets: to.resolve(part(targets, some)),
                    sources,
                    first,
                };
                kernel(moves, source.as_bits(), output.reborrow());
            }
        })
    };
    if source.shape().len() <= 2 && source.len() <= BLOCK {
        run_block(Grid::by_first_axis(source), 0, GridMut::by_first_axis(&mut output));
        return Ok(());
    }
    let (groups, width) = (by_rows(&output, source), output.len() / counts[0]);
    let cost = if width < 16 { 0 } else { targets.len().saturating_mul(width) / 2 };
    let (source, mut output) = (arrange(source, &groups), arrange_mut(&mut output, &groups));
    let block = match goes_by_columns(Grid::plane(&output, 0)) {
        true => [counts[0], (4 * BLOCK / targets.len()).max(8)],
        false => [counts[0].div_ceil(cpu.threads_for(cost)), BLOCK],
    };
    let tiling = Tiling::new(output.shape(), block);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        blocks.for_each(|(block, output)| {
            run_block(columns_of(&source, block), block.corner[0], output)
        })
    });
    Ok(())
}

/// Whether scattering column by column is faster than scattering row by row.
fn goes_by_columns(output: Grid) -> bool {
    let [down, across] = output.strides().map(isize::unsigned_abs);
    output.size()[1] == 1 || down < across
}

impl Moves<'_> {
    fn make<T: Pod>(self, source: Grid, mut output: GridMut, combine: impl Fn(T, T) -> T) {
        let (Moves { isa, targets, sources, first }, [rows, columns]) = (self, output.size());
        let moves = (0..targets.len())
            .map(|i| (targets[i].wrapping_sub(first), sources.map_or(i, |rows| rows[i])))
            .filter(|&(to, _)| to < rows);
        if goes_by_columns(output.view()) && output.view().t().has_dense_rows() {
            let (source, mut output) = (source.t(), output.t());
            for column in 0..columns {
                let elements = output.row::<T>(column);
                let mut make = |to: usize, value| {
                    elements
                        .get_mut(to.wrapping_sub(first))
                        .into_iter()
                        .for_each(|old| *old = combine(*old, value))
                };
                match sources {
                    None => targets
                        .iter()
                        .zip(source.line(column))
                        .for_each(|(&to, value)| make(to, value)),
                    Some(sources) => targets
                        .iter()
                        .zip(sources)
                        .for_each(|(&to, &from)| make(to, source.get(column, from))),
                }
            }
        } else if columns < 8 || !(source.has_dense_rows() && output.view().has_dense_rows()) {
            for (to, from) in moves {
                output
                    .line(to)
                    .zip(source.line(from))
                    .for_each(|(old, new)| *old = combine(*old, new));
            }
        } else {
            // The hardware prefetcher cannot predict the next target row, so prefetch it.
            let mut later = moves.clone().skip(2);
            vectorize_plainly!(
                isa,
                for (to, from) in moves {
                    if let Some((next, _)) = later.next() {
                        let row = output.view().row::<T>(next);
                        prefetch_bytes(row.as_ptr(), size_of_val(row).min(16 * CACHE_LINE));
                    }
                    for (old, &new) in output.row::<T>(to).iter_mut().zip(source.row::<T>(from)) {
                        *old = combine(*old, new);
                    }
                }
            );
        }
    }
}

/// Scatter-add for 16-bit floats. The rows are summed in `f32` and rounded once.
fn add_halves(cpu: &Cpu, indices: Indices, source: &Input, mut output: Output) -> Result<()> {
    // Sorting one move takes as long as widening a few hundred elements, so sort only if there are few moves.
    if output.len() + source.len() > 256 * indices.targets.len() {
        return add_sorted(cpu, indices, source, output);
    }
    let [mut terms, mut sums] =
        [cpu.buffer::<f32>(source.len())?, cpu.buffer::<f32>(output.len())?];
    let mut terms = Output::over(terms.as_mut_slice::<f32>(source.len()), source.shape())?;
    let mut sums = Output::over(sums.as_mut_slice::<f32>(output.len()), output.shape())?;
    eval::copy(cpu, source, terms.reborrow())?;
    eval::copy(cpu, &output, sums.reborrow())?;
    run(cpu, indices, &terms, sums.reborrow(), add_floats)?;
    eval::copy(cpu, &sums, output.reborrow())
}

/// Scatter-add for 16-bit floats that sorts the moves by target row, and touches only the rows that are targets.
fn add_sorted(cpu: &Cpu, indices: Indices, source: &Input, mut output: Output) -> Result<()> {
    let (Indices { bounds, targets, sources }, count) = (indices, output.shape()[0]);
    let targets = Resolved::rows(cpu, targets, bounds, count)?;
    let sources =
        sources.map(|it| Resolved::rows(cpu, it, bounds, source.shape()[0])).transpose()?;
    Purpose::Sums.reserve::<f32>(2 * BLOCK)?;
    let mut entries = Entries::new(cpu, targets.len())?;
    for (i, entry) in entries.as_mut_slice().iter_mut().enumerate() {
        *entry = [targets[i], sources.as_ref().map_or(i, |rows| rows[i])].map(|row| row as u64);
    }
    let (moves, groups) = (entries.sort(cpu), by_rows(&output, source));
    let cost = moves.len().saturating_mul(output.len() / count);
    let (source, mut output) = (arrange(source, &groups), arrange_mut(&mut output, &groups));
    let tiling = Tiling::new(output.shape(), [count.div_ceil(cpu.threads_for(cost)), BLOCK]);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        for (block, output) in blocks {
            add_half_rows(cpu.isa, columns_of(&source, block), output, block.corner[0], moves)
        }
    });
    Ok(())
}

/// Applies the sorted `moves` to one block. `output` starts at row `first` of the whole output, which the moves index.
fn add_half_rows(isa: Isa, source: Grid, mut output: GridMut, first: usize, moves: &[Entry]) {
    let [rows, width] = output.size();
    let [start, end] =
        [first, first + rows].map(|row| moves.partition_point(|&[to, _]| to < row as u64));
    let mut scratch = Scratch::new(Purpose::Sums);
    let (sums, terms) = scratch.get::<f32>(2 * width).split_at_mut(width);
    for moves in moves[start..end].chunk_by(|a, b| a[0] == b[0]) {
        let to = moves[0][0] as usize - first;
        convert(isa, output.view().rows(to..to + 1), GridMut::dense(sums, [1, width]));
        for &[_, from] in moves {
            convert(
                isa,
                source.rows(from as usize..from as usize + 1),
                GridMut::dense(terms, [1, width]),
            );
            sums.iter_mut().zip(&*terms).for_each(|(sum, term)| *sum += term);
        }
        convert(isa, Grid::dense(sums, [1, width]), output.rows(to..to + 1));
    }
}
