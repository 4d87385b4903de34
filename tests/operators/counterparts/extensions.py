"""Linear algebra and Fourier transforms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from remote import bm, fft, linalg, refuse

from .common import Table, cast, listed, mt, number, positions
from .reductions import norm as vector_norm
from .shapes import MODES, movedim


def turned(x: Any, upper: bool) -> Any:
    return mt(x) if upper else x


def solve(a: Any, b: Any, left: bool = True, solver: Any = linalg.solve) -> Any:
    if not left:
        return mt(solver(mt(a), mt(b)))
    return solver(a, b.unsqueeze(-1)).squeeze(-1) if b.shape == a.shape[:-1] else solver(a, b)


def solve_triangular(
    a: Any, b: Any, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    triangle = {"upper": upper == left, "unit_diagonal": unitriangular}
    return turned(
        linalg.solve_triangular(turned(a, not left), turned(b, not left), triangle), not left
    )


def cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    return linalg.cholesky_solve(turned(factor, upper), b)


def matrix_norm(
    x: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Any:
    result = linalg.matrix_norm(movedim(cast(x, dtype), dim, [-2, -1]), ord)
    return result.reshape(x.sum({"keep": dim}).shape) if keepdim else result


def norm(x: Any, ord: Any = None, dim: Any = None, **options: Any) -> Any:
    if ord is None or (x.ndim if dim is None else len(listed(dim))) != 2:
        return vector_norm(x, ord, dim, **options)
    return matrix_norm(x, ord, dim or (0, 1), **options)


def relative(
    x: Any, rcond: Any = None, hermitian: bool = False, rtol: Any = None, atol: Any = None
) -> Any:
    rtol = number(rcond if rtol is None else rtol)
    return (
        rtol
        if atol is None and not isinstance(rtol, list)
        else refuse("there is only one relative tolerance")
    )


def qr(x: Any, mode: str = "reduced") -> Any:
    return linalg.qr(x, "Full" if mode == "complete" else "Reduced")


def without_signs(u: Any, s: Any, vh: Any) -> Any:
    """Removes the arbitrary signs from either library's singular vectors."""
    if isinstance(s, torch.Tensor):
        return u[..., : s.shape[-1]].abs(), s, vh[..., : s.shape[-1], :].abs()
    return u.slice(-1, 0, s.shape[-1]).abs(), s, vh.slice(-2, 0, s.shape[-1]).abs()


def svd(x: Any, full_matrices: bool = True, **_: Any) -> Any:
    return without_signs(*linalg.svd(x, "Full" if full_matrices else "Reduced"))


def polar(x: Any) -> Any:
    u, s, vh = linalg.svd(x, "Reduced")
    return u @ vh, mt(vh) * s.unsqueeze(-2) @ vh


def square_root(x: Any) -> Any:
    values, vectors = linalg.eigh(x)
    return vectors * values.sqrt().unsqueeze(-2) @ mt(vectors)


def tensorsolve(a: Any, b: Any, dims: Any = None) -> Any:
    a = movedim(a, dims, list(range(-len(dims), 0))) if dims else a
    return linalg.solve(a.reshape([b.size, b.size]), b.flatten(0)).reshape(a.shape[b.ndim :])


def cross(x: Any, y: Any, dim: Any = -1) -> Any:
    return linalg.cross(x.move_axis(dim, -1), y.move_axis(dim, -1)).move_axis(-1, dim)


def transform(
    function: Callable[..., Any], default_dim: Any, is_reversed: bool = False
) -> Callable[..., Any]:
    """The Hermitian transforms go the other way, and so `is_reversed` swaps the norms."""

    def apply(
        x: Any, n: Any = None, s: Any = None, dim: Any = default_dim, norm: Any = None
    ) -> Any:
        size = None if (n or s) is None else listed(n or s)
        dim = list(range(-len(size), 0)) if dim is None and size else dim
        is_forward = norm != "ortho" and (norm == "forward") != is_reversed
        return function(
            x, {"axes": dim, "size": size, "ortho": norm == "ortho", "norm_forward": is_forward}
        )

    return apply


TRANSFORMS: Table = {
    "fft": lambda x, along: fft.fft(fft.complex(x, 0), along),
    "ifft": lambda x, along: fft.ifft(fft.complex(x, 0), along),
    "rfft": fft.rfft,
    "irfft": lambda x, along: fft.irfft(fft.complex(x, 0), along),
    "hfft": lambda x, along: fft.irfft(fft.complex(x, 0), along),
    "ihfft": lambda x, along: fft.conj(fft.rfft(x, along)),
}


