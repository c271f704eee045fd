"""Calls lossd::operators on PyTorch's tensors, through bridge.cc."""

import ctypes
import functools
import shutil
from collections.abc import Callable

import torch

BRIDGE = "lossd-operators.so"
DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
REDUCTIONS = {"none": 0, "sum": 1, "batchmean": 2, "mean": 3}

Value = torch.Tensor | float | str | None


class _Argument(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("number", ctypes.c_double),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


@functools.cache
def _bridge() -> ctypes.CDLL:
    if (path := shutil.which(BRIDGE)) is None:
        raise FileNotFoundError(f"{BRIDGE} is not on the PATH; `./run python` builds it")
    bridge = ctypes.CDLL(path)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    bridge.lossd_call.argtypes = (ctypes.c_char_p, pointer, integer, ctypes.c_bool, pointer)
    bridge.lossd_call.restype = ctypes.c_char_p
    bridge.lossd_dyt_workspace_size.argtypes = (integer, integer)
    bridge.lossd_dyt_workspace_size.restype = integer
    return bridge


def _pack(name: str, value: torch.Tensor | float | str) -> _Argument:
    if isinstance(value, torch.Tensor):
        dtype, layout = DTYPES.get(value.dtype, 0), (tuple(value.shape), value.stride())
        return _Argument(name.encode(), 0, value.data_ptr(), dtype, value.ndim, *layout)
    return _Argument(name.encode(), REDUCTIONS[value] if isinstance(value, str) else value, rank=-1)


def bind(operator: str, /, **values: Value) -> Callable[[], None]:
    """The call, on the current stream. Keywords are the fields of the operator's C++ arguments."""
    packed = [_pack(name, value) for name, value in values.items() if value is not None]
    arguments = (_Argument * len(packed))(*packed)
    is_cuda = any(isinstance(value, torch.Tensor) and value.is_cuda for value in values.values())
    stream = torch.cuda.current_stream().cuda_stream if is_cuda else None

    def run(_keep_alive: object = values) -> None:
        error = _bridge().lossd_call(operator.encode(), arguments, len(packed), is_cuda, stream)
        if error is not None:
            raise ValueError(error.decode())

    return run


def call(operator: str, /, **values: Value) -> None:
    bind(operator, **values)()


def loss_outputs(rows: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Room for an array of RowLoss and for LossTotals."""
    return {
        "per_row": torch.full((rows, 3), torch.nan, device=device),
        "totals": torch.full((6,), torch.nan, dtype=torch.float64, device=device),
    }


def dyt_workspace(rows: int, hidden: int, device: torch.device) -> torch.Tensor:
    return torch.full((_bridge().lossd_dyt_workspace_size(rows, hidden),), torch.nan, device=device)
