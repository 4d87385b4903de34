"""Losses."""

import math
from typing import Any

from remote import bm, refuse

from .common import Table, number, positions
from .reductions import normalize


def target(values: Any, reduction: str = "mean", **options: Any) -> dict[str, Any]:
    return {
        "values": values,
        "summed": reduction == "sum",
        "unreduced": reduction == "none",
    } | options


def reduced(terms: Any, reduction: str = "mean") -> Any:
    return terms if reduction == "none" else getattr(terms, reduction)()


def of_classes(
    method: str, x: Any, labels: Any, weight: Any = None, ignore_index: int = -100, **options: Any
) -> Any:
    is_class = labels.ndim < x.ndim
    if is_class and not number(labels.ne(ignore_index).any()):
        refuse("with every label ignored, our mean is 0, not NaN")
    labels = target(labels, weights=weight, ignore=ignore_index if is_class else None, **options)
    return getattr(x, method)(min(x.ndim - 1, 1), labels)


def kl_div(x: Any, y: Any, reduction: str = "mean", log_target: bool = False) -> Any:
    y = y.exp() if log_target else y
    if reduction == "batchmean":
        return x.kl_div(target(y, "sum")) / (x.shape or [1])[0]
    return x.kl_div(target(y, reduction))


def ctc_loss(x: Any, labels: Any, lengths: Any, counts: Any, **options: Any) -> Any:
    lengths, counts = (
        bm.stack(0, it) if isinstance(it, list | tuple) else it for it in (lengths, counts)
    )
    return x.ctc_loss(lengths, target(labels, lengths=counts, **options))


def smooth_l1(x: Any, y: Any, reduction: str = "mean", beta: float = 1) -> Any:
    return (
        x.huber_error(target(y, reduction), beta) / beta
        if beta
        else reduced((x - y).abs(), reduction)
    )


def binary_cross_entropy(x: Any, y: Any, weight: Any = None, reduction: str = "mean") -> Any:
    terms = y * x.log().maximum(-100) + (1 - y) * (-x).log1p().maximum(-100)
    return reduced(-terms * (1 if weight is None else weight), reduction)


def cosine_embedding(x: Any, y: Any, signs: Any, margin: float = 0, reduction: str = "mean") -> Any:
    cosine = (normalize(x, 2, -1) * normalize(y, 2, -1)).sum(-1)
    return reduced(
        signs.eq(1).select(1 - cosine, signs.eq(-1).select((cosine - margin).relu(), 0)), reduction
    )


def triplet(
    x: Any,
    near: Any,
    far: Any,
    margin: float = 1,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Any:
    near, far, between = ((a - b + eps).norm(-1, p) for a, b in ((x, near), (x, far), (near, far)))
    return reduced((near - (far.minimum(between) if swap else far) + margin).relu(), reduction)


def multi_margin(
    x: Any, labels: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: str = "mean"
) -> Any:
    labels = labels.reshape([*x.shape[:-1], 1])
    terms = (x - x.take_along_axis(-1, labels) + margin).relu() ** p
    terms = terms * (1 if weight is None else weight.take(0, labels))
    return reduced(terms.masked_fill(labels.eq(positions(x.shape[-1])), 0).mean(-1), reduction)


def multilabel_soft_margin(x: Any, y: Any, weight: Any = None, reduction: str = "mean") -> Any:
    return reduced(
        x.binary_cross_entropy_with_logits(target(y, "none", weights=weight)).mean(-1), reduction
    )


def poisson(
    x: Any,
    y: Any,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Any:
    terms = x.exp() - y * x if log_input else x - y * (x + eps).log()
    stirling = y.gt(1).select(y.xlogy(y) - y + (y * math.tau).log() / 2, 0)
    return reduced(terms + stirling if full else terms, reduction)


TABLE: Table = {
    "poisson_nll_loss": lambda x, target, **options: poisson(x, target, **options),
    "cross_entropy": lambda *args, **options: of_classes("cross_entropy", *args, **options),
    "nll_loss": lambda *args, **options: of_classes("nll_loss", *args, **options),
    "kl_div": kl_div,
    "ctc_loss": ctc_loss,
    "binary_cross_entropy_with_logits": lambda x, y, weight=None, pos_weight=None, **options: (
        x.binary_cross_entropy_with_logits(
            target(y, weights=weight, positive_weights=pos_weight, **options)
        )
    ),
    "binary_cross_entropy": binary_cross_entropy,
    "mse_loss": lambda x, y, **options: x.squared_error(target(y, **options)),
    "l1_loss": lambda x, y, **options: reduced((x - y).abs(), **options),
    "huber_loss": lambda x, y, delta=1.0, **options: x.huber_error(target(y, **options), delta),
    "smooth_l1_loss": smooth_l1,
    "soft_margin_loss": lambda x, y, **options: reduced((-x * y).softplus(), **options),
    "margin_ranking_loss": lambda x, y, signs, margin=0, **options: reduced(
        (margin - signs * (x - y)).relu(), **options
    ),
    "hinge_embedding_loss": lambda x, signs, margin=1, **options: reduced(
        signs.ne(-1).select(x, 0) + signs.ne(1).select((margin - x).relu(), 0), **options
    ),
    "cosine_embedding_loss": cosine_embedding,
    "triplet_margin_loss": triplet,
    "multi_margin_loss": multi_margin,
    "multilabel_soft_margin_loss": multilabel_soft_margin,
}
