"""lossd.torch on an Engine against its peers, all in process."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import lossd
import lossd.torch
from bench import peers, plain
from bench.timing import Bench
from bench.workloads import Tensors, Workload

MIB = 1 << 20
CHECKED_ROWS = 16384
"""The rows of grad_weight that are compared."""

Figures = dict[str, Any]


def on_engine(tensors: Tensors, precision: str | None = None, **options: Any) -> peers.Loss:
    """The workload as a user of lossd.torch writes it. `options` are the Engine's."""
    workload, engine = tensors.workload, lossd.Engine(**options)
    hidden, weight, labels, teacher = (
        tensors.hidden,
        tensors.weight,
        tensors.labels,
        tensors.teacher,
    )
    maps = {"softcap": workload.softcap or None, "logit_scale": workload.scale}
    extras: dict[str, Any] = {"precision": precision, **maps}
    if teacher is not None:
        extras |= {f"teacher_{name}": value for name, value in maps.items()}
    if workload.loss == "cross_entropy":
        module = lossd.torch.FusedLinearCrossEntropyLoss(client=engine)
        return functools.partial(module, weight, hidden, labels, tensors.bias, **extras)
    if workload.loss == "jsd":
        assert teacher is not None
        if (bias := tensors.bias) is not None:
            soft = lossd.torch.FusedLinearJSDLoss(0, 1, workload.beta, client=engine)
            return functools.partial(soft, hidden, weight, *teacher, labels, bias, bias, **extras)
        jsd = lossd.torch.FusedLinearJSD(workload.beta, client=engine)
        return functools.partial(jsd, hidden, weight, *teacher, labels, **extras)
    paired = getattr(lossd.torch, f"FusedLinear{workload.loss.upper()}Loss")(client=engine)
    return lambda: paired(*peers.paired_arguments(tensors), **extras)[0]


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)


def _errors(actual: plain.Gradients, expected: plain.Gradients) -> dict[str, float]:
    errors = {}
    for name, got, want in zip(
        ("loss", "grad_input", "grad_weight"), actual, expected, strict=True
    ):
        if got is not None and want is not None:
            if name == "grad_weight":
                got, want = got[:CHECKED_ROWS], want[:CHECKED_ROWS]
            errors[name] = ((got.to(want) - want).norm() / want.norm()).item()
    return errors


def kernel_times(step: Callable[[], object]) -> dict[str, float]:
    """The GPU's time in each kernel, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    return {f"{it.count} x {it.key}": it.self_device_time_total / 1000 for it in events[:10]}


def peak_bytes(step: Callable[[], object]) -> int:
    """Of the GPU's memory, beyond what is held before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _time(bench: Bench, tensors: Tensors, loss: peers.Loss, expected: plain.Gradients) -> Figures:
    step = functools.partial(peers.step, tensors, loss)
    figures: Figures = {"ms": bench.median_ms(step)}
    if bench.device.type == "cuda":
        figures["peak_bytes"] = peak_bytes(step)
    if bench.kernels:
        figures["kernels_ms"] = kernel_times(step)
    return figures | {"error": _errors(step(), expected)}


def _print(name: str, figures: Figures) -> None:
    line = f"  {name:26}"
    if "failed" in figures:
        print(line, "failed:", figures["failed"], flush=True)
        return
    line += f"{figures['ms']:9.2f} ms {figures['over_floor']:6.3f} x floor"
    if "peak_bytes" in figures:
        line += f"{figures['peak_bytes'] / MIB:7.0f} MiB"
    if "error" in figures:
        line += "  error " + " ".join(f"{value:.1e}" for value in figures["error"].values())
    for kernel, ms in figures.get("kernels_ms", {}).items():
        line += f"\n{ms:37.2f} ms {kernel[:90]}"
    print(line, flush=True)


def measure(bench: Bench, workload: Workload) -> dict[str, Figures]:
    """Peak memory is beyond the inputs, gradients included. Errors are relative, to float64."""
    print(f"{workload.name}: error of the loss, grad_input and grad_weight", flush=True)
    torch.compiler.reset()
    tensors = Tensors(workload, bench.device)
    expected = plain.reference(tensors)
    results: dict[str, Figures] = {}

    def record(name: str, figures: Figures) -> None:
        results[name] = figures
        if "ms" in figures:
            figures["over_floor"] = figures["ms"] / results["floor"]["ms"]
        _print(name, figures)
        torch.cuda.empty_cache()

    # A card slows as it warms, so the floor is the mean of its times before and after lossd's.
    before = bench.median_ms(peers.floor(tensors))
    ours = _time(bench, tensors, on_engine(tensors), expected)
    record("floor", {"ms": (before + bench.median_ms(peers.floor(tensors))) / 2})
    record("lossd", ours)
    for variant, options in workload.variants.items():
        name = f"lossd, {variant}"
        if options.get("precision") == "fast" and not _has_fp8(bench.device):
            record(name, {"failed": "this GPU has no fp8"})
        else:
            record(name, _time(bench, tensors, on_engine(tensors, **options), expected))

    if bench.peers and workload.with_peers:
        others = peers.pytorch(tensors)
        if workload.for_gpu:
            others |= peers.liger(tensors) | peers.trl(tensors) | peers.cross_entropies(tensors)
        for name, loss in others.items():
            try:
                record(name, _time(bench, tensors, loss, expected))
            except Exception as error:  # A peer's failure is a result too.
                record(name, {"failed": f"{type(error).__name__}: {str(error)[:200]}"})
    return results
