"""What is timed: each operator as lossd and Liger-Kernel run it, on the same tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bench.operators.library import bind, dyt_workspace, loss_outputs


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    least_bytes: int
    """Each input read once and each output written once."""
    ours: Callable[[], object]
    liger: Callable[[Any], object]
    """Takes the package liger_kernel.ops."""


@dataclass(frozen=True)
class Tensors:
    device: torch.device
    dtype: torch.dtype
    tokens: int

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


def divergences(make: Tensors, vocab: int) -> Iterator[Case]:
    shape = rows, _ = make.tokens // 4, vocab
    log_q, log_p = ((3 * make.random(*shape)).log_softmax(-1) for _ in range(2))
    q, p, grad = log_q.exp(), log_p.exp(), torch.empty_like(log_q)
    ours = partial(bind, **loss_outputs(rows, make.device))
    size, one = q.nbytes, torch.ones((), device=make.device)

    def liger_kl(ops: Any) -> object:
        loss = ops.LigerKLDivLossFunction.apply(leaf, p, "batchmean", False, 1e-10)
        return loss.grad_fn.apply(one)  # Its backward, without autograd's own time.

    leaf = log_q.detach().requires_grad_()
    yield Case(
        "JSD",
        shape,
        3 * size,
        ours("jsd", student=log_q, teacher=log_p, grad=grad),
        lambda ops: ops.jsd.jsd_forward(log_q, log_p, None, 0.5, -100, False),
    )
    yield Case("KL", shape, 3 * size, ours("kl", student=log_q, teacher=p, grad=grad), liger_kl)
    yield Case(
        "KL, loss only",
        shape,
        2 * size,
        ours("kl", student=log_q, teacher=p),
        lambda ops: ops.kl_div.kldiv_forward_triton(log_q, p, False, "batchmean", 1e-10),
    )
    yield Case(
        "TVD",
        shape,
        3 * size,
        ours("tvd", student=q, teacher=p, grad=grad),
        lambda ops: ops.tvd.tv_distance_forward_triton(q, p, None, "batchmean", -100, False),
    )


def cross_entropy(make: Tensors, vocab: int) -> Iterator[Case]:
    shape = rows, _ = make.tokens // 4, vocab
    logits = 3 * make.random(*shape)
    labels = torch.randint(vocab, (rows,), device=make.device)
    ours = partial(
        bind, "cross_entropy", logits=logits, labels=labels, **loss_outputs(rows, make.device)
    )
    grad = torch.empty_like(logits)
    overwritten = logits.clone().requires_grad_()  # Liger works in place.

    def liger(x: torch.Tensor, smoothing: float, softcap: float | None, ops: Any) -> object:
        forward = ops.cross_entropy.cross_entropy_forward
        return forward(x, labels, None, -100, 0.0, smoothing, "mean", softcap, False)

    size = logits.nbytes
    yield Case(
        "Cross-entropy", shape, 2 * size, ours(grad=grad), partial(liger, overwritten, 0.0, None)
    )
    yield Case("Cross-entropy, loss only", shape, size, ours(), partial(liger, logits, 0.0, None))
    yield Case(
        "Cross-entropy, smoothed and capped",
        shape,
        2 * size,
        ours(grad=grad, label_smoothing=0.1, softcap=30),
        partial(liger, overwritten, 0.1, 30.0),
    )


def dyt(make: Tensors, hidden: int) -> Iterator[Case]:
    shape = make.tokens, hidden
    x, grad_y, out = (make.random(*shape) for _ in range(3))
    alpha, gamma, beta = make.random(1).fill_(0.5), make.random(hidden), make.random(hidden)
    ours = partial(bind, x=x, alpha=alpha, gamma=gamma)
    yield Case(
        "DyT forward",
        shape,
        2 * x.nbytes,
        ours("dyt_forward", beta=beta, y=out),
        lambda ops: ops.dyt.liger_dyt_fwd(x, alpha, gamma, beta),
    )
    sums = {"grad_alpha": alpha.clone(), "grad_gamma": gamma.clone(), "grad_beta": beta.clone()}
    workspace = dyt_workspace(*shape, make.device)
    yield Case(
        "DyT backward",
        shape,
        3 * x.nbytes,
        ours("dyt_backward", grad_y=grad_y, grad_x=out, workspace=workspace, **sums),
        lambda ops: ops.dyt.liger_dyt_bwd(grad_y, x, alpha, gamma, beta),
    )


def glu(name: str, make: Tensors, cols: int) -> Iterator[Case]:
    shape, key = (make.tokens, cols), name.lower()
    a, b, grad_y, first, second = (make.random(*shape) for _ in range(5))
    overwritten = a.clone(), b.clone()
    yield Case(
        f"{name} forward",
        shape,
        3 * a.nbytes,
        bind(f"{key}_forward", a=a, b=b, y=first),
        lambda ops: getattr(getattr(ops, key), f"{key}_forward")(a, b),
    )
    yield Case(
        f"{name} backward",
        shape,
        5 * a.nbytes,
        bind(f"{key}_backward", a=a, b=b, grad_y=grad_y, grad_a=first, grad_b=second),
        lambda ops: getattr(getattr(ops, key), f"{key}_backward")(*overwritten, grad_y),
    )


def rope(make: Tensors, head_dim: int) -> Iterator[Case]:
    positions = make.tokens // 4
    q, k = make.random(4, positions, 32, head_dim), make.random(4, positions, 8, head_dim)
    angles = make.random(1, positions, head_dim // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    heads_first = q.transpose(1, 2), k.transpose(1, 2)

    def liger(name: str, ops: Any) -> object:
        return getattr(ops.rope, name)(*heads_first, cos, sin)

    for way in ("forward", "backward"):
        yield Case(
            f"RoPE {way}",
            (4, positions, 32 + 8, head_dim),
            2 * (q.nbytes + k.nbytes) + cos.nbytes,
            bind(f"rope_{way}", q=q, k=k, cos=cos, sin=sin, q_out=q, k_out=k),
            partial(liger, f"rope_{way}"),
        )


# Each family, and the lengths of its last dimension.
FAMILIES: dict[str, tuple[Callable[[Tensors, int], Iterator[Case]], tuple[int, ...]]] = {
    "divergences": (divergences, (128_256, 50_257)),
    "cross_entropy": (cross_entropy, (128_256, 50_257)),
    "dyt": (dyt, (4096,)),
    "swiglu": (partial(glu, "SwiGLU"), (14_336,)),
    "geglu": (partial(glu, "GEGLU"), (14_336,)),
    "rope": (rope, (128,)),
}
