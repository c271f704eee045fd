"""The two passes of a fused loss, on arrays of any kind and with that kind's memory and stream."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lossd import _core
from lossd._base import spec as _spec
from lossd._base.arrays import Array, float_dtype, kind_of
from lossd._base.checks import check_base, check_head, check_inputs, check_rows
from lossd._base.host_inputs import HostInputs


class Gradients(NamedTuple):
    input: Array | None
    weight: Array | None
    bias: Array | None
    """In float32."""


def _prefixes(arrays: Mapping[str, Array]) -> list[str]:
    """What each head's arrays are named with: "" for the student's, "teacher_" and so on."""
    return [name.removesuffix("weight") for name in arrays if name.endswith("weight")]


def check(arrays: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
    """`arrays` has hidden and BorrowedHead.arrays(), and each teacher's after its prefix."""
    prefixes, shape = _prefixes(arrays), tuple(arrays["hidden"].shape)
    for prefix in prefixes:
        check_head(arrays[f"{prefix}weight"], arrays.get(f"{prefix}bias"))
        if f"{prefix}base" in arrays:
            check_base(arrays[f"{prefix}base"], arrays[f"{prefix}weight"])
    check_inputs(shape, arrays["weight"].shape[0], inputs)
    for prefix in filter(None, prefixes):
        check_rows("teacher_hidden", arrays[f"{prefix}hidden"].shape, shape[:-1], has_width=True)


def operand_dtypes(arrays: Mapping[str, Array], cast: str | None) -> dict[str, str]:
    """What each array is computed in. `cast` is for the student's hidden states and weight."""
    dtypes = {name: "float32" for name in arrays if not name.endswith("base")}
    for prefix in _prefixes(arrays):
        hidden, weight, to = f"{prefix}hidden", f"{prefix}weight", None if prefix else cast
        leading = arrays.get(f"{prefix}base", arrays[weight])
        dtypes[weight] = float_dtype("the weight", to or leading.dtype)
        own = float_dtype(hidden, to or arrays[hidden].dtype)
        # Widening loses nothing. Any other difference is the engine's to refuse.
        dtypes[hidden] = "float32" if dtypes[weight] == "float32" else own
    return dtypes


def base_of(arrays: Mapping[str, Array], name: str) -> Array | None:
    """The frozen columns that go before that array's, if it is a weight that has any."""
    return arrays.get(name.replace("weight", "base")) if name.endswith("weight") else None


def _side_by_side(base: Array, weight: Array, dtype: str) -> Array:
    kind, (vocab, columns) = kind_of(weight), base.shape
    whole = kind.empty((vocab, columns + weight.shape[1]), dtype)
    whole[:, :columns], whole[:, columns:] = kind.adopt(base), kind.adopt(weight)
    return whole


class FusedLoss:
    """Holds the arrays, or their casts, for as long as it lasts."""

    def __init__(
        self,
        spec: str,
        arrays: Mapping[str, Array],
        inputs: HostInputs,
        schedule: Sequence[int] | None = None,
    ) -> None:
        self._settings = _spec.read(spec)
        self._shape = tuple(arrays["hidden"].shape)
        self._kind = kind_of(arrays["hidden"])
        self._weight_shape = tuple(arrays["weight"].shape)
        self._arrays, exported, self._has_copies = {}, {}, False
        for name, dtype in operand_dtypes(arrays, self._settings.get("cast")).items():
            array, base = arrays[name], base_of(arrays, name)
            kind = kind_of(array)
            cast = kind.cast(array, dtype) if base is None else _side_by_side(base, array, dtype)
            own = self._arrays[name] = kind.as_rows(cast) if cast.ndim > 1 else kind.dense(cast)
            self._has_copies |= own is not array and kind.address(own) != kind.address(array)
            exported[name] = kind.export(own)
        sequences = self._shape[0] if len(self._shape) == 3 else None
        self._call = _core.FusedLoss(
            spec, exported, *inputs, sequences, self._kind.stream(), schedule
        )

    @property
    def schedule(self) -> list[int]:
        return self._call.schedule

    @property
    def borrows(self) -> bool:
        """Whether the passes work in the gradients' memory.

        The gradients must then be set before the forward pass, and a backward pass uses up what
        that has saved.
        """
        return self._call.borrows

    def release_arrays(self) -> bool:
        """Stops holding the arrays, which the caller must then keep alive.

        Returns whether it can still run a pass. It cannot if it has been reading copies of them.
        """
        self._arrays.clear()
        return not self._has_copies

    def allocate_gradients(self, sums: Sequence[Array | None] = (None, None)) -> Gradients:
        """And sets them. If the spec says `adds`, the weight's and the bias's go to `sums`."""
        settings, empty = self._settings, self._kind.empty
        weight, bias = sums
        shape = self._weight_shape
        if not settings.get("adds"):
            weight = empty(shape, settings["grad_weight"]) if "grad_weight" in settings else None
            bias = empty(shape[:1], "float32") if settings.get("grad_bias") else None
        of_input = empty(self._shape, settings["grad_input"]) if "grad_input" in settings else None
        return self.set_gradients(Gradients(of_input, weight, bias))

    def set_gradients(self, gradients: Gradients) -> Gradients:
        rows = None if gradients.input is None else self._kind.as_rows(gradients.input)
        self._call.set_gradients(*map(self._export, (rows, *gradients[1:])))
        return gradients

    def forward(
        self, report: Array | None, weights: Sequence[Array | None] = (None, None)
    ) -> Array:
        """Returns what it has saved. `weights` are for a spec that says weighs_entropy."""
        saved = self._kind.empty((self._call.saved_bytes,), "uint8")
        workspace = self._kind.empty((self._call.forward_bytes,), "uint8")
        self._call.forward(*map(self._export, (saved, workspace, report, *weights)))
        return saved

    def backward(self, saved: Array, upstream: Array | None = None) -> None:
        """`upstream` is float32, without gaps."""
        workspace = self._kind.empty((self._call.backward_bytes,), "uint8")
        self._call.backward(*map(self._export, (saved, workspace, upstream)))

    def _export(self, array: Array | None) -> object:
        return None if array is None else self._kind.export(array)
