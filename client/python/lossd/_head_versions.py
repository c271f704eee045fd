"""Keeps the server's copies of a trainer's weights current, and frees their old versions.

No result depends on what is freed: a call whose version is gone, in any process, uploads it again.
"""

import threading
import weakref
from dataclasses import dataclass, field

from lossd.client import Client
from lossd.head import Head


@dataclass
class _Version:
    """One version of a head, which this process has seen to be on the server."""

    owners: list[weakref.ref[object]] = field(default_factory=list)
    """The weights that had these contents when they were last used."""
    trained: bool = False


_lock = threading.Lock()
# For each client and name, the versions in the order of their last use.
_uploaded: weakref.WeakKeyDictionary[Client, dict[str, dict[bytes, _Version]]] = (
    weakref.WeakKeyDictionary()
)


def make_current(client: Client, head: Head, *, trained: bool, owner: object = None) -> None:
    """Uploads the head if its version is new, and frees those of its name that it replaces.

    `owner` is the weight, if it stays the same object from step to step, as a JAX array does not.
    """
    name = head.info.name
    with _lock:
        versions = _uploaded.setdefault(client, {}).setdefault(name, {})
        known = versions.pop(head.info.version, None)
        for replaced in _leave(versions, owner, sweep=known is None):
            client.drop_head(name, replaced)
            del versions[replaced]
        if known is None:
            head.upload_if_missing(check=False)
        version = versions[head.info.version] = known or _Version()
        version.trained |= trained
        _disown(version, owner)
        if owner is not None:
            version.owners.append(weakref.ref(owner))


def _disown(version: _Version, owner: object) -> bool:
    """Forgets this owner and those that have died. Says whether it was one."""
    was_one = owner is not None and any(ref() is owner for ref in version.owners)
    version.owners = [ref for ref in version.owners if ref() is not None and ref() is not owner]
    return was_one


def _leave(versions: dict[bytes, _Version], owner: object, sweep: bool) -> list[bytes]:
    """Takes the owner off the versions, and returns those that no other weight needs.

    A weight that is cast or gathered for each call dies at once, so a version without an owner may
    still be in use. Those go only in a `sweep`, which spares the last that was never trained, such
    as a reference's.
    """
    left: list[bytes] = []
    orphans: list[bytes] = []
    for key, version in versions.items():
        was_owner = _disown(version, owner)
        if not version.owners:
            (left if was_owner else orphans).append(key)
    spared = [key for key in orphans if not versions[key].trained][-1:]
    return left + [key for key in orphans if sweep and key not in spared]
