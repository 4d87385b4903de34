//! Reading and writing by indices that are arrays.

use crate::{
    base::{Bounds, Combine, DType, Result, Shape, ensure, error},
    expr::{
        Expr,
        compose::{compose, positions},
        graph::Typing,
        op::{Gather, OneHot, Scatter, ScatterAlong, SliceScatter, TakeAlong},
    },
};

/// Indexing by arrays. Indices are integers or whole floats. One outside its axis is an `Index` error
/// when the expression is evaluated, a negative one too: `remainder` wraps them, and `clamp` clips them.
impl<'a> Expr<'a> {
    /// For these lengths of padded sequences, whether each of `len` positions holds data, along a new last axis. A length
    /// that is not from 0 to `len` is an error.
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

    /// The slices that `index` selects along an axis, which its shape replaces.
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

    /// For each element of `index`, the one that it selects along an axis. The two have one rank, and
    /// broadcast along the other axes.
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

    /// This array, with `values` in the places that [`Expr::take_along_axis`] would read. Of several
    /// for one place, the last wins.
    ///
    /// The index has this array's rank, and broadcasts to it along the other axes, so one of `(n,1)`
    /// writes whole rows. The values broadcast to that. Inside [`update`](crate::update), a scatter to
    /// the destination costs only the elements that it writes.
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

    /// As [`Expr::scatter`], but the values are added, in their order.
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

    /// As [`Expr::scatter`], but each place gets the greatest of its own element and its values.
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

    /// A new last axis of so many classes, with 1 at each of these labels and 0 elsewhere.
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

    /// The array with `values` in place of its positions from `start` on along `axis`, as PyTorch's
    /// `slice_scatter`. The values have its extents on all other axes.
    ///
    /// As a destination's new value, it writes only those positions: see [`update_and_eval`](crate::update_and_eval).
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

    /// Unless `bounds` is `Check`, the indices are known to be right.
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

    /// The same, by the row-major position of each element.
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

    /// These indices as `i64`s. Evaluating them is an error unless all are below `count`.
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

/// The same by the table's entry: as rows if the index is a vector, and else by row-major positions.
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

/// The shape of what an index selects along an axis.
fn selection(shape: &Shape, axis: usize, index: &Shape) -> Result<Shape> {
    let others = (index.len() == shape.len())
        .then(|| Shape::broadcast(&shape.with_extent(axis, 1), index))
        .flatten();
    others.ok_or_else(|| {
        error!(Shape, "the array is {shape} and the index is {index}, but they must have one rank, and broadcast along all axes but {axis}")
    })
}

/// Whether an index has no other axis than this one to speak of, and so selects whole slices.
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
