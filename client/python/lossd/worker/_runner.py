"""Runs sequences through a backbone, in batches of like lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lossd._base.log import logger
from lossd._models.failures import summary
from lossd.errors import Unavailable
from lossd.worker._version import Version

log = logger("lossd.worker")

Tokens = NDArray[np.int32]


class Batch:
    """Hidden states, [sequences, length, hidden], on their way to host memory."""

    def __init__(self, hidden: torch.Tensor) -> None:
        on_gpu = hidden.is_cuda
        self._finite = hidden.isfinite().all(-1).to("cpu", non_blocking=on_gpu)
        self._hidden = hidden.contiguous().to("cpu", non_blocking=on_gpu)
        self._arrived = None
        if on_gpu:
            self._arrived = torch.cuda.Event(blocking=True)
            self._arrived.record(torch.cuda.current_stream(hidden.device))

    def read(self, row: int, length: int) -> torch.Tensor | str:
        """Waits for a sequence's states, and gives them or why they are of no use."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._finite.numpy()[row, :length].all():
            return f"the teacher's hidden states are not finite in {self._hidden.dtype}"
        return self._hidden[row, :length]


@dataclass(frozen=True)
class Job:
    """One sequence."""

    tokens: Tokens
    deliver: Callable[["Job", tuple[Batch, int] | str], None]
    """Takes a batch and a row of it, or the reason for a failure."""


def count_for_batch(
    lengths: Sequence[int], batch_tokens: int, may_share: Callable[[int, int], bool]
) -> int:
    """How many of the lengths, which fall, make the next batch. It has one at least.

    Padding is held to a sixteenth of a full batch, about the fixed cost of one more pass.
    """
    longest, padding = lengths[0], 0
    for count, length in enumerate(lengths[1:], 1):
        padding += longest - length
        full = (count + 1) * longest > batch_tokens
        if full or padding > batch_tokens // 16 or not may_share(length, longest):
            return count
    return len(lengths)


class Runner:
    """For one thread. On a GPU it does not wait for a batch before it starts the next."""

    def __init__(self, version: Version, batch_tokens: int) -> None:
        self._version, self._backbone = version, version.backbone
        self._batch_tokens = batch_tokens

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """Delivers every job. Unavailable if the model no longer runs at all."""
        jobs = sorted(jobs, key=lambda job: -len(job.tokens))
        while jobs and not stopping():
            lengths = [len(job.tokens) for job in jobs]
            count = count_for_batch(lengths, self._batch_tokens, self._backbone.may_share_a_pass)
            self._run_batch(jobs[:count])
            del jobs[:count]

    def _run_batch(self, jobs: Sequence[Job]) -> None:
        batch, reason, out_of_memory = None, "", False
        if (fault := self._version.fault(read_weights=False)) is None:
            try:
                batch = self._forward([job.tokens for job in jobs])
            except Exception as error:
                # Only the words are kept, since the traceback holds the pass's memory.
                reason, out_of_memory = summary(error), isinstance(error, torch.OutOfMemoryError)
            fault = self._fault_after_pass()
        if fault is not None:
            for job in jobs:
                job.deliver(job, fault)
            return
        if batch is not None:
            for row, job in enumerate(jobs):
                job.deliver(job, (batch, row))
            return

        half, longest = (len(jobs) + 1) // 2, len(jobs[0].tokens)
        if len(jobs) == 1:
            self._check_still_runs()
            jobs[0].deliver(jobs[0], reason)
            return
        if out_of_memory and half * longest < self._batch_tokens:
            self._batch_tokens = half * longest
            log.warning("out of memory; batches now hold %d tokens", self._batch_tokens)
        self._run_batch(jobs[:half])
        self._run_batch(jobs[half:])

    def _fault_after_pass(self) -> str | None:
        """Afterwards, so that a change during the pass shows too."""
        try:
            return self._version.fault()
        except Exception as error:  # A GPU reports a fault to whoever next waits for it.
            raise Unavailable(f"the model no longer runs: {summary(error)}") from error

    def _check_still_runs(self) -> None:
        """If it does not, the fault is this worker's, and its work should go to another."""
        try:
            self._forward([np.zeros(1, np.int32)]).read(0, 1)
        except Exception as error:
            raise Unavailable(f"the model no longer runs: {summary(error)}") from error

    @torch.no_grad()
    def _forward(self, sequences: Sequence[Tokens]) -> Batch:
        """No token of a causal model sees padding on its right, so this needs no mask."""
        device = self._backbone.device
        shape, on_gpu = (len(sequences), len(sequences[0])), device.type == "cuda"
        padded = torch.zeros(shape, dtype=torch.long, pin_memory=on_gpu)
        for row, tokens in zip(padded.numpy(), sequences, strict=True):
            row[: len(tokens)] = tokens
        hidden = self._backbone(padded.to(device, non_blocking=on_gpu))
        return Batch(hidden.to(self._version.head.weight.dtype))
