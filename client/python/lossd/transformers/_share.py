"""The share of a student's labelled rows that a teacher with another tokenizer has scored."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lossd._models.own_loss import IGNORED
from lossd.errors import InvalidArgument

_EMPTY_BATCHES = 8  # A run that begins with so many is refused.
_WHY = (
    "no row is in a span that both tokenizers have; the labels must be the tokens that follow, and "
    "those must be text"
)


class ScoredShare:
    """Counts training and evaluation apart, for this process's batches."""

    def __init__(self) -> None:
        self._rows: dict[bool, tuple[int, int]] = {}  # Scored and labelled, by whether it trains.
        self._has_scored, self._empty_batches = False, 0

    def count(self, calls: Iterable[Mapping[str, Any]], training: bool) -> None:
        """From the keywords of a batch's calls of fused_loss, where they have an alignment."""
        scored = labelled = 0
        for call in calls:
            if "alignment" in call:
                scored += int((call["alignment"].span_positions >= 0).sum())
                labelled += int((call["labels"] != call.get("ignore_index", IGNORED)).sum())
        if not labelled:
            return
        earlier = self._rows.get(training, (0, 0))
        self._rows[training] = (earlier[0] + scored, earlier[1] + labelled)
        if scored:
            self._has_scored = True
            return
        self._empty_batches += 1
        if not self._has_scored and self._empty_batches >= _EMPTY_BATCHES:
            raise InvalidArgument(
                f"the teacher has scored nothing in the first {self._empty_batches} batches: {_WHY}"
            )
        warnings.warn(f"the teacher scores nothing in a batch: {_WHY}", stacklevel=1)

    def take(self, training: bool) -> float | None:
        """Since it was last taken. None if nothing has been counted."""
        scored, labelled = self._rows.pop(training, (0, 0))
        return scored / labelled if labelled else None

    def add_to(self, logs: dict[str, float]) -> None:
        """A Trainer's. Those of an evaluation have its prefix, as in "eval_runtime"."""
        timed = (key.removesuffix("runtime") for key in logs if key.endswith("_runtime"))
        prefix = min(timed, key=len, default="train_")
        training = prefix == "train_"
        if (share := self.take(training)) is not None:
            logs["scored_share" if training else f"{prefix}scored_share"] = share
