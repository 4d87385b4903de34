//! Reading and writing rows by index.

mod resolved;

use bytemuck::Pod;
pub use resolved::{NO_ROW, Resolved};

use super::{
    Cpu,
    memory::{
        CACHE_LINE, Grid, GridMut, MergedAxes, MergedAxis, Purpose, Scratch, arrange, arrange_mut,
        convert, innermost, merge, prefetch, with_width,
    },
    simd::{Isa, vectorize_plainly},
    sort::{Entries, Entry},
    threads::{Block, Tiling},
};
use crate::{
    base::{DType, Result},
    kernels::{Gather, Input, Output, Scatter},
};

/// The elements that a block's rows hold at most.
const BLOCK: usize = 4096;

pub fn gather(cpu: &Cpu, Gather { bounds, index, source, mut output }: Gather) -> Result<()> {
    let rows = Resolved::rows(cpu, &index, bounds, source.shape()[0])?;
    let groups = by_rows(&source, &output);
    let (source, mut output) = (arrange(&source, &groups), arrange_mut(&mut output, &groups));
    let (tiling, cost) =
        (Tiling::by_length(output.shape(), BLOCK), output.len() / 2 + 8 * rows.len());
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        for (block, output) in blocks {
            let moves = rows[block.corner[0]..][..block.size[0]].iter().copied().enumerate();
            with_width!(source.dtype(), W => copy_rows::<W>(columns_of(&source, block), output, moves));
        }
    });
    Ok(())
}

pub fn scatter(cpu: &Cpu, call: Scatter) -> Result<()> {
    let Scatter { accumulate, bounds, index, source_index, source, mut output } = call;
    let count = output.shape()[0];
    let targets = Resolved::rows(cpu, &index, bounds, count)?;
    let resolve_sources = |index| Resolved::rows(cpu, &index, bounds, source.shape()[0]);
    let (targets, sources) = (&*targets, source_index.map(resolve_sources).transpose()?);
    let sources = sources.as_deref();
    let moves = (0..targets.len()).map(|i| (targets[i], sources.map_or(i, |rows| rows[i])));

    // 16-bit rows are summed in f32 and rounded once, so those for one target must come together.
    let mut grouped = None;
    if accumulate && source.dtype().compute() != source.dtype() {
        Purpose::Sums.reserve::<f32>(2 * BLOCK)?;
        let entries = grouped.insert(Entries::new(cpu, targets.len())?).as_mut_slice();
        entries
            .iter_mut()
            .zip(moves.clone())
            .for_each(|(entry, (to, from))| *entry = [to as u64, from as u64]);
    }
    let grouped = grouped.as_mut().map(|entries| entries.sort(cpu));

    // Each thread owns a range of the output's rows and looks through all moves for its own.
    let width = output.len() / count;
    let cost = if width < 16 { 0 } else { targets.len().saturating_mul(width) / 2 };
    let groups = by_rows(&source, &output);
    let (source, mut output) = (arrange(&source, &groups), arrange_mut(&mut output, &groups));
    let tiling = Tiling::new(output.shape(), [count.div_ceil(cpu.threads_for(cost)), BLOCK]);
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        for (block, output) in blocks {
            let (source, first) = (columns_of(&source, block), block.corner[0]);
            let own = moves
                .clone()
                .map(|(to, from)| (to.wrapping_sub(first), from))
                .filter(|&(to, _)| to < block.size[0]);
            match (grouped, source.dtype()) {
                (Some(grouped), _) => add_narrow_rows(cpu.isa, source, output, first, grouped),
                (_, dtype) if !accumulate => {
                    with_width!(dtype, W => copy_rows::<W>(source, output, own))
                }
                (_, DType::F32) => add_rows(cpu.isa, source, output, own, |a: f32, b| a + b),
                (_, DType::F64) => add_rows(cpu.isa, source, output, own, |a: f64, b| a + b),
                (_, dtype) => {
                    with_width!(dtype, W => add_rows(cpu.isa, source, output, own, W::wrapping_add))
                }
            }
        }
    });
    Ok(())
}

/// Axis 0 as the rows of each plane.
fn by_rows(source: &Input, output: &Output) -> MergedAxes {
    let mut groups = merge(1..output.shape().len(), output.shape(), [source, output].into_iter());
    let columns = innermost(&mut groups);
    groups.extend([MergedAxis::single(0), columns]);
    groups
}

fn columns_of<'a>(source: &'a Input, block: Block) -> Grid<'a> {
    Grid::plane(source, block.plane).columns(block.corner[1]..block.corner[1] + block.size[1])
}

/// `moves` are rows of `output`, each with a row of `source`.
fn copy_rows<W: Pod>(
    source: Grid,
    mut output: GridMut,
    moves: impl Iterator<Item = (usize, usize)>,
) {
    let as_slices =
        source.has_dense_rows() && output.view().has_dense_rows() && source.size()[1] >= 8;
    for (to, from) in moves {
        output.rows(to..to + 1).as_bits(|mut row| match as_slices {
            true => row.row::<W>(0).copy_from_slice(source.row(from)),
            false => row.line::<W>(0).zip(source.line(from)).for_each(|(to, from)| *to = from),
        });
    }
}

fn add_rows<T: Pod>(
    isa: Isa,
    source: Grid,
    mut output: GridMut,
    moves: impl Iterator<Item = (usize, usize)> + Clone,
    add: impl Fn(T, T) -> T,
) {
    if source.has_dense_rows() && output.view().has_dense_rows() {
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
                for (sum, &term) in output.row::<T>(to).iter_mut().zip(source.row::<T>(from)) {
                    *sum = add(*sum, term);
                }
            }
        );
    } else {
        for (to, from) in moves {
            output
                .line::<T>(to)
                .zip(source.line(from))
                .for_each(|(sum, term)| *sum = add(*sum, term));
        }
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
