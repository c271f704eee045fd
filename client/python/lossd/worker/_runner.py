"""Runs sequences through a transformers model: packed into rows, or in batches of like lengths."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch

from lossd._base.arrays import Host, to_host
from lossd._base.log import logger
from lossd._base.query import TeacherQuery
from lossd._models.failures import summary
from lossd.errors import Unavailable
from lossd.worker._attention import Unpackable, Unpaddable, to_device
from lossd.worker._jobs import Job, not_finite
from lossd.worker._packing import Packer
from lossd.worker._version import Version

log = logger("lossd.worker")

_BATCH_TOKENS_ON_CPU, _BATCH_TOKENS_ON_GPU = 2048, 8192


class Batch:
    """Hidden states, [rows, hidden], on their way to host memory."""

    def __init__(self, hidden: torch.Tensor) -> None:
        on_gpu = hidden.is_cuda
        self._finite = hidden.isfinite().all(-1).to("cpu", non_blocking=on_gpu)
        self._hidden = hidden.contiguous().to("cpu", non_blocking=on_gpu)
        self._arrived = None
        if on_gpu:
            self._arrived = torch.cuda.Event(blocking=True)
            self._arrived.record(torch.cuda.current_stream(hidden.device))

    def read(self, begin: int, end: int) -> Host | str:
        """Waits for those rows, and gives them or why they are of no use."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._finite.numpy()[begin:end].all():
            return not_finite(self._hidden.dtype)
        return to_host(self._hidden[begin:end])


def count_for_batch(
    lengths: Sequence[int], batch_tokens: int, may_share: Callable[[int, int], bool]
) -> int:
    """How many of the lengths, which fall, make the next padded batch. It has one at least.

    Padding is held to a sixteenth of a full batch, about the fixed cost of one more pass.
    """
    longest, padding = lengths[0], 0
    for count, length in enumerate(lengths[1:], 1):
        padding += longest - length
        full = (count + 1) * longest > batch_tokens
        if full or padding > batch_tokens // 16 or not may_share(length, longest):
            return count
    return len(lengths)


def choose_for_row(
    lengths: Sequence[int], batch_tokens: int, may_share: Callable[[int, int], bool]
) -> list[bool]:
    """Which of the lengths, which fall, make the next packed row: the first, and each that fits."""
    chosen, room = [True], batch_tokens - lengths[0]
    for length in lengths[1:]:
        chosen.append(length <= room and may_share(length, lengths[0]))
        room -= length * chosen[-1]
    return chosen


class Runner:
    """A Source. On a GPU it does not wait for a batch before it starts the next."""

    def __init__(self, version: Version, batch_tokens: int | None = None) -> None:
        self.spec, self.head = version.spec, version.head
        default = _BATCH_TOKENS_ON_GPU if self.head.weight.is_cuda else _BATCH_TOKENS_ON_CPU
        self.batch_tokens = batch_tokens or default
        self._version, self._backbone = version, version.backbone
        self._packer = Packer(self._backbone) if self._backbone.takes_positions else None
        self._may_share: Callable[[int, int], bool] = self._backbone.may_share_a_pass

    def fault(self) -> str | None:
        return self._version.fault()

    def flush(self) -> None:
        pass

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """Unavailable if the model no longer runs at all."""
        jobs = sorted(jobs, key=lambda job: -len(job.query))
        while jobs and not stopping():
            lengths = [len(job.query) for job in jobs]
            limits = (self.batch_tokens, self._may_share)
            if self._packer is not None:
                chosen = choose_for_row(lengths, *limits)
            else:
                count = count_for_batch(lengths, *limits)
                chosen = [number < count for number in range(len(jobs))]
            self._run_batch(list(itertools.compress(jobs, chosen)), stopping)
            jobs = [job for job, taken in zip(jobs, chosen, strict=True) if not taken]

    def _run_batch(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        batch, reason, kind = None, "", Exception
        if (fault := self._version.fault(read_weights=False)) is None:
            try:
                batch = self._forward([job.query for job in jobs])
            except Exception as error:
                # Only the words are kept, since the traceback holds the pass's memory.
                reason, kind = summary(error), type(error)
            fault = self._fault_after_pass()
        half = (len(jobs) + 1) // 2
        if fault is not None:
            for job in jobs:
                job.settle(fault)
        elif batch is not None:
            ends = itertools.accumulate(job.query.rows for job in jobs)
            for job, end in zip(jobs, ends, strict=True):
                job.deliver(job.query, functools.partial(batch.read, end - job.query.rows, end))
        elif issubclass(kind, Unpackable):
            log.info("sequences of like lengths will share a batch, and no row: %s", reason)
            self._packer = None
            if kind is Unpaddable:
                self._may_share = operator.eq
            self.run(jobs, stopping)
        elif len(jobs) == 1:
            self._check_still_runs()
            jobs[0].settle(reason)
        else:
            tokens = sum(len(job.query) for job in jobs[:half])
            if issubclass(kind, torch.OutOfMemoryError) and tokens < self.batch_tokens:
                self.batch_tokens = tokens
                log.warning("out of memory; batches now hold %d tokens", tokens)
            self.run(jobs[:half], stopping)
            self.run(jobs[half:], stopping)

    def _fault_after_pass(self) -> str | None:
        """Afterwards, so that a change during the pass shows too."""
        try:
            return self._version.fault()
        except Exception as error:  # A GPU reports a fault to whoever next waits for it.
            raise Unavailable(f"the model no longer runs: {summary(error)}") from error

    def _check_still_runs(self) -> None:
        """If it does not, the fault is this worker's, and its work should go to another."""
        try:
            self._forward([TeacherQuery.of([0])]).read(0, 1)
        except Exception as error:
            raise Unavailable(f"the model no longer runs: {summary(error)}") from error

    @torch.no_grad()
    def _forward(self, queries: Sequence[TeacherQuery]) -> Batch:
        """The longest comes first."""
        if self._packer is not None and len(queries[0]) > len(queries[-1]):
            hidden = self._packer([each.tokens for each in queries], self.batch_tokens)
            scored = np.concatenate([each.scored for each in queries])
        else:  # No token of a causal model sees padding on its right, so this needs no mask.
            shape = (len(queries), len(queries[0]))
            ids, scored = np.zeros(shape, np.int64), np.zeros(shape, bool)
            for row, each in enumerate(queries):
                ids[row, : len(each)], scored[row, : len(each)] = each.tokens, each.scored
            padded = to_device(torch.from_numpy(ids), self._backbone.device)
            hidden = self._backbone(padded).flatten(0, 1)
        if not scored.all():
            hidden = hidden[to_device(torch.from_numpy(np.flatnonzero(scored)), hidden.device)]
        return Batch(hidden.to(self.head.weight.dtype))
