"""A fused loss as a trainer asks for it, whichever route it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from lossd import TeacherStates
from lossd.borrowed_head import BorrowedHead
from lossd.head import Head
from lossd.objectives import Objective
from lossd.result import Result
from lossd.torch._heads import LocalHead
from lossd.torch._shards import is_sharded

Outcome: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, Callable[[], Result]]
"""The loss or a per-row series, the entropy beside such a series, and what gives the details."""


@dataclass
class Call:
    objective: Objective
    hidden: torch.Tensor
    head: LocalHead
    teacher_hidden: torch.Tensor | TeacherStates | None
    teacher: LocalHead | Head | BorrowedHead | None
    arguments: dict[str, Any]
    """Its other inputs and options."""
    per_row: str | None
    """The series that is returned, with the entropy, in place of the loss."""

    def dtype(self) -> torch.dtype | None:
        """What weights and hidden states are cast to, if anything."""
        device = self.hidden.device.type
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        # FSDP2's mixed precision keeps float32 shards, and casts them only when it gathers them.
        return self.hidden.dtype if is_sharded(self.head.weight) else None

    def wanted(self) -> list[bool]:
        """Which of hidden, the weight and the bias need a gradient."""
        return [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in (self.hidden, self.head.weight, self.head.bias)
        ]
