"""The workloads, and their seeded tensors."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

SEQUENCE_LENGTH = 1024


@dataclass(frozen=True)
class Workload:
    name: str
    loss: str
    rows: int = 8192
    hidden: int = 4096
    teacher_hidden: int = 4096
    vocab: int = 128256
    ignored: float = 0.0
    dtype: str = "bfloat16"
    beta: float = 0.5
    """Of a JSD. At 0 it is the forward KL."""
    softcap: float = 0.0
    scale: float = 1.0
    bias: bool = False
    frozen: bool = False
    for_gpu: bool = True
    with_peers: bool = True
    variants: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)
    """Other settings to time as well: `precision`, and the Engine's."""

    @property
    def on_sequences(self) -> bool:
        return self.loss in ("dpo", "orpo")


_FAST: dict[str, dict[str, Any]] = {"fast": {"precision": "fast"}}


def _in(*workspaces_mib: int) -> dict[str, dict[str, Any]]:
    return {f"{size} MiB": {"workspace": size << 20} for size in workspaces_mib}


_A = Workload("A", "jsd", variants=_FAST)
_F = Workload("F", "cross_entropy", teacher_hidden=0, variants=_FAST | _in(62, 532, 1200))
_GPT2 = Workload("GPT-2", "jsd", 1024, 768, 768, 50257, for_gpu=False)
_like_a = functools.partial(dataclasses.replace, _A, with_peers=False, variants={})
_like_f = functools.partial(dataclasses.replace, _F, with_peers=False, variants={})
WORKLOADS = {
    workload.name: workload
    for workload in [
        dataclasses.replace(
            _A, variants=_FAST | _in(128, 372, 1200) | {"portable": {"portable_kernels": True}}
        ),
        Workload(
            "B",
            "jsd",
            hidden=2048,
            teacher_hidden=5120,
            vocab=151936,
            ignored=0.4,
            variants=_FAST,
        ),
        dataclasses.replace(_A, name="C", rows=1024),
        Workload("D", "dpo", variants=_FAST),
        Workload("D40", "dpo", ignored=0.4),
        Workload("E", "orpo", teacher_hidden=0),
        _F,
        Workload("A-KL", "jsd", beta=0.0),
        Workload("small-student", "jsd", rows=16384, hidden=1024, vocab=151936, variants=_FAST),
        Workload("small", "jsd", rows=256, hidden=1024, vocab=151936),
        _like_a(name="A-rows-x10", rows=81920),
        _like_a(name="A-vocab-50257", vocab=50257),
        _like_a(name="A-vocab-262144", vocab=262144),
        _like_a(name="A-softcap", softcap=30.0),
        _like_a(name="A-scale", scale=0.125),
        _like_a(name="A-bias", bias=True),
        _like_f(name="F-softcap", softcap=30.0),
        _like_f(name="F-scale", scale=0.125),
        _like_f(name="F-bias", bias=True),
        _like_a(name="A-frozen", frozen=True, variants=_in(372, 1400)),
        _GPT2,
        dataclasses.replace(_GPT2, name="GPT-2-fp32", dtype="float32"),
        dataclasses.replace(_GPT2, name="GPT-2-CE", loss="cross_entropy", teacher_hidden=0),
    ]
}


def _noise(rows: int, width: int, seed: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(rows, width, generator=generator, device=device)


def _write(tensor: torch.Tensor, path: Path) -> None:
    tensor.detach().cpu().view(torch.uint8).numpy().tofile(path)


class Tensors:
    """Logits have a standard deviation near 3 and the label's is near 16, as in a trained model."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = workload
        generator = torch.Generator().manual_seed(0)
        self.labels = torch.randint(workload.vocab, (workload.rows,), generator=generator).to(
            device
        )
        self.hidden, self.weight = self._model(workload.hidden, seed=1)
        self.teacher = self._model(workload.teacher_hidden, 3) if workload.teacher_hidden else None
        self.bias = _noise(1, workload.vocab, 5, device)[0] if workload.bias else None
        """Both models', which is not trained."""
        prompt = int(SEQUENCE_LENGTH * workload.ignored)
        self.labels[torch.arange(workload.rows, device=device) % SEQUENCE_LENGTH < prompt] = -100
        self.live = self.labels != -100
        self.hidden.requires_grad_()
        self.weight.requires_grad_(not workload.frozen)

    def _model(self, width: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        device, dtype = self.labels.device, getattr(torch, self.workload.dtype)
        weight = _noise(self.workload.vocab, width, seed, device) * (3 / math.sqrt(width))
        hidden = _noise(self.workload.rows, width, seed + 1, device) + weight[self.labels] * 16 / 9
        return hidden.to(dtype), (weight / self.workload.scale).to(dtype)

    def save(self, root: Path) -> dict[str, object]:
        """Writes the tensors for other processes, and returns the flags that describe them."""
        workload, folder = self.workload, root / self.workload.name
        if not folder.exists():
            folder.mkdir()
            _write(self.labels, folder / "labels.bin")
            for prefix, model in (("", (self.hidden, self.weight)), ("teacher_", self.teacher)):
                if model is not None:
                    _write(model[0], folder / f"{prefix}hidden.bin")
                    # Workloads with heads of one shape have the same heads.
                    shared = root / f"{prefix}{workload.vocab}x{model[1].shape[1]}-{workload.dtype}"
                    if not shared.exists():
                        _write(model[1], shared)
                    (folder / f"{prefix}weight.bin").symlink_to(shared)
        sizes = ("rows", "vocab", "hidden", "teacher_hidden")
        return {"folder": folder} | {name: getattr(workload, name) for name in sizes}
