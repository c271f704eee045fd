"""The `alignment` of a loss, from text to gradients, on both routes."""

import numpy as np
import pytest
import torch

import lossd
import lossd.torch as lt
from tests import bounds, calls, oracle
from tests.client.python.torch_calls import assert_grads, keywords, trainable
from tests.e2e.teachers import Model, served

pytestmark = pytest.mark.both_routes

MODEL, OBJECTIVE = Model(softcap=9.0), lossd.JSD(hard_weight=0.1)
LABELS = torch.tensor([[-100, 5, 6, 7, 8], [9, 10, 11, -100, -100]])
# The spans have 1 and 1, 2 and 1, and 1 and 3 tokens; and after a row in none, 2 and 2.
ALIGNMENT = lossd.Alignment(
    input_ids=np.array([[1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 0, 0, 0]]),
    attention_mask=np.array([[1] * 7, [1] * 4 + [0] * 3]),
    scored=np.array([[0, 1, 1, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0, 0]], bool),
    classes=np.arange(90) % 40,
    teacher_classes=np.arange(131) % 40,
    span_positions=np.array([[-1, 0, 0, 1, 0], [-1, 0, 1, -1, -1]]),
    span_weights=np.array([[0, 0, 2, 0, 2], [0, 2, 0, 0, 0]], np.float32),
    teacher_rows=np.array([[1, 1, 2, 2, 3], [1, 8, 8, 1, 1]]),
    span_entries=np.array([2, 3, 4, 5, 8, 9]),
    span_labels=np.array([4, 5, 6, 7, 10, 11]),
    span_starts=np.array([2, 4, 4, 4, 6, 6]),
)
STATES = MODEL.padded(torch.tensor(ALIGNMENT.input_ids), torch.tensor(ALIGNMENT.attention_mask))
STUDENT = {
    "hidden": calls.noise(2, 5, 24),
    "head": calls.random_head(90, 24, torch.float32),
    "labels": LABELS,
}
CALL = STUDENT | {"teacher_hidden": STATES, "teacher_head": MODEL.head, "alignment": ALIGNMENT}


def expected(cast=torch.float32):
    student, teacher = (
        oracle.Head(it.weight.to(cast), it.bias, softcap=it.softcap)
        for it in (STUDENT["head"], MODEL.head)
    )
    states = STATES.to(cast)
    log_p = teacher.logits(states).log_softmax(-1)
    of_spans = torch.zeros(2, 5, dtype=torch.float64)
    of_spans[0, 2] = log_p[0, 2, 4]
    of_spans[0, 4] = log_p[0, 3, 5] + log_p[0, 4, 6] + log_p[0, 5, 7]
    of_spans[1, 1] = log_p[1, 1, 10] + log_p[1, 2, 11]
    names = ("classes", "teacher_classes", "span_positions", "span_weights")
    return oracle.evaluate(
        OBJECTIVE,
        hidden=STUDENT["hidden"].to(cast),
        head=student,
        labels=LABELS,
        teacher_hidden=torch.stack([states[0, [1, 1, 2, 2, 3]], states[1, [1] * 5]]),
        teacher_head=teacher,
        span_log_probs=of_spans,
        **{name: torch.tensor(getattr(ALIGNMENT, name)) for name in names},
    )


def test_compute(client):
    actual = calls.run(client, OBJECTIVE, CALL)
    bounds.assert_values(actual, expected())
    bounds.assert_gradients(actual, expected(), torch.float32)
    assert actual.metrics["scored"] == pytest.approx(6 / 7)
    assert actual.metrics["aligned"] == pytest.approx(4 / 7)


@pytest.mark.parametrize("cast", [torch.float32, torch.bfloat16], ids=calls.label)
def test_autograd(client, tensor_device, cast):
    call = trainable(CALL, tensor_device)
    with torch.autocast(tensor_device.type, torch.bfloat16, enabled=cast != torch.float32):
        loss = lt.fused_loss(OBJECTIVE, **keywords(call), client=client).loss
    loss.backward()
    bounds.assert_loss(loss, expected(cast).loss)
    assert_grads(call, expected(cast), cast)


def test_compiled(client):
    call = trainable(CALL)
    torch.compiler.reset()
    step = torch.compile(lt.fused_loss, backend="aot_eager")
    step(OBJECTIVE, **keywords(call), client=client).loss.backward()
    assert_grads(call, expected())


def test_a_teacher_by_name_reads_each_sequence_once(client, connect, tensor_device):
    with served(connect(workspace="256MiB"), "other", MODEL) as (worker, teacher):
        states = teacher(ALIGNMENT.input_ids, ALIGNMENT.attention_mask)
        call = trainable(STUDENT, tensor_device)
        given = {"teacher_hidden": states, "alignment": ALIGNMENT, "client": client}
        lt.fused_loss(OBJECTIVE, **keywords(call), **given).loss.backward()
        assert len(worker.seen) == 2
    assert_grads(call, expected())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_hidden": STATES[:, :5]}, "a row for each of the alignment's input_ids"),
        ({"labels": None}, "the labels that it was made of"),
        ({"labels": LABELS.where(LABELS != 10, -100)}, "align with the labels that the loss gets"),
        ({"classes": [1]}, "takes the place of classes"),
        ({"alignment": "gpt2"}, "TokenizerPair.align"),
    ],
)
def test_mistakes_are_named(client, changes, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        calls.run(client, OBJECTIVE, CALL | changes)


def test_rows_that_share_a_term_have_no_gradients_of_their_own(client):
    with pytest.raises(lossd.InvalidArgument, match="span_weight=0"):
        lt.token_divergence(**keywords(trainable(CALL)), client=client)


@pytest.mark.served
def test_nor_do_they_take_row_scales(client):
    with (
        calls.uploaded(client, CALL) as arguments,
        client.forward(OBJECTIVE, **arguments, grad_weight=True) as opened,
        pytest.raises(lossd.InvalidArgument, match="share a term"),
    ):
        opened.backward(row_scales=torch.ones(2, 5))
