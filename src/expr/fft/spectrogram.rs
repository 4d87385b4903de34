//! The short-time Fourier transform, and its inverse.

use super::{Along, complex::points, irfft, rfft};
use crate::{
    base::{DType, Result, Track, ensure},
    expr::{Expr, Pad, compose, methods::overlap_add},
};

/// The signal cannot be recovered where the squares of the overlapping windows add up to less than this (the NOLA
/// condition). PyTorch uses the same bound.
const LEAST_OVERLAP: f64 = 1e-11;

/// The options of [`stft`] and [`istft`], which say how a signal is cut into frames. The defaults are PyTorch's.
///
/// ```
/// # use blobmath::*;
/// let window = fft::Window::Hann.periodic(400, DType::F32)?;
/// let frames = fft::Frames::new(512).hop(160).window(&window);
/// assert_eq!(fft::stft(Blob::zeros([2, 16000], DType::F32)?, &frames).shape()?, [2, 257, 101, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Frames<'a> {
    len: usize,
    hop: usize,
    window: Option<Expr<'a>>,
    padding: Option<Pad>,
    is_normalized: bool,
}

impl<'a> Frames<'a> {
    /// Creates options for frames of `len` samples (PyTorch's `n_fft`). By default the hop is `len / 4` and the window
    /// is rectangular.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::stft(&[1.0; 8], &fft::Frames::new(8)).shape()?, [5, 5, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(len: usize) -> Self {
        Frames {
            len,
            hop: (len / 4).max(1),
            window: None,
            padding: Some(Pad::Reflect),
            is_normalized: false,
        }
    }

    /// Sets the number of samples from the start of one frame to the start of the next (PyTorch's `hop_length`).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::stft(&[1.0; 8], &fft::Frames::new(8).hop(4)).shape()?, [5, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn hop(self, hop: usize) -> Self {
        Frames { hop, ..self }
    }

    /// Sets the window: a vector that multiplies each frame, such as a [`Window`](super::Window). A window that is
    /// shorter than a frame is centred in it, and padded with zeros.
    ///
    /// ```
    /// # use blobmath::*;
    /// let frames = fft::Frames::new(4).window(&[0.5, 0.5]);
    /// assert_eq!(fft::stft(&[1.0; 4], &frames).to_vec::<f64>()?[0], 1.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn window(self, window: impl Into<Expr<'a>>) -> Self {
        Frames { window: Some(window.into()), ..self }
    }

    /// Sets how both ends of the signal are padded (PyTorch's `pad_mode`), so that frame `t` is centred on sample
    /// `t * hop`. The default is `Pad::Reflect`. With `None` there is no padding and frame `t` starts at that sample,
    /// as with PyTorch's `center=False`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::stft(&[1.0; 8], &fft::Frames::new(8).padding(None)).shape()?, [5, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn padding(self, padding: impl Into<Option<Pad>>) -> Self {
        Frames { padding: padding.into(), ..self }
    }

    /// Divides each frame's spectrum by the square root of the frame length (PyTorch's `normalized=True`).
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(fft::stft(&[1.0; 4], &fft::Frames::new(4).normalized()).to_vec::<f64>()?[0], 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn normalized(self) -> Self {
        Frames { is_normalized: true, ..self }
    }

    /// The number of padding samples on each side of the signal.
    fn margin(&self) -> usize {
        self.padding.map_or(0, |_| self.len / 2)
    }

    fn along(&self) -> Along {
        let along = Along::new(-1).size([self.len]);
        if self.is_normalized { along.ortho() } else { along }
    }

    /// Returns the window, zero-padded to the frame length, in the compute dtype of a signal of `dtype`.
    fn taper(&self, dtype: DType) -> Result<Expr<'a>> {
        let Frames { len, hop, .. } = *self;
        ensure!(
            len > 0 && hop > 0,
            Argument,
            "the frames have {len} samples and a hop of {hop}, but both must be 1 or more"
        );
        dtype.require_float("the signal")?;
        let window = self.window.clone().unwrap_or_else(|| Expr::from(1.0).broadcast([len]));
        let shape = window.extents()?;
        window.own_dtype().require_float("the window")?;
        ensure!(
            shape.len() == 1 && (1..=len).contains(&shape[0]),
            Shape,
            "the window is {shape}, but must be a vector of 1 to {len} elements"
        );
        let rest = len - shape[0];
        Ok(window.cast(dtype.compute()).pad(0, [rest / 2, rest.div_ceil(2)], Pad::Constant(0.0)))
    }
}

