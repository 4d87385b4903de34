"""Evaluates the left column of docs/array-api.md with NumPy, and compares it with our results."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

arrays = load_file(Path(sys.argv[2]) / sys.argv[1])
calls = {name.removesuffix("#0") for name in arrays if name.endswith("#0")}
for call in calls:
    result = eval(call, {**vars(np), "fft": np.fft, **arrays})
    parts = result if isinstance(result, tuple | list) else [result]
    assert f"{call}#{len(parts)}" not in arrays, call
    for index, theirs in enumerate(map(np.asarray, parts)):
        ours = arrays[f"{call}#{index}"]
        if np.iscomplexobj(theirs):
            theirs = np.stack([theirs.real, theirs.imag], -1)
        if call.startswith(("linalg.eigh", "linalg.svd")) and theirs.ndim == 2:
            ours, theirs = abs(ours), abs(theirs)  # The signs of the vectors are arbitrary.
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), call
        if call.startswith("unique_values"):
            theirs = np.sort(theirs)  # The standard leaves the order open.
        if not call.startswith("empty"):
            tolerance = 0 if call.startswith("nextafter") else 1e-14
            least = 1e-14 if call.startswith(("fft.", "linalg.")) else 0
            np.testing.assert_allclose(ours * 1, theirs * 1, tolerance, least, err_msg=call)
print(len(calls))
