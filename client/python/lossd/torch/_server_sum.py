"""A head's gradients on one server, summed over one step."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

import torch

from lossd._base.threads import exiting, spawn
from lossd._served.versions import HeadToUpload
from lossd.accumulator import Accumulator, GradientRoom, HeadGradient
from lossd.errors import StepLost
from lossd.head import BorrowedHead
from lossd.torch._shards import gathered

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.05


def head_to_upload(role: str, head: BorrowedHead, dtype: object) -> HeadToUpload:
    """The whole head, for Versions to upload. A collective, if the head is sharded."""
    whole = BorrowedHead(gathered(head.weight), gathered(head.bias), head.logit_scale, head.softcap)
    return HeadToUpload(role, whole, dtype, head.weight.requires_grad, owner=head.weight)


class Counts(NamedTuple):
    """How many contributions a step has."""

    own: int
    of_all_ranks: int


class ServerSum:
    """Its download starts once it has the guessed number of contributions, and so overlaps the
    backbone's last backward pass.

    The server gives such a read only a sum with exactly that many contributions. So a wrong guess
    costs at most a download.
    """

    def __init__(self, accumulator: Accumulator, dtype: torch.dtype, guess: Counts | None) -> None:
        """`guess` is only for the rank that reads."""
        self.accumulator = accumulator
        self._dtype, self._guess = dtype, guess
        self._ahead: Future[HeadGradient] | None = None
        self._given_up = threading.Event()

    def added(self) -> None:
        """After each of this rank's contributions."""
        if self._guess is None or exiting.is_set():
            return
        if self.accumulator.contributions > self._guess.own:
            self.give_up_guess()
        elif self.accumulator.contributions == self._guess.own and self._ahead is None:
            room = self.accumulator.room(self._dtype).begin(aside=True)
            self._ahead = spawn(self._read_ahead, room, self._guess.of_all_ranks)

    def read(self, counts: Counts) -> HeadGradient:
        """Once all ranks have added theirs. The step goes on."""
        ahead = self._ahead if counts == self._guess else None
        self.give_up_guess()
        if ahead is not None and ahead.exception() is None:
            return ahead.result()
        return self.accumulator.peek(self._dtype, expected=counts.of_all_ranks)

    def give_up_guess(self) -> None:
        self._given_up.set()
        self._guess = self._ahead = None

    def _read_ahead(self, room: GradientRoom, expected: int) -> HeadGradient:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                self.accumulator.native.peek(room.weight, room.bias, expected)
            except StepLost:  # Other ranks are still adding theirs.
                if self._given_up.wait(pause):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                return room.end()
