"""Workers in threads of this process, and real servers."""

import threading
import time

import pytest
import torch

import lossd
from lossd.worker import Worker, _replicas, _session
from tests.bounds import assert_loss, assert_within
from tests.client.python.worker_support import (
    MAX_LENGTH,
    local_losses,
    losses_by_name,
    random_tokens,
    remote_losses,
    serving,
    tiny,
    tokenizer,
)
from tests.e2e.harness import Server, eventually


@pytest.fixture
def name(request):
    """A teacher's, unique to the test, since the server is shared."""
    return request.node.name


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "cohere", "granite", "phi", "llama4_text", "nested"]
)
def test_the_loss_by_name_is_that_of_the_models_own_logits(client, name, kind, tensor_device):
    model, tokens = tiny(kind).to(tensor_device), random_tokens(3, 11)
    with serving(name, model, client.address):
        losses = losses_by_name(client, name, tokens)
    assert_loss(losses, local_losses(model, tokens))


def test_a_bfloat16_teacher_is_as_close_as_its_own_rounding_allows(client, name, tensor_device):
    model, tokens = tiny().to(tensor_device, torch.bfloat16), random_tokens(3, 11)
    with serving(name, model, client.address):
        losses = losses_by_name(client, name, tokens)
    assert_within(losses, local_losses(model, tokens), 1e-2)


def test_sequences_of_many_lengths_share_passes_and_keep_their_own_states(client, name):
    model, tokens, lengths = tiny(), random_tokens(6, 100), [100, 3, 98, 1, 5, 97]
    mask = torch.arange(100) < torch.tensor(lengths)[:, None]
    with serving(name, model, client.address, batch_tokens=512) as worker:
        states = client.teacher(name, tokenizer())(tokens, mask, prefetch=False)
        labels = tokens.where(mask, -100)
        losses = remote_losses(client, tokens, teacher_hidden=states, labels=labels)
        assert worker.passes[-1] == (1, sum(lengths))  # After those that prove it.
    assert_loss(losses, local_losses(model, tokens) * mask)


def test_states_larger_than_a_message_arrive_whole(client, name):
    model = tiny(hidden_size=2304, num_hidden_layers=1, initializer_range=0.03)
    tokens = random_tokens(2, MAX_LENGTH)
    with serving(name, model, client.address):
        losses = losses_by_name(client, name, tokens)
    assert_loss(losses, local_losses(model, tokens))


def test_the_teacher_is_described_by_its_model(client, name):
    with serving(name, tiny("gemma2"), client.address) as worker:
        info = client.teacher(name, tokenizer()).info
        with pytest.raises(lossd.InvalidArgument, match="tokenizer"):
            client.teacher(name, tokenizer("u"))
    assert (info.version, info.max_length, info.head.softcap) == (worker.version, MAX_LENGTH, 2.0)


