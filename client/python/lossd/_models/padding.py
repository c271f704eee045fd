"""Moves padding to the end of each row, where no causal model can see it.

A teacher reads a sequence from position 0. A batch may be padded on the left, which a model with
absolute positions counts, and a recurrent one reads.
"""

from typing import Any

import torch

# The keys of a batch that have an entry for each token. KTO's baseline has them with a prefix.
_PER_TOKEN = (
    "input_ids",
    "attention_mask",
    "completion_mask",
    "labels",
    "shift_labels",
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
)


def _order(mask: torch.Tensor) -> torch.Tensor:
    return (mask == 0).byte().argsort(dim=1, stable=True)


def padded_right(batch: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    if batch.get(f"{prefix}attention_mask") is None:
        return batch
    order = _order(batch[f"{prefix}attention_mask"])
    names = (prefix + name for name in _PER_TOKEN)
    given = {name: batch[name] for name in names if batch.get(name) is not None}
    return batch | {
        name: it.expand(*it.shape[:-2], *order.shape).gather(
            -1, order.to(it.device).expand(*it.shape[:-2], -1, -1)
        )
        for name, it in given.items()
    }


def put_back(values: torch.Tensor, mask: torch.Tensor, last: int) -> torch.Tensor:
    """Undoes `padded_right` for the `last` columns of a batch that had this mask.

    `values` is [batch, length - 1, ...], from the moved batch: each token's result for the next.
    """
    places = (_order(mask).argsort(1)[:, -last:] - 1).clamp(min=0).to(values.device)
    return values[torch.arange(len(values), device=values.device)[:, None], places]
