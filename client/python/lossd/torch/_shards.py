"""Weights that FSDP2 has sharded, which are DTensors. Other tensors are passed on as they are."""

from typing import Any

import torch


def is_sharded(tensor: torch.Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")  # DTensor's module is slow to import.


def gathered(tensor: Any) -> Any:
    """The whole tensor. A collective over its mesh."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def operand_dtype(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    """What a projection is computed in. FSDP2 keeps float32 shards, and casts as it gathers."""
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return hidden.dtype if is_sharded(weight) else weight.dtype


def divisor(parameter: torch.Tensor, ranks: int) -> float:
    """What the sum of the ranks' gradients is divided by. FSDP2 has no public way to ask."""
    if is_sharded(parameter):
        from torch.distributed._composable_state import _module_state_mapping

        for state in (reference() for reference in _module_state_mapping.values()):
            only = getattr(state, "__dict__", {}).get("_fsdp_param_group")  # In older versions.
            for group in filter(None, getattr(state, "_fsdp_param_groups", [only])):
                factor: float | None = getattr(group, "gradient_divide_factor", None)
                if factor and any(it.sharded_param is parameter for it in group.fsdp_params):
                    return factor
    return ranks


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
    """Like `gathered`, but differentiable: the gradient goes back through `averaged`."""
    return _Gather.apply(tensor) if is_sharded(tensor) else tensor  # type: ignore[no-untyped-call]


def averaged(gradient: torch.Tensor | None, parameter: Any) -> torch.Tensor | None:
    """This rank's shard of the ranks' whole gradients, as FSDP2 reduces them. A collective."""
    if gradient is None or not is_sharded(parameter):
        return gradient
    from torch.distributed.tensor import Partial

    return _shard(gradient / divisor(parameter, parameter.device_mesh.size()), Partial(), parameter)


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
