"""A fused loss as a trainer asks for it, whichever route it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from lossd._base.checks import check_rows_stand_alone
from lossd.head import BorrowedHead
from lossd.request import Request
from lossd.result import Result
from lossd.torch._shards import is_sharded

Outcome: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, Callable[[], Result]]
"""The loss or a per-row series, the entropy beside such a series, and what gives the details."""


@dataclass
class Call:
    request: Request
    """It says nothing of gradients, and its weights may be sharded."""
    head: BorrowedHead
    """The request's."""
    casts_teacher: bool
    """Whether autocast applies to the teacher's weight. One from put_head keeps its dtype."""
    per_row: str | None
    """The series that is returned, with the entropy, in place of the loss."""

    def check(self, request: Request) -> None:
        """Given its request with the alignment resolved."""
        if self.per_row is not None:
            check_rows_stand_alone(request.span_weights)

    def dtype(self) -> torch.dtype | None:
        """What weights and hidden states are cast to, if anything."""
        hidden: torch.Tensor = self.request.hidden
        if torch.is_autocast_enabled(hidden.device.type):
            return torch.get_autocast_dtype(hidden.device.type)
        # FSDP2's mixed precision keeps float32 shards, and casts them only when it gathers them.
        return hidden.dtype if is_sharded(self.head.weight) or is_sharded(self.head.base) else None

    def wanted(self) -> list[bool]:
        """Which of hidden, the weight and the bias need a gradient."""
        return [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in (self.request.hidden, self.head.weight, self.head.bias)
        ]
