//! Complex arithmetic on `[real, imaginary]` pairs of floats. Addition and scaling by a real number need no helper,
//! since the ordinary operators work on the pairs.

use crate::{
    base::{Result, Shape, ensure},
    expr::{Expr, compose, graph::Operation, stack},
};

/// Builds complex numbers from real and imaginary parts, as `torch.complex` does. The parts broadcast together, so
/// `complex(x, 0)` makes a real array complex.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::complex(&[1.0, 2.0], 0).to_vec::<f64>()?, [1.0, 0.0, 2.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn complex<'a>(real: impl Into<Expr<'a>>, imag: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("complex", [real.into(), imag.into()], |[real, imag]| {
        let both = &real + &imag;
        let (shape, dtype) = (both.extents()?, both.own_dtype());
        dtype.require_float("the real part")?;
        Ok(stack(-1, [real, imag].map(|part| part.cast(dtype).broadcast(&shape))))
    })
}

/// Builds complex numbers from their absolute values and angles, as `torch.polar` does.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::polar(&[2.0], 0.0).to_vec::<f64>()?, [2.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn polar<'a>(abs: impl Into<Expr<'a>>, angle: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("polar", [abs.into(), angle.into()], |[abs, angle]| {
        Ok(complex(&abs * angle.clone().cos(), abs * angle.sin()))
    })
}

/// Returns the real parts of a complex array, as `torch.real` does.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::real(&[3.0, 4.0]).item()?, 3.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn real<'a>(z: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("real", [z.into()], |[z]| parts(z).map(|[real, _]| real))
}

/// Returns the imaginary parts of a complex array, as `torch.imag` does.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::imag(&[3.0, 4.0]).item()?, 4.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn imag<'a>(z: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("imag", [z.into()], |[z]| parts(z).map(|[_, imag]| imag))
}

/// Returns the complex conjugates, as `torch.conj` does.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::conj(&[3.0, 4.0]).to_vec::<f64>()?, [3.0, -4.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn conj<'a>(z: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("conj", [z.into()], |[z]| parts(z).map(|[real, imag]| complex(real, -imag)))
}

/// Returns the absolute values (magnitudes) of a complex array, as `torch.abs` does. The gradient at 0 is 0.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::abs(&[3.0, 4.0]).item()?, 5.0);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn abs<'a>(z: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("abs", [z.into()], |[z]| {
        // `stft` ends in a transpose. Taking the absolute values before that transpose lets the complex pairs and their
        // gradient keep their order in memory. A transpose node that the caller still holds must stay in the graph,
        // since the caller may ask for its gradient.
        if let Some(Operation::Swap(a, b)) = z.0.operation()
            && usize::from(a.max(b)) < points(&z)?.len()
            && !z.0.is_shared()
        {
            return Ok(abs(Expr(z.0.arg(0).clone())).swap_axes(a.into(), b.into()));
        }
        parts(z).map(|[real, imag]| real.hypot(imag))
    })
}

/// Returns the angles (phases) of a complex array, from -π to π, as `torch.angle` does.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::angle(&[-1.0, 0.0]).item()?, std::f64::consts::PI);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn angle<'a>(z: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("angle", [z.into()], |[z]| parts(z).map(|[real, imag]| imag.atan2(real)))
}

/// Multiplies two complex arrays element by element. The operands broadcast.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::mul(&[1.0, 2.0], &[0.0, 1.0]).to_vec::<f64>()?, [-2.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn mul<'a>(z: impl Into<Expr<'a>>, w: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("mul", [z.into(), w.into()], |[z, w]| {
        let ([a, b], [c, d]) = (parts(z)?, parts(w)?);
        Ok(complex(&a * &c - &b * &d, a * d + b * c))
    })
}

/// Divides two complex arrays element by element. The operands broadcast.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(fft::div(&[-2.0, 1.0], &[0.0, 1.0]).to_vec::<f64>()?, [1.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn div<'a>(z: impl Into<Expr<'a>>, w: impl Into<Expr<'a>>) -> Expr<'a> {
    compose("div", [z.into(), w.into()], |[z, w]| {
        // Divide by `|w|` twice, because `|w|²` could overflow.
        let length = abs(&w).unsqueeze(-1);
        Ok(mul(z, conj(w / &length)) / length)
    })
}

/// Checks that `z` is a complex array, and returns its shape without the last axis of size 2.
pub(super) fn points(z: &Expr) -> Result<Shape> {
    let shape = z.extents()?;
    z.own_dtype().require_float("a complex array")?;
    ensure!(
        shape.last() == Some(&2),
        Shape,
        "the array is {shape}, but the last axis of a complex array must have size 2: see `fft::complex`"
    );
    Ok(shape.without_axis(shape.len() - 1))
}

fn parts(z: Expr) -> Result<[Expr; 2]> {
    points(&z).map(|_| [0, 1].map(|part| z.clone().index(-1, part)))
}
