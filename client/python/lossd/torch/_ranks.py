"""The processes that share a head's gradient."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lossd.errors import Error


def world_size(group: Any = None) -> int:
    """1 without torch.distributed."""
    is_distributed = dist.is_available() and dist.is_initialized()  # Some builds lack the second.
    return dist.get_world_size(group) if is_distributed else 1


class Ranks:
    """Those of a group; or this process alone, without torch.distributed."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.count = world_size(group)
        self.own = dist.get_rank(group) if self.count > 1 else 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def together(self, work: Callable[[], None]) -> None:
        """Raises in every rank if it fails in any."""
        failure = None
        try:
            work()
        except Error as error:
            failure = error
        for error_of_rank in filter(None, self.gather(failure)):
            raise error_of_rank
