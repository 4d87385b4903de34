"""Times one case on one library. Each timing runs in a fresh process."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime
import openvino
import torch
from exports import Files
from zoo import Case, calibrate

T = TypeVar("T")

LIBRARIES = "onnxruntime onnxscript openvino timm torchvision transformers.modeling_utils"


@dataclasses.dataclass(frozen=True)
class TimingJob:
    case: Case
    trains: bool
    precision: str
    threads: int
    seconds: float

    @property
    def model(self) -> Path:
        return Files.of(self.case).model(self.trains)


@dataclasses.dataclass(frozen=True)
class Timing:
    milliseconds: float
    # The peak growth of the process's resident memory.
    peak_mib: float
    # The first run's output, or the first step's loss.
    result: Any


Peer = Callable[[TimingJob], Callable[[], Any]]


def onnx_runtime(job: TimingJob) -> Callable[[], Any]:
    options, inputs = onnxruntime.SessionOptions(), {"x": job.case.input().numpy()}
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(job.model, options, ["CPUExecutionProvider"])
    return lambda: session.run(["y"], inputs)[0]


def open_vino(job: TimingJob) -> Callable[[], Any]:
    """Against our bf16 and int8, OpenVINO uses its default: bf16 if the processor supports it."""
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": job.threads}
    if job.precision == "f32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(job.model, "CPU", settings).create_infer_request()
    inputs = [job.case.input().numpy()]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def pytorch(job: TimingJob) -> Callable[[], Any]:
    """Eager mode, with channels-last images, autocast for bf16, and the fused AdamW."""
    torch.set_num_threads(job.threads)
    model, x = job.case.model(), job.case.input()
    if not job.trains:
        calibrate(model, x)
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=torch.channels_last)
    if not job.trains:
        return lambda: torch.inference_mode()(model.eval() if model.training else model)(x)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "bf16"):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def resident_mib(field: str, process: int | str = "self") -> float:
    """Reads a memory figure of a process in MiB. Returns 0 if the process has exited."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def time_peer(peer: Peer, job: TimingJob) -> Timing:
    os.sched_setaffinity(0, cores(job))
    before, run = resident_mib("VmRSS"), peer(job)
    result, times = np.asarray(run()).copy(), list[float]()
    while len(times) < 3 or sum(times) < job.seconds:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return Timing(statistics.median(times) * 1e3, resident_mib("VmHWM") - before, result)


def cores(job: TimingJob) -> list[int]:
    """The cores to pin a contender to: one for each of its threads."""
    return sorted(os.sched_getaffinity(0))[-job.threads :]


def silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a new process. Any error becomes a RuntimeError.

    The process is forked from a server that has imported the libraries but never used them.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES.split())
    with ProcessPoolExecutor(1, context, initializer=silence) as process:
        call = process.submit(function, *arguments)
        if error := call.exception():
            raise RuntimeError(type(error).__name__)
        return call.result()


def run_example(example: Path, job: TimingJob, *flags: str | Path) -> tuple[str, float]:
    """Runs our `onnx` example, and returns its output and its peak memory in MiB."""
    command = ["taskset", "--cpu-list", ",".join(map(str, cores(job))), example, job.model, *flags]
    command += ["--inputs", Files.of(job.case).inputs, "--precision", job.precision]
    command += ["--threads", str(job.threads), *["--train"] * job.trains]
    peak = 0.0
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        # Poll the peak, because the figure from `wait4` would include the memory of this process,
        # from which the child was forked.
        while process.poll() is None:
            peak = max(peak, resident_mib("VmHWM", process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.1)
        printed = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(printed.strip().splitlines()[-1])
    return printed, peak


def time_ours(example: Path, job: TimingJob) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "outputs.npz")
        flags = ["--bench", "--seconds", str(job.seconds)]
        printed, peak = run_example(example, job, "--outputs", outputs, *flags)
        with np.load(outputs) as arrays:
            return Timing(float(printed.split()[-2]), peak, arrays["loss" if job.trains else "y"])