def shift(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None: function(
        x, range(x.ndim) if dim is None else [it % x.ndim for it in listed(dim)]
    )


def frames(
    n_fft: int,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    **options: Any,
) -> dict[str, Any]:
    if options.get("onesided") is False or (window is not None and window.ndim > 1):
        refuse("only real signals and windows have spectrograms")
    window = bm.broadcast(1.0, [win_length]) if window is None and win_length else window
    padding = MODES.get(pad_mode, [0]) if center else None
    return {
        "len": n_fft,
        "hop": hop_length,
        "window": window,
        "padding": padding,
        "normalized": normalized,
    }


def window(shape: Any, count: int, sym: bool = True, dtype: Any = None, **_: Any) -> Any:
    return (fft.symmetric if sym else fft.periodic)(shape, count, dtype)


def from_middle(count: int, sym: bool, dtype: Any) -> Any:
    return positions(count).cast(dtype) - (count - (sym or count == 1)) / 2


TABLE: Table = {
    "linalg.cholesky linalg.cholesky_ex": lambda x, upper=False: turned(
        linalg.cholesky(turned(x, upper)), upper
    ),
    "cholesky_solve": cholesky_solve,
    "cholesky_inverse": lambda x, upper=False: linalg.inv(turned(x, upper) @ turned(x, not upper)),
    "linalg.solve linalg.solve_ex": solve,
    "linalg.solve_triangular": solve_triangular,
    "triangular_solve": lambda b, a, upper=True, transpose=False, unitriangular=False: (
        solve_triangular(turned(a, transpose), b, upper != transpose, True, unitriangular)
    ),
    "linalg.inv linalg.inv_ex": linalg.inv,
    "linalg.det": linalg.det,
    "linalg.slogdet": linalg.slogdet,
    "logdet": lambda x: linalg.slogdet(x)[0].log() + linalg.slogdet(x)[1],
    "linalg.qr": qr,
    "linalg.svd": svd,
    "svd": lambda x, some=True: svd(x, not some),
    "linalg.svdvals": linalg.svdvals,
    "linalg.eigh": lambda x, UPLO="L": [it.abs() for it in linalg.eigh(turned(x, UPLO == "U"))],
    "linalg.eigvalsh": lambda x, UPLO="L": linalg.eigvalsh(turned(x, UPLO == "U")),
    "linalg.lstsq linalg.lstsq.grad_oriented": lambda a, b, driver=None: solve(
        a, b, solver=lambda a, b: linalg.lstsq(a, b, None)
    ),
    "linalg.pinv pinverse": lambda x, **options: linalg.pinv(x, relative(x, **options)),
    "linalg.pinv.singular": lambda a, b: linalg.pinv(a @ mt(b), None),
    "linalg.matrix_rank linalg.matrix_rank.hermitian": lambda x, **options: linalg.matrix_rank(
        x, relative(x, **options)
    ),
    "linalg.matrix_power": linalg.matrix_power,
    "linalg.matrix_norm norm.nuc": matrix_norm,
    "linalg.norm linalg.norm.subgradients_at_zero": norm,
    "linalg.cond": lambda x: linalg.matrix_norm(x, 2) / linalg.matrix_norm(x, -2),
    "linalg.polar": polar,
    "linalg.matrix_sqrth": square_root,
    "linalg.tensorinv": lambda x, ind=2: linalg.inv(
        x.reshape([math.prod(x.shape[ind:])] * 2)
    ).reshape(x.shape[ind:] + x.shape[:ind]),
    "linalg.tensorsolve": tensorsolve,
    "linalg.vander": lambda x, N=None: (
        x.reshape([*(x.shape or [1]), 1]) ** positions(N or x.shape[-1]).cast(x.dtype)
    ),
    "linalg.cross": cross,
    "cross": lambda x, y, dim=None: cross(x, y, x.shape.index(3) if dim is None else dim),
    "trace": linalg.trace,
    **{
        f"fft.{name}{suffix}": transform(function, dim, "h" in name)
        for name, function in TRANSFORMS.items()
        for suffix, dim in {"": -1, "2": (-2, -1), "n": None}.items()
    },
    "fft.fftshift": shift(fft.fftshift),
    "fft.ifftshift": shift(fft.ifftshift),
    "stft": lambda x, *args, **options: fft.stft(x, frames(*args, **options)),
    "istft": lambda z, *args, length=None, **options: fft.istft(
        z, frames(*args, **options), length
    ),
    "complex": fft.complex,
    "polar": fft.polar,
    "imag": fft.imag,
    "angle": lambda x: fft.angle(fft.complex(x, 0)),
    "real": lambda x: fft.real(fft.complex(x, 0)),
    "conj conj_physical": lambda x: fft.real(fft.conj(fft.complex(x, 0))),
    **{
        f"signal.windows.{name.lower()}": lambda count, shape=name, **options: window(
            shape, count, **options
        )
        for name in ("Hann", "Hamming", "Blackman", "Bartlett")
    },
    "signal.windows.kaiser": lambda count, beta=12.0, **options: window(beta, count, **options),
    "signal.windows.cosine": lambda count, sym, dtype, **_: (
        from_middle(count, sym, dtype) * (math.pi / max(count + (not sym), 1))
    ).cos(),
    "signal.windows.gaussian": lambda count, std, sym, dtype, **_: (
        (from_middle(count, sym, dtype) / std).square() / -2
    ).exp(),
}

# The references for operators whose results are not unique.
REFERENCES: Table = {
    "linalg.svd": lambda *args, **options: without_signs(*torch.linalg.svd(*args, **options)),
    "svd": lambda x, some=True: without_signs(*torch.linalg.svd(x, not some)),
    "linalg.eigh": lambda *args, **options: [
        it.abs() for it in torch.linalg.eigh(*args, **options)
    ],
}
