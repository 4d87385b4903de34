//! The module `fft`.

use blobmath::fft::{self, Frames};

use super::*;

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    const Z: Operand = shaped("x", |case| [&case.dims[..], &[2]].concat());
    const SIGNALS: Operand = shaped("x", |case| vec![case.dims[0], case.dims[1] + 64]);
    const SPECTRA: Operand = shaped("x", |case| vec![case.dims[0], 33, case.dims[1] / 32 + 2, 2]);
    const WIDE: &[DType] = &[F32, F64];
    let (real, reals, complex, both) = (Family(WIDE, &[X]), Family(WIDE, &[X, Y]), Family(WIDE, &[Z]), Family(WIDE, const { &[Z, Operand { name: "y", ..Z }] }));
    vec![
        complex.value("fft::fft", |g| fft::fft(g.x(), g.axis), ["", "torch.view_as_real(torch.fft.fft(torch.view_as_complex(x.contiguous()), dim=axis))"]).grows(2.0),
        complex.value("fft::ifft", |g| fft::ifft(g.x(), g.axis), ["", "torch.view_as_real(torch.fft.ifft(torch.view_as_complex(x.contiguous()), dim=axis))"]).grows(2.0),
        real.value("fft::rfft", |g| fft::rfft(g.x(), g.axis), ["", "torch.view_as_real(torch.fft.rfft(x, dim=axis))"]),
        complex.value("fft::irfft", |g| fft::irfft(g.x(), g.axis), ["", "torch.fft.irfft(torch.view_as_complex(x.contiguous()), dim=axis)"]).grows(2.0),
        Family(WIDE, &[SIGNALS]).value("fft::stft", |g| fft::stft(g.x(), &Frames::new(64)), ["", "torch.view_as_real(x.stft(64, return_complex=True))"]).rank(2).grows(32.0),
        Family(WIDE, &[SPECTRA]).value("fft::istft", |g| fft::istft(g.x(), &Frames::new(64), None), ["", "torch.view_as_complex(x.contiguous()).istft(64)"]).rank(2).grows(32.0),
        real.value("fft::fftshift", |g| fft::fftshift(g.x(), &[g.axis as usize]), ["np.fft.fftshift(x, axis)", "torch.fft.fftshift(x, axis)"]),
        real.value("fft::ifftshift", |g| fft::ifftshift(g.x(), &[g.axis as usize]), ["np.fft.ifftshift(x, axis)", "torch.fft.ifftshift(x, axis)"]),
        real.value("fft::fftfreq", |g| fft::fftfreq(g.n, 1.0, g.dtype), ["np.fft.fftfreq(n)", "torch.fft.fftfreq(n, dtype=dtype)"]).rank(1),
        real.value("fft::rfftfreq", |g| fft::rfftfreq(g.n, 1.0, g.dtype), ["np.fft.rfftfreq(n)", "torch.fft.rfftfreq(n, dtype=dtype)"]).rank(1),
        reals.value("fft::complex", |g| fft::complex(g.x(), g.y()), ["", "torch.view_as_real(torch.complex(x, y))"]),
        reals.value("fft::polar", |g| fft::polar(g.x(), g.y()), ["", "torch.view_as_real(torch.polar(x, y))"]),
        complex.value("fft::real", |g| fft::real(g.x()), ["x[..., 0].copy()", "out.copy_(x[..., 0])"]).grows(2.0),
        complex.value("fft::imag", |g| fft::imag(g.x()), ["x[..., 1].copy()", "out.copy_(x[..., 1])"]).grows(2.0),
        complex.value("fft::conj", |g| fft::conj(g.x()), ["", "torch.view_as_real(torch.view_as_complex(x.contiguous()).conj_physical())"]).grows(2.0),
        complex.value("fft::abs", |g| fft::abs(g.x()), ["", "torch.view_as_complex(x.contiguous()).abs()"]).grows(2.0),
        complex.value("fft::angle", |g| fft::angle(g.x()), ["", "torch.view_as_complex(x.contiguous()).angle()"]).grows(2.0),
        both.value("fft::mul", |g| fft::mul(g.x(), g.y()), ["", "torch.view_as_real(torch.view_as_complex(x.contiguous()) * torch.view_as_complex(y.contiguous()))"]).grows(2.0),
        both.value("fft::div", |g| fft::div(g.x(), g.y()), ["", "torch.view_as_real(torch.view_as_complex(x.contiguous()) / torch.view_as_complex(y.contiguous()))"]).grows(2.0),
    ]
}
