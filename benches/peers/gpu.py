"""PyTorch's times for the rows of `devices --bench`. Usage: gpu.py [DEVICE [--small]]"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import models
import torch
import torch.nn.functional as F
import twins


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
        f"{name:<30}{statistics.median(seconds(calls) for _ in range(11)) * 1e6:>10.1f} µs",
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
    """How each model is made, a batch on the host, and its labels."""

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


def main(device: str = "cuda", small: str = "") -> None:
    torch.set_default_device(device)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    side, size = (256, 4 << 20) if small else (4096, 1 << 30)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        a, c = torch.rand(2, side, side, dtype=dtype)
        report(f"GEMM {side}³ {dtype}", partial(torch.mm, a, a, out=c))
    for dtype in torch.float32, torch.bfloat16:
        x, y = torch.rand(2, size // dtype.itemsize // 1024, 1024, dtype=dtype)
        for name, work in streaming(x, y).items():
            report(f"{name} {dtype}", work)
    x = torch.rand(4, 8, side // 2, 64)
    report("causal attention", partial(F.scaled_dot_product_attention, x, x, x, is_causal=True))
    cases = training_steps()
    # A default device slows each call down.
    torch.set_default_device(None)
    for is_compiled in False, True:
        for name, (make, batch, labels) in cases.items():
            step = models.steps(make().to(device), batch, labels, is_compiled)
            report(f"{name} step{', compiled' if is_compiled else ''}", step)


if __name__ == "__main__":
    main(*sys.argv[1:])
