"""Keeps a head's gradient on the server over a step's micro-batches and ranks."""

import hashlib
import socket
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakTensorKeyDictionary

from lossd.accumulator import Accumulator
from lossd.client import Client
from lossd.errors import Error, InvalidArgument

_by_weight = WeakTensorKeyDictionary()


def _server_key(client: Client) -> str:
    """The same in ranks that use one server by one address. Loopback means one on each machine."""
    loopback = client.address.startswith(("127.", "localhost:", "[::1]:"))
    place = f"{socket.gethostname() if loopback else ''}/{client.address}"
    return hashlib.sha256(place.encode()).hexdigest()[:16]


class HeadAccumulator:
    """While it is open, lossd's losses send this weight's gradient to the server, not to `.grad`.

    Call flush() after a step's last backward(), before unscaling, clipping or optimizer.step().
    The gradient then crosses the network once a step, not once a micro-batch.

    Under torch.distributed all ranks of `group` (default: all) must construct, flush and discard
    it together. The server sums, one rank for each server reads, and every rank gets the mean.
    """

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, group: Any = None
    ) -> None:
        self._parameters = (weight, bias)
        self._group = group
        self._ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        self._name = self._gather(uuid.uuid4().hex)[0]
        self._step = 0
        self._sums: dict[str, Accumulator] = {}
        _by_weight[weight] = self

    def __enter__(self) -> "HeadAccumulator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def find(weight: torch.Tensor, bias: torch.Tensor | None, client: Client) -> Accumulator | None:
        """Where a loss on this head sends its gradient; None for through autograd."""
        self: HeadAccumulator | None = _by_weight.get(weight)
        if self is None:
            return None
        if bias is not None and bias.requires_grad and bias is not self._parameters[1]:
            raise InvalidArgument("this head has a trainable bias; give it to HeadAccumulator too")
        key = _server_key(client)
        return self._sums.setdefault(key, client.accumulator(f"{self._name}/{self._step}/{key}"))

    def flush(self) -> None:
        """Adds the step's gradient to `.grad`. Raises lossd.StepLost if a server lost any of it."""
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
            gradient = torch.zeros_like(parameter) if gradient is None else gradient.to(parameter)
            if self._ranks > 1:
                dist.all_reduce(gradient.div_(self._ranks), group=self._group)
            parameter.backward(gradient)

    def discard(self) -> None:
        """Forgets the step's sum, as for a step that is skipped."""
        self._gather(None)  # No rank is still adding to it.
        self._drop_sums()

    def close(self) -> None:
        """Forgets the sum, and lets the gradient go through autograd again."""
        _by_weight.pop(self._parameters[0], None)
        self._drop_sums()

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
