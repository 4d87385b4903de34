//! Kernels whose results are largely zeros: `eye`, `one_hot`, and the upper or lower triangle of a matrix.

use std::ops::Range;

use bytemuck::Pod;

use super::{BLOCK, CHUNK, Resolver};
use crate::{
    backends::cpu::{
        Cpu, eval,
        memory::{Grid, GridMut, MergedAxis, arrange, arrange_mut, convert, merge, with_width},
        threads::Tiling,
    },
    base::{Bounds, Result},
    expr::op::{Eye, OneHot, Triangle},
    table::Call,
};

pub fn eye(cpu: &Cpu, _: &Eye, call: Call) -> Result<()> {
    let ([], mut output) = call.operands();
    eval::clear(cpu, output.reborrow())?;
    let (dtype, output) = (output.dtype(), GridMut::matrix(&mut output));
    let (mut one, diagonal) = ([dtype.bits_of_one()], output.diagonal());
    convert(
        cpu.isa,
        GridMut::over(&mut one, dtype, [1, 1]).view().repeated(diagonal.size()),
        diagonal,
    );
    Ok(())
}

pub fn one_hot(cpu: &Cpu, _: &OneHot, call: Call) -> Result<()> {
    let ([labels], mut output) = call.operands();
    fn set<W: Pod>(labels: &[usize], one: u64, mut output: GridMut) {
        let one: W = bytemuck::cast_slice(&[one])[0];
        labels.iter().enumerate().for_each(|(row, &label)| *output.at(row, label) = one);
    }
    Resolver::reserve(false)?;
    let (dtype, last) = (output.dtype(), labels.shape().len());
    let mut groups = merge(0..last, labels.shape(), [labels, &output].into_iter());
    if groups.is_empty() {
        groups.push(MergedAxis::default());
    }
    groups.push(MergedAxis::default());
    let labels = arrange(labels, &groups);
    *groups.last_mut().expect("a group was just pushed") = MergedAxis::single(last);
    let mut output = arrange_mut(&mut output, &groups);
    let (classes, set) = (output.shape()[groups.len() - 1], with_width!(dtype, W => set::<W>));
    // Long rows are cleared up front, which can use non-temporal stores. Short rows are cleared block by block, just
    // before their ones are set.
    let is_cleared = classes * dtype.size() >= 1024;
    if is_cleared {
        eval::clear(cpu, output.reborrow())?;
    }
    let tiling = Tiling::new(output.shape(), [CHUNK.min(16 * BLOCK / classes), classes]);
    cpu.for_each_block(&mut output, &tiling, 8 * labels.len(), &|blocks| {
        let (mut resolver, mut zero) =
            (Resolver::new(cpu.isa, Bounds::Check, classes, false), [0u64]);
        for (block, mut output) in blocks {
            if !is_cleared {
                convert(
                    cpu.isa,
                    GridMut::over(&mut zero, dtype, [1, 1]).view().repeated(block.size),
                    output.reborrow(),
                );
            }
            let labels = resolver.resolve(Grid::plane(&labels, block.plane).rows(block.rows()));
            output.as_bits(|output| set(labels, dtype.bits_of_one(), output));
        }
    });
    Ok(())
}

pub fn triangle(cpu: &Cpu, &Triangle { offset, keeps_upper }: &Triangle, call: Call) -> Result<()> {
    let ([input], mut output) = call.operands();
    let [rows, columns] = Grid::plane(input, 0).size();
    let (tiling, dtype) =
        (Tiling::new(input.shape(), [(4 * BLOCK / columns).max(16), columns]), output.dtype());
    // `border(row)` is the first column of the upper part in that row. `past(column)` is the first row whose border
    // lies beyond that column.
    let border = |row: usize| {
        (row as isize + offset + isize::from(!keeps_upper)).clamp(0, columns as isize) as usize
    };
    let past = |column: usize| {
        (column as isize + isize::from(keeps_upper) - offset).clamp(0, rows as isize) as usize
    };
    cpu.for_each_block(&mut output, &tiling, input.len() * dtype.size() / 8, &|blocks| {
        let mut zero = [0u64];
        let zero = GridMut::over(&mut zero, dtype, [1, 1]).into_view();
        for (block, mut output) in blocks {
            let (input, Range { start, end }) = (Grid::plane(input, block.plane).rows(block.rows()), block.rows());
            let [left, right] = [border(start), border(end - 1)];
            let [top, bottom] = [past(0), past(columns - 1)].map(|row| row.clamp(start, end) - start);
            // Rows and columns that the diagonal does not cross are all zeros, or all kept.
            let (kept, zeros) = match keeps_upper {
                true => ([0..bottom, left..columns], [[bottom..end - start, 0..columns], [0..bottom, 0..left]]),
                false => ([top..end - start, 0..right], [[0..top, 0..columns], [top..end - start, right..columns]]),
            };
            let place = |[rows, columns]: [Range<usize>; 2]| ([rows.start, columns.start], [rows.len(), columns.len()]);
            for (corner, size) in zeros.map(place) {
                convert(cpu.isa, zero.repeated(size), output.part(corner, size));
            }
            let (corner, size) = place(kept);
            convert(cpu.isa, input.part(corner, size), output.part(corner, size));
            let mut crossed = output.part([top, left], [bottom - top, right - left]);
            crossed.as_bits(|mut crossed| with_width!(dtype, W => for row in 0..bottom - top {
                let (border, width) = (border(start + top + row) - left, right - left);
                let mut zeros = crossed.columns(if keeps_upper { 0..border } else { border..width });
                match zeros.view().has_dense_rows() {
                    true => zeros.row::<W>(row).fill(0),
                    false => zeros.line::<W>(row).for_each(|element| *element = 0),
                }
            }));
        }
    });
    Ok(())
}
