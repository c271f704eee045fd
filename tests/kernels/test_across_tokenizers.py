"""Divergences against a teacher with another vocabulary: classes, and spans of rows."""

import dataclasses
import math

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.across_calls import across
from tests.bounds import DTYPES
from tests.calls import IGNORED, check, label, noise, random_call, run, without

pytestmark = pytest.mark.both_routes

OBJECTIVES = [
    lossd.JSD(),
    lossd.JSD(beta=0.8, temperature=2.0, soft_weight=0.7, hard_weight=0.2),
    lossd.KL(),
    lossd.KL(temperature=0.5, hard_weight=1.0),
    lossd.KL(reverse=True),
    lossd.TVD(),
]
SPANS = ("span_positions", "span_weights", "span_log_probs")


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", OBJECTIVES, ids=label)
def test_matches_float64(client, objective, dtype):
    result = check(client, objective, across(dtype))
    assert 0 < result.metrics["aligned"] < result.metrics["scored"] < 1


@pytest.mark.parametrize(
    ("vocab", "teacher_vocab"), [(2, 2), (64, 1025), (1500, 130), (2100, 2100)]
)
def test_either_vocabulary_may_be_the_larger(client, vocab, teacher_vocab):
    call = across(vocab=vocab, teacher_vocab=teacher_vocab)
    check(client, lossd.JSD(hard_weight=0.1), call)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=label)
def test_a_class_for_each_token_gives_the_ordinary_loss(client, objective):
    call = random_call(objective)
    each = torch.arange(131) + 1
    ordinary = run(client, objective, call)
    result = run(client, objective, call | {"classes": each, "teacher_classes": each})
    for name in ("loss", "grad_input", "grad_weight", "grad_bias"):
        bounds.assert_within(getattr(result, name), getattr(ordinary, name), 1e-5, name)
    assert result.metrics["scored"] == result.metrics["aligned"] == 1


def test_the_right_values_by_hand(client):
    """The student has " 2" and " 20", and the teacher " 2", "x" and "xy"."""
    student, teacher = [math.log(it) for it in (0.1, 0.4, 0.5)], [0.0, math.log(2), math.log(7)]
    tables = {"classes": [1, 1, 2], "teacher_classes": [2, 2, 1]}
    call = calls.of_logits(student, teacher, labels=[1, 2], span_positions=[0, 1], **tables)
    of_classes = 0.7 * math.log(0.7 / 0.5) + 0.3 * math.log(0.3 / 0.5)
    found = run(client, lossd.KL(), call).per_row["divergence"]
    bounds.assert_within(found, [of_classes, 0], 1e-5)

    call["span_weights"] = torch.tensor([3.0, 0])
    call["span_log_probs"] = torch.tensor([math.log(0.6), 0])
    of_span = 0.6 * math.log(0.6 / 0.2) + 0.4 * math.log(0.4 / 0.8)
    found = run(client, lossd.KL(), call).per_row["divergence"]
    bounds.assert_within(found, [of_classes + 3 * of_span, 0], 1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=label)
@pytest.mark.parametrize("margin", [-200.0, -30.0, 12.0, 30.0])
@pytest.mark.parametrize("teacher_log_prob", [0.0, -1e-9, -0.7, -60.0])
def test_spans_that_are_all_but_certain_or_impossible(client, objective, margin, teacher_log_prob):
    call = calls.of_logits(
        [margin, 0.0, 0.5],
        [1.0, 0.0, -1.0],
        labels=[0, 0],
        classes=[1, 2, 2],
        teacher_classes=[1, 1, 2],
        span_positions=[0, 1],
        span_weights=[1.0, 0.0],
        span_log_probs=[teacher_log_prob, 0.0],
    )
    actual, expected = run(client, objective, call), oracle.evaluate(objective, **call)
    bounds.assert_loss(actual.loss, expected.loss)
    bounds.assert_within(actual.grad_weight, expected.grad_weight, 1e-4, floor=bounds.LOGIT_FLOOR)


@pytest.mark.parametrize("longest", [2, 5])
def test_a_span_stays_whole_in_small_chunks(cramped_client, longest):
    call = across(vocab=131, teacher_vocab=100, longest=longest, shape=(6, 21))
    check(cramped_client, lossd.JSD(hard_weight=0.2), call)


def test_the_longest_span(client):
    call = across(longest=64, shape=(2, 100), ignored=0)
    call["span_weights"][call["span_positions"] == 0] = 1
    call["labels"] = call["head"].logits(call["hidden"]).argmax(-1)
    check(client, lossd.KL(), call)


@pytest.mark.parametrize("maps", [{"softcap": 3.0}, {"logit_scale": 0.3}], ids=str)
def test_each_head_has_its_own_map(client, maps):
    for name in ("head", "teacher_head"):
        call = across()
        call[name] = dataclasses.replace(call[name], **maps)
        check(client, lossd.JSD(temperature=1.5), call)


def test_masked_tokens(client):
    call = across()
    call["teacher_head"].bias[::3] = -math.inf
    unlabelled = torch.ones(331, dtype=torch.bool)
    unlabelled[call["labels"][call["labels"] != IGNORED]] = False
    call["head"].bias[unlabelled & (torch.arange(331) % 2 == 0)] = -math.inf
    check(client, lossd.JSD(), call)


