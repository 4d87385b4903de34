//! Fourier transforms and spectrograms: the array API standard's `fft` extension, plus `stft` and `istft`. Values and
//! gradients match PyTorch's. This module needs the Cargo feature `fft`.
//!
//! **A complex array is a float array whose last axis has size 2**: the real part and then the imaginary part, as in
//! `torch.view_as_real`. Axis numbers ignore that last axis, so -1 is the last axis of the signal.
//!
//! A transform of any length takes `O(n log n)` time. 16-bit floats are computed in `f32`. On a GPU context the
//! transforms run on the host.
//!
//! ```
//! use blobmath::*;
//!
//! // A circular convolution, which here shifts the signal by one.
//! let (signal, kernel) = (&[1.0, 2.0, 3.0, 4.0], &[0.0, 1.0, 0.0, 0.0]);
//! let product = fft::mul(fft::rfft(signal, -1), fft::rfft(kernel, -1));
//! assert_eq!(fft::irfft(product, -1).round().to_vec::<f64>()?, [4.0, 1.0, 2.0, 3.0]);
//! # Ok::<(), Error>(())
//! ```

mod complex;
mod frequencies;
mod spectrogram;
mod transforms;
mod windows;

pub use complex::{abs, angle, complex, conj, div, imag, mul, polar, real};
pub use frequencies::{fftfreq, fftshift, ifftshift, rfftfreq};
pub use spectrogram::{Frames, istft, stft};
pub use transforms::{Along, fft, ifft, irfft, rfft};
pub use windows::Window;
