"""DyT, GEGLU, SwiGLU and RoPE, with Liger-Kernel's arguments. They always run in process."""

from typing import Any, ClassVar

import torch

from lossd.errors import InvalidArgument
from lossd.torch._layer_operators import dyt, glu, rope


class DyT(torch.nn.Module):
    """gamma * tanh(alpha * x) + beta, in place of a norm."""

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.hidden_size, self.init_alpha = hidden_size, init_alpha
        self.alpha = torch.nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = torch.nn.Parameter(torch.ones(hidden_size))
        self.beta = torch.nn.Parameter(torch.zeros(hidden_size)) if beta else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = dyt(x, self.alpha, self.gamma, self.beta)
        return y

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, beta={self.beta is not None}, init_alpha={self.init_alpha}"


class _GatedMLP(torch.nn.Module):
    _gate: ClassVar[str]

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size
        sizes = (self.hidden_size, self.intermediate_size)
        self.gate_proj, self.up_proj = (torch.nn.Linear(*sizes, bias=False) for _ in range(2))
        self.down_proj = torch.nn.Linear(sizes[1], sizes[0], bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.down_proj(glu(self._gate, self.gate_proj(x), self.up_proj(x)))
        return y


class GEGLUMLP(_GatedMLP):
    """down_proj(gelu(gate_proj(x)) * up_proj(x)), with GELU's tanh form, as in Gemma."""

    _gate = "geglu"


class SwiGLUMLP(_GatedMLP):
    """down_proj(silu(gate_proj(x)) * up_proj(x)), as in Llama."""

    _gate = "swiglu"

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise InvalidArgument(f"hidden_act is {config.hidden_act!r}, but must be silu or swish")
        super().__init__(config, intermediate_size)


def rotary_pos_emb(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    position_ids: torch.Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns q and k, as transformers' apply_rotary_pos_emb does. position_ids has no effect.

    They are [batch, heads, positions, head_dim], or have positions before heads if unsqueeze_dim is
    2. cos and sin are [positions, width] or [batch, positions, width], with two equal halves.
    rotary_dim is how many of a head's entries turn, by default `width`; given it, the second half
    of cos and sin may be left out.
    """
    if unsqueeze_dim not in (1, 2) or q.ndim != 4 or k.ndim != 4:
        raise InvalidArgument("q and k must have four axes, and unsqueeze_dim must be 1 or 2")
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise InvalidArgument("cos and sin get no gradient; detach them")
    turned = min(cos.shape[-1], q.shape[-1]) if rotary_dim is None else rotary_dim
    if turned % 2 or not 0 < turned <= min(q.shape[-1], 2 * cos.shape[-1]):
        raise InvalidArgument(
            f"rotary_dim is {turned}, but must be even, above 0, and at most head_dim, "
            f"{q.shape[-1]}, and twice the width of cos, {cos.shape[-1]}"
        )
    angles = (
        (each.squeeze(unsqueeze_dim) if each.ndim == 4 else each)[..., : turned // 2]
        for each in (cos, sin)
    )
    q, k = rope(q.movedim(unsqueeze_dim, 2), k.movedim(unsqueeze_dim, 2), *angles, False)
    return q.movedim(2, unsqueeze_dim), k.movedim(2, unsqueeze_dim)
