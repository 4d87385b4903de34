//! Complex and real FFTs and their inverses, along one or more axes.

use super::complex::points;
use crate::{
    base::{Axes, Result, Shape, ensure},
    expr::{
        Expr, Pad, compose,
        op::{Fourier, Transform},
    },
};

/// The axes, lengths and normalisation of a Fourier transform. Where an `Along` is expected, you can pass the axes
/// alone: `-1`, `[-2, -1]`, or `..` for all axes.
///
/// ```
/// # use blobmath::*;
/// let spectrum = fft::rfft(&[1.0, 1.0], fft::Along::new(-1).size([4]).ortho());
/// assert_eq!(spectrum.to_vec::<f64>()?, [1.0, 0.0, 0.5, -0.5, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Along {
    axes: Axes,
    size: Option<Shape>,
    /// For `n` points, the forward transform is divided by `n^power` and the inverse by `n^(1 - power)`.
    power: f64,
}

impl<T: Into<Axes>> From<T> for Along {
    fn from(axes: T) -> Along {
        Along::new(axes)
    }
}

impl Along {
    /// Creates options for a transform along `axes`, with PyTorch's default `norm="backward"`: the forward transform is
    /// not scaled, and the inverse is divided by the number of points.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::rfft(&[1.0, 2.0], fft::Along::new(0)).to_vec::<f64>()?, [3.0, 0.0, -1.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(axes: impl Into<Axes>) -> Along {
        Along { axes: axes.into(), size: None, power: 0.0 }
    }

    /// Sets the signal's length along each transformed axis (PyTorch's `n` and `s`). The input is truncated or
    /// zero-padded at its end to fit.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::rfft(&[1.0, 2.0], fft::Along::new(0).size([8])).shape()?, [5, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn size(self, size: impl Into<Shape>) -> Along {
        Along { size: Some(size.into()), ..self }
    }

    /// Divides both the forward and the inverse transform by the square root of the number of points (PyTorch's
    /// `norm="ortho"`).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::rfft(&[1.0; 4], fft::Along::new(0).ortho()).to_vec::<f64>()?[0], 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ortho(self) -> Along {
        Along { power: 0.5, ..self }
    }

    /// Divides the forward transform by the number of points, and leaves the inverse unscaled (PyTorch's
    /// `norm="forward"`).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::rfft(&[1.0; 4], fft::Along::new(0).norm_forward()).to_vec::<f64>()?[0], 1.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn norm_forward(self) -> Along {
        Along { power: 1.0, ..self }
    }
}

/// Computes the discrete Fourier transform of a complex array, as `torch.fft.fft` does. With several axes it
/// corresponds to `fft2` and `fftn`.
///
/// ```
/// # use blobmath::*;
/// let z = fft::complex(&[1.0, 2.0], 0);
/// assert_eq!(fft::fft(z, -1).to_vec::<f64>()?, [3.0, 0.0, -1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn fft<'a>(z: impl Into<Expr<'a>>, along: impl Into<Along>) -> Expr<'a> {
    compose("fft", [z.into()], |[z]| transformed(z, along.into(), Transform::Forward))
}

/// Computes the inverse of [`fft`], as `torch.fft.ifft` does.
///
/// ```
/// # use blobmath::*;
/// let z = fft::complex(&[3.0, -1.0], 0);
/// assert_eq!(fft::ifft(z, -1).to_vec::<f64>()?, [1.0, 0.0, 2.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn ifft<'a>(z: impl Into<Expr<'a>>, along: impl Into<Along>) -> Expr<'a> {
    compose("ifft", [z.into()], |[z]| transformed(z, along.into(), Transform::Inverse))
}

/// Computes the discrete Fourier transform of a real array, as `torch.fft.rfft` and `rfftn` do. Along the last of the
/// listed axes it keeps only the first `n / 2 + 1` frequencies, since the others follow by symmetry.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::rfft(Blob::zeros([3, 8], DType::F32)?, [0, 1]).shape()?, [3, 5, 2]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn rfft<'a>(x: impl Into<Expr<'a>>, along: impl Into<Along>) -> Expr<'a> {
    compose("rfft", [x.into()], |[x]| transformed(x, along.into(), Transform::RealForward))
}

/// Computes the inverse of [`rfft`], as `torch.fft.irfft` and `irfftn` do. By default `m` frequencies give `2 (m - 1)`
/// points, so an odd length must be set with [`Along::size`].
///
/// ```
/// # use blobmath::*;
/// let spectrum = fft::rfft(&[1.0, 2.0, 3.0], 0);
/// assert_eq!(fft::irfft(spectrum, fft::Along::new(0).size([3])).round().to_vec::<f64>()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn irfft<'a>(z: impl Into<Expr<'a>>, along: impl Into<Along>) -> Expr<'a> {
    compose("irfft", [z.into()], |[z]| transformed(z, along.into(), Transform::RealInverse))
}

/// Applies the transform `last` along the last of the listed axes, and a complex transform in the same direction along
/// each of the other axes.
fn transformed(x: Expr, Along { axes, size, power }: Along, last: Transform) -> Result<Expr> {
    let (shape, dtype) =
        (if last == Transform::RealForward { x.extents()? } else { points(&x)? }, x.own_dtype());
    dtype.require_float("x")?;
    let axes = axes.in_order(&shape)?;
    ensure!(!axes.is_empty(), Shape, "the signal is {shape}, and there is no axis to transform");
    if let Some(size) = &size {
        ensure!(
            size.len() == axes.len(),
            Shape,
            "the size is {size}, but there are {} axes to transform, and each needs one length",
            axes.len()
        );
    }
    let is_forward = matches!(last, Transform::Forward | Transform::RealForward);
    let (others, power) =
        if is_forward { (Transform::Forward, power) } else { (Transform::Inverse, 1.0 - power) };

    let mut x = x.cast(dtype.compute());
    // The real transform runs first in the forward direction, and last in the inverse direction.
    for step in 0..axes.len() {
        let at = if last == Transform::RealInverse { step } else { axes.len() - 1 - step };
        let (axis, transform) = (axes[at], if at + 1 == axes.len() { last } else { others });
        let natural = if transform == Transform::RealInverse {
            2 * shape[axis].saturating_sub(1)
        } else {
            shape[axis]
        };
        let len = size.as_ref().map_or(natural, |size| size[at]);
        ensure!(
            len > 0,
            Shape,
            "axis {axis} of {shape} would have no points, but needs at least 1"
        );
        Shape::from([len, 2]).count()?;
        let along = if transform == others { axis } else { shape.len() - 1 };
        let operation = Fourier { transform, axis: along, len, scale: (len as f64).powf(-power) };
        let wanted = if transform == Transform::RealInverse { operation.bins() } else { len };
        let (axis, row) = (axis as isize, along as isize);
        let rows = x
            .pad(axis, [0, wanted as isize - shape[axis as usize] as isize], Pad::Constant(0.0))
            .move_axis(axis, row);
        x = Expr::call(operation, [rows]).move_axis(row, axis);
    }
    Ok(x.cast(dtype))
}
