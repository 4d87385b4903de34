//! Checks of axis, range and index arguments against a shape. Views and expressions share them.

use std::ops::{Bound, Range, RangeBounds};

use super::{Result, Shape, ensure};

/// Marks the one size in a `reshape` or a `split` that is inferred from the others, like -1 in NumPy.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(Blob::zeros([2, 3, 4], DType::F32)?.reshape([INFER, 4])?.shape(), [6, 4]);
/// # Ok::<(), Error>(())
/// ```
pub const INFER: usize = usize::MAX;

impl Shape {
    /// Resolves an axis that may count from the end.
    pub(crate) fn axis(&self, axis: isize) -> Result<usize> {
        let rank = self.len() as isize;
        ensure!((-rank..rank).contains(&axis), Shape, "{self} has no axis {axis}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    pub(crate) fn range(
        &self,
        axis: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self[axis],
        };
        ensure!(
            start <= end && end <= self[axis],
            Index,
            "{start}..{end} is not a range within axis {axis} of {self}"
        );
        Ok(start..end)
    }

    /// Returns the first position and the number of elements, when every `step`th element of an axis is taken.
    pub(crate) fn stepping(&self, axis: usize, step: isize) -> Result<(usize, usize)> {
        ensure!(step != 0, Argument, "the step is 0, but must be positive or negative");
        let start = if step < 0 { self[axis].saturating_sub(1) } else { 0 };
        Ok((start, self[axis].div_ceil(step.unsigned_abs())))
    }

    pub(crate) fn require_index(&self, axis: usize, index: usize) -> Result<()> {
        ensure!(index < self[axis], Index, "{index} is outside axis {axis} of {self}");
        Ok(())
    }

    pub(crate) fn require_permutation(&self, axes: &[usize]) -> Result<()> {
        ensure!(
            axes.len() == self.len() && (0..self.len()).all(|axis| axes.contains(&axis)),
            Shape,
            "the axes are {axes:?}, but must name each axis of {self} once"
        );
        Ok(())
    }

    pub(crate) fn require_broadcast_to(&self, shape: &Shape) -> Result<()> {
        shape.count()?;
        let fits = Shape::broadcast(self, shape).is_some_and(|joint| joint == *shape);
        ensure!(fits, Shape, "{self} does not broadcast to {shape}");
        Ok(())
    }

    /// Replaces [`INFER`] by the size that gives the shape as many elements as `old` has.
    #[inline]
    pub(crate) fn inferred_from(self, old: &Shape) -> Result<Shape> {
        let Some(axis) = self.iter().position(|&extent| extent == INFER) else { return Ok(self) };
        let others = self.without_axis(axis);
        ensure!(!others.contains(&INFER), Shape, "only one size can be INFER");
        let (count, divisor) = (old.count()?, others.count()?);
        ensure!(
            divisor > 0 && count.is_multiple_of(divisor),
            Shape,
            "{old} has {count} elements, so no size can be inferred from the other sizes {others}"
        );
        Ok(self.with_extent(axis, count / divisor))
    }

    pub(crate) fn with_extent(&self, axis: usize, extent: usize) -> Shape {
        let mut shape = self.clone();
        shape.0[axis] = extent;
        shape
    }

    /// Inserts a new axis before `axis`.
    pub(crate) fn with_axis(&self, axis: usize, extent: usize) -> Shape {
        let mut shape = self.clone();
        shape.0.insert(axis, extent);
        shape
    }
}
