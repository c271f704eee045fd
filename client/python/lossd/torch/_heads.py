"""Keeps the server's copies of a trainer's weights current."""

import threading
import weakref
from dataclasses import dataclass, field

import torch

from lossd.client import Client, default_client
from lossd.head import Head
from lossd.torch._shards import gathered


@dataclass
class _Version:
    """One version of a head, which this process has seen to be on the server."""

    weights: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    """Those that had these contents when they were last used."""
    trained: bool = False


_lock = threading.Lock()
# For each client and name, the versions in the order of their last use.
_uploaded: weakref.WeakKeyDictionary[Client, dict[str, dict[bytes, _Version]]] = (
    weakref.WeakKeyDictionary()
)


def client_or_default(client: Client | None) -> Client:
    return client or default_client()


@dataclass(frozen=True)
class LocalHead:
    """A head as the trainer has it."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def on_server(self, client: Client, role: str, dtype: torch.dtype | None) -> Head:
        """Uploads the head if its contents are new, and frees the versions that this replaces.

        It looks at the contents every time, since a version counter misses writes through .data.
        If another process still needs a version that is freed here, its call uploads it again.
        """
        name = "/".join([role, "x".join(map(str, self.weight.shape))])
        weight, bias = gathered(self.weight), gathered(self.bias)
        head = Head(client.link, name, weight, bias, self.logit_scale, self.softcap, dtype)
        with _lock:
            versions = _uploaded.setdefault(client, {}).setdefault(name, {})
            known = versions.pop(head.info.version, None)
            for replaced in self._leave(versions, sweep=known is None):
                client.drop_head(name, replaced)
                del versions[replaced]
            if known is None:
                head.upload_if_missing(check=False)
            version = versions[head.info.version] = known or _Version()
            version.weights = [*self._others(version), weakref.ref(self.weight)]
            version.trained |= self.weight.requires_grad
        return head

    def _others(self, version: _Version) -> list[weakref.ref[torch.Tensor]]:
        return [ref for ref in version.weights if ref() is not None and ref() is not self.weight]

    def _leave(self, versions: dict[bytes, _Version], sweep: bool) -> list[bytes]:
        """Takes this weight off the versions, and returns those that no other weight needs.

        A weight that is cast or gathered for each call dies at once, so a version without a weight
        may still be in use. Those go only in a `sweep`, which spares the last one if it is frozen.
        """
        left: list[bytes] = []
        orphans: list[bytes] = []
        for key, version in versions.items():
            mine = any(ref() is self.weight for ref in version.weights)
            version.weights = self._others(version)
            if not version.weights:
                (left if mine else orphans).append(key)
        spared = [key for key in orphans if not versions[key].trained][-1:]
        return left + [key for key in orphans if sweep and key not in spared]
