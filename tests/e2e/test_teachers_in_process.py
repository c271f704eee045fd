"""A teacher by name, with the loss on an Engine."""

import pytest
import torch

import lossd
import lossd.torch
from lossd._served import teacher_copy
from tests import bounds, calls, oracle
from tests.e2e.harness import Proxy, Server, eventually
from tests.e2e.security import connect, replace
from tests.e2e.teachers import TOKENIZER, VOCAB, Model, Worker, served, tokens

MODEL, IDS = Model(logit_scale=0.7, softcap=9.0), tokens()
MASK = torch.arange(7) >= torch.tensor([0, 2, 7, 3])[:, None]


def check(states, teacher_hidden, heads, device="cpu", **keywords):
    """`heads` has the teacher's of each sequence. Rows whose states are NaN are ignored."""
    objective = lossd.KL()
    local, shape = calls.random_head(VOCAB, 24, torch.float32), states.shape[:-1]
    labels = torch.where(teacher_hidden[0].isfinite().all(-1), 1, -100)
    hidden = calls.noise(*shape, 24, seed=2).float()
    x, w = (it.to(device, copy=True).requires_grad_() for it in (hidden, local.weight))
    given = dict(teacher_hidden=states, labels=labels.to(device), denominator=10, **keywords)
    loss = lossd.torch.fused_loss(objective, x, w, local.bias.to(device), **given).loss
    loss.backward()
    parts = [
        oracle.evaluate(
            objective,
            hidden=hidden[row],
            head=local,
            teacher_hidden=of_teacher[row].nan_to_num(),
            teacher_head=head,
            labels=labels[row],
            denominator=10,
        )
        for row, (of_teacher, head) in enumerate(zip(teacher_hidden * len(x), heads, strict=False))
    ]
    bounds.assert_loss(loss.cpu(), sum(part.loss for part in parts))
    bounds.assert_gradient(x.grad.cpu(), torch.stack([it.grad_input for it in parts]), x.dtype)
    bounds.assert_gradient(w.grad.cpu(), sum(part.grad_weight for part in parts), x.dtype)


@pytest.fixture
def teacher(client):
    with served(client, "big", MODEL) as (_, teacher):
        yield teacher


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])
def test_the_loss_and_its_gradients(teacher, tensor_device, mask, prefetch):
    for key in (slice(None), slice(1, -1), [6, 0, 0]):
        states = teacher(IDS.to(tensor_device), mask, prefetch=prefetch)[:, key]
        expected = [MODEL.padded(IDS, mask)[:, key]]
        check(states, expected, [MODEL.head] * 4, tensor_device, client=lossd.Engine())


def test_a_teacher_for_each_sample(client, teacher, tensor_device):
    other = Model(width=48, dtype=torch.bfloat16, seed=1, bias=False)
    with served(client, "other", other) as (_, second):
        states = lossd.TeacherStates.of([second, teacher, teacher, second], IDS, MASK)
        models = [other, MODEL, MODEL, other]
        expected = [model.padded(IDS, MASK) for model in models]
        check(states, expected, [it.head for it in models], tensor_device, client=lossd.Engine())

        labels = IDS.where(MASK, -100)
        for route in (client, lossd.Engine()):
            actual = lossd.torch.teacher_logprobs(states, labels.to(tensor_device), client=route)
            for row, model in enumerate(models):
                call = dict(hidden=expected[row][row].nan_to_num(), head=model.head)
                wanted = oracle.evaluate(lossd.LogProbs(), **call, labels=labels[row])
                torch.testing.assert_close(
                    actual[row].cpu().double(), wanted.per_row["log_prob"], rtol=0, atol=1e-4
                )


def test_stored_states_with_a_final_norm_agree_on_both_routes(client):
    x, head = calls.noise(4, 7, 24).float().numpy(), calls.random_head(VOCAB, 24, torch.float32)
    norm = lossd.Norm("layer", calls.noise(32, seed=1), calls.noise(32, seed=2), eps=1e-5)
    with client.put_head("normed", MODEL.head.weight, norm=norm) as normed:
        stored = client.put_teacher(
            "normed", normed, None, zip(IDS, MODEL.padded(IDS), strict=True)
        )
        served_, local = (
            route.compute(
                lossd.DPO(),
                hidden=x,
                head=route.put_head("student", head.weight.numpy()),
                teacher_hidden=stored(IDS),
                labels=IDS,
            )
            for route in (client, lossd.Engine())
        )
        client.drop_teacher("normed")
    bounds.assert_loss(local.loss, served_.loss)
    bounds.assert_gradient(local.grad_input, served_.grad_input, torch.float32)


