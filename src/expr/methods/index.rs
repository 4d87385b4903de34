//! Gathers and scatters with index arrays.

use crate::{
    base::{Bounds, Combine, DType, Result, Shape, ensure, error},
    expr::{
        Expr,
        compose::{compose, positions},
        graph::Typing,
        op::{Gather, OneHot, Scatter, ScatterAlong, SliceScatter, TakeAlong},
    },
};

/// Indexing by arrays. Indices are integers, or floats with whole values. An index that is out of range or negative is
/// an `Index` error when the expression is evaluated. Use `remainder` to wrap indices, or `clamp` to clip them.
impl<'a> Expr<'a> {
    /// Turns the lengths of padded sequences into a bool mask. The mask has a new last axis of size `len`, and is true
    /// at the positions that hold data. A length below 0 or above `len` is an error.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).length_mask(2).to_vec::<bool>()?, [true, false, true, true]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn length_mask(self, len: usize) -> Self {
        compose("length_mask", [self], |[lengths]| {
            let checked = positions(len.saturating_add(1))?.take(0, lengths);
            Ok(positions(len)?.lt(checked.unsqueeze(-1)))
        })
    }

    /// Selects slices along `axis` by `index`, as `numpy.take` and `torch.index_select` do. In the result, the shape of
    /// `index` replaces that axis.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.take(1, &[2, 0]).eval()?.to_vec::<i32>()?, [3, 1, 6, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn take(self, axis: isize, index: impl Into<Expr<'a>>) -> Self {
        compose("take", [self, index.into()], |[x, index]| {
            let axis = x.0.shape.axis(axis)?;
            let prepared = if axis == 0 { x.prepared_rows(&index) } else { None };
            prepared.unwrap_or_else(|| x.gather(axis, Bounds::Check, index))
        })
    }

    /// Selects one element along `axis` for each element of `index`, as `numpy.take_along_axis` and
    /// `torch.take_along_dim` do. `self` and `index` have the same rank, and broadcast along the other axes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.take_along_axis(1, Expr::from(&[2, 0]).unsqueeze(1)).eval()?.to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn take_along_axis(self, axis: isize, index: impl Into<Expr<'a>>) -> Self {
        compose("take_along_axis", [self, index.into()], |[x, index]| {
            let axis = x.0.shape.axis(axis)?;
            x.gather_along(axis, Bounds::Check, index)
        })
    }

    /// Returns a copy of `self` with `values` written at `index` along `axis`, like `torch.scatter`. It writes the
    /// elements that [`Expr::take_along_axis`] would read. If several values go to one element, the last one wins.
    ///
    /// `index` has the rank of `self`, and broadcasts to `self` along the other axes. So an index of shape `(n,1)` on
    /// axis 0 writes whole rows. `values` broadcasts to the shape of the broadcast index. Inside
    /// [`update`](crate::update), a scatter into the destination takes time only for the elements that it writes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.scatter(1, Expr::from(&[2, 0]).unsqueeze(1), 0).eval()?.to_vec::<i32>()?, [1, 2, 0, 0, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter(
        self,
        axis: isize,
        index: impl Into<Expr<'a>>,
        values: impl Into<Expr<'a>>,
    ) -> Self {
        let args = [self, index.into(), values.into()];
        compose("scatter", args, |args| scatter_along(Combine::Replace, axis, args))
    }

    /// Like [`Expr::scatter`], but adds the values to the existing elements, as `torch.scatter_add` does. Several
    /// values for one element are added in order.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[10, 20]).scatter_add(0, &[1, 1], &[3, 4]).eval()?.to_vec::<i32>()?, [10, 27]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add(
        self,
        axis: isize,
        index: impl Into<Expr<'a>>,
        values: impl Into<Expr<'a>>,
    ) -> Self {
        let args = [self, index.into(), values.into()];
        compose("scatter_add", args, |args| scatter_along(Combine::Add, axis, args))
    }

    /// Like [`Expr::scatter`], but each element becomes the maximum of itself and the values that go to it. It
    /// corresponds to `torch.scatter_reduce` with `"amax"`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[10, 20]).scatter_max(0, &[0, 0, 1], &[15, 12, 3]).eval()?.to_vec::<i32>()?, [15, 20]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_max(
        self,
        axis: isize,
        index: impl Into<Expr<'a>>,
        values: impl Into<Expr<'a>>,
    ) -> Self {
        let args = [self, index.into(), values.into()];
        compose("scatter_max", args, |args| scatter_along(Combine::Max, axis, args))
    }

    /// One-hot encodes the labels in `self`, as `F.one_hot` does. The result has a new last axis of size `classes`,
    /// with 1 at each label and 0 elsewhere.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[2, 0]).one_hot(3, DType::U8).eval()?.to_vec::<u8>()?, [0, 0, 1, 1, 0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn one_hot(self, classes: usize, dtype: DType) -> Self {
        compose("one_hot", [self], |[labels]| {
            Ok(Expr::call(OneHot { classes, dtype }, [labels.into_indices()?]))
        })
    }

    /// Returns a copy of `self` in which `values` replaces the slice that begins at `start` along `axis`, as
    /// `torch.slice_scatter` does. `values` must match `self` in size on all other axes.
    ///
    /// When the result is the new value of the array that it updates, only the slice is written. See
    /// [`update_and_eval`](crate::update_and_eval).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2, 3, 4]).slice_scatter(0, 1, &[8, 9]).to_vec::<i32>()?, [1, 8, 9, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn slice_scatter(self, axis: isize, start: usize, values: impl Into<Expr<'a>>) -> Self {
        compose("slice_scatter", [self, values.into()], |[x, values]| {
            let (axis, dtype) = (x.0.shape.axis(axis)?, x.0.result.unify(values.0.result)?.dtype());
            let held =
                |it: Self| if let Typing::Loose(_) = it.0.result { it.held_as(dtype) } else { it };
            Ok(Expr::call(SliceScatter { axis, start }, [x, values].map(held)))
        })
    }

    pub(crate) fn gather(self, axis: usize, bounds: Bounds, index: Self) -> Result<Self> {
        let (shape, picks) = (self.extents()?, index.extents()?);
        let taken = Expr::call(Gather { bounds, axis }, [self, index.into_indices()?.flatten(0)]);
        Ok(taken.reshape(Shape::of(
            [&shape[..axis], &picks, &shape[axis + 1..]].into_iter().flatten().copied(),
        )))
    }

    /// Implements [`Expr::take_along_axis`]. Unless `bounds` is `Check`, the caller knows that the indices are valid.
    pub(in crate::expr) fn gather_along(
        self,
        axis: usize,
        bounds: Bounds,
        index: Self,
    ) -> Result<Self> {
        let (shape, picks) = (self.extents()?, index.extents()?);
        let selected = selection(&shape, axis, &picks)?;
        if is_along(&picks, axis) {
            return self.gather(axis, bounds, index.flatten(0));
        }
        if shape.contains(&0) || selected.contains(&0) {
            return self.gather_flat(axis, bounds, index);
        }
        let args = [
            self.broadcast(selected.with_extent(axis, shape[axis])),
            index.into_indices()?.broadcast(&selected),
        ];
        Ok(Expr::call(TakeAlong { bounds, axis }, args))
    }

    /// Like [`Expr::gather_along`], but gathers from the flattened array by row-major index.
    pub(in crate::expr) fn gather_flat(
        self,
        axis: usize,
        bounds: Bounds,
        index: Self,
    ) -> Result<Self> {
        let places = flat_positions(&self.extents()?, axis, bounds, index)?;
        self.flatten(0).gather(0, Bounds::Clip, places)
    }

    pub(super) fn into_indices(self) -> Result<Self> {
        self.extents()?;
        ensure!(
            self.own_dtype() != DType::Bool,
            DType,
            "the indices are bool, but must be integers: use `cast`"
        );
        Ok(self.fixed())
    }

    /// Casts these indices to `i64`. Evaluating the result is an error unless every index is in `0..count`.
    pub(in crate::expr) fn checked_below(self, count: usize) -> Result<Self> {
        let zeros = Expr::from(0).cast(DType::I64).broadcast([count]);
        Ok(zeros.gather(0, Bounds::Check, self.clone())? + self.cast(DType::I64))
    }
}

