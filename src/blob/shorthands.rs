//! Shorthands on `Blob` that create a view and apply one view method.

use std::ops::RangeBounds;

use super::{Blob, View, ViewMut};
use crate::base::{Result, Shape};

impl<'a> From<&'a Blob> for View<'a> {
    fn from(blob: &'a Blob) -> Self {
        blob.view()
    }
}

impl Blob {
    /// Short for [`view().t()`](View::t), which cannot fail on a blob.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::zeros([2, 3, 4], DType::F32)?.t().shape(), [12, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn t(&self) -> View<'_> {
        self.view().t().expect("a blob is dense, or has rank 2")
    }

    /// Short for [`view().reshape(shape)`](View::reshape).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.reshape([3, 2])?.index(0, 1)?.to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<View<'_>> {
        self.view().reshape(shape)
    }

    /// Short for [`view().slice(axis, range)`](View::slice).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.slice(0, 1..)?.as_slice::<i32>()?, [4, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice(&self, axis: isize, range: impl RangeBounds<usize>) -> Result<View<'_>> {
        self.view().slice(axis, range)
    }

    /// Short for [`view_mut().slice(axis, range)`](ViewMut::slice).
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// scale(10, &mut m.slice_mut(1, 2..)?)?;
    /// assert_eq!(m.as_slice::<i32>()?, [1, 2, 30, 4, 5, 60]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn slice_mut(
        &mut self,
        axis: isize,
        range: impl RangeBounds<usize>,
    ) -> Result<ViewMut<'_>> {
        self.view_mut().slice(axis, range)
    }

    /// Short for [`view().swap_axes(a, b)`](View::swap_axes).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.swap_axes(0, 1)?.shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn swap_axes(&self, a: isize, b: isize) -> Result<View<'_>> {
        self.view().swap_axes(a, b)
    }

    /// Short for [`view().permute(axes)`](View::permute).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.permute(&[1, 0])?.shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn permute(&self, axes: &[usize]) -> Result<View<'_>> {
        self.view().permute(axes)
    }

    /// Short for [`view().step(axis, step)`](View::step).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.step(1, 2)?.to_vec::<i32>()?, [1, 3, 4, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn step(&self, axis: isize, step: isize) -> Result<View<'_>> {
        self.view().step(axis, step)
    }

    /// Short for [`view().index(axis, index)`](View::index).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.index(0, 1)?.to_vec::<i32>()?, [4, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn index(&self, axis: isize, index: usize) -> Result<View<'_>> {
        self.view().index(axis, index)
    }

    /// Short for [`view().broadcast(shape)`](View::broadcast).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.broadcast([4, 2, 3])?.len(), 24);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn broadcast(&self, shape: impl Into<Shape>) -> Result<View<'_>> {
        self.view().broadcast(shape)
    }
}
