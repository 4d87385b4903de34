"""Writes the fixtures: what NumPy and PyTorch compute, for `cargo test` to compare with.

A `given` line sets the operands of the lines after it. Any other line is a call, its parameters,
then `=` for exact results or `~` for rounded ones. An operand is a dtype, a shape and values.
"""

import gzip
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F

Array = npt.NDArray[Any]
ROOT = Path(__file__).resolve().parent.parent

FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
INTEGERS: dict[str, Any] = {
    f"{kind[0]}{bits}": np.dtype(f"{kind}{bits}").type
    for bits in (8, 16, 32, 64)
    for kind in ("uint", "int")
}
DTYPES: dict[str, Any] = {"bool": np.bool_, **INTEGERS, **FLOATS}
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}

aten = torch.ops.aten
SMOOTH: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in ["sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos"]
    },
    **{name: getattr(torch, name) for name in ["erf", "tanh", "sigmoid"]},
    "recip": torch.reciprocal,
    "stanh": lambda x: 1.7159047 * torch.tanh(0.66666667 * x),
    "softplus": lambda x: F.softplus(x, threshold=40),
    "gelu": lambda x: with_limits(x, F.gelu(x), -0.0, math.inf),
    "gelu_tanh": lambda x: with_limits(x, F.gelu(x, approximate="tanh"), -0.0, math.inf),
    "silu": lambda x: with_limits(x, F.silu(x), -0.0, math.inf),
    "tanh_grad": lambda y: aten.tanh_backward(torch.ones_like(y), y),
    "stanh_grad": lambda y: 0.66666667 * (1.7159047 - y * y / 1.7159047),
    "sigmoid_grad": lambda y: aten.sigmoid_backward(torch.ones_like(y), y),
    "gelu_grad": lambda x: with_limits(x, aten.gelu_backward(torch.ones_like(x), x), 0.0, 1.0),
    "silu_grad": lambda x: with_limits(x, aten.silu_backward(torch.ones_like(x), x), 0.0, 1.0),
}
ANY_DTYPE: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "is_nan": lambda x, _: np.isnan(x),
    "is_finite": lambda x, _: np.isfinite(x),
    "clamp": lambda x, y: np.minimum(np.maximum(x, y), y[::-1]),
    "select": lambda x, y: np.where(x < y, y[::-1], x),
}
NUMBERS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": lambda x, _: -x,
    "abs": lambda x, _: np.abs(x),
    "sign": lambda x, _: np.sign(x),
    "square": lambda x, _: np.square(x),
    "floor": lambda x, _: np.floor(x),
    "ceil": lambda x, _: np.ceil(x),
    "round": lambda x, _: np.round(x),
    "relu": lambda x, _: np.maximum(x, np.zeros_like(x)),
    "relu_grad": lambda x, _: (x > 0).astype(x.dtype),
}

generator = np.random.default_rng(0)


def with_limits(x: torch.Tensor, y: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """PyTorch's formulas give NaN at an infinity, where the functions have these limits."""
    return y.masked_fill(x == -math.inf, low).masked_fill(x == math.inf, high)


def operand(array: Array) -> str:
    array = np.asarray(array)
    name = NAMES[array.dtype]
    if name in FLOATS:
        shortest = np.float64 if name == "f64" else np.float32
        values = [str(shortest(x)) for x in array.flat]
    else:
        values = [str(int(x)) for x in array.flat]
    return " ".join([name, f"({','.join(map(str, array.shape))})", *values])


def line(start: str, *arrays: Array) -> str:
    return f"{start} {' | '.join(map(operand, arrays))}"


def wide(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float64))


def like(array: Array, tensor: torch.Tensor) -> Array:
    return np.asarray(tensor.detach().numpy(), array.dtype)


def special(name: str) -> Array:
    """Twelve values, the hard ones of a dtype among them."""
    dtype = DTYPES[name]
    if name in FLOATS:
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        values = [0.0, -0.0, 1, -1, 0.3, -2.5, 3.5, 100, tiny, math.inf, -math.inf, math.nan]
        return np.array(values, dtype)
    if name == "bool":
        return np.array([True, False, False] * 4)
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.concatenate([np.array([0, 1, -1, 2, -7, 7, 100, -100, 3, 3]).astype(dtype), ends])


