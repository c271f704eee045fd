"""The engine against its peers, in process."""

import functools
from pathlib import Path
from typing import Any

import torch

from bench import peers, plain
from bench.timing import Bench
from bench.workloads import SEQUENCE_LENGTH, Tensors, Workload

MIB = 1 << 20
CHECKED_ROWS = 16384
"""The rows of grad_weight that are compared."""

Figures = dict[str, Any]


def time_engine(bench: Bench, tensors: Tensors, **flags: object) -> Figures:
    workload = tensors.workload
    return bench.run_program(
        "lossd-bench-engine",
        **tensors.save(bench.folder),
        loss=workload.loss,
        sequences=workload.rows // SEQUENCE_LENGTH if workload.on_sequences else 0,
        dtype=workload.dtype,
        softcap=workload.softcap,
        frozen=workload.frozen,
        device=bench.device.type,
        checked_rows=CHECKED_ROWS,
        **flags,
    )


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)


def _engine_gradients(folder: Path, tensors: Tensors, loss: float) -> plain.Gradients:
    def read(name: str, dtype: torch.dtype, rows: int) -> torch.Tensor:
        size = rows * tensors.workload.hidden
        values = torch.from_file(str(folder / f"{name}.bin"), size=size, dtype=dtype)
        return values.view(rows, -1).to(tensors.hidden.device)

    return (
        torch.tensor(loss, dtype=torch.float64),
        read("grad_input", tensors.hidden.dtype, tensors.workload.rows),
        None if tensors.workload.frozen else read("grad_weight", torch.float32, CHECKED_ROWS),
    )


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


def _time_peer(
    bench: Bench, tensors: Tensors, loss: peers.Loss, expected: plain.Gradients
) -> Figures:
    step = functools.partial(peers.step, tensors, loss)
    figures: Figures = {"ms": bench.median_ms(step)}
    if bench.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        figures["peak_bytes"] = torch.cuda.max_memory_allocated() - before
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
    if "parts_ms" in figures:
        parts = ", ".join(f"{part} {ms:.2f}" for part, ms in figures["parts_ms"].items())
        line += f"\n{'':30}{figures['working_bytes'] / MIB:.0f} MiB without the gradients; {parts}"
    print(line, flush=True)


def measure(bench: Bench, workload: Workload) -> dict[str, Figures]:
    """Peak memory is beyond the inputs, gradients included. Errors are relative, to float64."""
    print(f"{workload.name}: error of the loss, grad_input and grad_weight", flush=True)
    torch.compiler.reset()
    tensors = Tensors(workload, bench.device)
    tensors.save(bench.folder)
    expected = plain.reference(tensors)
    results: dict[str, Figures] = {}

    def record(name: str, figures: Figures) -> None:
        results[name] = figures
        if "ms" in figures:
            figures["over_floor"] = figures["ms"] / results["floor"]["ms"]
        _print(name, figures)
        torch.cuda.empty_cache()

    record("floor", {"ms": bench.median_ms(peers.floor(tensors))})
    variants = {f"lossd, {name}": flags for name, flags in workload.variants.items()}
    for name, flags in {"lossd": {}, **variants}.items():
        if flags.get("fast") and not _has_fp8(bench.device):
            record(name, {"failed": "this GPU has no fp8"})
            continue
        figures = time_engine(bench, tensors, **flags)
        actual = _engine_gradients(bench.folder / workload.name, tensors, figures["loss"])
        record(name, figures | {"error": _errors(actual, expected)})

    if bench.peers and workload.with_peers:
        others = peers.pytorch(tensors)
        if workload.for_gpu:
            others |= peers.liger(tensors) | peers.trl(tensors) | peers.cut_cross_entropy(tensors)
        for name, loss in others.items():
            try:
                record(name, _time_peer(bench, tensors, loss, expected))
            except Exception as error:  # A peer's failure is a result too.
                record(name, {"failed": f"{type(error).__name__}: {str(error)[:200]}"})
    return results
