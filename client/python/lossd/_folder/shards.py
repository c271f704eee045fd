"""A file of sequences and their states, and the index that finds a sequence among such files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lossd._base.kind import Host
from lossd._base.query import TeacherQuery
from lossd._folder import files
from lossd._folder.files import File, checksum

PATTERN = "states-*.safetensors"


class Entry(NamedTuple):
    """A row of a shard's tensor `sequences`."""

    key: int
    """The checksum of its tokens."""
    first_token: int
    tokens: int
    first_bound: int
    bounds: int
    first_row: int
    query_checksum: int
    """Of its tokens and then its bounds."""
    states_checksum: int


def write(folder: Path, teacher: bytes, sequences: Sequence[tuple[TeacherQuery, Host]]) -> Path:
    """Its name follows from its contents, so the same work done twice makes one file."""
    entries, token, bound, row = [], 0, 0, 0
    for it, states in sequences:
        places = (token, len(it), bound, len(it.bounds), row)
        entries.append(
            Entry(checksum(it.tokens), *places, checksum(it.tokens, it.bounds), checksum(states))
        )
        token, bound, row = token + len(it), bound + len(it.bounds), row + it.rows
    tensors = {
        "sequences": np.array(entries, np.int64),
        "token_ids": np.concatenate([query.tokens for query, _ in sequences]),
        "scored": np.concatenate([query.bounds for query, _ in sequences]),
        "states": np.concatenate([states for _, states in sequences]),
    }
    path = folder / PATTERN.replace("*", f"{checksum(tensors['sequences']) % 2**64:016x}")
    files.write(path, tensors, {"teacher": teacher.hex()})
    return path


def read_query(shard: File, entry: Entry) -> TeacherQuery:
    tokens, bounds = np.empty(entry.tokens, np.int32), np.empty(entry.bounds, np.int32)
    with shard.opened() as file:
        shard.read_into(file, "token_ids", entry.first_token, tokens)
        shard.read_into(file, "scored", entry.first_bound, bounds)
    if checksum(tokens, bounds) != entry.query_checksum:
        raise shard.damaged("a sequence's tokens have been altered")
    return TeacherQuery.of(tokens, bounds)


def read_states(shard: File, entry: Entry, room: Host) -> Host:
    with shard.opened() as file:
        shard.read_into(file, "states", entry.first_row, room)
    if checksum(room) != entry.states_checksum:
        raise shard.damaged("a sequence's states have been altered")
    return room


class Index:
    """Takes 72 bytes for each sequence. One thread may add while others find."""

    def __init__(self) -> None:
        self._shards: list[File] = []
        # Each is [columns, sequences], sorted by key, and over twice as long as the next.
        self._runs: list[Host] = []

    def __len__(self) -> int:
        return sum(run.shape[1] for run in self._runs)

    def add(self, shard: File) -> None:
        entries, runs = shard.tensor("sequences").T, list(self._runs)
        run = np.vstack([entries, np.full(entries.shape[1], len(self._shards))])
        while runs and runs[-1].shape[1] <= 2 * run.shape[1]:
            run = np.hstack([runs.pop(), run])
        self._shards.append(shard)
        self._runs = [*runs, run.take(run[0].argsort(kind="stable"), axis=1)]

    def find(self, tokens: Host) -> Iterator[tuple[File, Entry]]:
        """Those whose tokens have the same checksum."""
        key = checksum(tokens)
        for run in self._runs:
            for at in range(run[0].searchsorted(key), run[0].searchsorted(key, "right")):
                *entry, shard = run[:, at].tolist()
                yield self._shards[shard], Entry(*entry)
