"""PyTorch's tensors, on any device. Imported only once a caller has passed one."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from lossd import _core
from lossd._base.kind import NUMPY_DTYPES, Array, Host, Kind, dtype_name
from lossd.errors import InvalidArgument


def check_allocated(tensor: torch.Tensor) -> torch.Tensor:
    """Reading one whose storage has been freed would end the process."""
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0:
        raise InvalidArgument(
            f"a tensor of shape {tuple(tensor.shape)} has no memory. FSDP frees a weight "
            "outside its unit's forward pass: leave the head in the root unit, and call lossd there"
        )
    return tensor


def _numpy_view(tensor: torch.Tensor) -> Host:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
    return tensor.numpy()


def _torch_view(host: Host) -> torch.Tensor:
    if dtype_name(host.dtype) == "bfloat16":
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)


class TorchKind(Kind):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned = device.type == "cuda"

    @functools.cached_property
    def on_gpu(self) -> bool:  # type: ignore[override]
        return self._pinned and not torch.version.hip and _core.can_use_gpu(self._device.index)

    @functools.cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def adopt(self, array: Array) -> Array:
        return check_allocated(array.detach())

    def to_host(self, array: Array) -> Host:
        return _numpy_view(array.detach().cpu())

    def on_host(self, array: Array) -> Array:
        return array.cpu()

    def copy(self, array: Array) -> Array:
        return array.clone()

    def staging(self, shape: tuple[int, ...], dtype: str) -> Host:
        if not self._pinned:
            return super().staging(shape, dtype)
        return _numpy_view(torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True))

    def from_host(self, host: Host) -> Array:
        return _torch_view(host).to(self._device)

    def fetch(self, arrays: Sequence[Array]) -> list[Host]:
        flat = [each.detach().reshape(-1) for each in arrays]
        if self._pinned and len(flat) > 1:
            sizes = [len(each) for each in flat]
            flat = list(torch.cat([each.double() for each in flat]).cpu().split(sizes))
        return [_numpy_view(each.cpu()) for each in flat]

    def join(self, hosts: Sequence[Host]) -> Array:
        if not self._pinned:
            return super().join(hosts)
        with torch.cuda.stream(self._side):
            shape = (sum(map(len, hosts)), *hosts[0].shape[1:])
            joined = self.empty(shape, dtype_name(hosts[0].dtype))
            for part, host in zip(joined.split(list(map(len, hosts))), hosts, strict=True):
                part.copy_(_torch_view(host))  # It returns once it has been made.
        joined.record_stream(torch.cuda.current_stream(self._device))
        return joined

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
        return torch.to_dlpack(check_allocated(array))  # type: ignore[attr-defined]

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device.index) if self._pinned else 0

    def side_stream(self) -> int:
        if not self._pinned:
            return 0
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        return int(self._side.cuda_stream)
