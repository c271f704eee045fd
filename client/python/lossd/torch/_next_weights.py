"""Sends a head's new weights as soon as an optimizer has made them."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lossd.client import Client
from lossd.head import BorrowedHead
from lossd.torch._server_sum import head_to_upload

Parameters = tuple[torch.Tensor, torch.Tensor | None]


def steps_any(optimizer: torch.optim.Optimizer, parameters: Parameters) -> bool:
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return not held.isdisjoint(map(id, parameters))


class _Use(NamedTuple):
    """How a call has used the head. FSDP2 gives it casts of the parameters."""

    client: Client
    weight: weakref.ref[torch.Tensor]
    dtype: str
    bias_dtype: torch.dtype | None
    logit_scale: float
    softcap: float | None


class NextWeights:
    """The upload overlaps the next forward pass. The loss still hashes the weight it is given."""

    def __init__(self) -> None:
        self._use: _Use | None = None
        self._awaited: Parameters | None = None
        self._unhook: Callable[[], object] = lambda: None

    @property
    def is_used(self) -> bool:
        return self._use is not None

    def note(self, client: Client, head: BorrowedHead, dtype: str) -> None:
        if head.base is not None:  # An adapter is too small to be worth it.
            return
        bias_dtype = None if head.bias is None else head.bias.dtype
        self._use = _Use(
            client, weakref.ref(head.weight), dtype, bias_dtype, head.logit_scale, head.softcap
        )

    def expect(self, parameters: Parameters) -> None:
        """The next step of an optimizer that has one of these will change them.

        That step then gathers a sharded head, so every rank must expect it, or none.
        """
        self._unhook()
        self._awaited = parameters
        hook = torch.compiler.disable(self._stepped)
        self._unhook = register_optimizer_step_post_hook(hook).remove

    def close(self) -> None:
        """Sends nothing more, until `note` and `expect` are called again."""
        self._unhook()
        self._use = self._awaited = None

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (use := self._use) is None or (awaited := self._awaited) is None:
            return
        if not steps_any(optimizer, awaited):
            return
        self._use = self._awaited = None
        weight, bias = awaited
        cast = None if bias is None or use.bias_dtype is None else bias.detach().to(use.bias_dtype)
        head = BorrowedHead(weight, cast, use.logit_scale, use.softcap)
        use.client.versions.send_ahead(
            head_to_upload("student", head, use.dtype)._replace(owner=use.weight())
        )