def small(name: str, *shape: int) -> Array:
    return generator.integers(0 if name == "bool" else -3, 4, shape).astype(DTYPES[name])


def quotient(x: Array, y: Array) -> Array:
    if NAMES[x.dtype] in FLOATS:
        return np.asarray(x / y)
    # Less its remainder towards zero, x divides exactly. NumPy gives 0 for x // 0 too.
    return np.asarray((x - np.fmod(x, y)) // y)


def elementwise(name: str) -> Iterator[str]:
    x, y = special(name), np.roll(special(name), 2)
    yield line("given", x, y)
    logic: dict[str, Callable[[Array, Array], Array]] = {
        "and": np.logical_and,
        "or": np.logical_or,
        "not": lambda x, _: ~x,
    }
    for call, f in (ANY_DTYPE | (logic if name == "bool" else NUMBERS | {"div": quotient})).items():
        yield line(f"{call} =", f(x, y))
    if name in FLOATS:
        yield line("pow ~", like(x, wide(x) ** wide(y)))
        yield from (line(f"{call} ~", like(x, f(wide(x)))) for call, f in SMOOTH.items())
    for target, dtype in DTYPES.items():
        if name not in FLOATS or target not in INTEGERS:
            through = x.astype(np.float64) if "bf16" in (name, target) else x
            yield line(f"cast {target} =", through.astype(dtype))
    if name in FLOATS:
        # NumPy leaves floats outside an integer's range undefined.
        x = np.array([0, 0.9, -0.9, 1.5, 2.5, 127]).astype(x.dtype)
        yield line("given", x)
        yield from (
            line(f"cast {t} =", x.astype(np.float64).astype(d)) for t, d in INTEGERS.items()
        )


def reductions(name: str) -> Iterator[str]:
    for x in special(name).reshape(2, 3, 2), small(name, 2, 3, 2):
        yield line("given", x)
        exact = x.astype(np.float64) if name in FLOATS else x
        for axis in 0, 1, 2:
            for call in "sum", "prod", "max", "min", *(["mean"] if name in FLOATS else []):
                result = getattr(np, call)(exact, axis, keepdims=True)
                sign, dtype = ("~", x.dtype) if name in FLOATS else ("=", result.dtype)
                yield line(f"{call} {axis} {sign}", result.astype(dtype))
            yield line(f"argmax {axis} =", exact.argmax(axis))
            yield line(f"argmin {axis} =", exact.argmin(axis))
        yield line("swap_axis 0 1 =", x.swapaxes(0, 1))


def products(name: str) -> Iterator[str]:
    a, b, c = (generator.normal(size=s).astype(DTYPES[name]) for s in [(3, 5), (5, 4), (3, 4)])
    a[0, 0], b[1, 1] = math.inf, math.nan
    x, y, z = wide(a), wide(b), wide(c)
    yield line("given", a, b, c)
    yield line("gemm 0.5 -2 ~", like(a, torch.addmm(z, x, y, alpha=0.5, beta=-2)))
    yield line("gemv 0.5 -2 ~", like(a, torch.addmv(z[:, 0], x, y[:, 0], alpha=0.5, beta=-2)))
    yield line("outer_product ~", like(a, torch.outer(x[:, 0], y[1])))
    a, b, c = small(name, 2, 1, 2, 3), small(name, 3, 3, 2), small(name, 2, 3, 2, 2)
    yield line("given", a, b, c)
    yield line("batch_gemm 2 1 =", like(a, 2 * wide(a) @ wide(b) + wide(c)))
    yield line("dot =", like(a, wide(a) @ wide(b)))


def rows(name: str) -> Iterator[str]:
    x = special(name).reshape(3, 4)
    yield line("given", x)
    for axis in 0, 1:
        yield line(f"softmax {axis} ~", like(x, wide(x).softmax(axis)))
        yield line(f"log_softmax {axis} ~", like(x, wide(x).log_softmax(axis)))
    yield line("layer_norm 0.001 ~", like(x, F.layer_norm(wide(x), (4,), eps=0.001)))
    x, labels = (
        generator.normal(size=(3, 4, 2)).astype(x.dtype),
        np.array([[0, 3], [-100, 2], [1, 1]]),
    )
    yield line("given", x, labels)
    for alpha in 0.0, 0.3:
        for call, reduction in ("cross_entropy", "mean"), ("softmax_grad", "sum"):
            logits = wide(x).requires_grad_()
            loss = F.cross_entropy(
                logits, torch.from_numpy(labels), reduction=reduction, label_smoothing=alpha * 4 / 3
            )
            results = [*torch.autograd.grad(loss, logits), *([loss] if reduction == "mean" else [])]
            yield line(f"{call} {alpha} ~", *(like(x, result) for result in results))


def selection(name: str) -> Iterator[str]:
    table, index, new = small(name, 4, 2), np.array([3, -1, 0, 5, 3], np.int32), small(name, 5, 2)
    yield line("given", index, table, new)
    yield line("take clip =", np.take(table, index, 0, mode="clip"))
    yield line("take wrap =", np.take(table, index, 0, mode="wrap"))
    index, filled, sums = index % 4, table.copy(), table.copy()
    yield line("given", index, table, new)
    filled[index] = new
    yield line("index_fill =", filled)
    if name != "bool":
        np.add.at(sums, index, new)
        yield line("add_take_grad =", sums)
        yield line("add_take_grad_sorted =", sums)
        ends = np.array([3, 100, 7]).astype(table.dtype)
        yield line("given", ends)
        yield line("range 2 =", np.arange(3, 100, 7).repeat(2).astype(ends.dtype))

    keys, segments = special(name), np.arange(12, dtype=np.uint8)[::-1] % 3
    exact = keys.astype(np.float64) if name in FLOATS else keys
    ascending = np.argsort(exact, kind="stable")
    descending = 11 - np.argsort(exact[::-1], kind="stable")[::-1]
    yield line("given", keys, segments)
    yield line("sort_by_key ascending =", keys[ascending], segments[ascending])
    yield line("sort_by_key descending =", keys[descending], segments[descending])
    yield line("top_k 9 =", keys[descending[:9]], descending[:9])
    order = np.lexsort((exact, segments))
    yield line("segmented_sort =", keys[order], segments[order])


def training() -> Iterator[str]:
    """The losses of the example's network on the first 20 batches of 64 training digits."""

    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((ROOT / "examples/train/digits" / name).read_bytes())
        values = torch.tensor(list(data[header:])).reshape(1797, -1)
        return values[torch.arange(1797) % 5 != 0]

    images, labels = read("images-idx3-ubyte.gz", 16) / 16, read("labels-idx1-ubyte.gz", 8)[:, 0]
    weights = []
    for shape in (64, 256), (256,), (256, 128), (128,), (128, 10), (10,):
        index = torch.arange(math.prod(shape), dtype=torch.float64)
        weights.append((0.1 * (index * index).sin()).float().reshape(shape).requires_grad_())
    optimizer = torch.optim.Adam(weights, lr=1e-3)
    for x, y in zip(images[:1280].split(64), labels[:1280].split(64), strict=True):
        hidden = ((x @ weights[0] + weights[1]).relu() @ weights[2] + weights[3]).relu()
        loss = F.cross_entropy(hidden @ weights[4] + weights[5], y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield f"{loss.item():.7f}"


def write(path: str, lines: list[str]) -> None:
    credit = f"# By scripts/make_fixtures.py, with NumPy {np.__version__} and PyTorch {torch.__version__}."
    (ROOT / path).write_text("\n".join([credit, *lines, ""]))


def main() -> None:
    np.seterr(all="ignore")
    for family in elementwise, reductions, products, rows, selection:
        dtypes = FLOATS if family in (products, rows) else DTYPES
        write(
            f"tests/fixtures/{family.__name__}.txt", [it for name in dtypes for it in family(name)]
        )
    write("examples/train/tests/fixtures/losses.txt", list(training()))


if __name__ == "__main__":
    main()
