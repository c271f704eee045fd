"""Runs sequences end to end in one row, for a model that is proved to keep them apart."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch

from lossd._base.arrays import Host
from lossd._models.failures import summary
from lossd.worker._attention import PackedAttention, Unpackable, to_device
from lossd.worker._backbone import Backbone
from lossd.worker._checks import bound_across_passes, relative_error

_PROBE_TOKENS = 8


class Packer:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._proved_tokens = backbone, 0

    def __call__(self, sequences: Sequence[Host], most_tokens: int) -> torch.Tensor:
        """[their tokens, hidden]. Unpackable if this model must have a row for each."""
        if (total := sum(map(len, sequences))) > self._proved_tokens:
            tokens = max(total, min(1 << (total - 1).bit_length(), most_tokens))
            self._prove(tokens)
            self._proved_tokens = tokens
        return self._run(sequences)

    def _run(self, sequences: Sequence[Host]) -> torch.Tensor:
        lengths, device = list(map(len, sequences)), self._backbone.device
        positions = np.concatenate([np.arange(length) for length in lengths])
        both = np.stack([np.concatenate(sequences), positions]).astype(np.int64)
        ids, places = to_device(torch.from_numpy(both), device).split(1)
        with PackedAttention(lengths, device):
            return self._backbone(ids, places)[0]

    def _prove(self, tokens: int) -> None:
        """A sequence near the end of a row that long must have the states that it has alone.

        The other sequences' embeddings are NaN, so that the least leak shows in any dtype, whether
        through a recurrence, a convolution or an attention that lossd does not see.
        """
        backbone = self._backbone
        length = min(_PROBE_TOKENS, backbone.max_length or _PROBE_TOKENS)
        shape = (max(2, math.ceil(tokens / length)), length)
        rows = np.random.default_rng(0).integers(max(1, backbone.input_vocab // 2), size=shape)
        probe, thread = rows[-1, 1:], threading.get_ident()
        own = slice(rows.size - length, rows.size - 1)

        def poison(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
            if threading.get_ident() != thread:
                return embedded
            poisoned = torch.full_like(embedded, torch.nan)
            poisoned[:, own] = embedded[:, own]
            return poisoned

        try:
            alone = backbone(torch.from_numpy(probe)[None].to(backbone.device))[0]
            with backbone.embedding.register_forward_hook(poison):
                packed = self._run([*rows[:-1], probe, rows[-1, :1]])
        except (torch.OutOfMemoryError, Unpackable):
            raise
        except Exception as error:
            raise Unpackable(summary(error)) from None
        if not packed[0].isnan().any():
            raise Unpackable("its states do not come from its embedding")
        if not relative_error(packed[own], alone) <= bound_across_passes(alone.dtype):
            raise Unpackable("a sequence's states depend on those beside it")