fn scatter_along(combine: Combine, axis: isize, [x, index, values]: [Expr; 3]) -> Result<Expr> {
    let (shape, picks) = (x.extents()?, index.extents()?);
    let axis = shape.axis(axis)?;
    let selected = selection(&shape, axis, &picks)?;
    ensure!(
        selected == shape.with_extent(axis, picks[axis]),
        Shape,
        "the index is {picks}, but must broadcast to {shape} along all axes but {axis}"
    );
    let (values, index) = (values.broadcast(&selected), index.into_indices()?);
    if is_along(&picks, axis) || shape.contains(&0) || selected.contains(&0) {
        return scatter_rows(combine, axis, [x, values, index]);
    }
    let args = [x, values, index.broadcast(selected)];
    Ok(Expr::call(ScatterAlong { combine, axis }, args))
}

/// Scatters along an axis with the kernel table's `Scatter` operation. If the index varies only along `axis`, it moves
/// whole rows. Otherwise it moves single elements of the flattened array.
pub(in crate::expr) fn scatter_rows(
    combine: Combine,
    axis: usize,
    [x, values, index]: [Expr; 3],
) -> Result<Expr> {
    let (shape, selected) = (x.extents()?, values.extents()?);
    let dtype = x.0.result.unify(values.0.result)?.dtype();
    if combine == Combine::Max && !dtype.is_float() && x.0.result != Typing::Fixed(dtype.widest()) {
        let [x, values] = [x, values].map(|it| it.held_as(dtype).cast(dtype.widest()));
        return Ok(scatter_rows(combine, axis, [x, values, index])?.cast(dtype));
    }
    if is_along(&index.extents()?, axis) {
        return Ok(Expr::call(
            Scatter { combine, bounds: Bounds::Check, axis },
            [x, values, index.flatten(0)],
        ));
    }
    let places = flat_positions(&shape, axis, Bounds::Check, index)?.broadcast(&selected);
    let args = [x, values, places].map(|it| it.flatten(0));
    Ok(Expr::call(Scatter { combine, bounds: Bounds::Clip, axis: 0 }, args).reshape(shape))
}

