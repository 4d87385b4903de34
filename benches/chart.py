"""Draws docs/speed.svg, the README's chart, from the manual's tables of figures for one thread."""

import dataclasses
import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


@dataclasses.dataclass(frozen=True)
class Bar:
    """Our speed divided by a peer's, over some cases."""

    label: str
    median: float
    lowest: float


def column(page: str, table: str, name: str, rows: str = "") -> list[float]:
    """The ratios in one column of the table whose header starts with `table`, in the rows that match `rows`."""
    found = re.search(rf"(?m)^\| {re.escape(table)}.*\n(\|.*\n)+", (DOCS / page).read_text())
    assert found, f"{page} has no table that starts with {table!r}"
    header, _, *lines = found[0].replace("**", "").splitlines()
    index = [cell.strip() for cell in header.split("|")].index(name)
    cells = [line.split("|")[index] for line in lines if re.search(rows, line)]
    # A cell is "1.2", "1.2, 1.3" for one and two threads, "786 (1.2 x)", or has no figure.
    ratios = [re.search(r"\(([\d.]+) x", it) or re.search(r"(\d+\.\d+)", it) for it in cells]
    return [float(it[1]) for it in ratios if it]


def measured(label: str, ratios: list[float]) -> Bar:
    cases = f"{len(ratios)} case{'s' * (len(ratios) > 1)}"
    return Bar(f"{label}, {cases}", statistics.median(ratios), min(ratios))


def census(peer: str, row: str) -> Bar:
    [median], [lowest] = (
        column("performance.md", "work | compared with", it, row) for it in ("median", "lowest")
    )
    return Bar(f"{peer}, 40 untuned models", median, lowest)


def llama_cpp(weights: str) -> list[Bar]:
    rows = rf"\| {weights} \|"
    return [
        measured(
            f"llama.cpp {phase}",
            column("language-models.md", "model | weights", f"{phase}, tokens/s", rows),
        )
        for phase in ("prompt", "decode")
    ]


def groups() -> dict[str, list[Bar]]:
    def training(peer: str) -> list[float]:
        return column("performance.md", "training: one step", "AMD", rf"\| {peer}")

    def onnx(peer: str, rows: str = r"^(?!\| quantised)") -> list[float]:
        return column("onnx.md", "model | ms", peer, rows)

    def precision(table: str, peer: str) -> Bar:
        return measured(peer.replace("`", ""), column("precision.md", table, peer))

    return {
        "Training in f32": [
            census("PyTorch", "training step in `f32`"),
            measured("torch.compile", training("`torch.compile`")),
            measured("JAX", training("JAX")),
        ],
        "Training in bf16": [
            census("PyTorch's autocast", "training step in bf16"),
            precision("a training step in bf16", "`torch.compile`"),
        ],
        "Serving in f32": [
            census("the best of three peers", "inference in `f32`"),
            measured(
                "ONNX Runtime", onnx("ONNX Runtime") + column("performance.md", "serving |", "AMD")
            ),
            measured("OpenVINO", onnx("OpenVINO")),
            *llama_cpp("f32"),
        ],
        "Serving in bf16": [
            census("OpenVINO", "inference in bf16"),
            precision("serving in bf16", "OpenVINO"),
            precision("serving in bf16", "PyTorch in bf16"),
            *llama_cpp("bf16"),
        ],
        "Serving in 8 bits or fewer": [
            census("OpenVINO in bf16", "inference in int8"),
            precision("serving in int8", "ONNX Runtime's int8"),
            measured("ONNX Runtime on quantised files", onnx("ONNX Runtime", r"^\| quantised")),
            *llama_cpp(r"q\w+"),
        ],
    }


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "blobmath", "font.size": 9})
    bars_by_title = groups()
    heights = [len(bars) for bars in bars_by_title.values()]
    figure, panels = plt.subplots(
        len(heights), figsize=(7.5, 6.5), sharex=True, height_ratios=heights, layout="constrained"
    )
    for axes, (title, bars) in zip(panels, bars_by_title.items(), strict=True):
        labels, medians = [it.label for it in bars], [it.median for it in bars]
        colours = ["tab:blue" if it >= 1 else "tab:red" for it in medians]
        drawn = axes.barh(labels, [it - 1 for it in medians], 0.6, left=1, color=colours)
        for bar, label in zip(bars, labels, strict=True):
            axes.text(max(bar.median, 1) * 1.02, label, f"{bar.median:.2f}", va="center")
        [dots] = axes.plot([it.lowest for it in bars], labels, "k.")
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
    axes.set(xscale="log", xlim=(0.4, 3.2), xlabel="our speed divided by the peer's, on one thread")
    axes.set_xticks([0.5, 0.7, 1, 1.5, 2, 3], ["0.5", "0.7", "1", "1.5", "2", "3"])
    axes.minorticks_off()
    panels[0].legend([drawn, dots], ["median", "worst case"], loc="center left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
