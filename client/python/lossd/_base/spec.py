"""The part of a call that is not arrays, as the text that client/binding/spec.h reads.

A compiled graph can hold text, and be cached by it.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from lossd import _core
from lossd.v1 import compute_pb2

_CACHED = 4096


def write(settings: Mapping[str, object]) -> str:
    """Leaves out those that are None."""

    def value(it: Any) -> str:
        if isinstance(it, str):
            return f"s{quote(it, safe=',')}"
        return f"f{it!r}" if isinstance(it, float) else f"i{int(it)}"

    return " ".join(f"{name}={value(it)}" for name, it in settings.items() if it is not None)


@functools.lru_cache(_CACHED)
def read(spec: str) -> Mapping[str, Any]:
    types: dict[str, Any] = {"f": float, "i": int, "s": unquote}
    words = (word.partition("=") for word in spec.split())
    return {name: types[value[0]](value[1:]) for name, _, value in words}


@functools.lru_cache(_CACHED)
def amended(spec: str, **changes: object) -> str:
    return write({**read(spec), **changes})


def listed(spec: str, setting: str) -> list[str]:
    return [name for name in read(spec).get(setting, "").split(",") if name]


def describe(objective: Any, settings: Mapping[str, Any]) -> str:
    """Values pass through the protocol's messages, so that both routes refuse the same ones."""
    message: Any = objective.to_proto()
    loss = message.WhichOneof("kind")
    options = {f"loss.{field.name}": value for field, value in getattr(message, loss).ListFields()}
    shared = ("ignore_index", "cut_vocab", "precision", "upstream_scale")
    given: dict[str, Any] = {name: settings.get(name) for name in shared}
    header = compute_pb2.ComputeHeader(**given)
    checked = dict.fromkeys(shared) | {field.name: value for field, value in header.ListFields()}
    on_sequences = getattr(objective, "on_sequences", None)
    return write({"loss": loss, **options, "on_sequences": on_sequences, **settings, **checked})


class ReportNames(NamedTuple):
    metrics: tuple[str, ...]
    per_row: tuple[str, ...]
    per_sequence: tuple[str, ...]


@functools.lru_cache(_CACHED)
def report_names(spec: str) -> ReportNames:
    """Raises as the call would for a bad option, or for an input that is missing or has no use."""
    return ReportNames(*map(tuple, _core.name_report(spec)))
