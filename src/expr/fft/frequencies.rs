//! The frequencies of a spectrum's bins (`fftfreq`), and the shifts that centre a spectrum (`fftshift`).

use crate::{
    base::{DType, Result, ensure},
    expr::{
        Expr,
        compose::{compose, positions},
    },
};

/// Returns the frequency of each bin of an [`fft`](super::fft) of `len` samples that are `spacing` apart, as
/// `torch.fft.fftfreq` does. The negative frequencies come last.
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

/// Returns the frequencies of the `len / 2 + 1` bins of an [`rfft`](super::rfft), as `torch.fft.rfftfreq` does. The
/// arguments are the same as for [`fftfreq`].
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

/// Moves the zero frequency to the middle of each of `axes`, as `torch.fft.fftshift` does. The axes count from the
/// front, so the same numbers work for a complex spectrum and for its absolute values.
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

/// Undoes [`fftshift`], as `torch.fft.ifftshift` does.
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
