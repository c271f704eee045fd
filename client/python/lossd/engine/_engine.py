"""The entry point of the route that needs no server."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from lossd import _core, distribution
from lossd._base import report as _report
from lossd._base import spec as _spec
from lossd._base.arrays import Array, adopted, float_dtype, kind_of, to_host
from lossd._base.checks import check_base, check_head
from lossd._base.host_inputs import HostInputs
from lossd.client import Client, default_client, parse_bytes
from lossd.engine import _distribution, _fused, _teachers
from lossd.errors import InvalidArgument, reading_arguments
from lossd.head import BorrowedHead, Norm, norm_settings, norm_to_proto
from lossd.objectives import LogProbs
from lossd.request import Request, takes_request
from lossd.result import Result
from lossd.teacher import Teacher, TeacherStates

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Engine:
    """Computes in this process, on the device of a call's arrays. Pass it wherever client= is.

    It uses the caller's stream and allocator, holds nothing, and is safe to share between threads.

    - Weights are read where they lie, with any vocabulary, alignment or row stride. One is copied
      only to be cast, as under autocast, or if its rows have gaps, as when it is transposed.
    - Gradients have their tensors' dtypes, and keep their error bounds under any upstream gradient,
      such as fp16's loss scale. There is no second derivative, so `create_graph=True` is refused.
    - A call waits for the GPU once to read the labels and other small inputs, and a loss on
      sequences waits once more. A CUDA graph therefore cannot capture a loss.
    - Under `torch.compile` a loss is a registered operator, and `fullgraph=True` works. Without
      that, PyTorch breaks the graph once at a fused loss. Changing an option compiles again, and
      changing a length or a denominator does so once.
    - A teacher's tensors may come from inference mode, outside `torch.compile`. All but its weight
      are then copied for the backward pass.

    Args:
        workspace: the most memory that a call may hold besides its inputs, its results and about
            100 bytes a row, in bytes or as in "512MiB". Less is slower, and too little is refused
            with a size that would do. By default a call takes the least with which it runs at
            about full speed.
        portable_kernels: uses the kernels for any GPU, even on Hopper.
    """

    def __init__(
        self, workspace: int | str | None = None, *, portable_kernels: bool = False
    ) -> None:
        self.workspace = None if workspace is None else parse_bytes("workspace", workspace) or None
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
        base: BorrowedHead | None = None,
    ) -> BorrowedHead:
        """As Client.put_head. It sends and keeps nothing, and copies only to cast."""
        if dtype is not None or not hasattr(weight, "shape"):
            weight = adopted(weight, dtype and float_dtype("the weight", dtype))
        bias = bias if bias is None or hasattr(bias, "shape") else adopted(bias)
        check_head(weight, bias)
        float_dtype("the weight", weight.dtype)
        head = BorrowedHead(weight, bias, logit_scale, softcap)
        vocab, hidden = weight.shape
        if base is not None:
            frozen = _teachers.borrowed("base", base).weight
            if base.base is not None:
                raise InvalidArgument("base must be a head that has none itself")
            check_base(frozen, weight)
            head, hidden = dataclasses.replace(head, base=frozen), hidden + frozen.shape[1]
        if norm is not None:
            header = norm_to_proto(norm, hidden)
            both = (header.norm_weight + header.norm_bias).ljust(2 * len(header.norm_weight), b"\0")
            head = dataclasses.replace(
                head,
                norm=kind_of(weight).from_host(
                    np.frombuffer(both, np.float32).reshape(2, -1).copy()
                ),
                norm_settings=norm_settings(header.spec.norm),
            )
        _core.check_head(_spec.write(head.settings()), vocab, hidden)
        return head

    def teacher(
        self,
        name: str | os.PathLike[str],
        tokenizer: Any,
        *,
        wait: float = 0.0,
        version: str | bytes | None = None,
        server: Client | None = None,
    ) -> Teacher:
        """As Client.teacher of `server`, by default $LOSSD_ADDRESS's, for losses that run here.

        A pathlib.Path is a folder from `lossd precompute`, which is read with no server.

        The teacher's head comes once, and its states start to come when it is called. Up to 2 GiB
        of them for each teacher wait on the host, and any more come when they are needed.
        """
        if isinstance(name, os.PathLike):
            teacher = _teachers.in_folder(name, tokenizer, version)
        else:
            client = server or default_client()
            teacher = client.teacher(name, tokenizer, wait=wait, version=version)
        teacher.route = self
        return teacher

    @takes_request
    def compute(self, request: Request) -> Result:
        """As Client.compute. On a GPU it returns once the work is queued."""
        return self._compute(request)

    def score_teacher(
        self, objective: LogProbs, states: TeacherStates, labels: Array, ignore_index: int
    ) -> Result:
        """As Client.score_teacher."""
        (teacher,), kind = states.teachers, kind_of(labels)
        padded = _teachers.teacher_of_row(states, states.teachers) < 0
        for row in np.flatnonzero(padded & (to_host(labels).reshape(-1) != ignore_index))[:1]:
            _core.refuse_padded_row(int(row))
        head, hidden = teacher.copy.head(kind), _teachers.read_rows(states, teacher, kind)
        return self._compute(
            Request(
                objective,
                hidden=hidden.reshape(*labels.shape, hidden.shape[-1]),
                head=head,
                labels=labels,
                ignore_index=ignore_index,
                grad_input=False,
            )
        )

    def _compute(self, request: Request) -> Result:
        if request.accumulator is not None:
            raise InvalidArgument("an accumulator is on a server; use lossd.torch.HeadAccumulator")
        head, hidden = _teachers.borrowed("head", request.head), adopted(request.hidden)
        teachers = _teachers.teachers_of(request, hidden)
        arrays = {"hidden": hidden, **head.arrays(), **teachers.arrays}
        by_name = isinstance(request.teacher_hidden, TeacherStates)
        for name, array in arrays.items():
            is_cast = name == "hidden" or (name == "teacher_hidden" and not by_name)
            arrays[name] = adopted(array, request.dtype if is_cast else None)
        inputs = {name: adopted(it) for name, it in (request.inputs() | teachers.inputs).items()}
        _fused.check(arrays, inputs)

        of_head = _fused.operand_dtypes(arrays, None)["weight"]
        wanted = request.wanted(arrays["hidden"].dtype, of_head, "bias" in arrays)
        settings = self.settings() | head.settings() | teachers.settings | request.settings()
        settings |= {
            "inputs": ",".join(inputs),
            "grad_input": wanted.input,
            "grad_weight": wanted.weight,
            "grad_bias": bool(wanted.bias),
            "lends": True,
        }
        spec = _spec.describe(request.objective, settings)

        kind, rows = kind_of(arrays["hidden"]), tuple(arrays["hidden"].shape[:-1])
        call = _fused.FusedLoss(spec, arrays, HostInputs.of(kind, inputs))
        names = _spec.report_names(spec)
        report = kind.empty((_report.report_size(names, rows, inputs),), "float32")
        gradients = call.allocate_gradients()
        call.backward(call.forward(report))
        return dataclasses.replace(
            _report.unpack(report, names, rows, lambda ids: kind.cast(ids, "int64")),
            grad_input=gradients.input,
            grad_weight=gradients.weight,
            grad_bias=wanted.bias and kind.cast(gradients.bias, wanted.bias),
        )

    @reading_arguments()
    def compute_distribution(
        self,
        objective: distribution.Objective,
        student: Array,
        teacher: Array | None = None,
        **keywords: Unpack[distribution.Arguments],
    ) -> distribution.Result:
        """As Client.compute_distribution."""
        request = distribution.Request(objective, student, teacher, keywords)
        return _distribution.compute(request)
