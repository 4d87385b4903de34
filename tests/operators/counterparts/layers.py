"""Activations, norms, convolutions, poolings, resizing and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from remote import bm, refuse

from .common import Table, along, cast, listed, same, with_extent

FILTERS = {"nearest": "Nearest", "nearest-exact": "NearestExact", "bicubic": "Bicubic"}
OUTSIDE = {"zeros": [0], "border": "Edge", "reflection": "Reflect"}


def batched(rank: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch also takes an image of `rank` axes without the axis of the batch."""

    def apply(x: Any, *args: Any, **options: Any) -> Any:
        if x.ndim == rank + 2:
            return function(rank, x, *args, **options)
        results = listed(function(rank, x.unsqueeze(0), *args, **options))
        return [it.squeeze(0) for it in results]

    return apply


def by_rank(name: str, function: Callable[..., Any]) -> Table:
    return {f"{name}{rank}d": batched(rank, function) for rank in (1, 2, 3)}


def scaled(y: Any, weight: Any, bias: Any) -> Any:
    """With a weight and a bias for each channel."""
    y = y if weight is None else y * along(weight, y, 1)
    return y if bias is None else y + along(bias, y, 1)


def conv(_: int, x: Any, w: Any, bias: Any = None, padding: Any = 0, **slide: Any) -> Any:
    slide |= {"same": padding == "same"} if isinstance(padding, str) else {"padding": padding}
    return scaled(x.conv(w, slide), None, bias)


def max_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    ceil_mode: bool = False,
    return_indices: bool = False,
    **pool: Any,
) -> Any:
    pool |= {"size": listed(kernel_size, rank), "ceil": ceil_mode}
    return x.max_pool_with_indices(pool) if return_indices else x.max_pool(pool)


def avg_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    if divisor_override:
        refuse("there is no other divisor")
    size = (listed(kernel_size) * rank)[:rank]
    steps = {"size": size, "stride": stride or None, "padding": padding}
    return x.avg_pool(steps | {"ceil": ceil_mode, "skip_padding": not count_include_pad})


def output_size(rank: int, x: Any, size: Any) -> list[int]:
    return [x.shape[2 + at] if it is None else it for at, it in enumerate(listed(size, rank))]


def adaptive_max_pool(rank: int, x: Any, size: Any, return_indices: bool = False) -> Any:
    size = output_size(rank, x, size)
    return x.adaptive_max_pool_with_indices(size) if return_indices else x.adaptive_max_pool(size)


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Any:
    how = FILTERS.get(mode, "Bilinear") + "Corners" * bool(align_corners) + "Antialias" * antialias
    if align_corners and antialias:
        refuse("antialiasing does not align corners")
    if size is None and not recompute_scale_factor and mode != "area":
        return x.interpolate_by(scale_factor, how)
    size = (
        [int(it * scale_factor) for it in x.shape[2:]] if size is None else listed(size, x.ndim - 2)
    )
    return x.adaptive_avg_pool(size) if mode == "area" else x.interpolate(size, how)


def grid_sample(
    x: Any,
    grid: Any,
    mode: Any = "bilinear",
    padding_mode: Any = "zeros",
    align_corners: Any = None,
) -> Any:
    if isinstance(mode, int):
        mode, padding_mode = ["bilinear", "nearest", "bicubic"][mode], list(OUTSIDE)[padding_mode]
    how = mode.capitalize() + "Corners" * bool(align_corners)
    return x.grid_sample(grid, how, OUTSIDE[padding_mode])


def normalise_last(method: str, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = getattr(x.flatten(-len(listed(shape))), method)(eps).reshape(x.shape)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0,
    eps: float = 1e-5,
) -> Any:
    if x.ndim < 2:
        refuse("there are no channels")
    y = (
        x.batch_norm(eps)
        if training
        else (x - along(mean, x, 1)) * (along(var, x, 1) + eps).rsqrt()
    )
    return scaled(y, weight, bias)


def instance_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, **options: Any
) -> Any:
    if not options.get("use_input_stats", True):
        return batch_norm(x, options["running_mean"], options["running_var"], weight, bias, eps=eps)
    return scaled(x.group_norm(x.shape[1], eps), weight, bias)


