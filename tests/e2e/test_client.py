"""The Python client: its heads, its connections, and its failures."""

import inspect
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import lossd
from tests import calls
from tests.e2e.batches import JSD, Job
from tests.e2e.harness import Proxy, eventually, wait_until_free


def test_a_large_call_uses_every_connection_and_gives_the_same_bits(client):
    with Proxy(client.address) as proxy, lossd.Client(proxy.address) as wide:
        job = Job(wide, wide=True)
        spread = job.compute(0, grad_weight=True)
        assert len(proxy.carried) == 8
        assert sum(tally["up"] > 1 << 20 for tally in proxy.carried) > 1
    with lossd.Client(client.address, connections=1) as narrow:
        calls.assert_identical(spread, Job(narrow, wide=True).compute(0, grad_weight=True))
    job.check(0, spread)


def test_ignored_rows_do_not_travel(client):
    with Proxy(client.address) as proxy, lossd.Client(proxy.address) as far:
        job = Job(far, wide=True)
        labels = torch.full((job.rows,), -100)
        labels[7] = 1
        assert job.compute(0, labels=labels).live_rows == 1
        assert sum(tally["up"] + tally["down"] for tally in proxy.carried) < 1 << 20


def test_a_large_head_and_its_gradient_move_by_row_range(client):
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((4099, 1100)) / 30).astype(np.float32)
    hidden, labels = weight[:3] * 30, np.array([4098, 0, 2000], np.int32)
    with client.put_head("large", weight) as head:
        accumulator = client.accumulator()
        out = client.compute(
            lossd.CrossEntropy(), hidden=hidden, head=head, labels=labels, accumulator=accumulator
        )
        gradient = accumulator.read().grad_weight
    reference = torch.from_numpy(weight).double().requires_grad_()
    loss = torch.nn.functional.cross_entropy(
        torch.from_numpy(hidden).double() @ reference.T, torch.from_numpy(labels).long()
    )
    loss.backward()
    assert isinstance(out.loss, np.ndarray) and out.loss == pytest.approx(loss.item(), rel=1e-5)
    assert np.linalg.norm(gradient - reference.grad.numpy()) < 1e-4 * reference.grad.norm()


def test_versions_coexist_until_they_are_released(start):
    _, client = start()
    weight = np.ones((3, 2), ml_dtypes.bfloat16)
    first, again = (client.put_head("h", weight.copy()) for _ in range(2))
    capped = client.put_head("h", weight, softcap=5.0)
    assert first.info == again.info != capped.info
    assert {info.version for info in client.list_heads()} == {
        first.info.version,
        capped.info.version,
    }
    first.release()
    assert client.list_heads() == [capped.info]
    with pytest.raises(lossd.FailedPrecondition, match="released"):
        client.compute(lossd.CrossEntropy(), hidden=weight, head=first, labels=[0, 1, 2])
    assert client.drop_head("h") == 1
    wait_until_free(client, "resident")


def test_a_fingerprint_sees_one_changed_bit_anywhere(client, tensor_device):
    weight = calls.noise(1031, 517).bfloat16().to(tensor_device)
    versions = [client.put_head("bits", weight.clone()).info.version for _ in range(2)]
    for at in (0, 262_143, 400_000, weight.numel() - 1):
        weight.view(torch.int16).view(-1)[at] ^= 1
        versions.append(client.put_head("bits", weight).info.version)
    assert versions[0] == versions[1]
    assert client.drop_head("bits") == len(set(versions)) == 5


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (64, 32), (1031, 517), (9000, 2048)], ids=str)
def test_a_weight_has_one_version_however_it_comes(client, tensor_device, shape):
    wide, bias = calls.noise(*shape).float(), calls.noise(shape[0]).bfloat16()
    weight = wide.bfloat16()
    padded = torch.nn.functional.pad(weight, (3, 1)).to(tensor_device)[:, 3:-1]
    unaligned = torch.cat([weight.new_zeros(1), weight.flatten()]).to(tensor_device)[1:].view(shape)
    ways = [
        (weight, bias, None),
        (weight.float().numpy().astype(ml_dtypes.bfloat16), bias.float().numpy(), None),
        (wide.numpy(), bias.float(), ml_dtypes.bfloat16),
        (wide.to(tensor_device), bias.to(tensor_device), torch.bfloat16),
        (weight.T.contiguous().to(tensor_device).T, bias, None),
        (padded, bias, None),
        (unaligned, bias, None),
    ]
    infos = {client.put_head("ways", w, b, dtype=dtype).info for w, b, dtype in ways}
    assert len(infos) == client.drop_head("ways") == 1


def test_a_version_is_the_one_that_cpp_gives(client):
    """tests/client/cpp/inputs_test.cc has the same head."""
    with client.put_head("same", np.arange(6000, dtype=np.float32).reshape(-1, 3)) as head:
        assert head.info.version.hex() == "4cb1626088d4c0f864daaeae026fe3c7"


