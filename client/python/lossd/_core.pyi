"""The binding, from client/binding. An Array is what Kind.export gives."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = Any

SCHEDULE_SIZE: int
XLA_HANDLERS: dict[str, object]

class FusedLoss:
    def __init__(
        self,
        spec: str,
        arrays: Mapping[str, _Array],
        inputs: _Array,
        sizes: Sequence[int],
        sequences: int | None,
        stream: int,
        schedule: Sequence[int] | None,
    ) -> None: ...
    @property
    def schedule(self) -> list[int]: ...
    @property
    def saved_bytes(self) -> int: ...
    @property
    def forward_bytes(self) -> int: ...
    @property
    def backward_bytes(self) -> int: ...
    def set_gradients(self, input: _Array, weight: _Array, bias: _Array) -> None: ...
    def forward(
        self,
        saved: _Array,
        workspace: _Array,
        report: _Array,
        row_weights: _Array,
        entropy_weights: _Array,
    ) -> None: ...
    def backward(self, saved: _Array, workspace: _Array, upstream: _Array) -> None: ...

def name_report(spec: str, /) -> tuple[list[str], list[str], list[str]]: ...
def check_head(spec: str, vocab: int, hidden: int, /) -> None: ...
def parse_bytes(text: str, /) -> int: ...
def distribution_loss(
    spec: str,
    arrays: Mapping[str, _Array],
    inputs: _Array,
    sizes: Sequence[int],
    scratch: _Array,
    per_row: _Array,
    totals: _Array,
    stream: int,
    /,
) -> None: ...
def run_operator(
    name: str, arrays: Mapping[str, _Array], numbers: Mapping[str, float], stream: int, /
) -> None: ...
def dyt_workspace_size(rows: int, hidden: int, /) -> int: ...
