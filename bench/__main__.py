"""Time, memory and error of lossd and of each installed peer, in one run."""

import argparse
import importlib.metadata
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from bench import losses, wire
from bench.timing import Bench
from bench.workloads import WORKLOADS


def versions() -> dict[str, str]:
    wanted = {"torch", "triton", "liger-kernel", "trl", "cut-cross-entropy", "quack-kernels"}
    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {name: found[name] for name in sorted(wanted & found.keys())}


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=["losses", "wire"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="for the losses section")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if gpu else "cpu")
    parser.add_argument("--no-peers", action="store_true", help="each takes 20 s to compile")
    parser.add_argument("--kernels", action="store_true", help="list each one's time on a GPU")
    parser.add_argument("--seconds", type=float, default=1.2, help="of timing for each figure")
    parser.add_argument("--json", type=Path, default=Path("bench.json"))
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not gpu:
        parser.error("PyTorch sees no GPU")
    sections = args.sections or (["losses", "wire"] if on_gpu else ["losses"])
    if "wire" in sections and not on_gpu:
        parser.error("the wire section needs a GPU")
    names = args.workloads or [name for name, w in WORKLOADS.items() if w.for_gpu == on_gpu]

    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} cores",
        "versions": versions(),
    }
    print(report["device"], *(f"{name} {v}" for name, v in report["versions"].items()), sep=", ")
    with tempfile.TemporaryDirectory() as folder:
        device, kernels = torch.device(args.device), args.kernels and on_gpu
        bench = Bench(device, Path(folder), args.seconds, not args.no_peers, kernels)
        try:
            for name in names if "losses" in sections else []:
                report.setdefault("losses", {})[name] = losses.measure(bench, WORKLOADS[name])
            if "wire" in sections:
                wire.measure(bench, report.setdefault("wire", {}))
        finally:
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"wrote {args.json}")


if __name__ == "__main__":
    main()
