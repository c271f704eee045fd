"""Keeps the server's copies of a trainer's weights current."""

import functools
import os
import threading
import weakref
from dataclasses import dataclass

import torch

from lossd.client import Client
from lossd.head import Head

_lock = threading.Lock()
# For each client, the (name, version) of every head it has uploaded, and the weight it came from.
_uploaded: weakref.WeakKeyDictionary[Client, dict[tuple[str, bytes], weakref.ref[torch.Tensor]]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def _client_at(address: str | None) -> Client:
    return Client(address)


def client_or_default(client: Client | None) -> Client:
    return client or _client_at(os.environ.get("LOSSD_ADDRESS"))


@dataclass(frozen=True)
class LocalHead:
    """A head as the trainer has it."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def on_server(self, client: Client, role: str, dtype: torch.dtype | None) -> Head:
        """Uploads the head if its contents are new, and frees the version that this replaces.

        It looks at the contents every time, since a version counter misses writes through .data.
        """
        name = "/".join([role, "x".join(map(str, self.weight.shape))])
        head = Head(
            client.link, name, self.weight, self.bias, self.logit_scale, self.softcap, dtype
        )
        with _lock:
            uploaded = _uploaded.setdefault(client, {})
            if (name, head.info.version) not in uploaded:
                for key, source in list(uploaded.items()):
                    if key[0] == name and (source() is None or source() is self.weight):
                        client.drop_head(*key)
                        del uploaded[key]
                head.upload_if_missing(check=False)
            uploaded[name, head.info.version] = weakref.ref(self.weight)
        return head
