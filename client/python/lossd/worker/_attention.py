"""Attention over sequences that lie end to end in one row, each apart from the others."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class Unpackable(Exception):
    """The model does something in a packed row that it would not do to a sequence alone."""


class Unpaddable(Unpackable):
    """Its attention chooses among all of a row's tokens, so padding may sway it too."""


def to_device(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without a wait for the work that is queued there."""
    return (
        host.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host.to(device)
    )


class PackedAttention(TorchFunctionMode):
    """Takes over PyTorch's attention, in this thread alone, so the model itself is not changed."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__()
        offsets = [0, *itertools.accumulate(lengths)]
        self._total, self._longest = offsets[-1], max(lengths)
        self._spans = list(itertools.starmap(slice, itertools.pairwise(offsets)))
        self._runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
        self._offsets = to_device(torch.tensor(offsets, dtype=torch.int32), device)
        self._masks: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = self._attend if func is scaled_dot_product_attention else func
        return own(*args, **(kwargs or {}))

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Each is [1, heads, tokens, width]."""
        parts = (query, key, value)
        whole = all(it.ndim == 4 and it.shape[::2] == (1, self._total) for it in parts)
        if not whole or dropout_p or is_causal == (attn_mask is not None):
            raise Unpackable("its attention is not causal over the row's own tokens")
        causal_up_to = self._longest if attn_mask is None else self._causal_up_to(attn_mask)
        if causal_up_to == self._longest and _has_one_kernel(parts, enable_gqa):
            offsets, longest = self._offsets.to(query.device), self._longest
            rows = (it[0].transpose(0, 1) for it in parts)
            sizes = (offsets, offsets, longest, longest)
            out = torch.ops.aten._flash_attention_forward(
                *rows, *sizes, 0.0, True, False, scale=scale
            )
            attended: torch.Tensor = out[0].transpose(0, 1)[None]
            return attended

        results, start = [], 0
        for length, count in self._runs:  # Sequences of one length are a batch.
            run = (it[0, :, start : start + count * length] for it in parts)
            plain = attn_mask is None or length <= causal_up_to
            queries, keys, values = (it.unflatten(1, (count, length)).transpose(0, 1) for it in run)
            result = scaled_dot_product_attention(
                queries,
                keys,
                values,
                attn_mask=None if attn_mask is None or plain else attn_mask[..., :length, :length],
                is_causal=plain,
                scale=scale,
                enable_gqa=enable_gqa,
            )
            results.append(result.transpose(1, 2).flatten(0, 1))
            start += count * length
        return torch.cat(results).transpose(0, 1)[None]

    def _causal_up_to(self, mask: torch.Tensor) -> int:
        """The length up to which a mask is the plain causal one, such as a sliding window's.

        Wherever a sequence lies, the mask must give it what it would at the start of the row.
        """
        for known, length in self._masks:
            if known is mask:
                return length
        if mask.shape[-2:] != (self._total, self._total):
            raise Unpackable("its mask does not have a row for each token")
        corner = mask[..., : self._longest, : self._longest]
        blocks = ((mask[..., it, it], slice(it.stop - it.start)) for it in self._spans)
        moves = torch.stack([(block != mask[..., it, it]).any() for block, it in blocks]).any()
        causal = torch.ones(corner.shape[-2:], dtype=torch.bool, device=mask.device).tril()
        plain_rows = (corner == causal).reshape(-1, *causal.shape).all(2).all(0)
        differs, length = torch.stack([moves.long(), plain_rows.cumprod(0).sum()]).tolist()
        if differs:
            raise Unpaddable("its mask depends on where in the row a sequence lies")
        # A model makes a mask for each kind of layer, or a new one in each.
        self._masks = [*self._masks[-3:], (mask, length if mask.dtype == torch.bool else 0)]
        return self._masks[-1][1]


def _has_one_kernel(parts: tuple[torch.Tensor, ...], grouped: bool) -> bool:
    """FlashAttention takes all the sequences at once, which saves a launch for each."""
    if not parts[0].is_cuda:
        return False
    cuda: Any = torch.backends.cuda
    usable = cuda.can_use_flash_attention(cuda.SDPAParams(*parts, None, 0.0, True, grouped))
    return bool(usable) and all(it.shape[-1] % 8 == 0 and it.stride(-1) == 1 for it in parts)