STRETCHED = {
    "yarn": {"factor": 4.0},
    "yarn-counted-after": {"factor": 4.0, "original_max_position_embeddings": 8},
    "linear": {"factor": 4.0},
    "longrope": {"factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}


@pytest.mark.parametrize("kind", [*STRETCHED, "by-layer"])
def test_a_teacher_takes_as_many_tokens_as_its_rope_is_stretched_to(client, name, kind):
    if kind == "by-layer":
        ropes = {"full_attention": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}
        options = {"layer_types": ["full_attention"] * 2, "max_position_embeddings": 8}
        model = tiny("gemma3_text", rope_parameters=ropes, **options)
    else:
        rope = STRETCHED[kind] | {"rope_type": kind.partition("-")[0]}
        model = tiny(rope_parameters=rope, max_position_embeddings=32 if "after" in kind else 8)
    tokens = random_tokens(2, 32)
    with serving(name, model, client.address):
        assert_loss(losses_by_name(client, name, tokens), local_losses(model, tokens))
        with pytest.raises(lossd.InvalidArgument, match="from 1 to 32"):
            losses_by_name(client, name, random_tokens(1, 33))


def test_two_workers_share_the_work_and_run_nothing_twice(client, name):
    models, tokens = [tiny(), tiny()], random_tokens(12, 10)
    with (
        serving(name, models[0], client.address, batch_tokens=10) as first,
        serving(name, models[1], client.address, batch_tokens=10) as second,
    ):

        def until_both_have_work(*_):
            eventually(lambda: first.passes and second.passes, "both have work")

        for model in models:
            model.model.register_forward_hook(until_both_have_work)
        losses = losses_by_name(client, name, tokens)
        assert first.passes and second.passes
        assert first.passes + second.passes == [(1, 10)] * 12
    assert_loss(losses, local_losses(tiny(), tokens))


def test_a_failed_sequence_fails_its_call_with_the_reason_and_the_worker_goes_on(client, name):
    model, tokens = tiny(), random_tokens(2, 9) % 50
    model.model.embed_tokens.weight.data[70] = torch.inf
    with serving(name, model, client.address):
        with pytest.raises(lossd.Error, match="hidden states are not finite"):
            losses_by_name(client, name, torch.full((1, 4), 70))
        assert_loss(losses_by_name(client, name, tokens), local_losses(model, tokens))


def test_a_worker_that_is_stopped_hands_its_work_to_another(client, name):
    leaving, tokens = tiny(), random_tokens(2, 9)
    running, may_finish = threading.Event(), threading.Event()
    with serving(name, leaving, client.address) as first:
        leaving.model.register_forward_hook(lambda *_: (running.set(), may_finish.wait(), None)[2])
        states = client.teacher(name, tokenizer())(tokens)
        assert running.wait(30)
        stopping = threading.Thread(target=first.stop)
        stopping.start()
        try:
            with serving(name, tiny(), client.address):
                losses = remote_losses(client, tokens, teacher_hidden=states)
        finally:
            may_finish.set()
            stopping.join()
    assert_loss(losses, local_losses(tiny(), tokens))


def test_a_dropped_teacher_ends_its_worker_with_the_reason(client, name):
    with (
        pytest.raises(lossd.NotFound, match="refuses this worker"),
        serving(name, tiny(), client.address) as worker,
    ):
        client.drop_teacher(name)
        worker.wait(30)


def test_one_worker_serves_two_servers_and_outlives_their_restarts(backend, tmp_path):
    model, tokens, ready = tiny(), random_tokens(2, 9), tmp_path / "ready"
    expected = local_losses(model, tokens)

    def check(server):
        with lossd.Client(server.address) as client:
            assert_loss(losses_by_name(client, "teacher", tokens), expected)

    with (
        Server(tmp_path / "a.log", **backend) as a,
        Server(tmp_path / "b.log", **backend) as b,
        serving("teacher", model, f"{a.address},{b.address}", 2, ready_file=ready) as worker,
    ):
        check(a)
        a.kill()
        eventually(lambda: worker.servers == [b.address], "it notices")
        check(b)
        assert ready.exists()
        b.kill()
        eventually(lambda: not ready.exists(), "it is not ready")
        a.start()
        b.start()
        check(a)
        check(b)
        assert ready.exists()
    assert not ready.exists()


def test_a_worker_follows_the_replicas_behind_a_name(client, name, tmp_path, monkeypatch):
    records = []

    def look_up(address):
        assert address == "replicas.invalid:1"
        if not records:
            raise lossd.Unavailable("the name does not resolve")
        return list(records)

    monkeypatch.setattr(_replicas, "replicas", look_up)
    monkeypatch.setattr(_replicas, "_LOOKUP_SECONDS", 0.01)
    model, tokens = tiny(), random_tokens(2, 9)
    with (
        Server(tmp_path / "log", device="cpu") as old,
        lossd.Client(old.address) as draining,
        Worker(name, model, tokenizer(), address="replicas.invalid:1") as worker,
    ):
        records.append(old.address)
        eventually(lambda: worker.servers == [old.address], "it finds the first")
        records[:] = [client.address]
        for each in (client, draining):
            assert_loss(losses_by_name(each, name, tokens), local_losses(model, tokens))


def test_given_credentials_may_complete_those_of_the_environment(monkeypatch):
    monkeypatch.setenv("LOSSD_SERVER_NAME", "lossd.test")  # Alone, it is refused: TLS is off.
    Worker("teacher", tiny(), None, credentials=lossd.Credentials(tls=True))


def test_stop_waits_for_the_thread_that_sends_states(client, name, monkeypatch):
    """If Python exited while that thread freed a tensor, the process would abort."""
    send, senders = _session.Session._send, []

    def linger(session):
        senders.append(threading.current_thread())
        send(session)
        time.sleep(0.3)

    monkeypatch.setattr(_session.Session, "_send", linger)
    with serving(name, tiny(), client.address):
        losses_by_name(client, name, random_tokens(2, 5))
    assert senders and not any(each.is_alive() for each in senders)
