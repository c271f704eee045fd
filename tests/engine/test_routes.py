"""Which route a loss takes, and that both refuse the same things in the same words."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import lossd
import lossd.torch
from lossd import JSD, CrossEntropy, distribution
from tests import bounds, calls, oracle
from tests.calls import label, noise, random_call
from tests.client.python.torch_calls import assert_grads, keywords, trainable
from tests.kernels.test_errors import BAD_INPUTS, BAD_OPTIONS
from tests.routes import EngineOn, moved

MISTAKES = [
    *((objective, {}) for objective, _ in BAD_OPTIONS),
    *((objective, changes) for objective, changes, _ in BAD_INPUTS),
    (JSD(beta="half"), {}),
    (JSD(beta=[0.5]), {}),
    (CrossEntropy(reduction="a b=%c\né"), {}),
    (JSD(), {"precision": "rough"}),
    (JSD(), {"precision": "fast"}),
    (JSD(), {"ignore_index": "none"}),
    (JSD(), {"ignore_index": -100.0}),
    (JSD(), {"denominator": torch.tensor([3, 4])}),
    (JSD(), {"lables": 1}),
    (JSD(), {"hidden": torch.ones(24)}),
    (JSD(), {"hidden": torch.ones(4, 7, 24, dtype=torch.float64)}),
    (JSD(), {"labels": torch.arange(28).view(4, 7) * 6}),
    (JSD(), {"teacher_head": oracle.Head(noise(130, 32))}),
    (JSD(), {"teacher_head": oracle.Head(noise(131, 32).half())}),
    (JSD(), {"head": oracle.Head(noise(24, 131))}),
    (JSD(), {"head": oracle.Head(noise(131, 24), noise(130))}),
    (JSD(), {"head": oracle.Head(noise(131))}),
    (JSD(), {"head": oracle.Head(noise(131, 24), softcap=0.0)}),
    (JSD(), {"head": oracle.Head(noise(131, 24), logit_scale=math.inf)}),
    (lossd.KTO(), {"desirable": torch.tensor([0, 0.5, 1, 1])}),
    (lossd.GRPO(), {"advantages": torch.ones(2, 2)}),
]


def refusal(work):
    with pytest.raises(lossd.Error) as caught:
        work()
    return type(caught.value), str(caught.value)


def spoiled(objective, changes):
    call = random_call(type(objective)()) | changes
    return {name: value for name, value in call.items() if value is not None}


@pytest.mark.parametrize(("objective", "changes"), MISTAKES, ids=label)
def test_a_mistake_gets_the_same_error(backend, client, objective, changes):
    call, routes = spoiled(objective, changes), (client, EngineOn(backend))
    on_server, in_process = (refusal(lambda r=r: calls.run(r, objective, call)) for r in routes)
    assert on_server == in_process
    arguments = keywords(trainable(call, backend["device"]))
    on_server, in_process = (
        refusal(lambda r=r: lossd.torch.fused_loss(objective, **arguments, client=r))
        for r in routes
    )
    assert on_server == in_process


@pytest.mark.parametrize(
    ("objective", "arrays", "options"),
    [
        (distribution.JSD(beta=2), (noise(3, 5), noise(3, 5)), {}),
        (distribution.JSD(reduction="most"), (noise(3, 5), noise(3, 5)), {}),
        (distribution.JSD(), (noise(3, 5),), {}),
        (distribution.JSD(), (noise(3, 5), noise(3, 6)), {}),
        (distribution.JSD(), (noise(5), noise(5)), {}),
        (distribution.JSD(), (noise(3, 5).double(), noise(3, 5)), {}),
        (distribution.KL(log_target=True, eps=0.1), (noise(3, 5), noise(3, 5)), {}),
        (distribution.TVD(), (noise(3, 5), noise(3, 5)), {"denominator": -1}),
        (distribution.CrossEntropy(), (noise(3, 5),), {"labels": torch.tensor([-100, 5, 0])}),
        (distribution.CrossEntropy(), (noise(3, 5),), {"labels": torch.ones(3)}),
        (distribution.CrossEntropy(), (noise(3, 5),), {}),
    ],
)
def test_so_does_one_on_full_distributions(backend, client, objective, arrays, options):
    on_server, in_process = (
        refusal(lambda r=r: r.compute_distribution(objective, *arrays, **options))
        for r in (client, EngineOn(backend))
    )
    assert on_server == in_process


def test_with_no_server_named_a_loss_is_computed_in_process(tensor_device, monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    monkeypatch.setattr(lossd.Client, "__init__", None)
    call = trainable(random_call(JSD()), tensor_device)
    lossd.torch.fused_loss(JSD(), **keywords(call)).loss.backward()
    assert_grads(call, oracle.evaluate(JSD(), **call))


def test_a_head_on_a_server_names_that_server_and_an_engine_refuses_it(client, monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    call = random_call(JSD(), bias=False)
    head = client.put_head("named", call["teacher_head"].weight)
    arguments = keywords(call) | {"teacher_weight": head}
    assert lossd.torch.fused_loss(JSD(), **arguments).details.timings
    with pytest.raises(lossd.InvalidArgument, match="cannot be read from its server"):
        lossd.torch.fused_loss(JSD(), **arguments, client=lossd.Engine())


def test_an_engines_own_head_serves_as_a_teacher(tensor_device):
    engine, call = lossd.Engine(), trainable(random_call(JSD()), tensor_device)
    teacher = call["teacher_head"]
    teacher.logit_scale, teacher.softcap = 0.5, 4.0
    arguments = keywords(calls.without(call, "teacher_head"))
    head = engine.put_head("teacher", **vars(teacher))
    lossd.torch.fused_loss(JSD(), **arguments, teacher_weight=head, client=engine).loss.backward()
    assert_grads(call, oracle.evaluate(JSD(), **call))


def test_numpy_arrays_come_back_as_numpy_arrays():
    call, engine = random_call(CrossEntropy()), lossd.Engine()
    head = engine.put_head(
        "head", np.asfortranarray(call["head"].weight), call["head"].bias.numpy()
    )
    hidden = call["hidden"].numpy()
    hidden.flags.writeable = False
    out = engine.compute(
        CrossEntropy(), hidden=hidden, head=head, labels=call["labels"].tolist(), grad_weight=True
    )
    assert {type(each) for each in calls.tensors_of(out)} == {np.ndarray}
    expected = oracle.evaluate(CrossEntropy(), **call)
    bounds.assert_values(out, expected)
    bounds.assert_gradients(out, expected, torch.float32)


def test_a_module_with_an_engine_can_be_copied_and_pickled():
    module = lossd.torch.FusedLinearJSD(client=lossd.Engine("1.5MiB"))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.client.workspace == 3 << 19


@pytest.mark.parametrize("workspace", [0, -1, "5GB", "much"])
def test_a_workspace_that_is_no_size_is_refused(workspace):
    with pytest.raises(lossd.InvalidArgument, match=r"workspace is .*GiB"):
        lossd.Engine(workspace)


def test_tensors_on_two_devices_are_refused(tensor_device):
    if tensor_device.type == "cpu":
        pytest.skip("needs a second device")
    arguments = moved(keywords(random_call(JSD())), tensor_device)
    arguments["weight"] = arguments["weight"].cpu()
    with pytest.raises(lossd.InvalidArgument, match=r"weight is on cpu, but .* is on cuda:0"):
        lossd.torch.fused_loss(JSD(), **arguments, client=lossd.Engine())
