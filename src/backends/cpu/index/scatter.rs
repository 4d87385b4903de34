use bytemuck::Pod;

use super::{BLOCK, Resolved, by_rows, columns_of, goes_by_columns};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            CACHE_LINE, Grid, GridMut, Purpose, Scratch, arrange, arrange_mut, convert, prefetch,
            with_width,
        },
        reduce::{Combine, Extreme},
        simd::{Isa, vectorize_plainly},
        sort::{Entries, Entry},
        threads::Tiling,
    },
    base::{Bounds, DType, Result},
    kernels::{Input, Output, Scatter},
};

/// The moves of a call, as one block of its output sees them.
#[derive(Clone, Copy)]
struct Moves<'a> {
    isa: Isa,
    targets: &'a [usize],
    /// Without these, each move has the source's row of its own number.
    sources: Option<&'a [usize]>,
    by_columns: bool,
    /// The block's first row.
    first: usize,
}

type Kernel<'a> = &'a (dyn Fn(Moves, Grid, GridMut) + Sync);

pub fn scatter(cpu: &Cpu, call: Scatter) -> Result<()> {
    let Scatter { accumulate, bounds, index, source_index, source, output } = call;
    let targets = Resolved::rows(cpu, &index, bounds, output.shape()[0])?;
    let resolve_sources = |index| Resolved::rows(cpu, index, bounds, source.shape()[0]);
    let sources = source_index.as_ref().map(resolve_sources).transpose()?;
    let (targets, sources) = (&*targets, sources.as_deref());

    // 16-bit rows are summed in f32 and rounded once, so those for one target must come together.
    if accumulate && source.dtype().compute() != source.dtype() {
        Purpose::Sums.reserve::<f32>(2 * BLOCK)?;
        let mut entries = Entries::new(cpu, targets.len())?;
        for (i, entry) in entries.as_mut_slice().iter_mut().enumerate() {
            *entry = [targets[i], sources.map_or(i, |rows| rows[i])].map(|row| row as u64);
        }
        let grouped = entries.sort(cpu);
        run(cpu, targets, sources, &source, output, &|moves, source, output| {
            add_narrow_rows(moves.isa, source, output, moves.first, grouped)
        });
        return Ok(());
    }
    let kernel: Kernel = match source.dtype() {
        dtype if !accumulate => with_width!(dtype, W => &|moves, source, mut output| {
            output.as_bits(|output| moves.make(source, output, |_, new: W| new))
        }),
        DType::F32 => &|moves, source, output| moves.make(source, output, |a: f32, b| a + b),
        DType::F64 => &|moves, source, output| moves.make(source, output, |a: f64, b| a + b),
        dtype => {
            with_width!(dtype, W => &|moves, source, output| moves.make(source, output, W::wrapping_add))
        }
    };
    run(cpu, targets, sources, &source, output, kernel);
    Ok(())
}

pub fn scatter_max(
    cpu: &Cpu,
    bounds: Bounds,
    index: &Input,
    source: &Input,
    output: Output,
) -> Result<()> {
    type Max = Extreme<true>;
    let kernel: Kernel = match source.dtype() {
        DType::F32 => &|moves, source, output| moves.make(source, output, Max::two::<f32>),
        DType::F64 => &|moves, source, output| moves.make(source, output, Max::two::<f64>),
        DType::I64 => &|moves, source, output| moves.make(source, output, Max::two::<i64>),
        _ => &|moves, source, output| moves.make(source, output, Max::two::<u64>),
    };
    run(cpu, &Resolved::rows(cpu, index, bounds, output.shape()[0])?, None, source, output, kernel);
    Ok(())
}

/// Each thread owns some columns, or else some rows, and looks through all moves for its own.
fn run(
    cpu: &Cpu,
    targets: &[usize],
    sources: Option<&[usize]>,
    source: &Input,
    mut output: Output,
    kernel: Kernel,
) {
    let (count, groups) = (output.shape()[0], by_rows(&output, source));
    let width = output.len() / count;
    let cost = if width < 16 { 0 } else { targets.len().saturating_mul(width) / 2 };
    let (source, mut output) = (arrange(source, &groups), arrange_mut(&mut output, &groups));
    let by_columns = goes_by_columns(&output);
    let block =
        if by_columns { [count, 8] } else { [count.div_ceil(cpu.threads_for(cost)), BLOCK] };
    let tiling = Tiling::new(output.shape(), block);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        for (block, output) in blocks {
            let moves =
                Moves { isa: cpu.isa, targets, sources, by_columns, first: block.corner[0] };
            kernel(moves, columns_of(&source, block), output);
        }
    });
}

impl Moves<'_> {
    fn make<T: Pod>(self, source: Grid, mut output: GridMut, combine: impl Fn(T, T) -> T) {
        let Moves { isa, targets, sources, by_columns, first } = self;
        let [rows, columns] = output.size();
        if by_columns && sources.is_none() && output.view().t().has_dense_rows() {
            let mut output = output.t();
            for column in 0..columns {
                let elements = output.row::<T>(column);
                for (&to, value) in targets.iter().zip(source.t().line(column)) {
                    elements[to] = combine(elements[to], value);
                }
            }
            return;
        }
        let moves = (0..targets.len())
            .map(|i| (targets[i].wrapping_sub(first), sources.map_or(i, |rows| rows[i])))
            .filter(|&(to, _)| to < rows);
        if by_columns || !(source.has_dense_rows() && output.view().has_dense_rows()) {
            for (to, from) in moves {
                output
                    .line(to)
                    .zip(source.line(from))
                    .for_each(|(old, new)| *old = combine(*old, new));
            }
            return;
        }
        // The processor cannot guess which row comes next.
        let mut later = moves.clone().skip(2);
        vectorize_plainly!(
            isa,
            for (to, from) in moves {
                if let Some((next, _)) = later.next() {
                    let row = output.view().row::<T>(next);
                    row.iter()
                        .step_by(CACHE_LINE / size_of::<T>())
                        .take(16)
                        .for_each(|line| prefetch(line));
                }
                for (old, &new) in output.row::<T>(to).iter_mut().zip(source.row::<T>(from)) {
                    *old = combine(*old, new);
                }
            }
        );
    }
}

/// `output` starts at row `first` of the one that the sorted `moves` speak of.
fn add_narrow_rows(isa: Isa, source: Grid, mut output: GridMut, first: usize, moves: &[Entry]) {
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
