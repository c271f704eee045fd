"""A call to a server, as a pure callback."""

from typing import Any

import jax
import numpy as np

from lossd import Client, Result
from lossd._served.versions import HeadToUpload
from lossd.jax._call import GRADIENTS, Call, Outputs
from lossd.jax.states import TracedStates


def _compute(
    client: Client, call: Call, arrays: dict[str, Any], gradients: dict[str, Any]
) -> Result:
    if isinstance(states := arrays.get("teacher_hidden"), TracedStates):
        arrays["teacher_hidden"] = states.on_host()
    request = call.request(arrays)
    for prefix, role in (("", "student"), ("teacher_", "teacher")):
        if f"{prefix}weight" in arrays:
            trained = bool({f"{prefix}weight", f"{prefix}bias"} & gradients.keys())
            given = HeadToUpload(f"jax/{role}", getattr(request, f"{prefix}head"), None, trained)
            setattr(request, f"{prefix}head", *client.versions.current([given]))
    for name, output in GRADIENTS.items():
        setattr(request, output, name in gradients)
    dtypes = {name: gradient.dtype for name, gradient in gradients.items()}
    request.grad_input_dtype = dtypes.get("hidden")
    request.grad_weight_dtype = dtypes.get("weight", dtypes.get("bias"))  # The two share one.
    return client.compute(request)


def run(client: Client, call: Call, arrays: dict[str, Any], layout: Outputs) -> Outputs:
    def on_host(arrays: dict[str, Any]) -> Any:
        result = _compute(client, call, jax.tree.map(np.asarray, arrays), layout.gradients)
        gradients = {name: getattr(result, GRADIENTS[name]) for name in layout.gradients}
        values = Outputs(result.loss, call.select(result, result.metrics), gradients)
        return jax.tree.map(lambda value, like: np.asarray(value, like.dtype), values, layout)

    outputs: Outputs = jax.pure_callback(on_host, layout, arrays, vmap_method="sequential")
    return outputs
