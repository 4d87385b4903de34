//! The reductions that the kernel table implements directly. Composite reductions are in `statistics`.

use crate::{
    base::{Axes, AxisSet, Reducer, ensure, keepdims},
    expr::{
        Expr,
        compose::compose,
        graph::{Kind, Operation},
    },
};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident: $reducer:ident => $result:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// ```
        /// # use blobmath::*;
        /// let m = View::from_slice([2, 3], &[1.0, 5.0, 3.0, 4.0, 2.0, 6.0])?;
        #[doc = concat!("let y = m.", stringify!($name), "(1);")]
        #[doc = concat!("assert_eq!(y.cast(DType::I32).eval()?.to_vec::<i32>()?, ", $result, ");")]
        /// # Ok::<(), Error>(())
        /// ```
        #[track_caller]
        pub fn $name(self, axes: impl Into<Axes>) -> Self {
            self.reduce_as(stringify!($name), Reducer::$reducer, axes.into())
        }
    )*};
}

/// Reductions. `sum`, `mean`, `prod`, `max`, `min`, `argmax` and `argmin` remove the reduced [`Axes`] from the shape,
/// unless you wrap the axes in [`keepdims`].
///
/// ```
/// # use blobmath::*;
/// let scores = View::from_slice([2, 3], &[0.1, 0.7, 0.2, 0.5, 0.3, 0.2])?;
/// assert_eq!(scores.argmax(1).eq(&[1i64, 2]).sum(..).item()?, 1.0);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Expr<'a> {
    reductions! {
        /// Sums along `axes`, as `torch.sum` does. Signed integers and bools give `i64`, and unsigned integers give
        /// `u64`.
        sum: Sum => "[9, 12]";
        /// Averages floats along `axes`, as `torch.mean` does.
        mean: Mean => "[3, 4]";
        /// Multiplies the elements along `axes`, as `numpy.prod` does. The dtype is the same as for [`Expr::sum`].
        prod: Prod => "[15, 48]";
        /// Returns the maximum along `axes`, as `torch.amax` does. It is NaN if any element is NaN. Reducing an empty
        /// axis is an error.
        max: Max => "[5, 6]";
        /// Returns the minimum along `axes`, as `torch.amin` does. It is NaN if any element is NaN. Reducing an empty
        /// axis is an error.
        min: Min => "[1, 2]";
        /// Returns the `i64` index of the first maximum, as `torch.argmax` does. NaN counts as the largest value.
        /// `axes` is either one axis, or all axes, in which case the index is into the row-major flattened array.
        argmax: ArgMax => "[1, 2]";
        /// Returns the `i64` index of the first minimum, as `torch.argmin` does. If there is a NaN, it returns the
        /// index of the first NaN. `axes` means the same as in [`Expr::argmax`].
        argmin: ArgMin => "[0, 1]";
    }

    /// Applies `reducer` along `axes`, and keeps those axes with size 1 so that the result broadcasts against the
    /// input. `ArgMax` and `ArgMin` instead take exactly one axis and remove it, so that the result can be compared
    /// with labels.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// let greatest = m.reduce(Reducer::Max, &[1]).eval()?;
    /// assert!(greatest.shape() == [2, 1] && greatest.to_vec::<i32>()? == [3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce(self, reducer: Reducer, axes: &[isize]) -> Self {
        self.then("reduce", |it, x| {
            let listed = if reducer.gives_position() { axes.into() } else { keepdims(axes) };
            let reduced = listed.reducing(&x.shape)?;
            ensure!(
                axes.len() == 1 || !reducer.gives_position(),
                Argument,
                "the axes are {axes:?}, but {reducer:?} takes exactly one"
            );
            it.reduce(x, reducer, reduced)
        })
    }

    /// Reduces every axis except `axis`, which gives a vector such as a bias gradient or a per-channel statistic.
    /// `ArgMax` and `ArgMin` give a row-major index into the reduced axes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.reduce_except(Reducer::Sum, 1).eval()?.to_vec::<i64>()?, [5, 7, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_except(self, reducer: Reducer, axis: isize) -> Self {
        self.then("reduce_except", |it, x| {
            let kept = x.shape.axis(axis)?;
            let others = AxisSet::of((0..x.shape.len()).filter(|&axis| axis != kept));
            let result = [x.shape[kept]].into();
            it.reduce(x, reducer, (others, result))
        })
    }

    /// Reduces all axes to a scalar (rank 0). `ArgMax` and `ArgMin` give an index into the row-major flattened array.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1.0, 2.0, 6.0]).reduce_all(Reducer::Mean).item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_all(self, reducer: Reducer) -> Self {
        self.reduce_as("reduce_all", reducer, (..).into())
    }

    #[track_caller]
    fn reduce_as(self, name: &'static str, reducer: Reducer, axes: Axes) -> Self {
        if reducer.gives_position() && axes.is_all() && self.has_long_strided_rows() {
            return compose(name, [self], |[x]| Ok(position_among_all(x, reducer, axes)));
        }
        self.then(name, |it, x| {
            let (set, result) = axes.reducing(&x.shape)?;
            let count = set.iter().count();
            ensure!(
                !reducer.gives_position() || count == 1 || count == x.shape.len(),
                Argument,
                "{count} axes of {} were given, but argmax and argmin take one axis or all axes",
                x.shape
            );
            it.reduce(x, reducer, (set, result))
        })
    }
}

impl Expr<'_> {
    /// Whether flattening `self` would need a copy, and it has far more elements than rows.
    fn has_long_strided_rows(&self) -> bool {
        let (shape, len) = (&self.0.shape, self.0.shape.iter().product::<usize>());
        len > 1 << 12
            && shape.last().is_some_and(|width| (16..len).contains(width))
            && match &self.0.kind {
                Kind::View(view) => view.layout().try_reshape(&[len].into()).is_none(),
                kind => matches!(kind, Kind::Apply(Operation::Swap(..))),
            }
    }
}

/// `argmax` or `argmin` over all axes without flattening: finds the best row, and then the best index within that row.
fn position_among_all(x: Expr, reducer: Reducer, axes: Axes) -> Expr {
    let (shape, last) = (x.0.shape.clone(), x.0.shape.len() - 1);
    let bests = if reducer == Reducer::ArgMax {
        x.clone().max(keepdims(-1))
    } else {
        x.clone().min(keepdims(-1))
    };
    let row = bests.reduce_as("reduce_all", reducer, axes);
    let line = (0..last).fold(x, |x, axis| {
        let inner: usize = shape[axis + 1..last].iter().product();
        x.take(0, (row.clone().reshape([]) / inner).remainder(shape[axis]))
    });
    row * shape[last] + line.reduce_all(reducer)
}
