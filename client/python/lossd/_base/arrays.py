"""The caller's arrays, of whatever library and on whatever device."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from lossd._base.kind import NUMPY_DTYPES, Array, Host, Kind, dtype_name, float_dtype

__all__ = ["NUMPY_DTYPES", "Array", "Host", "Kind", "dtype_name", "float_dtype"]

NUMPY = Kind()


def kind_of(array: Array) -> Kind:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _torch_kind(array.device)
    return NUMPY


@functools.cache
def _torch_kind(device: Any) -> Kind:
    from lossd._base.torch_kind import TorchKind

    return TorchKind(device)


def adopted(array: Array, dtype: object = None) -> Array:
    """With a shape and a dtype, and cast to `dtype` if one is given."""
    kind = kind_of(array)
    array = kind.adopt(array)
    return array if dtype is None else kind.cast(array, float_dtype("dtype", dtype))


def to_host(array: Array) -> Host:
    return kind_of(array).to_host(array)


def to_hosts(kind: Kind, arrays: Sequence[Array]) -> list[Host]:
    """Small arrays of any kind, flattened. It waits for this kind's device at most once."""
    own = [kind_of(array) is kind for array in arrays]
    fetched = iter(kind.fetch([array for array, is_ in zip(arrays, own, strict=True) if is_]))
    return [
        next(fetched) if is_ else to_host(array).reshape(-1)
        for array, is_ in zip(arrays, own, strict=True)
    ]
