"""The caller's arrays: moved to host memory for a server, or lent to the engine where they lie."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

from lossd._threads import run_all
from lossd.errors import InvalidArgument
from lossd.v1 import tensor_pb2

Array: TypeAlias = Any
"""A torch tensor, or anything that numpy.asarray takes."""

Host: TypeAlias = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}

_HASH_BLOCK_BYTES = 128 << 20


def dtype_name(dtype: Any) -> str:
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def float_dtype(what: str, dtype: Any) -> str:
    """The name of a dtype that lossd computes in."""
    name = dtype_name(dtype)
    if name not in NUMPY_DTYPES:
        raise InvalidArgument(f"{what} is {name}, but must be bfloat16, float16 or float32")
    return name


def wire_dtype(dtype: Any) -> tensor_pb2.DType:
    code: tensor_pb2.DType = getattr(tensor_pb2, f"D_TYPE_{dtype_name(dtype).upper()}")
    return code


def as_bytes(host: Host) -> NDArray[np.uint8]:
    return host.reshape(-1).view(np.uint8)


class Kind:
    """numpy's arrays. Subclasses handle other libraries and devices."""

    def adopt(self, array: Array) -> Array:
        """The array, with a shape and a dtype, and without a copy."""
        return np.asarray(array)

    def to_host(self, array: Array, dtype: str | None = None, rows: Host | None = None) -> Host:
        """A contiguous numpy array. `rows` selects from the array's leading axes, flattened."""
        host = np.asarray(array)
        if rows is not None:
            host = host.reshape(-1, host.shape[-1])[rows]
        return np.asarray(host, NUMPY_DTYPES[dtype] if dtype else None, order="C")

    def staging(self, shape: tuple[int, ...], dtype: str) -> Host:
        """Memory for a result to arrive in."""
        return np.empty(shape, NUMPY_DTYPES[dtype])

    def from_host(self, host: Host) -> Array:
        return host

    def scatter(self, host: Host, rows: Host, total_rows: int) -> Array:
        """An array of zeros with `host` in those rows."""
        whole = np.zeros((total_rows, host.shape[1]), host.dtype)
        whole[rows] = host
        return self.from_host(whole)

    def to_hosts(self, arrays: Sequence[Array]) -> list[Host]:
        """Small arrays of any kind, flattened. It waits for this kind's device at most once."""
        return [kind_of(array).to_host(array).reshape(-1) for array in arrays]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """On this kind's device, from its allocator."""
        return np.empty(shape, NUMPY_DTYPES.get(dtype, dtype))

    def cast(self, array: Array, dtype: str) -> Array:
        """The array itself, if it has that dtype."""
        return array.astype(NUMPY_DTYPES.get(dtype, dtype), copy=False)

    def dense(self, array: Array) -> Array:
        """The array itself, if it has no gaps."""
        return np.require(array, requirements=("C", "A"))

    def as_rows(self, array: Array) -> Array:
        """[rows..., width] as [rows, width], with a copy only if no row stride describes that."""
        shape = array.shape
        rows = array if len(shape) == 2 else array.reshape(math.prod(shape[:-1]), shape[-1])
        apart, within = self.strides(rows)
        return rows if within == 1 and apart >= shape[-1] else self.dense(rows)

    def strides(self, array: Array) -> Sequence[int]:
        """In elements, and 0 where they are not whole ones."""
        return [step // array.itemsize * array.flags.aligned for step in array.strides]

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def export(self, array: Array) -> object:
        """For one use by the binding."""
        return array.view(np.uint16) if array.dtype == NUMPY_DTYPES["bfloat16"] else array

    def stream(self) -> int:
        """The one that this thread's work goes to."""
        return 0

    def digest(self, array: Array) -> bytes:
        """Bytes that change when the array's contents do."""
        data = as_bytes(self.to_host(array))
        blocks = [
            data[at : at + _HASH_BLOCK_BYTES] for at in range(0, len(data), _HASH_BLOCK_BYTES)
        ]
        return b"".join(run_all(lambda block: xxhash.xxh3_128_digest(block.data), blocks))


def kind_of(array: Array) -> Kind:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _torch_kind(array.device)
    return Kind()


@functools.cache
def _torch_kind(device: Any) -> Kind:
    from lossd._torch_arrays import TorchKind

    return TorchKind(device)
