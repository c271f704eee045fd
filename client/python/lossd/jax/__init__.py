"""lossd's losses under JAX's jit, grad and vmap. docs/trainers.md describes them."""

from lossd.jax.functional import (
    Details,
    FusedOutput,
    TokenValues,
    fused_loss,
    token_divergence,
    token_logprobs,
)
from lossd.jax.states import TracedStates, teacher_states

__all__ = [
    "Details",
    "FusedOutput",
    "TokenValues",
    "TracedStates",
    "fused_loss",
    "teacher_states",
    "token_divergence",
    "token_logprobs",
]
