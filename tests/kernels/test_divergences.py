"""JSD, KL, TVD and cosine."""

import pytest
import torch

import lossd
from tests import calls
from tests.bounds import DTYPES
from tests.calls import check, label, noise, random_call

pytestmark = pytest.mark.both_routes

SMOOTH = [
    *(lossd.JSD(beta=beta) for beta in (0, 1e-4, 0.1, 0.5, 0.9, 0.9999, 1)),
    lossd.KL(),
    lossd.KL(reverse=True),
    lossd.Cosine(),
]
KINDS = [lossd.JSD, lossd.KL, lossd.TVD, lossd.Cosine]
OPTIONS = [
    {"temperature": 0.5},
    {"temperature": 4.0, "soft_weight": 16.0},
    {"soft_weight": 0.5, "hard_weight": 0.5},
    {"temperature": 2.0, "soft_weight": 0.7, "hard_weight": 0.1},
    {"soft_weight": 0.0, "hard_weight": 1.0},
]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", [*SMOOTH, lossd.TVD(), lossd.Cosine(beta=0.3)], ids=label)
def test_matches_float64(client, objective, dtype):
    check(client, objective, random_call(objective, dtype))


@pytest.mark.parametrize(
    ("objective", "dtype"),
    calls.in_turn([kind(**options) for kind in KINDS for options in OPTIONS]),
    ids=label,
)
def test_temperature_and_the_hard_term(client, objective, dtype):
    check(client, objective, random_call(objective, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", SMOOTH, ids=label)
def test_a_teacher_close_to_the_student(client, objective, dtype):
    call = random_call(objective, dtype, shape=(48,), width=32, vocab=1003)
    check(client, objective, call | calls.close_teacher(call, 0.02))


@pytest.mark.parametrize("objective", [*SMOOTH, lossd.TVD()], ids=label)
def test_a_teacher_equal_to_the_student_teaches_nothing(client, objective):
    call = random_call(objective)
    out = calls.run(client, objective, call | calls.close_teacher(call, 0))
    assert abs(out.loss) < 1e-10
    assert out.grad_input.abs().max() < 1e-7
    assert out.metrics["top1_agreement"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_without_labels_every_row_is_live(client, kind):
    out = check(client, kind(), calls.without(random_call(kind()), "labels"))
    assert out.live_rows == 28


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("kind", KINDS)
def test_row_weights_entropy_weights_and_a_denominator(client, kind, dtype):
    objective = kind(temperature=1.3, hard_weight=0.2)
    call = random_call(objective, dtype) | {"row_weights": noise(4, 7, seed=1), "denominator": 3.5}
    check(client, objective, call)
    check(client, objective, call | {"entropy_weights": noise(4, 7, seed=2)})


@pytest.mark.parametrize("teacher_dtype", DTYPES, ids=label)
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_the_teacher_has_its_own_hidden_size_and_dtype(client, dtype, teacher_dtype):
    call = random_call(lossd.JSD(), dtype)
    call["teacher_hidden"] = noise(4, 7, 45).to(teacher_dtype)
    call["teacher_head"] = calls.random_head(131, 45, teacher_dtype, seed=9)
    check(client, lossd.JSD(), call)


@pytest.mark.parametrize(
    "objective",
    [lossd.JSD(beta=0.3), lossd.JSD(beta=0.8), lossd.KL(), lossd.KL(reverse=True), lossd.TVD()],
    ids=label,
)
def test_minus_infinity_in_both_biases_masks_a_token(client, objective):
    call = calls.without(random_call(objective), "labels")
    call["head"].bias[::3] = call["teacher_head"].bias[::3] = -torch.inf
    out = check(client, objective, call)
    assert not out.grad_weight[::3].any()


@pytest.mark.parametrize("which", ["head", "teacher_head"])
@pytest.mark.parametrize("beta", [0.3, 0.8])
def test_jsd_is_finite_where_one_model_masks_a_token(client, beta, which):
    call = calls.without(random_call(lossd.JSD()), "labels")
    call[which].bias[::3] = -torch.inf
    check(client, lossd.JSD(beta=beta), call)


@pytest.mark.parametrize("prefix", ["", "teacher_"])
def test_a_row_of_zero_logits_has_cosine_zero_and_no_gradient(client, prefix):
    call = random_call(lossd.Cosine(), bias=False)
    call[f"{prefix}hidden"][0, 0] = 0
    out = check(client, lossd.Cosine(), call)
    assert out.per_row["divergence"][0, 0] == 1
    assert not out.grad_input[0, 0].any()
