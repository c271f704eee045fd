"""The GRPO family."""

import dataclasses

import pytest
import torch

import lossd
from tests import calls
from tests.bounds import DTYPES
from tests.calls import check, label, noise, random_call

pytestmark = pytest.mark.both_routes

CLIPPED = [
    *(lossd.GRPO(loss_type=name) for name in ("dapo", "grpo", "bnpo", "luspo")),
    lossd.GRPO(loss_type="dr_grpo", max_completion_length=12),
]
TYPES = [
    *CLIPPED,
    lossd.GRPO(loss_type="cispo", epsilon_high=1.3),
    lossd.GRPO(loss_type="sapo"),
    lossd.GRPO(loss_type="vespo"),
]
VARIANTS = [
    lossd.GRPO(beta=0),
    lossd.GRPO(beta=0.5, temperature=0.7),
    lossd.GRPO(epsilon_low=0.05, epsilon_high=0.4),
    lossd.GRPO(delta=1.25),
    lossd.GRPO(loss_type="cispo"),
    lossd.GRPO(loss_type="sapo", sapo_temperature_pos=0.5, sapo_temperature_neg=3.0),
    lossd.GRPO(loss_type="vespo", vespo_k_pos=1.0, vespo_lambda_pos=0.0),
    lossd.GRPO(loss_type="vespo", vespo_k_neg=0.5, vespo_lambda_neg=1.0),
    lossd.GRPO(
        importance_sampling_level="sequence",
        epsilon_low=0.01,
        epsilon_high=0.01,
        delta=1.05,
        beta=0.5,
        use_bias_correction_kl=True,
    ),
    *(dataclasses.replace(each, importance_sampling_level="sequence") for each in CLIPPED),
    *(dataclasses.replace(each, use_bias_correction_kl=True, beta=0.5) for each in TYPES),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", TYPES, ids=label)
def test_matches_float64(client, objective, dtype):
    out = check(client, objective, random_call(objective, dtype, shape=(6, 7)))
    assert (out.metrics["clip_ratio"] > 0) == (objective.loss_type not in ("sapo", "vespo"))


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(VARIANTS), ids=label)
def test_each_option(client, objective, dtype):
    check(client, objective, random_call(objective, dtype, shape=(6, 7)))


@pytest.mark.parametrize("objective", TYPES, ids=label)
def test_sampling_ratios_of_tokens_and_of_sequences(client, objective):
    call = calls.with_precomputed_reference(random_call(objective))
    ratios = (0.2 * noise(4, 7, seed=3)).exp()
    check(client, objective, call | {"sampling_ratios": ratios})
    check(client, objective, call | {"sequence_sampling_ratios": ratios[:, 0]})


@pytest.mark.parametrize("objective", [*TYPES, VARIANTS[8]], ids=label)
def test_on_policy_and_without_a_reference(client, objective):
    call = calls.without(random_call(objective), "old_log_probs", "teacher_hidden", "teacher_head")
    out = check(client, objective, call)
    assert out.metrics["kl"] == 0
    assert out.grad_input.any()


@pytest.mark.parametrize("objective", TYPES, ids=label)
def test_a_denominator_an_empty_sequence_and_an_advantage_of_zero(client, objective):
    call = random_call(objective, shape=(5, 6))
    call["labels"][2] = calls.IGNORED
    call["advantages"][3] = 0
    check(client, objective, call)
    check(client, objective, call | {"denominator": 40})


@pytest.mark.parametrize("name", ["old_log_probs", "reference_log_probs"])
@pytest.mark.parametrize("gap", [-200, 200])
@pytest.mark.parametrize("objective", [TYPES[0], *TYPES[5:]], ids=label)
def test_a_gap_of_200_in_a_live_row_stays_finite(client, objective, gap, name):
    call = calls.with_precomputed_reference(random_call(objective))
    call[name][:2, 0] += gap
    assert torch.isfinite(check(client, objective, call).loss)