/// The shape of the elements that an index of shape `index` selects along `axis`.
fn selection(shape: &Shape, axis: usize, index: &Shape) -> Result<Shape> {
    let others = (index.len() == shape.len())
        .then(|| Shape::broadcast(&shape.with_extent(axis, 1), index))
        .flatten();
    others.ok_or_else(|| {
        error!(Shape, "the array is {shape} and the index is {index}, but they must have the same rank, and broadcast along all axes but {axis}")
    })
}

/// Whether the index has size 1 on every axis except `axis`, and so selects whole slices.
fn is_along(index: &Shape, axis: usize) -> bool {
    index.without_axis(axis).iter().all(|&extent| extent == 1)
}

/// The row-major position in `shape` of each element that `index` selects along an axis.
fn flat_positions<'a>(
    shape: &Shape,
    axis: usize,
    bounds: Bounds,
    index: Expr<'a>,
) -> Result<Expr<'a>> {
    let index = index.into_indices()?;
    let starts = match shape.count()? {
        0 => Expr::from(0).fixed().broadcast(shape.with_extent(axis, 1)),
        count => positions(count)?.reshape(shape).picked(axis, 0, 1, 1)?,
    };
    let index = if bounds == Bounds::Check {
        index.checked_below(shape[axis])?
    } else {
        index.cast(DType::I64)
    };
    Ok(match shape[axis + 1..].iter().product::<usize>() {
        1 => index + starts,
        stride => index * stride + starts,
    })
}
