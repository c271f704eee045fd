"""What the losses' autograd functions have in common."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lossd import _core
from lossd.errors import InvalidArgument


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses create_graph=True, which under once_differentiable could silently give zeros."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise InvalidArgument(
                "create_graph=True cannot be used: lossd has no second derivative"
            )
        return backward(*arguments)

    return checked


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *pairs: Tensor) -> Tensor:
        ctx.save_for_backward(*pairs[1::2])
        ctx.dtypes = [each.dtype for each in pairs[::2]]
        return value.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None]
        for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True):
            # With as many axes as the gradient, a float32 factor makes the product float32.
            factor = upstream.float().reshape(
                upstream.shape + (1,) * (gradient.ndim - upstream.ndim)
            )
            found += [
                torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype)),
                None,
            ]
        return tuple(found)


def with_gradients(value: Tensor, *known: tuple[Tensor, Any]) -> Tensor:
    """Makes a loss or its terms differentiable, given pairs of a tensor and its gradient."""
    pairs = [each for pair in known for each in pair]
    tied: Tensor = _WithGradients.apply(value, *pairs)  # type: ignore[no-untyped-call]
    return tied


def savable(tensor: Tensor | None, copy: bool = True) -> Tensor | None:
    """A teacher often runs in inference mode, and autograd refuses to save such tensors.

    This gives one that it will save. Autograd cannot tell if the original is then overwritten, so
    only a weight should go without a `copy`.
    """
    if tensor is None or not tensor.is_inference():
        return tensor
    if copy:
        return tensor.clone()
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)


def reaches_head(ctx: Any) -> bool:
    """False in a pass like autograd.grad(loss, hidden), which must not add to an accumulator."""
    nodes = [node for node, _ in ctx.next_functions[1:] if node is not None]
    try:
        return any(torch._C._will_engine_execute_node(node) for node in nodes)
    except RuntimeError:  # It is raised for a leaf that autograd.grad was asked about.
        return True


@contextlib.contextmanager
def heeding_interrupts() -> Iterator[None]:
    """For a backward pass that waits for a server.

    On a GPU it runs in a thread of PyTorch's, while the main thread waits and cannot see Ctrl-C.
    """
    main = threading.main_thread()
    frame = (
        None if threading.current_thread() is main else sys._current_frames().get(main.ident or 0)
    )
    waits = frame is not None and frame.f_globals.get("__name__", "").startswith("torch.autograd")
    del frame
    _core.stand_for_main(waits and signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    try:
        yield
    finally:
        _core.stand_for_main(False)
