"""PyTorch's tensors, on any device. Imported only once a caller has passed one."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from lossd._arrays import NUMPY_DTYPES, Array, Host, Kind, dtype_name

_HASH_WIDTH = 8192
_HASH_MIN_ROWS = 32  # torch._int_mm needs more than 16.


def _numpy_view(tensor: torch.Tensor) -> Host:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
    return tensor.numpy()


@functools.cache
def _hash_matrix(device: torch.device) -> torch.Tensor:
    """[_HASH_WIDTH, 16] random bytes, the same in every process."""
    values = np.random.RandomState(0).randint(-128, 128, (16, _HASH_WIDTH)).astype(np.int8)
    return torch.from_numpy(values).to(device).T


class TorchKind(Kind):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned = device.type == "cuda"

    def adopt(self, array: Array) -> Array:
        return array.detach()

    def to_host(self, array: Array, dtype: str | None = None, rows: Host | None = None) -> Host:
        tensor: torch.Tensor = array.detach()
        if rows is not None:
            tensor = tensor.flatten(0, -2).index_select(0, torch.from_numpy(rows).to(self._device))
        if dtype is not None:
            tensor = tensor.to(getattr(torch, dtype))
        if self._pinned:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        return _numpy_view(tensor.cpu().contiguous())

    def staging(self, shape: tuple[int, ...], dtype: str) -> Host:
        if not self._pinned:
            return super().staging(shape, dtype)
        return _numpy_view(torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True))

    def from_host(self, host: Host) -> Array:
        if dtype_name(host.dtype) == "bfloat16":
            return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16).to(self._device)
        return torch.from_numpy(host).to(self._device)

    def scatter(self, host: Host, rows: Host, total_rows: int) -> Array:
        live = self.from_host(host)
        return live.new_zeros(total_rows, host.shape[1]).index_copy_(0, self.from_host(rows), live)

    def to_hosts(self, arrays: Sequence[Array]) -> list[Host]:
        there = [isinstance(each, torch.Tensor) and each.device == self._device for each in arrays]
        joined = [each.detach().reshape(-1) for each, is_ in zip(arrays, there, strict=True) if is_]
        if self._pinned and len(joined) > 1:
            sizes = [len(each) for each in joined]
            joined = list(torch.cat([each.double() for each in joined]).cpu().split(sizes))
        fetched = (_numpy_view(each.cpu()) for each in joined)
        return [
            next(fetched) if is_ else Kind().to_hosts([each])[0]
            for each, is_ in zip(arrays, there, strict=True)
        ]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = getattr(torch, dtype)
        return array if array.dtype == wanted else array.to(wanted)

    def dense(self, array: Array) -> Array:
        return array.contiguous()

    def strides(self, array: Array) -> Sequence[int]:
        strides: Sequence[int] = array.stride()
        return strides

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def export(self, array: Array) -> object:
        return torch.to_dlpack(array)  # type: ignore[attr-defined]

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index) if self._pinned else 0

    def digest(self, array: Array) -> bytes:
        """On a GPU, reads the tensor once where it lies.

        An exact integer product with a random matrix shrinks each 8192 bytes to 16 sums. Each sum
        misses a change with probability at most 2^-8, so all of them do with 2^-128.
        """
        if not self._pinned:
            return super().digest(array)
        # Gives a new thread its CUDA context, without which PyTorch warns before it calls cuBLAS.
        torch.cuda.current_stream(self._device).query()
        data = array.detach().contiguous().view(-1).view(torch.int8)
        if data.data_ptr() % 16:  # A view into a flat parameter; the product needs alignment.
            data = data.clone()
        parts = []
        while (rows := len(data) // (_HASH_WIDTH * _HASH_MIN_ROWS) * _HASH_MIN_ROWS) > 0:
            body, tail = data.split([rows * _HASH_WIDTH, len(data) - rows * _HASH_WIDTH])
            parts.append(tail)
            sums = torch._int_mm(body.view(rows, _HASH_WIDTH), _hash_matrix(self._device))
            data = sums.view(-1).view(torch.int8)
        return super().digest(torch.cat([*parts, data]))
