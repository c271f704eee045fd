"""Uploads the weights that callbacks see, and frees their old versions."""

import threading
import weakref
from typing import Any

from lossd import Client, Head

_lock = threading.Lock()
# For each client and name, the versions in the order of their last use, and which were trained.
_uploaded: weakref.WeakKeyDictionary[Client, dict[str, dict[bytes, bool]]] = (
    weakref.WeakKeyDictionary()
)


def on_server(
    client: Client,
    role: str,
    weight: Any,
    bias: Any,
    logit_scale: float,
    softcap: float | None,
    trained: bool,
) -> Head:
    """An array has no identity from step to step, so a new version frees all others of its shape.

    It spares the last that was never trained, such as a reference's. No result depends on this: a
    call whose version has been freed uploads it again.
    """
    name = "/".join(["jax", role, "x".join(map(str, weight.shape))])
    head = Head(client.link, name, weight, bias, logit_scale, softcap, None)
    with _lock:
        versions = _uploaded.setdefault(client, {}).setdefault(name, {})
        if head.info.version not in versions:
            spared = [version for version, was_trained in versions.items() if not was_trained][-1:]
            for version in versions.keys() - spared:
                client.drop_head(name, version)
                del versions[version]
            head.upload_if_missing(check=False)
        versions[head.info.version] = versions.pop(head.info.version, False) or trained
    return head
