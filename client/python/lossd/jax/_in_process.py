"""A call on an Engine, as a custom call of XLA's (client/binding/xla.cc)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from lossd import BorrowedHead, Denominators, Engine, Head, InvalidArgument, TeacherStates
from lossd._arrays import dtype_name
from lossd._binding import core
from lossd._inputs import SMALL_INPUTS, TOP_K
from lossd.engine import _fused, _report, _spec
from lossd.engine._engine import ON_A_SERVER
from lossd.errors import reading_arguments
from lossd.jax._call import Call, Outputs, like
from lossd.jax.states import TracedStates

_ARRAYS = [
    prefix + name for prefix in ("", "teacher_") for name in ("hidden", "weight", "bias", "norm")
]


@functools.cache
def _target() -> str:
    name = "lossd_fused_loss"
    for platform, handler in core.XLA_HANDLERS.items():
        jax.ffi.register_ffi_target(name, handler, platform=platform)
    return name


def _word(array: jax.Array) -> jax.Array:
    """In int32 or float32. A label past int32 stays out of range, and does not wrap into it."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(jnp.float32)
    own, narrow = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)  # type: ignore[no-untyped-call]
    ends = (array.dtype.type(end) for end in (max(own.min, narrow.min), min(own.max, narrow.max)))
    return array.clip(*ends).astype(jnp.int32)


def _settings(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    """Those of the call's options."""
    if any(isinstance(it, Head | TeacherStates | TracedStates) for it in given.values()):
        raise InvalidArgument(ON_A_SERVER)
    if ("teacher_hidden" in given) != ("teacher_weight" in given):
        raise InvalidArgument("teacher_hidden and teacher_head must be given together")
    settings = {name: given.get(name) for name in ("ignore_index", "cut_vocab", "precision")}
    for prefix in ("", "teacher_"):
        scale, softcap = given.get(f"{prefix}logit_scale", 1.0), given.get(f"{prefix}softcap")
        settings |= given.get(f"{prefix}head", BorrowedHead(None, None, scale, softcap)).settings(
            prefix
        )
    return settings | {"has_teacher": "teacher_weight" in given}


@reading_arguments()
def _prepare(
    engine: Engine, call: Call, given: dict[str, Any], layout: Outputs
) -> tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The spec, the arrays, the small inputs, and the gradients' shapes."""
    given = call.options | given
    for prefix in ("", "teacher_"):
        if isinstance(head := given.get(f"{prefix}head"), BorrowedHead):
            given |= jax.tree.map(jnp.asarray, head.arrays(prefix))
    settings = engine.settings() | _settings(call, given)
    arrays = {name: given[name] for name in _ARRAYS if name in given}
    inputs = {name: given[name] for name in (*SMALL_INPUTS, *TOP_K) if name in given}
    denominator = given.get("denominator")
    inputs |= _spec.denominators(
        Denominators(**denominator) if isinstance(denominator, dict) else denominator
    )
    _fused.check(arrays, inputs)
    arrays = {
        name: arrays[name].astype(it) for name, it in _fused.operand_dtypes(arrays, None).items()
    }

    wanted = {name: layout.gradients[name] for name in _ARRAYS if name in layout.gradients}
    for name, setting in (("hidden", "grad_input"), ("weight", "grad_weight")):
        settings[setting] = dtype_name(wanted[name].dtype) if name in wanted else None
    if "bias" in wanted:
        wanted["bias"] = like(wanted["bias"].shape, jnp.float32)
    settings |= {
        "grad_bias": "bias" in wanted,
        "arrays": ",".join(arrays),
        "inputs": ",".join(inputs),
    }
    return _spec.describe(call.objective, settings), arrays, inputs, wanted


def run(engine: Engine, call: Call, given: dict[str, Any], layout: Outputs) -> Outputs:
    spec, arrays, inputs, wanted = _prepare(engine, call, given, layout)
    names, rows = _spec.report_names(spec), arrays["hidden"].shape[:-1]
    results = [like((_report.report_size(names, rows, inputs),), jnp.float32), *wanted.values()]
    report, *gradients = jax.ffi.ffi_call(_target(), results, vmap_method="sequential")(
        *arrays.values(), *map(_word, inputs.values()), spec=spec
    )

    result = _report.unpack(report, names, rows, lambda ids: ids.astype(jnp.int32))
    sums, counts = result.sums[1:].T
    metrics = dict(zip(names.metrics, sums / jnp.where(counts == 0, 1, counts), strict=True))
    return Outputs(
        result.loss, call.select(result, metrics), dict(zip(wanted, gradients, strict=True))
    )
