//! Grids: the strided matrix views through which the CPU kernels access memory.
//!
//! A grid accesses only its own elements, never the gaps between them, and checks every index. Elements can be viewed
//! as any `Pod` type of their size. Bools are written only through [`GridMut::as_bits`], which leaves each of them 0 or
//! 1.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, slice};

use bytemuck::Pod;

use crate::{
    base::{DType, Element},
    memory::List,
    table::{Input, Output},
};

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    /// The address of the first element. A counter (an `arange` with no memory behind it) stores its first value here.
    start: *mut u8,
    dtype: DType,
    is_counter: bool,
    size: [usize; 2],
    strides: [isize; 2],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a `Grid` is a shared borrow of plain elements.
unsafe impl Send for Grid<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Grid<'_> {}

/// A grid with exclusive access to its elements. No two of its positions refer to the same element.
pub struct GridMut<'a>(Grid<'a>, PhantomData<&'a mut [u8]>);

impl<'a> Grid<'a> {
    /// Matrix number `index` of an operand of rank 2 or more. The leading axes are counted in row-major order.
    #[inline]
    pub fn plane(input: &'a Input, mut index: usize) -> Grid<'a> {
        let (shape, strides) = (input.shape(), input.strides());
        let leading = shape.len() - 2;
        let mut offset = input.offset() as isize;
        for axis in (0..leading).rev() {
            let (rest, at) = if index < shape[axis] {
                (0, index)
            } else {
                (index / shape[axis], index % shape[axis])
            };
            (offset, index) = (offset + at as isize * strides[axis], rest);
        }
        let size = [shape[leading], shape[leading + 1]];
        Grid::within(input, offset, size, [strides[leading], strides[leading + 1]])
    }

    /// Like [`Grid::plane`], for any rank. A contiguous operand or a vector becomes a single row.
    #[inline]
    pub fn plane_or_row(input: &'a Input, index: usize) -> Grid<'a> {
        match (&input.shape()[..], input.strides()) {
            _ if input.layout().is_dense() => Grid::flat(input),
            (&[len], &[step]) => Grid::within(input, input.offset() as isize, [1, len], [0, step]),
            _ => Grid::plane(input, index),
        }
    }

    /// Views a matrix as it is, and a vector as a single column.
    #[inline]
    pub fn by_first_axis(input: &'a Input) -> Grid<'a> {
        if input.shape().len() == 1 {
            Grid::plane_or_row(input, 0).t()
        } else {
            Grid::plane(input, 0)
        }
    }

    /// Views an operand without gaps as one row, in memory order.
    #[inline]
    fn flat(input: &'a Input) -> Grid<'a> {
        Grid::within(input, input.offset() as isize, [1, input.len()], [input.len() as isize, 1])
    }

    #[inline]
    fn within(input: &Input, offset: isize, size: [usize; 2], strides: [isize; 2]) -> Grid<'a> {
        let (dtype, is_counter) = (input.dtype(), input.is_counter());
        let buffer = match input.host_start() {
            Some(start) => start.as_ptr(),
            None if is_counter => std::ptr::null_mut(),
            None => panic!("the cpu table was given an operand that is not on the host"),
        };
        let start = buffer.wrapping_offset(offset.wrapping_mul(unit(dtype, is_counter)));
        Grid { start, dtype, is_counter, size, strides, borrow: PhantomData }
    }

    /// A counter with the values `0..len`, as one row.
    pub fn counter(len: usize) -> Grid<'a> {
        let (start, dtype) = (std::ptr::null_mut(), DType::I64);
        Grid {
            start,
            dtype,
            is_counter: true,
            size: [1, len],
            strides: [0, 1],
            borrow: PhantomData,
        }
    }

    /// A row-major grid over the start of `values`.
    #[inline]
    pub fn dense<T: Element>(values: &'a [T], size: [usize; 2]) -> Grid<'a> {
        Grid::over(values.as_ptr().cast_mut().cast(), size_of_val(values), T::DTYPE, size)
    }

    #[inline]
    fn over(start: *mut u8, bytes: usize, dtype: DType, size: [usize; 2]) -> Grid<'a> {
        let needed = size[0].checked_mul(size[1]).and_then(|len| len.checked_mul(dtype.size()));
        assert!(
            needed.is_some_and(|needed| needed <= bytes) && start.addr() & (dtype.size() - 1) == 0
        );
        Grid {
            start,
            dtype,
            is_counter: false,
            size,
            strides: [size[1] as isize, 1],
            borrow: PhantomData,
        }
    }

    #[inline]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Rows, then columns.
    #[inline]
    pub fn size(self) -> [usize; 2] {
        self.size
    }

    #[inline]
    pub fn strides(self) -> [isize; 2] {
        self.strides
    }

    /// The address of the first element, or `None` for a counter.
    #[inline]
    pub fn start(self) -> Option<*mut u8> {
        (!self.is_counter).then_some(self.start)
    }

    /// An address that identifies this part of an operand, even for a counter.
    #[inline]
    pub fn address(self) -> *mut u8 {
        self.start
    }

    /// The value of a counter's first element.
    #[inline]
    pub fn counter_start(self) -> Option<i64> {
        self.is_counter.then_some(self.start.addr() as i64)
    }

    /// Whether each row is contiguous in memory.
    #[inline]
    pub fn has_dense_rows(self) -> bool {
        (self.strides[1] == 1 || self.size[1] <= 1) && !self.is_counter
    }

    /// Whether the grid is transposed: the step between rows is nonzero, and smaller than the step between columns.
    #[inline]
    pub fn is_crossed(self) -> bool {
        let [down, across] = self.strides.map(isize::unsigned_abs);
        self.size[0] > 1 && (1..across).contains(&down)
    }

    /// Whether each row is contiguous and has the dtype of `T`.
    #[inline]
    pub fn has_rows_of<T: Element>(self) -> bool {
        self.dtype == T::DTYPE && self.has_dense_rows()
    }

    /// All elements as one row, if they are row-major and contiguous.
    #[inline]
    pub fn flattened(self) -> Option<Grid<'a>> {
        let [rows, columns] = self.size;
        let dense = self.has_dense_rows() && (rows <= 1 || self.strides[0] == columns as isize);
        dense.then_some(Grid { size: [1, rows * columns], strides: [0, 1], ..self })
    }

    /// All elements as one row, if a single stride steps through them in row-major order.
    #[inline]
    pub fn as_line(self) -> Option<Grid<'a>> {
        let ([rows, columns], [down, across]) = (self.size, self.strides);
        let step = if columns == 1 { down } else { across };
        (rows == 1 || down == step * columns as isize).then_some(Grid {
            size: [1, rows * columns],
            strides: [0, step],
            ..self
        })
    }

