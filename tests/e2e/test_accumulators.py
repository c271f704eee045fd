"""Head gradients that add up on the server, and late upstream gradients."""

import pytest
import torch

import lossd
import lossd.torch
from tests import bounds, calls
from tests.e2e.batches import JSD, Job
from tests.e2e.harness import Proxy, wait_until_free


def test_micro_batches_add_up_under_their_upstream_scales(client):
    job, accumulator = Job(client), client.accumulator()
    for _step in range(2):
        assert job.compute(0, accumulator=accumulator, upstream_scale=0.25).grad_weight is None
        client.forward(JSD, **job.arguments(1, accumulator=accumulator)).backward(-3.0)
        future = client.submit(JSD, **job.arguments(2, accumulator=accumulator))
        job.check_sum(accumulator.read(), {0: 0.25, 1: -3.0, 2: 1.0})
        job.check(2, future.result())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_sum_is_rounded_once_to_the_dtype_asked_for(client, dtype):
    job, accumulator = Job(client), client.accumulator()
    exact = job.compute(0, grad_weight=True).grad_weight
    job.compute(0, accumulator=accumulator)
    assert torch.equal(accumulator.read(dtype).grad_weight, exact.to(dtype))


def test_ranks_share_a_sum_and_a_missing_one_is_loud(client):
    job, ranks = Job(client), [client.accumulator("job") for _ in range(2)]
    for seed, rank in enumerate(ranks):
        job.compute(seed, accumulator=rank)
    ranks[1].next_step()
    job.check_sum(ranks[0].read(expected=2), {0: 1.0, 1: 1.0})

    job.compute(0, accumulator=ranks[0])
    with pytest.raises(lossd.StepLost, match="has 1 contributions, but 2 were expected"):
        ranks[0].read(expected=2)


def test_discarded_abandoned_and_refused_calls_add_nothing(start):
    _, client = start()
    job, accumulator = Job(client), client.accumulator()
    resident = client.server_info().reserved_bytes["resident"]
    job.compute(0, accumulator=accumulator)
    accumulator.discard()
    client.forward(JSD, **job.arguments(1, accumulator=accumulator))  # As in an evaluation.
    job.compute(2, accumulator=accumulator)
    with pytest.raises(lossd.InvalidArgument, match="beta"):
        client.compute(lossd.JSD(beta=2.0), **job.arguments(3, accumulator=accumulator))
    job.check_sum(accumulator.read(), {2: 1.0})
    wait_until_free(client)
    assert client.server_info().reserved_bytes["resident"] == resident


def test_a_forward_made_before_a_read_adds_to_the_next_step(client):
    job, accumulator = Job(client), client.accumulator()
    job.compute(0, accumulator=accumulator)
    early = client.forward(JSD, **job.arguments(1, accumulator=accumulator))
    job.check_sum(accumulator.read(), {0: 1.0})
    early.backward(2.0)
    job.check_sum(accumulator.read(), {1: 2.0})


@pytest.mark.parametrize("late", [False, True], ids=["scale known", "scale late"])
def test_connections_cut_in_mid_call_count_each_contribution_once(client, late):
    # Early and late in the upload; in the download, when the contribution is already on record.
    cuts = [("up", 100), ("up", 3 << 20), ("up", 15 << 20), ("down", 1 << 20), ("down", 7 << 20)]
    with Proxy(client.address) as proxy, lossd.Client(proxy.address) as far:
        job, accumulator = Job(far, wide=True), far.accumulator()
        for seed, cut in enumerate(cuts):
            proxy.cut_after(*cut)
            if late:
                call = far.forward(JSD, **job.arguments(seed, accumulator=accumulator))
                job.check(seed, call.result)
                proxy.cut_after("down" if seed % 2 else "up", 0)  # The backward, or its answer.
                call.backward()
            else:
                job.check(seed, job.compute(seed, accumulator=accumulator))
        proxy.cut_after("down", 100_000)
        job.check_sum(accumulator.read(), dict.fromkeys(range(len(cuts)), 1.0))
        assert proxy.cuts == len(cuts) * (2 if late else 1) + 1


def test_a_restart_costs_no_step_though_the_caller_has_reused_its_rows(start):
    server, client = start()
    job, accumulator = Job(client), client.accumulator()
    scales = torch.linspace(-1, 2, job.rows)
    first, second = (job.arguments(seed, accumulator=accumulator) for seed in range(2))
    client.compute(JSD, **first, upstream_scale=0.5)
    client.forward(JSD, **second).backward(3.0, scales)
    for name in ("hidden", "teacher_hidden", "labels"):
        first[name].zero_(), second[name].zero_()
    server.restart()
    job.check(2, job.compute(2, accumulator=accumulator))
    parts = [job.expected(0, upstream_scale=0.5), job.expected(1, row_weights=3 * scales)]
    expected = sum(part.grad_weight for part in [*parts, job.expected(2)])
    bounds.assert_gradient(accumulator.read().grad_weight, expected, torch.float32)


