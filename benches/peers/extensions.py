"""The NumPy and PyTorch equivalents of the benchmarks in `src/extensions.rs`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from common import Array, Peers, tensors
from jobs import steps
from torch import Tensor

# Each function takes the `linalg` module of NumPy or of PyTorch as its first argument.
FACTORISATIONS: dict[str, Callable[..., Any]] = {
    "cholesky": lambda linalg, a, _: linalg.cholesky(a),
    "solve": lambda linalg, a, b: linalg.solve(a, b),
    "inv": lambda linalg, a, _: linalg.inv(a),
    "slogdet": lambda linalg, a, _: linalg.slogdet(a)[1],
    "qr": lambda linalg, a, _: linalg.qr(a)[1],
    "svd": lambda linalg, a, _: linalg.svd(a, full_matrices=False)[1],
    "eigh": lambda linalg, a, _: linalg.eigh(a)[0],
    "lstsq": lambda linalg, a, b: linalg.lstsq(a, b)[0],
}


def factorisation(name: str, *arrays: Array) -> Peers:
    operands = [it[0] if len(it) == 1 else it for it in arrays]
    peers: Peers = {"PyTorch": partial(FACTORISATIONS[name], torch.linalg, *tensors(*operands))}
    # NumPy's `lstsq` takes no batch.
    if name != "lstsq" or len(arrays[0]) == 1:
        peers["NumPy"] = partial(FACTORISATIONS[name], np.linalg, *operands)
    return peers


def transform(name: str, x: Array) -> Peers:
    dtype = x.dtype
    x = x.view(np.result_type(dtype, 1j))[..., 0] if name == "fft" else x
    name, [tensor] = name + "2" * (x.ndim == 3), tensors(x)
    theirs, numpys = getattr(torch.fft, name), getattr(np.fft, name)
    return {
        "PyTorch": lambda: torch.view_as_real(theirs(tensor)),
        "NumPy": lambda: numpys(x)[..., None].view(dtype),
    }


def gaussian_process(*arrays: Array) -> Peers:
    (x, y), logs = tensors(*arrays), torch.zeros(6, requires_grad=True)
    identity = torch.eye(len(x))

    def loss(_: int) -> Tensor:
        scales, signal, noise = logs.exp().split([4, 1, 1])
        z = x / scales
        squares = z.square().sum(1)
        distances = squares[:, None] + squares - z @ z.T * 2
        factor = torch.linalg.cholesky((distances * -0.5).exp() * signal + identity * noise)
        whitened = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
        return whitened.square().sum() * 0.5 + factor.diagonal().log().sum()

    return {"PyTorch": steps(torch.optim.Adam([logs], fused=True), loss, 1)}


def spectrogram_loss(*arrays: Array) -> Peers:
    x, target, weight, bias = tensors(*arrays)
    windows = [torch.hann_window(it) for it in (256, 512, 1024)]

    def logs(signal: Tensor, window: Tensor) -> Tensor:
        return (
            torch.stft(signal, len(window), window=window, return_complex=True).abs() + 1e-5
        ).log()

    def loss(_: int) -> Tensor:
        y = torch.nn.functional.linear(x.view(-1, 16), weight, bias).view(x.shape)
        return sum((logs(y, it) - logs(target, it)).abs().mean() for it in windows)

    parameters = [it.requires_grad_() for it in (weight, bias)]
    return {"PyTorch": steps(torch.optim.Adam(parameters, fused=True), loss, 1)}


CASES: dict[str, Callable[..., Peers]] = {
    **{f"linalg_{name}": partial(factorisation, name) for name in FACTORISATIONS},
    **{f"fourier_{name}": partial(transform, name) for name in ("fft", "rfft")},
    "gaussian_process": gaussian_process,
    "spectrogram_loss": spectrogram_loss,
}
