"""A plain PyTorch loop trains through lossd as it does in process."""

import dataclasses

import pytest
import torch

import lossd
import lossd.torch
from tests.trainers import loop
from tests.trainers.loop import Case

pytestmark = pytest.mark.both_routes

CASES = [
    Case(),
    Case(clip=True),
    Case(tied=True, clip=True),
    Case(lora=True),
    Case(dtype=torch.float16, clip=True),
    Case(dtype=torch.float16, tied=True),
]


@pytest.mark.parametrize("summed", [None, "weight", "layer"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_losses_norms_and_weights_match(client, tensor_device, case, summed):
    case = dataclasses.replace(case, summed=summed)
    actual, expected = (loop.train(case, each, device=tensor_device) for each in (client, None))
    loop.assert_same_run(actual, expected, case)


@pytest.mark.parametrize(
    ("case", "up", "down"),
    [
        (Case(vocab=4001, lora=True), 1, 0),
        (Case(vocab=4002), loop.STEPS, loop.STEPS * loop.MICRO_BATCHES),
        (Case(vocab=4003, summed="layer"), loop.STEPS + 1, loop.STEPS),  # The last go ahead too.
    ],
    ids=str,
)
@pytest.mark.served
def test_how_often_the_head_and_its_gradient_cross_the_wire(server, client, case, up, down):
    names, head_bytes = ("received_bytes_total", "sent_bytes_total"), case.vocab * 17 * 4
    client.versions.settle()
    before = [server.metric(name) for name in names]
    loop.train(case, client)
    client.versions.settle()
    heads = [(server.metric(n) - old) / head_bytes for n, old in zip(names, before, strict=True)]
    assert heads == pytest.approx([up, down], abs=0.1)


def test_an_accumulator_runs_the_weights_hooks(client):
    head = torch.nn.Linear(4, 9, bias=False)
    head.weight.register_hook(lambda g: None if g is None else g * (torch.arange(9) < 5)[:, None])
    with lossd.torch.HeadAccumulator(head) as summed:
        module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
        module(head.weight, torch.ones(3, 4), torch.arange(3)).backward()
        assert head.weight.grad is None
        summed.flush()
    assert head.weight.grad[:5].all() and not head.weight.grad[5:].any()


def test_a_layer_and_a_bias_together_are_refused():
    head = torch.nn.Linear(4, 9)
    with pytest.raises(lossd.InvalidArgument, match="bias from the layer"):
        lossd.torch.HeadAccumulator(head, head.bias)
