"""Compares the results and the times of the `onnx` example, ONNX Runtime and OpenVINO.

Each runs twice, interleaved and in a process of its own, and its better times count.

usage: onnx_compare.py EXAMPLE THREADS [NAME ...]
"""

import functools
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
from onnx_models import CASES, Arrays

sys.path.append(str(Path(__file__).parents[2] / "tests" / "onnx"))
from example import Example, save

Runner = Callable[[Arrays], Any]
# In milliseconds: the time from loading to the first result, and the median time of later runs.
Times = tuple[float, float]


def runtime(path: Path, threads: int, optimizes: bool = True) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [it.name for it in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def vino(path: Path, threads: int) -> Runner:
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)


def timed(load: Callable[[], Runner], inputs: Arrays) -> Times:
    started = time.perf_counter()
    run = load()
    run(inputs)
    first, times = time.perf_counter() - started, list[float]()
    while len(times) < 5 or sum(times) < 1:
        started = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - started)
    return first * 1e3, statistics.median(times) * 1e3


def time_peer(load: Callable[[], Runner], inputs: Arrays) -> Times:
    """Times a peer in a new process. The times are infinite if it cannot run the model."""
    with multiprocessing.get_context("forkserver").Pool(1) as process:
        try:
            return process.apply(timed, (load, inputs))
        except RuntimeError:
            return np.inf, np.inf


def time_example(example: Example, path: Path, inputs: Arrays) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "in.npz"), inputs)
        printed = example.describe(path, "--inputs", Path(folder, "in.npz"), "--bench")
    load, first, median = (float(it) for it in re.findall(r"([\d.]+) ms", printed))
    return load + first, median


def distance(ours: Arrays, theirs: Arrays) -> float:
    """Returns the largest relative error (in the L2 norm) among the outputs."""
    if any(ours[name].shape != it.shape for name, it in theirs.items()):
        return np.inf
    norm = np.linalg.norm
    return max(float(norm(ours[name] - it) / (norm(it) + 1e-30)) for name, it in theirs.items())


def compare(example: Example, threads: int, name: str) -> float:
    """Prints a row, and returns our speed relative to the faster peer."""
    path, inputs = CASES[name]()
    peers = [runtime] if name.startswith("quantised") else [runtime, vino]
    rounds = [
        [time_example(example, path, inputs)]
        + [time_peer(functools.partial(peer, path, threads), inputs) for peer in peers]
        for _ in range(2)
    ]
    ours, *theirs = np.min(rounds, 0)
    # Some models amplify rounding errors. The distance between ONNX Runtime's results with and
    # without graph optimisations shows by how much.
    expected = runtime(path, threads)(inputs)
    error = distance(example.run(path, inputs), expected)
    noise = distance(runtime(path, threads, optimizes=False)(inputs), expected)
    speeds = ", ".join(
        f"{peer} {it[1] / ours[1]:.2f} (first {it[0] / ours[0]:.2f})"
        for peer, it in zip(["ONNX Runtime", "OpenVINO"], theirs, strict=False)
    )
    print(
        f"{name:<32}error {error:.0e} (noise {noise:.0e}) {ours[1]:8.2f} ms  {speeds}", flush=True
    )
    return float(min(it[1] for it in theirs) / ours[1])


def main(command: str, threads: str, *parts: str) -> None:
    multiprocessing.set_forkserver_preload(["onnxruntime", "openvino"])
    example = Example(command, "--threads", threads)
    names = [name for name in CASES if any(part in name for part in parts or [""])]
    speeds = {name: compare(example, int(threads), name) for name in names}
    for kind, is_quantised in [("f32", False), ("quantised", True)]:
        own = [it for name, it in speeds.items() if name.startswith("quantised") == is_quantised]
        if own:
            print(f"{kind}, beside the better peer: {statistics.geometric_mean(own):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
