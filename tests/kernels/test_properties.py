"""Results depend neither on the chunk size, nor on padding, nor on how a batch is split."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lossd
from tests import bounds, calls
from tests.calls import IGNORED, OBJECTIVES

pytestmark = pytest.mark.both_routes

PER_ROW = {"hidden", "teacher_hidden", "labels", "old_log_probs"}
PER_SEQUENCE = {"desirable", "advantages"}
PAIRED = (lossd.DPO, lossd.ORPO, lossd.SimPO, lossd.CPO)
ALL = [
    *OBJECTIVES,
    lossd.GRPO(loss_type="grpo", importance_sampling_level="sequence"),
    lossd.GRPO(loss_type="luspo"),
    lossd.GRPO(loss_type="vespo"),
]
each_objective = pytest.mark.parametrize("objective", ALL, ids=calls.label)
few_examples = settings(max_examples=5)
sizes = st.fixed_dictionaries(
    {
        "shape": st.tuples(st.sampled_from([4, 6]), st.integers(2, 9)),
        "width": st.integers(2, 20),
        "vocab": st.integers(5, 300),
        "ignored": st.sampled_from([0.3, 0, 0.8]),
        "seed": st.integers(0, 1000),
    }
)


@each_objective
@few_examples
@given(sizes)
def test_chunk_size(client, cramped_client, row_by_row_client, objective, sizes):
    call = calls.random_call(objective, **sizes)
    whole = calls.run(client, objective, call)
    for chunked in (cramped_client, row_by_row_client):
        out = calls.run(chunked, objective, call)
        bounds.assert_values(out, whole)
        bounds.assert_gradients(out, whole, torch.float32)


@each_objective
@few_examples
@given(sizes, st.integers(0, 4), st.integers(1, 4))
def test_padding(client, objective, sizes, left, right):
    call = calls.random_call(objective, **sizes)
    padded = dict(call)
    for name in call.keys() & PER_ROW:
        margins = (0, 0) * (call[name].ndim - 2) + (left, right)
        filler = IGNORED if name == "labels" else torch.nan
        padded[name] = torch.nn.functional.pad(call[name], margins, value=filler)
    plain, out = calls.run(client, objective, call), calls.run(client, objective, padded)
    assert out.totals == plain.totals
    assert torch.equal(out.loss, plain.loss)
    assert torch.equal(out.grad_weight, plain.grad_weight)
    assert torch.equal(out.grad_input[:, left:-right], plain.grad_input)
    assert not out.grad_input[padded["labels"] == IGNORED].any()


def denominators_of(objective, labels):
    live = labels != IGNORED
    if isinstance(objective, PAIRED):
        pairs = len(labels) // 2
        nll_tokens = live[:pairs].sum() if objective.nll_weight else None
        return lossd.Denominators(sequences=pairs, nll_tokens=nll_tokens)
    if isinstance(objective, lossd.KTO) or getattr(objective, "loss_type", "") in ("grpo", "luspo"):
        return lossd.Denominators(sequences=len(labels))
    return None if isinstance(objective, lossd.LogProbs) else lossd.Denominators(tokens=live.sum())


@each_objective
@few_examples
@given(sizes, st.data())
def test_splitting_into_calls(client, objective, sizes, data):
    call = calls.random_call(objective, **sizes)
    units = torch.arange(len(call["labels"])).view(2 if isinstance(objective, PAIRED) else 1, -1)
    cuts = data.draw(st.lists(st.integers(0, units.shape[1]), min_size=1, max_size=2))
    denominator = denominators_of(objective, call["labels"])
    with calls.uploaded(client, call) as arguments:
        whole = client.compute(objective, **arguments, grad_weight=True)
        parts, grad_input = [], torch.zeros_like(whole.grad_input)
        for begin, end in itertools.pairwise([0, *sorted(cuts), units.shape[1]]):
            which = units[:, begin:end].flatten()
            part = {name: call[name][which] for name in call.keys() & (PER_ROW | PER_SEQUENCE)}
            part |= {"denominator": denominator, "grad_weight": True}
            parts.append(client.compute(objective, **arguments | part))
            grad_input[which] = parts[-1].grad_input
    bounds.assert_loss(sum(part.loss for part in parts), whole.loss)
    bounds.assert_gradient(grad_input, whole.grad_input, torch.float32)
    for name in ("grad_weight", "grad_bias"):
        total = sum(getattr(part, name) for part in parts)
        bounds.assert_gradient(total, getattr(whole, name), torch.float32, name)
    for name, (total, _) in whole.totals.items():
        summed = sum(part.totals[name][0] for part in parts)
        bounds.assert_within(summed, total, bounds.LOSS_BOUND, name, bounds.METRIC_FLOOR)
