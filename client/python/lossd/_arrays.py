"""Moves the caller's arrays to host memory, and results back into arrays of the same kind."""

import sys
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
        from lossd._torch_arrays import TorchKind

        return TorchKind(array.device)
    return Kind()
