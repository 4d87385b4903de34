//! Kernel operands, and the axis sets that a kernel iterates over.
//!
//! An *axis set* (`Axes`) is a list of axes that a kernel addresses with one flat row-major index.

use smallvec::SmallVec;

use super::{driver::own, memory::Buffer};
use crate::{
    base::{DType, Dims, Result, ensure, sort_positions_by_key},
    table::Input,
};

#[derive(Clone)]
pub struct Operand<'a> {
    /// `None` for the counter of a `range`, which has no memory.
    pub buffer: Option<&'a Buffer>,
    pub dtype: DType,
    pub offset: usize,
    /// The operand is broadcast along any axis beyond the end of this list.
    pub strides: Dims<isize>,
}

pub type Operands<'a> = SmallVec<[Operand<'a>; 5]>;

impl<'a> Operand<'a> {
    pub fn of(input: &'a Input) -> Result<Operand<'a>> {
        let buffer = input.device_buffer().map(|buffer| own(buffer)).transpose()?;
        ensure!(buffer.is_some() || input.is_counter(), Device, "an operand is not on the device");
        // Check the size, because a user's kernel table may have allocated the buffer.
        let end = input.layout().end().saturating_mul(input.dtype().size());
        ensure!(
            buffer.is_none_or(|it: &Buffer| end <= it.capacity()),
            Device,
            "a buffer is smaller than its operand"
        );
        let strides = Dims::from_slice(input.strides());
        Ok(Operand { buffer, dtype: input.dtype(), offset: input.offset(), strides })
    }

    pub fn all(first: &'a Input, others: &'a [Input]) -> Result<Operands<'a>> {
        [first].into_iter().chain(others).map(Operand::of).collect()
    }

    /// A row-major operand that starts at the beginning of `buffer`.
    pub fn dense(buffer: &'a Buffer, dtype: DType, shape: &[usize]) -> Operand<'a> {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        Operand {
            buffer: Some(buffer),
            dtype,
            offset: 0,
            strides: (0..shape.len()).map(stride).collect(),
        }
    }

    pub fn stride(&self, axis: usize) -> isize {
        self.strides.get(axis).copied().unwrap_or(0)
    }

    pub fn with_strides(&self, strides: &[isize]) -> Operand<'a> {
        Operand { strides: Dims::from_slice(strides), ..*self }
    }

    /// The part of the operand that starts at `position` along `axis`.
    pub fn from(&self, axis: usize, position: usize) -> Operand<'a> {
        let offset = self.offset.wrapping_add_signed(position as isize * self.stride(axis));
        Operand { offset, ..self.clone() }
    }

    /// The operand with its last two axes swapped.
    pub fn t(mut self) -> Operand<'a> {
        let rank = self.strides.len();
        self.strides.swap(rank - 2, rank - 1);
        self
    }

    /// Reinterprets the elements as unsigned integers of the same size, for kernels that only move them.
    pub fn into_bits(self) -> Operand<'a> {
        let by_size = [DType::U8, DType::U16, DType::U32, DType::U64];
        Operand { dtype: by_size[self.dtype.size().ilog2() as usize], ..self }
    }
}

#[derive(Clone)]
pub struct Axis {
    pub extent: usize,
    /// The stride of each operand along this axis.
    pub strides: SmallVec<[isize; 5]>,
}

impl Axis {
    pub fn of(operands: &[Operand], axis: usize, extent: usize) -> Axis {
        Axis { extent, strides: operands.iter().map(|it| it.stride(axis)).collect() }
    }

    /// The absolute stride of an operand along this axis, or `usize::MAX` if it is broadcast or the axis has at most
    /// one element.
    pub fn distance(&self, operand: usize) -> usize {
        match self.strides[operand].unsigned_abs() {
            distance if distance > 0 && self.extent > 1 => distance,
            _ => usize::MAX,
        }
    }
}

/// An axis set, with the outermost axis first.
#[derive(Clone, Default)]
pub struct Axes(pub SmallVec<[Axis; 3]>);

impl Axes {
    /// Takes `axes` in the given order, and merges adjacent axes wherever the strides of all operands allow it.
    pub fn of(
        operands: &[Operand],
        shape: &[usize],
        axes: impl IntoIterator<Item = usize>,
    ) -> Axes {
        let mut merged = Axes::default();
        for axis in axes.into_iter().filter(|&axis| shape[axis] != 1) {
            let axis = Axis::of(operands, axis, shape[axis]);
            let spans = axis.strides.iter().map(|stride| stride.wrapping_mul(axis.extent as isize));
            match merged.0.last_mut() {
                Some(outer) if spans.eq(outer.strides.iter().copied()) => {
                    *outer = Axis { extent: outer.extent * axis.extent, ..axis };
                }
                _ => merged.0.push(axis),
            }
        }
        merged
    }

    /// Like [`Axes::of`], but sorts the axes into the memory order of operand `leader`.
    pub fn following(
        operands: &[Operand],
        leader: usize,
        shape: &[usize],
        axes: impl Iterator<Item = usize>,
    ) -> Axes {
        let mut axes: Dims<usize> = axes.collect();
        sort_positions_by_key(&mut axes, |axis| !operands[leader].strides[axis].unsigned_abs());
        Axes::of(operands, shape, axes)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.extent).product()
    }

    /// The offset of an operand's element from its first element, at a row-major `index` into this set.
    pub fn place(&self, operand: usize, mut index: usize) -> isize {
        let along = |axis: &Axis| {
            let position = index % axis.extent;
            index /= axis.extent;
            position as isize * axis.strides[operand]
        };
        self.0.iter().rev().map(along).sum()
    }

    /// Removes and returns the innermost axis, or returns an axis of size 1 if the set is empty.
    pub fn pop(&mut self, operands: usize) -> Axis {
        self.0
            .pop()
            .unwrap_or_else(|| Axis { extent: 1, strides: SmallVec::from_elem(0, operands) })
    }

    /// [`Axis::distance`] along the innermost axis.
    pub fn distance(&self, operand: usize) -> usize {
        self.0.last().map_or(usize::MAX, |axis| axis.distance(operand))
    }
}

impl From<Axis> for Axes {
    fn from(axis: Axis) -> Axes {
        Axes(SmallVec::from_iter([axis]))
    }
}
