"""Sends a head's new weights as soon as an optimizer has made them."""

from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lossd.client import Client
from lossd.head import BorrowedHead
from lossd.torch._server_sum import lend

Parameters = tuple[torch.Tensor, torch.Tensor | None]


class NextWeights:
    """They then travel behind the next forward pass. The loss still checks what it is given."""

    def __init__(self) -> None:
        self._uses: dict[Client, Callable[[Parameters], None]] = {}
        self._awaited: Parameters | None = None
        self._unhook: Callable[[], object] = lambda: None

    def note(self, client: Client, head: BorrowedHead, dtype: str) -> None:
        """How the step's calls have used the head. FSDP2 gives them casts of its parameters."""
        bias_dtype = None if head.bias is None else head.bias.dtype
        options = (head.logit_scale, head.softcap)

        def send(parameters: Parameters) -> None:
            weight, bias = parameters
            cast = None if bias is None or bias_dtype is None else bias.detach().to(bias_dtype)
            client.versions.send_ahead(lend("student", BorrowedHead(weight, cast, *options), dtype))

        self._uses[client] = send

    def expect(self, parameters: Parameters) -> None:
        """The next step of an optimizer that has one of these will change them."""
        self._unhook()
        if not self._uses:
            return
        self._awaited = parameters
        self._unhook = register_optimizer_step_post_hook(self._stepped).remove

    def close(self) -> None:
        self._unhook()
        self._uses.clear()

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (awaited := self._awaited) is None:
            return
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if held.isdisjoint(map(id, awaited)):
            return
        uses, self._uses, self._awaited = self._uses, {}, None
        for send in uses.values():
            send(awaited)
