"""Reductions, scans and statistics."""

from collections.abc import Callable
from typing import Any

from remote import Array, bm, refuse

from .common import INF, Table, along, axes, cast, extent, number, positions
from .shapes import part


def reduction(method: str) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return getattr(cast(x, dtype), method)(axes(dim, keepdim))

    return reduce


def spread(method: str, with_mean: bool = False) -> Callable[..., Any]:
    def reduce(
        x: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        result = getattr(x, method)(
            axes(dim, keepdim), int(unbiased) if correction is None else correction
        )
        return (result, x.mean(axes(dim, keepdim))) if with_mean else result

    return reduce


def extreme(method: str) -> Callable[..., Any]:
    def reduce(x: Any, dim: int, keepdim: bool = False) -> Any:
        index = getattr(x, method)(axes(dim, True))
        return [it if keepdim else it.squeeze(dim) for it in (x.take_along_axis(dim, index), index)]

    return reduce


def masked(method: str, neutral: float) -> Callable[..., Any]:
    """Makes a reduction over only the elements where the mask is true."""

    def reduce(
        x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, mask: Any = None
    ) -> Any:
        return reduction(method)(
            x if mask is None else mask.select(x, neutral), dim, keepdim, dtype
        )

    return reduce


def masked_mean(
    x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, mask: Any = None
) -> Any:
    total = masked("sum", 0)
    return total(x, dim, keepdim, dtype, mask) / total(x.ones_like(), dim, keepdim, dtype, mask)


def norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return cast(x, dtype).norm(axes(dim, keepdim), 2 if ord in (None, "fro") else ord)


def normalize(x: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Any:
    return x / norm(x, p, dim, True).maximum(eps)


def renorm(x: Any, p: float, dim: int, maxnorm: float) -> Any:
    lengths = norm(x, p, [at for at in range(x.ndim) if at != dim % x.ndim], True)
    return x * lengths.gt(maxnorm).select(maxnorm / (lengths + 1e-7), 1)


def diff(x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = bm.concat(dim, [it for it in (prepend, x, append) if it is not None]) if n else x
    for _ in range(n):
        x = x.diff(dim)
    return x


def trapezoids(y: Any, x: Any = None, dx: float = 1, dim: int = -1) -> Any:
    widths = (
        dx
        if x is None
        else (along(x, y, dim) if x.ndim == 1 else x.broadcast((x + y).shape)).diff(dim)
    )
    return (part(y, dim, 1) + part(y, dim, 0, -1)) * widths / 2


def quantile(
    x: Any, q: Any, dim: Any = None, keepdim: bool = False, interpolation: str = "linear"
) -> Any:
    if interpolation != "linear":
        last = (x.size if dim is None else extent(x, dim)) - 1
        ranks = bm.mul(q, last).cast("f64")
        low, high = (
            quantile(x, it / max(last, 1), dim, keepdim) for it in (ranks.floor(), ranks.ceil())
        )
        nearest = quantile(x, ranks.round() / max(last, 1), dim, keepdim)
        return {"lower": low, "higher": high, "midpoint": (low + high) / 2, "nearest": nearest}[
            interpolation
        ]
    return x.quantile(axes(dim, keepdim), q)


def histogram(x: Any, bins: Any, weight: Any = None, density: bool = False) -> Any:
    if not isinstance(bins, Array):
        low, high = (number(x.min()), number(x.max())) if x.size else (0, 1)
        bins = bm.linspace(low - (low == high) / 2, high + (low == high) / 2, bins + 1).cast(
            x.dtype
        )
    counts = x.histogram(bins).cast(x.dtype)
    if weight is not None:
        slots = x.eq(bins.index(0, counts.size)).select(counts.size, bins.searchsorted(x, "Right"))
        counts = (
            bins.zeros_like().pad(0, 0, 1, [0]).scatter_add(0, slots.flatten(0), weight.flatten(0))
        )
        counts = part(counts, 0, 1, -1)
    return counts / counts.sum() / bins.diff(0) if density else counts, bins


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    counts = x.bincount(minlength)
    return (
        counts
        if weights is None
        else counts.zeros_like().cast("f64").scatter_add(0, x, weights.cast("f64"))
    )


def cov(x: Any, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    if aweights is not None:
        refuse("there are no weights of reliability")
    x = x.reshape(x.shape or [1])
    return (x if fweights is None else x.repeat_each(-1, fweights)).cov(correction).squeeze()


def corrcoef(x: Any) -> Any:
    covariance = cov(x)
    deviations = covariance.diagonal(0).sqrt() if covariance.ndim else covariance.sqrt()
    return covariance / deviations / (deviations.unsqueeze(1) if covariance.ndim else deviations)


def pdist(x: Any, p: float = 2) -> Any:
    distances = (x.unsqueeze(1) - x).norm(-1, p)
    return distances.masked_select(positions(x.shape[0]).gt(positions(x.shape[0]).unsqueeze(1)))


TABLE: Table = {
    **{
        name: reduction(name)
        for name in [
            "sum",
            "prod",
            "mean",
            "any",
            "all",
            "argmax",
            "argmin",
            "logsumexp",
            "count_nonzero",
            "median",
        ]
    },
    "amax max.reduction_no_dim": reduction("max"),
    "amin min.reduction_no_dim": reduction("min"),
    "max.reduction_with_dim": extreme("argmax"),
    "min.reduction_with_dim": extreme("argmin"),
    "aminmax": lambda x, **options: [reduction(it)(x, **options) for it in ("min", "max")],
    "var var.unbiased": spread("var"),
    "std std.unbiased": spread("std"),
    "var_mean var_mean.unbiased": spread("var", True),
    "std_mean std_mean.unbiased": spread("std", True),
    "nansum": lambda x, *args, **options: masked("sum", 0)(x, *args, **options, mask=~x.is_nan()),
    "nanmean": lambda x, *args, **options: masked_mean(x, *args, **options | {"mask": ~x.is_nan()}),
    "masked.sum": masked("sum", 0),
    "masked.prod": masked("prod", 1),
    "masked.cumsum": masked("cumsum", 0),
    "masked.cumprod": masked("cumprod", 1),
    "masked.amax": masked("max", -INF),
    "masked.amin": masked("min", INF),
    "masked.logsumexp": masked("logsumexp", -INF),
    "masked.softmax": masked("softmax", -INF),
    "masked.log_softmax": masked("log_softmax", -INF),
    "masked.softmin": lambda x, *args, **options: masked("softmax", -INF)(-x, *args, **options),
    "masked.mean": masked_mean,
    "masked.norm": lambda x, ord, mask=None, **options: norm(
        x if mask is None else mask.select(x, INF if ord == -INF else 0), ord, **options
    ),
    "norm norm.fro norm.inf linalg.vector_norm": norm,
    "dist": lambda x, y, p=2: norm(x - y, p),
    "cdist": lambda x, y, p=2, mode=None: (x.unsqueeze(-2) - y.unsqueeze(-3)).norm(-1, p),
    "pdist": pdist,
    "pairwise_distance": lambda x, y, p=2, eps=1e-6, keepdim=False: norm(
        x - y + eps, p, -1, keepdim
    ),
    "normalize": normalize,
    "cosine_similarity": lambda x, y, dim=1, eps=1e-8: (
        normalize(x + y.zeros_like(), 2, dim, eps) * normalize(y + x.zeros_like(), 2, dim, eps)
    ).sum(dim),
    "renorm": renorm,
    **{name: reduction(name) for name in ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]},
    "diff": diff,
    "trapz trapezoid": lambda y, x=None, dx=1, dim=-1: trapezoids(y, x, dx, dim).sum(dim),
    "cumulative_trapezoid": lambda y, x=None, dx=1, dim=-1: trapezoids(y, x, dx, dim).cumsum(dim),
    "quantile": quantile,
    "histogram": histogram,
    "bincount": bincount,
    "cov": cov,
    "corrcoef": corrcoef,
}
