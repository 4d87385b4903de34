"""Calls the `onnx` example as a user would."""

import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

Arrays = dict[str, Any]


class Refused(Exception):
    """The example reported that the model needs an unsupported feature."""


def as_array(value: Any) -> Any:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def save(path: Path, arrays: Arrays) -> None:
    """Unlike `np.savez`, this takes any names."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


class Example:
    def __init__(self, *command: str) -> None:
        self.command = command

    def describe(self, model: Path, *flags: str | Path) -> str:
        """What the example prints."""
        done = subprocess.run(
            [*self.command, model, *flags], capture_output=True, text=True, check=False
        )
        if done.returncode == 1 and "not supported" in done.stderr:
            raise Refused(done.stderr.strip())
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return done.stdout

    def run(self, model: Path, inputs: Arrays, *flags: str) -> Arrays:
        with tempfile.TemporaryDirectory() as folder:
            given, taken = Path(folder, "in.npz"), Path(folder, "out.npz")
            save(given, inputs)
            self.describe(model, "--inputs", given, "--outputs", taken, *flags)
            with np.load(taken) as outputs:
                return {
                    name: it.view(ml_dtypes.bfloat16) if it.dtype.kind == "V" else it
                    for name, it in outputs.items()
                }
