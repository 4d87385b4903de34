//! Functions that reduce to a vector or to a number.

use super::broadcast::{AxisSplit, Side};
use crate::{
    base::{DType, Dims, Error, Reducer, Result, ensure},
    blob::{AsView, AsViewMut, View, ViewMut},
    expr::{Arguments, Expr, assign_as},
};

/// Returns the dot product `Σ a[i] b[i]`, as `numpy.vdot` does. The float vectors may have any shape, and are treated
/// as flat.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(vv_dot([1.0, 2.0], [3.0, 4.0])?, 11.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn vv_dot(a: impl AsView, b: impl AsView) -> Result<f64> {
    let (a, b) = (a.as_view(), b.as_view());
    eval_scalar("vv_dot", &|| {
        ensure!(
            a.len() == b.len(),
            Shape,
            "a is {} and b is {}, but they must have the same length",
            a.shape(),
            b.shape()
        );
        DType::require_same(("a", a.dtype()), ("b", b.dtype()))?;
        a.dtype().require_float("a")?;
        let shape = if a.layout().try_reshape(b.shape()).is_some() { b.shape() } else { a.shape() };
        let terms = Expr::from(&a).reshape(shape) * Expr::from(&b).reshape(shape);
        Ok(terms.cast(a.dtype().compute()).reduce_all(Reducer::Sum))
    })
}

/// Returns the **mean** of the absolute values of a float array, or 0 if it is empty. BLAS's ASUM returns their sum
/// instead.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(asum([1.0, -3.0])?, 2.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn asum(a: impl AsView) -> Result<f64> {
    let a = a.as_view();
    eval_scalar("asum", &|| {
        a.dtype().require_float("a")?;
        let reducer = if a.is_empty() { Reducer::Sum } else { Reducer::Mean };
        Ok(Expr::from(&a).abs().cast(a.dtype().compute()).reduce_all(reducer))
    })
}

/// Tests whether `|a - b| <= atol + rtol |b|` for all elements, as `numpy.allclose` does. NaN is close to nothing, and
/// an infinity is close only to itself. The shapes must be equal.
///
/// ```
/// # use blobmath::*;
/// assert!(all_close(1e-3, 0.0, [1000.5], [1000.0])?);
/// assert!(!all_close(1e-3, 0.0, [1.5], [1.0])?);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn all_close(rtol: f64, atol: f64, a: impl AsView, b: impl AsView) -> Result<bool> {
    let (a, b) = (a.as_view(), b.as_view());
    let misses = eval_scalar("all_close", &|| {
        ensure!(
            a.shape() == b.shape(),
            Shape,
            "a is {} and b is {}, but their shapes must be equal",
            a.shape(),
            b.shape()
        );
        DType::require_same(("a", a.dtype()), ("b", b.dtype()))?;
        ensure!(
            rtol >= 0.0 && atol >= 0.0,
            Argument,
            "rtol is {rtol} and atol is {atol}, but both must be 0 or more"
        );
        let wide = if a.dtype().is_float() { a.dtype().compute() } else { DType::F64 };
        let is_close = Expr::from(&a).cast(wide).isclose(Expr::from(&b).cast(wide), rtol, atol);
        Ok((!is_close).reduce_all(Reducer::Sum))
    });
    Ok(misses? == 0.0)
}

#[track_caller]
fn eval_scalar<'a>(name: &'static str, build: &dyn Fn() -> Result<Expr<'a>>) -> Result<f64> {
    build().map_err(|error| error.during(name))?.eval_as(name)?.item()
}

/// Adds the rows together: `v[j] = alpha Σᵢ m[i][j] + beta v[j]`
///
/// The shape rules of [`mv_add_row`](crate::mv_add_row) apply. If `beta` is 0, `v` is not read. Signed integers sum to
/// `i64`, and unsigned integers to `u64`.
///
/// ```
/// # use blobmath::*;
/// let mut v = [0.0; 2];
/// mv_sum_row(1, 0, View::from_slice([2, 2], &[1.0, 2.0, 3.0, 4.0])?, &mut v)?;
/// assert_eq!(v, [4.0, 6.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mv_sum_row(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    m: impl AsView,
    v: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    collapse(
        "mv_sum_row",
        Side::Row,
        Reducer::Sum,
        [alpha.into(), beta.into()],
        m.as_view(),
        v.as_view_mut(),
    )
}

/// Adds the columns together: `v[i] = alpha Σⱼ m[i][j] + beta v[i]`
///
/// It works like [`mv_sum_row`], with the shape rules of [`mv_add_col`](crate::mv_add_col).
///
/// ```
/// # use blobmath::*;
/// let mut v = [0.0; 2];
/// mv_sum_col(1, 0, View::from_slice([2, 2], &[1.0, 2.0, 3.0, 4.0])?, &mut v)?;
/// assert_eq!(v, [3.0, 7.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mv_sum_col(
    alpha: impl Into<f64>,
    beta: impl Into<f64>,
    m: impl AsView,
    v: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    collapse(
        "mv_sum_col",
        Side::Column,
        Reducer::Sum,
        [alpha.into(), beta.into()],
        m.as_view(),
        v.as_view_mut(),
    )
}

/// Reduces each row of `m`, so that `v[i]` is the reduction of `m[i][j]` over `j`. The shape rules of
/// [`mv_add_col`](crate::mv_add_col) apply.
///
/// ```
/// # use blobmath::*;
/// let mut v = [0i64; 2];
/// reduce2d(Reducer::ArgMax, View::from_slice([2, 2], &[1.0, 2.0, 4.0, 3.0])?, &mut v)?;
/// assert_eq!(v, [1, 0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn reduce2d(reducer: Reducer, m: impl AsView, v: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    collapse("reduce2d", Side::Column, reducer, [1.0, 0.0], m.as_view(), v.as_view_mut())
}

#[track_caller]
fn collapse(
    name: &'static str,
    side: Side,
    reducer: Reducer,
    [alpha, beta]: [f64; 2],
    m: View,
    v: ViewMut,
) -> Result<()> {
    let check = || {
        let (split, dtype) =
            (AxisSplit::new(side, v.shape(), m.shape())?, reducer.result_dtype(m.dtype()));
        DType::require_same(
            (if dtype == m.dtype() { "m" } else { "the result" }, dtype),
            ("v", v.dtype()),
        )?;
        Ok((m.reshape(&split.matrix)?, split))
    };
    let (m, AxisSplit { matrix, repeats }) = check().map_err(|error: Error| error.during(name))?;
    let value = if reducer.gives_position() {
        let count = repeats.iter().map(|axis| matrix[axis]).product();
        m.expr().reshape([v.len(), count]).reduce(reducer, &[1])
    } else {
        m.expr().reduce(reducer, &repeats.iter().map(|axis| axis as isize).collect::<Dims<_>>())
    };
    let (value, arguments) = (value.reshape(v.shape()), Arguments::new(&[]));
    let value = match [alpha, beta] {
        [1.0, 0.0] => value,
        [_, 0.0] => value * alpha,
        _ => value * alpha + Expr::destination(arguments, &v) * beta,
    };
    assign_as(name, v, &value, arguments)
}
