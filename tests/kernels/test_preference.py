"""DPO, ORPO, SimPO, CPO and KTO."""

import pytest
import torch

import lossd
from tests import calls
from tests.bounds import DTYPES
from tests.calls import IGNORED, check, label, noise, random_call

pytestmark = pytest.mark.both_routes

DPO_TYPES = [
    *(
        lossd.DPO(loss_type=name, beta=0.3)
        for name in (
            *("sigmoid", "hinge", "robust", "nca_pair", "bco_pair", "sppo_hard"),
            *("apo_zero", "apo_down", "discopop", "ipo", "sigmoid_norm"),
        )
    ),
    lossd.DPO(loss_type="robust", label_smoothing=0.2),
    lossd.DPO(loss_type="exo_pair", label_smoothing=0.1),
    lossd.DPO(loss_type="discopop", discopop_tau=0.5),
]
OTHERS = [
    lossd.DPO(average_log_prob=True, nll_weight=0.3),
    lossd.ORPO(),
    lossd.ORPO(beta=0.7, nll_weight=0),
    lossd.SimPO(),
    lossd.SimPO(beta=2.0, gamma=1.2, label_smoothing=0.1, nll_weight=0.4),
    lossd.CPO(),
    lossd.CPO(beta=0.4, label_smoothing=0.2, average_log_prob=True, nll_weight=0),
    lossd.KTO(),
    lossd.KTO(beta=0.6, desirable_weight=1.5, undesirable_weight=0.4, average_log_prob=True),
]
WITH_REFERENCE = [lossd.DPO(), lossd.DPO(average_log_prob=True), lossd.DPO(loss_type="ipo")]
WITH_REFERENCE += [lossd.KTO(), lossd.KTO(average_log_prob=True)]
WITH_NLL = [lossd.ORPO(), lossd.CPO(), lossd.DPO(nll_weight=0.5), lossd.SimPO(nll_weight=2.0)]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("objective", DPO_TYPES + OTHERS, ids=label)
def test_matches_float64(client, objective, dtype):
    check(client, objective, random_call(objective, dtype, shape=(6, 7)))


@pytest.mark.parametrize("form", ["head", "rows", "sequences", "none"])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(WITH_REFERENCE), ids=label)
def test_each_form_of_the_reference(client, objective, dtype, form):
    call = random_call(objective, dtype)
    if form == "head":
        call["teacher_hidden"] = noise(4, 7, 13).bfloat16()
        call["teacher_head"] = calls.random_head(131, 13, torch.bfloat16, seed=9)
    else:
        call = calls.with_precomputed_reference(call)
    if form == "sequences":
        call["reference_sequence_log_probs"] = call.pop("reference_log_probs").sum(1)
    if form == "none":
        del call["reference_log_probs"]
    check(client, objective, call)


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(WITH_NLL), ids=label)
def test_nll_labels_replace_the_labels_in_the_nll_alone(client, objective, dtype):
    call = random_call(objective, dtype)
    targets = call["labels"].clone()
    call["labels"][:, :2] = IGNORED  # A prompt, which only the NLL covers.
    call["labels"][:, 2], targets[:, 2] = 3, 4  # One row with two labels.
    call["labels"][:, 3], targets[:, 3] = 5, IGNORED
    check(client, objective, call | {"nll_labels": targets})


@pytest.mark.parametrize("objective", WITH_NLL, ids=label)
def test_the_denominators_of_pairs_and_of_the_nll(client, objective):
    call = random_call(objective)
    for denominator in ({"sequences": 9}, {"nll_tokens": 50}, {"sequences": 9, "nll_tokens": 50}):
        check(client, objective, call | {"denominator": lossd.Denominators(**denominator)})


@pytest.mark.parametrize("objective", [lossd.DPO(), lossd.SimPO(), lossd.KTO()], ids=label)
def test_a_number_stands_for_the_only_denominator(client, objective):
    check(client, objective, random_call(objective) | {"denominator": 9})


@pytest.mark.parametrize("empty", [[0], [4], [1, 4], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("objective", [*WITH_NLL, *WITH_REFERENCE[2:]], ids=label)
def test_sequences_without_a_live_row(client, objective, empty):
    call = random_call(objective, shape=(6, 5))
    call["labels"][empty] = IGNORED
    check(client, objective, call)


@pytest.mark.parametrize("baseline", [torch.tensor(1.5), noise(4)], ids=["one", "each"])
def test_ktos_baseline(client, baseline):
    objective = lossd.KTO(beta=0.5)
    check(client, objective, random_call(objective) | {"kl_baseline": baseline})


@pytest.mark.parametrize("flag", [False, True])
def test_kto_with_one_class_only(client, flag):
    check(client, lossd.KTO(), random_call(lossd.KTO()) | {"desirable": torch.full((4,), flag)})


@pytest.mark.parametrize("objective", DPO_TYPES, ids=label)
def test_dpo_is_finite_at_a_margin_of_100_either_way(client, objective):
    call = calls.without(random_call(objective, shape=(6, 4)), "teacher_hidden", "teacher_head")
    own = calls.log_probs(call["hidden"], call["head"], call["labels"]).sum(1)
    gaps = torch.tensor([100.0, -100.0, 0.3, 0, 0, 0]) / objective.beta
    if objective.discopop_tau:
        gaps /= 10  # exp(-d) is damped less at this tau.
    check(client, objective, call | {"reference_sequence_log_probs": own + gaps})
