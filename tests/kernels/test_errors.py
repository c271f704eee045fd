"""A call that cannot mean anything is refused, with its cause, and the server goes on."""

import math

import pytest
import torch

import lossd
from lossd import CPO, DPO, GRPO, JSD, KL, KTO, ORPO, Cosine, CrossEntropy, LogProbs, SimPO
from tests import calls
from tests.calls import label, random_call

pytestmark = pytest.mark.both_routes

BAD_OPTIONS = [
    (JSD(beta=-0.1), "beta is -0.1"),
    (JSD(beta=1.5), "beta is 1.5"),
    (JSD(beta=math.nan), "beta is nan"),
    (JSD(temperature=0), "temperature is 0"),
    (KL(temperature=-1), "temperature is -1"),
    (KL(soft_weight=math.inf), "soft_weight"),
    (Cosine(beta=-1), "beta is -1"),
    (CrossEntropy(label_smoothing=1.1), "label_smoothing is 1.1"),
    (CrossEntropy(z_loss=-1), "z_loss is -1"),
    (CrossEntropy(reduction="batchmean"), "batchmean.*mean, sum, none"),
    (LogProbs(temperature=0), "temperature is 0"),
    (DPO(loss_type="aot"), "aot.*sigmoid"),
    (DPO(beta=0), "beta is 0"),
    (DPO(label_smoothing=0.1), "label_smoothing.*sigmoid"),
    (DPO(loss_type="robust", label_smoothing=0.5), "label_smoothing is 0.5"),
    (DPO(loss_type="exo_pair"), "label_smoothing is 0.*exo_pair"),
    (DPO(loss_type="exo_pair", label_smoothing=1), "label_smoothing is 1"),
    (DPO(discopop_tau=0.1), "discopop_tau.*sigmoid"),
    (DPO(loss_type="discopop", discopop_tau=0), "discopop_tau is 0"),
    (DPO(loss_type="ipo", average_log_prob=True), "average_log_prob.*ipo"),
    (DPO(loss_type="sigmoid_norm", average_log_prob=True), "average_log_prob.*sigmoid_norm"),
    (ORPO(nll_weight=-1), "nll_weight is -1"),
    (SimPO(gamma=math.inf), "gamma"),
    (CPO(label_smoothing=2), "label_smoothing is 2"),
    (KTO(undesirable_weight=-1), "undesirable_weight is -1"),
    (GRPO(loss_type="ppo"), "ppo.*dapo"),
    (GRPO(beta=-1), "beta is -1"),
    (GRPO(delta=0), "delta is 0"),
    (GRPO(importance_sampling_level="batch"), "batch.*token, sequence"),
    (GRPO(loss_type="dr_grpo"), "dr_grpo.*max_completion_length"),
    (GRPO(max_completion_length=8), "max_completion_length.*dapo"),
    (GRPO(sapo_temperature_pos=2), "sapo_temperature_pos.*dapo"),
    (GRPO(vespo_k_neg=2), "vespo_k_neg.*dapo"),
    (GRPO(loss_type="cispo", epsilon_low=0.1), "epsilon_low.*cispo"),
    (GRPO(loss_type="sapo", epsilon_high=0.1), "epsilon_high.*sapo"),
    (GRPO(loss_type="vespo", delta=2), "delta.*vespo"),
    *(
        (GRPO(loss_type=name, importance_sampling_level="sequence"), f"sequence.*{name}")
        for name in ("cispo", "sapo", "vespo")
    ),
]

