"""lossd.torch takes a teacher by name, a head on the server, or top log-probabilities."""

import pytest
import torch

import lossd
import lossd.torch as lt
from lossd.worker import scale_and_softcap
from tests import bounds, calls, oracle
from tests.calls import label
from tests.client.python.torch_calls import (
    assert_grads,
    keywords,
    leaves,
    loss_of,
    positions,
    trainable,
)
from tests.trainers import models

MODULES = [
    (lt.FusedLinearJSDLoss(), lossd.JSD()),
    (lt.FusedLinearDPOLoss(), lossd.DPO()),
    (lt.FusedLinearKTOLoss(use_ref_model=True), lossd.KTO()),
    (lt.FusedLinearGRPOLoss(), lossd.GRPO()),
]


def taught(client, teachers, objective, device="cpu"):
    """A call with the teacher's own states and head, and what stands for those states."""
    (ids, mask, labels), model = models.padded_batch(), teachers["capped"]
    call = calls.random_call(objective, shape=(4, 6), vocab=models.VOCAB) | {"labels": labels}
    call["teacher_hidden"] = model.model(ids, mask).last_hidden_state[:, :-1].detach()
    call["teacher_head"] = oracle.Head(model.lm_head.weight, None, *scale_and_softcap(model.config))
    states = client.teacher("capped", models.tokenizer())(ids.to(device), mask.to(device))
    return trainable(call, device), states[:, :-1]


def student_keywords(call):
    return keywords(calls.without(call, "teacher_hidden", "teacher_head"))


@pytest.mark.parametrize("form", ["name", "head"])
@pytest.mark.parametrize(("module", "objective"), MODULES, ids=lambda each: type(each).__name__)
def test_a_module_gives_what_it_gives_with_the_teacher_in_process(
    client, teachers, tensor_device, module, objective, form
):
    local, states = taught(client, teachers, objective, tensor_device)
    remote = trainable(local, tensor_device) | {"teacher_head": oracle.Head(None)}
    if form == "name":
        remote["teacher_hidden"] = states
    else:
        client.put_head("theirs", **vars(local["teacher_head"]))
        remote["teacher_head"] = oracle.Head(client.get_head("theirs"))
    module.client = None  # So it must take the teacher's.
    actual = module(*positions(module, remote))
    module.client = client
    expected = module(*positions(module, local), teacher_softcap=local["teacher_head"].softcap)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    (loss_of(actual) + loss_of(expected)).backward()
    for ours, theirs in zip(leaves(remote), leaves(local), strict=True):
        bounds.assert_gradient(ours.grad, theirs.grad, torch.float32)


def test_token_divergence_by_name_is_differentiable_through_the_entropy(client, teachers):
    call, states = taught(client, teachers, lossd.JSD())
    out = lt.token_divergence(teacher_hidden=states, **student_keywords(call))
    (2 * out.values - out.entropy).sum().backward()
    ones = torch.ones(4, 6)
    weights = {"row_weights": 2 * ones, "entropy_weights": -ones, "denominator": 1}
    assert_grads(call, oracle.evaluate(lossd.JSD(), **call, **weights))


def test_a_teachers_log_probabilities_by_name(client, teachers, tensor_device):
    call, states = taught(client, teachers, lossd.JSD())
    expected = calls.log_probs(call["teacher_hidden"], call["teacher_head"], call["labels"], 0.7)
    actual = lt.teacher_logprobs(states, call["labels"].to(tensor_device), temperature=0.7)
    assert actual.device.type == tensor_device.type
    bounds.assert_within(actual, expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_a_head_on_the_server_keeps_its_dtype_under_autocast(client, tensor_device, dtype):
    call = trainable(calls.random_call(lossd.JSD(), torch.bfloat16), tensor_device)
    teacher = client.put_head("theirs-bf16", **vars(call["teacher_head"]))
    given = {"teacher_hidden": call["teacher_hidden"].float(), "teacher_weight": teacher}
    with torch.autocast(tensor_device.type, dtype):
        loss = lt.fused_loss(lossd.JSD(), **student_keywords(call), **given).loss
    bounds.assert_loss(loss, oracle.evaluate(lossd.JSD(), **call).loss)


def test_top_log_probabilities_of_every_token_give_the_exact_divergence(client, tensor_device):
    call = trainable(calls.random_call(lossd.JSD(), vocab=19, bias=False), tensor_device)
    top = call["teacher_head"].logits(call["teacher_hidden"]).log_softmax(-1).topk(19)
    given = {"teacher_top_ids": top.indices, "teacher_top_log_probs": top.values.float()}
    module = lt.FusedLinearJSD(client=client)
    loss = module(call["hidden"], call["head"].weight, None, None, call["labels"], **given)
    loss.backward()
    expected = oracle.evaluate(lossd.JSD(), **call)
    assert_grads(call, expected)
    values = lt.token_divergence(**student_keywords(call), **given, client=client).values
    bounds.assert_within(values, expected.per_row["loss"], bounds.LOSS_BOUND)


def test_a_second_head_or_scale_for_a_teacher_by_name_is_refused(client, teachers):
    call, states = taught(client, teachers, lossd.JSD())
    for extra in ({"teacher_weight": call["teacher_head"].weight}, {"teacher_softcap": 3.0}):
        with pytest.raises(lossd.InvalidArgument, match="a teacher by name ha"):
            lt.fused_loss(lossd.JSD(), **student_keywords(call), teacher_hidden=states, **extra)
