"""Cross-entropy and log-probabilities."""

import pytest
import torch

import lossd
from tests import bounds, calls
from tests.bounds import DTYPES
from tests.calls import check, label, noise, random_call

pytestmark = pytest.mark.both_routes

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"label_smoothing": 1.0},
    {"z_loss": 0.05},
    {"token_scaling": True},
    {"label_smoothing": 0.2, "z_loss": 0.05, "token_scaling": True},
]
CLASS_WEIGHTS = noise(131, seed=5).abs() + 0.1


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "class_weights"])
@pytest.mark.parametrize("objective", [lossd.CrossEntropy(**each) for each in OPTIONS], ids=label)
def test_matches_float64(client, objective, weighted, dtype):
    call = random_call(objective, dtype)
    check(client, objective, call | ({"class_weights": CLASS_WEIGHTS} if weighted else {}))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_reduction_with_every_option(client, reduction, dtype):
    objective = lossd.CrossEntropy(reduction=reduction, **OPTIONS[-1])
    call = random_call(objective, dtype)
    call["head"].softcap = 5.0
    check(client, objective, call | {"class_weights": CLASS_WEIGHTS, "row_weights": noise(4, 7)})


def test_agrees_with_pytorch(client):
    objective = lossd.CrossEntropy(label_smoothing=0.1)
    call = random_call(objective, shape=(20,)) | {"class_weights": CLASS_WEIGHTS}
    expected = torch.nn.functional.cross_entropy(
        call["head"].logits(call["hidden"]),
        call["labels"],
        CLASS_WEIGHTS.double(),
        label_smoothing=0.1,
    )
    bounds.assert_loss(calls.run(client, objective, call).loss, expected)


@pytest.mark.parametrize(
    ("z_loss", "weighted", "denominator"),
    [
        (0.05, False, 100),
        (0.0, True, 100),
        (0.0, True, lossd.Denominators(label_weight=7.5)),
        (0.05, True, lossd.Denominators(tokens=100)),
        (0.05, True, lossd.Denominators(tokens=100, label_weight=7.5)),
    ],
)
def test_the_callers_denominators(client, z_loss, weighted, denominator):
    objective = lossd.CrossEntropy(z_loss=z_loss)
    call = random_call(objective) | {"denominator": denominator}
    check(client, objective, call | ({"class_weights": CLASS_WEIGHTS} if weighted else {}))


@pytest.mark.parametrize("ignore_index", [0, 5, -1, 131])
def test_another_ignore_index(client, ignore_index):
    call = random_call(lossd.CrossEntropy())
    call["labels"][call["labels"] == calls.IGNORED] = ignore_index
    out = check(client, lossd.CrossEntropy(), call | {"ignore_index": ignore_index})
    assert out.live_rows < 28


@pytest.mark.parametrize("vocab", [5, 9000, 70000])
def test_the_lowest_index_wins_a_tie(client, vocab):
    logits = [0.0] * vocab
    logits[vocab // 2] = logits[vocab // 2 + 1] = logits[-1] = 3.0
    out = calls.run(client, lossd.CrossEntropy(), calls.of_logits(logits, labels=[0]))
    assert out.per_row["prediction"].tolist() == [vocab // 2]


@pytest.mark.parametrize("objective", [lossd.CrossEntropy(), lossd.LogProbs()], ids=label)
def test_minus_infinity_in_the_bias_masks_a_token(client, objective):
    call = random_call(objective, ignored=0)
    call["labels"] = call["labels"] % 100
    call["head"].bias[100:] = -torch.inf
    out = check(client, objective, call)
    assert not out.grad_weight[100:].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_log_probs_with_weights_on_values_and_entropy(client, temperature, dtype):
    objective = lossd.LogProbs(temperature=temperature)
    call = random_call(objective, dtype)
    check(client, objective, call)
    check(client, objective, call | {"entropy_weights": noise(4, 7, seed=2)})
    call["row_weights"] = noise(4, 7, seed=1)
    check(client, objective, call)
    check(client, objective, call | {"entropy_weights": noise(4, 7, seed=2)})
