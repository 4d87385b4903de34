"""blobmath's expressions as Python objects. Each method is one call of the program in src."""

import json
import math
import os
import subprocess
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}


class Refused(Exception):
    """blobmath gave an error, or has no counterpart of an option."""


def refuse(reason: str) -> Any:
    raise Refused(reason)


def plain(value: Any) -> Any:
    """Converts a value to the JSON form that the program in `src` reads."""
    if isinstance(value, Array):
        return {"at": value.at}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, torch.dtype):
        return DTYPES.get(value) or refuse(f"there is no {value}")
    if isinstance(value, dict):
        return {key: plain(it) for key, it in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(it) for it in value]
    return value


@cache
def program() -> subprocess.Popen[str]:
    path = os.environ["BLOBMATH_OPERATORS"]
    return subprocess.Popen(path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(*request: Any) -> Any:
    requests, answers = program().stdin, program().stdout
    assert requests and answers
    print(json.dumps(plain(request)), file=requests, flush=True)
    line = answers.readline()
    if not line:
        program.cache_clear()
        raise RuntimeError(f"the program died in {request[0]}")
    answer = json.loads(line)
    return refuse(answer["error"]) if "error" in answer else answer


def call(name: str, *arguments: Any) -> Any:
    arrays = [Array(**it) for it in ask(name, *arguments)["arrays"]]
    is_list = name in ("split", "unstack", "meshgrid") or len(arrays) != 1
    return arrays if is_list else arrays[0]


class Array:
    def __init__(self, at: int, shape: list[int], dtype: str) -> None:
        self.at, self.shape, self.ndim, self.dtype = at, shape, len(shape), dtype
        self.size = math.prod(shape)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(call, name, self)

    def __neg__(self) -> Any:
        return call("neg", self)

    def __invert__(self) -> Any:
        return call("not", self)

    def __bool__(self) -> bool:
        raise Refused("an array is no option")

    def to_torch(self) -> torch.Tensor:
        bits = torch.tensor(ask("read", self)["values"], dtype=torch.uint64)
        return bits.view(torch.float64).reshape(self.shape)


for python, rust in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "matmul": "matmul",
    "pow": "pow",
    "and": "bitand",
    "or": "bitor",
    "xor": "bitxor",
}.items():
    setattr(Array, f"__{python}__", lambda x, y, name=rust: call(name, x, y))
    setattr(Array, f"__r{python}__", lambda x, y, name=rust: call(name, y, x))


def from_torch(tensor: torch.Tensor) -> Any:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = tensor.detach().double().flatten().contiguous().clone().numpy().view("uint64")
    return call("array", tensor.shape, bits.tolist(), tensor.dtype)


class Module:
    """Its attributes are free functions."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(call, self.prefix + name)


bm, linalg, fft = Module(""), Module("linalg."), Module("fft.")
