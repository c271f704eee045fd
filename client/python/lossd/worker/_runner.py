"""Runs sequences through a backbone, in batches of like lengths."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lossd.errors import Unavailable
from lossd.worker._head import backbone
from lossd.worker._pretrained import summary

log = logging.getLogger("lossd.worker")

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


def count_for_batch(lengths: Sequence[int], batch_tokens: int, short_up_to: int = 0) -> int:
    """How many of the lengths, which fall, make the next batch. It has one at least.

    Padding is held to a sixteenth of a full batch, about the fixed cost of one more pass.
    """
    longest, padding = lengths[0], 0
    for count, length in enumerate(lengths[1:], 1):
        padding += longest - length
        full = (count + 1) * longest > batch_tokens
        if full or padding > batch_tokens // 16 or length <= short_up_to < longest:
            return count
    return len(lengths)


def _short_up_to(config: Any) -> int:
    """LongRoPE encodes a whole batch otherwise if any sequence in it is longer than this."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    is_long_rope = rope.get("rope_type") == "longrope"
    return int(rope.get("original_max_position_embeddings", 0)) if is_long_rope else 0


class Runner:
    """For one thread. On a GPU it does not wait for a batch before it starts the next."""

    def __init__(self, model: Any, dtype: torch.dtype, batch_tokens: int) -> None:
        self._backbone = backbone(model)
        self._device = model.get_input_embeddings().weight.device
        self._dtype = dtype
        self._batch_tokens = batch_tokens
        self._short_up_to = _short_up_to(model.config)

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """Delivers every job. Unavailable if the model no longer runs at all."""
        jobs = sorted(jobs, key=lambda job: -len(job.tokens))
        while jobs and not stopping():
            lengths = [len(job.tokens) for job in jobs]
            count = count_for_batch(lengths, self._batch_tokens, self._short_up_to)
            self._run_batch(jobs[:count])
            del jobs[:count]

    def _run_batch(self, jobs: Sequence[Job]) -> None:
        try:
            batch = self._forward([job.tokens for job in jobs])
        except Exception as error:
            # Only the words are kept, since the traceback holds the pass's memory.
            reason, out_of_memory = summary(error), isinstance(error, torch.OutOfMemoryError)
        else:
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

    def _check_still_runs(self) -> None:
        """If it does not, the fault is this worker's, and its work should go to another."""
        try:
            self._forward([np.zeros(1, np.int32)]).read(0, 1)
        except Exception as error:
            raise Unavailable(f"the model no longer runs: {summary(error)}") from error

    @torch.no_grad()
    def _forward(self, sequences: Sequence[Tokens]) -> Batch:
        """No token of a causal model sees padding on its right, so this needs no mask."""
        shape, on_gpu = (len(sequences), len(sequences[0])), self._device.type == "cuda"
        padded = torch.zeros(shape, dtype=torch.long, pin_memory=on_gpu)
        for row, tokens in zip(padded.numpy(), sequences, strict=True):
            row[: len(tokens)] = tokens
        input_ids = padded.to(self._device, non_blocking=on_gpu)
        hidden = self._backbone(input_ids=input_ids, use_cache=False).last_hidden_state
        return Batch(hidden.to(self._dtype))
