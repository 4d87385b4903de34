//! Softmax as a free function: along an axis, or over equal rows of a flat array.

use crate::{
    base::{DType, Result, Shape, ensure},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::with_session,
    expr::{Arguments, assign_to},
};

/// Computes the softmax of floats along `axis`, as `torch.softmax` does: `b = exp(a - max) / Σ exp(a - max)`.
///
/// An input of `-inf` gives exactly 0. A row that holds only `-inf` gives NaN.
///
/// ```
/// # use blobmath::*;
/// let mut b = [0.0; 3];
/// softmax(-1, [7.0, 7.0, f64::NEG_INFINITY], &mut b)?;
/// assert_eq!(b, [0.5, 0.5, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn softmax(axis: isize, a: impl AsView, b: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    softmax_of("softmax", a.as_view(), b.as_view_mut(), &|shape| {
        Ok((shape.clone(), shape.axis(axis)?))
    })
}

/// Treats `a` as flat, cuts it into `nb_rows` equal rows, and computes the [`softmax`] of each row.
///
/// ```
/// # use blobmath::*;
/// let mut b = [0.0; 4];
/// softmax_rows(2, [1.0, 1.0, 5.0, 5.0], &mut b)?;
/// assert_eq!(b, [0.5; 4]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn softmax_rows(
    nb_rows: usize,
    a: impl AsView,
    b: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    softmax_of("softmax_rows", a.as_view(), b.as_view_mut(), &|shape| {
        let count = shape.count()?;
        ensure!(
            count.is_multiple_of(nb_rows),
            Shape,
            "a is {shape}, which cannot be cut into {nb_rows} equal rows"
        );
        Ok(([nb_rows, count.checked_div(nb_rows).unwrap_or(0)].into(), 1))
    })
}

/// `rows` receives the shape of `a`, and returns the shape to reshape `a` to and the axis of the softmax.
#[track_caller]
fn softmax_of(
    name: &'static str,
    a: View,
    b: ViewMut,
    rows: &dyn Fn(&Shape) -> Result<(Shape, usize)>,
) -> Result<()> {
    with_session(name, |session| {
        let (shape, axis) = rows(a.shape())?;
        check_scores(("a", &a), Some(("b", &b)))?;
        let value = a.expr().reshape(shape).softmax(axis as isize).reshape(b.shape());
        assign_to(session, b, &value, Arguments::NONE)
    })
}

pub(super) fn check_scores(
    (name, scores): (&str, &View),
    output: Option<(&str, &ViewMut)>,
) -> Result<()> {
    if let Some((output_name, output)) = output {
        Shape::require_agreement((name, scores.shape()), (output_name, output.shape()))?;
        DType::require_same((name, scores.dtype()), (output_name, output.dtype()))?;
    }
    scores.dtype().require_float(name)
}
