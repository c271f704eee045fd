"""The registered operators, and torch.compile on both routes."""

import types

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import lossd
import lossd.torch as lt
from tests import bounds, oracle
from tests.calls import noise, random_call
from tests.client.python.torch_calls import (
    assert_grads,
    keywords,
    leaves,
    loss_of,
    positions,
    trainable,
)

MODULES = {
    "jsd": (lt.FusedLinearJSD, {}, lossd.JSD()),
    "soft and hard": (lt.FusedLinearJSDLoss, {"return_soft_hard_loss": True}, lossd.JSD()),
    "cosine": (lt.FusedLinearCosineSimilarityLoss, {}, lossd.Cosine()),
    "cross-entropy": (
        lt.FusedLinearCrossEntropyLoss,
        {"return_z_loss": True},
        lossd.CrossEntropy(),
    ),
    "each row": (lt.FusedLinearCrossEntropyLoss, {"reduction": "none"}, lossd.CrossEntropy()),
    "dpo": (lt.FusedLinearDPOLoss, {}, lossd.DPO()),
    "orpo": (lt.FusedLinearORPOLoss, {}, lossd.ORPO()),
    "simpo": (lt.FusedLinearSimPOLoss, {}, lossd.SimPO()),
    "cpo": (lt.FusedLinearCPOLoss, {}, lossd.CPO()),
    "kto": (lt.FusedLinearKTOLoss, {"use_ref_model": True}, lossd.KTO()),
    "grpo": (lt.FusedLinearGRPOLoss, {}, lossd.GRPO()),
    "full jsd": (lt.JSD, {}, None),
    "full kl": (lt.KLDIVLoss, {"reduction": "none", "log_target": True}, None),
    "full tvd": (lt.TVDLoss, {}, None),
    "full cross-entropy": (lt.CrossEntropyLoss, {"return_token_accuracy": True}, None),
}
CONFIG = types.SimpleNamespace(hidden_size=8, intermediate_size=12, hidden_act="silu")


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    torch.compiler.reset()


def case(name, device, client=None):
    """A function, its arguments, and those that get gradients."""
    if name in MODULES:
        kind, options, objective = MODULES[name]
        module = kind(**options, client=client)
        if objective is not None:
            call = trainable(random_call(objective, bias=name != "jsd"), device)
            return module, positions(module, call), leaves(call)
        student, teacher = (noise(2, 3, 11, seed=n).log_softmax(-1).to(device) for n in (0, 1))
        labels = torch.tensor([[0, -100, 4], [10, 3, 3]], device=device)
        return module, (student.requires_grad_(), labels if "cross" in name else teacher), [student]
    if name == "rope":
        q, k = (noise(2, heads, 5, 8).to(device).requires_grad_() for heads in (3, 1))
        return lt.rotary_pos_emb, (q, k, *(noise(5, 4, seed=n).to(device) for n in (0, 1))), [q, k]
    module = {"dyt": lambda: lt.DyT(8), "swiglu": lambda: lt.SwiGLUMLP(CONFIG)}[name]().to(device)
    x = noise(2, 3, 8).to(device).requires_grad_()
    return module, (x,), [x, *module.parameters()]


def results(function, arguments, inputs):
    """All that it returns, and the gradients."""
    out = function(*arguments)
    tensors = [it for it in tree_leaves(getattr(out, "__dict__", None) or out) if it is not None]
    return [
        *tensors,
        *torch.autograd.grad(loss_of(out).square().sum(), inputs, materialize_grads=True),
    ]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "lossd":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.clone, arguments)))
        return operator(*arguments, **(keywords or {}))


def check_operators(recorder):
    for operator, arguments in recorder.calls:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        if not operator.name().endswith(("backward", "accumulate", "labels")):
            student = 0 if isinstance(arguments[0], torch.Tensor) else 1
            arguments[student].requires_grad_()
        torch.library.opcheck(operator, arguments)
    return {operator.name().removeprefix("lossd::") for operator, _ in recorder.calls}


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("jsd", "fused_loss fused_loss_backward"),
        ("each row", "fused_loss fused_loss_backward"),
        ("grpo", "masked_labels fused_loss fused_loss_backward"),
        ("full kl", "distribution_loss distribution_loss_backward"),
        ("full cross-entropy", "distribution_loss distribution_loss_backward"),
        ("dyt", "dyt dyt_backward"),
        ("swiglu", "glu glu_backward"),
        ("rope", "rope"),
    ],
)
def test_the_operators_pass_opcheck(tensor_device, name, operators):
    given = case(name, tensor_device)
    with Recorder() as recorder:
        results(*given)
    assert check_operators(recorder) == set(operators.split())


def test_so_does_the_one_that_accumulates(tensor_device):
    call = trainable(random_call(lossd.JSD()), tensor_device)
    with lt.HeadAccumulator(call["head"].weight, call["head"].bias):
        with Recorder() as recorder:
            lt.fused_loss(lossd.JSD(), **keywords(call)).loss.backward()
        del recorder.calls[0]
        assert check_operators(recorder) == {"fused_loss_accumulate"}