def test_a_live_row_at_padding_gets_one_error_on_both_routes(client, teacher):
    x, w, states = torch.ones(4, 7, 8), torch.ones(VOCAB, 8), teacher(IDS, MASK)
    for route in (client, lossd.Engine()):
        with pytest.raises(lossd.InvalidArgument, match="row 7 is at a padded position"):
            lossd.torch.fused_loss(lossd.KL(), x, w, teacher_hidden=states, client=route)
        with pytest.raises(lossd.InvalidArgument, match="row 7 is at a padded position"):
            lossd.torch.teacher_logprobs(states, IDS, client=route)


def test_the_head_comes_once_and_states_ahead_of_need_and_nothing_goes_up(client):
    model = Model(width=2048)
    with served(client, "wide", model), Proxy(client.address) as proxy:

        def carried(direction):
            return sum(tally[direction] for tally in proxy.carried)

        with lossd.Client(proxy.address) as far:
            teacher = lossd.Engine().teacher("wide", TOKENIZER, server=far)
            batches = [tokens(seed=seed) for seed in range(3)]
            ahead, of_states = [teacher(ids) for ids in batches], 3 * 28 * 2048 * 4
            eventually(lambda: carried("down") > of_states, "the states come")
            for ids, states in zip(batches, ahead, strict=True):
                for part in (slice(0, 3), slice(3, 7)):
                    check(states[:, part], [model.padded(ids)[:, part]], [model.head] * 4)
    assert carried("down") < 1.02 * (of_states + model.head.weight.nbytes)
    assert carried("up") < VOCAB * 24 * 4


def test_only_so_much_comes_ahead(client, monkeypatch):
    monkeypatch.setattr(teacher_copy, "_MOST_BYTES_AHEAD", 2 * 28 * 32 * 4)
    with served(client, "big", MODEL):
        teacher = lossd.Engine().teacher("big", TOKENIZER, server=client)
        batches = [tokens(seed=seed) for seed in range(6)]
        ahead = [teacher(ids) for ids in batches]
        assert teacher.copy._rows_held() == 2 * 28
        for number in (1, 4):
            check(ahead[number], [MODEL.padded(batches[number])], [MODEL.head] * 4)
        teacher(tokens(8, seed=9))  # The first batch was passed over, and makes room.
        assert teacher.copy._rows_held() == 2 * 28


def test_it_waits_for_the_worker_after_a_restart(start):
    server, client = start()
    with Worker(client, "big", MODEL):
        teacher = lossd.Engine().teacher("big", TOKENIZER, server=client)
        server.restart()
    states = teacher(IDS)
    with Worker(client, "big", MODEL):
        check(states, [MODEL.padded(IDS)], [MODEL.head] * 4)


def test_a_compiled_model_makes_one_opaque_call(teacher):
    x, w, states = calls.noise(4, 7, 8).float(), calls.noise(VOCAB, 8).float(), teacher(IDS)

    def loss(x):
        given = dict(teacher_hidden=states, client=lossd.Engine())
        return lossd.torch.fused_loss(lossd.JSD(), x.tanh(), w, **given).loss

    assert torch.compile(loss, backend="eager")(x) == loss(x)


def test_a_tenant_who_may_not_read_it_is_told_to_use_the_server(tmp_path, backend):
    alice, bob = "a" * 16, "b" * 16
    tenants = f"tenants:\n  bob: {{tokens: [{bob}]}}\n  alice:\n    tokens: [{alice}]\n"
    file = replace(tmp_path / "tenants", tenants + "    share: {big: [bob]}\n")
    with (
        Server(tmp_path / "log", **backend, tenants_file=file) as server,
        connect(server, token=alice) as owner,
        connect(server, token=bob) as other,
        Worker(owner, "big", MODEL),
    ):
        teacher = other.teacher("big", TOKENIZER)
        arguments = (teacher(IDS), [MODEL.padded(IDS)], [MODEL.head] * 4)
        assert not teacher.info.readable
        with pytest.raises(lossd.PermissionDenied, match="compute the loss on the server"):
            check(*arguments, client=lossd.Engine())
        check(*arguments)
        replace(file, file.read_text() + "    export: {big: [bob]}\n")
        eventually(lambda: other.list_teachers()[0].readable, "the right is given")
        check(*arguments, client=lossd.Engine())
