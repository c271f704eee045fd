"""A trainer's weights as a head on the server."""

from dataclasses import dataclass

import torch

from lossd._head_versions import make_current
from lossd.client import Client
from lossd.errors import InvalidArgument
from lossd.head import Head
from lossd.torch._shards import gathered


@dataclass(frozen=True)
class LocalHead:
    """A head as the trainer has it."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weight, torch.Tensor):
            raise InvalidArgument(
                f"a head's weight must be a tensor, not a {type(self.weight).__name__}; "
                "for a layer, pass its .weight and its .bias"
            )

    def on_server(self, client: Client, role: str, dtype: torch.dtype | None) -> Head:
        """Uploads the head if its contents are new, and frees the versions that this replaces.

        It looks at the contents every time, since a version counter misses writes through .data.
        """
        name = "/".join([role, "x".join(map(str, self.weight.shape))])
        weight, bias = gathered(self.weight), gathered(self.bias)
        head = Head(client.link, name, weight, bias, self.logit_scale, self.softcap, dtype)
        make_current(client, head, trained=self.weight.requires_grad, owner=self.weight)
        return head
