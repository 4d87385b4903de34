"""Runs `generate` and llama.cpp in turn on the same GGUF files, each in a fresh process."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import convert
import huggingface_hub
import llama_cpp
import numpy as np

TARGET = Path(__file__).parents[1] / "target"
# With bf16 weights, llama.cpp rounds the other factor too.
OURS = [str(TARGET / "release" / "generate"), "--temperature=0", "--endless", "--precision=bf16"]
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
PROMPT_TOKENS = 128
FIGURES = {
    "prompt": r"^prompt \d+ tokens, ([\d.]+)",
    "decode": r"^decode \d+ tokens, ([\d.]+)",
    "first": r"first token after ([\d.]+)",
    "weights": r"^weights ([\d.]+)",
    "perplexity": r"^perplexity ([\d.]+)",
    "interpreter": r"^interpreter (\d+)",
    "peak": r"^peak (\d+)",
}

Figures = dict[str, float]


def measure(command: list[str], threads: int) -> Figures:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    watched = ["time", "--format=peak %M", "taskset", "--cpu-list", cores]
    whole = [*watched, *command, f"--threads={threads}"]
    ran = subprocess.run(whole, capture_output=True, check=False)
    text = (ran.stdout + ran.stderr).decode(errors="replace")
    if ran.returncode:
        raise RuntimeError(text)
    found = {name: re.search(pattern, text, re.MULTILINE) for name, pattern in FIGURES.items()}
    figures = {name: float(match[1]) for name, match in found.items() if match}
    return figures | {"peak": (figures["peak"] - figures.get("interpreter", 0)) / 1024}


def bandwidth(threads: int) -> float:
    """In MiB/s: the best of five reads of a GiB, each thread in one stream."""
    parts = np.split(np.ones(1 << 27, np.int64), threads * 8)

    def read() -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda part: part.view(np.uint8).max(), parts))
            return 1024 / (time.perf_counter() - start)

    return max(read() for _ in range(5))


def speeds(arguments: list[str], threads: int, rounds: int) -> list[str]:
    commands = [OURS, PEER, [*PEER, "--flash"]]
    runs = [[measure(it + arguments, threads) for it in commands] for _ in range(rounds)]
    ours, *peers = (
        {name: statistics.median(run[at][name] for run in runs) for name in runs[0][at]}
        for at in range(len(commands))
    )
    best = {name: max(peer[name] for peer in peers) for name in ("prompt", "decode")}
    least = {name: min(peer[name] for peer in peers) for name in ("first", "peak")}
    return [
        *(f"{ours[name]:.3g} ({ours[name] / best[name]:.2f} x)" for name in best),
        f"{ours['decode'] * ours['weights'] / bandwidth(threads):.0%}",
        f"{ours['first']:.2f} ({least['first']:.2f})",
        f"{ours['peak']:.0f} ({least['peak']:.0f})",
    ]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("weights", nargs="*", default=["f32", "f16", "bf16", "q8", "q4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=65)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true")
    options = parser.parse_args()
    needed = ["config.json", "tokenizer.json", "model.safetensors"]
    model = Path(huggingface_hub.snapshot_download(options.model, allow_patterns=needed))
    folder = TARGET / options.model.split("/")[-1]
    folder.mkdir(exist_ok=True)
    files = {weights: convert.file_of(model, weights, folder) for weights in options.weights}

    if options.perplexity:
        print_row("weights", "llama.cpp", "ours, on its file", "ours, quantised at load")
        for weights, file in files.items():
            commands = [
                [*PEER, f"--model={file}"],
                [*OURS, f"--model={file}"],
                [*OURS, f"--model={model}", f"--weights={weights}"],
            ][: 2 if weights == "q4km" else 3]
            job, threads = ["--perplexity", f"--file={options.text}"], max(options.threads)
            print_row(weights, *(measure(it + job, threads)["perplexity"] for it in commands))
        return

    vocabulary = llama_cpp.Llama(str(folder / "bf16.gguf"), vocab_only=True, verbose=False)
    ids, prompt = vocabulary.tokenize(options.text.read_bytes()), folder / "prompt.txt"
    prompt.write_bytes(vocabulary.detokenize(ids[:PROMPT_TOKENS]))
    print_row("weights", "threads", "prompt", "decode", "bandwidth", "first token", "MiB")
    for weights, file in files.items():
        for threads in options.threads:
            job = [f"--model={file}", f"--file={prompt}", f"--tokens={options.tokens}"]
            print_row(weights, threads, *speeds(job, threads, options.rounds))


if __name__ == "__main__":
    main()
