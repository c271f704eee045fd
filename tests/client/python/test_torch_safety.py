"""Where a gradient could be wrong or missing unnoticed, it is right, or the call raises."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lossd
import lossd.torch as lt
from tests import bounds
from tests.calls import noise
from tests.e2e.harness import Server

pytestmark = pytest.mark.both_routes

LABELS = torch.tensor([1, 5, -100, 2])


def leaves(device="cpu"):
    return [noise(rows, 8, seed=rows).to(device).requires_grad_() for rows in (4, 9)]


def loss_of(client, head):
    return lt.FusedLinearCrossEntropyLoss(client=client)(
        head.weight, noise(4, 8), LABELS, head.bias
    )


@pytest.mark.parametrize("as_numpy", [False, True])
def test_labels_may_be_overwritten_before_the_backward_pass(client, tensor_device, as_numpy):
    def gradients(overwrites):
        labels = LABELS.numpy().copy() if as_numpy else LABELS.to(tensor_device, copy=True)
        out = lt.token_logprobs(*(own := leaves(tensor_device)), labels, client=client)
        if overwrites:
            labels[:] = 3
        return torch.autograd.grad((out.values + out.entropy).sum(), own)

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_so_may_every_other_input_and_the_details(client):
    def gradients(overwrites):
        count = torch.tensor(7.0)
        inputs = {"row_weights": noise(4), "teacher_hidden": noise(4, 5).numpy()}
        loss, details = lt.fused_loss(
            lossd.KL(),
            *(own := leaves()),
            teacher_weight=noise(9, 5),
            denominator=lossd.Denominators(tokens=count),
            client=client,
            **inputs,
        )
        for each in (count, *inputs.values(), *details.per_row.values()) if overwrites else ():
            each[...] = -1
        return [torch.autograd.grad(loss, own, retain_graph=True) for _ in range(2)]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


@pytest.mark.served
def test_an_open_call_that_is_sent_again_has_the_rows_of_its_forward_pass(backend, tmp_path):
    with Server(tmp_path / "log", **backend) as server, lossd.Client(server.address) as client:
        hidden, head = noise(4, 8).numpy(), client.put_head("head", noise(9, 8).numpy())
        call = {"hidden": hidden, "head": head, "labels": LABELS.numpy(), "grad_weight": True}
        expected = client.compute(lossd.CrossEntropy(), **call).grad_weight
        opened = client.forward(lossd.CrossEntropy(), **call)
        hidden[:] = 0
        server.restart()
        np.testing.assert_array_equal(opened.backward().grad_weight, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_second_derivative_is_refused(client, fused):
    hidden, weight = leaves()
    if fused:
        loss = lt.fused_loss(
            lossd.CrossEntropy(), hidden, weight, labels=LABELS, client=client
        ).loss
    else:
        loss = lt.CrossEntropyLoss(client=client)(hidden, LABELS)
    with pytest.raises(lossd.InvalidArgument, match="create_graph"):
        torch.autograd.grad(loss, hidden, create_graph=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_weight_whose_memory_has_been_freed_is_refused(client, autocast):
    head = torch.nn.Linear(8, 9)
    head.weight.untyped_storage().resize_(0)
    with (
        torch.autocast("cpu", enabled=autocast),
        pytest.raises(lossd.InvalidArgument, match="FSDP"),
    ):
        loss_of(client, head)


def test_a_step_without_the_flush_is_refused_before_it_changes_anything(client):
    head, other = torch.nn.Linear(8, 9), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(head.parameters(), 1.0)
    before = head.weight.detach().clone()
    (expected,) = torch.autograd.grad(F.cross_entropy(head(noise(4, 8)), LABELS), head.weight)
    with lt.HeadAccumulator(head) as summed:
        loss_of(client, head).backward()
        torch.optim.SGD(other.parameters(), 1.0).step()
        with pytest.raises(lossd.FailedPrecondition, match=r"flush\(\)"):
            optimizer.step()
        summed.flush()
        optimizer.step()
    bounds.assert_gradient(before - head.weight, expected, torch.float32)


def test_an_optimizer_that_steps_in_the_backward_pass_gets_the_gradient(client):
    head, seen = torch.nn.Linear(8, 9, bias=False), []
    (expected,) = torch.autograd.grad(F.cross_entropy(head(noise(4, 8)), LABELS), head.weight)
    with lt.HeadAccumulator(head) as summed:
        head.weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.clone()))
        loss_of(client, head).backward()
        summed.flush()
    bounds.assert_gradient(*seen, expected, torch.float32)
    assert head.weight.grad.equal(*seen)


def test_a_head_with_adapters_is_refused_and_one_that_peft_copies_is_not(client):
    peft = pytest.importorskip("peft")

    def head_under(**options):
        model = torch.nn.ModuleDict({"body": torch.nn.Linear(2, 2), "head": torch.nn.Linear(8, 9)})
        return peft.inject_adapter_in_model(peft.LoraConfig(r=2, **options), model)["head"]

    with pytest.raises(lossd.InvalidArgument, match="adapters"):
        lt.HeadAccumulator(head_under(target_modules=["head"]))
    head = head_under(target_modules=["body"], modules_to_save=["head"])
    with lt.HeadAccumulator(head) as summed:
        loss_of(client, head).backward()
        summed.flush()
    assert head.modules_to_save["default"].weight.grad.any()


def test_an_accumulator_that_is_never_closed_does_not_keep_its_head(client):
    head = torch.nn.Linear(8, 9)
    summed, weight = lt.HeadAccumulator(head), weakref.ref(head.weight)
    loss_of(client, head).backward()
    summed.flush()
    del head, summed
    gc.collect()
    assert weight() is None
