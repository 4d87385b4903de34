"""Prints the results of `run` as a Markdown table."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Record = dict[str, Any]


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


def main(results: str) -> None:
    records = [json.loads(line) for line in Path(results).read_text().splitlines()]
    rows: dict[str, dict[int, Record]] = defaultdict(dict)
    for record in records:
        if not record["row"].startswith("random"):
            rows[record["row"]][record["threads"]] = record
    print_table(rows)
    print_random_products([record for record in records if record["row"].startswith("random")])


if __name__ == "__main__":
    main(*sys.argv[1:])
