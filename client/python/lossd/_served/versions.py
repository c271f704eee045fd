"""Keeps the server's copies of a trainer's weights current, and frees their old versions.

No result depends on what is freed: a call whose version is gone, in any process, uploads it again
from the snapshot that was taken when it was new.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple

from lossd import _core
from lossd._base.arrays import kind_of
from lossd._base.threads import exiting, spawn
from lossd._base.transfers import Digest, digests, outgoing
from lossd._served import upload
from lossd.head import BorrowedHead, Head

_MAX_SPARE_VERSIONS = 3
"""How many versions without an owner are kept under names other than the one in use. Each holds a
snapshot in host memory."""

_Key = tuple[Digest, upload.Options, bytes | None]
"""What decides a version: the weight's digest, the options, and the version of the base."""


class HeadToUpload(NamedTuple):
    """A head as a trainer has it now."""

    role: str
    """Such as "student". With the weight's shape, it makes the head's name on the server."""
    head: BorrowedHead
    dtype: object
    """To cast the weight to, if anything."""
    trained: bool
    owner: object = None
    """The weight, if it stays the same object from step to step, as a JAX array does not."""
    base: Head | None = None
    """The server's copy of the head's base."""


@dataclass
class _Version:
    """One version of a head, which this process has seen to be on the server."""

    head: Head
    owners: list[weakref.ref[object]] = field(default_factory=list)
    """The weights that had these contents when they were last used."""
    trained: bool = False


class Versions:
    """Of one client. Thread-safe."""

    def __init__(self, client: _core.Client) -> None:
        self._client = client
        # Names, and each one's versions, are in the order of their last use.
        self._named: dict[str, dict[_Key, _Version]] = {}
        self.forget_threads()
        _all.add(self)

    def forget_threads(self) -> None:
        """Stops waiting for other threads. After a fork they would never finish."""
        self._lock = threading.Lock()
        self._ahead: futures.Future[Head] | None = None

    def current(self, heads: Sequence[HeadToUpload]) -> list[Head]:
        """Uploads those whose contents are new, and frees the versions that they replace.

        It reads the contents every time, since a version counter misses writes through .data.
        """
        weights, options = zip(*(upload.describe(it.head, it.dtype) for it in heads), strict=True)
        bases = (None if it.base is None else it.base.info.version for it in heads)
        keys = zip(digests(weights), options, bases, strict=True)
        self.settle()
        return [
            self._use(given, key, functools.partial(outgoing, weight, snapshot=True))
            for given, key, weight in zip(heads, keys, weights, strict=True)
        ]

    def send_ahead(self, given: HeadToUpload) -> None:
        """Begins the upload that `current` would make later, without waiting for the device.

        The version is hashed from the snapshot, so a later change to the weight only wastes it.
        """
        self.settle()
        weight, options = upload.describe(given.head, given.dtype)
        kind = kind_of(weight)
        held = [kind.dense(weight)]
        snapshot = outgoing(held[0], snapshot=True, stream=kind.side_stream())
        without_arrays = given._replace(head=BorrowedHead(None))

        def send() -> Head:
            snapshot.settle()
            held.clear()
            return self._use(without_arrays, (snapshot.digest(), options, None), lambda: snapshot)

        self._ahead = spawn(send)

    def settle(self) -> None:
        """Waits for what was sent ahead. If that has failed, the next call will meet the cause."""
        if (ahead := self._ahead) is not None:
            ahead.exception()
            self._ahead = None

    def clear(self) -> None:
        self._named = {}

    def _use(
        self, given: HeadToUpload, key: _Key, snapshot: Callable[[], _core.HostTensor]
    ) -> Head:
        digest, options, _ = key
        name = f"{given.role}/{'x'.join(map(str, options.shape))}"
        with contextlib.nullcontext() if exiting.is_set() else self._lock:
            versions = self._named[name] = self._named.pop(name, {})
            version = versions.pop(key, None)
            stale = [(name, it) for it in _unneeded(versions, given.owner, sweep=version is None)]
            if version is None:
                stale += self._unowned_besides(name)[:-_MAX_SPARE_VERSIONS]
            for its_name, its_key in stale:
                self._client.drop_head(its_name, self._named[its_name][its_key].head.info.version)
                del self._named[its_name][its_key]
            self._named = {it: held for it, held in self._named.items() if held or it == name}
            if version is None:
                sent = upload.put(self._client, name, snapshot(), options, digest, base=given.base)
                version = _Version(Head(sent))
            versions[key] = version
            version.trained |= given.trained
            _disown(version, given.owner)
            if given.owner is not None:
                version.owners.append(weakref.ref(given.owner))
            return version.head

    def _unowned_besides(self, name: str) -> list[tuple[str, _Key]]:
        return [
            (other, key)
            for other, versions in self._named.items()
            for key, version in versions.items()
            if other != name and all(owner() is None for owner in version.owners)
        ]


_all: weakref.WeakSet[Versions] = weakref.WeakSet()


def _forget_threads() -> None:
    for versions in _all:
        versions.forget_threads()


os.register_at_fork(after_in_child=_forget_threads)


def _disown(version: _Version, owner: object) -> bool:
    """Forgets this owner and those that have died. Says whether it was one."""
    was_one = owner is not None and any(ref() is owner for ref in version.owners)
    version.owners = [ref for ref in version.owners if ref() is not None and ref() is not owner]
    return was_one


def _unneeded(versions: dict[_Key, _Version], owner: object, sweep: bool) -> list[_Key]:
    """Takes the owner off the versions, and returns those that no other weight needs.

    A weight that is cast or gathered for each call dies at once, so a version without an owner may
    still be in use. Those go only in a `sweep`, which spares the last that was never trained, such
    as a reference's.
    """
    stale: list[_Key] = []
    unowned: list[_Key] = []
    for key, version in versions.items():
        was_owner = _disown(version, owner)
        if not version.owners:
            (stale if was_owner else unowned).append(key)
    spared = [key for key in unowned if not versions[key].trained][-1:]
    return stale + [key for key in unowned if sweep and key not in spared]
