"""numpy's arrays, and what other libraries' must offer."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lossd.errors import InvalidArgument

Array: TypeAlias = Any
"""A torch tensor, or anything that numpy.asarray takes."""

Host: TypeAlias = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def dtype_name(dtype: Any) -> str:
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def float_dtype(what: str, dtype: Any) -> str:
    """The name of a dtype that lossd computes in."""
    name = dtype_name(dtype)
    if name not in NUMPY_DTYPES:
        raise InvalidArgument(f"{what} is {name}, but must be bfloat16, float16 or float32")
    return name


class Kind:
    """numpy's arrays. Subclasses handle other libraries and devices."""

    on_gpu = False
    """Whether the binding can copy and hash its arrays where they lie, on a GPU."""

    def adopt(self, array: Array) -> Array:
        """The array, with a shape and a dtype, and without a copy."""
        return np.asarray(array)

    def to_host(self, array: Array) -> Host:
        """A numpy array, which is the same memory if that is the host's."""
        return np.asarray(array)

    def on_host(self, array: Array) -> Array:
        """The array itself, if the binding can read it."""
        return array

    def copy(self, array: Array) -> Array:
        return array.copy()

    def staging(self, shape: tuple[int, ...], dtype: str) -> Host:
        """Host memory from or to which this kind's device copies fastest."""
        return np.empty(shape, NUMPY_DTYPES[dtype])

    def from_host(self, host: Host) -> Array:
        return host

    def fetch(self, arrays: Sequence[Array]) -> list[Host]:
        """Small arrays of this kind, flattened. It waits for the device at most once."""
        return [self.to_host(array).reshape(-1) for array in arrays]

    def join(self, hosts: Sequence[Host]) -> Array:
        """End to end, on this kind's device. It does not wait for the work that is queued there."""
        return self.from_host(np.concatenate(hosts))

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

    def side_stream(self) -> int:
        """One whose work begins after what that has been given so far, and holds up no more."""
        return 0
