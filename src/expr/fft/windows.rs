//! Window functions, which taper the frames of a signal.

use std::f64::consts::TAU;

use crate::{
    base::{DType, Result, ensure},
    blob::Blob,
    context::current,
};

/// A window function. [`Window::periodic`] and [`Window::symmetric`] sample it into a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Window {
    /// A raised cosine that falls to 0.
    Hann,
    /// A raised cosine that falls to 0.08.
    Hamming,
    /// A sum of two cosines, with lower side lobes.
    Blackman,
    /// A triangle.
    Bartlett,
    /// The Kaiser window with this beta, from 0 to 700. A larger beta gives a narrower window. PyTorch's default is 12.
    Kaiser(f64),
}

impl Window {
    /// Returns the periodic window of `len` samples, for spectrograms. It is the symmetric window of `len + 1` samples
    /// without the last sample, and is the default of `torch.hann_window` and PyTorch's other window functions.
    ///
    /// ```
    /// # use blobmath::*;
    /// let window = fft::Window::Bartlett.periodic(4, DType::F64)?;
    /// assert_eq!(window.to_vec::<f64>()?, [0.0, 0.5, 1.0, 0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A `DType` error if `dtype` is not a float, and an `Argument` error if a Kaiser window's beta is out of range.
    #[track_caller]
    pub fn periodic(self, len: usize, dtype: DType) -> Result<Blob> {
        current::operation("Window::periodic", || self.sampled(len, len, dtype))
    }

    /// Returns the symmetric window of `len` samples, for filter design. It matches NumPy's windows, and PyTorch's with
    /// `periodic=False`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let window = fft::Window::Bartlett.symmetric(3, DType::F64)?;
    /// assert_eq!(window.to_vec::<f64>()?, [0.0, 1.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Window::periodic`].
    #[track_caller]
    pub fn symmetric(self, len: usize, dtype: DType) -> Result<Blob> {
        current::operation("Window::symmetric", || self.sampled(len, len.saturating_sub(1), dtype))
    }

    fn sampled(self, len: usize, period: usize, dtype: DType) -> Result<Blob> {
        dtype.require_float("the window")?;
        if let Window::Kaiser(beta) = self {
            ensure!(
                (0.0..=700.0).contains(&beta),
                Argument,
                "beta is {beta}, but must be from 0 to 700"
            );
        }
        let mut values = Blob::zeros([len], DType::F64)?;
        for (at, value) in values.as_mut_slice::<f64>()?.iter_mut().enumerate() {
            *value =
                if len == 1 { 1.0 } else { self.at(at.min(period - at) as f64 / period as f64) };
        }
        values.cast(dtype).eval()
    }

    /// The window's value at `place`, which runs from 0 at the start of the window to 0.5 at its middle.
    fn at(self, place: f64) -> f64 {
        let cosine = |cycles: f64| libm::cos(TAU * cycles * place);
        match self {
            Window::Hann => 0.5 - 0.5 * cosine(1.0),
            Window::Hamming => 0.54 - 0.46 * cosine(1.0),
            Window::Blackman => 0.42 + 0.08 * cosine(2.0) - 0.5 * cosine(1.0),
            Window::Bartlett => 2.0 * place,
            Window::Kaiser(beta) => {
                bessel_i0(2.0 * beta * (place * (1.0 - place)).sqrt()) / bessel_i0(beta)
            }
        }
    }
}

/// The modified Bessel function of order 0, by its power series.
fn bessel_i0(x: f64) -> f64 {
    let (mut sum, mut term, mut k) = (1.0, 1.0, 0.0);
    while term > sum * f64::EPSILON / 4.0 {
        k += 1.0;
        term *= (x / (2.0 * k)).powi(2);
        sum += term;
    }
    sum
}
