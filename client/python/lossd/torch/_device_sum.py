"""A head's gradients in process, summed in float32 over one step."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lossd.errors import FailedPrecondition

_adding = threading.Lock()
_numbers = itertools.count()
_open: "weakref.WeakValueDictionary[int, DeviceSum]" = weakref.WeakValueDictionary()


class DeviceSum:
    """Operators find it by its ticket, a tensor that holds its number. torch.compile would save
    or copy the sums if they were arguments themselves.

    The ticket requires a gradient, so that no compiler drops the operator that adds to them.
    """

    def __init__(self) -> None:
        self._number = next(_numbers)
        with torch.inference_mode(False):
            self.ticket = torch.tensor(
                [self._number], dtype=torch.float64, device="cpu", requires_grad=True
            )
        self._sums: list[Tensor | None] = [None, None]
        _open[self._number] = self

    @staticmethod
    def of(ticket: Tensor) -> "DeviceSum":
        if (self := _open.get(int(ticket.item()))) is None:
            raise FailedPrecondition(
                "this gradient comes too late: its accumulator has been flushed or closed"
            )
        return self

    @property
    def is_empty(self) -> bool:
        return all(each is None for each in self._sums)

    @contextlib.contextmanager
    def adding(self, weight: Tensor, wanted: Sequence[bool]) -> Iterator[list[Tensor | None]]:
        """The weight's sum and the bias's, where they are wanted, for one thread at a time."""
        with _adding:
            for index, shape in enumerate((weight.shape, weight.shape[:1])):
                if wanted[index] and self._sums[index] is None:
                    self._sums[index] = weight.new_zeros(shape, dtype=torch.float32)
            yield [each if is_ else None for each, is_ in zip(self._sums, wanted, strict=True)]

    def close(self) -> list[Tensor | None]:
        """Hands over the sums that have been added to."""
        if _open.get(self._number) is self:  # And not a copy.
            del _open[self._number]
        sums, self._sums = self._sums, [None, None]
        return sums
