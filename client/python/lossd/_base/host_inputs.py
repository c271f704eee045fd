"""A call's small inputs on the host, as the binding takes them for either route."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lossd._base import spec as _spec
from lossd._base.arrays import Array, Host, Kind, to_hosts


class HostInputs(NamedTuple):
    """A call's small inputs on the host, end to end in float64, which holds any label exactly."""

    values: Host
    sizes: list[int]

    @staticmethod
    def of(kind: Kind, inputs: Mapping[str, Array]) -> "HostInputs":
        """This is a call's one wait for its device."""
        hosts = to_hosts(kind, list(inputs.values()))
        values = np.concatenate([np.empty(0), *hosts], dtype=np.float64, casting="unsafe")
        return HostInputs(values, [len(host) for host in hosts])

    def joined(self, before: Sequence[int] = ()) -> Host:
        """As one array, which a framework can save."""
        return np.concatenate([(*before, *self.sizes), self.values])

    @staticmethod
    def split(spec: str, joined: Host) -> "HostInputs":
        count = len(_spec.listed(spec, "inputs"))
        return HostInputs(joined[count:], [int(size) for size in joined[:count]])
