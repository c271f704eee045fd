"""Teachers of different vocabularies in one call. Each cuts the student's for its own rows."""

import pytest
import torch

import lossd
import lossd.torch
from tests import bounds, calls, oracle
from tests.e2e.teachers import VOCAB, Model, served, tokens

IDS, STUDENT_VOCAB = tokens(), 700


@pytest.fixture(scope="module")
def taught(client):
    """The states of four sequences, and each one's model."""
    short, long = (Model(dtype=torch.bfloat16, seed=seed, bias=False) for seed in (0, 1))
    long.head = calls.random_head(650, 32, torch.bfloat16, bias=False)
    with served(client, "short", short) as (_, a), served(client, "long", long) as (_, b):
        yield lossd.TeacherStates.of([a, b, b, a], IDS), [short, long, long, short]


@pytest.mark.parametrize("workspace", ["server", None, "80KiB"])
@pytest.mark.parametrize(
    "objective", [lossd.JSD(hard_weight=0.5), lossd.GRPO(beta=1)], ids=calls.label
)
def test_a_batch_is_the_sum_of_its_sequences(client, tensor_device, taught, objective, workspace):
    states, models = taught
    head = calls.random_head(STUDENT_VOCAB, 24, torch.bfloat16, bias=False)
    hidden, labels = calls.noise(4, 7, 24, seed=2).bfloat16(), IDS.clone()
    labels[1, 0] = 649
    rows = {"labels": labels} | ({"advantages": calls.noise(4)} if objective.on_sequences else {})
    shared = {"cut_vocab": True, "denominator": 28}
    x, w = (it.to(tensor_device, copy=True).requires_grad_() for it in (hidden, head.weight))
    route = client if workspace == "server" else lossd.Engine(workspace)
    loss = lossd.torch.fused_loss(
        objective, x, w, teacher_hidden=states, client=route, **rows, **shared
    ).loss
    loss.backward()
    parts = [
        oracle.evaluate(
            objective,
            hidden=hidden[[row]],
            head=head,
            teacher_hidden=model.padded(IDS)[[row]],
            teacher_head=model.head,
            **{name: value[[row]] for name, value in rows.items()},
            **shared,
        )
        for row, model in enumerate(models)
    ]
    bounds.assert_loss(loss, sum(part.loss for part in parts))
    bounds.assert_gradient(x.grad, torch.cat([part.grad_input for part in parts]), x.dtype)
    bounds.assert_gradient(w.grad, sum(part.grad_weight for part in parts), x.dtype)


@pytest.mark.parametrize("in_process", [False, True])
def test_a_label_must_be_within_its_own_teachers_vocabulary(client, taught, in_process):
    labels = IDS.clone()
    labels[3, 2] = VOCAB
    with pytest.raises(lossd.InvalidArgument, match=f"label {VOCAB}, .* cut to {VOCAB}"):
        lossd.torch.fused_loss(
            lossd.JSD(),
            calls.noise(4, 7, 24),
            calls.noise(STUDENT_VOCAB, 24),
            teacher_hidden=taught[0],
            labels=labels,
            cut_vocab=True,
            client=lossd.Engine() if in_process else client,
        )
