"""Draws time, memory and error against rows, from the losses section's bench.json."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from bench.workloads import BY_ROWS

Figures = dict[str, Any]

LINES = {
    "lossd": ("#0b5cad", "-"),
    "lossd, fast": ("#0b5cad", "--"),
    "torch.compile, live rows": ("#d55e00", "-"),
    "Liger chunked": ("#009e73", "-"),
    "Liger Triton": ("#009e73", "--"),
    "TRL": ("#8e44ad", "-"),
}
PLOTS: dict[str, tuple[str, Callable[[Figures], float], list[float]]] = {
    "time": (
        "Time over the bare bf16 GEMMs'",
        lambda f: f["over_floor"],
        [0.8, 1, 1.5, 2, 3, 5, 10],
    ),
    "memory": (
        "Peak GiB beyond the inputs",
        lambda f: f["peak_bytes"] / 2**30,
        [1, 2, 4, 8, 16, 32],
    ),
    "error": (
        "Relative error of grad_input",
        lambda f: f["error"]["grad_input"],
        [0.002, 0.005, 0.01, 0.02],
    ),
}


def fastest(results: dict[str, Figures], line: str) -> Figures | None:
    """Of a peer's settings, such as Liger's chunk sizes."""
    settings = [
        f for name, f in results.items() if name.rstrip(" 0123456789") == line and "ms" in f
    ]
    return min(settings, key=lambda figures: figures["ms"], default=None)


def draw(report: dict[str, Any], name: str, path: Path) -> None:
    label, value, ticks = PLOTS[name]
    measured = {w.rows: report["losses"][w.name] for w in BY_ROWS if w.name in report["losses"]}
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for line, (color, style) in LINES.items():
        points = {
            rows: value(f) for rows, results in measured.items() if (f := fastest(results, line))
        }
        axes.plot(
            list(points),
            list(points.values()),
            style,
            color=color,
            marker="o",
            markersize=4,
            label=line,
        )
    axes.set(xscale="log", yscale="log", xlabel="Rows", ylabel=label)
    axes.set_title(f"JSD, hidden size 4096, vocabulary 128,256, {report['device']}", size="medium")
    axes.set_xticks(list(measured), map(str, measured))
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plots", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("folder", type=Path, help="for time.svg, memory.svg and error.svg")
    args = parser.parse_args()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lossd"})
    for name in PLOTS:
        draw(json.loads(args.json.read_text()), name, args.folder / f"{name}.svg")


if __name__ == "__main__":
    main()
