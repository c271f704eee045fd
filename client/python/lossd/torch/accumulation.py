"""Keeps a head's gradient on the server over a step's micro-batches and ranks."""

import hashlib
import socket
import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakTensorKeyDictionary

from lossd.accumulator import Accumulator
from lossd.client import Client
from lossd.errors import Error, InvalidArgument
from lossd.torch._shards import is_distributed, is_sharded, own_shard

_by_weight = WeakTensorKeyDictionary()
_by_layer: "weakref.WeakKeyDictionary[torch.nn.Module, HeadAccumulator]" = (
    weakref.WeakKeyDictionary()
)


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


class HeadAccumulator:
    """While it is open, lossd's losses send this weight's gradient to the server, not to `.grad`.

    Call flush() after a step's last backward(), before unscaling, clipping or optimizer.step().
    The gradient then crosses the network once a step, not once a micro-batch.

    Under torch.distributed all ranks of `group` (default: all) must construct, flush and discard
    it together. The server sums, one rank for each server reads, and every rank gets the mean.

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
        if self._layer is None:
            _by_weight[weight] = self
        else:
            _by_layer[self._layer] = self

    def __enter__(self) -> "HeadAccumulator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def find(weight: torch.Tensor, bias: torch.Tensor | None, client: Client) -> Accumulator | None:
        """Where a loss on this head sends its gradient; None for through autograd."""
        self: HeadAccumulator | None = _by_weight.get(weight)
        self = self or next((e for e in _by_layer.values() if e._layer.weight is weight), None)
        if self is None:
            return None
        own_bias = (self._parameters if self._layer is None else self._of_layer())[1]
        if bias is not None and bias.requires_grad and bias is not own_bias:
            raise InvalidArgument("this head has a trainable bias; give it to HeadAccumulator too")
        key = _server_key(client)
        return self._sums.setdefault(key, client.accumulator(f"{self._name}/{self._step}/{key}"))

    def flush(self) -> None:
        """Adds the step's gradient to `.grad`. Raises lossd.StepLost if a server lost any of it."""
        if self._layer is not None and is_sharded(self._layer.weight):
            self._parameters = self._of_layer()  # Those that the optimizer has.
        counts = self._gather({key: each.contributions for key, each in self._sums.items()})
        rank = dist.get_rank(self._group) if self._ranks > 1 else 0
        gradients: list[torch.Tensor | None] = [None, None]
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
        self._drop_sums()

    def close(self) -> None:
        """Forgets the sum, and lets the gradient go through autograd again."""
        if self._layer is None:
            _by_weight.pop(self._parameters[0], None)
        else:
            _by_layer.pop(self._layer, None)
        self._drop_sums()

    def _of_layer(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._layer.weight, getattr(self._layer, "bias", None)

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
