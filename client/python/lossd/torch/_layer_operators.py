"""The registered operators behind lossd.torch.layers."""

from typing import Any

import torch
from torch import Tensor

from lossd import _core
from lossd._base.arrays import kind_of


def run_operator(name: str, /, **arguments: Tensor | float | None) -> None:
    """One of lossd::operators, on the current stream. Keywords are the fields of its arguments."""
    tensors = {field: it for field, it in arguments.items() if isinstance(it, Tensor)}
    numbers = {field: it for field, it in arguments.items() if isinstance(it, int | float)}
    kind = kind_of(next(iter(tensors.values())))
    exported = {field: kind.export(tensor) for field, tensor in tensors.items()}
    _core.run_operator(name, exported, numbers, kind.stream())


def _rows(**tensors: Tensor) -> dict[str, Tensor]:
    return {name: kind_of(tensor).as_rows(tensor) for name, tensor in tensors.items()}


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@torch.library.custom_op("lossd::dyt", mutates_args=())
def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    y = _like(x)
    run_operator(
        "dyt_forward", **_rows(x=x, y=y), alpha=alpha, gamma=_dense(gamma), beta=_dense(beta)
    )
    return y


@torch.library.custom_op("lossd::dyt_backward", mutates_args=())
def dyt_backward(
    x: Tensor, alpha: Tensor, gamma: Tensor, grad_y: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """By x, alpha, gamma and beta."""
    grad_x, grad_alpha, grad_gamma, grad_beta = map(_like, (x, alpha, gamma, gamma))
    rows = _rows(x=x, grad_y=grad_y, grad_x=grad_x)
    run_operator(
        "dyt_backward",
        **rows,
        alpha=alpha,
        gamma=_dense(gamma),
        grad_alpha=grad_alpha,
        grad_gamma=grad_gamma,
        grad_beta=grad_beta,
        workspace=x.new_empty(_core.dyt_workspace_size(*rows["x"].shape), dtype=torch.float32),
    )
    return grad_x, grad_alpha, grad_gamma, grad_beta


def _save_dyt(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _dyt_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    *others, grad_beta = dyt_backward(*ctx.saved_tensors, grad_y)
    return *others, grad_beta if ctx.needs_input_grad[3] else None


dyt.register_fake(lambda x, *_: _like(x))
dyt_backward.register_fake(lambda x, alpha, gamma, _: tuple(map(_like, (x, alpha, gamma, gamma))))
dyt.register_autograd(_dyt_gradients, setup_context=_save_dyt)


@torch.library.custom_op("lossd::glu", mutates_args=())
def glu(gate: str, a: Tensor, b: Tensor) -> Tensor:
    """`gate` is "swiglu" or "geglu"."""
    y = _like(a)
    run_operator(f"{gate}_forward", **_rows(a=a, b=b, y=y))
    return y


@torch.library.custom_op("lossd::glu_backward", mutates_args=())
def glu_backward(gate: str, a: Tensor, b: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
    grad_a, grad_b = _like(a), _like(b)
    run_operator(f"{gate}_backward", **_rows(a=a, b=b, grad_y=grad_y, grad_a=grad_a, grad_b=grad_b))
    return grad_a, grad_b


def _save_glu(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.gate = inputs[0]
    ctx.save_for_backward(*inputs[1:])


def _glu_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    return None, *glu_backward(ctx.gate, *ctx.saved_tensors, grad_y)


glu.register_fake(lambda gate, a, b: _like(a))
glu_backward.register_fake(lambda gate, a, b, _: (_like(a), _like(b)))
glu.register_autograd(_glu_gradients, setup_context=_save_glu)


@torch.library.custom_op("lossd::rope", mutates_args=())
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    """q and k are [batch, positions, heads, head_dim]. As many pairs turn as cos has columns."""
    turned = 2 * cos.shape[-1]
    q_out, k_out = _like(q), _like(k)
    given = {"q": q, "k": k, "cos": cos, "sin": sin, "q_out": q_out, "k_out": k_out}
    parts = {name: tensor[..., :turned] for name, tensor in given.items()}
    run_operator(
        "rope_backward" if backward else "rope_forward",
        **{name: it if it.stride(-1) == 1 else it.contiguous() for name, it in parts.items()},
    )
    if turned < q.shape[-1]:
        q_out[..., turned:], k_out[..., turned:] = q[..., turned:], k[..., turned:]
    return q_out, k_out


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backward_pass = inputs[4]
    ctx.save_for_backward(*inputs[2:4])


def _rope_gradients(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    return *rope(grad_q, grad_k, *ctx.saved_tensors, not ctx.backward_pass), None, None, None


rope.register_fake(lambda q, k, *_: (_like(q), _like(k)))
rope.register_autograd(_rope_gradients, setup_context=_save_rope)
