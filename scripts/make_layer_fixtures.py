"""Writes what PyTorch gives for the layers of images and of attention, with seeded random options.

A line is a call, its numbers, and after `=` the result's shape. Then come weighted sums of the result
and of each operand's gradient. The operands are waves, which `tests/suite/layer_fixtures.rs` makes too.
"""

import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

pick = random.Random(0).randint
Case = tuple[list[int], list[Tensor], Tensor]


def wave(shape: tuple[int, ...], phase: int) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (steps * steps * 0.37 + phase).sin().reshape(shape)


def operands(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [wave(shape, phase).requires_grad_() for phase, shape in enumerate(shapes, 1)]


def pair(low: int, high: int) -> tuple[int, int]:
    return pick(low, high), pick(low, high)


def conv(is_transposed: bool) -> Case:
    groups, (channels, outputs), extent, size = pick(1, 3), pair(1, 3), pair(5, 8), pair(1, 3)
    stride, padding, dilation = pair(1, 3), pair(0, 2), pair(1, 2)
    more = (pick(0, stride[0] - 1), pick(0, stride[1] - 1)) if is_transposed else (0, 0)
    first = (channels * groups, outputs) if is_transposed else (outputs * groups, channels)
    x, w = given = operands((2, channels * groups, *extent), (*first, *size))
    if is_transposed:
        y = F.conv_transpose2d(x, w, None, stride, padding, more, groups, dilation)
    else:
        y = F.conv2d(x, w, None, stride, padding, dilation, groups)
    return [*x.shape, *w.shape, *stride, *padding, *dilation, *more, groups], given, y


def pool(is_max: bool) -> Case:
    size, stride, (ceil, skips) = pair(1, 4), pair(1, 3), pair(0, 1)
    padding, dilation = (pick(0, size[0] // 2), pick(0, size[1] // 2)), pair(1, 1 + is_max)
    (x,) = given = operands((2, 2, *pair(7, 10)))
    if is_max:
        y = F.max_pool2d(x, size, stride, padding, dilation, bool(ceil))
    else:
        y = F.avg_pool2d(x, size, stride, padding, bool(ceil), not skips)
    return [*x.shape, *size, *stride, *padding, *dilation, ceil, skips], given, y


def resized(call: Callable[[Tensor, tuple[int, int]], Tensor]) -> Callable[[], Case]:
    def case() -> Case:
        size = pair(1, 9)
        (x,) = given = operands((2, 2, *pair(1, 9)))
        return [*x.shape, *size], given, call(x, size)

    return case


def of_layer(layer: torch.nn.Module, shape: tuple[int, ...]) -> list[Tensor]:
    """The input, then the parameters."""
    for phase, parameter in enumerate(layer.double().parameters(), 2):
        parameter.data = wave(tuple(parameter.shape), phase)
    return [*operands(shape), *layer.parameters()]


def norm(groups: int) -> Case:
    layer = torch.nn.GroupNorm(groups, 6) if groups else torch.nn.BatchNorm2d(6)
    given = of_layer(layer, (2, 6, *pair(2, 4)))
    return [*given[0].shape, groups], given, layer(given[0])


def multihead() -> Case:
    heads, length = pick(1, 3), pick(1, 7)
    layer = torch.nn.MultiheadAttention(6, heads, batch_first=True)
    x = (given := of_layer(layer, (2, length, 6)))[0]
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
    return [1, *x.shape, heads], given, layer(x, x, x, attn_mask=hidden)[0]


CASES: dict[str, Callable[[], Case]] = {
    "conv": lambda: conv(False),
    "conv_transpose": lambda: conv(True),
    "max_pool": lambda: pool(True),
    "avg_pool": lambda: pool(False),
    "adaptive_max_pool": resized(F.adaptive_max_pool2d),
    "adaptive_avg_pool": resized(F.adaptive_avg_pool2d),
    "nearest": resized(F.interpolate),
    "bilinear": resized(lambda x, size: F.interpolate(x, size, mode="bilinear")),
    "corners": resized(lambda x, size: F.interpolate(x, size, mode="bilinear", align_corners=True)),
    "batch_norm": lambda: norm(0),
    "group_norm": lambda: norm(pick(1, 3)),
    "multihead": multihead,
}


def weighted(values: Tensor) -> Tensor:
    return (values * wave(tuple(values.shape), 0).add(2)).sum()


def lines() -> Iterator[str]:
    yield f"# By scripts/make_layer_fixtures.py, with PyTorch {torch.__version__}."
    for name, make in CASES.items():
        for _ in range(20 if name.startswith(("conv", "max", "avg")) else 6):
            numbers, given, y = make()
            sums = map(weighted, [y, *torch.autograd.grad(weighted(y), given)])
            results = [*map(str, y.shape), *(f"{total.item():.12g}" for total in sums)]
            yield " ".join([name, *map(str, numbers), "=", *results])


if __name__ == "__main__":
    path = Path(__file__).resolve().parent.parent / "tests/fixtures/layers.txt"
    path.write_text("\n".join([*lines(), ""]))
