"""Draws time against memory, for lossd and every peer, from the losses section's bench.json."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

Figures = dict[str, Any]

PANELS = {"A": "Distillation (JSD)", "F": "Cross-entropy"}
STYLES = {
    "lossd": ("#0b5cad", "o"),
    "lossd, fast": ("#0b5cad", "*"),
    "torch.compile": ("#d55e00", "s"),
    "PyTorch eager": ("#d55e00", "x"),
    "PyTorch chunked": ("#d55e00", "D"),
    "Liger chunked": ("#009e73", "^"),
    "Liger Triton": ("#009e73", "v"),
    "Liger CuTe": ("#009e73", "<"),
    "TRL": ("#8e44ad", "P"),
    "Cut Cross-Entropy": ("#555555", "X"),
    "QuACK": ("#b8860b", "p"),
}


def family(name: str) -> str | None:
    """The style that a library's settings share, such as its chunk sizes or workspaces."""
    if name == "lossd, portable":
        return None
    return max(filter(name.startswith, STYLES), key=len, default=None)


def draw(axes: Axes, results: dict[str, Figures]) -> None:
    for label, (color, marker) in STYLES.items():
        timed = (it for name, it in results.items() if family(name) == label and "ms" in it)
        if points := sorted((it["peak_bytes"] / 2**30, it["ms"]) for it in timed):
            line = "-" if label == "lossd" else ""
            size = 11 if marker == "*" else 6
            axes.plot(*zip(*points, strict=True), marker + line, color=color, ms=size, label=label)
    axes.axhline(results["floor"]["ms"], color="gray", ls=":", label="The bf16 GEMMs alone")
    axes.set(xscale="log", xlabel="Peak GiB beyond the inputs", ylim=(0, None))
    ticks = [2**power for power in range(6) if 2**power < axes.get_xlim()[1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plots", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="such as time_and_memory.svg")
    args = parser.parse_args()
    report = json.loads(args.json.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lossd"})
    figure, panels = plt.subplots(1, len(PANELS), figsize=(9.5, 3.8), layout="constrained")
    legend: dict[str, Any] = {}
    for axes, (workload, title) in zip(panels, PANELS.items(), strict=True):
        draw(axes, report["losses"][workload])
        axes.set_title(title, size="medium")
        legend |= {line.get_label(): line for line in axes.get_lines()}
    panels[0].set_ylabel("Forward and backward, ms")
    shape = "8192 tokens, hidden size 4096, vocabulary 128,256"
    figure.suptitle(f"{shape}, {report['device']}", size="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    figure.savefig(args.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
