"""Times PyTorch on the rows of `devices --bench`. Usage: gpu.py [DEVICE [--small]]"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import cast

import models
import torch
import torch.nn.functional as F
import twins

PRECISIONS = ["f32", "tf32", "bf16"]


def report(name: str, work: Callable[[], object]) -> None:
    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / calls

    seconds(1)
    calls = min(max(int(0.03 / seconds(1)), 1), 300)
    print(
        f"{name:<34}{statistics.median(seconds(calls) for _ in range(11)) * 1e6:>10.1f} µs",
        flush=True,
    )


def streaming(x: torch.Tensor, y: torch.Tensor) -> dict[str, Callable[[], object]]:
    return {
        "copy": lambda: y.copy_(x),
        "axpy": lambda: y.add_(x, alpha=0.5),
        "fused": lambda: y.mul_(0.9).addcmul_(x, x, value=0.1),
        "sum of all": x.sum,
        "sum of rows": lambda: x.sum(0),
        "sum of columns": lambda: x.sum(1),
        "softmax": lambda: x.softmax(1),
        "layer norm": lambda: F.layer_norm(x, x.shape[1:]),
        "transpose": lambda: y.view(x.T.shape).copy_(x.T),
    }


def training_steps() -> dict[str, tuple[Callable[[], torch.nn.Module], torch.Tensor, torch.Tensor]]:
    """For each model: its constructor, a batch on the host, and the batch's labels."""

    def mlp() -> torch.nn.Module:
        linear, relu = torch.nn.Linear, torch.nn.ReLU()
        return torch.nn.Sequential(linear(784, 256), relu, linear(256, 128), relu, linear(128, 10))

    text = torch.randint(65, (12, 64))
    return {
        "MLP": (mlp, torch.rand(128, 784).cpu(), torch.randint(10, (128,))),
        "CNN": (
            partial(twins.Cnn, 28, 10),
            torch.rand(64, 1, 28, 28).cpu(),
            torch.randint(10, (64,)),
        ),
        "GPT": (partial(twins.Gpt, 65), text.cpu(), text),
    }


def set_precision(precision: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "f32"


def in_precision(device: str, precision: str, work: Callable[[], object]) -> Callable[[], object]:
    """Each call enters autocast afresh, because autocast caches the weights that it has cast."""
    set_precision(precision)
    if precision != "bf16":
        return work
    return cast(
        Callable[[], object], torch.autocast(torch.device(device).type, torch.bfloat16)(work)
    )


def report_layers(side: int) -> None:
    """With bf16 operands, PyTorch picks flash attention and cuDNN's tensor-core kernels."""
    for precision in PRECISIONS:
        set_precision(precision)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        x = torch.rand(4, 8, side // 2, 64, dtype=dtype)
        report(
            f"attention {precision}",
            partial(F.scaled_dot_product_attention, x, x, x, is_causal=True),
        )
        image, filters = (
            torch.rand(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
            for shape in [(side // 128, 128, 28, 28), (128, 128, 3, 3)]
        )
        report(f"convolution {precision}", partial(F.conv2d, image, filters, padding=1))
    query, keys = (
        torch.rand(shape, dtype=torch.bfloat16) for shape in [(1, 32, 1, 128), (1, 8, side, 128)]
    )
    report(
        "decoding's attention",
        partial(F.scaled_dot_product_attention, query, keys, keys, enable_gqa=True),
    )
    weights = torch.rand(4 * side, side, dtype=torch.bfloat16)
    for name, rows in ("decoding", 1), ("prompt", side // 8 + 64):
        report(
            f"{name} BF16", partial(F.linear, torch.rand(rows, side, dtype=torch.bfloat16), weights)
        )


def main(device: str = "cuda", small: str = "") -> None:
    torch.set_default_device(device)
    torch.backends.cudnn.benchmark = True
    set_precision("f32")
    side, size = (256, 4 << 20) if small else (4096, 1 << 30)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        a, c = torch.rand(2, side, side, dtype=dtype)
        report(f"GEMM {side}³ {dtype}", partial(torch.mm, a, a, out=c))
    for dtype in torch.float32, torch.bfloat16:
        x, y = torch.rand(2, size // dtype.itemsize // 1024, 1024, dtype=dtype)
        for name, work in streaming(x, y).items():
            report(f"{name} {dtype}", work)
    report_layers(side)
    cases = training_steps()
    # A default device slows each call down.
    torch.set_default_device(None)
    for precision, is_compiled in itertools.product(PRECISIONS, (False, True)):
        for name, (make, batch, labels) in cases.items():
            model = make().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            # All cases compile the same function, and would soon hit the recompilation limit.
            torch.compiler.reset()
            step = models.steps(model, batch, labels, is_compiled)
            label = f"{name} step {precision}{', compiled' if is_compiled else ''}"
            report(label, in_precision(device, precision, step))


if __name__ == "__main__":
    main(*sys.argv[1:])
