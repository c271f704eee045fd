"""The entry point of the route that needs no server."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from lossd import distribution
from lossd._arrays import Array, float_dtype, kind_of
from lossd._binding import core
from lossd._inputs import SMALL_INPUTS, TOP_K, check_distributions, check_head
from lossd.arguments import Arguments, checked
from lossd.borrowed_head import BorrowedHead
from lossd.engine import _distribution, _fused, _report, _spec
from lossd.errors import InvalidArgument, reading_arguments
from lossd.norm import Norm, norm_to_proto
from lossd.objectives import Objective
from lossd.result import Result
from lossd.teacher_states import TeacherStates

if TYPE_CHECKING:
    from typing_extensions import Unpack

ON_A_SERVER = (
    "a lossd.Head or a teacher by name is on a server, and a lossd.Engine cannot read it; leave "
    "out client=, or pass the lossd.Client that it came from"
)


def _adopted(array: Array, dtype: object = None) -> Array:
    kind = kind_of(array)
    array = kind.adopt(array)
    return array if dtype is None else kind.cast(array, float_dtype("dtype", dtype))


class Engine:
    """Computes in this process, on the device of a call's arrays. Pass it wherever client= is.

    It uses the caller's stream and allocator, holds nothing, and is safe to share between threads.

    Args:
        workspace: the most memory that a call may hold besides its inputs and its results, in
            bytes or as in "512MiB". Less is slower. By default a call takes the least with which
            it runs at about full speed.
        portable_kernels: uses the kernels for any GPU, even on Hopper.
    """

    def __init__(
        self, workspace: int | str | None = None, *, portable_kernels: bool = False
    ) -> None:
        try:
            self.workspace = None if workspace is None else core.parse_bytes(str(workspace)) or None
        except InvalidArgument as error:
            raise InvalidArgument(f"workspace is {workspace!r}; {error}") from None
        self.portable_kernels = bool(portable_kernels)

    def __repr__(self) -> str:
        return f"Engine(workspace={self.workspace}, portable_kernels={self.portable_kernels})"

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def settings(self) -> dict[str, object]:
        """Its part of a call's spec."""
        return {"workspace": self.workspace, "portable_kernels": self.portable_kernels}

    @reading_arguments()
    def put_head(
        self,
        name: str,
        weight: Array,
        bias: Array | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        *,
        dtype: object = None,
        norm: Norm | None = None,
        keep: bool = False,
        progress: object = None,
    ) -> BorrowedHead:
        """As Client.put_head. It sends and keeps nothing, and copies only to cast."""
        if dtype is not None or not hasattr(weight, "shape"):
            weight = _adopted(weight, dtype and float_dtype("the weight", dtype))
        bias = bias if bias is None or hasattr(bias, "shape") else _adopted(bias)
        check_head(weight, bias)
        float_dtype("the weight", weight.dtype)
        head = BorrowedHead(weight, bias, logit_scale, softcap)
        if norm is not None:
            header = norm_to_proto(norm, weight.shape[1])
            both = (header.norm_weight + header.norm_bias).ljust(2 * len(header.norm_weight), b"\0")
            given = {field.name: value for field, value in header.spec.norm.ListFields()}
            head = dataclasses.replace(
                head,
                norm=kind_of(weight).from_host(
                    np.frombuffer(both, np.float32).reshape(2, -1).copy()
                ),
                norm_settings=(("norm", given.pop("kind") - 1), *given.items()),
            )
        core.check_head(_spec.write(head.settings()), *weight.shape)
        return head

    @reading_arguments()
    def compute(self, objective: Objective, **arguments: Unpack[Arguments]) -> Result:
        """As Client.compute. On a GPU it returns once the work is queued."""
        given = checked(objective, arguments, BorrowedHead)
        if isinstance(given.get("teacher_hidden"), TeacherStates):
            raise InvalidArgument(ON_A_SERVER)
        if "accumulator" in given:
            raise InvalidArgument("an accumulator is on a server; use lossd.torch.HeadAccumulator")
        arrays: dict[str, Array] = {}
        settings = self.settings()
        for prefix in ("", "teacher_") if "teacher_head" in given else ("",):
            head: BorrowedHead = given[f"{prefix}head"]
            arrays |= {name: _adopted(array) for name, array in head.arrays(prefix).items()}
            arrays[f"{prefix}hidden"] = _adopted(given[f"{prefix}hidden"], given.get("dtype"))
            settings |= head.settings(prefix)
        named = {name: given[name] for name in (*SMALL_INPUTS, *TOP_K) if name in given}
        named |= _spec.denominators(given.get("denominator"))
        inputs = {name: _adopted(array) for name, array in named.items()}
        _fused.check(arrays, inputs)

        own = _fused.operand_dtypes(arrays, None)
        of_head = float_dtype("the gradient's dtype", given.get("grad_weight_dtype", own["weight"]))
        of_input = given.get("grad_input_dtype", arrays["hidden"].dtype)
        grad_weight = given.get("grad_weight", False)
        settings |= {name: given.get(name) for name in ("ignore_index", "cut_vocab", "precision")}
        settings |= {
            "inputs": ",".join(inputs),
            "has_teacher": "teacher_head" in given,
            "upstream_scale": float(given.get("upstream_scale", 1)),
            "grad_weight": of_head if grad_weight else None,
            "grad_bias": bool(given.get("grad_bias", grad_weight and "bias" in arrays)),
        }
        if given.get("grad_input", True):
            settings["grad_input"] = float_dtype("grad_input_dtype", of_input)
        spec = _spec.describe(objective, settings)

        kind, rows = kind_of(arrays["hidden"]), tuple(arrays["hidden"].shape[:-1])
        call = _fused.FusedLoss(spec, arrays, _fused.Fetched.of(kind, inputs))
        names = _spec.report_names(spec)
        report = kind.empty((_report.report_size(names, rows, inputs),), "float32")
        gradients = call.allocate_gradients()
        call.backward(call.forward(report))
        return dataclasses.replace(
            _report.unpack(report, names, rows, lambda ids: kind.cast(ids, "int64")),
            grad_input=gradients.input,
            grad_weight=gradients.weight,
            grad_bias=None if gradients.bias is None else kind.cast(gradients.bias, of_head),
        )

    @reading_arguments()
    def compute_distribution(
        self,
        objective: distribution.Objective,
        student: Array,
        teacher: Array | None = None,
        **arguments: Unpack[distribution.Arguments],
    ) -> distribution.Result:
        """As Client.compute_distribution."""
        given: dict[str, Any] = distribution.checked(objective, arguments)
        student, teacher = _adopted(student), None if teacher is None else _adopted(teacher)
        named = {name: it for name, it in given.items() if name in ("labels", "class_weights")}
        named |= _spec.denominators(given.get("denominator"))
        inputs = {name: _adopted(array) for name, array in named.items()}
        check_distributions(student, teacher, inputs.get("labels"))
        kind, ignore_index = kind_of(student), given.get("ignore_index", -100)
        fetched = _fused.Fetched.of(kind, inputs)
        grad_dtype = float_dtype("student", student.dtype) if given.get("grad", True) else None
        if "grad_dtype" in given:
            grad_dtype = float_dtype("grad_dtype", given["grad_dtype"])
        scale = given.get("upstream_scale")
        scored = _distribution.score(
            _spec.describe(objective, {"inputs": ",".join(inputs), "ignore_index": ignore_index}),
            student,
            teacher,
            fetched,
            grad_dtype=grad_dtype,
            upstream=None if scale is None else kind.from_host(np.array(float(scale), np.float32)),
            elements=bool(given.get("elements")),
        )

        per_row, totals = {"loss": scored.per_row["loss"]}, {}
        live_rows = int(np.prod(student.shape[:-1]))
        if "labels" in inputs:
            labels = fetched.values[: fetched.sizes[0]]
            live_rows = int((live := labels != ignore_index).sum())
        if isinstance(objective, distribution.CrossEntropy):
            per_row = scored.per_row | {
                "prediction": kind.cast(scored.per_row["prediction"], "int64")
            }
            predicted, z_loss = kind.to_hosts([per_row["prediction"], per_row["z_loss"]])
            totals["accuracy"] = (float((live & (predicted == labels)).sum()), float(live_rows))
            totals["z_loss"] = (float(z_loss.sum(dtype=np.float64)), float(live_rows))
        return distribution.Result(
            scored.loss, scored.grad, scored.elements, per_row, totals, live_rows
        )
