"""The PyTorch equivalents of the benchmarks in `src/operators.rs`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from common import Array, Peers, tensors
from torch import Tensor


def ctc_gradient(x: Tensor, y: Tensor) -> Tensor:
    logs, (steps, batch, _) = x.requires_grad_().log_softmax(2), x.shape
    loss = F.ctc_loss(logs, (y * 15 + 17).long(), [steps] * batch, [y.shape[1]] * batch)
    return torch.autograd.grad(loss, x)[0]


OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "conv3d": lambda x, y: F.conv3d(x, y, padding=1),
    "conv_transpose3d": lambda x, y: F.conv_transpose3d(x, y, stride=2),
    "max_pool3d": lambda x, _: F.max_pool3d(x, 2),
    "pooling_indices": lambda x, _: F.max_pool2d(x, 2, return_indices=True)[1],
    "trilinear": lambda x, _: F.interpolate(x, scale_factor=2, mode="trilinear"),
    "bicubic": lambda x, _: F.interpolate(x, (224, 224), mode="bicubic"),
    "antialias": lambda x, _: F.interpolate(x, (224, 224), mode="bilinear", antialias=True),
    "grid_sample": lambda x, y: F.grid_sample(x, y, align_corners=False),
    "unfold": lambda x, _: F.unfold(x, 3, padding=1),
    "fold": lambda x, _: F.fold(x, (56, 56), 3, padding=1),
    "pixel_shuffle": lambda x, _: F.pixel_shuffle(x, 2),
    "mish": lambda x, _: F.mish(x),
    "lgamma": lambda x, _: (x + 2).lgamma(),
    "erfinv": lambda x, _: (x * 0.99).erfinv(),
    "logcumsumexp": lambda x, _: x.logcumsumexp(1),
    "median": lambda x, _: x.median(1)[0],
    "histogram": lambda x, _: x.histogram(torch.linspace(-1, 1, 65))[0],
    "ctc_loss": ctc_gradient,
}


def peers(name: str, *arrays: Array) -> Peers:
    return {"PyTorch": partial(OPERATORS[name], *tensors(*arrays))}


CASES = {f"operator_{name}": partial(peers, name) for name in OPERATORS}
