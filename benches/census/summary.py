"""Prints the census's statistics and worst cases. Given a second path, also plots the speed
ratios there.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]

WORST = 25


def ratio(record: Record) -> float:
    """Our speed-up: the faster peer's time divided by ours."""
    return float(min(record["peers"].values()) / record["seconds"])


def passes(record: Record) -> bool:
    return ratio(record) >= 1 or bool(record["seconds"] <= 1.2 * record["copy"])


def print_figures(groups: dict[str, list[Record]]) -> None:
    print("| cases | number | level, or near the copy | under 0.5 x | lowest | geometric mean |")
    print("|---" * 6 + "|")
    for name, records in groups.items():
        ratios = list(map(ratio, records))
        print(
            f"| {name} | {len(records)} | {statistics.mean(map(passes, records)):.1%}"
            f" | {sum(it < 0.5 for it in ratios)} | {min(ratios):.2f}"
            f" | {statistics.geometric_mean(ratios):.2f} |"
        )


def print_worst(records: list[Record]) -> None:
    print("\n| number | case | threads | µs | ratio | of the copy |\n" + "|---" * 6 + "|")
    for it in sorted((it for it in records if not passes(it)), key=ratio)[:WORST]:
        peer = min(it["peers"], key=it["peers"].get)
        print(
            f"| {it['number']} | {it['case']} | {it['threads']} | {it['seconds'] * 1e6:.4g}"
            f" | {ratio(it):.2f} {peer} | {it['copy'] / it['seconds']:.0%} |"
        )


def draw(by_threads: dict[str, list[Record]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "blobmath"})
    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    borders = [2 ** (quarter / 4) for quarter in range(-12, 29)]
    for name, records in by_threads.items():
        ratios = [min(max(ratio(it), borders[0]), borders[-1]) for it in records]
        axes.hist(ratios, borders, histtype="step", linewidth=1.5, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="speed against the better of NumPy and PyTorch", ylabel="cases")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main(results: str, chart: str | None = None) -> None:
    records = [json.loads(line) for line in Path(results).read_text().splitlines()]
    compared = [it for it in records if it["peers"]]
    by_threads: dict[str, list[Record]] = defaultdict(list)
    by_size: dict[str, list[Record]] = defaultdict(list)
    for it in compared:
        by_threads[f"{it['threads']} thread{'s' * (it['threads'] > 1)}"].append(it)
        by_size[it["size"]].append(it)
    print_figures(by_threads | dict(sorted(by_size.items())))
    print_worst(compared)
    print(f"\nNo peer runs {len(records) - len(compared)} more.")
    for case, peer in sorted({(it["case"], peer) for it in records for peer in it["differing"]}):
        print(f"{peer} gives other values for {case}")
    if chart:
        draw(by_threads, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
