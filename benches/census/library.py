"""Runs one peer library, NumPy or PyTorch. `src/peer.rs` sends it cases and timing requests as
JSON lines.
"""

import importlib
import json
import sys
import timeit
import warnings
from typing import Any

import numpy as np

Names = dict[str, Any]


class NumPy:
    def names(self) -> Names:
        return {"np": np, "rng": np.random.default_rng(0)}

    def dtype(self, name: str) -> Any:
        return np.dtype(spelled_out(name))

    def array(self, data: Any, dtype: str, shape: list[int]) -> Any:
        return data.view(self.dtype(dtype)).reshape(shape)

    def is_own_and_dense(self, result: Any, operands: list[Any]) -> bool:
        is_shared = any(np.may_share_memory(result, operand) for operand in operands)
        return bool(np.asarray(result).flags.c_contiguous) and not is_shared

    def into_out(self, call: str) -> str:
        return f"(np.copyto(out, {call}), out)[1]"

    def sample(self, result: Any, step: int) -> list[float]:
        return list(np.asarray(result).reshape(-1)[::step].astype(np.float64).tolist())


class PyTorch:
    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")

    def names(self) -> Names:
        torch = self.torch
        return {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten}

    def dtype(self, name: str) -> Any:
        return getattr(self.torch, spelled_out(name))

    def array(self, data: Any, dtype: str, shape: list[int]) -> Any:
        # The copy is in PyTorch's own aligned memory.
        return self.torch.from_numpy(data).clone().view(self.dtype(dtype)).reshape(shape)

    def is_own_and_dense(self, result: Any, operands: list[Any]) -> bool:
        result = self.torch.as_tensor(result)
        places = [array.untyped_storage().data_ptr() for array in (result, *operands)]
        return bool(result.is_contiguous()) and places[0] not in places[1:]

    def into_out(self, call: str) -> str:
        return f"out.copy_({call})"

    def sample(self, result: Any, step: int) -> list[float]:
        return list(self.torch.as_tensor(result).reshape(-1)[::step].double().tolist())


def spelled_out(dtype: str) -> str:
    kind = dtype.rstrip("0123456789")
    words = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "bool": "bool"}
    return words[kind] + dtype.removeprefix(kind)


def prepare(peer: NumPy | PyTorch, case: Names) -> tuple[timeit.Timer, list[float]]:
    """Runs a case once, and returns its timer and a sample of the result.

    Every library must produce a row-major result in its own memory. If the call returns a view
    or another layout, the timed statement also copies it.
    """
    names = peer.names() | case["numbers"] | {"dtype": peer.dtype(case["dtype"])}
    for name, it in case["arrays"].items():
        data = np.fromfile(it["file"], np.uint8) if it["file"] else np.zeros(it["bytes"], np.uint8)
        names[name] = eval(it["view"], {"stored": peer.array(data, it["dtype"], it["shape"])})
    call, operands = case["call"], [names[name] for name in case["arrays"] if name != "out"]
    result = eval(call, names)
    sample = peer.sample(result, case["step"])
    if not peer.is_own_and_dense(result, operands):
        call = peer.into_out(call)
    return timeit.Timer(call, globals=names), sample


def main(name: str) -> None:
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    peer, timer = NumPy() if name == "NumPy" else PyTorch(), timeit.Timer()
    for request in map(json.loads, sys.stdin):
        if "times" in request:
            print(timer.timeit(request["times"]), flush=True)
            continue
        try:
            timer, sample = prepare(peer, request)
            answer: Names = {"sample": list(map(repr, sample))}
        except (TypeError, RuntimeError, IndexError, OverflowError) as error:
            # The peers raise these errors for a dtype or a layout that they do not support.
            answer = {"refusal": str(error).splitlines()[0]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
