//! Gathers rows by index along the first axis, as PyTorch's `index_select` does.

use bytemuck::Pod;

use super::{BLOCK, CHUNK, Resolver, by_rows, columns_of, part};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, Purpose, Scratch, arrange, arrange_mut, convert, pick_rows, pieces,
            with_width,
        },
        simd::Isa,
        threads::Tiling,
    },
    base::Result,
    expr::op::Gather,
    table::Call,
};

/// The number of columns that are gathered into scratch and then transposed together: one cache line of `f32`s.
const TURNED: usize = 16;

pub fn gather(cpu: &Cpu, &Gather { bounds, .. }: &Gather, call: Call) -> Result<()> {
    let ([source, index], mut output) = call.operands();
    Resolver::reserve(false).and(Purpose::Sums.reserve::<u64>(TURNED * CHUNK))?;
    let (count, cost) = (source.shape()[0], output.len() + 2 * index.len());
    let copy = with_width!(source.dtype(), W => copy::<W>);
    let run = |resolver: &mut Resolver, source: Grid, first: usize, mut output: GridMut| {
        let has_slices = source.has_dense_rows() && output.view().has_dense_rows();
        for rows in pieces(output.size()[0], CHUNK) {
            let picks = resolver.resolve(part(index, first + rows.start..first + rows.end));
            match has_slices && source.size()[1] > 1 {
                true => pick_rows(cpu.isa, source, picks, output.rows(rows)),
                false => output
                    .rows(rows)
                    .as_bits(|output| copy(cpu.isa, source.as_bits(), picks, output)),
            }
        }
    };
    let resolver = || Resolver::new(cpu.isa, bounds, count, false);
    if source.shape().len() <= 2 && output.len() <= BLOCK {
        run(&mut resolver(), Grid::by_first_axis(source), 0, GridMut::by_first_axis(&mut output));
        return Ok(());
    }
    let groups = by_rows(source, &output);
    let (source, mut output) = (arrange(source, &groups), arrange_mut(&mut output, &groups));
    let tiling = match goes_by_columns(Grid::plane(&source, 0), Grid::plane(&output, 0)) {
        true => Tiling::new(output.shape(), [4 * BLOCK, (4 * BLOCK / index.len()).max(1)]),
        false => Tiling::by_length(output.shape(), 4 * BLOCK),
    };
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        let mut resolver = resolver();
        for (block, output) in blocks {
            run(&mut resolver, columns_of(&source, block), block.corner[0], output);
        }
    });
    Ok(())
}

/// Whether gathering column by column is faster than gathering row by row.
fn goes_by_columns(source: Grid, output: Grid) -> bool {
    let [down, across] = source.strides().map(isize::unsigned_abs);
    let has_slices = source.has_dense_rows() && output.has_dense_rows();
    output.size()[1] == 1 || !has_slices && down < across
}

fn copy<W: Pod>(isa: Isa, source: Grid, picks: &[usize], mut output: GridMut) {
    let [rows, columns] = output.size();
    if source.t().has_dense_rows()
        && !output.view().t().has_dense_rows()
        && rows.min(columns) >= TURNED / 2
    {
        // Writing the output column by column would touch a different cache line with each element, so gather into
        // scratch and transpose.
        let mut scratch = Scratch::new(Purpose::Sums);
        for some in pieces(columns, TURNED) {
            let mut turned = GridMut::over(
                scratch.get::<W>(some.len() * rows),
                source.dtype(),
                [some.len(), rows],
            )
            .t();
            copy::<W>(isa, source.columns(some.clone()), picks, turned.reborrow());
            convert(isa, turned.view(), output.columns(some));
        }
    } else if goes_by_columns(source, output.view()) || output.size()[1] < 8 {
        let (source, mut output) = (source.t(), output.t());
        for column in 0..source.size()[0] {
            if source.has_dense_rows() && output.view().has_dense_rows() {
                let elements = source.row::<W>(column);
                output
                    .row(column)
                    .iter_mut()
                    .zip(picks)
                    .for_each(|(to, &from)| *to = elements[from]);
            } else {
                let line = output.line::<W>(column).zip(picks);
                line.for_each(|(to, &from)| *to = source.get(column, from));
            }
        }
    } else {
        for (to, &from) in picks.iter().enumerate() {
            match output.size()[1] {
                ..64 => {
                    output.line::<W>(to).zip(source.line(from)).for_each(|(to, from)| *to = from)
                }
                _ => convert(isa, source.rows(from..from + 1), output.rows(to..to + 1)),
            }
        }
    }
}
