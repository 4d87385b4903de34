"""Element-wise functions, products, and arrays made from a few numbers."""

import math
from functools import reduce
from string import ascii_lowercase
from typing import Any

import torch
from remote import Array, bm, linalg

from .common import INF, Table, cast, listed, mt, number, positions, same, spread


def array(value: Any) -> Any:
    return value if isinstance(value, Array) else bm.add(value, 0)


def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return x.floor_divide(y)
    return (x / y).trunc() if rounding_mode else x / y


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return x.clamp(-INF if min is None else min, INF if max is None else max)


def affine(x: Any, product: Any, beta: float = 1, alpha: float = 1) -> Any:
    return product * alpha + (x * beta if beta else 0)


def full(size: Any, value: Any, dtype: Any = None, **_: Any) -> Any:
    return bm.broadcast(value, listed(size)).cast(dtype)


def logit(x: Any, eps: float | None = None) -> Any:
    x = x if eps is None else x.lt(eps).select(eps, x.minimum(1 - eps))
    return (x / (1 - x)).log()


def tensordot(x: Any, y: Any, dims: Any) -> Any:
    ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = list(ascii_lowercase[: x.ndim]), list(ascii_lowercase[x.ndim :][: y.ndim])
    for mine, other in zip(ours, theirs, strict=True):
        right[other] = left[mine]
    result = [it for it in left + right if (left + right).count(it) == 1]
    return bm.einsum("".join([*left, ",", *right, "->", *result]), [x, y])


def kron(x: Any, y: Any) -> Any:
    left = x.reshape([it for size in x.shape for it in (size, 1)])
    right = y.reshape([it for size in y.shape for it in (1, size)])
    return (left * right).reshape([a * b for a, b in zip(x.shape, y.shape, strict=True)])


def linspace(start: Any, end: Any, steps: int, dtype: Any = None, **_: Any) -> Any:
    return bm.linspace(number(start), number(end), steps).cast(dtype or "f32")


def arange(start: float, end: Any = None, step: float = 1, dtype: Any = None, **_: Any) -> Any:
    start, end = (0, start) if end is None else (start, end)
    is_whole = all(isinstance(it, int) for it in (start, end, step))
    start, end, step = (it + 0 for it in (start, end, step))  # Bools become numbers.
    return bm.range(start, end, step, 1).cast(dtype or ("i64" if is_whole else "f32"))


