"""fused_loss, and so every module, as a citizen of autograd and autocast."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lossd
from lossd.torch import fused_loss, token_logprobs
from tests import bounds, calls, oracle
from tests.calls import label, noise, random_call
from tests.client.python.torch_calls import (
    assert_grads,
    keywords,
    leaves,
    record_uploads,
    trainable,
)

pytestmark = pytest.mark.both_routes

JSD = lossd.JSD(hard_weight=0.3)
each_kind = pytest.mark.parametrize("objective", [JSD, lossd.DPO()], ids=label)


def loss_on(client, objective, call):
    return fused_loss(objective, **keywords(call), client=client).loss


def rounded(call, dtype):
    """As autocast sees it. A bias stays as it is."""
    cast = {name: call[name].to(dtype) for name in ("hidden", "teacher_hidden")}
    for name in ("head", "teacher_head"):
        cast[name] = dataclasses.replace(call[name], weight=call[name].weight.to(dtype))
    return call | cast


@each_kind
@pytest.mark.parametrize(("scale", "dtype"), calls.in_turn([1 / 3, 1.0, -7.0, 0.0]), ids=label)
def test_the_upstream_scale(client, tensor_device, objective, scale, dtype):
    call = trainable(random_call(objective, dtype), tensor_device)
    (loss_on(client, objective, call) * scale).backward()
    assert_grads(call, oracle.evaluate(objective, **call, upstream_scale=scale))


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_autocast_with_float32_parameters(client, tensor_device, objective, dtype):
    call = trainable(random_call(objective), tensor_device)
    with torch.autocast(tensor_device.type, dtype):
        loss = loss_on(client, objective, call)
    loss.backward()
    expected = oracle.evaluate(objective, **rounded(call, dtype))
    bounds.assert_within(loss, expected.loss, 1e-5)  # Close enough to show that it did round.
    assert_grads(call, expected, dtype)


def test_loss_scaling_saves_gradients_that_fp16_cannot_hold(client, tensor_device):
    call = trainable(random_call(JSD) | {"denominator": 1e8}, tensor_device)
    optimizer = torch.optim.SGD(leaves(call), lr=1)
    scaler = torch.amp.GradScaler(tensor_device.type, init_scale=2.0**24)
    with torch.autocast(tensor_device.type, torch.float16):
        loss = loss_on(client, JSD, call | {"hidden": call["hidden"].half()})
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert_grads(call, oracle.evaluate(JSD, **rounded(call, torch.float16)), torch.float16)


def test_an_overflow_reaches_the_scaler_which_skips_the_step(client, tensor_device):
    call = trainable(random_call(JSD), tensor_device)
    weight = call["head"].weight
    before, optimizer = weight.detach().clone(), torch.optim.SGD([weight], lr=1)
    scaler = torch.amp.GradScaler(tensor_device.type, init_scale=1024.0)
    with torch.autocast(tensor_device.type, torch.float16):
        loss = loss_on(client, JSD, call | {"hidden": call["hidden"] * 1e6})
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(weight, before)
    assert scaler.get_scale() == 512


@each_kind
def test_strided_tensors_and_int32_labels(client, tensor_device, objective):
    call = trainable(random_call(objective, torch.bfloat16), tensor_device)

    arguments = keywords(call) | {"labels": call["labels"].int()}
    for name in ("hidden", "teacher_hidden", "bias", "labels"):
        arguments[name] = arguments[name].repeat_interleave(2, -1)[..., ::2]
    arguments["weight"] = call["head"].weight.T.contiguous().T
    assert not any(arguments[name].is_contiguous() for name in ("hidden", "weight", "labels"))
    fused_loss(objective, **arguments, client=client).loss.backward()
    assert_grads(call, oracle.evaluate(objective, **call))


@each_kind
def test_retain_graph_allows_a_second_backward(client, tensor_device, objective):
    call = trainable(random_call(objective), tensor_device)
    loss = loss_on(client, objective, call)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    assert_grads(call, oracle.evaluate(objective, **call, upstream_scale=3))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_computes_no_gradient(client, tensor_device, mode):
    call = trainable(random_call(JSD), tensor_device)
    with mode():
        loss, details = fused_loss(JSD, **keywords(call), client=client)
    bounds.assert_values(details, oracle.evaluate(JSD, **call))
    assert not loss.requires_grad
    assert details.grad_input is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(client, tensor_device, reentrant):
    call = trainable(random_call(JSD), tensor_device)

    def forward(hidden):
        return loss_on(client, JSD, call | {"hidden": hidden * 1}) ** 2

    checkpoint(forward, call["hidden"], use_reentrant=reentrant).backward()
    scale = 2 * oracle.evaluate(JSD, **call).loss.item()
    assert_grads(call, oracle.evaluate(JSD, **call, upstream_scale=scale))


@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (0, 1), (1, 2)], ids=str)
def test_frozen_parts_and_the_teacher_get_no_gradient(client, frozen):
    call = trainable(random_call(JSD))
    teacher = call["teacher_hidden"].requires_grad_(), call["teacher_head"].weight.requires_grad_()
    for index in frozen:
        leaves(call)[index].requires_grad_(False)
    loss_on(client, JSD, call).backward()
    assert_grads(call, oracle.evaluate(JSD, **call))
    assert [tensor.grad for tensor in teacher] == [None, None]


def test_a_head_tied_to_the_embedding(client, tensor_device):
    call = trainable(random_call(lossd.CrossEntropy(), bias=False), tensor_device)
    weight, tokens = call["head"].weight, torch.arange(28, device=tensor_device).view(4, 7)
    loss_on(client, lossd.CrossEntropy(), call | {"hidden": weight[tokens]}).backward()
    tied = weight.detach().double().requires_grad_()
    call |= {"hidden": tied[tokens], "head": oracle.Head(tied)}
    oracle.forward(lossd.CrossEntropy(), **call).loss.backward()
    bounds.assert_gradient(weight.grad, tied.grad, torch.float32)


def test_two_losses_before_one_backward(client):
    call = trainable(random_call(JSD))
    (loss_on(client, JSD, call) + 2 * loss_on(client, JSD, call)).backward()
    assert_grads(call, oracle.evaluate(JSD, **call, upstream_scale=3))


@pytest.mark.served
def test_a_head_is_uploaded_when_and_only_when_it_has_changed(client, tensor_device, monkeypatch):
    uploads = record_uploads(monkeypatch)
    vocab = 3001 if tensor_device.type == "cpu" else 3003  # A shape that no other test has.
    call = trainable(random_call(lossd.CrossEntropy(), vocab=vocab, width=48), tensor_device)
    weight, bias = call["head"].weight, call["head"].bias
    changes = [
        (lambda: None, 1),
        (lambda: None, 0),
        (lambda: weight.detach().mul_(1), 0),
        (lambda: weight.detach().mul_(0.5), 1),
        (lambda: weight.data[7, 3].add_(1), 1),
        (lambda: weight.data[-1, -1].add_(1), 1),
        (lambda: setattr(weight, "data", noise(vocab, 48).to(tensor_device)), 1),
        (lambda: bias.data[0].add_(1), 1),
    ]
    for change, count in changes:
        uploads.clear()
        change()
        loss = loss_on(client, lossd.CrossEntropy(), call)
        assert len(uploads) == count
        bounds.assert_loss(loss, oracle.evaluate(lossd.CrossEntropy(), **call).loss)
    assert len([head for head in client.list_heads() if head.vocab == vocab]) == 1


def heads_of(client, vocab):
    return [head for head in client.list_heads() if head.vocab == vocab]


@pytest.mark.parametrize(("copied", "vocab"), [(False, 211), (True, 212)])
@pytest.mark.served
def test_a_policy_leaves_no_old_versions_and_does_not_evict_its_reference(
    client, monkeypatch, copied, vocab
):
    """`copied` makes each weight a new tensor for each call, as a cast or a gather does."""
    uploads, hidden, labels = record_uploads(monkeypatch), noise(3, 8), torch.arange(3)
    reference = noise(vocab, 8)
    policy = reference.clone().requires_grad_()
    for step in range(5):
        for weight in (policy, reference):
            token_logprobs(hidden, weight * 1 if copied else weight, labels, client=client)
        assert len(heads_of(client, vocab)) <= 2
        policy.data += noise(vocab, 8, seed=step + 1)
    assert len(uploads) == 5 + copied  # A copy that begins as the policy's twin goes once.


@pytest.mark.served
def test_a_version_that_another_rank_has_freed_is_uploaded_again(client):
    call = trainable(random_call(lossd.LogProbs(), vocab=213))
    ahead = trainable(call)
    expected = oracle.evaluate(lossd.LogProbs(), **call, upstream_scale=3)
    with lossd.Client(client.address) as other:
        loss_on(other, lossd.LogProbs(), ahead)
        before = loss_on(client, lossd.LogProbs(), call)
        (shared,) = heads_of(client, 213)
        ahead["head"].weight.data.mul_(2)
        loss_on(other, lossd.LogProbs(), ahead)
        assert shared not in heads_of(client, 213)
        (before + 2 * loss_on(client, lossd.LogProbs(), call)).backward()
    assert_grads(call, expected)


@pytest.mark.parametrize("name", ["grad_weight", "dtype", "accumulator", "upstream_scale"])
def test_keywords_that_autograd_decides_are_refused(client, name):
    with pytest.raises(lossd.InvalidArgument, match=name):
        fused_loss(JSD, **keywords(random_call(JSD)), client=client, **{name: 1})


def test_an_accumulator_in_a_pytorch_built_without_distributed(client, monkeypatch):
    call = trainable(random_call(JSD))
    with monkeypatch.context() as build:
        build.setattr(torch.distributed, "is_available", lambda: False)
        build.delattr(torch.distributed, "is_initialized")
        with lossd.torch.HeadAccumulator(call["head"].weight, call["head"].bias) as summed:
            loss_on(client, JSD, call).backward()
            summed.flush()
    assert_grads(call, oracle.evaluate(JSD, **call))