    /// Reshapes a contiguous grid to `size`.
    #[inline]
    pub fn reshaped(self, size: [usize; 2]) -> Grid<'a> {
        assert!(
            self.flattened().is_some_and(|flat| size[0].checked_mul(size[1]) == Some(flat.size[1]))
        );
        Grid { size, strides: [size[1] as isize, 1], ..self }
    }

    /// Splits a single row into `rows` consecutive rows of equal length.
    #[inline]
    pub fn folded(self, rows: usize) -> Grid<'a> {
        let ([1, len], step) = (self.size, self.strides[1]) else {
            panic!("only a grid of one row can be folded")
        };
        Grid { size: [rows, len / rows], strides: [step * (len / rows) as isize, step], ..self }
    }

    /// A grid of `rows` rows, each of which is this grid's first row.
    #[inline]
    pub fn stacked(self, rows: usize) -> Grid<'a> {
        Grid { size: [rows, self.size[1]], strides: [0, self.strides[1]], ..self.rows(0..1) }
    }

    /// Broadcasts the first element to `size`.
    #[inline]
    pub fn repeated(self, size: [usize; 2]) -> Grid<'a> {
        Grid { size, strides: [0; 2], ..self.part([0; 2], [1; 2]) }
    }

    /// This grid, with bools viewed as `u8`s.
    #[inline]
    pub fn as_bits(self) -> Grid<'a> {
        Grid { dtype: if self.dtype == DType::Bool { DType::U8 } else { self.dtype }, ..self }
    }

    #[inline]
    pub fn t(self) -> Grid<'a> {
        Grid {
            size: [self.size[1], self.size[0]],
            strides: [self.strides[1], self.strides[0]],
            ..self
        }
    }

    /// This grid with its columns in reverse order.
    #[inline]
    pub fn mirrored(self) -> Grid<'a> {
        let last = self.columns(self.size[1].saturating_sub(1)..self.size[1]);
        Grid { start: last.start, strides: [self.strides[0], -self.strides[1]], ..self }
    }

    /// The part of this size whose first element is at `corner`.
    #[inline]
    pub fn part(self, corner: [usize; 2], size: [usize; 2]) -> Grid<'a> {
        let fits = |axis: usize| {
            corner[axis] <= self.size[axis] && size[axis] <= self.size[axis] - corner[axis]
        };
        assert!(fits(0) && fits(1));
        let offset = corner[0] as isize * self.strides[0] + corner[1] as isize * self.strides[1];
        let start = self.start.wrapping_offset(offset * unit(self.dtype, self.is_counter));
        Grid { start, size, ..self }
    }

    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Grid<'a> {
        self.part([rows.start, 0], [rows.len(), self.size[1]])
    }

    #[inline]
    pub fn columns(self, columns: Range<usize>) -> Grid<'a> {
        self.part([0, columns.start], [self.size[0], columns.len()])
    }

    /// One row as a slice. The rows must be contiguous.
    #[inline(always)]
    pub fn row<T: Pod>(self, row: usize) -> &'a [T] {
        assert!(self.has_dense_rows());
        // SAFETY: the row's elements are contiguous, and this grid borrows them.
        unsafe { slice::from_raw_parts(self.row_start(row), self.size[1]) }
    }

    #[inline]
    pub fn bytes_of_row(self, row: usize) -> &'a [u8] {
        with_width!(self.dtype, W => bytemuck::cast_slice(self.row::<W>(row)))
    }

    /// Iterates over the rows as slices. The rows must be contiguous.
    #[inline(always)]
    pub fn each_row<T: Pod>(self) -> impl Iterator<Item = &'a [T]> {
        assert!(self.has_dense_rows() && size_of::<T>() == self.dtype.size());
        (0..self.size[0] as isize).map(move |row| {
            // SAFETY: as in `row`.
            unsafe {
                slice::from_raw_parts(
                    self.start.cast::<T>().offset(row * self.strides[0]),
                    self.size[1],
                )
            }
        })
    }

    /// Iterates over the elements of a row, which may have any stride.
    #[inline(always)]
    pub fn line<T: Pod>(self, row: usize) -> impl ExactSizeIterator<Item = T> + use<'a, T> {
        let start = self.row_start::<T>(row);
        // SAFETY: each column is within the row, which this grid borrows.
        (0..self.size[1])
            .map(move |column| unsafe { start.offset(column as isize * self.strides[1]).read() })
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, row: usize, column: usize) -> T {
        assert!(column < self.size[1]);
        // SAFETY: the column is within the row, which this grid borrows.
        unsafe { self.row_start::<T>(row).offset(column as isize * self.strides[1]).read() }
    }

    #[inline(always)]
    fn row_start<T>(self, row: usize) -> *mut T {
        assert!(row < self.size[0] && size_of::<T>() == self.dtype.size() && !self.is_counter);
        self.start.cast::<T>().wrapping_offset(row as isize * self.strides[0])
    }
}