def is_close(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return x.isclose(y, rtol, atol) | x.is_nan() & bm.is_nan(y) & equal_nan


def mvlgamma(x: Any, p: int) -> Any:
    terms = (x.unsqueeze(-1) - positions(p).cast(x.dtype) / 2).lgamma()
    return terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


CASTS = {
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
    "char": torch.int8,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "int": torch.int32,
    "long": torch.int64,
    "short": torch.int16,
}

TABLE: Table = {
    **same(
        "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh digamma eq erf erfc"
        " erfinv exp expm1 floor floor_divide fmod ge gt hypot le lgamma log log10 log1p log2"
        " logaddexp lt matmul maximum minimum mul ne neg nextafter pow remainder rsqrt sigmoid"
        " sign signbit sin sinh sqrt square tan tanh trunc xlogy",
        bitwise_and="bitand",
        bitwise_or="bitor",
        bitwise_xor="bitxor",
        bitwise_not="not",
        bitwise_left_shift="shl",
        bitwise_right_shift="shr",
        isfinite="is_finite",
        isinf="is_inf",
        isnan="is_nan",
        reciprocal="recip",
        sgn="sign",
        true_divide="div",
    ),
    **{name: lambda x, to=dtype, **_: x.cast(to) for name, dtype in CASTS.items()},
    "max.binary": bm.maximum,
    "min.binary": bm.minimum,
    "clamp_min": lambda x, y: x.clamp(y, INF),
    "clamp_max": lambda x, y: x.clamp(-INF, y),
    "clamp": clamp,
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub __rsub__": lambda x, y, alpha=1: y - x * alpha,
    "__radd__": lambda x, y: y + x,
    "__rmul__": lambda x, y: y * x,
    "__rdiv__": lambda x, y: y / x,
    "__rpow__": lambda x, y: y**x,
    "__rmod__": lambda x, y: bm.remainder(y, x),
    "__rand__": lambda x, y: y & x,
    "__ror__": lambda x, y: y | x,
    "__rxor__": lambda x, y: y ^ x,
    "__rmatmul__": lambda x, y: y @ x,
    "div.no_rounding_mode div.trunc_rounding div.floor_rounding": divide,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "addcdiv": lambda x, y, z, value=1: x + y / z * value,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "float_power": lambda x, y: array(x).cast("f64") ** array(y).cast("f64"),
    "fmax": lambda x, y: (x.ge(y) | bm.is_nan(y)).select(x, y),
    "fmin": lambda x, y: (x.le(y) | bm.is_nan(y)).select(x, y),
    "frac": lambda x: x - x.trunc(),
    "round round.decimals_0": lambda x, decimals=0: x.round(),
    "round.decimals_3": lambda x, decimals: (x * 1000).round() / 1000,
    "round.decimals_neg_3": lambda x, decimals: (x / 1000).round() * 1000,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "exp2": lambda x: 2**x,
    "ldexp": lambda x, y: x * 2**y,
    "logaddexp2": lambda x, y: (x * math.log(2)).logaddexp(y * math.log(2)) / math.log(2),
    "logit": logit,
    "sinc": lambda x: x.eq(0).select(1, (x * math.pi).sin() / (x * math.pi)),
    "heaviside": lambda x, y: x.eq(0).select(y, x.gt(0).cast(x.dtype)),
    "nan_to_num": lambda x, nan=0, posinf=None, neginf=None: x.nan_to_num(nan, posinf, neginf),
    "isposinf": lambda x: x.eq(INF),
    "isneginf": lambda x: x.eq(-INF),
    "isclose": is_close,
    "allclose": lambda *args, **options: is_close(*args, **options).all(),
    "equal": lambda x, y: x.eq(y).all() if x.shape == y.shape else bm.eq(0, 1),
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda x, y: x.ne(0) & y.ne(0),
    "logical_or": lambda x, y: x.ne(0) | y.ne(0),
    "logical_xor": lambda x, y: x.ne(0) ^ y.ne(0),
    "where": lambda x, condition, y: condition.select(x, y),
    "mvlgamma.mvlgamma_p_1 mvlgamma.mvlgamma_p_3 mvlgamma.mvlgamma_p_5": mvlgamma,
    "special.ndtr": lambda x: (x * -math.sqrt(0.5)).erfc() / 2,
    "special.ndtri": lambda x: (x * 2 - 1).erfinv() * math.sqrt(2),
    "special.entr": lambda x: x.lt(0).select(-INF, -x.xlogy(x)),
    "special.xlog1py": lambda x, y: x.xlogy(y + 1),
    "special.spherical_bessel_j0": lambda x: x.eq(0).select(1, x.sin() / x),
    "mm bmm mv dot vdot": bm.matmul,
    "addmm addmm.decomposed addmv baddbmm": lambda x, y, z, **by: affine(x, y @ z, **by),
    "addbmm": lambda x, y, z, **by: affine(x, (y @ z).sum(0), **by),
    "addr": lambda x, y, z, **by: affine(x, linalg.outer(y, z), **by),
    "outer": linalg.outer,
    "inner": lambda x, y: tensordot(x, y, ([-1], [-1]) if x.ndim and y.ndim else 0),
    "tensordot": tensordot,
    "kron": kron,
    "einsum": lambda operands, subscripts: bm.einsum(subscripts, operands),
    "linalg.multi_dot": lambda factors: reduce(bm.matmul, factors),
    "linalg.vecdot": lambda x, y, dim=-1: (x * y).sum(dim),
    "linear": lambda x, w, bias=None: x @ mt(w) + (0 if bias is None else bias),
    "bilinear": lambda x, y, w, bias=None: (
        bm.einsum("...i,oij,...j->...o", [x, w, y]) + (0 if bias is None else bias)
    ),
    "zeros_like": lambda x, dtype=None, **_: cast(x.zeros_like(), dtype),
    "ones_like": lambda x, dtype=None, **_: cast(x.ones_like(), dtype),
    "full_like": lambda x, value, dtype=None, **_: cast(x, dtype).full_like(value),
    "fill": lambda x, value: x.full_like(value),
    "zeros": lambda *size, **options: full(spread(size), 0, **options),
    "ones": lambda *size, **options: full(spread(size), 1, **options),
    "full": full,
    "scalar_tensor": lambda value, **options: full([], value, **options),
    "new_zeros": lambda x, size, dtype=None, **_: full(size, 0, dtype or x.dtype),
    "new_ones": lambda x, size, dtype=None, **_: full(size, 1, dtype or x.dtype),
    "new_full": lambda x, size, value, dtype=None, **_: full(size, value, dtype or x.dtype),
    "eye": lambda n, m=None, dtype=None, **_: bm.eye(n, n if m is None else m, dtype),
    "arange": arange,
    "linspace linspace.tensor_overload": linspace,
    "logspace logspace.tensor_overload": lambda start, end, steps, base=10, dtype=None, **_: (
        base ** linspace(start, end, steps, "f64")
    ).cast(dtype or "f32"),
}
