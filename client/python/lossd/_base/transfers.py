"""The caller's arrays on their way to and from a server."""

from collections.abc import Sequence

import numpy as np

from lossd import _core
from lossd._base.arrays import NUMPY, Array, Host, Kind, dtype_name, kind_of
from lossd._base.checks import Shape

Digest = tuple[int, int]


def _host_tensor(array: Array, shape: Shape, is_snapshot: bool) -> _core.HostTensor:
    """`array` is a vector without gaps, or has dense rows."""
    return _core.HostTensor(kind_of(array).export(array), shape, is_snapshot)


def _flat(array: Array) -> Array:
    kind = kind_of(array)
    return kind.as_rows(array) if array.ndim > 1 else kind.dense(array)


def outgoing(
    array: Array, shape: Shape | None = None, *, snapshot: bool = False, stream: int | None = None
) -> _core.HostTensor:
    """A GPU's array is copied on `stream`, by default the current one, while it is sent.

    The host's is sent from where it lies, unless a `snapshot` of it is wanted.
    """
    kind, shape = kind_of(array), shape or tuple(array.shape)
    if kind.on_gpu:
        tensor = _host_tensor(_flat(kind.staging(shape, dtype_name(array.dtype))), shape, True)
        tensor.copy_from(
            kind.export(kind.dense(array)), kind.stream() if stream is None else stream
        )
        return tensor
    own = _flat(kind.on_host(array))
    is_copy = kind_of(own).address(own) != kind.address(array)
    return _host_tensor(
        kind_of(own).copy(own) if snapshot and not is_copy else own, shape, snapshot or is_copy
    )


def digests(arrays: Sequence[Array]) -> list[Digest]:
    """Of each array's bytes, read where they lie. It waits for each GPU once."""
    found: dict[int, Digest] = {}
    for kind in {kind_of(array) for array in arrays}:
        own = {i: array for i, array in enumerate(arrays) if kind_of(array) is kind}
        if not kind.on_gpu:
            found |= {i: outgoing(array).digest() for i, array in own.items()}
            continue
        out = kind.empty((len(own), 2), "int64")
        for row, array in enumerate(own.values()):
            _core.digest_on_gpu(
                kind.export(kind.dense(array)), kind.export(out[row]), kind.stream()
            )
        found |= zip(own, map(tuple, kind.to_host(out).view(np.uint64).tolist()), strict=True)
    return [found[i] for i in range(len(arrays))]


class Incoming:
    """Room for an array that a server sends."""

    def __init__(self, kind: Kind, shape: Shape, dtype: str) -> None:
        self.host: Host = kind.staging(shape, dtype)
        self.tensor = _core.HostTensor(NUMPY.export(_flat(self.host)), shape, False)
        self._kind = kind
        self._on_gpu: Array | None = None

    def begin(self, aside: bool = False) -> None:
        """From now on what arrives goes on to the GPU: on the current stream, or `aside`."""
        kind = self._kind
        if kind.on_gpu:
            self._on_gpu = kind.empty(self.host.shape, dtype_name(self.host.dtype))
            stream = kind.side_stream() if aside else kind.stream()
            self.tensor.copy_to(kind.export(self._on_gpu), stream)

    def end(self) -> Array:
        """Once all has arrived."""
        self.tensor.settle()
        arrived, self._on_gpu = self._on_gpu, None
        return self._kind.from_host(self.host) if arrived is None else arrived


def tensor_of(room: Incoming | None) -> _core.HostTensor | None:
    return None if room is None else room.tensor
