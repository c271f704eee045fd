"""A call on an Engine, as a custom call of XLA's (client/binding/xla.cc)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from lossd import Engine, _core
from lossd._base import report as _report
from lossd._base import spec as _spec
from lossd._base.arrays import NUMPY, dtype_name
from lossd.engine import _fused, _teachers
from lossd.errors import reading_arguments
from lossd.jax._call import GRADIENTS, Call, Outputs, like
from lossd.jax.states import TracedStates


@functools.cache
def _registered_target() -> str:
    name = "lossd_fused_loss"
    for platform, handler in _core.XLA_HANDLERS.items():
        jax.ffi.register_ffi_target(name, handler, platform=platform)
    return name


def _in_32_bits(array: jax.Array) -> jax.Array:
    """In int32 or float32. A label past int32 stays out of range, and does not wrap into it."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(jnp.float32)
    own, narrow = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)  # type: ignore[no-untyped-call]
    ends = (array.dtype.type(end) for end in (max(own.min, narrow.min), min(own.max, narrow.max)))
    return array.clip(*ends).astype(jnp.int32)


def _traced_teachers(states: TracedStates) -> _teachers.Teachers:
    """Their heads become constants, and their states come through a callback."""

    def read(states: TracedStates) -> Any:
        known = states.on_host()
        rows = [_teachers.read_rows(known, teacher, NUMPY) for teacher in states.teachers]
        return rows, _teachers.teacher_of_row(known, states.teachers)

    heads = [teacher.copy.head(NUMPY) for teacher in states.teachers]
    rows = [like((*states.index.shape, it.weight.shape[1]), it.weight.dtype) for it in heads]
    shapes = rows, like((states.index.size,), jnp.int32)
    return _teachers.Teachers.of(
        heads, *jax.pure_callback(read, shapes, states, vmap_method="sequential")
    )


def _operands(arrays: dict[str, Any]) -> dict[str, Any]:
    """In the dtypes that the engine computes in, and with each weight joined to its base."""
    operands = {}
    for name, dtype in _fused.operand_dtypes(arrays, None).items():
        own, base = arrays[name].astype(dtype), _fused.base_of(arrays, name)
        operands[name] = own if base is None else jnp.concatenate([base.astype(dtype), own], 1)
    return operands


@reading_arguments()
def _prepare(
    engine: Engine, call: Call, given: dict[str, Any], layout: Outputs
) -> tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The spec, the arrays, the small inputs, and the gradients' shapes."""
    if isinstance(states := given.get("teacher_hidden"), TracedStates):
        request = call.request({name: it for name, it in given.items() if it is not states})
        teachers = _traced_teachers(states)
    else:
        request = call.request(given)
        teachers = _teachers.teachers_of(request, request.hidden)
    head = _teachers.borrowed("head", request.head)
    arrays = {"hidden": request.hidden, **head.arrays(), **teachers.arrays}
    arrays = {name: jnp.asarray(array) for name, array in arrays.items()}
    inputs = {name: jnp.asarray(it) for name, it in (request.inputs() | teachers.inputs).items()}
    settings = engine.settings() | head.settings() | teachers.settings | request.settings()
    _fused.check(arrays, inputs)
    arrays = _operands(arrays)

    wanted = {name: layout.gradients[name] for name in GRADIENTS if name in layout.gradients}
    for name, setting in (("hidden", "grad_input"), ("weight", "grad_weight")):
        settings[setting] = dtype_name(wanted[name].dtype) if name in wanted else None
    if "bias" in wanted:
        wanted["bias"] = like(wanted["bias"].shape, jnp.float32)
    settings |= {
        "grad_bias": "bias" in wanted,
        "lends": True,
        "arrays": ",".join(arrays),
        "inputs": ",".join(inputs),
    }
    return _spec.describe(call.objective, settings), arrays, inputs, wanted


def run(engine: Engine, call: Call, given: dict[str, Any], layout: Outputs) -> Outputs:
    spec, arrays, inputs, wanted = _prepare(engine, call, given, layout)
    names, rows = _spec.report_names(spec), arrays["hidden"].shape[:-1]
    results = [like((_report.report_size(names, rows, inputs),), jnp.float32), *wanted.values()]
    report, *gradients = jax.ffi.ffi_call(_registered_target(), results, vmap_method="sequential")(
        *arrays.values(), *map(_in_32_bits, inputs.values()), spec=spec
    )

    result = _report.unpack(report, names, rows, lambda ids: ids.astype(jnp.int32))
    sums, counts = result.sums[1:].T
    metrics = dict(zip(names.metrics, sums / jnp.where(counts == 0, 1, counts), strict=True))
    return Outputs(
        result.loss, call.select(result, metrics), dict(zip(wanted, gradients, strict=True))
    )
