"""Changes of shape, and joining and splitting."""

from functools import reduce
from itertools import pairwise
from typing import Any

from remote import Array, bm, refuse

from .common import Table, extent, listed, mt, number, spread, with_extent

MODES = {"reflect": "Reflect", "replicate": "Edge", "circular": "Wrap"}


def expand(x: Any, *size: Any) -> Any:
    wanted = spread(size)
    return x.broadcast(
        [x.shape[at - len(wanted)] if it < 0 else it for at, it in enumerate(wanted)]
    )


def broadcast_all(*arrays: Any) -> list[Any]:
    shape = reduce(bm.add, arrays).shape
    return [it.broadcast(shape) for it in arrays]


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    rank = max(x.ndim, 1)
    return x.reshape([*x.shape[: start_dim % rank], -1, *x.shape[end_dim % rank + 1 :]])


def squeeze(x: Any, dim: Any = None) -> Any:
    return x.squeeze(
        None if dim is None else [it for it in listed(dim) if x.ndim and x.shape[it] == 1]
    )


def movedim(x: Any, source: Any, destination: Any) -> Any:
    moved = {
        to % x.ndim: it % x.ndim for it, to in zip(listed(source), listed(destination), strict=True)
    }
    others = (it for it in range(x.ndim) if it not in moved.values())
    return x.permute([moved[at] if at in moved else next(others) for at in range(x.ndim)])