def test_tokens_past_a_table_are_in_class_0(client):
    call = across()
    call["classes"], call["teacher_classes"] = call["classes"][:300], call["teacher_classes"][:390]
    check(client, lossd.JSD(), call)


@pytest.mark.parametrize("objective", [lossd.KL(), lossd.JSD(), lossd.TVD()], ids=label)
def test_a_class_that_only_one_side_has(client, objective):
    call = across()
    call["classes"][:5], call["teacher_classes"][:40] = 600, 601
    check(client, objective, call)


def test_classes_need_neither_spans_nor_labels(client):
    check(client, lossd.KL(), without(across(), "labels", *SPANS))


def test_weights_and_a_denominator(client):
    call = across()
    spans = (call["span_positions"] <= 0).flatten() & (call["labels"] != IGNORED).flatten()
    call["row_weights"] = noise(53, seed=5)[spans.cumsum(0)].view(4, 13)
    call["entropy_weights"] = noise(4, 13, seed=6) / 10
    check(client, lossd.JSD(hard_weight=0.1), call | {"denominator": 7, "upstream_scale": 0.3})


def test_no_live_row(client):
    call = across()
    call["labels"][:] = IGNORED
    assert check(client, lossd.KL(), call).loss == 0


def test_fast_precision(client, fp8):
    call = across(torch.bfloat16, width=32, bias=False)
    actual = run(client, lossd.KL(), call, precision="fast")
    expected = oracle.evaluate(lossd.KL(), **call)
    bounds.assert_loss(actual.loss, expected.loss)
    for name in ("grad_input", "grad_weight"):
        bounds.assert_within(getattr(actual, name), getattr(expected, name), bounds.FLAT_BOUND)


def test_one_class_of_many_small_probabilities(client):
    vocab = 60_000
    student, teacher = torch.full((vocab,), -17.0), torch.full((vocab,), -9.0)
    student[0] = teacher[0] = 0
    table = [0] * (vocab - 1) + [1]
    student += noise(vocab) / 10
    student[-1] = -7
    call = calls.of_logits(
        student.tolist(), teacher.tolist(), labels=[0], classes=table, teacher_classes=table
    )
    spans = {"span_weights": torch.ones(1), "span_log_probs": torch.tensor([-1.0])}
    check(client, lossd.KL(), call | spans)


def test_more_small_classes_than_a_gpu_can_stage(client):
    call = across(vocab=70_001, teacher_vocab=66_003, shape=(2, 45), width=8)
    for name in ("classes", "teacher_classes"):
        call[name] = torch.arange(len(call[name])) * 7 % 20_011
    check(client, lossd.JSD(temperature=1.5), call)


def test_tables_that_change_between_calls_are_read_again(client):
    call = across()
    for name in ("classes", "teacher_classes"):
        check(client, lossd.JSD(), call)
        call[name] = call[name].roll(1)
    check(client, lossd.JSD(), call)


def test_it_repeats_bit_for_bit(client):
    call = across(torch.bfloat16, vocab=2100, teacher_vocab=3000)
    calls.assert_identical(*(run(client, lossd.JSD(), call) for _ in range(2)))


def changed(name, index, value):
    def change(call):
        call[name].view(-1)[index] = value
        return call

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: without(call, "teacher_classes"), "must be given together"),
        (lambda call: without(call, "span_log_probs"), "must be given together"),
        (lambda call: without(call, "classes", "teacher_classes"), "align the two"),
        (lambda call: call | {"cut_vocab": True}, "no meaning across tokenizers"),
        (lambda call: call | {"classes": call["classes"].float()}, "must be integers"),
        (lambda call: call | {"classes": call["classes"] + 300}, "no class in common"),
        (lambda call: call | {"row_weights": noise(4, 13)}, "differ within a span"),
        (lambda call: call | {"span_weights": torch.ones(4, 13)}, "begins no span"),
        (lambda call: call | {"span_log_probs": torch.ones(4, 13)}, "at most 0"),
        (changed("classes", 3, -1), "classes has -1 for token 3"),
        (changed("teacher_classes", 3, 1 << 40), "teacher_classes has 1099511627776"),
        (changed("span_positions", 0, 2), "has 2 after -1"),
        (changed("span_positions", 0, -2), "has -2 after -1"),
        (changed("span_weights", 0, math.nan), "span_weights is nan"),
        (lambda _: across(longest=65, shape=(1, 90), ignored=0), "limit of 64"),
    ],
)
def test_bad_inputs_are_refused(client, change, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        run(client, lossd.KL(), change(across()))


def test_losses_that_cannot_cross_are_refused(client):
    with pytest.raises(lossd.InvalidArgument, match="needs one tokenizer"):
        run(client, lossd.Cosine(), across())
    with pytest.raises(lossd.InvalidArgument, match="no use for classes"):
        run(client, lossd.DPO(), without(across(), *SPANS))
    with pytest.raises(lossd.InvalidArgument, match="no token in the student's class 600"):
        run(client, lossd.KL(reverse=True), changed("classes", 0, 600)(across()))
