"""What a trainer would use in process instead, and the floor that all are measured against."""

import functools
import operator
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from bench import plain
from bench.workloads import SEQUENCE_LENGTH, Tensors, Workload

Loss = Callable[[], Tensor]

_TRL_COLUMNS = 32768  # What its trainers use.


def floor(tensors: Tensors) -> Callable[[], None]:
    """The loss's bare GEMMs, whole, on the live rows, with results in the operands' type.

    Heads are padded to a multiple of 64 rows, since an odd size alone makes cuBLAS far slower.
    """

    def padded(head: Tensor) -> Tensor:
        return torch.nn.functional.pad(head.detach(), (0, 0, 0, -len(head) % 64))

    hidden, weight = tensors.hidden.detach()[tensors.live], padded(tensors.weight)
    models = [(hidden, weight)]
    if tensors.teacher is not None:
        models.append((tensors.teacher[0][tensors.live], padded(tensors.teacher[1])))
    logits = hidden.new_empty(len(hidden), len(weight))
    grad = torch.empty_like(logits).normal_(std=1e-3)
    grad_input, grad_weight = torch.empty_like(hidden), torch.empty_like(weight)

    def gemms() -> None:
        for rows, head in models:
            torch.mm(rows, head.T, out=logits)
        torch.mm(grad, weight, out=grad_input)
        if not tensors.workload.frozen:
            torch.mm(grad.T, hidden, out=grad_weight)

    return gemms


def liger(tensors: Tensors) -> dict[str, Loss]:
    if find_spec("liger_kernel") is None:
        return {}
    from liger_kernel import chunked_loss
    from liger_kernel.transformers import fused_linear_cross_entropy, fused_linear_jsd

    hidden, weight, labels = tensors.hidden, tensors.weight, tensors.labels
    kind, beta, teacher = tensors.workload.loss, tensors.workload.beta, tensors.teacher
    if kind == "cross_entropy":
        module = fused_linear_cross_entropy.LigerFusedLinearCrossEntropyLoss()
        return {"Liger Triton": lambda: module(weight, hidden, labels)}
    if kind == "jsd":
        assert teacher is not None
        modules = {"Liger Triton": fused_linear_jsd.LigerFusedLinearJSD(beta)}
        for size in (1024, 4096)[: 1 + (len(hidden) > 1024)]:
            modules[f"Liger chunked {size}"] = chunked_loss.LigerFusedLinearJSDLoss(
                weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta, chunk_size=size
            )
        arguments = (hidden, weight, *teacher, labels)
        return {name: functools.partial(module, *arguments) for name, module in modules.items()}

    paired = getattr(chunked_loss, f"LigerFusedLinear{kind.upper()}Loss")()
    return {"Liger chunked": lambda: paired(*paired_arguments(tensors))[0]}


def paired_arguments(tensors: Tensors) -> tuple[Tensor | None, ...]:
    """Of the modules for DPO and ORPO."""

    def padded(rows: Tensor) -> Tensor:
        return rows.view(-1, SEQUENCE_LENGTH, *rows.shape[1:])

    teacher = tensors.teacher
    others = () if teacher is None else (None, padded(teacher[0]), teacher[1])
    return tensors.weight, padded(tensors.hidden), padded(tensors.labels), *others


def trl(tensors: Tensors) -> dict[str, Loss]:
    """Its two per-token kernels, given the live rows, as its trainers call them."""
    if find_spec("trl") is None:
        return {}

    def log_probs(model: plain.Model, labels: Tensor) -> Tensor:
        from trl.kernels import ChunkedLogProbFunction

        values: Tensor = ChunkedLogProbFunction.apply(
            *model, None, labels, 1.0, _TRL_COLUMNS, None, 1.0, ()
        )[0]
        return values

    def row_values(
        workload: Workload, student: plain.Model, teacher: plain.Model | None, labels: Tensor
    ) -> Tensor:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        if teacher is None:
            return log_probs(student, labels)
        if workload.loss == "dpo":
            return log_probs(student, labels) - log_probs(teacher, labels)
        arguments = (*student, None, *teacher, None, workload.beta)
        values: Tensor = ChunkedDivergenceFunction.apply(*arguments)[0]
        return values

    return {"TRL": functools.partial(_on_live_rows, tensors, row_values)}


