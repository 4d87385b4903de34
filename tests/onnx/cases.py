"""Runs ONNX's own node cases through the `onnx` example. A case passes, is refused by name, or is wrong.

usage: cases.py EXAMPLE [--device DEVICE] [--every N] [NAME ...]
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from example import Example, Refused, as_array
from onnx.backend.test.case.node import collect_testcases

LEAST_PASSED = 1850
# The cases round each step to 16 bits, and we round once.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


def compare(ours: Any, theirs: Any, case: Any) -> None:
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (
        f"{ours.dtype} {ours.shape} is not {theirs.dtype} {theirs.shape}"
    )
    if theirs.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
        return
    narrow = TOLERANCES.get(theirs.dtype.name, 0)
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    greatest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    atol = max(case.atol, narrow * greatest / 4)
    np.testing.assert_allclose(ours, theirs, max(case.rtol, narrow), atol)


def check(example: Example, case: Any) -> tuple[str, str]:
    """The verdict, and its reason."""
    graph = case.model.graph
    if any(node.op_type in ("Bernoulli", "RandomUniformLike") for node in graph.node):
        return "random", ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(case.model, path)
        try:
            example.describe(path)
            for inputs, expected in case.data_sets:
                given = {
                    port.name: as_array(it) for port, it in zip(graph.input, inputs, strict=False)
                }
                outputs = example.run(path, given)
                for port, theirs in zip(graph.output, expected, strict=True):
                    compare(outputs[port.name], as_array(theirs), case)
        except Refused as refusal:
            return "refused", re.sub(r".*supported: ", "", str(refusal))
        except (AssertionError, RuntimeError) as error:
            return "wrong", " ".join(str(error).split())[:400]
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("example")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()
    example = Example(options.example, "--device", options.device, "--threads", "1")
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)  # type: ignore[arg-type, unused-ignore]
    cases = [it for it in everything if any(name in it.name for name in options.names or [""])]
    cases = cases[:: options.every]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda case: check(example, case), cases))
    for case, (verdict, reason) in zip(cases, results, strict=True):
        if verdict == "wrong" or (verdict == "refused" and options.names):
            print(f"{case.name} is {verdict}: {reason}")
    counts = Counter(verdict for verdict, _ in results)
    print(f"{len(cases)} cases of onnx {onnx.__version__} on {options.device}: {dict(counts)}")
    least = LEAST_PASSED if len(cases) == len(everything) else 1
    sys.exit(counts["wrong"] > 0 or counts["passed"] < least)


if __name__ == "__main__":
    main()
