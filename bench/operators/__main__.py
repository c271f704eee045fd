"""The time of each stand-alone operator, of Liger-Kernel's, and of a plain copy, in one run."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.operators.cases import FAMILIES, Tensors

BATCH = 10
DTYPES = ["bfloat16", "float16", "float32"]


def median_ms(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """For one call, over batches that are queued back to back."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(BATCH):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / BATCH

    batch()  # Compiles and warms up.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        times.append(batch())
    return statistics.median(times)


def kernel_ms(work: Callable[[], object]) -> float:
    """The time that one call keeps the GPU busy, without the gaps that its Python leaves."""
    for _ in range(BATCH):  # Compiles and warms up.
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(BATCH):
            work()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    return float(sum(event.device_time for event in on_gpu)) / 1000 / BATCH


def copy_bytes_per_ms(device: torch.device, tokens: int, seconds: float) -> float:
    """Counts the bytes read and those written."""
    source = torch.randn(tokens, 32_768, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / median_ms(copy, device, seconds)


def import_liger() -> Any:
    for name in ("jsd", "kl_div", "tvd", "cross_entropy", "dyt", "swiglu", "geglu", "rope"):
        importlib.import_module(f"liger_kernel.ops.{name}")
    return importlib.import_module("liger_kernel.ops")


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="./run python -m bench.operators", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if gpu else "cpu")
    parser.add_argument("--tokens", type=int, help="rows of a layer; a loss has a quarter as many")
    parser.add_argument("--no-peers", action="store_true", help="Liger-Kernel runs on a GPU only")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing for each figure")
    args = parser.parse_args()
    if args.device == "cuda" and not gpu:
        parser.error("PyTorch sees no GPU")
    device, on_gpu = torch.device(args.device), args.device == "cuda"
    tokens = args.tokens or (16_384 if on_gpu else 256)
    liger = import_liger() if on_gpu and not args.no_peers else None
    timed = partial(median_ms, device=device, seconds=args.seconds)

    torch.manual_seed(0)
    rate = copy_bytes_per_ms(device, tokens, args.seconds)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: copies {rate / 1e6:.0f} GB/s")
    print("| Operator | Shape | dtype | lossd, ms | Share of the copy rate | Liger over lossd |")
    print("| --- " * 6 + "|")
    for family, widths in (FAMILIES[name] for name in args.families):
        for width, dtype in ((width, dtype) for width in widths for dtype in args.dtypes):
            for case in family(Tensors(device, getattr(torch, dtype), tokens), width):
                ours = timed(case.ours)
                ratio = ""
                if liger is not None:
                    ratio = f"{kernel_ms(partial(case.liger, liger)) / kernel_ms(case.ours):.2f}"
                share = f"{case.least_bytes / ours / rate:.0%}"
                cells = (case.name, list(case.shape), dtype, f"{ours:.3f}", share, ratio)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
