"""What Hopper's fused projections treat apart: bf16 heads, in tiles of 128 by 192."""

import dataclasses

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.oracle import Head

pytestmark = pytest.mark.both_routes

PLAIN = [
    lossd.CrossEntropy(),
    lossd.CrossEntropy(token_scaling=True, reduction="sum"),
    lossd.LogProbs(temperature=0.7),
    lossd.JSD(beta=0.3, temperature=1.5, hard_weight=0.25),
    lossd.CrossEntropy(label_smoothing=0.1, z_loss=1e-2),
    lossd.KL(),
    lossd.KL(reverse=True),
    lossd.TVD(),
    lossd.Cosine(),
    lossd.DPO(nll_weight=0.5),
    lossd.ORPO(),
    lossd.KTO(),
    lossd.GRPO(),
]
BOTH_KINDS = [lossd.LogProbs(), lossd.JSD()]


def plain_call(objective, **sizes):
    return calls.random_call(objective, torch.bfloat16, bias=False, **sizes)


def with_logits(logits, labels):
    """Row i has the logits in logits[i], of at most eight rows."""
    weight = torch.nn.functional.pad(logits.T, (0, 8 - len(logits))).bfloat16()
    hidden = torch.eye(8)[: len(logits)].bfloat16()
    return {"hidden": hidden, "head": Head(weight), "labels": torch.tensor(labels)}


@pytest.mark.parametrize("objective", PLAIN, ids=calls.label)
def test_every_loss_over_several_tiles(client, objective):
    calls.check(client, objective, plain_call(objective, shape=(4, 90), width=72, vocab=1003))


@pytest.mark.parametrize("objective", [*BOTH_KINDS, lossd.KL(), lossd.DPO()], ids=calls.label)
@pytest.mark.parametrize(
    "maps",
    [{}, {"logit_scale": 0.3}, {"softcap": 4.0}, {"logit_scale": 3, "softcap": 9.0}],
    ids=str,
)
def test_a_bias_a_scale_and_a_softcap(client, objective, maps):
    call = calls.random_call(objective, torch.bfloat16, shape=(4, 40), vocab=601)
    for name in call.keys() & {"head", "teacher_head"}:
        call[name] = dataclasses.replace(call[name], **maps)
    calls.check(client, objective, call)


@pytest.mark.parametrize("objective", BOTH_KINDS, ids=calls.label)
def test_a_bias_that_masks_whole_tiles(client, objective):
    call = calls.random_call(objective, torch.bfloat16, vocab=1003)
    call["labels"] = call["labels"].clamp(max=99)
    masked, short = dict(call), dict(call)
    for name in call.keys() & {"head", "teacher_head"}:
        weight, bias = call[name].weight, call[name].bias
        masked[name] = Head(weight, bias.where(torch.arange(1003) < 100, -torch.inf))
        short[name] = Head(weight[:100], bias[:100])
    actual, expected = calls.run(client, objective, masked), oracle.evaluate(objective, **short)
    bounds.assert_loss(actual.loss, expected.loss)
    bounds.assert_gradient(actual.grad_input, expected.grad_input, torch.bfloat16)
    assert not actual.grad_weight[100:].any()


@pytest.mark.parametrize("objective", BOTH_KINDS, ids=calls.label)
@pytest.mark.parametrize(
    ("rows", "vocab"),
    [(3, 2), (127, 64), (128, 191), (129, 192), (256, 193), (257, 385), (9, 30_001)],
)
def test_sizes_around_the_edges_of_a_tile(client, objective, rows, vocab):
    call = plain_call(objective, shape=(1, rows), width=64, vocab=vocab, ignored=0)
    call["labels"][0, -1] = vocab - 1
    calls.check(client, objective, call)


@pytest.mark.parametrize("objective", [lossd.CrossEntropy(), lossd.DPO()], ids=calls.label)
def test_in_a_cramped_workspace(cramped_client, objective):
    calls.check(cramped_client, objective, plain_call(objective, shape=(4, 20), vocab=400))


