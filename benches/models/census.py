"""Times randomly sampled models against OpenVINO, ONNX Runtime and PyTorch, and profiles the
kernels of the models on which blobmath does worst.
"""

import argparse
import collections
import dataclasses
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from contenders import (
    Peer,
    Timing,
    TimingJob,
    in_own_process,
    onnx_runtime,
    open_vino,
    pytorch,
    run_example,
    time_ours,
    time_peer,
)
from exports import Files, export
from zoo import Case, draw

# The largest error allowed in an `f32` result, relative to the norm of the first peer's result.
TOLERANCE = 2e-3


@dataclasses.dataclass(frozen=True)
class Row:
    trains: bool
    precision: str
    # We compare our result and our memory use with the first peer's.
    peers: list[Peer]


ROWS = {
    "f32": Row(False, "f32", [onnx_runtime, open_vino, pytorch]),
    "bf16": Row(False, "bf16", [open_vino]),
    "int8": Row(False, "int8", [open_vino]),
    "train-f32": Row(True, "f32", [pytorch]),
    "train-bf16": Row(True, "bf16", [pytorch]),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    job: TimingJob
    # Our speed relative to the fastest peer, and our peak memory relative to the first peer.
    speed: float
    memory: float
    is_wrong: bool


def exported(seed: int) -> Iterator[Case]:
    for case in draw(seed):
        files = Files.of(case)
        files.folder.mkdir(parents=True, exist_ok=True)
        try:
            if not (files.inputs.exists() or files.failure.exists()):
                in_own_process(export, case)
        except RuntimeError as error:
            files.failure.write_text(str(error))
        if files.failure.exists():
            print(f"{case}: PyTorch cannot export it ({files.failure.read_text()})", flush=True)
        else:
            yield case


def time_peers(job: TimingJob, peers: list[Peer], known: dict[object, Timing]) -> dict[str, Timing]:
    """Times each peer that can run the model. `known` caches the timings that rows share."""
    timings = {}
    for peer in peers:
        key = (peer, job.trains, job.precision == "f32")
        try:
            known[key] = known.get(key) or in_own_process(time_peer, peer, job)
            timings[peer.__name__] = known[key]
        except RuntimeError as error:
            print(f"{job.case}: {peer.__name__} fails ({error})", flush=True)
    return timings


def compare(name: str, job: TimingJob, ours: Timing, theirs: dict[str, Timing]) -> Outcome:
    """Compares our timing and result with the peers', and prints one line."""
    first, best = next(iter(theirs.values())), min(theirs, key=lambda it: theirs[it].milliseconds)
    error = np.linalg.norm(ours.result - first.result) / np.linalg.norm(first.result)
    is_wrong = job.precision == "f32" and not error <= TOLERANCE
    speed, memory = theirs[best].milliseconds / ours.milliseconds, ours.peak_mib / first.peak_mib
    print(
        f"{job.case!s:<52}{name:<11}{ours.milliseconds:8.2f} ms {speed:5.2f} x {best:<13}"
        f"memory {memory:.2f}  error {error:.0e}{'  WRONG' * is_wrong}",
        flush=True,
    )
    return Outcome(job, speed, memory, is_wrong)


def slowest_kernels(example: Path, job: TimingJob) -> list[str]:
    """Returns the time shares of the five slowest kernels, then the profile's first three rows."""
    rows = run_example(example, job, "--profile")[0].split("\noperation")[1].splitlines()[1:]
    totals: collections.defaultdict[str, float] = collections.defaultdict(float)
    for found in (re.search(r"(\S+) +\d+ +([\d.]+)(ns|µs|ms|s) ", row) for row in rows):
        if found:
            totals[found[1]] += float(found[2]) * 1e3 ** ["ns", "µs", "ms", "s"].index(found[3])
    kernels = sorted(totals, key=lambda it: -totals[it])[:5]
    shares = ", ".join(f"{it} {totals[it] / sum(totals.values()):.0%}" for it in kernels)
    return [shares, *(re.sub(r"  +", "  ", row) for row in rows[:3])]


def summarise(example: Path, name: str, outcomes: list[Outcome], worst: int) -> None:
    speeds, memory = [it.speed for it in outcomes], [it.memory for it in outcomes]
    print(
        f"\n{name}: {len(speeds)} models, geometric mean {statistics.geometric_mean(speeds):.2f},"
        f" lowest {min(speeds):.2f}, {sum(it < 1 for it in speeds)} under 1;"
        f" memory {statistics.geometric_mean(memory):.2f}, highest {max(memory):.2f}"
    )
    for outcome in sorted(outcomes, key=lambda it: it.speed)[:worst]:
        lines = slowest_kernels(example, outcome.job)
        print(f"  {outcome.speed:.2f} x  {outcome.job.case}", *lines, sep="\n      ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path, help="path of the built `onnx` example")
    parser.add_argument(
        "names", nargs="*", help="time only models whose names contain one of these"
    )
    parser.add_argument("--seed", type=int, default=1, help="random seed that selects the models")
    parser.add_argument("--count", type=int, default=40, help="number of models to sample")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=0.4, help="minimum duration of one timing")
    parser.add_argument("--worst", type=int, default=3, help="number of worst models to profile")
    options = parser.parse_args()

    outcomes, failures = collections.defaultdict[str, list[Outcome]](list), 0
    for _, case in zip(range(options.count), exported(options.seed), strict=False):
        known: dict[object, Timing] = {}
        is_chosen = any(it in str(case) for it in options.names or [""])
        for name in options.rows if is_chosen else []:
            row = ROWS[name]
            job = TimingJob(case, row.trains, row.precision, options.threads, options.seconds)
            try:
                ours = time_ours(options.example, job)
            except RuntimeError as error:
                print(f"{case!s:<52}{name:<11}FAILS  {error}", flush=True)
                failures += 1
                continue
            if theirs := time_peers(job, row.peers, known):
                outcomes[name].append(compare(name, job, ours, theirs))
                failures += outcomes[name][-1].is_wrong
    for name, own in outcomes.items():
        summarise(options.example, name, own, options.worst)
    raise SystemExit(f"{failures} runs failed or were wrong" if failures else 0)


if __name__ == "__main__":
    main()
