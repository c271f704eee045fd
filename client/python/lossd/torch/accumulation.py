"""Sums a head's gradient in float32 over a step's micro-batches and ranks."""

import functools
import hashlib
import socket
import uuid
import weakref
from collections.abc import Callable, Container
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lossd._base.threads import spawn
from lossd.accumulator import HeadGradient
from lossd.client import Client
from lossd.errors import Error, FailedPrecondition, InvalidArgument, StepLost
from lossd.head import BorrowedHead
from lossd.torch._device_sum import DeviceSum
from lossd.torch._next_weights import NextWeights, steps_any
from lossd.torch._server_sum import Counts, ServerSum
from lossd.torch._shards import divisor, is_distributed, is_sharded, is_taken_in_backward, own_shard

# A sum that is not dropped expires, so neither a step nor Ctrl-C waits long for a frozen server.
_DROP_SECONDS = 0.5

_open: list[weakref.ref["HeadAccumulator"]] = []  # A compiler would guard a dictionary's keys.


def _server_key(client: Client) -> str:
    """The same in ranks that use one server by one address. Loopback means one on each machine."""
    server = client.server
    loopback = server.startswith(("127.", "localhost:", "[::1]:"))
    place = f"{socket.gethostname() if loopback else ''}/{server}"
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def _add_to_grad(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if not parameter.is_leaf:
        parameter.backward(gradient)
        return
    # This runs the tensor's own hooks but not DDP's, which would count it as used in the next step.
    (gradient,) = torch.autograd.grad(parameter, parameter, gradient)
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _is_own(own: torch.Tensor | None, given: torch.Tensor) -> bool:
    """A compiler guards ids, and not `is`. But a tensor that its graph makes has no id."""
    return (own is given or isinstance(given, torch.nn.Parameter)) and id(own) == id(given)


def _check_layer(layer: Any) -> None:
    own = (layer.weight, getattr(layer, "bias", None))
    others = [it for it in layer.parameters() if all(it is not each for each in own)]
    if hasattr(layer, "base_layer") or (own[0].is_leaf and any(it.requires_grad for it in others)):
        raise InvalidArgument(
            f"the head is a {type(layer).__name__} with adapters or other parameters, which a loss "
            "on its weight would ignore; with PEFT, put it in modules_to_save instead"
        )


def _before_step(
    reference: weakref.ref["HeadAccumulator"], optimizer: torch.optim.Optimizer, *_: object
) -> None:
    if (self := reference()) is not None and self._is_missed_by(optimizer):
        raise FailedPrecondition(
            "the optimizer would step without the head's gradient: call the HeadAccumulator's "
            "flush() before unscaling, clipping and the step"
        )


def _end(unhook: Callable[[], object], next_weights: NextWeights) -> None:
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
            weight, bias = self._of_layer()
        self._parameters = (weight, bias)
        self._group = group
        self._ranks = dist.get_world_size(group) if is_distributed() else 1
        self._name = self._gather(uuid.uuid4().hex)[0]
        self._step = 0
        self._rank = dist.get_rank(group) if self._ranks > 1 else 0
        self._sums: dict[str, ServerSum] = {}
        self._last_read: dict[str, Counts] = {}
        self._next_weights = NextWeights()
        self._flushing = False
        self._on_device = DeviceSum()
        hook = torch.compiler.disable(functools.partial(_before_step, weakref.ref(self)))
        unhook = register_optimizer_step_pre_hook(hook).remove
        self._unhook = weakref.finalize(self, _end, unhook, self._next_weights)
        if (earlier := self._of(weight, None)) is not None:
            earlier._leave()
        _open[:] = [*(each for each in _open if each() is not None), weakref.ref(self)]

    def __enter__(self) -> "HeadAccumulator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _of(weight: torch.Tensor, bias: torch.Tensor | None) -> "HeadAccumulator | None":
        for reference in _open:
            if (self := reference()) is None:
                continue
            own_weight, own_bias = self._parameters if self._layer is None else self._of_layer()
            if not _is_own(own_weight, weight):
                continue
            if is_taken_in_backward(weight) or (self._layer is not None and not weight.is_leaf):
                return None
            if bias is not None and bias.requires_grad and not _is_own(own_bias, bias):
                raise InvalidArgument(
                    "this head has a trainable bias; give it to HeadAccumulator too"
                )
            return self
        return None

    @staticmethod
    def find_ticket(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """Of the sum that a loss in process adds this head's gradient to; None for autograd."""
        self = HeadAccumulator._of(weight, bias)
        return None if self is None else self._taking()._on_device.ticket

    @staticmethod
    def find(head: BorrowedHead, dtype: str, client: Client) -> ServerSum | None:
        """Likewise, for a loss on that server, which has the head in that dtype."""
        if (self := HeadAccumulator._of(head.weight, head.bias)) is None:
            return None
        self._taking()._next_weights.note(client, head, dtype)
        key = _server_key(client)
        accumulator = client.accumulator(f"{self._name}/{self._step}/{key}")
        begun = ServerSum(accumulator, self._parameters[0].dtype, self._last_read.get(key))
        return self._sums.setdefault(key, begun)

    def flush(self) -> None:
        """Adds the step's gradient to `.grad`.

        Raises lossd.StepLost if a server has lost any of it that cannot be sent again, which ends
        the step. After any other error, repeat it or discard() the step.
        """
        self._follow_layer()
        self._flushing = True
        try:
            parts, replayed = self._read_servers()
        except StepLost:
            self._end_step(drops=self._sums)
            raise
        parts.append(HeadGradient(*self._end_step(drops=self._last_read)))

        has = [any(part[i] is not None for part in parts) for i in range(2)]
        present = self._gather([*has, self._next_weights.is_used])
        for index, parameter in enumerate(self._parameters):
            if parameter is None or not any(of_rank[index] for of_rank in present):
                continue
            # The ranks' parts of a sum that was lost are rounded together, as that would have been.
            dtype = torch.float32 if replayed else parameter.dtype
            own = [it.to(parameter.device) for part in parts if (it := part[index]) is not None]
            own = own or [torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)]
            gradient = sum(own[1:], own[0]).to(dtype)
            if (factor := divisor(parameter, self._ranks)) != 1:
                gradient.div_(factor)
            if self._ranks > 1:
                dist.all_reduce(gradient, group=self._group)
            _add_to_grad(parameter, own_shard(gradient.to(parameter.dtype), parameter))
        if all(of_rank[-1] for of_rank in present):
            self._next_weights.expect(self._parameters)
        else:
            self._next_weights.close()

    def discard(self) -> None:
        """Forgets the step's sum, as for a step that is skipped."""
        self._gather(None)  # No rank is still adding to it.
        self._end_step(drops=self._sums)

    def close(self) -> None:
        """Forgets the sum, and lets the gradient go through autograd again."""
        self._leave()
        self._end_step(drops=self._sums)

    def _leave(self) -> None:
        _open[:] = [each for each in _open if each() is not self]
        self._unhook()

    def _follow_layer(self) -> None:
        if self._layer is not None and is_sharded(self._layer.weight):
            self._parameters = self._of_layer()  # Those that the optimizer has.

    def _is_missed_by(self, optimizer: torch.optim.Optimizer) -> bool:
        served = any(each.accumulator.contributions for each in self._sums.values())
        if not served and self._on_device.is_empty:
            return False
        self._follow_layer()
        return steps_any(optimizer, self._parameters)

    def _taking(self) -> "HeadAccumulator":
        if self._flushing:
            raise FailedPrecondition(
                "the last flush() has failed; repeat it, or discard() the step, before a new loss"
            )
        return self

    def _of_layer(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._layer.weight, getattr(self._layer, "bias", None)

    def _read_servers(self) -> tuple[list[HeadGradient], bool]:
        """This rank's share of the servers' sums, and whether any had to be sent again."""
        counts = self._gather({key: it.accumulator.contributions for key, it in self._sums.items()})
        self._last_read, parts, lost = {}, [], []

        def read() -> None:
            for key, each in self._sums.items():
                of_ranks = [of_rank.get(key, 0) for of_rank in counts]
                # The first rank that added to it reads it.
                if of_ranks[self._rank] and not any(of_ranks[: self._rank]):
                    self._last_read[key] = Counts(of_ranks[self._rank], sum(of_ranks))
                    try:
                        parts.append(each.read(self._last_read[key]))
                    except StepLost:
                        lost.append(key)

        def replay() -> None:
            own = (self._sums[key].accumulator for key in all_lost if counts[self._rank].get(key))
            parts.extend(accumulator.replay(torch.float32) for accumulator in own)

        self._together(read)
        all_lost = sorted(key for of_rank in self._gather(lost) for key in of_rank)
        # Each makes a sum of its own, since ranks may have other servers by now; and in turn, since
        # a server may have room for only one.
        for rank in range(self._ranks if all_lost else 0):
            self._together(replay if rank == self._rank else lambda: None)
        return parts, bool(all_lost)

    def _together(self, work: Callable[[], None]) -> None:
        """Raises in every rank if it fails in any."""
        failure = None
        try:
            work()
        except Error as error:
            failure = error
        for error_of_rank in filter(None, self._gather(failure)):
            raise error_of_rank

    def _end_step(self, drops: Container[str]) -> list[torch.Tensor | None]:
        """Begins the next one, and returns this one's gradients in process."""
        sums, self._sums = self._sums, {}
        on_device, self._on_device = self._on_device, DeviceSum()
        self._step += 1
        self._flushing = False
        ending = []
        for key, each in sums.items():
            each.give_up_guess()
            each.accumulator.close()
            ending.append(
                spawn(each.accumulator.discard if key in drops else each.accumulator.next_step)
            )
        futures.wait(ending, _DROP_SECONDS)
        return on_device.close()

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        values = [value] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(values, value, self._group)
        return values
