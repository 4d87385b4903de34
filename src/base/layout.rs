//! [`Layout`]: the shape, strides and offset of an array, and the view operations on them.

use std::ops::{Range, RangeBounds};

use super::{Dims, Result, Shape, ensure, error, shape::dims_from, sort_positions_by_key};

/// The shape, strides and offset that locate an array's elements in a buffer. Strides and offset count elements, not
/// bytes.
///
/// Memory safety rests on two invariants: a derived layout reaches only elements that its parent reaches, and only
/// [`Layout::broadcast`] makes two indices reach the same element.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    shape: Shape,
    strides: Dims<isize>,
    offset: usize,
    len: usize,
    dense: bool,
}

impl Layout {
    /// A contiguous row-major layout at offset 0.
    #[inline]
    pub fn dense(shape: Shape) -> Result<Layout> {
        let len = shape.count()?;
        Ok(Layout::row_major(shape, len))
    }

    /// Like [`Layout::dense`], but checks that the shape has exactly `len` elements.
    pub fn over(shape: Shape, len: usize) -> Result<Layout> {
        let count = shape.count()?;
        ensure!(count == len, Shape, "{shape} has {count} elements, but the data has {len}");
        Ok(Layout::row_major(shape, len))
    }

    #[inline]
    fn row_major(shape: Shape, len: usize) -> Layout {
        let mut strides = Dims::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Layout { shape, strides, offset: 0, len, dense: true }
    }

    #[inline]
    pub fn vector(len: usize) -> Layout {
        Layout { shape: [len].into(), strides: dims_from(&[1]), offset: 0, len, dense: true }
    }

    /// The layout of an `ndarray` array, with positions counted from its lowest-addressed element.
    #[cfg(feature = "ndarray")]
    pub fn foreign(shape: &[usize], strides: &[isize]) -> Layout {
        // An axis of size 1 or an empty array may have any stride, so keep that stride out of all arithmetic.
        let is_empty = shape.contains(&0);
        let taken = |(&extent, &stride)| if extent == 1 || is_empty { 0 } else { stride };
        let strides: Dims<isize> = shape.iter().zip(strides).map(taken).collect();
        let backwards = shape.iter().zip(&strides).filter(|&(_, &stride)| stride < 0);
        let offset = backwards.map(|(extent, stride)| (extent - 1) * stride.unsigned_abs()).sum();
        Layout::strided(shape.into(), strides, offset)
    }

    #[inline]
    fn strided(shape: Shape, strides: Dims<isize>, offset: usize) -> Layout {
        let (mut len, mut dense) = (1, true);
        for (&extent, &stride) in shape.iter().zip(&strides).rev() {
            dense &= extent == 1 || stride == len as isize;
            len *= extent;
        }
        Layout {
            shape,
            strides,
            offset: if len == 0 { 0 } else { offset },
            len,
            dense: dense || len == 0,
        }
    }

    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The position of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// One past the highest position, or 0 for an empty array.
    pub fn end(&self) -> usize {
        let axes = self.shape.iter().zip(&self.strides).filter(|&(_, &stride)| stride > 0);
        let reach = axes.map(|(extent, &stride)| (extent - 1) * stride as usize);
        if self.len == 0 { 0 } else { self.offset + reach.sum::<usize>() + 1 }
    }

