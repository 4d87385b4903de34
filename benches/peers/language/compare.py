"""Runs `generate` and llama.cpp in turn on the same GGUF files, each in a fresh process."""

import argparse
import itertools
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
GREEDY = [str(TARGET / "release/generate"), "--temperature=0"]
# With bf16 weights, llama.cpp rounds the activations to bf16 too. Its loop does not use speculative
# decoding.
OURS = [*GREEDY, "--endless", "--precision=bf16", "--no-speculation"]
BATCH = [str(TARGET / "release/examples/batch")]
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
PEERS = [PEER, [*PEER, "--flash"]]
AT_LOAD = ["f32", "f16", "bf16", "q8", "q6k", "q5k", "q5", "q4k", "q4"]
REWRITE = "Repeat this text word for word, but write GPL in place of General Public License.\n\n"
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
    """Measures memory bandwidth in MiB/s: the best of five reads of 1 GiB, with one sequential
    stream for each thread.
    """
    parts = np.split(np.ones(1 << 27, np.int64), threads * 8)

    def read() -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda part: part.view(np.uint8).max(), parts))
            return 1024 / (time.perf_counter() - start)

    return max(read() for _ in range(5))


def medians(commands: list[list[str]], job: list[str], threads: int, rounds: int) -> list[Figures]:
    runs = [[measure(it + job, threads) for it in commands] for _ in range(rounds)]
    return [
        {name: statistics.median(run[at][name] for run in runs) for name in runs[0][at]}
        for at in range(len(commands))
    ]


def decoding(commands: list[list[str]], job: list[str], threads: int, rounds: int) -> str:
    ours, *others = (it["decode"] for it in medians(commands, job, threads, rounds))
    return f"{ours:.0f} ({ours / max(others):.2f} x)"


def speeds(job: list[str], threads: int, rounds: int) -> list[str]:
    ours, *peers = medians([OURS, *PEERS], job, threads, rounds)
    best = {name: max(peer[name] for peer in peers) for name in ("prompt", "decode")}
    least = {name: min(peer[name] for peer in peers) for name in ("first", "peak")}
    return [
        *(f"{ours[name]:.4g} ({ours[name] / best[name]:.2f} x)" for name in best),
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
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument(
        "--chats", type=int, nargs="+", help="time batched decoding with these numbers of chats"
    )
    parser.add_argument("--rewrite", action="store_true", help="time speculative decoding")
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
            ][: 3 if weights in AT_LOAD else 2]
            job, threads = ["--perplexity", f"--file={options.text}"], max(options.threads)
            print_row(weights, *(measure(it + job, threads)["perplexity"] for it in commands))
        return

    vocabulary = llama_cpp.Llama(str(folder / "bf16.gguf"), vocab_only=True, verbose=False)
    ids, prompt = vocabulary.tokenize(options.text.read_bytes()), folder / "prompt.txt"
    text = vocabulary.detokenize(ids[: options.prompt_tokens])
    if options.rewrite:
        asked = REWRITE.encode() + b" ".join(vocabulary.detokenize(ids[100:400]).split())
        text = b"<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n" % asked
    prompt.write_bytes(options.text.read_bytes() if options.chats else text)
    if not options.chats and not options.rewrite:
        print_row("weights", "threads", "prompt", "decode", "bandwidth", "first token", "MiB")
    for (weights, file), threads in itertools.product(files.items(), options.threads):
        job = [f"--model={file}", f"--file={prompt}", f"--tokens={options.tokens}"]
        if options.chats:
            jobs = ([*job, f"--chats={chats}"] for chats in options.chats)
            cells = [decoding([BATCH, *PEERS], it, threads, options.rounds) for it in jobs]
        elif options.rewrite:
            cells = [
                decoding([GREEDY, [*GREEDY, "--no-speculation"]], job, threads, options.rounds)
            ]
        else:
            cells = speeds(job, threads, options.rounds)
        print_row(weights, threads, *cells)


if __name__ == "__main__":
    main()