@pytest.mark.parametrize("name", [*MODULES, "dyt", "swiglu", "rope"])
def test_in_process_every_module_is_one_graph(tensor_device, name):
    function, arguments, inputs = case(name, tensor_device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    pairs = zip(
        results(compiled, arguments, inputs), results(function, arguments, inputs), strict=True
    )
    for actual, expected in pairs:
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", ["jsd", "dpo"])
def test_it_needs_no_fullgraph(tensor_device, name):
    function, arguments, inputs = case(name, tensor_device)
    compiled = torch.compile(function, backend="aot_eager")
    found = (results(each, arguments, inputs) for each in (compiled, function))
    assert all(torch.equal(a, b) for a, b in zip(*found, strict=True))


def test_inductor_with_lengths_and_denominators_that_change(tensor_device):
    objective, counter = lossd.JSD(hard_weight=0.3), CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, backend=counter)
    def step(arguments, tokens):
        loss, details = lt.fused_loss(objective, **arguments, denominator=tokens)
        return loss, details.per_row["prediction"]

    for length in range(5, 10):
        call = trainable(random_call(objective, shape=(4, length)), tensor_device)
        loss, predicted = step(keywords(call), 3 * length)
        loss.backward()
        expected = oracle.evaluate(objective, **call, denominator=3 * length)
        assert_grads(call, expected)
        assert torch.equal(predicted, expected.per_row["prediction"])
    assert counter.frame_count == 2  # The first length's, and then any length's.


def test_a_graph_that_another_release_cached_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    module, arguments, _ = case("jsd", "cpu")
    with monkeypatch.context() as other:
        other.setattr(lossd._core, "SCHEDULE_SIZE", lossd._core.SCHEDULE_SIZE - 4)
        with pytest.raises(AssertionError, match="expected size"):
            torch.compile(module, fullgraph=True)(*arguments)
    torch.compiler.reset()
    assert torch.compile(module, fullgraph=True)(*arguments) == module(*arguments)


def test_a_real_denominator_that_changes(tensor_device):
    module, arguments, _ = case("jsd", tensor_device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in range(1, 12):
        given = {"denominator": tokens / 3}
        assert compiled(*arguments, **given) == module(*arguments, **given)


def test_each_head_keeps_its_own_accumulator(tensor_device):
    """Heads of one shape share their code, a step makes new accumulators, and one head has none."""
    objective, module = lossd.CrossEntropy(), lt.FusedLinearCrossEntropyLoss()
    twice = torch.compile(
        lambda *given: module(*given) + module(*given), fullgraph=True, backend="aot_eager"
    )
    calls = [trainable(random_call(objective, seed=10 * n), tensor_device) for n in range(3)]
    for _ in range(10):
        sums = [lt.HeadAccumulator(it["head"].weight, it["head"].bias) for it in calls[:2]]
        for call in calls:
            twice(*positions(module, call)).backward()
        for summed in sums:
            summed.flush()
            summed.close()
    for call in calls:
        assert_grads(call, oracle.evaluate(objective, **call, upstream_scale=20))


def test_a_weight_made_in_the_graph_beside_another_heads_accumulator(tensor_device):
    objective, module = lossd.CrossEntropy(), lt.FusedLinearCrossEntropyLoss()
    call, other = (trainable(random_call(objective), tensor_device) for _ in range(2))
    compiled = torch.compile(
        lambda weight, *others: module(weight * 1, *others), fullgraph=True, backend="aot_eager"
    )
    with lt.HeadAccumulator(other["head"].weight):
        compiled(*positions(module, call)).backward()
    assert_grads(call, oracle.evaluate(objective, **call))


def test_an_option_on_a_schedule(tensor_device):
    module, arguments, _ = case("jsd", tensor_device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for module.jsd_beta in (0.1, 0.2, 0.3):
        assert compiled(*arguments) == module(*arguments)


def test_token_values_under_autocast(tensor_device):
    call = trainable(random_call(lossd.LogProbs()), tensor_device)

    def loss(arguments):
        with torch.autocast(tensor_device.type, torch.bfloat16):
            values, entropy = lt.token_logprobs(**arguments)
        return (values.exp() - entropy).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    found = (results(each, [keywords(call)], leaves(call)) for each in (compiled, loss))
    assert all(torch.equal(a, b) for a, b in zip(*found, strict=True))


@pytest.mark.parametrize("frozen_hidden", [False, True])
def test_an_accumulator_under_inductor(tensor_device, frozen_hidden):
    call = trainable(random_call(lossd.CrossEntropy()), tensor_device)
    call["hidden"].requires_grad_(not frozen_hidden)
    module, counter = lt.FusedLinearCrossEntropyLoss(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    with lt.HeadAccumulator(call["head"].weight, call["head"].bias) as summed:
        for _ in range(2):
            losses = [compiled(*positions(module, call)) for _ in range(3)]
            for loss in losses:
                loss.backward()
            summed.flush()
    assert_grads(call, oracle.evaluate(lossd.CrossEntropy(), **call, upstream_scale=6))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", MODULES)
def test_through_a_server_a_loss_is_one_opaque_call(client, name):
    module, arguments, inputs = case(name, "cpu", client)
    counter = CompileCounterWithBackend("aot_eager")

    def model(first, *others):
        return loss_of(module(first * 1, *others)) * 2

    compiled = results(torch.compile(model, backend=counter), arguments, inputs)
    assert (counter.frame_count, counter.op_count) == (
        2,
        2,
    )  # What is before it, and what is after.
    for actual, expected in zip(compiled, results(model, arguments, inputs), strict=True):
        bounds.assert_within(actual, expected, 1e-6)
