"""lossd.torch's modules on full distributions."""

import inspect

import pytest
import torch

import lossd.torch
from tests.bounds import assert_gradient, assert_within
from tests.conftest import has_gpu
from tests.manual import blocks_of
from tests.operators import support
from tests.operators.support import Arena, assert_rounded, leaves

pytestmark = pytest.mark.both_routes

CASES = [
    ("JSD", "jsd", {"beta": 0.9}, "batchmean"),
    ("KLDIVLoss", "kl", {}, "mean"),
    ("KLDIVLoss", "kl", {"log_target": True}, "mean"),
    ("KLDIVLoss", "kl", {"reduction": "none"}, "none"),
    ("TVDLoss", "tvd", {}, "batchmean"),
    ("TVDLoss", "tvd", {"reduction": "none"}, "none"),
]
CROSS_ENTROPY = {"lse_square_scale": 0.01, "label_smoothing": 0.1, "softcap": 9.0}
RETURNS = {f"return_{name}": True for name in ("z_loss", "token_accuracy", "predicted_tokens")}


def divergence_inputs(make, name, operator, options):
    pair = support.distributions(operator, options, *(2 * make.normal(2, 5, 1003)))
    student, teacher = (make.put(tensor) for tensor in pair)
    return student.requires_grad_(), teacher, *([make.labels(5, 2)] * (name != "KLDIVLoss"))


def backward(make, loss, exact):
    """With one upstream gradient for both, large enough for float16."""
    upstream = make.put(8192 + 99 * make.normal(*loss.shape), loss.dtype)
    loss.backward(upstream)
    exact.backward(upstream.double())


@pytest.mark.parametrize(("name", "operator", "options", "reduction"), CASES)
def test_a_divergence_matches_float64_under_autograd(
    client, tensor_device, dtype, name, operator, options, reduction
):
    make = Arena(tensor_device, dtype)
    student, teacher, *labels = divergence_inputs(make, name, operator, options)
    loss = getattr(lossd.torch, name)(**options, client=client)(student, teacher, *labels)
    (leaf,) = leaves(student)
    live = labels[0] != -100 if labels else torch.ones(5, dtype=torch.bool, device=tensor_device)
    formula = {key: value for key, value in options.items() if key != "reduction"}
    exact = support.DIVERGENCES[operator](leaf, teacher.double(), **formula) * live[:, None]
    if reduction != "none":
        exact = support.reduce_elements(exact, live, reduction)
    assert loss.dtype == (dtype if name == "JSD" else torch.float32)
    assert_rounded(loss, exact)
    backward(make, loss, exact)
    assert_gradient(student.grad, leaf.grad, dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_matches_float64_under_autograd(client, tensor_device, dtype, reduction):
    make = Arena(tensor_device, dtype)
    logits, labels, weight = make.random(6, 1003), make.labels(6, 1003), make.random(1003).abs()
    labels[0] = logits[0].argmax()
    before = logits.clone()
    module = lossd.torch.CrossEntropyLoss(
        weight, reduction=reduction, **CROSS_ENTROPY, **RETURNS, client=client
    )
    out = module(logits.requires_grad_(), labels)
    (leaf,) = leaves(logits)
    exact, z_loss = support.cross_entropy(leaf, labels, reduction, weight, 0.1, 0.01, 9.0)
    assert out.loss.dtype == out.z_loss.dtype == dtype
    assert_rounded(out.loss, exact)
    assert_rounded(out.z_loss, z_loss)
    assert out.token_accuracy.tolist() == ([1, 0, 0, 0, 0, 0] if reduction == "none" else 1 / 4)
    assert out.predicted_tokens.equal(torch.where(labels == -100, -1, logits.argmax(1)))
    backward(make, out.loss, exact)
    assert_gradient(logits.grad, leaf.grad, dtype)
    assert logits.equal(before)


def test_a_graph_can_be_retained_and_evaluation_makes_none(client):
    logits, labels = torch.ones(2, 3, 4, requires_grad=True), torch.ones(2, 3, dtype=torch.int64)
    module = lossd.torch.CrossEntropyLoss(loss_dtype=torch.float32, client=client)
    loss = module(logits.bfloat16(), labels)
    (once,) = torch.autograd.grad(2 * loss, logits, retain_graph=True)
    assert loss.dtype == torch.float32 and once.equal(torch.autograd.grad(2 * loss, logits)[0])
    with torch.no_grad():
        assert not module(logits, labels).requires_grad


def test_the_manuals_example_runs():
    names = {}
    exec(*blocks_of("docs/operators.md"), names)
    assert names["loss"] == names["out"].loss > 0 and names["log_q"].grad.equal(names["out"].grad)


def ligers(name):
    return getattr(pytest.importorskip("liger_kernel.transformers"), f"Liger{name}")


def parameters(function):
    return [(it.name, it.default) for it in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["JSD", "KLDIVLoss", "TVDLoss", "CrossEntropyLoss"])
def test_arguments_are_ligers_with_one_more_keyword(name):
    ours, theirs = getattr(lossd.torch, name), ligers(name)
    expected = parameters(theirs)
    if name == "KLDIVLoss":  # Liger's passes all but its first argument on.
        expected = expected[:1] + parameters(torch.nn.KLDivLoss)
    assert parameters(ours) == [*expected, ("client", None)]
    assert parameters(ours.forward) == parameters(theirs.forward)


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "operator", "options"),
    [*(case[:3] for case in CASES), ("CrossEntropyLoss", "jsd", CROSS_ENTROPY)],
)
def test_results_are_ligers(client, name, operator, options):
    student, *others = divergence_inputs(Arena("cuda"), name, operator, options)
    others = others[1:] if name == "CrossEntropyLoss" else others
    results = []
    for module in (getattr(lossd.torch, name)(**options, client=client), ligers(name)(**options)):
        leaf = student.detach().clone().requires_grad_()
        loss = module(leaf, *others)
        results.append((loss, *torch.autograd.grad(2 * loss.sum(), leaf)))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_within(ours, theirs, 1e-4)