impl<'a> GridMut<'a> {
    /// As [`Grid::plane`], then [`Grid::part`].
    ///
    /// # Safety
    ///
    /// Nothing else may use these elements during `'a`.
    #[inline]
    pub unsafe fn claim(
        output: &'a Output,
        plane: usize,
        corner: [usize; 2],
        size: [usize; 2],
    ) -> GridMut<'a> {
        GridMut(Grid::plane(output, plane).part(corner, size), PhantomData)
    }

    /// The grid of an output of rank 2.
    #[inline]
    pub fn matrix(output: &'a mut Output) -> GridMut<'a> {
        GridMut(Grid::plane(output, 0), PhantomData)
    }

    /// As [`Grid::plane_or_row`].
    #[inline]
    pub fn plane_or_row(output: &'a mut Output, index: usize) -> GridMut<'a> {
        GridMut(Grid::plane_or_row(output, index), PhantomData)
    }

    /// As [`Grid::by_first_axis`].
    #[inline]
    pub fn by_first_axis(output: &'a mut Output) -> GridMut<'a> {
        GridMut(Grid::by_first_axis(output), PhantomData)
    }

    /// Views each operand as one row, if all have the same memory order and no gaps.
    #[inline]
    pub fn flat(
        outputs: &'a mut [Output],
        inputs: &'a [Input],
    ) -> Option<(List<GridMut<'a>>, impl Iterator<Item = Grid<'a>>)> {
        let (output, outputs) = (&outputs[0], &*outputs);
        let (shape, strides) = (output.shape(), output.strides());
        let axes = || (0..shape.len()).filter(|&axis| shape[axis] != 1);
        // An output never overlaps itself, so it has no gaps if its span in memory equals its length.
        let span = axes().try_fold(1, |span, axis| {
            Some(span + (shape[axis].checked_sub(1)?) * usize::try_from(strides[axis]).ok()?)
        });
        let lies_alike = |input: &Input| {
            input.shape() == shape && axes().all(|axis| input.strides()[axis] == strides[axis])
        };
        let applies = span == Some(output.len())
            && inputs.iter().all(lies_alike)
            && outputs[1..].iter().all(|it| lies_alike(it));
        let outputs = outputs.iter().map(|output| GridMut(Grid::flat(output), PhantomData));
        applies.then(|| (outputs.collect(), inputs.iter().map(Grid::flat)))
    }

    /// A row-major grid over the start of `values`.
    #[inline]
    pub fn dense<T: Element + Pod>(values: &'a mut [T], size: [usize; 2]) -> GridMut<'a> {
        GridMut::over(values, T::DTYPE, size)
    }

    /// A row-major grid of `dtype` over the start of `memory`, whatever the type `T` is.
    #[inline]
    pub fn over<T: Pod>(memory: &'a mut [T], dtype: DType, size: [usize; 2]) -> GridMut<'a> {
        GridMut(
            Grid::over(memory.as_mut_ptr().cast(), size_of_val(memory), dtype, size),
            PhantomData,
        )
    }

    #[inline]
    pub fn view(&self) -> Grid<'_> {
        self.0
    }

    #[inline]
    pub fn into_view(self) -> Grid<'a> {
        self.0
    }

    #[inline]
    pub fn size(&self) -> [usize; 2] {
        self.0.size
    }

    #[inline]
    pub fn reborrow(&mut self) -> GridMut<'_> {
        GridMut(self.0, PhantomData)
    }

    #[inline]
    pub fn flattened(&mut self) -> Option<GridMut<'_>> {
        self.0.flattened().map(|grid| GridMut(grid, PhantomData))
    }

    /// The main diagonal, as one row.
    pub fn diagonal(self) -> GridMut<'a> {
        let ([rows, columns], [down, across]) = (self.0.size, self.0.strides);
        GridMut(
            Grid { size: [1, rows.min(columns)], strides: [0, down + across], ..self.0 },
            PhantomData,
        )
    }

    /// As [`Grid::reshaped`].
    #[inline]
    pub fn reshaped(self, size: [usize; 2]) -> GridMut<'a> {
        GridMut(self.0.reshaped(size), PhantomData)
    }

    /// As [`Grid::folded`].
    #[inline]
    pub fn folded(self, rows: usize) -> GridMut<'a> {
        GridMut(self.0.folded(rows), PhantomData)
    }

    #[inline]
    pub fn as_line(&mut self) -> Option<GridMut<'_>> {
        self.0.as_line().map(|grid| GridMut(grid, PhantomData))
    }

    #[inline]
    pub fn t(self) -> GridMut<'a> {
        GridMut(self.0.t(), PhantomData)
    }

    #[inline]
    pub fn mirrored(self) -> GridMut<'a> {
        GridMut(self.0.mirrored(), PhantomData)
    }

    #[inline]
    pub fn part(&mut self, corner: [usize; 2], size: [usize; 2]) -> GridMut<'_> {
        GridMut(self.0.part(corner, size), PhantomData)
    }

    #[inline]
    pub fn rows(&mut self, rows: Range<usize>) -> GridMut<'_> {
        GridMut(self.0.rows(rows), PhantomData)
    }

    #[inline]
    pub fn columns(&mut self, columns: Range<usize>) -> GridMut<'_> {
        GridMut(self.0.columns(columns), PhantomData)
    }

    /// Splits the grid into parts of at most `height` rows, which may go to different threads.
    #[inline]
    pub fn bands(self, height: usize) -> impl Iterator<Item = GridMut<'a>> {
        super::pieces(self.0.size[0], height)
            .map(move |rows| GridMut(self.0.rows(rows), PhantomData))
    }

    /// Like [`GridMut::bands`], for parts of at most `width` columns.
    #[inline]
    pub fn strips(self, width: usize) -> impl Iterator<Item = GridMut<'a>> {
        self.t().bands(width).map(GridMut::t)
    }

    /// This grid, with bools viewed as `u8`s.
    ///
    /// # Safety
    ///
    /// The caller must leave each bool 0 or 1.
    #[inline]
    pub unsafe fn into_bits(self) -> GridMut<'a> {
        GridMut(self.0.as_bits(), PhantomData)
    }

    /// Calls `write` with this grid, with bools viewed as `u8`s. Afterwards, any nonzero bool is set to 1.
    #[inline(always)]
    pub fn as_bits(&mut self, write: impl FnOnce(GridMut)) {
        /// Sets each nonzero byte to 1 when dropped, so the bools are valid even if `write` panics.
        struct MakeValid<'a>(GridMut<'a>);

        impl Drop for MakeValid<'_> {
            #[inline(never)]
            fn drop(&mut self) {
                let whole = self.0.0.flattened().unwrap_or(self.0.0);
                let grid =
                    GridMut(if whole.has_dense_rows() { whole } else { whole.t() }, PhantomData);
                let (mut grid, valid) = (grid, |byte: &mut u8| *byte = 1.min(*byte));
                for row in 0..grid.size()[0] {
                    match grid.0.has_dense_rows() {
                        true => grid.row(row).iter_mut().for_each(valid),
                        false => grid.line(row).for_each(valid),
                    }
                }
            }
        }

        let bits = || GridMut(self.0.as_bits(), PhantomData);
        let _bools = (self.0.dtype == DType::Bool).then(|| MakeValid(bits()));
        write(bits());
    }

    #[inline(always)]
    pub fn row<T: Pod>(&mut self, row: usize) -> &mut [T] {
        assert!(self.0.has_dense_rows() && self.0.dtype != DType::Bool);
        // SAFETY: the row's elements are contiguous, and `&mut self` has exclusive access to them.
        unsafe { slice::from_raw_parts_mut(self.0.row_start(row), self.0.size[1]) }
    }

    #[inline(always)]
    pub fn at<T: Pod>(&mut self, row: usize, column: usize) -> &mut T {
        assert!(column < self.0.size[1] && self.0.dtype != DType::Bool);
        // SAFETY: the column is within the row, to which `&mut self` has sole access.
        unsafe { &mut *self.0.row_start::<T>(row).offset(column as isize * self.0.strides[1]) }
    }

    #[inline(always)]
    pub fn line<T: Pod>(&mut self, row: usize) -> impl ExactSizeIterator<Item = &mut T> {
        assert!(self.0.dtype != DType::Bool);
        let (start, stride) = (self.0.row_start::<T>(row), self.0.strides[1]);
        // SAFETY: each column is a different element of the row, to which `&mut self` has exclusive access.
        (0..self.0.size[1])
            .map(move |column| unsafe { &mut *start.offset(column as isize * stride) })
    }
}

