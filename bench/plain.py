"""The workloads' losses in plain PyTorch: a peer as they stand, and the reference in float64."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.workloads import SEQUENCE_LENGTH, Tensors, Workload

Model = tuple[Tensor, Tensor]
Gradients = tuple[Tensor, Tensor, Tensor | None]
"""The loss, grad_input and grad_weight."""


def row_values(
    workload: Workload,
    student: Model,
    teacher: Model | None,
    labels: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """Each row's divergence, or its label's log-probability less the reference's."""

    def logits(model: Model) -> Tensor:
        z = model[0] @ model[1].T
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        z = z if bias is None else z + bias
        z = z if workload.scale == 1 else z * workload.scale
        return workload.softcap * torch.tanh(z / workload.softcap) if workload.softcap else z

    if workload.loss == "jsd":
        assert teacher is not None
        log_q, log_p = logits(student).log_softmax(-1), logits(teacher).log_softmax(-1)
        if workload.beta == 0:
            return (log_p.exp() * (log_p - log_q)).sum(-1) * (labels != -100)
        log_m = torch.logaddexp(log_q, log_p) - math.log(2)
        terms = log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)
        return terms.sum(-1) / 2 * (labels != -100)
    values = -F.cross_entropy(logits(student), labels, reduction="none")
    if teacher is not None:
        values = values + F.cross_entropy(logits(teacher), labels, reduction="none")
    return values


def reduce(workload: Workload, values: Tensor, labels: Tensor) -> Tensor:
    live = labels != -100
    if not workload.on_sequences:
        return values.sum() / live.sum() * (1 if workload.loss == "jsd" else -1)
    sums, lengths = (each.view(2, -1, SEQUENCE_LENGTH).sum(-1) for each in (values, live))
    if workload.loss == "dpo":
        return -F.logsigmoid(0.1 * (sums[0] - sums[1])).mean()
    log_odds = sums / lengths - torch.log(-torch.expm1(sums / lengths))
    return -0.1 * F.logsigmoid(log_odds[0] - log_odds[1]).mean() - sums[0].sum() / lengths[0].sum()


def loss(workload: Workload, student: Model, teacher: Model | None, labels: Tensor) -> Tensor:
    return reduce(workload, row_values(workload, student, teacher, labels), labels)


def reference(tensors: Tensors) -> Gradients:
    """In float64, a few rows at a time: first the rows' values, then their gradients."""
    workload, labels = tensors.workload, tensors.labels
    hidden, weight = (
        t.detach().double().requires_grad_() for t in (tensors.hidden, tensors.weight)
    )
    teacher = tensors.teacher and (tensors.teacher[0], tensors.teacher[1].double())

    def values_of(rows: slice) -> Tensor:
        other = teacher and (teacher[0][rows].double(), teacher[1])
        return row_values(workload, (hidden[rows], weight), other, labels[rows], tensors.bias)

    parts = [slice(at, at + 1024) for at in range(0, workload.rows, 1024)]
    with torch.no_grad():
        values = torch.cat([values_of(rows) for rows in parts])
    total = reduce(workload, values.requires_grad_(), labels)
    (weights,) = torch.autograd.grad(total, values)
    for rows in parts:
        values_of(rows).backward(weights[rows])
    assert hidden.grad is not None
    return total.detach(), hidden.grad, weight.grad
