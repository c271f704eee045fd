"""precision="fast" on Hopper: logits from int8 where that meets the bounds, and else exact ones."""

import dataclasses

import pytest
import torch

import lossd
from tests import bounds, calls, oracle

pytestmark = [pytest.mark.both_routes, pytest.mark.usefixtures("hopper")]

SMOOTH = [
    lossd.JSD(),
    lossd.JSD(beta=0.8, hard_weight=0.5),
    lossd.KL(),
    lossd.KL(reverse=True, temperature=0.9),
    lossd.CrossEntropy(),
    lossd.CrossEntropy(label_smoothing=0.1, z_loss=1e-3),
    lossd.LogProbs(temperature=0.9),
]


def trained_call(objective, rows=700, vocab=8301, width=80):
    """Peaked rows. Each head, and each side's states, has a common direction and a large column."""
    call = calls.random_call(
        objective, torch.bfloat16, shape=(2, rows // 2), vocab=vocab, width=width, ignored=0.1
    )
    for seed, side in enumerate(["", "teacher_"][: 1 + ("teacher_head" in call)]):
        own = width + 16 * seed
        weight = calls.random_head(vocab, own, torch.float32, seed, spread=3).weight
        hidden = calls.noise(2, rows // 2, own, seed=seed + 2) + weight[call["labels"]]
        weight, hidden = (
            weight + calls.noise(own, seed=7) / 4,
            hidden + calls.noise(own, seed=8) / 4,
        )
        weight[:, 3], hidden[..., 3] = weight[:, 3] / 32, hidden[..., 3] * 32
        call |= {f"{side}head": oracle.Head(weight.bfloat16()), f"{side}hidden": hidden.bfloat16()}
    return call


def fast_and_exact(client, objective, call):
    return [
        calls.run(client, objective, call, precision=each, grad_bias=False)
        for each in ("fast", "exact")
    ]


def is_rough(fast, exact):
    """Exact logits give the same entropies but for the order of their sums."""
    return (fast.per_row["entropy"] - exact.per_row["entropy"]).abs().max() > 1e-4


def check(client, objective, call, rough):
    fast, exact = fast_and_exact(client, objective, call)
    bounds.assert_fast(fast, oracle.evaluate(objective, **call))
    assert is_rough(fast, exact) == rough


@pytest.mark.parametrize("objective", SMOOTH, ids=calls.label)
def test_smooth_losses_are_rough_within_the_bounds(client, objective):
    check(client, objective, trained_call(objective), rough=True)


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.CrossEntropy()], ids=calls.label)
def test_over_several_slices_and_with_a_map(client, objective):
    call = trained_call(objective, rows=2600, width=528)
    for name in call.keys() & {"head", "teacher_head"}:
        bias = calls.noise(8301).bfloat16().index_fill(0, torch.tensor([8300]), -1e4)
        call[name] = oracle.Head(call[name].weight * 4, bias, logit_scale=0.3, softcap=80.0)
    check(client, objective, call, rough=True)


@pytest.mark.parametrize(
    "objective", [lossd.TVD(), lossd.JSD(temperature=2.5), lossd.SimPO()], ids=calls.label
)
def test_other_losses_are_exact(client, objective):
    fast, exact = fast_and_exact(client, objective, trained_call(objective))
    bounds.assert_within(fast.loss, exact.loss, 2e-6)


@pytest.mark.parametrize("distance", [0.003, 0.03])
def test_a_student_near_its_teacher_is_exact(client, distance):
    call = trained_call(lossd.JSD())
    check(client, lossd.JSD(), call | calls.close_teacher(call, distance), rough=False)


def test_noisy_logits_are_exact(client):
    call = trained_call(lossd.CrossEntropy())
    call["head"] = dataclasses.replace(call["head"], logit_scale=4)
    check(client, lossd.CrossEntropy(), call, rough=False)


@pytest.mark.parametrize("row", [0, 1, 200])
def test_a_nan_spoils_only_its_own_grad_input(client, row):
    call = trained_call(lossd.JSD())
    call["hidden"][0, row, 5], call["labels"][0, row] = torch.nan, 1
    result = calls.run(client, lossd.JSD(), call, precision="fast")
    assert result.grad_input.isnan().any(-1).nonzero().tolist() == [[0, row]]


def test_the_bits_repeat_where_many_rows_share_their_tokens(client):
    call = trained_call(lossd.JSD(), rows=2600)
    call["head"].weight[:4] *= 3
    first, *others = (calls.run(client, lossd.JSD(), call, precision="fast") for _ in range(3))
    bounds.assert_fast(first, oracle.evaluate(lossd.JSD(), **call))
    for other in others:
        calls.assert_identical(first, other)
