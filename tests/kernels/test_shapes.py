"""Sizes, layouts and heads, for every kind of loss."""

import dataclasses

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.bounds import DTYPES
from tests.calls import OBJECTIVES, check, label, noise, random_call

pytestmark = pytest.mark.both_routes

# The three row functions that the others are variations of.
ROW_FUNCTIONS = [OBJECTIVES[0], lossd.CrossEntropy(label_smoothing=0.1), lossd.DPO()]
WITH_TEACHER = [each for each in OBJECTIVES if "teacher_head" in random_call(each)]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", ROW_FUNCTIONS, ids=label)
def test_every_length_of_a_vectors_tail(client, objective, dtype):
    step = 1 if dtype == torch.bfloat16 else 3
    for vocab in range(32, 49, step):
        check(client, objective, random_call(objective, dtype, vocab=vocab, width=16, seed=vocab))


@pytest.mark.parametrize(("vocab", "dtype"), calls.in_turn([2, 3, 7, 8, 9, 1025, 4099]), ids=label)
@pytest.mark.parametrize("objective", ROW_FUNCTIONS, ids=label)
def test_small_vocabularies(client, objective, vocab, dtype):
    check(client, objective, random_call(objective, dtype, vocab=vocab))


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        (20011, torch.float16),
        (50257, torch.float32),
        (128256, torch.bfloat16),
        (262144, torch.bfloat16),
        (600000, torch.bfloat16),
    ],
    ids=label,
)
@pytest.mark.parametrize("objective", ROW_FUNCTIONS, ids=label)
def test_large_vocabularies(client, objective, vocab, dtype):
    call = random_call(objective, dtype, shape=(2, 3), width=4, vocab=vocab, bias=vocab < 2**17)
    call["labels"][0, 0] = vocab - 1
    check(client, objective, call)


@pytest.mark.parametrize(
    "objective", [each for each in OBJECTIVES if not isinstance(each, lossd.Cosine)], ids=label
)
def test_a_vocabulary_of_one(client, objective):
    call = random_call(objective, vocab=1)
    actual, expected = calls.run(client, objective, call), oracle.evaluate(objective, **call)
    # Most of these are exactly 0, which no relative bound can describe.
    for name in ("loss", "grad_input", "grad_weight", "grad_bias"):
        bounds.assert_within(getattr(actual, name), getattr(expected, name), 1e-4, name, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("width", [1, 3, 17, 100, 769])
def test_odd_hidden_sizes(client, width, dtype):
    objective = ROW_FUNCTIONS[0]
    check(client, objective, random_call(objective, dtype, width=width))


@pytest.mark.parametrize(("rows", "dtype"), calls.in_turn([1, 2, 129, 257, 4500]), ids=label)
def test_row_counts(client, rows, dtype):
    objective = ROW_FUNCTIONS[0]
    check(client, objective, random_call(objective, dtype, shape=(rows,), vocab=67))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("objective", OBJECTIVES, ids=label)
def test_no_rows(client, objective, shape):
    out = check(client, objective, random_call(objective, shape=shape))
    assert out.loss == 0
    assert out.grad_input.shape == (*shape, 24)


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_packed_rows_of_uneven_sequences(client, objective, dtype):
    call = random_call(objective, dtype)
    for name in call.keys() & {"hidden", "teacher_hidden", "labels", "old_log_probs"}:
        call[name] = call[name].flatten(0, 1)
    if objective.on_sequences:
        call["sequence_offsets"] = torch.tensor([0, 1, 12, 16, 28])
    check(client, objective, call)


@pytest.mark.parametrize("length", [5, 90], ids=["chunk", "workspace"])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_sequences_longer_than_a(cramped_client, objective, dtype, length):
    if objective.on_sequences and not isinstance(objective, lossd.GRPO):
        objective = dataclasses.replace(objective, beta=0.02)  # Keeps long sums off the flat ends.
    call = random_call(objective, dtype, shape=(2, length), width=8, vocab=601, ignored=0.1)
    check(cramped_client, objective, call)


@pytest.mark.parametrize(
    "options",
    [{"bias": None}, {"logit_scale": 0.3}, {"softcap": 3.0}, {"logit_scale": 1.7, "softcap": 6.0}],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_each_heads_bias_scale_and_softcap(client, objective, dtype, options):
    call = random_call(objective, dtype)
    for name in call.keys() & {"head", "teacher_head"}:
        check(client, objective, call | {name: dataclasses.replace(call[name], **options)})


@pytest.mark.parametrize("longer", ["head", "teacher_head"])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(WITH_TEACHER), ids=label)
def test_cut_vocab_uses_the_shared_prefix(client, objective, dtype, longer):
    call = random_call(objective, dtype)
    weight, bias = call[longer].weight, call[longer].bias
    extra = 3 * noise(14, weight.shape[1]).to(dtype)
    call[longer] = oracle.Head(torch.cat([weight, extra]), torch.cat([bias, extra[:, 0]]))
    out = check(client, objective, call | {"cut_vocab": True})
    assert not out.grad_weight[131:].any()