def test_class_weights(client):
    call = plain_call(lossd.CrossEntropy(), vocab=400)
    calls.check(client, lossd.CrossEntropy(), call | {"class_weights": calls.noise(400).abs()})


@pytest.mark.parametrize("gap", [30, 39, 41, 70, 300, 20_000])
def test_a_label_far_below_the_best_token(client, gap):
    logits = 2 * calls.noise(8, 1000) + gap / 2
    logits[:, [250, 251, 900]] += gap / 2
    labels = [0, 191, 192, 300, 500, 700, 999, 250]
    logits[range(7), labels[:7]] = 0
    calls.check(client, lossd.LogProbs(), with_logits(logits, labels), grad_weight_dtype="float32")


@pytest.mark.parametrize("gap", [14, 30, 60])
def test_a_label_far_above_the_rest_still_has_a_gradient(client, gap):
    logits, labels = calls.noise(8, 1000), list(range(5, 1000, 125))
    logits[range(8), labels] += min(gap, 30)
    result = calls.run(
        client, lossd.LogProbs(temperature=min(gap, 30) / gap), with_logits(logits, labels)
    )
    # Float64 would lose 1 - q here too, so the label's entry is taken as the sum of the others.
    sharpness = gap / min(gap, 30)
    others = (logits.bfloat16().double() * sharpness).softmax(1)
    others[range(8), labels] = 0
    expected = -others
    expected[range(8), labels] = others.sum(1)
    bounds.assert_gradient(result.grad_weight.T, sharpness * expected, torch.bfloat16)


@pytest.mark.parametrize("shift", [-200, 200])
def test_logits_far_from_zero(client, shift):
    call = plain_call(lossd.CrossEntropy(), vocab=700)
    call["head"].weight[:, 0], call["hidden"][..., 0] = 0.25, 4 * shift
    calls.check(client, lossd.CrossEntropy(), call)


def test_the_lowest_index_wins_a_tie_within_and_across_tiles_and_with_the_label(client):
    ties = [(3, 4), (3, 11), (5, 600), (200, 201), (10, 300), (300, 699), (191, 192), (0, 699)]
    logits = calls.noise(8, 700)
    for row, pair in enumerate(ties):
        logits[row, list(pair)] = 9
    result = calls.check(
        client, lossd.LogProbs(), with_logits(logits, [9, 9, 9, 201, 10, 699, 192, 0])
    )
    assert result.per_row["prediction"].tolist() == [first for first, _ in ties]


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.DPO()], ids=calls.label)
def test_the_rows_of_a_head_that_are_cut_take_no_part(client, objective):
    call = plain_call(objective, vocab=200)
    longer = torch.cat([call["head"].weight, 50 * calls.noise(100, 24).bfloat16()])
    call |= {"head": dataclasses.replace(call["head"], weight=longer), "cut_vocab": True}
    assert not calls.check(client, objective, call).grad_weight[200:].any()


@pytest.mark.parametrize("objective", BOTH_KINDS, ids=calls.label)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_its_own_grad_input(client, objective, poison):
    call = plain_call(objective, vocab=400, ignored=0)
    clean = calls.run(client, objective, call)
    call["hidden"][1, 2, 0] = poison
    result = calls.run(client, objective, call)
    assert not result.loss.isfinite() and not result.grad_input[1, 2].isfinite().any()
    result.grad_input[1, 2] = clean.grad_input[1, 2]
    assert torch.equal(result.grad_input, clean.grad_input)


@pytest.mark.parametrize("objective", BOTH_KINDS, ids=calls.label)
def test_the_bits_repeat(client, objective):
    call = plain_call(objective, shape=(3, 100), width=64, vocab=5000)
    calls.assert_identical(calls.run(client, objective, call), calls.run(client, objective, call))
