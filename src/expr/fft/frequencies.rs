//! Which frequency each element of a spectrum stands for.

use crate::{
    base::{DType, Result, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
    },
};

/// The frequency of each element of an [`fft`](super::fft) of `len` samples that are `spacing` apart. The negative ones come last.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::fftfreq(4, 0.5, DType::F64).to_vec::<f64>()?, [0.0, 0.5, -1.0, -0.5]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn fftfreq(len: usize, spacing: f64, dtype: DType) -> Expr<'static> {
    compose("fftfreq", [], |[]| {
        let at = positions(len)?;
        frequencies(at.clone().lt(len.div_ceil(2)).select(&at, &at - len), len, spacing, dtype)
    })
}

/// As [`fftfreq`], for the `len / 2 + 1` elements of an [`rfft`](super::rfft).
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::rfftfreq(4, 0.5, DType::F64).to_vec::<f64>()?, [0.0, 0.5, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn rfftfreq(len: usize, spacing: f64, dtype: DType) -> Expr<'static> {
    compose("rfftfreq", [], |[]| frequencies(positions(len / 2 + 1)?, len, spacing, dtype))
}

fn frequencies(cycles: Expr, len: usize, spacing: f64, dtype: DType) -> Result<Expr> {
    dtype.require_float("the result")?;
    ensure!(len > 0, Argument, "the length is 0, but must be 1 or more");
    ensure!(
        spacing.is_normal(),
        Argument,
        "the spacing is {spacing}, but must be finite and not 0"
    );
    Ok((cycles.cast(dtype.compute()) / (len as f64 * spacing)).cast(dtype))
}

/// Moves the frequency 0 to the middle of each of these axes. They count from the front, so they are the same for a complex
/// spectrum and for its absolute values.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::fftshift(&[0, 1, 2, -2, -1], &[0]).to_vec::<i32>()?, [-2, -1, 0, 1, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn fftshift<'a>(x: impl Into<Expr<'a>>, axes: &[usize]) -> Expr<'a> {
    compose("fftshift", [x.into()], |[x]| shifted(x, axes, 1))
}

/// The inverse of [`fftshift`].
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::ifftshift(&[-2, -1, 0, 1, 2], &[0]).to_vec::<i32>()?, [0, 1, 2, -2, -1]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn ifftshift<'a>(x: impl Into<Expr<'a>>, axes: &[usize]) -> Expr<'a> {
    compose("ifftshift", [x.into()], |[x]| shifted(x, axes, -1))
}

fn shifted<'a>(x: Expr<'a>, axes: &[usize], direction: isize) -> Result<Expr<'a>> {
    let shape = x.extents()?;
    axes.iter().try_fold(x, |x, &axis| {
        ensure!(axis < shape.len(), Shape, "{shape} has no axis {axis}");
        Ok(x.roll(axis as isize, direction * (shape[axis] / 2) as isize))
    })
}
