"""What the loss modules have in common."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

import torch

from lossd import TeacherStates
from lossd.alignment import Alignment
from lossd.errors import InvalidArgument
from lossd.head import BorrowedHead, Head
from lossd.objectives import Denominators, Objective
from lossd.routes import Route
from lossd.torch._compile import opaque_through_a_server
from lossd.torch.functional import FusedOutput, fused_loss, loss_alone

TeacherInput: TypeAlias = torch.Tensor | TeacherStates | None
TeacherWeight: TypeAlias = torch.Tensor | Head | BorrowedHead | None
"""None with a TeacherStates, or with the teacher's top log-probabilities."""


class Extras(TypedDict, total=False):
    """Keywords that every module's forward takes. A loss refuses those it has no use for."""

    denominator: Denominators | float | torch.Tensor | None
    cut_vocab: bool
    alignment: Alignment | None
    precision: str | None
    logit_scale: float
    softcap: float | None
    teacher_logit_scale: float
    """A reference model is a teacher too."""
    teacher_softcap: float | None
    teacher_top_ids: torch.Tensor | None
    teacher_top_log_probs: torch.Tensor | None
    row_weights: torch.Tensor | None
    sequence_offsets: torch.Tensor | None
    reference_log_probs: torch.Tensor | None
    reference_sequence_log_probs: torch.Tensor | None


_EXTRAS = tuple(Extras.__annotations__)


class _Shared:
    """Holds a client, which copies of a module share, as its connections cannot be copied."""

    def __init__(self, client: Route | None) -> None:
        self.client = client

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


class LossModule(torch.nn.Module):
    """Options are plain attributes, read at each call, so a schedule may change them."""

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and cls.__module__.startswith("lossd."):
            cls.forward = opaque_through_a_server(cls.forward)

    def __init__(self, client: Route | None) -> None:
        super().__init__()
        self._shared = _Shared(client)

    @property
    def client(self) -> Route | None:
        """None stands for the teacher's client, or else $LOSSD_ADDRESS's, or else an Engine."""
        return self._shared.client

    @client.setter
    def client(self, client: Route | None) -> None:
        self._shared = _Shared(client)

    def _fused(self, objective: Objective, extras: Extras, **arguments: Any) -> FusedOutput:
        return fused_loss(objective, **self._joined(extras, arguments))

    def _loss(self, objective: Objective, extras: Extras, **arguments: Any) -> torch.Tensor:
        return loss_alone(objective, **self._joined(extras, arguments))

    def _joined(self, extras: Extras, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, value in extras.items():
            if name not in _EXTRAS:
                raise InvalidArgument(
                    f"{type(self).__name__} has no argument {name}; its extra keywords are "
                    + ", ".join(_EXTRAS)
                )
            if value is not None:
                if arguments.get(name) is not None:
                    raise InvalidArgument(f"{name} is given twice, once under another name")
                arguments[name] = value
        return {"client": self.client, **arguments}


def reference(
    use_ref_model: bool,
    extras: Extras,
    hidden: TeacherInput,
    weight: TeacherWeight,
    bias: torch.Tensor | None,
    log_probs: torch.Tensor | None = None,
) -> dict[str, Any]:
    """Its keywords. Refuses one that use_ref_model contradicts, and the lack of a promised one."""
    inputs: dict[str, object] = {
        "ref_per_token_logps": log_probs,
        "ref_input": hidden,
        "ref_weight": weight,
    }
    inputs |= {it: extras.get(it) for it in ("reference_log_probs", "reference_sequence_log_probs")}
    given = [name for name, value in inputs.items() if value is not None]
    if given and not use_ref_model:
        raise InvalidArgument(f"{given[0]} is given, but use_ref_model is False")
    if use_ref_model and not given:
        raise InvalidArgument(
            "use_ref_model is True, but there is no reference: pass ref_input and ref_weight, or "
            "its log-probabilities"
        )
    if log_probs is not None:  # Liger-Kernel then ignores the model.
        return {"reference_log_probs": log_probs}
    return {"teacher_hidden": hidden, "teacher_weight": weight, "teacher_bias": bias}


def totals(output: FusedOutput, *names: str) -> tuple[torch.Tensor, ...]:
    """Those metrics' sums, as float32 tensors beside the loss. Nothing waits for the device."""
    return _pick(output, torch.as_tensor(output.details.sums)[1:, 0], names)


def means(output: FusedOutput, *names: str) -> tuple[torch.Tensor, ...]:
    """Likewise their means, which are 0 where nothing was counted."""
    sums, counts = torch.as_tensor(output.details.sums)[1:].unbind(1)
    return _pick(output, sums / counts.where(counts != 0, 1), names)


def _pick(
    output: FusedOutput, values: torch.Tensor, names: Sequence[str]
) -> tuple[torch.Tensor, ...]:
    values = values.to(output.loss.device, torch.float32)
    return tuple(values[output.details.metric_names.index(name)] for name in names)
