//! Copies between grids of any strides, and converts between 16-bit floats and `f32` where the dtypes differ.
#![allow(unsafe_code)]

use bytemuck::Pod;

use super::{
    grid::{Grid, GridMut, with_width},
    moves::{copy_lines, copy_rows, copy_stepped, fill_rows},
    pieces,
    scratch::{Purpose, Scratch},
    transpose,
    transpose::Transposable,
    widen::convert_row,
};
use crate::{
    backends::cpu::simd::{Isa, vectorize_plainly},
    base::{DType, Element, Result},
};

/// Rows shorter than this are not worth a loop each.
const SHORT_ROW: usize = 8;

/// The size of each of the two conversion buffers, in `u64` words.
const TILE: usize = 1024;

/// Reserves this thread's scratch for [`convert`]. Any kernel that converts must call this first.
#[inline]
pub fn reserve_conversion() -> Result<()> {
    Purpose::Conversion.reserve::<u64>(2 * TILE)
}

/// Copies `from` to a grid of the same size. The dtypes must be equal, or one must be a 16-bit float and the other
/// `f32`. A counter may also be copied to `I32`.
pub fn convert(isa: Isa, from: Grid, to: GridMut) {
    let [rows, columns] = to.size();
    assert!(
        from.size() == to.size()
            && (from.dtype() == DType::Bool) == (to.view().dtype() == DType::Bool)
    );
    if let Some(first) = from.counter_start() {
        return match to.view().dtype() {
            DType::I32 => count(isa, first, from.strides(), to, |at| at as i32, i32::wrapping_add),
            _ => count(isa, first, from.strides(), to, |at| at, i64::wrapping_add),
        };
    }
    if rows == 0 || columns == 0 {
        return;
    }
    // SAFETY: only bools are copied to bools.
    let (from, mut to) = (from.as_bits(), unsafe { to.into_bits() });
    if let (Some(from), Some(to)) = (from.as_line(), to.as_line()) {
        return convert_oriented(isa, from, to);
    }
    let [down, across] = to.view().strides().map(isize::unsigned_abs);
    if down < across {
        convert_oriented(isa, from.t(), to.t());
    } else {
        convert_oriented(isa, from, to);
    }
}

/// Returns `grid` itself if its rows are contiguous slices of `T`, and otherwise a copy in `room`.
#[inline]
pub fn in_rows_of<'a, T: Element + Pod>(isa: Isa, grid: Grid<'a>, room: &'a mut [T]) -> Grid<'a> {
    if grid.has_rows_of::<T>() {
        return grid;
    }
    let mut staged = GridMut::dense(room, grid.size());
    convert(isa, grid, staged.reborrow());
    staged.into_view()
}

/// The body of [`convert`], once the grids are oriented so that the smaller stride of `to` runs along its rows.
fn convert_oriented(isa: Isa, from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    if from.dtype() == to.view().dtype() {
        with_width!(from.dtype(), W => copy::<W>(isa, from, to));
    } else if from.has_dense_rows()
        && to.view().has_dense_rows()
        && (rows == 1 || columns >= 4 * SHORT_ROW)
    {
        (0..rows).for_each(|row| convert_row(isa, from.rows(row..row + 1), to.rows(row..row + 1)));
    } else {
        convert_through_scratch(isa, from, to);
    }
}

/// Converts strided data tile by tile. The elements are copied to or from contiguous scratch in their own dtype, and
/// converted there.
fn convert_through_scratch(isa: Isa, from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    let [down, across] = from.strides().map(isize::unsigned_abs);
    let width = columns.min(if down < across { 2 * TILE / rows.min(32) } else { 2 * TILE });
    let mut scratch = Scratch::new(Purpose::Conversion);
    let (before, after) = scratch.get::<u64>(2 * TILE).split_at_mut(TILE);
    for rows in pieces(rows, 2 * TILE / width) {
        for columns in pieces(columns, width) {
            let (corner, size) = ([rows.start, columns.start], [rows.len(), columns.len()]);
            let (mut from, mut to) = (from.part(corner, size), to.part(corner, size));
            if from.flattened().is_none() {
                let mut dense = GridMut::over(before, from.dtype(), size);
                convert(isa, from, dense.reborrow());
                from = dense.into_view();
            }
            let (from, dtype) =
                (from.flattened().expect("the tile is contiguous"), to.view().dtype());
            if let Some(to) = to.flattened() {
                convert_row(isa, from, to);
            } else {
                convert_row(isa, from, GridMut::over(after, dtype, from.size()));
                convert(isa, GridMut::over(after, dtype, size).view(), to);
            }
        }
    }
}

fn copy<W: Transposable>(isa: Isa, mut from: Grid, mut to: GridMut) {
    if to.view().strides()[1] < 0 {
        (from, to) = (from.mirrored(), to.mirrored());
    }
    let [rows, columns] = to.size();
    match from.strides()[1] {
        _ if !to.view().has_dense_rows() => copy_one_by_one::<W>(from, to),
        _ if from.has_dense_rows() => copy_rows(isa, from, to),
        0 => fill_rows(isa, from, to),
        -1 if columns >= SHORT_ROW => vectorize_plainly!(
            isa,
            for (row, from) in from.mirrored().each_row::<W>().enumerate() {
                for (to, &from) in to.row(row).iter_mut().zip(from.iter().rev()) {
                    *to = from;
                }
            }
        ),
        _ if from.t().has_dense_rows() && rows.min(columns) >= W::SIDE.max(4) => {
            transpose::in_tiles::<W>(isa, from.t(), to)
        }
        _ if copy_stepped(isa, from, to.reborrow()) => {}
        _ => copy_one_by_one::<W>(from, to),
    }
}

fn copy_one_by_one<W: Pod>(from: Grid, mut to: GridMut) {
    let [rows, columns] = to.size();
    if columns >= 2 * SHORT_ROW || rows <= columns {
        return copy_lines::<W>(from, to);
    }
    // A band of rows stays in the L1 cache while its columns are copied one after another.
    for band in pieces(rows, 256) {
        copy_lines::<W>(from.rows(band.clone()).t(), to.rows(band).t());
    }
}

#[inline(always)]
fn count<T: Pod>(
    isa: Isa,
    first: i64,
    mut strides: [isize; 2],
    mut to: GridMut,
    narrow: impl Fn(i64) -> T,
    add: impl Fn(T, T) -> T,
) {
    if to.size()[1] < SHORT_ROW {
        (to, strides) = (to.t(), [strides[1], strides[0]]);
    }
    let ([down, across], is_dense) =
        (strides.map(|it| narrow(it as i64)), to.view().has_dense_rows());
    let mut start = narrow(first);
    vectorize_plainly!(
        isa,
        for row in 0..to.size()[0] {
            let mut next = start;
            let mut set = |to: &mut T| (*to, next) = (next, add(next, across));
            if is_dense {
                for to in to.row(row) {
                    set(to)
                }
            } else {
                to.line(row).for_each(set);
            }
            start = add(start, down);
        }
    );
}

/// Sets every byte of a grid of numbers to zero.
pub fn clear(mut grid: GridMut) {
    with_width!(grid.view().dtype(), W => for row in 0..grid.size()[0] {
        match grid.view().has_dense_rows() {
            true => grid.row::<W>(row).fill(0),
            false => grid.line::<W>(row).for_each(|element| *element = 0),
        }
    });
}
