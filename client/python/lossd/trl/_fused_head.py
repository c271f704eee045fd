"""Puts lossd behind TRL's fused LM head, from which DPO, KTO and GRPO get all they need.

TRL still runs the backbone, and computes its losses and metrics. The scale and softcap that it
reads from a config are set aside for those of the model's own forward.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from trl.trainer import utils

from lossd._models import parts
from lossd._models.transform import Transform
from lossd.errors import InvalidArgument
from lossd.objectives import LogProbs
from lossd.routes import Route
from lossd.torch.functional import fused_loss, token_values


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Gives existing attributes other values for the length of a block."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def fused_heads_on(
    client: Route, precision: str | None, transforms: Mapping[torch.nn.Module, Transform]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, these models' fused heads are computed by lossd."""
    return replaced(
        utils,
        _ChunkedLogProbFunction=_LogProbFunction(client, precision, transforms),
        _use_triton=lambda device: True,  # Then TRL passes only the rows that have a label.
        DTensor=(),  # Then it leaves a sharded weight for lossd.torch to gather and to average.
    )


@dataclass(frozen=True)
class _LogProbFunction:
    """Has the arguments and results of trl.kernels.ChunkedLogProbFunction."""

    client: Route
    precision: str | None
    transforms: Mapping[torch.nn.Module, Transform]

    def _transform_of(self, weight: torch.Tensor) -> Transform:
        """Looked up in each call, since FSDP2 gives a layer another weight during a pass."""
        found = set(self.transforms.values())
        if len(found) > 1:
            found = {
                transform
                for model, transform in self.transforms.items()
                if parts.output_layer(model).weight is weight
            }
        if len(found) != 1:
            raise InvalidArgument("lossd cannot tell whether this head is the policy's or not")
        return found.pop()

    def apply(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: torch.Tensor | None,
        score_ids: torch.Tensor | None,
    ) -> tuple[torch.Tensor | None, ...]:
        for name, ids in (("support_ids", support_ids), ("score_ids", score_ids)):
            if ids is not None:
                raise InvalidArgument(f"lossd scores labels over the whole vocabulary: no {name}")
        transform = self._transform_of(weight)
        head = (hidden, *transform.apply(weight, bias))
        inputs: dict[str, Any] = dict(
            labels=labels,
            logit_scale=transform.logit_scale,
            softcap=transform.softcap,
            client=self.client,
        )
        objective = LogProbs(temperature=temperature)
        # It changes only gradients, and a reference's head need not meet its conditions.
        precision = self.precision if torch.is_grad_enabled() else None
        (log_probs, entropy), details = token_values(
            objective, "log_prob", *head, precision=precision, **inputs
        )

        log_sum_sq_probs = None
        if "log_sum_sq_probs" in outputs:
            # At half the temperature a token's probability is p^2 / sum(p^2).
            with torch.no_grad():
                sharper = fused_loss(LogProbs(temperature=temperature / 2), *head, **inputs).details
                log_sum_sq_probs = 2 * log_probs - sharper.per_row["log_prob"]
        return (
            log_probs,
            entropy if "entropy" in outputs else None,
            log_sum_sq_probs,
            details.per_row["mean_logit"] / temperature if "mean_logits" in outputs else None,
            details.per_row["prediction"] == labels if "is_top1" in outputs else None,
            None,
        )
