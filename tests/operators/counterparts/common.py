"""Converts PyTorch's arguments to ours."""

from collections.abc import Callable
from typing import Any

from remote import Array, bm, refuse

# Each key holds the names of one or more operators.
Table = dict[str, Callable[..., Any]]
INF = float("inf")


def same(names: str, **renamed: str) -> Table:
    """Methods that take the same arguments as the operators."""
    methods = {name: name for name in names.split()} | renamed
    return {name: getattr(bm, method) for name, method in methods.items()}


def listed(value: Any, count: int = 1) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * count


def spread(values: tuple[Any, ...]) -> list[Any]:
    """The arguments of `f(2, 3)` or of `f((2, 3))`."""
    return listed(values[0]) if len(values) == 1 else list(values)


def axes(dim: Any, keepdim: bool = False) -> Any:
    dim = None if dim in ((), []) else dim
    return {"keep": dim} if keepdim else dim


def number(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    values = value.to_torch()
    return (values if "f" in value.dtype else values.long()).tolist()


def cast(x: Any, dtype: Any) -> Any:
    return x if dtype is None else x.cast(dtype)


def extent(x: Any, dim: int) -> Any:
    return x.shape[dim] if x.ndim else refuse("a scalar has no axes")


def with_extent(x: Any, dim: int, *extents: int) -> list[int]:
    """Returns the shape of `x`, with axis `dim` replaced by axes of these sizes."""
    extent(x, dim)
    return [*x.shape[: dim % x.ndim], *extents, *x.shape[dim % x.ndim + 1 :]]


def along(vector: Any, x: Any, dim: int) -> Any:
    """Reshapes a vector to the rank of `x`, so that it lies along `dim`."""
    extent(x, dim)
    return vector.reshape([vector.size if at == dim % x.ndim else 1 for at in range(x.ndim)])


def positions(count: int) -> Any:
    return bm.range(0, count, 1, 1).cast("i64")


def mt(x: Any) -> Any:
    return x.swap_axes(-1, -2)
