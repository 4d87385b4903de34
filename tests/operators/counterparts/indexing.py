"""Gathers, scatters, sorting and searching."""

from functools import reduce
from typing import Any

from remote import Array, bm, refuse

from .common import Table, along, extent, positions
from .shapes import part

REDUCERS = {
    "sum": "Sum",
    "mean": "Mean",
    "prod": "Prod",
    "amax": "Max",
    "max": "Max",
    "amin": "Min",
}


def cut(x: Any, shape: list[int], but: Any = None) -> Any:
    """Crops `x` to `shape`, except along `but`, as PyTorch crops an array to its index's shape."""
    others = (at for at in range(min(x.ndim, len(shape))) if but is None or at != but % x.ndim)
    return reduce(lambda x, at: x.slice(at, 0, shape[at]), others, x)


def scatter(
    x: Any, dim: int, index: Any, values: Any, reduce: str = "", include_self: bool = True
) -> Any:
    values = cut(values, index.shape) if isinstance(values, Array) else values
    own = cut(x, index.shape, dim)
    if reduce:
        written = own.scatter_reduce(dim, index, values, REDUCERS[reduce], include_self)
    else:
        written = own.scatter(dim, index, values)
    # Elements outside the index's shape keep their values.
    for at in range(x.ndim):
        written = cut(x, [*x.shape[: at + 1], *own.shape[at + 1 :]]).slice_scatter(at, 0, written)
    return written


def wrapped(index: Any, count: int) -> Any:
    return index.cast("i64").remainder(max(count, 1))


def index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if indices[0].dtype == "bool":
        indices = indices[0].nonzero().unstack(1)
    return (x.scatter_add_at if accumulate else x.scatter_at)(indices, values)


def put(x: Any, index: Any, values: Any, accumulate: bool = False) -> Any:
    indices = [wrapped(index, x.size).flatten(0)]
    return index_put(x.flatten(0), indices, values.flatten(0), accumulate).reshape(x.shape)


def sort(x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    order = "Descending" if descending else "Ascending"
    return x.sort(dim, order), x.argsort(dim, order)


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if largest:
        return x.top_k(dim, k)
    values, indices = (-x).top_k(dim, k)
    return -values, indices


def kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return [part(it, dim, k - 1, k) if keepdim else it.index(dim, k - 1) for it in sort(x, dim)]


def searchsorted(
    x: Any, values: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    x = x if sorter is None else x.take_along_axis(-1, sorter)
    return x.searchsorted(values, "Right" if right or side == "right" else "Left")


def embedding(table: Any, index: Any, padding_idx: Any = None, **options: Any) -> Any:
    if options.get("max_norm") or options.get("scale_grad_by_freq"):
        refuse("it changes the table, or scales the gradient")
    rows = table.take(0, index)
    if padding_idx is None:
        return rows
    return index.eq(padding_idx % table.shape[0]).unsqueeze(-1).select(rows.detach(), rows)


def embedding_bag(
    table: Any, index: Any, offsets: Any = None, mode: str = "mean", **options: Any
) -> Any:
    if any(options.get(it) is not None for it in ("max_norm", "scale_grad_by_freq", "padding_idx")):
        refuse("it changes the table, scales the gradient or skips a row")
    if offsets is None:
        offsets = positions(index.shape[0]) * index.shape[1]
    elif options.get("include_last_offset"):
        offsets = part(offsets, 0, 0, -1)
    index, weights = index.flatten(0), options.get("per_sample_weights")
    if weights is not None:
        table, index = table.take(0, index) * weights.reshape([-1, 1]), positions(index.size)
    return table.embedding_bag(index, offsets, REDUCERS[mode])


def ones(rows: int, columns: int) -> Any:
    return bm.broadcast(True, [rows, columns])


TABLE: Table = {
    "gather": lambda x, dim, index: cut(x, index.shape, dim).take_along_axis(dim, index),
    "take_along_dim": lambda x, index, dim=None: (
        x.flatten(0).take(0, index.flatten(0))
        if dim is None
        else x.take_along_axis(dim, wrapped(index, extent(x, dim)))
    ),
    "take": lambda x, index: x.flatten(0).take(0, wrapped(index, x.size)),
    "index_select": lambda x, dim, index: x.take(dim, index.flatten(0)),
    "scatter": lambda x, dim, index, values, reduce="": scatter(
        x, dim, index, values, {"add": "sum", "multiply": "prod"}.get(reduce, "")
    ),
    "scatter_add": lambda x, dim, index, values: scatter(x, dim, index, values, "sum"),
    "scatter_reduce.sum scatter_reduce.prod scatter_reduce.mean scatter_reduce.amin scatter_reduce.amax": scatter,
    "index_copy index_fill": lambda x, dim, index, values: x.scatter(
        dim, along(wrapped(index, extent(x, dim)), x, dim), values
    ),
    "index_add": lambda x, dim, index, values, alpha=1: x.scatter_add(
        dim, along(index, x, dim), values * alpha
    ),
    "index_reduce.mean index_reduce.prod index_reduce.amin index_reduce.amax": (
        lambda x, dim, index, values, reduce, include_self=True: x.scatter_reduce(
            dim, along(index, x, dim), values, REDUCERS[reduce], include_self
        )
    ),
    "index_put": index_put,
    "put": put,
    "masked_fill": bm.masked_fill,
    "masked_scatter": bm.masked_scatter,
    "masked_select": lambda x, mask: (
        mask.select(x, x).flatten(0).masked_select((mask & x.ones_like().eq(1)).flatten(0))
    ),
    "nonzero argwhere": lambda x, as_tuple=False: (
        x.reshape(x.shape or [1]).nonzero().unstack(1) if as_tuple else x.nonzero()
    ),
    "tril_indices": lambda rows, columns, offset=0, **_: (
        ones(rows, columns).tril(offset).nonzero().t()
    ),
    "triu_indices": lambda rows, columns, offset=0, **_: (
        ones(rows, columns).triu(offset).nonzero().t()
    ),
    "sort": sort,
    "argsort": lambda *args, **options: sort(*args, **options)[1],
    "msort": lambda x: x.sort(0, "Ascending"),
    "topk": topk,
    "kthvalue": kthvalue,
    "searchsorted": searchsorted,
    "bucketize": lambda values, edges, **options: searchsorted(edges, values, **options),
    "isin": bm.isin,
    "one_hot": lambda x, num_classes=-1: x.one_hot(
        num_classes if num_classes > 0 else int(x.max().to_torch()) + 1, "i64"
    ),
    "embedding": embedding,
    "embedding_bag": embedding_bag,
}
