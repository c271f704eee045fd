"""One call, as a function of its arguments alone, so that JAX may repeat or drop it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lossd import BorrowedHead, Denominators, InvalidArgument, Objective, Request, Result
from lossd._base.report import TOKEN_IDS, count_sequences
from lossd.routes import Route

GRADIENTS = {"hidden": "grad_input", "weight": "grad_weight", "bias": "grad_bias"}


class Outputs(NamedTuple):
    """A call's arrays, or their shapes and dtypes."""

    loss: Any
    details: dict[str, dict[str, Any]]
    gradients: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """The part of a call that is known when it is traced."""

    route: Route
    objective: Objective
    options: dict[str, Any]
    """Arguments that are not arrays."""
    names: dict[str, tuple[str, ...]]
    """Which metrics, per_row and per_sequence to return."""

    def request(self, arrays: dict[str, Any]) -> Request:
        """It says nothing of gradients."""
        given = self.options | arrays
        for prefix in ("", "teacher_"):
            if f"{prefix}weight" in given:
                given[f"{prefix}head"] = BorrowedHead(
                    given.pop(f"{prefix}weight"),
                    given.pop(f"{prefix}bias", None),
                    given.pop(f"{prefix}logit_scale", 1.0),
                    given.pop(f"{prefix}softcap", None),
                )
        if isinstance(denominators := given.get("denominator"), dict):
            given["denominator"] = Denominators(**denominators)
        return Request(self.objective, **given)

    def layout(self, arrays: dict[str, Any], wanted: frozenset[str]) -> Outputs:
        """With the gradients of the arrays named in `wanted`."""
        rows = arrays["hidden"].shape[:-1]
        shapes = {"metrics": (), "per_row": rows, "per_sequence": (count_sequences(rows, arrays),)}
        details = {
            kind: {
                name: like(shapes[kind], jnp.int32 if name in TOKEN_IDS else jnp.float32)
                for name in names
            }
            for kind, names in self.names.items()
        }
        # In float16 a gradient would underflow before its loss scale is applied.
        gradients = {
            name: like(array.shape, jnp.float32 if array.dtype == jnp.float16 else array.dtype)
            for name, array in arrays.items()
            if name in wanted
        }
        return Outputs(like((), jnp.float32), details, gradients)

    def select(self, result: Result, metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The details that were asked for."""
        found = {"metrics": metrics, "per_row": result.per_row, "per_sequence": result.per_sequence}
        for kind, names in self.names.items():
            for name in (name for name in names if name not in found[kind]):
                raise InvalidArgument(
                    f"{kind} names {name!r}, but {type(self.objective).__name__} has "
                    f"{', '.join(found[kind]) or 'none'}"
                )
        return {kind: {n: found[kind][n] for n in names} for kind, names in self.names.items()}


def like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]
