"""Ignored rows: left out on the way to the server, and put back in the results."""

import math

import numpy as np

from lossd._arrays import Array, Host, Kind, kind_of
from lossd.errors import InvalidArgument


class Rows:
    """The leading axes of a call's arrays. Results come back in this shape, and of this kind."""

    def __init__(self, shape: tuple[int, ...], kind: Kind) -> None:
        self.shape, self.kind = shape, kind
        self.total = math.prod(shape)
        self.live: Host | None = None
        """The numbers of the rows that are sent; None for all."""

    def keep(self, mask: Host) -> None:
        """From now on only these rows are sent. `mask` is flat."""
        self.live = None if mask.all() else np.flatnonzero(mask)

    def live_entries(self, values: Host) -> Host:
        """Of a flat array with one entry for each row."""
        return values if self.live is None else values[self.live]

    def to_host(self, array: Array, dtype: str | None = None) -> Host:
        """[rows..., width] as [live rows, width]. Ignored rows never leave their device."""
        host = kind_of(array).to_host(array, dtype, self.live)
        return host.reshape(math.prod(host.shape[:-1]), host.shape[-1])

    def restore(self, host: Host) -> Array:
        """[live rows] or [live rows, width], with 0 in ignored rows, or -1 among token ids."""
        if self.live is None:
            whole = self.kind.from_host(host)
        elif host.ndim == 2:
            whole = self.kind.scatter(host, self.live, self.total)
        else:
            values = np.full(self.total, -1 if host.dtype.kind == "i" else 0, host.dtype)
            values[self.live] = host
            whole = self.kind.from_host(values)
        return whole.reshape(*self.shape, *host.shape[1:])


def check_offsets(offsets: Host, total: int, unit: str) -> None:
    """They must cut that many rows or tokens into sequences."""
    ends = (offsets[0], offsets[-1]) if offsets.ndim == 1 and len(offsets) else None
    if ends != (0, total) or (np.diff(offsets) < 0).any():
        raise InvalidArgument(
            "sequence_offsets must start at 0, never fall, and end at the number of "
            f"{unit}, {total}"
        )
