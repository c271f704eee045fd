"""One file of a folder: safetensors, with a format version and checksums in its metadata."""

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lossd import _core, errors
from lossd._base.kind import NUMPY_DTYPES, Host

FORMAT = "1"
UNFINISHED = ".unfinished-"

_MOST_HEADER_BYTES = 1 << 20
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": NUMPY_DTYPES["bfloat16"],
    "F16": NUMPY_DTYPES["float16"],
    "F32": NUMPY_DTYPES["float32"],
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}


class Damaged(errors.FailedPrecondition):
    """A file that must not be served."""


def _bytes_of(array: Host) -> Host:
    return array.reshape(-1).view(np.uint8)


def checksum(*arrays: Host) -> int:
    """The first 8 bytes of the XXH3-128 of their bytes, end to end, as a signed integer."""
    parts = [_bytes_of(np.ascontiguousarray(array)) for array in arrays]
    digest = _core.checksum(parts[0] if len(parts) == 1 else np.concatenate(parts))
    return int.from_bytes(digest[:8], signed=True)


def _checksum_of_text(text: str) -> str:
    return str(checksum(np.frombuffer(text.encode(), np.uint8)))


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns an OSError into the lossd error that says what is wrong with the disk."""
    try:
        yield
    except OSError as error:
        reason = f"cannot write to the folder {folder}: {error.strerror}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise errors.ResourceExhausted(
                f"{reason}. What it holds is whole; make room, and run the same command again"
            ) from None
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise errors.PermissionDenied(reason) from None
        raise errors.FailedPrecondition(reason) from None


def write(path: Path, tensors: Mapping[str, Host], fields: Mapping[str, Any]) -> None:
    """The file appears whole or not at all. A tensor named states has checksums of its own."""
    from safetensors.numpy import save  # A reader needs no more than lossd does.

    dense = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    described = {
        name: [array.dtype.name, array.shape, None if name == "states" else checksum(array)]
        for name, array in dense.items()
    }
    text = json.dumps({**fields, "tensors": described}, sort_keys=True)
    metadata = {"lossd_format": FORMAT, "lossd": text, "lossd_checksum": _checksum_of_text(text)}
    unfinished = path.with_name(UNFINISHED + secrets.token_hex(8))
    with writing(path.parent):
        try:
            with unfinished.open("xb") as file:
                file.write(save(dense, metadata))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            raise


class File:
    """Reads into the caller's memory. safetensors' own reader would hold the GIL while it copies,
    and its mapping would end the process if the file were cut short meanwhile."""

    def __init__(self, path: Path) -> None:
        """Damaged unless its header is as it was written, and its size agrees."""
        self.path = path
        with self.opened() as file:
            try:
                self.fields, self._starts = self._read_header(file)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise self.damaged("its header is not that of lossd's states") from None

    def damaged(self, how: str) -> Damaged:
        return Damaged(f"{self.path} is damaged: {how}; delete it, and run lossd precompute again")

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb", buffering=0) as file:
                yield file
        except OSError as error:
            raise Damaged(f"cannot read {self.path}: {error.strerror}") from None

    def _read_header(self, file: BinaryIO) -> tuple[dict[str, Any], dict[str, int]]:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, _MOST_HEADER_BYTES)))
        metadata = header.pop("__metadata__")
        if metadata["lossd_format"] != FORMAT:
            raise Damaged(
                f"{self.path} has the format {metadata['lossd_format']!r}, but this release of "
                f"lossd reads {FORMAT!r}"
            )
        fields = json.loads(metadata["lossd"])
        found = {name: [_DTYPES[it["dtype"]].name, it["shape"]] for name, it in header.items()}
        written = {name: it[:2] for name, it in fields["tensors"].items()}
        if metadata["lossd_checksum"] != _checksum_of_text(metadata["lossd"]) or found != written:
            raise self.damaged("its header has been altered")
        end, starts = 8 + size, {}
        for name, it in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            starts[name] = end
            end += int(np.prod(it["shape"])) * _DTYPES[it["dtype"]].itemsize
            if it["data_offsets"] != [starts[name] - 8 - size, end - 8 - size]:
                raise self.damaged("its header has been altered")
        if (actual := os.fstat(file.fileno()).st_size) != end:
            raise self.damaged(f"it has {actual} of its {end} bytes")
        return fields, starts

    def read_into(self, file: BinaryIO, name: str, first_row: int, room: Host) -> Host:
        """Rows of a tensor, unchecked. `room` has no gaps, and is returned."""
        row_bytes = int(np.prod(room.shape[1:])) * room.itemsize
        file.seek(self._starts[name] + first_row * row_bytes)
        left = memoryview(_bytes_of(room))
        while left:
            if not (count := file.readinto(left)):  # type: ignore[attr-defined]
                raise self.damaged("it has been cut short")
            left = left[count:]
        return room

    def tensor(self, name: str) -> Host:
        """Whole, and checked."""
        dtype, shape, expected = self.fields["tensors"][name]
        with self.opened() as file:
            array = self.read_into(file, name, 0, np.empty(shape, NUMPY_DTYPES.get(dtype, dtype)))
        if checksum(array) != expected:
            raise self.damaged(f"its {name} has been altered")
        return array
