"""NumPy's and PyTorch's forms of the rows in `src/library.rs`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

# From two matrices of floats, one of column numbers, and an array like the result.
Form = Callable[[Any, Any, Any, Any], Any]
generator = np.random.default_rng(0)


def copy(x: Any, y: Any) -> Any:
    np.copyto(y, x)
    return y


NUMPY: dict[str, Form] = {
    "concat": lambda x, y, i, out: np.concatenate([x, y], 1, out=out),
    "stack": lambda x, y, i, out: np.stack([x, y], out=out),
    "pad": lambda x, y, i, out: np.pad(x, 2, "reflect"),
    "roll": lambda x, y, i, out: np.roll(x, 100, 1),
    "flip": lambda x, y, i, out: copy(x[:, ::-1], out),
    "tile": lambda x, y, i, out: np.tile(x, (2, 2)),
    "tril": lambda x, y, i, out: np.tril(x, 300),
    "take": lambda x, y, i, out: x.take(i[0], 1, out, "clip"),
    "take_along_axis": lambda x, y, i, out: np.take_along_axis(x, i, 1),
    "nonzero": lambda x, y, i, out: np.argwhere(x > 0),
    "masked_select": lambda x, y, i, out: x[y > 0],
    "unique": lambda x, y, i, out: np.unique(i),
    "searchsorted": lambda x, y, i, out: np.searchsorted(np.linspace(-1, 1, 1025, dtype="f4"), x),
    "sort": lambda x, y, i, out: np.sort(x, 1),
    "sort flat": lambda x, y, i, out: np.sort(x, None),
    "argsort": lambda x, y, i, out: np.argsort(x, 1, stable=True),
    "top_k": lambda x, y, i, out: np.sort(np.partition(x, -10)[:, -10:])[:, ::-1],
    "cumsum": lambda x, y, i, out: np.cumsum(x, 1, out=out),
    "cumsum down": lambda x, y, i, out: np.cumsum(x, 0, out=out),
    "cummax": lambda x, y, i, out: np.maximum.accumulate(x, 1, out=out),
    "diff": lambda x, y, i, out: np.diff(x),
    "var": lambda x, y, i, out: x.var(1, ddof=1),
    "norm": lambda x, y, i, out: np.linalg.norm(x, axis=1),
    "count_nonzero": lambda x, y, i, out: np.count_nonzero(x, 1),
    "einsum": lambda x, y, i, out: np.einsum("ik,jk->ij", x, y, optimize=True),
    "tan": lambda x, y, i, out: np.tan(x, out=out),
    "asin": lambda x, y, i, out: np.asin(x, out=out),
    "atan": lambda x, y, i, out: np.atan(x, out=out),
    "sinh": lambda x, y, i, out: np.sinh(x, out=out),
    "asinh": lambda x, y, i, out: np.asinh(x, out=out),
    "log2": lambda x, y, i, out: np.log2(np.abs(x, out=out), out=out),
    "atan2": lambda x, y, i, out: np.atan2(x, y, out=out),
    "hypot": lambda x, y, i, out: np.hypot(x, y, out=out),
    "logaddexp": lambda x, y, i, out: np.logaddexp(x, y, out=out),
    "remainder": lambda x, y, i, out: np.remainder(x, y, out=out),
    "shift and xor": lambda x, y, i, out: np.bitwise_xor(np.right_shift(i, 3, out=out), i, out=out),
    "eye": lambda x, y, i, out: np.eye(256, 1024, dtype="f4"),
    "linspace": lambda x, y, i, out: np.linspace(0, 1, x.size, dtype="f4"),
    "sample_integers": lambda x, y, i, out: generator.integers(0, 10, x.shape),
}

PYTORCH: dict[str, Form] = {
    "concat": lambda x, y, i, out: torch.cat([x, y], 1, out=out),
    "stack": lambda x, y, i, out: torch.stack([x, y], out=out),
    "pad": lambda x, y, i, out: F.pad(x[None], (2, 2, 2, 2), "reflect"),
    "roll": lambda x, y, i, out: x.roll(100, 1),
    "flip": lambda x, y, i, out: x.flip(1),
    "tile": lambda x, y, i, out: x.tile(2, 2),
    "tril": lambda x, y, i, out: torch.tril(x, 300, out=out),
    "take": lambda x, y, i, out: torch.index_select(x, 1, i[0], out=out),
    "take_along_axis": lambda x, y, i, out: torch.gather(x, 1, i, out=out),
    "scatter_add": lambda x, y, i, out: torch.scatter_add(x, 1, i, y, out=out),
    "scatter_max": lambda x, y, i, out: torch.scatter_reduce(x, 1, i, y, "amax", out=out),
    "one_hot": lambda x, y, i, out: F.one_hot(i[:, 0], 1024),
    "nonzero": lambda x, y, i, out: torch.nonzero(x > 0),
    "masked_select": lambda x, y, i, out: x[y > 0],
    "unique": lambda x, y, i, out: i.unique(),
    "searchsorted": lambda x, y, i, out: torch.searchsorted(
        torch.linspace(-1, 1, 1025), x, out=out
    ),
    "sort": lambda x, y, i, out: x.sort(1)[0],
    "sort flat": lambda x, y, i, out: x.ravel().sort()[0],
    "argsort": lambda x, y, i, out: x.argsort(dim=1, stable=True),
    "top_k": lambda x, y, i, out: x.topk(10)[0],
    "cumsum": lambda x, y, i, out: torch.cumsum(x, 1, out=out),
    "cumsum down": lambda x, y, i, out: torch.cumsum(x, 0, out=out),
    "cummax": lambda x, y, i, out: x.cummax(1)[0],
    "diff": lambda x, y, i, out: torch.diff(x, out=out),
    "var": lambda x, y, i, out: x.var(1),
    "logsumexp": lambda x, y, i, out: torch.logsumexp(x, 1, out=out),
    "norm": lambda x, y, i, out: torch.linalg.vector_norm(x, dim=1),
    "count_nonzero": lambda x, y, i, out: x.count_nonzero(1),
    "einsum": lambda x, y, i, out: torch.einsum("ik,jk->ij", x, y),
    "tan": lambda x, y, i, out: torch.tan(x, out=out),
    "asin": lambda x, y, i, out: torch.asin(x, out=out),
    "atan": lambda x, y, i, out: torch.atan(x, out=out),
    "sinh": lambda x, y, i, out: torch.sinh(x, out=out),
    "asinh": lambda x, y, i, out: torch.asinh(x, out=out),
    "log2": lambda x, y, i, out: torch.abs(x, out=out).log2_(),
    "atan2": lambda x, y, i, out: torch.atan2(x, y, out=out),
    "hypot": lambda x, y, i, out: torch.hypot(x, y, out=out),
    "logaddexp": lambda x, y, i, out: torch.logaddexp(x, y, out=out),
    "remainder": lambda x, y, i, out: torch.remainder(x, y, out=out),
    "shift and xor": lambda x, y, i, out: torch.bitwise_right_shift(i, 3, out=out).bitwise_xor_(i),
    "eye": lambda x, y, i, out: torch.eye(256, 1024, out=out),
    "linspace": lambda x, y, i, out: torch.linspace(0, 1, x.numel(), out=out),
    "sample_integers": lambda x, y, i, out: out.random_(0, 10),
    "sample_categorical": lambda x, y, i, out: torch.multinomial(x.softmax(1), 1),
}
