"""Sums a head's gradient in float32 over a step's micro-batches and ranks."""

import hashlib
import socket
import uuid
from typing import Any

import torch
import torch.distributed as dist

from lossd.accumulator import Accumulator
from lossd.client import Client
from lossd.errors import Error, InvalidArgument
from lossd.torch._device_sum import DeviceSum
from lossd.torch._shards import is_distributed, is_sharded, own_shard

_open: list["HeadAccumulator"] = []  # A compiler would guard a dictionary's keys.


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


class HeadAccumulator:
    """While it is open, lossd's losses add this weight's gradient to a float32 sum, not to `.grad`.

    Call flush() after a step's last backward(), before unscaling, clipping or optimizer.step().
    The gradient is then rounded once a step, not once a micro-batch. Through a server the sum is
    there, so it also crosses the network only once. In process it is on the weight's device.

    Under torch.distributed all ranks of `group` (default: all) must construct, flush and discard
    it together. A server sums, one rank for each server reads, and every rank gets the mean.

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
            self._layer = weight
            weight, bias = self._of_layer()
        self._parameters = (weight, bias)
        self._group = group
        self._ranks = dist.get_world_size(group) if is_distributed() else 1
        self._name = self._gather(uuid.uuid4().hex)[0]
        self._step = 0
        self._sums: dict[str, Accumulator] = {}
        self._on_device = DeviceSum()
        if (earlier := self._of(weight, None)) is not None:
            _open.remove(earlier)
        _open.append(self)

    def __enter__(self) -> "HeadAccumulator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _of(weight: torch.Tensor, bias: torch.Tensor | None) -> "HeadAccumulator | None":
        for self in _open:
            own_weight, own_bias = self._parameters if self._layer is None else self._of_layer()
            if not _is_own(own_weight, weight):
                continue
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
        return None if self is None else self._on_device.ticket

    @staticmethod
    def find(weight: torch.Tensor, bias: torch.Tensor | None, client: Client) -> Accumulator | None:
        """Likewise, for a loss on that server."""
        if (self := HeadAccumulator._of(weight, bias)) is None:
            return None
        key = _server_key(client)
        return self._sums.setdefault(key, client.accumulator(f"{self._name}/{self._step}/{key}"))

    def flush(self) -> None:
        """Adds the step's gradient to `.grad`. Raises lossd.StepLost if a server lost any of it."""
        if self._layer is not None and is_sharded(self._layer.weight):
            self._parameters = self._of_layer()  # Those that the optimizer has.
        counts = self._gather({key: each.contributions for key, each in self._sums.items()})
        rank = dist.get_rank(self._group) if self._ranks > 1 else 0
        gradients = self._take_from_device()
        failure = None
        for key, accumulator in self._end_step().items():
            of_ranks = [each.get(key, 0) for each in counts]
            if not of_ranks[rank] or any(of_ranks[:rank]):
                continue  # The first rank that added to it reads it.
            try:
                read = accumulator.read(self._parameters[0].dtype, expected=sum(of_ranks))
            except Error as error:
                failure = error
                continue
            gradients = [
                a if b is None else b if a is None else a + b
                for a, b in zip(gradients, read, strict=True)
            ]

        outcomes = self._gather((failure, [gradient is not None for gradient in gradients]))
        for error_of_rank, _ in outcomes:
            if error_of_rank is not None:
                raise error_of_rank
        for index, (parameter, gradient) in enumerate(
            zip(self._parameters, gradients, strict=True)
        ):
            if parameter is None or not any(present[index] for _, present in outcomes):
                continue
            if gradient is None:
                gradient = torch.zeros(
                    parameter.shape, dtype=parameter.dtype, device=parameter.device
                )
            gradient = gradient.to(parameter.device, parameter.dtype)
            if self._ranks > 1:
                dist.all_reduce(gradient.div_(self._ranks), group=self._group)
            _add_to_grad(parameter, own_shard(gradient, parameter))

    def discard(self) -> None:
        """Forgets the step's sum, as for a step that is skipped."""
        self._gather(None)  # No rank is still adding to it.
        self._take_from_device()
        self._drop_sums()

    def close(self) -> None:
        """Forgets the sum, and lets the gradient go through autograd again."""
        if self in _open:
            _open.remove(self)
        self._take_from_device()
        self._drop_sums()

    def _of_layer(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._layer.weight, getattr(self._layer, "bias", None)

    def _take_from_device(self) -> list[torch.Tensor | None]:
        """The step's gradients in process. Begins the next step's sum."""
        ended, self._on_device = self._on_device, DeviceSum()
        return ended.close()

    def _drop_sums(self) -> None:
        for accumulator in self._end_step().values():
            accumulator.discard()

    def _end_step(self) -> dict[str, Accumulator]:
        sums, self._sums = self._sums, {}
        self._step += 1
        for accumulator in sums.values():
            accumulator.close()
        return sums

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        values = [value] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(values, value, self._group)
        return values
