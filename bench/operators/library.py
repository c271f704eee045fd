"""Calls lossd::operators on PyTorch's tensors, with every argument that C++ can give."""

import functools
from collections.abc import Callable

import torch

from lossd import _core
from lossd.torch._layer_operators import run_operator

REDUCTIONS = {"none": 0, "sum": 1, "batchmean": 2, "mean": 3}

Value = torch.Tensor | float | str | None


def bind(operator: str, /, **values: Value) -> Callable[[], None]:
    """The call. Keywords are the fields of the operator's C++ arguments."""
    fields = {name: REDUCTIONS[it] if isinstance(it, str) else it for name, it in values.items()}
    return functools.partial(run_operator, operator, **fields)


def call(operator: str, /, **values: Value) -> None:
    bind(operator, **values)()


def loss_outputs(rows: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Room for an array of RowLoss and for LossTotals."""
    return {
        "per_row": torch.full((rows, 3), torch.nan, device=device),
        "totals": torch.full((6,), torch.nan, dtype=torch.float64, device=device),
    }


def dyt_workspace(rows: int, hidden: int, device: torch.device) -> torch.Tensor:
    return torch.full((_core.dyt_workspace_size(rows, hidden),), torch.nan, device=device)
