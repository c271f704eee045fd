"""Keeps a head's gradient on the server over a step's micro-batches."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from lossd.accumulator import Accumulator
from lossd.client import Client
from lossd.errors import InvalidArgument

_by_weight = WeakTensorKeyDictionary()


class HeadAccumulator:
    """While it is open, lossd's losses send this weight's gradient to the server, not to `.grad`.

    Call flush() after a step's last backward(), before unscaling, clipping or optimizer.step().
    The gradient then crosses the network once a step, not once a micro-batch.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias
        self._sums: dict[Client, Accumulator] = {}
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
        if bias is not None and bias.requires_grad and bias is not self._bias:
            raise InvalidArgument("this head has a trainable bias; give it to HeadAccumulator too")
        if client not in self._sums:
            self._sums[client] = client.accumulator()
        return self._sums[client]

    def flush(self) -> None:
        """Adds the step's sum to `.grad`. Raises lossd.StepLost if the server has lost part."""
        for accumulator in self._sums.values():
            if not accumulator.contributions:
                continue
            gradients = accumulator.read(self._weight.dtype)
            for parameter, gradient in zip((self._weight, self._bias), gradients, strict=True):
                if parameter is not None and gradient is not None:
                    parameter.backward(gradient.to(parameter))

    def discard(self) -> None:
        """Forgets the step's sum, as for a step that is skipped."""
        for accumulator in self._sums.values():
            accumulator.discard()

    def close(self) -> None:
        """Discards the sum, and lets the gradient go through autograd again."""
        _by_weight.pop(self._weight, None)
        self.discard()