def test_rows_that_change_places_change_the_version(client):
    weight = calls.noise(4, 1024).float()  # Each row is a block of the digest.
    for order in ([0, 1, 2, 3], [1, 0, 2, 3], [0, 1, 3, 2]):
        client.put_head("order", weight[order])
    assert client.drop_head("order") == 3


def test_a_new_thread_puts_a_head_without_a_warning(client, tensor_device, recwarn):
    weight = calls.noise(1024, 512).bfloat16().to(tensor_device)
    first = client.put_head("threaded", weight)
    torch.set_warn_always(True)
    try:
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(client.put_head, "threaded", weight).result()
    finally:
        torch.set_warn_always(False)
    assert second.info == first.info
    assert [str(warning.message) for warning in recwarn] == []
    assert client.drop_head("threaded") == 1


def test_a_lost_head_is_uploaded_again_only_if_it_is_unchanged(start):
    _, client = start(lease="1ms")
    job = Job(client)
    eventually(lambda: not client.list_heads(), "the heads expire")
    job.check(0, job.compute(0))
    eventually(lambda: not client.list_heads(), "the heads expire")
    job.local["head"].weight[0, 0] += 1
    with pytest.raises(lossd.FailedPrecondition, match="changed since it was put"):
        job.compute(0)


def test_calls_queue_for_memory_and_one_with_nan_touches_no_other(start):
    _, client = start(call_memory="64KiB", max_queued_calls=2, chunk_rows=4)
    job = Job(client)
    held_open = [client.forward(JSD, **job.arguments(0, grad_weight=True)) for _ in range(8)]

    def call(seed):
        if seed % 4:
            result = job.compute(seed, grad_weight=True)
            job.check(seed, result)
            job.check_sum(result, {seed: 1.0})
        else:
            nan = torch.full((job.rows, job.width), torch.nan)
            assert job.compute(seed, hidden=nan, grad_weight=True).loss.isnan()

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(call, range(36)))
    job.check_sum(held_open[0].backward(), {0: 1.0})
    del held_open
    wait_until_free(client)


def test_what_can_never_fit_is_refused_at_once(start):
    _, client = start(call_memory="1MiB", resident_memory="2MiB")
    job = Job(client, wide=True)
    with pytest.raises(lossd.ResourceExhausted, match="--call_memory"):
        job.compute(0)
    with pytest.raises(lossd.ResourceExhausted, match="--resident_memory"):
        client.put_head("large", np.ones((1024, 1024), np.float32))
    assert len(client.list_heads()) == 2


@pytest.mark.parametrize("wide", [False, True])
def test_a_server_that_hangs_costs_the_timeout(start, wide):
    server, _ = start()
    with lossd.Client(server.address, timeout=2) as client:
        job = Job(client, wide)
        job.compute(0)
        server.freeze()
        with pytest.raises(lossd.DeadlineExceeded):
            job.compute(0)


def test_no_server_is_a_clear_error(start):
    server, _ = start()
    server.kill()
    with pytest.raises(lossd.Unavailable, match=f"no lossd server answers at {server.address}"):
        lossd.Client(server.address, connect_timeout=0.1).list_heads()


def test_the_address_comes_from_the_environment(client, monkeypatch):
    monkeypatch.setenv("LOSSD_ADDRESS", client.address)
    assert lossd.Client().server_info().version == client.server_info().version


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_a_fork_is_an_error_and_not_a_hang(client):
    job = Job(client)
    arguments = job.arguments(0)
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def child():
        try:
            client.compute(JSD, **arguments)
        except lossd.Error as error:
            messages.put(str(error))

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and "spawn" in messages.get()
    job.check(0, job.compute(0))


def test_a_request_stands_for_its_keywords(client):
    job = Job(client)
    request = lossd.Request(JSD, **job.arguments(0))
    calls.assert_identical(client.compute(request), job.compute(0))
    assert "teacher_hidden" in inspect.signature(client.compute).parameters


def test_closing_a_client_ends_what_waits_on_it(start):
    server, client = start()
    job = Job(client)
    server.freeze()
    waiting = client.submit(JSD, **job.arguments(0))
    client.close()
    assert "closed" in str(waiting.exception(30))
    with pytest.raises(lossd.FailedPrecondition, match="closed"):
        client.list_heads()


def test_a_mistyped_argument_is_named(client):
    with pytest.raises(lossd.InvalidArgument, match="no argument label; did you mean labels"):
        Job(client).compute(0, label=[1])


def test_an_argument_of_the_wrong_type_is_an_error_of_ours(client):
    job = Job(client)
    for wrong in ({"ignore_index": "x"}, {"denominator": "x"}, {"labels": [[1], [1, 2]]}):
        with pytest.raises(lossd.InvalidArgument, match="wrong type"):
            job.compute(0, **wrong)
    with pytest.raises(lossd.InvalidArgument, match="wrong type"):
        client.put_head(7, np.ones((2, 2), np.float32))
