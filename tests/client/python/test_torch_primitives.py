"""token_logprobs and token_divergence, under any gradient from upstream."""

import runpy
from pathlib import Path

import pytest
import torch

import lossd
from lossd._served.call import Call
from lossd.torch import token_divergence, token_logprobs
from tests import bounds, calls, oracle
from tests.calls import IGNORED, label, noise, random_call
from tests.client.python.torch_calls import assert_grads, keywords, leaves, trainable

pytestmark = pytest.mark.both_routes

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom_loss.py"
OBJECTIVES = [
    lossd.LogProbs(),
    lossd.LogProbs(temperature=0.7),
    lossd.JSD(beta=0.2, temperature=2.0),
    lossd.KL(reverse=True),
    lossd.TVD(),
    lossd.Cosine(),
]
each_primitive = pytest.mark.parametrize("objective", OBJECTIVES[1:3], ids=label)


def per_token(client, objective, call):
    if isinstance(objective, lossd.LogProbs):
        return token_logprobs(**keywords(call), temperature=objective.temperature, client=client)
    return token_divergence(**keywords(call), divergence=objective, client=client)


def expect(objective, call, of_values, of_entropy=None):
    summed = {} if isinstance(objective, lossd.LogProbs) else {"denominator": 1}
    weights = {"row_weights": of_values, "entropy_weights": of_entropy}
    return oracle.evaluate(objective, **call, **weights, **summed)


@pytest.mark.parametrize("through", ["values", "entropy", "both"])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_any_upstream_gradient(client, tensor_device, objective, dtype, through):
    call = trainable(random_call(objective, dtype), tensor_device)
    out = per_token(client, objective, call)
    of_values = noise(4, 7, seed=1).to(tensor_device) * (through != "entropy")
    of_entropy = noise(4, 7, seed=2).to(tensor_device) * (through != "values")
    used = [pair for pair in zip(out, (of_values, of_entropy), strict=True) if pair[1].any()]
    sum((series * upstream).sum() for series, upstream in used).backward()

    expected = expect(objective, call, of_values, of_entropy)
    bounds.assert_loss(out.values, expected.per_row.get("loss", expected.per_row["log_prob"]))
    bounds.assert_loss(out.entropy, expected.per_row["entropy"])
    assert_grads(call, expected)


@each_primitive
@pytest.mark.parametrize(("series", "expected"), [("values", 1), ("entropy", 2)])
@pytest.mark.served
def test_only_the_entropy_costs_a_second_call(client, monkeypatch, objective, series, expected):
    opened, make = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *a, **k: opened.append(make(*a, **k)))
    out = per_token(client, objective, trainable(random_call(objective)))
    getattr(out, series).backward(noise(4, 7))
    assert len(opened) == expected


@each_primitive
def test_when_g_does_not_fit_the_workspace(cramped_client, objective):
    call = trainable(random_call(objective, shape=(90,), vocab=601))
    per_token(cramped_client, objective, call).values.backward(noise(90))
    assert_grads(call, expect(objective, call, noise(90)))


@each_primitive
@pytest.mark.parametrize("series", ["values", "entropy"])
def test_an_ignored_rows_upstream_gradient_may_be_nan(client, objective, series):
    call = trainable(random_call(objective))
    upstream = noise(4, 7).where(call["labels"] != IGNORED, torch.nan)
    getattr(per_token(client, objective, call), series).backward(upstream)
    weights = (upstream,) if series == "values" else (torch.zeros(4, 7), upstream)
    assert_grads(call, expect(objective, call, *weights))


@each_primitive
def test_a_second_backward_with_other_weights(client, objective):
    call = trainable(random_call(objective))
    values = per_token(client, objective, call).values
    values.backward(noise(4, 7, seed=1), retain_graph=True)
    values.sum().backward()
    assert_grads(call, expect(objective, call, noise(4, 7, seed=1) + 1))


@each_primitive
def test_fp16_upstream_gradients_of_very_different_sizes(client, objective):
    call = trainable(random_call(objective, torch.float16))
    upstream = torch.logspace(-6, 3, 28).view(4, 7)
    per_token(client, objective, call).values.backward(upstream)
    assert_grads(call, expect(objective, call, upstream))


def test_a_divergence_needs_no_labels_and_is_jsd_by_default(client):
    call = calls.without(random_call(lossd.JSD()), "labels")
    values = token_divergence(**keywords(call), client=client).values
    bounds.assert_loss(values, oracle.evaluate(lossd.JSD(), **call).per_row["divergence"])


def test_weights_are_refused(client):
    call = random_call(lossd.LogProbs())
    with pytest.raises(lossd.InvalidArgument, match="no weights"):
        token_logprobs(**keywords(call), row_weights=noise(4, 7), client=client)


def test_the_examples_loss_is_the_focal_loss(client):
    call = trainable(random_call(lossd.LogProbs(), shape=(30,), bias=False))
    loss = runpy.run_path(str(EXAMPLE))["focal_loss"](*leaves(call), call["labels"], client)
    live = call["labels"] != IGNORED
    p = call["head"].logits(call["hidden"][live]).softmax(1)[:, call["labels"][live]].diagonal()
    expected = (-((1 - p) ** 2) * p.log()).mean()
    bounds.assert_loss(loss, expected)
    gradients = (torch.autograd.grad(each, leaves(call)) for each in (loss, expected))
    for actual, wanted in zip(*gradients, strict=True):
        bounds.assert_gradient(actual, wanted, torch.float32)


def test_the_example_runs_and_learns(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
