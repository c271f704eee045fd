"""Ranks, and weights that FSDP2 has sharded, which are DTensors. Other tensors are passed on."""

from typing import Any

import torch
import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()  # Some builds lack the second function.


def is_sharded(tensor: torch.Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")  # DTensor's module is slow to import.


def gathered(tensor: Any) -> Any:
    """The whole tensor. A collective over its mesh."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> Any:
        ctx.parameter = parameter
        ctx.set_materialize_grads(False)  # None comes if the gradient went to an accumulator.
        return gathered(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return averaged(gradient, ctx.parameter)


def whole(tensor: torch.Tensor | None) -> Any:
    """As gathered, and its gradient goes back as averaged."""
    return _Gather.apply(tensor) if is_sharded(tensor) else tensor  # type: ignore[no-untyped-call]


def averaged(gradient: torch.Tensor | None, parameter: Any) -> torch.Tensor | None:
    """This rank's shard of the mean of the ranks' whole gradients. A collective over the mesh."""
    if gradient is None or not is_sharded(parameter):
        return gradient
    from torch.distributed.tensor import Partial

    return _shard(gradient / parameter.device_mesh.size(), Partial(), parameter)


def own_shard(gradient: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a gradient that is the same in all ranks."""
    if not is_sharded(parameter):
        return gradient
    from torch.distributed.tensor import Replicate

    return _shard(gradient, Replicate(), parameter)


def _shard(local: torch.Tensor, placement: Any, parameter: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    mesh = parameter.device_mesh
    spread = DTensor.from_local(local, mesh, [placement] * mesh.ndim)
    return spread.redistribute(mesh, parameter.placements)