def local_response_norm(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Any:
    means = x.square().pad(1, size // 2, (size - 1) // 2, [0]).windows(1, size, 1).mean(-1)
    return x / (means * alpha + k) ** beta


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if dropout_p:
        refuse("the generators differ")
    if q.ndim == 3:
        q, k, v = (it.unsqueeze(0) for it in (q, k, v))
        return attention(q, k, v, attn_mask, 0, is_causal, **options).squeeze(0)
    if is_causal:
        # Ours lines the last query up with the last key, and PyTorch's the first with the first.
        attn_mask = bm.broadcast(True, [q.shape[-2], k.shape[-2]]).tril(0)
    return q.attention(k, v, {"mask": attn_mask, "scale": options.get("scale")})


def max_unpool(
    rank: int,
    x: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Any:
    steps = (listed(it, rank) for it in (kernel_size, stride or kernel_size, padding))
    size = [
        (count - 1) * by + taps - 2 * cut
        for count, taps, by, cut in zip(x.shape[-rank:], *steps, strict=True)
    ]
    zeros = bm.broadcast(0, [*x.shape[:-rank], *(output_size or size)[-rank:]]).cast(x.dtype)
    return (
        zeros.flatten(-rank)
        .scatter(-1, indices.flatten(-rank), x.flatten(-rank))
        .reshape(zeros.shape)
    )


def glu(x: Any, dim: int = -1) -> Any:
    value, gate = x.split(dim, [x.shape[dim] // 2] * 2)
    return value * gate.sigmoid()


TABLE: Table = {
    **same("relu silu mish hardswish hardsigmoid"),
    "prelu": lambda x, weight: x.prelu(weight),
    "relu6": lambda x: x.clamp(0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: x.leaky_relu(negative_slope),
    "elu": lambda x, alpha=1.0: x.elu(alpha),
    "celu": lambda x, alpha=1.0: (x / alpha).elu(1.0) * alpha,
    "selu": lambda x: x.elu(1.6732632423543772) * 1.0507009873554805,
    "gelu": lambda x, approximate="none": x.gelu_tanh() if approximate == "tanh" else x.gelu(),
    "glu": glu,
    "logsigmoid": lambda x: -(-x).softplus(),
    "softplus": lambda x, beta=1, threshold=20: (
        (x * beta).gt(threshold).select(x, (x * beta).softplus() / beta)
    ),
    "softsign": lambda x: x / (x.abs() + 1),
    "tanhshrink": lambda x: x - x.tanh(),
    "softshrink": lambda x, lambd=0.5: x - x.clamp(-lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: x.abs().gt(lambd).select(x, 0),
    "threshold": lambda x, threshold, value: x.gt(threshold).select(x, value),
    "softmax softmax.with_dtype": lambda x, dim, dtype=None: cast(x, dtype).softmax(dim),
    "log_softmax log_softmax.with_dtype": lambda x, dim, dtype=None: cast(x, dtype).log_softmax(
        dim
    ),
    "softmin softmin.with_dtype": lambda x, dim, dtype=None: (-cast(x, dtype)).softmax(dim),
    "layer_norm native_layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5: (
        normalise_last("layer_norm", x, shape, weight, bias, eps)
    ),
    "rms_norm": lambda x, shape, weight=None, eps=None: normalise_last(
        "rms_norm", x, shape, weight, None, eps or 1e-16
    ),
    "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5: scaled(
        x.group_norm(groups, eps), weight, bias
    ),
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "local_response_norm": local_response_norm,
    **by_rank("conv", conv),
    **by_rank(
        "conv_transpose",
        lambda _, x, w, bias=None, **slide: scaled(x.conv_transpose(w, slide), None, bias),
    ),
    **by_rank("max_pool", max_pool),
    **{f"max_unpool{rank}d.grad": partial(max_unpool, rank) for rank in (1, 2, 3)},
    **by_rank("avg_pool", avg_pool),
    **by_rank("adaptive_max_pool", adaptive_max_pool),
    **by_rank(
        "adaptive_avg_pool", lambda rank, x, size: x.adaptive_avg_pool(output_size(rank, x, size))
    ),
    **{
        f"interpolate.{mode}": interpolate
        for mode in [
            "nearest",
            "nearest-exact",
            "linear",
            "bilinear",
            "bicubic",
            "trilinear",
            "area",
        ]
    },
    "upsample_nearest": interpolate,
    "upsample_bilinear": lambda x, size=None, scale_factor=None: interpolate(
        x, size, scale_factor, "bilinear", True
    ),
    "_upsample_bilinear2d_aa": lambda x, output_size, align_corners, **scales: interpolate(
        x,
        output_size
        if output_size and not any(scales.values())
        else refuse("one scale serves all axes"),
        None,
        "bilinear",
        align_corners,
        antialias=True,
    ),
    "grid_sample grid_sampler_2d grid_sampler_3d": grid_sample,
    "nn.functional.unfold": lambda x, size, dilation=1, padding=0, stride=1: x.unfold(
        listed(size, 2), {"dilation": dilation, "padding": padding, "stride": stride}
    ),
    "pixel_shuffle": lambda x, upscale_factor: x.pixel_shuffle(upscale_factor),
    "pixel_unshuffle": lambda x, downscale_factor: x.pixel_unshuffle(downscale_factor),
    "channel_shuffle": lambda x, groups: (
        x.reshape(with_extent(x, 1, groups, x.shape[1] // groups)).swap_axes(1, 2).reshape(x.shape)
    ),
    "scaled_dot_product_attention": attention,
}
