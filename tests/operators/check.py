"""Runs the samples of PyTorch's `op_db` through each operator's counterpart, and compares values and gradients.

An operator counts if no result is wrong, and at least half of its samples agree. We refuse the others, which are mostly axes of scalars.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
from counterparts import COUNTERPARTS, REFERENCES
from remote import DTYPES, Refused, ask, from_torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

LEAST_OPERATORS = 520
TOLERANCE = {torch.float64: 1e-7, torch.float32: 2e-3}


class Wrong(Exception):
    pass


def compare(what: str, ours: Any, theirs: torch.Tensor, tolerance: float) -> None:
    """`tolerance` is relative. The absolute tolerance is a tenth of it, times the largest
    magnitude (at least 1).
    """
    if list(theirs.shape) != ours.shape:
        raise Wrong(f"{what} is {ours.shape}, not {list(theirs.shape)}")
    got, wanted = ours.to_torch(), theirs.detach().double()
    if what.startswith("gradient"):
        # Where PyTorch's gradient is not finite, ours is often the limit, or 0.
        got = got.where(wanted.isfinite(), wanted)
    greatest = max(1.0, wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0)
    is_close = torch.isclose(got, wanted, tolerance, tolerance * greatest / 10, equal_nan=True)
    if not is_close.all():
        raise Wrong(
            f"{what} has {got[~is_close][:3].tolist()}, not {wanted[~is_close][:3].tolist()}"
        )


def check_sample(name: str, info: Any, sample: Any, dtype: torch.dtype) -> bool:
    """Gives whether a gradient was compared."""
    ask("clear")
    arguments = ((sample.input, *sample.args), sample.kwargs)
    twins: dict[Any, Any] = {}

    def twin(tensor: torch.Tensor) -> Any:
        return twins.setdefault(tensor, from_torch(tensor))

    args, kwargs = tree_map_only(torch.Tensor, twin, arguments)
    ours = tree_leaves(COUNTERPARTS[name](*args, **kwargs))
    theirs = REFERENCES.get(name, info.op)(*arguments[0], **arguments[1])
    theirs = [
        torch.as_tensor(it, dtype=dtype if isinstance(it, float) else None)
        for it in tree_leaves(theirs)
        if it is not None
    ]
    theirs = [torch.view_as_real(it.resolve_conj()) if it.is_complex() else it for it in theirs]

    # A counterpart may leave out the last results, such as the positions beside the values.
    if len(ours) > len(theirs) or (theirs and not ours):
        raise Wrong(f"there are {len(ours)} results, not {len(theirs)}")
    tolerance, losses = TOLERANCE.get(dtype, 0.0), []
    for at, (got, wanted) in enumerate(zip(ours, theirs, strict=False)):
        if wanted.is_floating_point() != ("f" in got.dtype):
            raise Wrong(f"result {at} is {got.dtype}, not {wanted.dtype}")
        tolerance = max(tolerance, TOLERANCE.get(wanted.dtype, 0.0))
        compare(f"result {at}", got, wanted, tolerance)
        if wanted.requires_grad:
            weights = torch.randn_like(wanted).where(wanted.isfinite(), 0)
            term = (got.cast(DTYPES[wanted.dtype]) * from_torch(weights)).sum().cast("f64")
            losses.append((term, (wanted * weights).sum()))

    leaves = [it for it in twins if it.requires_grad and not it.is_complex()]
    if not (losses and leaves):
        return False
    ours_loss, their_loss = (sum(rest, first) for first, *rest in zip(*losses, strict=True))
    try:
        gradients = torch.autograd.grad(their_loss, leaves, allow_unused=True)
    except (RuntimeError, NotImplementedError):
        return False
    for at, (leaf, wanted) in enumerate(zip(leaves, gradients, strict=True)):
        if wanted is not None and wanted.count_nonzero():
            compare(f"gradient {at}", ours_loss.grad(twins[leaf]), wanted.to_dense(), tolerance)
    return True


def check_operator(name: str, info: Any, is_verbose: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    supported = info.supported_dtypes("cpu")
    dtypes = [it for it in TOLERANCE if it in supported]
    for dtype in dtypes or [it for it in (torch.int64, torch.complex128) if it in supported][:1]:
        torch.manual_seed(0)
        wants_gradients = dtype == torch.float64 and info.supports_autograd
        for sample in info.sample_inputs("cpu", dtype, requires_grad=wants_gradients):
            try:
                counts["gradients"] += check_sample(name, info, sample, dtype.to_real())
                counts["agree"] += 1
            except Exception as error:  # noqa: BLE001
                verdict = "refused" if isinstance(error, Refused) else "wrong"
                counts[verdict] += 1
                if is_verbose or (verdict == "wrong" and counts[verdict] < 3):
                    print(f"{name}, {verdict}: {error!r}\n    {sample.summary()}")
    return counts


def main(filters: list[str]) -> None:
    warnings.simplefilter("ignore")
    totals: Counter[str] = Counter()
    for info in op_db:
        name = info.full_name
        name = name if name in COUNTERPARTS else name.removeprefix("nn.functional.")
        if name in COUNTERPARTS and any(it in name for it in filters or [""]):
            counts = check_operator(name, info, bool(filters))
            is_counted = not counts["wrong"] and counts["agree"] >= max(counts["refused"], 1)
            totals.update(counts, operators=is_counted)
            if not is_counted:
                print(f"{name} does not count: {dict(counts)}")
    print(
        f"{totals['operators']} of the {len(op_db)} operators of PyTorch {torch.__version__}: "
        f"{totals['agree']} samples agree, {totals['gradients']} of them with gradients; "
        f"{totals['refused']} are refused, and {totals['wrong']} are wrong"
    )
    sys.exit(totals["wrong"] > 0 or (not filters and totals["operators"] < LEAST_OPERATORS))


if __name__ == "__main__":
    main(sys.argv[1:])
