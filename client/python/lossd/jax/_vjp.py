"""The derivative rules. Only the arrays that are being differentiated cost a gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from lossd import Engine
from lossd.jax import _in_process, _served
from lossd.jax._call import Call, Outputs

Arrays = dict[str, Any]
_primal_values: Callable[[Arrays], Arrays] = custom_vjp_primal_tree_values


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The dtype of each array that needs a gradient."""

    dtypes: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(leaves: Arrays) -> "_Wanted":
        return _Wanted(tuple((n, leaf.value.dtype) for n, leaf in leaves.items() if leaf.perturbed))

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.dtypes)

    def cotangents(self, names: Any, gradients: Arrays) -> tuple[Arrays, None]:
        cast = {name: gradients[name].astype(dtype) for name, dtype in self.dtypes if gradients}
        return dict.fromkeys(names) | cast, None


def _run(call: Call, arrays: Arrays, wanted: frozenset[str] = frozenset()) -> Outputs:
    route, layout = call.route, call.layout(arrays, wanted)
    if isinstance(route, Engine):
        return _in_process.run(route, call, arrays, layout)
    return _served.run(route, call, arrays, layout)


def loss(call: Call, leaves: Arrays, constants: Arrays) -> Any:
    """(loss, details). One call gives the gradients too, and the backward pass scales them."""

    @jax.custom_vjp
    def run(leaves: Arrays, constants: Arrays) -> Any:
        return _run(call, leaves | constants)[:2]

    def forward(leaves: Arrays, constants: Arrays) -> Any:
        wanted = _Wanted.of(leaves)
        outputs = _run(call, _primal_values(leaves | constants), wanted.names)
        return outputs[:2], (wanted, outputs.gradients)

    def backward(saved: tuple[_Wanted, Arrays], upstream: Any) -> tuple[Arrays, None]:
        (wanted, gradients), (scale, _) = saved, upstream
        if isinstance(scale, SymbolicZero):
            return wanted.cotangents(names, {})
        return wanted.cotangents(names, {name: scale * each for name, each in gradients.items()})

    names = list(leaves)
    run.defvjp(forward, backward, symbolic_zeros=True)
    value, details = run(leaves, constants)
    return value, jax.lax.stop_gradient(details)


def rows(call: Call, series: str, leaves: Arrays, constants: Arrays) -> Any:
    """(the series, the entropy, details). The backward pass is a second call, with row weights."""
    of_rows = (*call.names["per_row"], series, "entropy")
    first = dataclasses.replace(call, names=call.names | {"per_row": of_rows})

    def values(arrays: Arrays) -> Any:
        details = _run(first, arrays).details
        per_row = details["per_row"]
        details["per_row"] = {name: per_row[name] for name in call.names["per_row"]}
        return per_row[series], per_row["entropy"], details

    @jax.custom_vjp
    def run(leaves: Arrays, constants: Arrays) -> Any:
        return values(leaves | constants)

    def forward(leaves: Arrays, constants: Arrays) -> Any:
        arrays = _primal_values(leaves | constants)
        return values(arrays), (_Wanted.of(leaves), arrays)

    def backward(saved: tuple[_Wanted, Arrays], upstream: Any) -> tuple[Arrays, None]:
        wanted, arrays = saved
        given = zip(("row_weights", "entropy_weights"), upstream, strict=False)
        weights = {name: each for name, each in given if not isinstance(each, SymbolicZero)}
        if not weights:
            return wanted.cotangents(names, {})
        weights.setdefault("row_weights", jnp.zeros(arrays["hidden"].shape[:-1]))
        again = _run(dataclasses.replace(call, names={}), arrays | weights, wanted.names)
        return wanted.cotangents(names, again.gradients)

    names = list(leaves)
    run.defvjp(forward, backward, symbolic_zeros=True)
    series_values, entropy, details = run(leaves, constants)
    return series_values, entropy, jax.lax.stop_gradient(details)