/// The change of address for a stride of 1: the element size, or 1 for a counter.
#[inline]
fn unit(dtype: DType, is_counter: bool) -> isize {
    if is_counter { 1 } else { dtype.size() as isize }
}

/// Evaluates the body with `$W` naming the unsigned integer as wide as a dtype.
macro_rules! with_width {
    ($dtype:expr, $W:ident => $body:expr) => {
        with_width!(@match $dtype, $W, $body; 1: u8, 2: u16, 4: u32, 8: u64)
    };
    (@match $dtype:expr, $W:ident, $body:expr; $($size:literal: $type:ty),*) => {
        match $dtype.size() {
            $($size => {
                type $W = $type;
                $body
            })*
            size => unreachable!("no dtype has {size} bytes"),
        }
    };
}

pub(crate) use with_width;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "DType::Bool")]
    fn bools_cannot_be_written_as_bytes() {
        GridMut::over(&mut [0u8; 2], DType::Bool, [1, 2]).row::<u8>(0)[0] = 2;
    }

    #[test]
    fn bools_that_are_written_as_bits_end_as_0_or_1() {
        let mut bytes = [1u8; 3];
        GridMut::over(&mut bytes, DType::Bool, [1, 3])
            .as_bits(|mut grid| grid.row::<u8>(0).copy_from_slice(&[0, 1, 200]));
        assert_eq!(bytes, [0, 1, 1]);
    }
}