    /// Whether the layout is contiguous and row-major.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.dense
    }

    /// Whether the two layouts have the same shape and strides. Their offsets may differ.
    #[inline]
    pub fn is_parallel_to(&self, other: &Layout) -> bool {
        self.shape == other.shape && self.strides.iter().zip(&other.strides).all(|(a, b)| a == b)
    }

    pub(super) fn at_offset(&self, offset: usize) -> Layout {
        Layout { offset: if self.len == 0 { 0 } else { offset }, ..self.clone() }
    }

    /// Whether both layouts map every index to the same position.
    pub fn coincides_with(&self, other: &Layout) -> bool {
        let same_stride =
            |axis: usize| self.shape[axis] == 1 || self.strides[axis] == other.strides[axis];
        self.shape == other.shape
            && self.offset == other.offset
            && (0..self.shape.len()).all(same_stride)
    }

    /// The position of the element that comes `index`th in row-major order.
    #[inline]
    pub fn position(&self, mut index: usize) -> Option<usize> {
        if index >= self.len {
            return None;
        }
        if self.dense {
            return Some(self.offset + index);
        }
        let mut position = self.offset as isize;
        for (&extent, &stride) in self.shape.iter().zip(&self.strides).rev() {
            position += (index % extent) as isize * stride;
            index /= extent;
        }
        Some(position as usize)
    }

    /// Visits all positions, in no particular order, as evenly spaced runs. `visit` gets each run's start, length and
    /// step.
    pub fn for_each_run(&self, visit: &mut dyn FnMut(usize, usize, isize)) {
        if self.dense {
            return visit(self.offset, self.len, 1);
        }
        let mut axes: Dims<usize> =
            (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1).collect();
        sort_positions_by_key(&mut axes, |axis| self.strides[axis].unsigned_abs());
        let (step, mut len, mut outer) = (self.strides[axes[0]], self.shape[axes[0]], &axes[1..]);
        while let [axis, others @ ..] = outer
            && self.strides[*axis] == step * len as isize
        {
            (len, outer) = (len * self.shape[*axis], others);
        }
        let (mut index, mut first) = (Dims::from_elem(0, outer.len()), self.offset);
        for _ in 0..self.len / len {
            visit(first, len, step);
            for (at, &axis) in index.iter_mut().zip(outer) {
                let moved = if *at + 1 < self.shape[axis] { 1 } else { -(*at as isize) };
                *at = at.wrapping_add_signed(moved);
                first = first.wrapping_add_signed(moved * self.strides[axis]);
                if moved > 0 {
                    break;
                }
            }
        }
    }

    /// Views the array as a matrix (the first axis by all other axes), and transposes that matrix.
    pub fn transposed(&self) -> Result<Layout> {
        match self.shape.len() {
            0 | 1 => Ok(self.clone()),
            2 => Ok(self.swapped(0, 1)),
            _ => Ok(self.reshape(self.shape.as_matrix().into())?.swapped(0, 1)),
        }
    }

    pub fn swapped(&self, a: usize, b: usize) -> Layout {
        let (mut shape, mut strides) = (self.shape.clone(), dims_from(&self.strides));
        shape.0.swap(a, b);
        strides.swap(a, b);
        Layout::strided(shape, strides, self.offset)
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Layout> {
        self.shape.require_permutation(axes)?;
        let shape = Shape::of(axes.iter().map(|&axis| self.shape[axis]));
        let strides = axes.iter().map(|&axis| self.strides[axis]).collect();
        Ok(Layout::strided(shape, strides, self.offset))
    }

    /// Merges each group of axes, listed outermost first, into one axis. Returns `None` unless a single stride can step
    /// through each group. Every axis must be in exactly one group, except that axes of size 1 may be left out.
    #[inline]
    pub fn grouped<'g>(&self, groups: impl ExactSizeIterator<Item = &'g [u8]>) -> Option<Layout> {
        let (mut shape, mut strides) =
            (Dims::from_elem(1, groups.len()), Dims::from_elem(0, groups.len()));
        let (old_shape, old_strides, mut taken) = (&self.shape[..], self.strides(), 0u64);
        for ((group, extent), stride) in groups.zip(&mut shape[..]).zip(&mut strides[..]) {
            for &axis in group {
                let (inner, inner_stride) =
                    (old_shape[usize::from(axis)], old_strides[usize::from(axis)]);
                let follows = *extent == 1 || *stride == inner_stride.wrapping_mul(inner as isize);
                if taken >> axis & 1 == 1 || !follows {
                    return None;
                }
                (*extent, *stride, taken) = (*extent * inner, inner_stride, taken | 1 << axis);
            }
        }
        let is_whole =
            (0..old_shape.len()).all(|axis| taken >> axis & 1 == 1 || old_shape[axis] == 1);
        is_whole.then(|| Layout::strided(Shape(shape), strides, self.offset))
    }

    pub fn reshape(&self, shape: Shape) -> Result<Layout> {
        let shape = shape.inferred_from(&self.shape)?;
        let (old, count) = (&self.shape, shape.count()?);
        ensure!(
            count == self.len,
            Shape,
            "{old} has {} elements, but {shape} has {count}",
            self.len
        );
        self.try_reshape(&shape).ok_or_else(|| {
            let strides = &self.strides;
            error!(
                Shape,
                "{old} with strides {strides:?} cannot be seen as {shape}: copy it with `to_blob`"
            )
        })
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    /// The rank of `shape` may exceed the maximum, because kernels add axes of their own.
    pub fn try_reshape(&self, shape: &Shape) -> Option<Layout> {
        if shape.count_at_any_rank()? != self.len {
            return None;
        }
        if self.dense {
            return Some(Layout {
                offset: self.offset,
                ..Layout::row_major(shape.clone(), self.len)
            });
        }
        let mut old =
            self.shape.iter().zip(&self.strides).rev().filter(|&(&extent, _)| extent != 1);
        let mut strides = Dims::from_elem(0, shape.len());
        // New axes are cut, innermost first, from a run of `left` elements that lie `step` apart.
        let (mut left, mut step) = (1usize, 1isize);
        for (&extent, stride) in shape.iter().zip(&mut strides).rev() {
            while !left.is_multiple_of(extent) {
                let (&old_extent, &old_stride) = old.next()?;
                if left == 1 {
                    step = old_stride;
                } else if old_stride != step.wrapping_mul(left as isize) {
                    return None;
                }
                left *= old_extent;
            }
            *stride = step;
            step = step.wrapping_mul(extent as isize);
            left /= extent;
        }
        Some(Layout::strided(shape.clone(), strides, self.offset))
    }

    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>) -> Result<Layout> {
        let axis = self.shape.axis(axis)?;
        Ok(self.narrowed(axis, self.shape.range(axis, range)?))
    }

    /// Selects `len` elements along `axis`, beginning at `start` and `step` apart. Panics unless they are distinct and
    /// in bounds.
    pub fn picked(&self, axis: usize, start: usize, step: isize, len: usize) -> Layout {
        if len == 0 {
            return self.narrowed(axis, 0..0);
        }
        let (extent, last) = (self.shape[axis], start as i128 + (len - 1) as i128 * step as i128);
        assert!(step != 0 && start < extent && (0..extent as i128).contains(&last));
        let Layout { mut shape, mut strides, offset, .. } = self.narrowed(axis, start..start + 1);
        shape.0[axis] = len;
        if len > 1 {
            strides[axis] = strides[axis].wrapping_mul(step);
        }
        Layout::strided(shape, strides, offset)
    }

    /// Replaces the last two axes by their main diagonal.
    pub fn diagonal(&self) -> Layout {
        let (rows, columns) = (self.shape.len() - 2, self.shape.len() - 1);
        let (mut shape, mut strides) = (self.shape.without_axis(columns), dims_from(&self.strides));
        shape.0[rows] = shape[rows].min(self.shape[columns]);
        let across = strides.remove(columns);
        if shape[rows] > 1 {
            strides[rows] = strides[rows].wrapping_add(across);
        }
        Layout::strided(shape, strides, self.offset)
    }

    fn narrowed(&self, axis: usize, range: Range<usize>) -> Layout {
        let mut shape = self.shape.clone();
        shape.0[axis] = range.len();
        let skipped = (range.start as isize).wrapping_mul(self.strides[axis]);
        Layout::strided(shape, dims_from(&self.strides), self.offset.wrapping_add_signed(skipped))
    }

    pub fn step(&self, axis: isize, step: isize) -> Result<Layout> {
        let axis = self.shape.axis(axis)?;
        let (start, len) = self.shape.stepping(axis, step)?;
        Ok(self.picked(axis, start, step, len))
    }

    pub fn index(&self, axis: isize, index: usize) -> Result<Layout> {
        let axis = self.shape.axis(axis)?;
        self.shape.require_index(axis, index)?;
        let Layout { shape, mut strides, offset, .. } = self.narrowed(axis, index..index + 1);
        strides.remove(axis);
        Ok(Layout::strided(shape.without_axis(axis), strides, offset))
    }

    /// Undoes a broadcast: axes with stride 0 get size 1.
    pub fn without_repeats(&self) -> Layout {
        let extents = self.shape.iter().zip(&self.strides);
        let shape = Shape::of(
            extents.map(|(&extent, &stride)| if stride == 0 { extent.min(1) } else { extent }),
        );
        Layout::strided(shape, dims_from(&self.strides), self.offset)
    }

    pub fn broadcast(&self, shape: &Shape) -> Result<Layout> {
        if *shape == self.shape {
            return Ok(self.clone());
        }
        self.shape.require_broadcast_to(shape)?;
        let mut strides = Dims::from_elem(0, shape.len());
        let old = self.shape.iter().zip(&self.strides).rev();
        for (stride, (&old_extent, &old_stride)) in strides.iter_mut().rev().zip(old) {
            *stride = if old_extent == 1 { 0 } else { old_stride };
        }
        Ok(Layout::strided(shape.clone(), strides, self.offset))
    }
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Layout { shape: self.shape.clone(), strides: dims_from(&self.strides), ..*self }
    }
}
