"""Prints the results of `run` as a Markdown table, and draws the chart if given a file for it."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Record = dict[str, Any]

CHARTED = {
    "training step": "training step",
    "CNN step": "CNN step",
    "GPT step": "GPT step",
    "ResNet-18": "ResNet-18",
    "causal attention 1x8x2048x64, and gradients": "attention and gradients",
    "GEMM 1024x1024x1024 NN f32": "GEMM 1024³",
    "GEMM 64x64x64 NN f32": "GEMM 64³",
    "GEMV 1024x1x1024 NN f32": "GEMV",
    "axpy 256x1024": "AXPY",
    "sum_rows 256x1024": "sum of rows",
    "exp 256x1024": "exp",
    "gelu 256x1024": "GELU",
    "softmax 256x1024": "softmax",
    "layer_norm 256x1024": "layer norm",
    "transpose 256x1024": "transpose",
    "gaussian 256x1024": "Gaussian sampling",
}


def ratio(record: Record, other: str) -> float:
    """The other's time over ours."""
    return float(record["others"][record["best"] if other == "best" else other] / record["seconds"])


def duration(seconds: float) -> str:
    units = [(1.0, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns")]
    scale, unit = next(it for it in units if seconds * it[0] >= 1)
    return f"{seconds * scale:.3g} {unit}"


def cells(record: Record | None) -> list[str]:
    if record is None:
        return ["", "", ""]
    others = [record["best"]] if record["best"] else []
    others += [name for name, _ in record["targets"] if name not in (*others, "best", "limit")]
    missed = {
        record["best"] if name == "best" else name
        for name, least in record["targets"]
        if ratio(record, name) < least
    }

    def marked(name: str, text: str) -> str:
        return f"**{text}**" if name in missed else text

    ratios = ", ".join(marked(name, f"{ratio(record, name):.2f} {name}") for name in others)
    share = marked("limit", f"{ratio(record, 'limit'):.0%}") if "limit" in record["others"] else ""
    return [duration(record["seconds"]), ratios, share]


def print_table(rows: dict[str, dict[int, Record]]) -> None:
    print("| work | target | 1 thread | ratio | of limit | 2 threads | ratio | of limit |")
    print("|---" * 8 + "|")
    for name, records in rows.items():
        targets = (
            f"{least:.3g} {other}" for it in records.values() for other, least in it["targets"]
        )
        line = [
            name,
            ", ".join(dict.fromkeys(targets)),
            *cells(records.get(1)),
            *cells(records.get(2)),
        ]
        print(f"| {' | '.join(line)} |")


def print_random_products(records: list[Record]) -> None:
    for threads in sorted({record["threads"] for record in records}):
        ratios = sorted(
            (ratio(it, "best"), it["row"]) for it in records if it["threads"] == threads
        )
        mean, (least, name) = statistics.geometric_mean(it[0] for it in ratios), ratios[0]
        print(
            f"\nOver {len(ratios)} random products at {threads} thread{'s' * (threads > 1)},"
            f" the geometric mean is {mean:.2f} x the best Rust peer, and the lowest"
            f" {least:.2f} ({name.removeprefix('random gemm ')})."
        )


def draw(rows: dict[str, dict[int, Record]], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "blobmath"})
    figure, axes = plt.subplots(figsize=(7, 6.5), layout="constrained")
    for threads, label, shift in (1, "1 thread", -0.2), (2, "2 threads", 0.2):
        records = [rows[name][threads] for name in CHARTED]
        ratios = [ratio(record, "best") for record in records]
        bars = axes.barh([i + shift for i in range(len(records))], ratios, 0.4, label=label)
        labels = [f"{x:.2f} x {record['best']}" for x, record in zip(ratios, records, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=7)
    axes.set_yticks(range(len(CHARTED)), list(CHARTED.values()))
    axes.set_xlabel("speed against the fastest peer")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main(results: str, chart: str | None = None) -> None:
    records = [json.loads(line) for line in Path(results).read_text().splitlines()]
    rows: dict[str, dict[int, Record]] = defaultdict(dict)
    for record in records:
        if not record["row"].startswith("random"):
            rows[record["row"]][record["threads"]] = record
    print_table(rows)
    print_random_products([record for record in records if record["row"].startswith("random")])
    if chart:
        draw(rows, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
