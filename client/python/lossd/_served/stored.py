"""A stored teacher's states, on their way to the server."""

import itertools
from collections.abc import Iterable, Iterator

from lossd import _core
from lossd._base.arrays import Array, Host, adopted, float_dtype
from lossd._base.transfers import outgoing
from lossd._served.tokens import integers
from lossd.errors import reading_arguments
from lossd.head import Head

_MOST_BYTES_HELD = 64 << 20
"""A put of no more is held whole, so that it can be sent again if its connection breaks."""


def put(
    client: _core.Client, spec: bytes, head: Head, states: Iterable[tuple[Array, Array]]
) -> None:
    """All of them or none."""
    sequences, held, held_bytes = _snapshots(states, head), [], 0
    for ids, hidden, size in sequences:
        held.append((ids, hidden, size))
        held_bytes += size
        if held_bytes > _MOST_BYTES_HELD:
            break
    else:
        client.put_teacher(spec, head.native, [(ids, hidden) for ids, hidden, _ in held])
        return
    stream = client.begin_put_teacher(spec, head.native)
    try:
        for ids, hidden, _ in itertools.chain(held, sequences):
            stream.add(ids, hidden)
        stream.commit()
    finally:
        stream.cancel()  # A traceback would keep it, and its room on the server.


def _snapshots(
    states: Iterable[tuple[Array, Array]], head: Head
) -> Iterator[tuple[Host, _core.HostTensor, int]]:
    """Each one's ids, states and size in bytes. It copies, as the caller may reuse its arrays."""
    for number, pair in enumerate(states):
        with reading_arguments():
            ids, hidden = pair
            own = float_dtype(f"sequence {number}", adopted(hidden).dtype)
            hidden = adopted(hidden, "float32" if head.info.dtype == "float32" else own)
            snapshot = integers("token_ids", ids), outgoing(hidden, snapshot=True), hidden.nbytes
        yield snapshot
