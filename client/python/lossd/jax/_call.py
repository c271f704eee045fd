"""One call to the server, as a pure callback: all that it needs is in its arguments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lossd import Client, Denominators, Head, InvalidArgument, Objective, Result
from lossd._head_versions import make_current
from lossd.jax.states import TracedStates

GRADIENTS = {"hidden": "grad_input", "weight": "grad_weight", "bias": "grad_bias"}
_TOKEN_IDS = ("prediction", "teacher_prediction")


@dataclasses.dataclass(frozen=True)
class Call:
    """The part of a call that is known when it is traced."""

    client: Client
    objective: Objective
    options: dict[str, Any]
    """Arguments that are not arrays."""
    names: dict[str, tuple[str, ...]]
    """Which metrics, per_row and per_sequence to return."""

    def __call__(self, arrays: dict[str, Any], wanted: frozenset[str] = frozenset()) -> Any:
        """((loss, details), gradients), with the gradients of the arrays named in `wanted`."""
        rows = arrays["hidden"].shape[:-1]
        offsets = arrays.get("sequence_offsets")
        sequences = rows[0] if offsets is None else len(offsets) - 1
        shapes = {"metrics": (), "per_row": rows, "per_sequence": (sequences,)}
        details = {
            kind: {
                name: _like(shapes[kind], jnp.int32 if name in _TOKEN_IDS else jnp.float32)
                for name in names
            }
            for kind, names in self.names.items()
        }
        # In float16 a gradient would underflow before its loss scale is applied.
        gradients = {
            name: _like(array.shape, jnp.float32 if array.dtype == jnp.float16 else array.dtype)
            for name, array in arrays.items()
            if name in wanted
        }
        layout = ((_like((), jnp.float32), details), gradients)

        def on_host(arrays: dict[str, Any]) -> Any:
            result = self._compute(jax.tree.map(np.asarray, arrays), gradients)
            values = (
                (result.loss, {kind: self._select(result, kind) for kind in self.names}),
                {name: getattr(result, GRADIENTS[name]) for name in gradients},
            )
            return jax.tree.map(lambda value, like: np.asarray(value, like.dtype), values, layout)

        return jax.pure_callback(on_host, layout, arrays, vmap_method="sequential")

    def _compute(self, arrays: dict[str, Any], gradients: dict[str, Any]) -> Result:
        arguments = self.options | arrays
        for prefix, role in (("", "student"), ("teacher_", "teacher")):
            if f"{prefix}weight" in arguments:
                weight = arguments.pop(f"{prefix}weight")
                arguments[f"{prefix}head"] = head = Head(
                    self.client.link,
                    "/".join(["jax", role, "x".join(map(str, weight.shape))]),
                    weight,
                    arguments.pop(f"{prefix}bias", None),
                    arguments.pop(f"{prefix}logit_scale", 1.0),
                    arguments.pop(f"{prefix}softcap", None),
                    dtype=None,
                )
                trained = bool({f"{prefix}weight", f"{prefix}bias"} & gradients.keys())
                make_current(self.client, head, trained=trained)
        if isinstance(states := arguments.get("teacher_hidden"), TracedStates):
            arguments["teacher_hidden"] = states.on_host()
        if isinstance(denominators := arguments.get("denominator"), dict):
            arguments["denominator"] = Denominators(**denominators)
        arguments |= {output: name in gradients for name, output in GRADIENTS.items()}
        for name in ("hidden", "bias", "weight"):  # The head's two gradients share one dtype.
            if name in gradients:
                which = "grad_input_dtype" if name == "hidden" else "grad_weight_dtype"
                arguments[which] = gradients[name].dtype
        return self.client.compute(self.objective, **arguments)

    def _select(self, result: Result, kind: str) -> dict[str, Any]:
        values: Mapping[str, Any] = getattr(result, kind)
        for name in self.names[kind]:
            if name not in values:
                raise InvalidArgument(
                    f"{kind} names {name!r}, but {type(self.objective).__name__} has "
                    f"{', '.join(values) or 'none'}"
                )
        return {name: values[name] for name in self.names[kind]}


def _like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]
