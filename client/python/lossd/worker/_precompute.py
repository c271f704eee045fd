"""Fills a folder with a data set's states, beside any other processes that are doing so."""

import contextlib
import errno
import fcntl
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import numpy as np

from lossd._base.query import TeacherQuery
from lossd._folder import files
from lossd._folder.folder import Folder
from lossd.worker._jobs import Job, Outcome, Source

_CLAIMS = ".claims"


class Samples(Protocol):
    def __len__(self) -> int: ...

    def queries(self, samples: range) -> Iterator[list[TeacherQuery]]:
        """Those of each sample in turn."""


@dataclass
class Tally:
    """In sequences."""

    written: int = 0
    found: int = 0
    failed: int = 0
    first_failure: str = ""

    def fail(self, sample: int, reason: str) -> None:
        self.failed += 1
        self.first_failure = self.first_failure or f"sample {sample}: {reason}"


_Part = list[tuple[int, TeacherQuery]]
"""What becomes one shard: queries, each with its sample's number."""


@contextlib.contextmanager
def _claim(claims: BinaryIO, part: _Part, wait: bool) -> Iterator[bool]:
    """Whether the part is this process's. The kernel frees a claim if its process is killed."""
    byte = files.checksum(np.array([part[0][0]]), part[0][1].tokens) % 2**62
    try:
        fcntl.lockf(claims, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
    except OSError as error:
        is_taken = error.errno in (errno.EACCES, errno.EAGAIN)
        held = False
    else:
        is_taken, held = False, True
    try:
        yield not is_taken  # On a file system without locks, work may be done twice.
    finally:
        if held:
            fcntl.lockf(claims, fcntl.LOCK_UN, 1, byte)


class Precompute:
    def __init__(
        self, source: Source, folder: Folder, shard_tokens: int, progress: Callable[[int], object]
    ) -> None:
        """`progress` is told how many more samples are done."""
        self._source, self._folder, self._shard_tokens = source, folder, shard_tokens
        self._progress, self._tally = progress, Tally()

    def run(self, samples: Samples, rank: int = 0, ranks: int = 1) -> Tally:
        """Returns once every part has been done, by this process or by another.

        A rank does its own parts first, so that little is done twice even where locks do not work.
        """
        with files.writing(self._folder.path):
            claims = (self._folder.path / _CLAIMS).open("ab")
        with claims:
            left = [
                numbers
                for turn, (numbers, part) in enumerate(self._parts(samples, range(len(samples))))
                if (turn - rank) % ranks or not self._do(claims, numbers, part, wait=False)
            ]
            for wait in (False, True):
                parts = (it for numbers in left for it in self._parts(samples, numbers))
                left = [numbers for numbers, it in parts if not self._do(claims, numbers, it, wait)]
        return self._tally

    def _parts(self, samples: Samples, numbers: range) -> Iterator[tuple[range, _Part]]:
        """Every process cuts the data alike."""
        part: _Part = []
        start, tokens = numbers.start, 0
        for number, queries in zip(numbers, samples.queries(numbers), strict=True):
            part += [(number, each) for each in queries]
            tokens += sum(map(len, queries))
            if tokens >= self._shard_tokens or number == numbers[-1]:
                yield range(start, number + 1), part
                part, start, tokens = [], number + 1, 0

    def _do(self, claims: BinaryIO, numbers: range, part: _Part, wait: bool) -> bool:
        """False if another process is at it."""
        lacking, shown = self._lacking(part), 0
        if lacking:
            with _claim(claims, part, wait) as is_own:
                if not is_own:
                    return False
                self._folder.refresh()
                lacking = self._lacking(lacking)
                shown = self._write(lacking)
        self._tally.found += len(part) - len(lacking)
        self._progress(len(numbers) - shown)
        return True

    def _lacking(self, part: _Part) -> _Part:
        distinct = {each.key: (number, each) for number, each in reversed(part)}
        return [it for it in reversed(distinct.values()) if not self._folder.has(it[1])]

    def _write(self, part: _Part) -> int:
        """Returns the samples of which it has told the progress."""
        number_of = {query: number for number, query in part}
        outcomes: dict[TeacherQuery, Outcome] = {}
        shown: set[int] = set()

        def deliver(query: TeacherQuery, outcome: Outcome) -> None:
            outcomes[query] = outcome
            self._progress(number_of[query] not in shown)
            shown.add(number_of[query])

        jobs = [Job(query, deliver) for _, query in part]
        self._source.run(self._readable(jobs), stopping=lambda: False)
        sequences = []
        for number, query in part:
            if isinstance(states := outcomes[query](), str):
                self._tally.fail(number, states)
            else:
                sequences.append((query, states))
        if sequences:
            self._folder.add(sequences)
            self._tally.written += len(sequences)
        return len(shown)

    def _readable(self, jobs: Sequence[Job]) -> list[Job]:
        """Fails the others, as a server would."""
        spec, readable = self._source.spec, []
        for job in jobs:
            tokens = job.query.tokens
            if spec.max_length and len(tokens) > spec.max_length:
                job.settle(f"it has {len(tokens)} tokens, but the teacher takes {spec.max_length}")
            elif len(bad := tokens[(tokens < 0) | (tokens >= spec.input_vocab)]):
                job.settle(
                    f"it has the token id {bad[0]}, outside the teacher's {spec.input_vocab}"
                )
            else:
                readable.append(job)
        return readable
