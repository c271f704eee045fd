"""A teacher's head, and the states of the sequences that it has read."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lossd._base.arrays import NUMPY_DTYPES, Host, Kind, to_host
from lossd._base.log import logger
from lossd._base.query import TeacherQuery
from lossd._base.threads import spawn
from lossd._folder import files, shards
from lossd._folder.files import Damaged, File
from lossd.errors import FailedPrecondition, NotFound, Unavailable
from lossd.head import BorrowedHead
from lossd.v1 import head_pb2, teacher_pb2, tensor_pb2

log = logger("lossd.states")

SHARD_TOKENS = 32768
"""How many a teacher reads for a shard, by default."""

_HEAD = "head.safetensors"
_ABANDONED_SECONDS = 3600
_READERS, _LEAST_BYTES_FOR_A_READER = 8, 4 << 20


def is_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, _HEAD))


def _open_head(folder: Path) -> File:
    if not is_folder(folder):
        raise NotFound(f"{folder} has no {_HEAD}; lossd precompute writes a folder of states")
    if "weight" not in (head := File(folder / _HEAD)).fields["tensors"]:
        raise head.damaged("it holds no head")
    return head


def name_in(folder: Path) -> str:
    """The name of the teacher whose states it holds."""
    return str(_open_head(folder).fields["name"])


@contextlib.contextmanager
def explaining_a_folder(name: str) -> Iterator[None]:
    """Around asking a server for a teacher, whose name may have been meant as a path."""
    try:
        yield
    except (NotFound, Unavailable) as error:
        if not is_folder(name):
            raise
        raise type(error)(
            f"{error}. To read the folder of that name with no server, pass it as a pathlib.Path"
        ) from None


class Folder:
    """Any number of processes may read it and add to it at once. Thread-safe."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._head = _open_head(self.path)
        fields = self._head.fields
        self.spec = teacher_pb2.TeacherSpec(
            name=fields["name"],
            version=bytes.fromhex(fields["teacher"]),
            tokenizer=bytes.fromhex(fields["tokenizer"]),
            input_vocab=fields["input_vocab"],
            max_length=fields["max_length"],
        )
        self._dtype, (self._vocab, self._hidden), _ = fields["tensors"]["weight"]
        self._index, self._lock = shards.Index(), threading.Lock()
        self._indexed: set[str] = set()
        self._faults: dict[str, str] = {}  # Of the files that are not served, by their names.
        self.refresh()

    @staticmethod
    def for_adding(
        path: str | os.PathLike[str], spec: teacher_pb2.TeacherSpec, head: BorrowedHead
    ) -> Folder:
        """Makes it if need be. FailedPrecondition if it is another teacher's."""
        check_writable(path)
        if not is_folder(path):
            _write_head(Path(path, _HEAD), spec, head)
        folder = Folder(path)
        if folder.spec.version != spec.version:
            raise FailedPrecondition(
                f"{folder.path} holds the states of {folder.spec.name!r}, version "
                f"{folder.spec.version.hex()}, and this teacher is version {spec.version.hex()}; "
                "give the same model, dtype and engine, or another folder"
            )
        folder.read_head(Kind())
        folder._remove_abandoned()
        return folder

    def __len__(self) -> int:
        return len(self._index)

    @property
    def info(self) -> teacher_pb2.TeacherInfo:
        """As a server would describe it."""
        fields, dtype = self._head.fields, f"D_TYPE_{self._dtype.upper()}"
        head = head_pb2.HeadSpec(
            ref=head_pb2.HeadRef(name=self.spec.name, version=self.spec.version),
            weight=tensor_pb2.TensorSpec(dtype=dtype, shape=(self._vocab, self._hidden)),
            has_bias="bias" in fields["tensors"],
            logit_scale=fields["logit_scale"],
            softcap=fields["softcap"],
        )
        return teacher_pb2.TeacherInfo(spec=self.spec, head=head, readable=True)

    def refresh(self) -> None:
        """Takes in the shards that have appeared. A bad one is passed over, with a warning."""
        with self._lock:
            known, self._faults = self._faults, {}
            for name in set(fnmatch.filter(os.listdir(self.path), shards.PATTERN)) - self._indexed:
                try:
                    self._take_in(name)
                except Damaged as fault:
                    self._faults[name] = str(fault)
                    if known.get(name) != str(fault):
                        log.warning("%s", fault)

    def _take_in(self, name: str) -> None:
        shard = File(self.path / name)
        if "states" not in shard.fields["tensors"]:
            raise shard.damaged("it holds no states")
        if shard.fields["teacher"] != self.spec.version.hex():
            raise Damaged(f"{shard.path} is another teacher's, version {shard.fields['teacher']}")
        self._index.add(shard)
        self._indexed.add(name)

    def add(self, sequences: Sequence[tuple[TeacherQuery, Host]]) -> None:
        """Writes their states as one new shard."""
        path = shards.write(self.path, self.spec.version, sequences)
        with self._lock:
            self._take_in(path.name)

    def has(self, query: TeacherQuery) -> bool:
        """It does not read the states, nor look for new shards."""
        return any(self._holders(query, []))

    def read(self, query: TeacherQuery, room: Host | None = None) -> Host:
        """NotFound, with what is known of the cause, unless a shard has them intact."""
        if room is None:
            room = np.empty((query.rows, self._hidden), NUMPY_DTYPES[self._dtype])
        faults: list[str] = []
        for shard, entry, stored in self._holders(query, faults):
            try:
                if stored.rows == query.rows:
                    return shards.read_states(shard, entry, room)
                more = np.empty((stored.rows, self._hidden), room.dtype)
                room[:] = shards.read_states(shard, entry, more)[query.scored[stored.scored]]
                return room
            except Damaged as fault:
                faults.insert(0, str(fault))
        causes = [*faults, *self._faults.values()] or [
            "lossd precompute must be given the same data, tokenizer, maximum length and prompts "
            "as the trainer"
        ]
        raise NotFound(
            f"{self.path} lacks the states of a sequence of {len(query)} tokens: {causes[0]}"
        )

    def _holders(
        self, query: TeacherQuery, faults: list[str]
    ) -> Iterator[tuple[File, shards.Entry, TeacherQuery]]:
        """The stored sequences that have the query's states. `faults` gets why others do not."""
        for shard, entry in self._index.find(query.tokens):
            try:
                stored = shards.read_query(shard, entry)
            except Damaged as fault:
                faults.insert(0, str(fault))
                continue
            if not np.array_equal(stored.tokens, query.tokens):
                continue
            if stored.scored[query.scored].all():
                yield shard, entry, stored
            else:
                faults.append(
                    f"it has those of {stored.rows} scored tokens, and others are asked for; score "
                    "the same ones, or run lossd precompute with --all-tokens"
                )

    def read_head(self, kind: Kind) -> BorrowedHead:
        fields = self._head.fields
        weight = kind.from_host(self._head.tensor("weight"))
        bias = kind.from_host(self._head.tensor("bias")) if "bias" in fields["tensors"] else None
        return BorrowedHead(weight, bias, fields["logit_scale"], fields["softcap"])

    def read_states(self, queries: Sequence[TeacherQuery], room: Host) -> None:
        """End to end, from several threads if they are many."""
        ends = np.cumsum([each.rows for each in queries])
        pairs = zip(queries, np.split(room, ends[:-1]), strict=True)
        waiting = iter(list(pairs))

        def read() -> None:
            for query, part in waiting:
                try:
                    self.read(query, part)
                except NotFound:  # Another process may have added it since.
                    self.refresh()
                    self.read(query, part)

        readers = min(_READERS, len(queries), room.nbytes // _LEAST_BYTES_FOR_A_READER)
        others = [spawn(read) for _ in range(readers - 1)]
        read()
        for other in others:
            other.result()

    def has_changed(self) -> bool:
        return False

    def _remove_abandoned(self) -> None:
        """Deletes the unfinished files of processes that were killed."""
        for path in self.path.glob(f"{files.UNFINISHED}*"):
            try:
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
            except OSError:  # Another process has finished it, or removed it.
                pass


def check_writable(path: str | os.PathLike[str]) -> None:
    """Makes the directory if need be, and raises unless a file can be written in it."""
    with files.writing(Path(path)):
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path, prefix=files.UNFINISHED).close()


def _write_head(path: Path, spec: teacher_pb2.TeacherSpec, head: BorrowedHead) -> None:
    tensors = {"weight": to_host(head.weight)}
    if head.bias is not None:
        tensors["bias"] = to_host(head.bias).astype(np.float32)
    fields = {
        "name": spec.name,
        "teacher": spec.version.hex(),
        "tokenizer": spec.tokenizer.hex(),
        "input_vocab": spec.input_vocab,
        "max_length": spec.max_length or None,
        "logit_scale": head.logit_scale,
        "softcap": head.softcap,
    }
    files.write(path, tensors, fields)