ROWS, SEQUENCES = torch.ones(4, 7), torch.ones(4)
TEACHER = {name: random_call(JSD())[name] for name in ("teacher_hidden", "teacher_head")}
NO_TEACHER = dict.fromkeys(TEACHER)
LABELS = torch.zeros(4, 7, dtype=torch.long)
# None removes an input.
BAD_INPUTS = [
    (JSD(), NO_TEACHER, "needs teacher_hidden"),
    (JSD(hard_weight=0.5), {"labels": None}, "hard_weight.*labels"),
    (JSD(), {"hidden": torch.ones(4, 7, 25)}, "25.*24"),
    (JSD(), {"teacher_hidden": torch.ones(4, 6, 32)}, "teacher_hidden"),
    (JSD(), {"labels": LABELS[:, 1:]}, "labels has shape"),
    (JSD(), {"labels": ROWS}, "labels.*integers"),
    (JSD(), {"advantages": SEQUENCES}, "no use for advantages"),
    (JSD(), {"denominator": 0}, "denominator.*0"),
    (JSD(), {"denominator": math.nan}, "denominator.*nan"),
    (JSD(), {"denominator": lossd.Denominators(sequences=4)}, "sequences.*tokens"),
    (CrossEntropy(), {"labels": None}, "labels"),
    (CrossEntropy(), TEACHER, "no use for a teacher"),
    (CrossEntropy(), {"cut_vocab": True}, "cut_vocab"),
    (CrossEntropy(), {"class_weights": torch.ones(130)}, "class_weights.*130"),
    (CrossEntropy(), {"entropy_weights": ROWS}, "no use for entropy_weights"),
    (CrossEntropy(reduction="sum"), {"denominator": 3}, "denominator"),
    (DPO(), {"reference_log_probs": ROWS}, "one form"),
    (DPO(), {"row_weights": ROWS}, "no use for row_weights"),
    (DPO(), {"nll_labels": LABELS}, "no use for nll_labels"),
    (DPO(), {"sequence_offsets": torch.tensor([0, 9, 5, 20, 28])}, "sequence_offsets"),
    (DPO(), {"labels": LABELS, "sequence_offsets": torch.tensor([0, 9, 27])}, "sequence_offsets"),
    (ORPO(), TEACHER, "no use for a teacher"),
    (ORPO(), {"nll_labels": LABELS + 131}, "nll_labels has 131"),
    (ORPO(), {"denominator": 3}, "ambiguous"),
    (SimPO(), {"reference_log_probs": ROWS}, "no use for reference_log_probs"),
    (CPO(), {"hidden": torch.ones(28, 24), "labels": LABELS.flatten()}, "sequence_offsets"),
    (KTO(), {"desirable": None}, "desirable"),
    (KTO(), {"desirable": torch.tensor([0, 1, 2, 1])}, "desirable"),
    (KTO(), {"desirable": torch.tensor([0, 1, 1])}, "desirable.*3"),
    (KTO(), {"kl_baseline": torch.ones(3)}, "kl_baseline.*3"),
    (GRPO(), {"advantages": None}, "advantages"),
    (GRPO(), {"advantages": torch.ones(5)}, "advantages.*5"),
    (GRPO(), {"reference_log_probs": ROWS}, "one form"),
    (GRPO(), NO_TEACHER | {"reference_sequence_log_probs": SEQUENCES}, "no use for reference_seq"),
]


@pytest.mark.parametrize(("objective", "cause"), BAD_OPTIONS, ids=label)
def test_a_bad_option(client, objective, cause):
    with pytest.raises(lossd.InvalidArgument, match=cause):
        calls.run(client, objective, random_call(type(objective)()))


@pytest.mark.parametrize(("objective", "changes", "cause"), BAD_INPUTS, ids=label)
def test_a_bad_input(client, objective, changes, cause):
    call = random_call(objective)
    bad = {name: value for name, value in (call | changes).items() if value is not None}
    with pytest.raises(lossd.InvalidArgument, match=cause):
        calls.run(client, objective, bad)
    calls.check(client, objective, call)


def test_hidden_states_of_another_dtype_than_their_head(client):
    call = random_call(CrossEntropy(), torch.bfloat16)
    with pytest.raises(lossd.InvalidArgument, match=r"float16.*bfloat16"):
        calls.run(client, CrossEntropy(), call | {"hidden": call["hidden"].half()})


def test_a_label_beyond_the_cut(client):
    call = calls.of_logits([0.0, 1, 2], [0.0, 1], labels=[0, 2]) | {"cut_vocab": True}
    with pytest.raises(lossd.InvalidArgument, match="2 in row 1"):
        calls.run(client, JSD(), call)


@pytest.mark.parametrize(("name", "value"), [("softcap", 0.0), ("logit_scale", math.nan)])
def test_a_bad_head(client, name, value):
    with pytest.raises(lossd.InvalidArgument, match=name):
        client.put_head("bad", torch.ones(3, 2), **{name: value})
