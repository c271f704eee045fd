"""A call to a server, as a pure callback."""

from typing import Any

import jax
import numpy as np

from lossd import Client, Denominators, Head, Result
from lossd._head_versions import make_current
from lossd.jax._call import GRADIENTS, Call, Outputs
from lossd.jax.states import TracedStates


def _compute(
    client: Client, call: Call, arrays: dict[str, Any], gradients: dict[str, Any]
) -> Result:
    arguments = call.options | arrays
    for prefix, role in (("", "student"), ("teacher_", "teacher")):
        if f"{prefix}weight" in arguments:
            weight = arguments.pop(f"{prefix}weight")
            arguments[f"{prefix}head"] = head = Head(
                client.link,
                "/".join(["jax", role, "x".join(map(str, weight.shape))]),
                weight,
                arguments.pop(f"{prefix}bias", None),
                arguments.pop(f"{prefix}logit_scale", 1.0),
                arguments.pop(f"{prefix}softcap", None),
                dtype=None,
            )
            trained = bool({f"{prefix}weight", f"{prefix}bias"} & gradients.keys())
            make_current(client, head, trained=trained)
    if isinstance(states := arguments.get("teacher_hidden"), TracedStates):
        arguments["teacher_hidden"] = states.on_host()
    if isinstance(denominators := arguments.get("denominator"), dict):
        arguments["denominator"] = Denominators(**denominators)
    arguments |= {output: name in gradients for name, output in GRADIENTS.items()}
    for name in ("hidden", "bias", "weight"):  # The head's two gradients share one dtype.
        if name in gradients:
            which = "grad_input_dtype" if name == "hidden" else "grad_weight_dtype"
            arguments[which] = gradients[name].dtype
    return client.compute(call.objective, **arguments)


def run(client: Client, call: Call, arrays: dict[str, Any], layout: Outputs) -> Outputs:
    def on_host(arrays: dict[str, Any]) -> Any:
        result = _compute(client, call, jax.tree.map(np.asarray, arrays), layout.gradients)
        gradients = {name: getattr(result, GRADIENTS[name]) for name in layout.gradients}
        values = Outputs(result.loss, call.select(result, result.metrics), gradients)
        return jax.tree.map(lambda value, like: np.asarray(value, like.dtype), values, layout)

    outputs: Outputs = jax.pure_callback(on_host, layout, arrays, vmap_method="sequential")
    return outputs
