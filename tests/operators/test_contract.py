"""What all operators promise: named errors, the same bits every time, and the caller's stream."""

import re

import pytest
import torch

import lossd
from bench.operators.library import bind, call, dyt_workspace, loss_outputs
from tests.conftest import has_gpu


def arguments(operator, rows=2, cols=6, device="cpu"):
    """Inputs and outputs that fit."""
    generator = torch.Generator().manual_seed(0)

    def make(names, *shape):
        return {name: torch.rand(shape, generator=generator).to(device) for name in names.split()}

    if operator in ("jsd", "kl", "tvd"):
        return make("student teacher", rows, cols), make("grad", rows, cols) | loss_outputs(
            rows, device
        )
    if operator == "cross_entropy":
        inputs = make("logits", rows, cols) | {"labels": torch.arange(rows, device=device) % cols}
        return inputs, make("grad", rows, cols) | loss_outputs(rows, device)
    if operator.startswith("rope"):
        inputs = make("q k", 1, rows, 3, cols) | make("cos sin", rows, cols)
        return inputs, make("q_out k_out", 1, rows, 3, cols)
    if "glu" in operator:
        outputs = "y" if operator.endswith("forward") else "grad_a grad_b"
        return make("a b grad_y", rows, cols), make(outputs, rows, cols)
    inputs = make("x grad_y", rows, cols) | make("alpha") | make("gamma beta", cols)
    if operator == "dyt_forward":
        return inputs, make("y", rows, cols)
    outputs = make("grad_x", rows, cols) | make("grad_alpha") | make("grad_gamma grad_beta", cols)
    return inputs | {"workspace": dyt_workspace(rows, cols, device)}, outputs


def bits(outputs):
    return [tensor.cpu().numpy().tobytes() for tensor in outputs.values()]


z = torch.zeros
MISFITS = [
    ("jsd", {"teacher": z(2, 7)}, "teacher has shape [2, 7], but must be [2, 6], since student"),
    ("jsd", {"student": z(1, 2, 6)}, "student has shape [1, 2, 6], but must be [rows, vocab]"),
    ("jsd", {"student": z(2, 0)}, "student has shape [2, 0]"),
    ("jsd", {"beta": 1.5}, "beta is 1.5, but must be in [0, 1]"),
    ("jsd", {"labels": z(3, dtype=torch.int64)}, "labels has shape [3], but must be [2]"),
    ("jsd", {"per_row": z(1, 3)}, "per_row has shape [1], but must be [2]"),
    ("jsd", {"totals": None}, "totals is null"),
    ("kl", {"eps": -1}, "eps is -1"),
    ("kl", {"elements": z(2, 5)}, "elements has shape [2, 5]"),
    ("kl", {"upstream": z(2)}, "upstream has shape [2], but must be [] unless the reduction"),
    ("kl", {"upstream": z(6), "reduction": "none"}, "upstream has shape [6]"),
    ("kl", {"upstream": z(()).half()}, "upstream is float16, but must be float32"),
    ("kl", {"upstream": z(()), "grad": None}, "upstream is given, but grad is not"),
    ("tvd", {"denominator": 0}, "denominator is 0"),
    ("tvd", {"denominator": 2, "reduction": "sum"}, "denominator is only for a mean"),
    ("tvd", {"teacher": z(6, 2).T}, "and strides [1, 2], but its last stride must be 1"),
    ("tvd", {"grad": z(6).expand(2, 6)}, "and strides [0, 1], but an output's elements must not"),
    ("cross_entropy", {"grad": z(6, 2)}, "grad has shape [6, 2], but must be [2, 6]"),
    ("cross_entropy", {"labels": None}, "labels has shape [0], but must be [2]"),
    ("cross_entropy", {"class_weights": z(5)}, "class_weights has shape [5], but must be [6]"),
    ("cross_entropy", {"class_weights": z(6), "denominator": 2}, "label_weight must be given"),
    ("cross_entropy", {"upstream": z(2, 6), "reduction": "none"}, "must be [] or [rows]"),
    ("cross_entropy", {"reduction": "batchmean"}, "reduction is batchmean"),
    ("cross_entropy", {"softcap": 0}, "softcap is 0"),
    ("cross_entropy", {"label_smoothing": 2}, "label_smoothing is 2"),
    ("dyt_forward", {"gamma": z(5)}, "gamma has shape [5], but must be [6], since x has shape"),
    ("dyt_forward", {"alpha": z(6)}, "alpha has shape [6], but must be [] or [1]"),
    ("dyt_forward", {"x": z(1).expand(2**30, 2**11)}, "their product at most 2^40"),
    ("dyt_backward", {"workspace": z(3)}, "workspace has shape [3], but must be at least [13]"),
    ("dyt_backward", {"grad_beta": z(1, 6)}, "grad_beta has shape [1, 6]"),
    ("swiglu_forward", {"b": z(2, 3)}, "b has shape [2, 3], but must be [2, 6], since a has"),
    ("geglu_backward", {"a": z(12)}, "a has shape [12], but must be [rows, cols]"),
    ("rope_forward", {"q": z(1, 2, 3, 5)}, "q has shape [1, 2, 3, 5], but must be [batch,"),
    ("rope_forward", {"k": z(1, 3, 3, 6)}, "k has shape [1, 3, 3, 6], but must be [1, 2, heads"),
    ("rope_forward", {"cos": z(2, 4)}, "cos has shape [2, 4], but must be [2, width]"),
    ("rope_backward", {"sin": z(2, 3)}, "sin has shape [2, 3], but must be [2, 6], since cos"),
    ("rope_backward", {"k_out": z(1, 2, 1, 6)}, "k_out has shape [1, 2, 1, 6]"),
]
OPERATORS = sorted({operator for operator, _, _ in MISFITS})


@pytest.mark.parametrize(("operator", "change", "message"), MISFITS)
def test_a_misfit_is_named_and_nothing_is_written(operator, change, message):
    inputs, outputs = arguments(operator)
    before = bits(outputs)
    with pytest.raises(lossd.InvalidArgument, match=re.escape(message)):
        call(operator, **(inputs | outputs | change))
    assert bits(outputs) == before


@pytest.mark.parametrize("operator", OPERATORS)
def test_results_have_the_same_bits_whatever_the_threads(tensor_device, operator):
    inputs, outputs = arguments(operator, 300, 520, tensor_device)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)  # The operators share PyTorch's OpenMP.
            call(operator, **inputs, **outputs)
            results.append(bits(outputs))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("operator", OPERATORS)
def test_all_work_goes_to_the_callers_stream_so_a_graph_can_hold_it(operator):
    inputs, outputs = arguments(operator, 300, 520, "cuda")
    call(operator, **inputs, **outputs)
    expected = bits(outputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bind(operator, **inputs, **outputs, check_labels=False)()
    for tensor in outputs.values():
        tensor.fill_(7)
    graph.replay()
    assert bits(outputs) == expected
