"""Gives each peer the CPU affinity that it would have in a process of its own.

Import this before PyTorch.

PyTorch's threads sometimes all spin on one core unless OpenMP binds them. But OpenMP also binds
the main thread, and the threads of every other peer would inherit that one core. So the main
thread is bound only while PyTorch runs.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator

SHARED = set(sorted(os.sched_getaffinity(0))[: int(os.environ["OMP_NUM_THREADS"])])
OTHER_PEERS = ("JAX", "numexpr", "NumPy", "ONNX Runtime", "OpenVINO")

os.sched_setaffinity(0, SHARED)
# OpenBLAS starts its threads here.
importlib.import_module("numpy")
os.environ["OMP_PROC_BIND"] = "true"
importlib.import_module("torch")
BOUND = os.sched_getaffinity(0)
os.sched_setaffinity(0, SHARED)


@contextlib.contextmanager
def of_peer(name: str) -> Iterator[None]:
    os.sched_setaffinity(0, SHARED if name.startswith(OTHER_PEERS) else BOUND)
    yield
    os.sched_setaffinity(0, SHARED)