def test_a_step_past_the_bound_is_lost_and_the_next_is_not(start):
    server, _ = start()
    with lossd.Client(server.address, replay="4KiB") as client:
        job, accumulator = Job(client), client.accumulator()
        for seed in range(4):
            job.compute(seed, accumulator=accumulator)
        server.restart()
        with pytest.raises(lossd.StepLost, match="more than the 4096 bytes"):
            accumulator.read()
        job.compute(0, accumulator=accumulator)
        server.restart()
        job.check_sum(accumulator.read(), {0: 1.0})


def test_a_step_whose_head_has_changed_is_lost(start):
    server, client = start()
    job, accumulator = Job(client), client.accumulator()
    job.compute(0, accumulator=accumulator)
    job.local["head"].weight[0, 0] += 1
    server.restart()
    with pytest.raises(lossd.StepLost, match="changed since it was put"):
        accumulator.read()


def test_processes_recover_a_shared_sum_by_parts(start):
    server, client = start()
    job, ranks = Job(client), [client.accumulator("job") for _ in range(2)]
    job.compute(0, accumulator=ranks[0])
    job.check_sum(ranks[0].peek(), {0: 1.0})
    server.restart()
    job.compute(1, accumulator=ranks[1])
    with pytest.raises(lossd.StepLost):
        ranks[0].peek(expected=2)
    for seed, rank in enumerate(ranks):
        job.check_sum(rank.replay(), {seed: 1.0})
    for head in job.heads.values():
        head.release()
    wait_until_free(client, "resident")


@pytest.mark.parametrize("flags", [{"open_call_memory": 1}, {"open_call_timeout": "1s"}], ids=str)
def test_an_open_call_that_is_refused_or_expires_sends_its_rows_again(start, flags):
    _, client = start(**flags)
    job = Job(client)
    call = client.forward(JSD, **job.arguments(0, grad_weight=True))
    job.check(0, call.result)
    wait_until_free(client)
    scales = torch.linspace(-1, 2, job.rows)
    expected = job.expected(0, row_weights=scales, upstream_scale=3.0)
    gradient = call.backward(3.0, scales).grad_weight
    bounds.assert_gradient(gradient, expected.grad_weight, torch.float32)


def test_open_calls_that_evict_each_other_stay_right(cramped_client):
    job = Job(cramped_client)
    opened = [cramped_client.forward(JSD, **job.arguments(s, grad_weight=True)) for s in range(14)]
    for seed, call in enumerate(opened):
        job.check_sum(call.backward(0.5), {seed: 0.5})


def test_a_training_loop_gets_the_same_gradients_through_a_head_accumulator(client, tensor_device):
    def gradients(on_server):
        weight, bias = (
            calls.noise(*shape, seed=1).float().to(tensor_device).requires_grad_()
            for shape in ((37, 16), (37,))
        )
        summed = lossd.torch.HeadAccumulator(weight, bias) if on_server else None
        for seed in range(3):
            tokens = torch.arange(seed, seed + 8, device=tensor_device)
            hidden = weight[tokens].tanh()  # Tied embeddings.
            arguments = {"labels": tokens + 1, "client": client}
            loss, _ = lossd.torch.fused_loss(
                lossd.CrossEntropy(), hidden, weight, bias, **arguments
            )
            (loss / 3).backward()
        if summed:
            assert bias.grad is None
            summed.flush()
        return weight.grad, bias.grad

    for actual, expected in zip(gradients(True), gradients(False), strict=True):
        bounds.assert_gradient(actual, expected, torch.float32)


def small_loss(client):
    hidden, weight = (calls.noise(n, 16, seed=n).float().requires_grad_() for n in (5, 37))
    module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
    return hidden, weight, lambda: module(weight, hidden, torch.arange(5))


def test_a_backward_pass_that_leaves_out_the_weight_adds_nothing(client):
    hidden, weight, loss_of = small_loss(client)
    (expected,) = torch.autograd.grad(loss_of(), weight)
    with lossd.torch.HeadAccumulator(weight) as summed:
        loss = loss_of()
        torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward(inputs=[hidden], retain_graph=True)
        loss.backward()
        summed.flush()
    bounds.assert_gradient(weight.grad, expected, torch.float32)


def test_a_backward_pass_after_the_accumulator_has_closed_is_loud(client):
    _, weight, loss_of = small_loss(client)
    with lossd.torch.HeadAccumulator(weight):
        loss = loss_of()
    with pytest.raises(lossd.FailedPrecondition, match="too late"):
        loss.backward()
