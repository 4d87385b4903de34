//! Copies between grids of any strides, which may widen or narrow on the way.

use bytemuck::Pod;

use super::{
    grid::{Grid, GridMut, with_width},
    pieces::pieces,
    scratch::{Purpose, Scratch},
    transpose,
    transpose::Transposable,
    widen::convert_row,
};
use crate::{
    backends::cpu::simd::{Isa, vectorize_plainly},
    base::{DType, Result},
};

/// Rows shorter than this are not worth a call each.
const SHORT_ROW: usize = 8;

/// The elements that pass through scratch at once.
const TILE: usize = 1024;

/// Any kernel that converts must call this first.
#[inline]
pub fn reserve_conversion() -> Result<()> {
    Purpose::Conversion.reserve::<u64>(2 * TILE)
}

/// Copies `from` to a grid of the same size, whose dtype is the same or, either way round, its lane.
pub fn convert(isa: Isa, from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    assert_eq!(from.size(), to.size());
    if from.dtype() == DType::Bool {
        return to.as_bits(|to| convert(isa, from.as_bits(), to));
    }
    if let Some(first) = from.counter_start() {
        return count(isa, first, from.strides(), to);
    }
    if rows == 0 || columns == 0 {
        return;
    }
    if let (Some(from), Some(to)) = (from.flattened(), to.flattened()) {
        return convert_oriented(isa, from, to);
    }
    let [down, across] = to.view().strides().map(isize::unsigned_abs);
    if columns == 1 || rows > 1 && down < across {
        convert_oriented(isa, from.t(), to.t());
    } else {
        convert_oriented(isa, from, to);
    }
}

/// `to` has its shorter stride along the rows.
fn convert_oriented(isa: Isa, from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    if from.dtype() == to.view().dtype() {
        with_width!(from.dtype(), W => copy::<W>(isa, from, to));
    } else if from.has_dense_rows()
        && to.view().has_dense_rows()
        && (rows == 1 || columns >= SHORT_ROW)
    {
        (0..rows).for_each(|row| convert_row(isa, from.rows(row..row + 1), to.rows(row..row + 1)));
    } else {
        convert_through_scratch(isa, from, to);
    }
}

fn convert_through_scratch(isa: Isa, from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    let width = columns.min(TILE / rows.min(32));
    let mut scratch = Scratch::new(Purpose::Conversion);
    let (before, after) = scratch.get::<u64>(2 * TILE).split_at_mut(TILE);
    for rows in pieces(rows, TILE / width) {
        for columns in pieces(columns, width) {
            let (corner, size) = ([rows.start, columns.start], [rows.len(), columns.len()]);
            let mut before = GridMut::over(before, from.dtype(), size);
            let mut after = GridMut::over(after, to.view().dtype(), size);
            convert(isa, from.part(corner, size), before.reborrow());
            convert(isa, before.view(), after.reborrow());
            convert(isa, after.view(), to.part(corner, size));
        }
    }
}

fn copy<W: Transposable>(isa: Isa, mut from: Grid, mut to: GridMut) {
    if to.view().strides()[1] < 0 {
        (from, to) = (from.mirrored(), to.mirrored());
    }
    let [rows, columns] = to.size();
    let dense_target = to.view().has_dense_rows();
    if dense_target && from.has_dense_rows() && columns >= SHORT_ROW {
        (0..rows).for_each(|row| to.row::<W>(row).copy_from_slice(from.row(row)));
    } else if dense_target && from.strides()[1] == 0 && columns >= SHORT_ROW {
        (0..rows).for_each(|row| to.row::<W>(row).fill(from.get(row, 0)));
    } else if dense_target && from.strides()[1] == -1 && columns >= SHORT_ROW {
        vectorize_plainly!(
            isa,
            for (row, from) in from.mirrored().each_row::<W>().enumerate() {
                for (to, &from) in to.row(row).iter_mut().zip(from.iter().rev()) {
                    *to = from;
                }
            }
        );
    } else if dense_target && from.t().has_dense_rows() && rows.min(columns) >= W::SIDE {
        let [tall, wide] = transpose::whole_squares::<W>(isa, from.t(), to.reborrow());
        copy_one_by_one::<W>(from.columns(wide..columns), to.columns(wide..columns));
        let (corner, size) = ([tall, 0], [rows - tall, wide]);
        copy_one_by_one::<W>(from.part(corner, size), to.part(corner, size));
    } else {
        copy_one_by_one::<W>(from, to);
    }
}

fn copy_one_by_one<W: Pod>(mut from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    if columns < SHORT_ROW && rows > columns {
        (from, to) = (from.t(), to.t());
    }
    for row in 0..from.size()[0] {
        to.line::<W>(row).zip(from.line(row)).for_each(|(to, from)| *to = from);
    }
}

fn count(isa: Isa, first: i64, [down, across]: [isize; 2], mut to: GridMut) {
    for row in 0..to.size()[0] {
        let mut next = first + row as i64 * down as i64;
        let mut set = |to: &mut i64| (*to, next) = (next, next.wrapping_add(across as i64));
        if to.view().has_dense_rows() {
            vectorize_plainly!(
                isa,
                for to in to.row(row) {
                    set(to)
                }
            );
        } else {
            to.line(row).for_each(set);
        }
    }
}

/// Sets every byte of a grid of numbers to zero.
pub fn clear(mut grid: GridMut) {
    with_width!(grid.view().dtype(), W => for row in 0..grid.size()[0] {
        grid.line::<W>(row).for_each(|element| *element = 0);
    });
}
