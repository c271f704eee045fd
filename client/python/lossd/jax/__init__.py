"""lossd's losses under JAX's jit, grad and vmap. docs/trainers.md describes them.

- JAX needs every result's shape beforehand, so name the details that you want in `metrics=`,
  `per_row=` and `per_sequence=`.
- Array inputs and `denominator` may be traced. The objective, scales, softcaps and `ignore_index`
  may not.
- Only what is differentiated costs a gradient. `token_logprobs` and `token_divergence` compute
  again in the backward pass. There is no accumulator, no forward mode and no second derivative.
- An error that depends on an array's values arrives as JAX's runtime error, with lossd's message in
  it.

In process, a loss runs through XLA's FFI, on XLA's stream and memory. Only labels and other small
inputs are read on the host. The head of a teacher by name becomes a constant, and its states come
through a callback.

Through a server, a weight that is an array is copied to the host and hashed in each call, and
uploaded if it has changed. Pass a frozen one as `client.put_head(...)` to save that. Calls leave
only heads on the server, so JAX may repeat or drop them. A new version of a weight frees the others
of its shape, except the last one that was not trained, so two trainable heads of one shape are
uploaded in turn.
"""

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
