"""A teacher by name gives what its hidden states would have given."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import xxhash

import lossd
from tests import bounds, calls, oracle
from tests.e2e.teachers import TOKENIZER, VOCAB, Model, Student, served, tokens
from tests.faults import raw
from tests.stock_client import channel_of

WITH_A_TEACHER = [
    lossd.JSD(beta=0.3, temperature=1.5, hard_weight=0.25),
    lossd.KL(),
    lossd.KL(reverse=True),
    lossd.TVD(),
    lossd.Cosine(),
    lossd.DPO(nll_weight=0.5),
    lossd.KTO(),
    lossd.GRPO(),
]
IDS = tokens()
MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7, [1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1, 0]])
MODEL = Model()


@pytest.fixture
def taught(client):
    with served(client, "big", MODEL) as pair:
        yield pair


def padded_call(objective, dtype=torch.float32):
    call = calls.without(calls.random_call(objective, dtype), "teacher_hidden", "teacher_head")
    return call | {"labels": call["labels"].where(MASK == 1, calls.IGNORED)}


def assert_same(client, objective, call, states, hidden, model=MODEL):
    """The states by name give the very bits that sending them does."""
    sent = call | {"teacher_hidden": hidden, "teacher_head": model.head}
    named = calls.run(client, objective, call | {"teacher_hidden": states})
    calls.assert_identical(named, calls.run(client, objective, sent))
    bounds.assert_values(named, oracle.evaluate(objective, **sent))


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(WITH_A_TEACHER), ids=calls.label)
def test_every_loss_takes_a_teacher_by_name(client, objective, dtype):
    model = Model(dtype=dtype)
    with served(client, "big", model) as (_, teacher):
        call = padded_call(objective, dtype)
        assert_same(client, objective, call, teacher(IDS, MASK), model.padded(IDS, MASK), model)


@pytest.mark.parametrize("server", ["client", "cramped_client"])
@pytest.mark.parametrize("objective", [WITH_A_TEACHER[i] for i in (0, 4, 5)], ids=calls.label)
def test_each_sample_may_name_its_own_teacher(client, cramped_client, server, objective):
    client = cramped_client if server == "cramped_client" else client
    models = [
        Model(40, torch.bfloat16, seed=1, softcap=3.0),
        Model(7, torch.float32, seed=2, bias=False, logit_scale=0.5),
        Model(16, torch.float16, seed=3),
    ]
    order = [0, 1, 2, 0]
    call = padded_call(objective)
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(served(client, f"t{i}", m)) for i, m in enumerate(models)]
        states = lossd.TeacherStates.of([pairs[i][1] for i in order], IDS, MASK)
        actual = calls.run(client, objective, call | {"teacher_hidden": states})
    assert [len(worker.seen) for worker, _ in pairs] == [2, 1, 1]
    logits = [models[i].head.logits(models[i].padded(IDS, MASK)[at]) for at, i in enumerate(order)]
    as_they_are = SimpleNamespace(logits=lambda z: z)
    expected = oracle.evaluate(
        objective, **call, teacher_hidden=torch.stack(logits), teacher_head=as_they_are
    )
    bounds.assert_values(actual, expected)
    bounds.assert_gradients(actual, expected, torch.float32)


VIEWS = {
    "shifted": lambda x: x[:, :-1],
    "completion": lambda x: x[:, -3:, :],
    "ellipsis": lambda x: x[..., 1::2, :],
    "masked": lambda x: x[MASK.bool()],
    "one": lambda x: x[1],
    "reordered": lambda x: x[[3, 0, 0]],
    "flat": lambda x: x.reshape(-1, x.shape[-1])[torch.tensor([27, 8, 9, 2, 8, 16])],
    "reshaped": lambda x: x[:, 1:].reshape((2, 12, -1)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_states_are_indexed_like_the_tensor(client, taught, view):
    call = padded_call(lossd.KL())
    call |= {"hidden": view(call["hidden"]), "labels": view(call["labels"][..., None])[..., 0]}
    states, hidden = view(taught[1](IDS, MASK)), view(MODEL.padded(IDS, MASK))
    assert states.shape == hidden.shape
    assert_same(client, lossd.KL(), call, states, hidden)


def test_packed_tokens_are_cut_into_sequences(client, taught):
    offsets = [0, 3, 3, 12, 28]
    parts = IDS.flatten().split([3, 9, 16])
    hidden = torch.cat([MODEL.states(part) for part in parts]).view(4, 7, -1)
    states = taught[1](IDS.numpy(), sequence_offsets=offsets)
    assert_same(client, lossd.KL(), padded_call(lossd.KL()), states, hidden)
    assert sorted(taught[0].seen) == sorted(part.tolist() for part in parts)


def test_the_teacher_sees_no_padding_and_no_sequence_that_no_live_row_uses(client, taught):
    worker, teacher = taught
    call = padded_call(lossd.KL())
    call["labels"][1:3] = calls.IGNORED
    states = teacher(IDS.where(MASK == 1, -1), MASK.bool(), prefetch=False)
    assert_same(client, lossd.KL(), call, states, MODEL.padded(IDS, MASK))
    assert sorted(worker.seen) == sorted([IDS[0, 2:].tolist(), IDS[3, 1:6].tolist()])
    call["labels"][:] = calls.IGNORED
    nothing = calls.run(client, lossd.KL(), call | {"teacher_hidden": states})
    assert nothing.loss == 0 and not nothing.grad_input.any() and len(worker.seen) == 2


def test_a_call_with_lanes_and_a_late_backward_takes_a_teacher(client):
    model, ids = Model(1100), tokens(2, 550)
    call = calls.random_call(lossd.CrossEntropy(), shape=(2, 550), width=2048)
    expected = oracle.evaluate(
        lossd.KL(), **call, teacher_hidden=model.padded(ids), teacher_head=model.head
    )
    with served(client, "wide", model) as (_, teacher), calls.uploaded(client, call) as arguments:
        opened = client.forward(
            lossd.KL(), **arguments, teacher_hidden=teacher(ids), grad_weight=True
        )
        gradient = opened.backward(2.0).grad_weight
    bounds.assert_values(opened.result, expected)
    bounds.assert_gradient(gradient, 2 * expected.grad_weight, torch.float32)


def test_a_teacher_with_a_larger_vocabulary_is_refused_or_cut(client, taught):
    call = calls.random_call(lossd.CrossEntropy(), vocab=VOCAB - 3)
    with pytest.raises(lossd.InvalidArgument, match="cut_vocab"):
        calls.run(client, lossd.KL(), call | {"teacher_hidden": taught[1](IDS)})
    assert_same(client, lossd.KL(), call | {"cut_vocab": True}, taught[1](IDS), MODEL.padded(IDS))


def test_mistakes_are_named(client):
    student = Student(client)
    with served(client, "big", MODEL, max_length=7) as (worker, teacher):
        states = teacher(IDS, prefetch=False)
        mistakes = {
            "row 0 is at a padded": lambda: teacher(IDS, MASK, prefetch=False),
            r"shape \(4, 6, 32\), but hidden": lambda: states[:, :-1],
            "hidden axis": lambda: states[..., :8],
            "cannot take the shape": lambda: states.reshape(-1, 8),
            "has 131 at position 1 of sequence 0": lambda: teacher([[0, VOCAB]]),
            "input_ids is float32": lambda: teacher(IDS.float()),
            "attention_mask has shape": lambda: teacher(IDS, MASK[:, 1:]),
            "only 0 and 1": lambda: teacher(IDS, 2 * MASK),
            "end at the number of tokens, 28": lambda: teacher(IDS, sequence_offsets=[0, 7]),
            "2 teachers for 4 sequences": lambda: lossd.TeacherStates.of([teacher] * 2, IDS),
            "what Client.teacher returned": lambda: lossd.TeacherStates.of(["big"] * 4, IDS),
            "28 tokens.* from 1 to 7": lambda: teacher(IDS, sequence_offsets=[0, 28]),
        }
        for words, make in mistakes.items():
            with pytest.raises(lossd.InvalidArgument, match=words):
                student.submit(make()).result()
        with pytest.raises(lossd.InvalidArgument, match="its own head"):
            student.submit(states, teacher_head=student.head)
        assert not worker.seen
        student.distil(teacher, MODEL, IDS)


def test_another_tokenizer_is_refused_by_the_client_and_by_the_server(client, taught):
    other = TOKENIZER | {"token 0": 1, "token 1": 0}
    with pytest.raises(lossd.InvalidArgument, match="another tokenizer"):
        client.teacher("big", other)
    student, unchecked = Student(client), client.teacher("big", None)
    student.distil(unchecked, MODEL, IDS)
    named = {"name": "big", "tokenizer": lossd.tokenizer_fingerprint(other)}
    tokens = {"teachers": [named], "sequences": [{"token_ids": [1]}]}
    refusal = raw.Stream(channel_of(client), "Prefetch", {"tokens": tokens}).failure()
    assert "another tokenizer" in refusal.details()


def test_a_tokenizers_fingerprint_is_that_of_the_protocol():
    vocab = {"b": 1, "é:": 10, "a": 1, "z": 2}
    expected = xxhash.xxh3_128_digest("1:1:a1:1:b2:1:z10:3:é:".encode())
    as_bytes = {token.encode(): id_ for token, id_ in vocab.items()}
    for form in (vocab, as_bytes, SimpleNamespace(get_vocab=lambda: vocab), expected):
        assert lossd.tokenizer_fingerprint(form) == expected
    with pytest.raises(lossd.InvalidArgument, match="of type str"):
        lossd.tokenizer_fingerprint("gpt2")
