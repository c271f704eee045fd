"""Sums a head's gradient in float32 over a step's micro-batches and ranks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lossd.accumulator import HeadGradient
from lossd.client import Client
from lossd.errors import FailedPrecondition, InvalidArgument, StepLost
from lossd.head import BorrowedHead
from lossd.torch._device_sum import DeviceSum
from lossd.torch._next_weights import NextWeights, steps_any
from lossd.torch._ranks import Ranks
from lossd.torch._server_sum import ServerSum
from lossd.torch._server_sums import ServerSums
from lossd.torch._shards import divisor, is_sharded, own_shard

# A list, because torch.compile would compile again whenever a dictionary's keys changed.
_open: list[weakref.ref["HeadAccumulator"]] = []


def _add_to_grad(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if not parameter.is_leaf:
        parameter.backward(gradient)
        return
    # This runs the tensor's own hooks but not DDP's, which would count it as used in the next step.
    (gradient,) = torch.autograd.grad(parameter, parameter, gradient)
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _is_same(own: torch.Tensor | None, given: torch.Tensor) -> bool:
    """`own is given`, in a form that torch.compile checks again when it reuses a graph.

    It guards on ids, but cannot take the id of a tensor that the graph itself makes.
    """
    return (own is given or isinstance(given, torch.nn.Parameter)) and id(own) == id(given)


def _is_taken_in_backward(parameter: torch.Tensor) -> bool:
    """Whether something reduces or applies its gradient during the backward pass, from autograd.

    So do DeepSpeed, Megatron, FSDP version 1 and optimizers that step in a hook.
    """
    marks = ("_hp_mapping", "ds_id", "main_grad", "_fsdp_flattened")
    return any(hasattr(parameter, mark) for mark in marks) or _is_hooked(parameter)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hooked(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def _check_layer(layer: Any) -> None:
    own = (layer.weight, getattr(layer, "bias", None))
    others = [it for it in layer.parameters() if all(it is not each for each in own)]
    if hasattr(layer, "base_layer") or (own[0].is_leaf and any(it.requires_grad for it in others)):
        raise InvalidArgument(
            f"the head is a {type(layer).__name__} with adapters or other parameters, which a loss "
            "on its weight would ignore; lossd.transformers.apply trains those"
        )


def _before_step(
    reference: weakref.ref["HeadAccumulator"], optimizer: torch.optim.Optimizer, *_: object
) -> None:
    if (self := reference()) is not None and self._is_missed_by(optimizer):
        raise FailedPrecondition(
            "the optimizer would step without the head's gradient: call the HeadAccumulator's "
            "flush() before unscaling, clipping and the step"
        )


def _remove_hooks(unhook: Callable[[], object], next_weights: NextWeights) -> None:
    unhook()
    next_weights.close()


class HeadAccumulator:
    """While it is open, lossd's losses add this weight's gradient to a float32 sum, not to `.grad`.

    Call flush() after a step's last backward(), before unscaling, clipping or optimizer.step(); a
    step without it is refused. The gradient is then rounded once a step, not once a micro-batch.

    In process the sum is on the weight's device. Through a server it is there, so it crosses the
    network only once: behind the last backward pass, from the second step on, and the new weights
    go up behind the next forward pass. A step that a server loses is sent again.

    Under torch.distributed all ranks of `group` (default: all) must construct, flush and discard
    it together. A server sums, one rank for each server reads, and every rank gets the mean. Where
    DeepSpeed, FSDP version 1 or a hook takes gradients during the backward pass, it stands aside.

    In place of the weight and bias it takes the layer that has them. Use that form under FSDP2,
    which gives the layer other tensors during a forward pass.

    - The gradient travels early only if the step has as many loss calls as the one before, and the
      weights only if a `torch.optim.Optimizer` made them.
    - FSDP2's `set_gradient_divide_factor` is followed.
    - A compiled loss adds to the sum in every backward pass, even in one that asks for no weight's
      gradient, such as `autograd.grad(loss, hidden)`.
    - A layer with adapters is refused, because a loss on its weight would ignore them.
      `lossd.transformers.apply` trains such a head.
    """

    def __init__(
        self,
        weight: torch.Tensor | torch.nn.Module,
        bias: torch.Tensor | None = None,
        *,
        group: Any = None,
    ) -> None:
        self._layer: Any = None
        if isinstance(weight, torch.nn.Module):
            if bias is not None:
                raise InvalidArgument("HeadAccumulator takes a layer's bias from the layer")
            _check_layer(weight)
            self._layer = weight
            weight, bias = self._layer_parameters()
        self._parameters = (weight, bias)
        self._ranks = Ranks(group)
        self._on_servers = ServerSums(self._ranks)
        self._next_weights = NextWeights()
        self._flushing = False
        self._on_device = DeviceSum()
        hook = torch.compiler.disable(functools.partial(_before_step, weakref.ref(self)))
        unhook = register_optimizer_step_pre_hook(hook).remove
        self._unhook = weakref.finalize(self, _remove_hooks, unhook, self._next_weights)
        if (earlier := self._open_for(weight, None)) is not None:
            earlier._unregister()
        _open[:] = [*(each for each in _open if each() is not None), weakref.ref(self)]

    def __enter__(self) -> "HeadAccumulator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _open_for(weight: torch.Tensor, bias: torch.Tensor | None) -> "HeadAccumulator | None":
        for reference in _open:
            if (self := reference()) is None:
                continue
            own_weight, own_bias = (
                self._parameters if self._layer is None else self._layer_parameters()
            )
            if not _is_same(own_weight, weight):
                continue
            if _is_taken_in_backward(weight) or (self._layer is not None and not weight.is_leaf):
                return None
            if bias is not None and bias.requires_grad and not _is_same(own_bias, bias):
                raise InvalidArgument(
                    "this head has a trainable bias; give it to HeadAccumulator too"
                )
            return self
        return None

    @staticmethod
    def find_ticket(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """The ticket of the DeviceSum for this head's gradient; None if autograd is to take it."""
        self = HeadAccumulator._open_for(weight, bias)
        if self is None:
            return None
        self._check_not_flushing()
        return self._on_device.ticket

    @staticmethod
    def find(head: BorrowedHead, dtype: str, client: Client) -> ServerSum | None:
        """Likewise the sum on that client's server, which holds the head in that dtype."""
        if (self := HeadAccumulator._open_for(head.weight, head.bias)) is None:
            return None
        self._check_not_flushing()
        self._next_weights.note(client, head, dtype)
        return self._on_servers.on(client, self._parameters[0].dtype)

    def flush(self) -> None:
        """Adds the step's gradient to `.grad`.

        Raises lossd.StepLost if a server has lost any of it that cannot be sent again, which ends
        the step. After any other error, repeat it or discard() the step.
        """
        self._follow_layer()
        self._flushing = True
        try:
            parts, replayed = self._on_servers.read()
        except StepLost:
            self._end_step(was_read=False)
            raise
        parts.append(HeadGradient(*self._end_step(was_read=True)))

        has = [any(part[i] is not None for part in parts) for i in range(2)]
        ranks_have, used_a_server = zip(
            *self._ranks.gather((has, self._next_weights.is_used)), strict=True
        )
        for index, parameter in enumerate(self._parameters):
            if parameter is None or not any(of_rank[index] for of_rank in ranks_have):
                continue
            # The ranks' parts of a sum that was lost are rounded together, as that would have been.
            dtype = torch.float32 if replayed else parameter.dtype
            own = [it.to(parameter.device) for part in parts if (it := part[index]) is not None]
            own = own or [torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)]
            gradient = sum(own[1:], own[0]).to(dtype)
            if (factor := divisor(parameter, self._ranks.count)) != 1:
                gradient.div_(factor)
            if self._ranks.count > 1:
                dist.all_reduce(gradient, group=self._ranks.group)
            _add_to_grad(parameter, own_shard(gradient.to(parameter.dtype), parameter))
        if all(used_a_server):
            self._next_weights.expect(self._parameters)
        else:
            self._next_weights.close()

    def discard(self) -> None:
        """Forgets the step's sum, as for a step that is skipped."""
        self._ranks.gather(None)  # No rank is still adding to it.
        self._end_step(was_read=False)

    def close(self) -> None:
        """Forgets the sum, and lets the gradient go through autograd again."""
        self._unregister()
        self._end_step(was_read=False)

    def _unregister(self) -> None:
        _open[:] = [each for each in _open if each() is not self]
        self._unhook()

    def _follow_layer(self) -> None:
        if self._layer is not None and is_sharded(self._layer.weight):
            self._parameters = self._layer_parameters()  # Those that the optimizer has.

    def _is_missed_by(self, optimizer: torch.optim.Optimizer) -> bool:
        if self._on_servers.is_empty and self._on_device.is_empty:
            return False
        self._follow_layer()
        return steps_any(optimizer, self._parameters)

    def _check_not_flushing(self) -> None:
        if self._flushing:
            raise FailedPrecondition(
                "the last flush() has failed; repeat it, or discard() the step, before a new loss"
            )

    def _layer_parameters(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._layer.weight, getattr(self._layer, "bias", None)

    def _end_step(self, was_read: bool) -> list[torch.Tensor | None]:
        """Begins the next one, and returns this one's gradients in process."""
        on_device, self._on_device = self._on_device, DeviceSum()
        self._flushing = False
        self._on_servers.end_step(was_read)
        return on_device.close()