def at_least(rank: int, x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [at_least(rank, it) for it in x]
    x = x.reshape([1] * (min(rank, 2) - x.ndim) + x.shape)
    return x.unsqueeze(-1) if x.ndim < rank else x


def split(x: Any, size: Any, dim: int = 0) -> Any:
    if isinstance(size, int):
        size = [min(size, extent(x, dim) - at) for at in range(0, extent(x, dim), size)]
    return x.split(dim, size)


def tensor_split(x: Any, cuts: Any, dim: int = 0) -> Any:
    cuts, whole = number(cuts), extent(x, dim)
    if isinstance(cuts, int):
        return x.split(dim, [whole // cuts + (at < whole % cuts) for at in range(cuts)])
    return [part(x, dim, start, end) for start, end in pairwise([None, *cuts, None])]


def part(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(extent(x, dim))
    return x.slice(dim, start, max(start, end)).step(dim, step)


def narrow(x: Any, dim: int, start: Any, length: int) -> Any:
    start = number(start) + (extent(x, dim) if number(start) < 0 else 0)
    return x.slice(dim, start, start + length)


def roll(x: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None:
        return x.flatten(0).roll(0, shifts).reshape(x.shape)
    return reduce(lambda x, it: x.roll(*it), zip(listed(dims), listed(shifts), strict=True), x)


def rot90(x: Any, k: int = 1, dims: Any = (0, 1)) -> Any:
    return reduce(lambda x, _: x.flip(dims[1]).swap_axes(*dims), range(k % 4), x)


def pad(x: Any, widths: Any, mode: str = "constant", value: Any = None) -> Any:
    for at in range(len(widths) // 2):
        x = x.pad(-1 - at, *widths[2 * at : 2 * at + 2], MODES.get(mode, [value or 0]))
    return x


def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return movedim(x, [dim1, dim2], [-2, -1]).diagonal(offset)


def block_diag(*blocks: Any) -> Any:
    blocks = at_least(2, blocks)
    widths = [it.shape[1] for it in blocks]
    rows = [it.pad(1, sum(widths[:at]), sum(widths[at + 1 :]), [0]) for at, it in enumerate(blocks)]
    return bm.concat(0, rows)


def meshgrid(*vectors: Any, indexing: str = "ij") -> Any:
    grids = bm.meshgrid([it.flatten(0) for it in spread(vectors)])
    return [it.swap_axes(0, 1) for it in grids] if indexing == "ij" and len(grids) > 1 else grids


def repeat_interleave(x: Any, repeats: Any, dim: Any = None, **_: Any) -> Any:
    x, dim = (x.flatten(0), 0) if dim is None else (x, dim)
    return x.repeat_each(dim, repeats) if isinstance(repeats, Array) else x.repeat(dim, repeats)


def sum_to_size(x: Any, *size: Any) -> Any:
    kept = [1] * (x.ndim - len(spread(size))) + spread(size)
    return x.sum([at for at in range(x.ndim) if kept[at] == 1]).reshape(spread(size))


TABLE: Table = {
    "clone contiguous positive alias_copy": lambda x, **_: x.reshape(x.shape),
    "reshape view view_copy": lambda x, *shape: x.reshape(spread(shape)),
    "reshape_as view_as": lambda x, other: x.reshape(other.shape),
    "ravel": lambda x: x.flatten(0),
    "flatten": flatten,
    "unflatten": lambda x, dim, sizes: x.reshape(with_extent(x, dim, *sizes)),
    "squeeze squeeze.multiple squeeze_copy": squeeze,
    "unsqueeze unsqueeze_copy": bm.unsqueeze,
    "broadcast_to expand expand_copy": expand,
    "expand_as": lambda x, other: x.broadcast(other.shape),
    "broadcast_tensors": broadcast_all,
    "sum_to_size": sum_to_size,
    "atleast_1d": lambda x: at_least(1, x),
    "atleast_2d": lambda x: at_least(2, x),
    "atleast_3d": lambda x: at_least(3, x),
    "permute permute_copy": lambda x, *dims: x.permute([it % x.ndim for it in spread(dims)]),
    "transpose transpose_copy": bm.swap_axes,
    "movedim": movedim,
    "t t_copy T H": lambda x: x.permute(range(x.ndim)[::-1]),
    "mT mH": mt,
    "flip": lambda x, dims: x.flip(dims),
    "fliplr": lambda x: x.flip(1),
    "flipud": lambda x: x.flip(0),
    "roll": roll,
    "rot90": rot90,
    "tile repeat": lambda x, *times: x.tile(spread(times)),
    "repeat_interleave": repeat_interleave,
    "cat": lambda parts, dim=0: bm.concat(dim, parts),
    "stack": lambda parts, dim=0: bm.stack(dim, parts),
    "hstack": lambda parts: bm.concat(int(parts[0].ndim > 1), at_least(1, parts)),
    "vstack": lambda parts: bm.concat(0, at_least(2, parts)),
    "dstack": lambda parts: bm.concat(2, at_least(3, parts)),
    "column_stack": lambda parts: bm.concat(
        1, [it if it.ndim > 1 else it.reshape([-1, 1]) for it in parts]
    ),
    "block_diag": block_diag,
    "meshgrid.variadic_tensors meshgrid.list_of_tensors": meshgrid,
    "cartesian_prod": lambda *vectors: (
        bm.stack(-1, meshgrid(*vectors)).reshape([-1, len(vectors)]) if vectors[1:] else vectors[0]
    ),
    "split split.list_args unsafe_split split_with_sizes split_with_sizes_copy": split,
    "chunk unsafe_chunk": lambda x, chunks, dim=0: split(x, -(-extent(x, dim) // chunks), dim),
    "tensor_split": tensor_split,
    "hsplit": lambda x, cuts: tensor_split(x, cuts, int(x.ndim > 1)),
    "vsplit": lambda x, cuts: tensor_split(x, cuts, 0),
    "dsplit": lambda x, cuts: tensor_split(x, cuts, 2),
    "unbind unbind_copy": lambda x, dim=0: x.unstack(dim),
    "slice": part,
    "narrow narrow_copy": narrow,
    "select": lambda x, dim, index: x.index(dim, index % extent(x, dim)),
    "select_scatter": lambda x, values, dim, index: x.slice_scatter(
        dim, index % extent(x, dim), values.unsqueeze(dim)
    ),
    "slice_scatter": lambda x, values, dim, start, end, step: (
        x.slice_scatter(dim, start, values) if step == 1 else refuse("the step is not 1")
    ),
    "unfold unfold_copy": bm.windows,
    "pad.constant pad.reflect pad.replicate pad.replicate_negative pad.circular": pad,
    "constant_pad_nd": lambda x, widths, value=0: pad(x, widths, value=value),
    "tril": lambda x, diagonal=0: x.tril(diagonal),
    "triu": lambda x, diagonal=0: x.triu(diagonal),
    "diag": lambda x, diagonal=0: x.diag(diagonal),
    "diagflat": lambda x, offset=0: x.flatten(0).diag(offset),
    "diag_embed": lambda x, offset=0, dim1=-2, dim2=-1: movedim(
        x.diag_embed(offset), [-2, -1], [dim1, dim2]
    ),
    "diagonal diagonal_copy": diagonal,
    "linalg.diagonal": lambda x, offset=0, dim1=-2, dim2=-1: diagonal(x, offset, dim1, dim2),
}
