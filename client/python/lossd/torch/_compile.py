"""What torch.compile is to make of a loss: an operator in process, or one opaque call."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from lossd import _core
from lossd._base import spec as _spec
from lossd.errors import reading_arguments
from lossd.routes import uses_a_server

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Items = tuple[tuple[str, Any], ...]
_PLAIN = {bool, int, float, str, type(None)}
_sites = itertools.count()


def _run_when_traced(function: _Function) -> _Function:
    """A compiler runs it while it traces, and keeps the result."""
    return cast(_Function, torch.compiler.assume_constant_result(function))


def opaque_through_a_server(function: _Function) -> _Function:
    """For an entry point whose route is its keyword `client`, or its module's."""
    opaque = torch.compiler.disable(function)

    @functools.wraps(function)
    def choose(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            of_module = arguments and isinstance(arguments[0], torch.nn.Module)
            client = arguments[0].client if of_module else keywords.get("client")
            if uses_a_server(client, (*arguments, *keywords.values())):
                return opaque(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, choose)


def _constants(values: Mapping[str, Any]) -> _Items:
    """A number that changes from call to call makes the compiler start again, as a string would."""
    if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, values.values())):
        return tuple((name, _constant_of(value)) for name, value in values.items())
    return tuple(values.items())


def _constant_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, int | float)
    return guard_scalar(value) if is_number and torch.compiler.is_compiling() else value


def _describe(objective: type, options: _Items, settings: _Items, *_: type) -> str:
    with reading_arguments():
        return _spec.describe(objective(**dict(options)), dict(settings))


_cached: Callable[..., str] = functools.lru_cache(4096)(_describe)


@_run_when_traced
def _describe_once(objective: type, options: _Items, settings: _Items) -> str:
    try:
        # To the cache -100.0 is -100, but for their types.
        return _cached(objective, options, settings, *[type(it) for _, it in options + settings])
    except TypeError:  # A value that cannot be hashed is no valid one, and is refused by name.
        return _describe(objective, options, settings)


# A compiler's cache outlasts an upgrade of lossd. It knows a graph by its operators' arguments, but
# holds their results' sizes and their backward passes. So a compiled spec names their origin.


@functools.cache
def _hash_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


@_run_when_traced
def _source() -> str:
    return _hash_source()


@_run_when_traced
def with_layout(spec: str) -> str:
    """A fused loss's spec, with what the binding decides of its results."""
    names = ",".join(itertools.chain(*_spec.report_names(spec)))
    return _spec.amended(spec, schedule_size=_core.SCHEDULE_SIZE, report=names)


def describe(objective: Any, settings: Mapping[str, Any]) -> str:
    """The call's spec, which is a constant of a compiled graph."""
    options = {it.name: getattr(objective, it.name) for it in dataclasses.fields(objective)}
    if torch.compiler.is_compiling():
        settings = {**settings, "source": _source()}
    spec: str = _describe_once(type(objective), _constants(options), _constants(settings))
    return spec


@_run_when_traced
def report_names(spec: str) -> tuple[tuple[str, ...], ...]:
    return tuple(_spec.report_names(spec))


@_run_when_traced
def new_site() -> int:
    """A number for each call in a graph, so that a compiler does not take equal ones for one."""
    return next(_sites)


def as_tensors(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A call's small inputs, without those that are None. No gradient reaches them."""
    tensors = {}
    for name, value in inputs.items():
        if value is None:
            continue
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach() if value.requires_grad else value
        elif isinstance(value, int):
            tensors[name] = torch.full((), value, dtype=torch.int64, device="cpu")
        elif isinstance(value, float):  # With torch.full, each value would be compiled anew.
            tensors[name] = torch.ones((), dtype=torch.float64, device="cpu") * value
        else:
            with reading_arguments():
                dense = value.copy() if isinstance(value, np.ndarray) else value
                tensors[name] = torch.tensor(dense, device="cpu")
    return tensors
