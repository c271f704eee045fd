"""What the losses on sampled tokens have in common."""

import torch
import torch.distributed as dist

from lossd._base.checks import check_integers
from lossd.errors import InvalidArgument
from lossd.torch._ranks import world_size

MASKED = -100


@torch.library.custom_op("lossd::masked_labels", mutates_args=())
def masked_labels(token_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """An operator, since its checks depend on the values."""
    if mask.shape != token_ids.shape:
        raise InvalidArgument(
            f"attention_mask has shape {tuple(mask.shape)}, but selected_token_ids "
            f"{tuple(token_ids.shape)}"
        )
    check_integers("labels", token_ids)
    live = mask != 0
    if (live & (mask != 1)).any():
        raise InvalidArgument("attention_mask must hold only 0 and 1")
    if (live & (token_ids == MASKED)).any():
        raise InvalidArgument(f"selected_token_ids has {MASKED} where attention_mask is 1")
    return token_ids.long().where(live, MASKED).contiguous()


@masked_labels.register_fake
def _(token_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return token_ids.new_empty(token_ids.shape, dtype=torch.int64)


def tokens_per_rank(mask: torch.Tensor, total: torch.Tensor | float | None) -> torch.Tensor | float:
    """The mean over ranks, so that averaging their gradients gives the mean over all tokens."""
    ranks = world_size()
    if total is None:
        total = mask.count_nonzero()
        if ranks > 1:
            dist.all_reduce(total)
    if isinstance(total, torch.Tensor):
        return (total.double() / ranks).clamp(min=1)
    return max(total / ranks, 1.0)
