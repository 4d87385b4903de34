//! Reshapes, transposes, slices and other operations that can be expressed as a change of strides.

use std::ops::RangeBounds;

use crate::{
    base::{Axes, Dims, Result, Shape, ensure, error},
    expr::{
        Expr,
        compose::compose,
        graph::{Builder, Operation, Start},
    },
};

/// Shape operations. They copy no data where strides can express the result.
///
/// ```
/// # use blobmath::*;
/// let (batch, heads) = (2, 4);
/// let x = Blob::zeros([batch, 10, 32], DType::F32)?;
/// let by_heads = x.relu().reshape([batch, INFER, heads, 8]).permute(&[0, 2, 1, 3]);
/// assert_eq!(by_heads.shape()?, [2, 4, 10, 8]);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Expr<'a> {
    /// Transposes a matrix, as `Tensor.t` does. For other ranks, see [`View::t`](crate::View::t).
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.t().eval()?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn t(self) -> Self {
        self.then("t", Builder::transpose)
    }

    /// Swaps two axes, as `torch.transpose` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 24, 1, 1).reshape([2, 3, 4]).swap_axes(-1, -2).shape()?, [2, 4, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn swap_axes(self, a: isize, b: isize) -> Self {
        self.then("swap_axes", |it, x| it.swap(x, a, b))
    }

    /// Gives the elements a new shape and keeps their row-major order, as `torch.reshape` does. One size may be
    /// [`INFER`](crate::INFER), which is PyTorch's -1.
    ///
    /// ```
    /// # use blobmath::*;
    /// let table = Expr::from(&[10, 20]).reshape([2, 1]) + &[1, 2];
    /// assert_eq!(table.eval()?.to_vec::<i32>()?, [11, 12, 21, 22]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.then("reshape", |it, x| it.reshape(x, shape.into()))
    }

    /// Reorders the axes, as `torch.permute` does. Axis `i` of the result is axis `axes[i]` of `self`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 24, 1, 1).reshape([2, 3, 4]).permute(&[2, 0, 1]).shape()?, [4, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn permute(self, axes: &[usize]) -> Self {
        compose("permute", [self], |[mut x]| {
            x.0.shape.require_permutation(axes)?;
            let mut order = Dims::from_iter(0..axes.len());
            for (to, axis) in axes.iter().enumerate() {
                let from =
                    order.iter().position(|it| it == axis).expect("a permutation holds every axis");
                order.swap(from, to);
                x = x.swap_axes(from as isize, to as isize);
            }
            Ok(x)
        })
    }

    /// Moves axis `from` to position `to`, as `torch.movedim` does. The other axes keep their order.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 24, 1, 1).reshape([2, 3, 4]).move_axis(0, -1).shape()?, [3, 4, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn move_axis(self, from: isize, to: isize) -> Self {
        compose("move_axis", [self], |[x]| {
            let (from, to) = (x.0.shape.axis(from)?, x.0.shape.axis(to)?);
            let mut order = Dims::from_iter((0..x.0.shape.len()).filter(|&axis| axis != from));
            order.insert(to, from);
            Ok(x.permute(&order))
        })
    }

    /// Merges axis `first` and all later axes into one, as `torch.flatten` does. `flatten(0)` gives a vector, and
    /// `flatten(1)` keeps the batch axis.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 24, 1, 1).reshape([2, 3, 4]).flatten(1).shape()?, [2, 12]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn flatten(self, first: isize) -> Self {
        compose("flatten", [self], |[x]| {
            let shape = if x.0.shape.is_empty() { [1].into() } else { x.extents()? };
            let (kept, merged) = shape.split_at(shape.axis(first)?);
            Ok(x.reshape(Shape::of(kept.iter().copied().chain([merged.iter().product()]))))
        })
    }

    /// Removes the given axes, which must have size 1, as `numpy.squeeze` does. With `..` it removes every axis of size 1.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 3, 1, 1).reshape([1, 3, 1]).squeeze(0).shape()?, [3, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn squeeze(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("squeeze", [self], |[x]| {
            let shape = x.extents()?;
            if axes.is_all() {
                return Ok(x.reshape(shape.without_ones()));
            }
            let set = axes.of(&shape)?;
            match set.iter().find(|&axis| shape[axis] != 1) {
                Some(axis) => Err(error!(Shape, "axis {axis} of {shape} must have size 1")),
                None => Ok(x.reshape(set.remove_from(&shape))),
            }
        })
    }

    /// Inserts an axis of size 1, as `torch.unsqueeze` does. `axis` is the position of the new axis in the result.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(range(0, 3, 1, 1).unsqueeze(-1).shape()?, [3, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        compose("unsqueeze", [self], |[x]| {
            let (shape, rank) = (x.extents()?, x.0.shape.len() as isize + 1);
            ensure!((-rank..rank).contains(&axis), Shape, "{shape} cannot get a new axis {axis}");
            Ok(x.reshape(shape.with_axis(axis.rem_euclid(rank) as usize, 1)))
        })
    }

    /// Broadcasts to `shape` by NumPy's rules, as `torch.broadcast_to` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(7).broadcast([2]).eval()?.to_vec::<i64>()?, [7, 7]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        compose("broadcast", [self], |[x]| {
            x.0.shape.require_broadcast_to(&shape)?;
            Ok(if x.0.shape == shape { x } else { Expr::node(Operation::Broadcast, [x], shape) })
        })
    }

    /// Takes a range along `axis`, like `x[start:end]`, except that the range must lie within the axis. If `self` is an
    /// element-wise expression, only the selected part is computed.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.slice(1, 1..).eval()?.to_vec::<i32>()?, [2, 3, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn slice(self, axis: isize, range: impl RangeBounds<usize>) -> Self {
        compose("slice", [self], |[x]| {
            let axis = x.0.shape.axis(axis)?;
            let range = x.0.shape.range(axis, range)?;
            x.picked(axis, range.start, 1, range.len())
        })
    }

    /// Takes every `step`th element along `axis`, as NumPy's `x[::step]` does. A negative step goes backwards from the
    /// last element.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.step(1, -2).eval()?.to_vec::<i32>()?, [3, 1, 6, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn step(self, axis: isize, step: isize) -> Self {
        compose("step", [self], |[x]| {
            let axis = x.0.shape.axis(axis)?;
            let (start, len) = x.0.shape.stepping(axis, step)?;
            x.picked(axis, start, step, len)
        })
    }

    /// Takes the slice at `index` along `axis` and removes that axis, as `torch.select` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.index(0, 1).eval()?.to_vec::<i32>()?, [4, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn index(self, axis: isize, index: usize) -> Self {
        compose("index", [self], |[x]| {
            let shape = x.extents()?;
            let axis = shape.axis(axis)?;
            shape.require_index(axis, index)?;
            Ok(x.picked(axis, index, 1, 1)?.reshape(shape.without_axis(axis)))
        })
    }

    /// Reverses the order of the elements along `axes`, as `torch.flip` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.flip(..).eval()?.to_vec::<i32>()?, [6, 5, 4, 3, 2, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn flip(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("flip", [self], |[x]| {
            let set = axes.of(&x.0.shape)?;
            Ok(set.iter().fold(x, |x, axis| x.step(axis as isize, -1)))
        })
    }

    /// Takes a diagonal of the last two axes, as `torch.linalg.diagonal` does. The diagonal replaces those two axes. A
    /// positive `offset` selects a diagonal above the main diagonal.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.diagonal(1).eval()?.to_vec::<i32>()?, [2, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn diagonal(self, offset: isize) -> Self {
        compose("diagonal", [self], |[x]| {
            let axis = x.0.shape.axis(-2)? + usize::from(offset > 0);
            let skipped = offset.unsigned_abs().min(x.0.shape[axis]);
            let x = x.slice(axis as isize, skipped..);
            let (shape, rows) = (x.extents()?, x.0.shape.len() - 2);
            let shape =
                shape.without_axis(rows).with_extent(rows, shape[rows].min(shape[rows + 1]));
            Ok(Expr::node(Operation::Diagonal, [x], shape))
        })
    }

    /// Takes `len` elements of `axis`, `step` apart and beginning at `start`. They must all lie within the axis.
    pub(in crate::expr) fn picked(
        self,
        axis: usize,
        start: usize,
        step: isize,
        len: usize,
    ) -> Result<Self> {
        let shape = self.extents()?;
        if len == shape[axis] && (step > 0 || len <= 1) {
            return Ok(self);
        }
        let slice = Operation::Slice { axis: axis as u8, start: Start(start), step };
        Ok(Expr::node(slice, [self], shape.with_extent(axis, len)))
    }
}
