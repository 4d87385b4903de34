use bytemuck::Pod;

use super::{BLOCK, Resolved, by_rows, columns_of, goes_by_columns};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, arrange, arrange_mut, with_width},
        threads::Tiling,
    },
    base::Result,
    kernels::Gather,
};

pub fn gather(cpu: &Cpu, Gather { bounds, index, source, mut output }: Gather) -> Result<()> {
    let rows = Resolved::rows(cpu, &index, bounds, source.shape()[0])?;
    let groups = by_rows(&source, &output);
    let (source, mut output) = (arrange(&source, &groups), arrange_mut(&mut output, &groups));
    let by_columns = goes_by_columns(&source);
    let (tiling, cost) = match by_columns {
        true => {
            (Tiling::new(output.shape(), [BLOCK, (BLOCK / rows.len()).max(8)]), 2 * output.len())
        }
        false => (Tiling::by_length(output.shape(), BLOCK), output.len() / 2 + 8 * rows.len()),
    };
    cpu.for_each_block(&mut output, &tiling, cost, &|blocks| {
        for (block, mut output) in blocks {
            let (source, rows) = (columns_of(&source, block), &rows[block.corner[0]..][..block.size[0]]);
            let copy = with_width!(source.dtype(), W => if by_columns { copy_columns::<W> } else { copy_rows::<W> });
            output.as_bits(|output| copy(source, rows, output));
        }
    });
    Ok(())
}

fn copy_rows<W: Pod>(source: Grid, rows: &[usize], mut output: GridMut) {
    let as_slices = source.has_dense_rows() && output.view().has_dense_rows();
    for (to, &from) in rows.iter().enumerate() {
        match as_slices {
            true => output.row::<W>(to).copy_from_slice(source.row(from)),
            false => output.line::<W>(to).zip(source.line(from)).for_each(|(to, from)| *to = from),
        }
    }
}

fn copy_columns<W: Pod>(source: Grid, rows: &[usize], output: GridMut) {
    let (source, mut output) = (source.t(), output.t());
    for column in 0..source.size()[0] {
        if source.has_dense_rows() && output.view().has_dense_rows() {
            let elements = source.row::<W>(column);
            output.row(column).iter_mut().zip(rows).for_each(|(to, &from)| *to = elements[from]);
        } else {
            output
                .line::<W>(column)
                .zip(rows)
                .for_each(|(to, &from)| *to = source.get(column, from));
        }
    }
}