/// Computes the short-time Fourier transform of real signals along the last axis, as `torch.stft` does.
///
/// The result has shape `(.., frequencies, frames, 2)`, with `len / 2 + 1` frequencies for frames of `len` samples. Its
/// [`abs`](super::abs) is the spectrogram.
///
/// ```
/// # use blobmath::*;
/// let spectrogram = fft::abs(fft::stft(&[1.0; 4], &fft::Frames::new(2).hop(2)));
/// assert_eq!(spectrogram.to_vec::<f64>()?, [2.0, 2.0, 2.0, 0.0, 0.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn stft<'a>(signal: impl Into<Expr<'a>>, frames: &Frames<'a>) -> Expr<'a> {
    compose("stft", [signal.into()], |[x]| {
        let (dtype, margin) = (x.own_dtype(), frames.margin());
        let (window, x) = (frames.taper(dtype)?, x.cast(dtype.compute()));
        let padded = x.pad(-1, [margin; 2], frames.padding.unwrap_or(Pad::Edge));
        Ok(rfft(padded.windows(-1, frames.len, frames.hop) * window, frames.along())
            .swap_axes(-3, -2)
            .cast(dtype))
    })
}

/// Computes the inverse short-time Fourier transform, as `torch.istft` does. The result is the signal whose [`stft`] is
/// nearest to `spectrum`.
///
/// Each signal has `len` samples. With `None`, it has as many samples as the frames cover, not counting their padding.
/// It is an error if the windows leave a gap.
///
/// ```
/// # use blobmath::*;
/// let (window, signal) = (fft::Window::Hann.periodic(4, DType::F64)?, &[1.0, 5.0, 2.0, 7.0, 3.0]);
/// let frames = fft::Frames::new(4).window(&window);
/// assert_eq!(fft::istft(fft::stft(signal, &frames), &frames, 5).round().to_vec::<f64>()?, signal);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn istft<'a>(
    spectrum: impl Into<Expr<'a>>,
    frames: &Frames<'a>,
    len: impl Into<Option<usize>>,
) -> Expr<'a> {
    compose("istft", [spectrum.into()], |[z]| {
        let (shape, dtype, bins) = (points(&z)?, z.own_dtype(), frames.len / 2 + 1);
        let (window, axis) = (frames.taper(dtype)?, shape.len().saturating_sub(2));
        ensure!(
            shape.len() >= 2 && shape[axis] == bins && shape[axis + 1] > 0,
            Shape,
            "the spectrum is {}, but must be (.., {bins}, frames, 2), with at least one frame",
            z.0.shape
        );
        let (&Frames { len: taps, hop, .. }, positions, margin) =
            (frames, shape[axis + 1], frames.margin());
        ensure!(
            hop <= taps,
            Argument,
            "the hop is {hop}, which leaves gaps between frames of {taps} samples"
        );
        let track = Track {
            extent: 0,
            positions,
            taps,
            stride: hop,
            dilation: 1,
            padding: margin as isize,
        };
        let len = len.into().unwrap_or(track.reach() - 2 * margin);
        let track = Track { extent: len.min(track.reach() - margin), ..track };

        let tapered = irfft(z.cast(dtype.compute()).swap_axes(-3, -2), frames.along()) * &window;
        let weights = overlap_add(window.square().broadcast([positions, taps]), 0, track)?;
        let weights = weights.clone().provided(
            !weights.lt(LEAST_OVERLAP),
            "the windows do not overlap everywhere, so the signal cannot be recovered",
        );
        let signal = overlap_add(tapered, axis, track)? / weights;
        Ok(signal.pad(-1, [0, len - track.extent], Pad::Constant(0.0)).cast(dtype))
    })
}
