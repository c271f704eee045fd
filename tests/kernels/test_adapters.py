"""A head with a frozen base is the two weights side by side, and only the second has a gradient."""

import dataclasses

import pytest
import torch

import lossd
import lossd.torch
from tests import bounds, oracle
from tests.calls import label, noise, random_call
from tests.e2e.harness import Server

pytestmark = pytest.mark.both_routes

FROZEN, ADDED = 32, 16


def split(client, call):
    """Puts the call's heads."""
    head, teacher = call["head"], call.get("teacher_head")
    base = client.put_head("base", head.weight[:, :FROZEN])
    heads = {"head": client.put_head("adapted", head.weight[:, FROZEN:], head.bias, base=base)}
    if teacher is not None:
        heads["teacher_head"] = client.put_head("teacher", **vars(teacher))
    return call | heads


def expected_of(objective, call):
    whole = oracle.evaluate(objective, **call)
    return dataclasses.replace(whole, grad_weight=whole.grad_weight[:, FROZEN:])


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=str)
@pytest.mark.parametrize("objective", [lossd.CrossEntropy(), lossd.JSD(), lossd.DPO()], ids=label)
@pytest.mark.parametrize("room", ["client", "cramped_client"])
def test_results_match_float64(client, cramped_client, room, objective, dtype):
    route = client if room == "client" else cramped_client
    call = random_call(objective, dtype=dtype, width=FROZEN + ADDED)
    result, expected = (
        route.compute(objective, **split(route, call), grad_weight=True),
        expected_of(objective, call),
    )
    bounds.assert_values(result, expected)
    bounds.assert_gradients(result, expected, dtype)


@pytest.mark.usefixtures("fp8")
def test_so_do_fast_ones(client):
    call = random_call(lossd.JSD(), dtype=torch.bfloat16, width=FROZEN + ADDED, bias=False)
    result = client.compute(lossd.JSD(), **split(client, call), grad_weight=True, precision="fast")
    bounds.assert_within(
        result.grad_weight, expected_of(lossd.JSD(), call).grad_weight, bounds.FLAT_BOUND
    )


def test_a_restart_loses_neither_the_base_nor_the_sum(backend, tmp_path):
    objective = lossd.CrossEntropy()
    call = random_call(objective, dtype=torch.float32, width=FROZEN + ADDED)
    with (
        Server(tmp_path / "log", **backend) as server,
        lossd.Client(server.address, timeout=8) as client,
    ):
        arguments, summed = split(client, call), client.accumulator()
        for _ in range(2):
            client.compute(objective, **arguments, accumulator=summed)
            server.restart()
        twice = summed.read().grad_weight
    bounds.assert_gradient(twice / 2, expected_of(objective, call).grad_weight, torch.float32)


def test_an_adapter_has_another_version_on_another_base(connect):
    client, added = connect(workspace="256MiB"), noise(9, 4)
    bases = (client.put_head("base", noise(9, 8) + shift) for shift in (0, 1))
    first, second = (client.put_head("adapted", added, base=base).info for base in bases)
    assert first.version != second.version and (first.hidden, first.frozen_columns) == (12, 8)


def test_a_base_that_does_not_fit_is_refused(client):
    base = client.put_head("base", noise(9, 8))
    with pytest.raises(lossd.InvalidArgument, match=r"the base has shape .9, 8."):
        client.put_head("adapted", noise(10, 4), base=base)
    with pytest.raises(lossd.InvalidArgument, match="base_weight gets no gradient"):
        given = dict(
            base_weight=noise(9, 8).requires_grad_(), labels=torch.tensor([0]), client=client
        )
        lossd.torch.fused_loss(lossd.CrossEntropy(), noise(1, 12), noise(9, 4), **given)