def cross_entropies(tensors: Tensors) -> dict[str, Loss]:
    """The libraries that have no other loss, and Liger's two kernels in CuTe."""
    if tensors.workload.loss != "cross_entropy":
        return {}

    def call(module: str, name: str, **options: int) -> Tensor:
        function = operator.attrgetter(name)(import_module(module))
        value: Tensor = function(tensors.hidden, tensors.weight, tensors.labels, **options)
        return value

    def liger_cute(module: str, name: str) -> Tensor:
        return call(f"liger_kernel.ops.cutedsl.ops.{module}", f"{name}.apply").mean()

    peers: dict[str, Loss] = {}
    if find_spec("cut_cross_entropy"):
        peers["Cut Cross-Entropy"] = lambda: call("cut_cross_entropy", "linear_cross_entropy")
    if find_spec("quack"):
        for size in (1024, 4096, 8192):
            peers[f"QuACK {size}"] = functools.partial(
                call, "quack.linear_cross_entropy", "chunked_linear_cross_entropy", chunk_size=size
            )
    if find_spec("liger_kernel") and find_spec("cutlass"):
        peers["Liger CuTe"] = lambda: liger_cute(
            "fused_linear_cross_entropy_sm90", "LigerFusedLinearCrossEntropySM90Function"
        )
        peers["Liger CuTe, scaled"] = lambda: liger_cute(
            "fused_scaled_cross_entropy_sm90", "LigerFusedScaledCrossEntropySM90Function"
        )
    return peers


def _on_live_rows(tensors: Tensors, row_values: Callable[..., Tensor]) -> Tensor:
    workload, weight, teacher = tensors.workload, tensors.weight, tensors.teacher
    if not workload.ignored:
        values = row_values(workload, (tensors.hidden, weight), teacher, tensors.labels)
        return plain.reduce(workload, values, tensors.labels)
    live = tensors.live.nonzero()[:, 0]
    other = teacher and (teacher[0][live], teacher[1])
    values = row_values(workload, (tensors.hidden[live], weight), other, tensors.labels[live])
    whole = values.new_zeros(workload.rows).index_copy(0, live, values)
    return plain.reduce(workload, whole, tensors.labels)


def _negative_log_likelihoods(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    log_probs = (hidden @ weight.T).float().log_softmax(-1)
    return torch.nn.functional.nll_loss(log_probs, labels, reduction="none")


def pytorch(tensors: Tensors) -> dict[str, Loss]:
    workload, weight, teacher = tensors.workload, tensors.weight, tensors.teacher
    arguments = (workload, (tensors.hidden, weight), teacher, tensors.labels)
    peers: dict[str, Loss] = {"PyTorch eager": functools.partial(plain.loss, *arguments)}
    if workload.loss == "cross_entropy" and hasattr(torch.nn, "LinearCrossEntropyOptions"):
        for size in (1024, 4096):
            peers[f"PyTorch chunked {size}"] = functools.partial(
                torch.nn.functional.linear_cross_entropy,
                *(tensors.hidden, weight, tensors.labels),
                options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size),
            )
    if weight.device.type == "cpu":
        return peers
    if workload.loss == "cross_entropy":  # On some machines this wording compiles better.
        unreduced = torch.compile(_negative_log_likelihoods, dynamic=False)
        peers["torch.compile, nll_loss"] = lambda: unreduced(*arguments[1], tensors.labels).mean()
    compiled = torch.compile(plain.row_values, dynamic=False)
    return peers | {"torch.compile, live rows": functools.partial(_on_live_rows, tensors, compiled)}


def step(tensors: Tensors, loss: Loss) -> plain.Gradients:
    """Forward and backward."""
    value = loss()
    if not tensors.weight.requires_grad:
        return value.detach(), torch.autograd.grad(value, tensors.hidden)[0], None
    grad_input, grad_weight = torch.autograd.grad(value, (tensors.hidden, tensors.weight))
    return value.detach(), grad_input, grad_weight
