"""Teachers that read more than is scored, or other prompts than the student's."""

import grpc
import numpy as np
import pytest
import torch

import lossd
import lossd.torch
from lossd.v1 import teacher_pb2 as pb
from tests import bounds, oracle
from tests.e2e.teachers import TOKENIZER, Model, Student, served, spec_of, teach, tokens
from tests.stock_client import channel_of

IDS = tokens(4, 7)
MASK = torch.tensor([[1] * 7, [0, 0] + [1] * 5, [1] * 5 + [0, 0], [1] * 7])
# The last sequence has nothing to score, and the first has two runs.
SCORED = torch.tensor(
    [[0, 1, 1, 0, 1, 1, 0], [0, 0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0], [0] * 7]
).bool()
PROMPTS = [[5, 6, 7, 8, 9], [], [10, 11, 12], [13]]


@pytest.fixture
def name(request):
    return request.node.name


@pytest.fixture(params=["server", "engine"])
def where(request, client):
    return client if request.param == "server" else lossd.Engine()


def states_after(model, prompts):
    """What each scored row should take, with NaN in the others."""
    expected = torch.full((*IDS.shape, 32), torch.nan)
    for row, prompt in enumerate(prompts[:3]):
        ids, scored = IDS[row][MASK[row] == 1].tolist(), SCORED[row][MASK[row] == 1]
        places = scored.nonzero().flatten()
        end = int(places[0]) + 1
        prompt = prompt or ids[:end]
        expected[row, SCORED[row]] = model.states(prompt + ids[end:])[places - end + len(prompt)]
    return expected


def check(client, where, states, model, expected):
    student, labels = Student(client), IDS.where(SCORED, -100)
    head = where.put_head("student", **vars(student.local))
    given = dict(hidden=student.hidden, labels=labels)
    actual = where.compute(lossd.KL(), head=head, teacher_hidden=states, **given)
    wanted = oracle.evaluate(
        lossd.KL(), head=student.local, teacher_hidden=expected, teacher_head=model.head, **given
    )
    bounds.assert_loss(actual.per_row["loss"], wanted.per_row["loss"])
    bounds.assert_gradient(actual.grad_input, wanted.grad_input, torch.float32)


def padded(prompts, value):
    return torch.tensor([[value] * (6 - len(it)) + it for it in prompts], dtype=torch.int32)


FORMS = {
    "lists": (PROMPTS, PROMPTS),
    "none-keeps": ([torch.tensor(it) if it else None for it in PROMPTS], PROMPTS),
    "array": (padded(PROMPTS, -100), PROMPTS),
    "tokenizer": (
        {"input_ids": padded(PROMPTS, 0), "attention_mask": padded(PROMPTS, 0) != 0},
        PROMPTS,
    ),
    "one-for-all": ([3, 4], [[3, 4]] * 3),
    "function": (
        lambda own: [1, 2, *own],
        [[1, 2, *it.tolist()] for it in (IDS[0, :2], IDS[1, 2:4], IDS[2, :1])],
    ),
    "own": (None, [[]] * 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_teacher_reads_its_own_prompt_before_the_completion(client, where, name, form):
    model, (given, meant) = Model(), FORMS[form]
    with served(client, name, model) as (worker, teacher):
        states = teacher(IDS, MASK, scored=SCORED[:, :-1], prompts=given)
        assert states.shape == (4, 7, 32)
        check(client, where, states, model, states_after(model, meant))
        assert len(worker.seen) == 3


def test_packed_sequences_have_a_prompt_each_and_each_its_teacher(client, where, name):
    models, kept = [Model(), Model()], MASK.bool()
    offsets = torch.cat([torch.zeros(1), MASK.sum(1).cumsum(0)]).long()
    with served(client, name, models[0]) as (_, a), served(client, "other", models[1]) as (_, b):
        packed = lossd.TeacherStates.of(
            [a, b, a, b],
            IDS[kept],
            sequence_offsets=offsets,
            scored=SCORED[kept],
            prompts=PROMPTS[:3],
        )
        states = packed[(kept.flatten().cumsum(0) - 1).view(4, 7)]
        check(client, where, states, models[0], states_after(models[0], PROMPTS))


def test_jax_traces_the_scored_rows_and_the_prompts(client, where, name):
    jax, lj = pytest.importorskip("jax"), pytest.importorskip("lossd.jax")
    model, student, labels = Model(), Student(client), IDS.where(SCORED, -100)
    head = oracle.Head(student.local.weight, None)

    @jax.jit
    def loss(ids, scored, prompts):
        states = lj.teacher_states(teacher, ids, MASK.numpy(), scored=scored, prompts=prompts)
        given = dict(teacher_hidden=states, labels=labels.numpy(), client=where)
        return lj.fused_loss(lossd.KL(), student.hidden.numpy(), head.weight.numpy(), **given).loss

    with served(client, name, model) as (_, teacher):
        actual = float(loss(IDS.numpy(), SCORED.numpy(), padded(PROMPTS, -1).numpy()))
    teachers = dict(teacher_hidden=states_after(model, PROMPTS), teacher_head=model.head)
    wanted = oracle.evaluate(
        lossd.KL(), hidden=student.hidden, head=head, labels=labels, **teachers
    )
    bounds.assert_loss(torch.tensor(actual), wanted.loss)


def test_only_the_scored_rows_take_room_in_the_cache(connect, name):
    client, model, ids = connect(workspace="8MiB"), Model(width=256), tokens(1, 2304)
    with served(client, name, model) as (_, teacher):
        sizes = []
        for scored in (torch.arange(2304)[None] >= 2048, None):
            before = client.server_info().reserved_bytes["teacher_cache"]
            states = teacher(ids, scored=scored)[:, 2048:]
            lossd.torch.teacher_logprobs(states, ids[:, 2048:])
            sizes.append(client.server_info().reserved_bytes["teacher_cache"] - before)
    assert 256 * 1024 < sizes[0] <= sizes[1] / 8


@pytest.mark.parametrize("whole_from", ["cache", "put"])
def test_a_whole_sequence_answers_for_some_of_its_rows(client, where, name, whole_from):
    model, sequences = Model(), [row[kept == 1] for row, kept in zip(IDS, MASK, strict=True)]
    with served(client, name, model) as (worker, teacher):
        if whole_from == "put":
            head = client.get_head(f"head of {name}")
            pairs = [(it, model.states(it)) for it in sequences]
            teacher = client.put_teacher(name, head, TOKENIZER, pairs, version="put")
        else:
            lossd.torch.teacher_logprobs(teacher(IDS, MASK), IDS.where(MASK == 1, -100))
        states = teacher(IDS, MASK, scored=SCORED)
        check(client, where, states, model, states_after(model, [[]] * 3))
        assert len(worker.seen) == (4 if whole_from == "cache" else 0)


def test_a_worker_that_names_no_rows_answers_two_sets_of_them_and_may_fail(client, name):
    model, ids = Model(), tokens(1, 7).expand(2, 7)
    with served(client, name, model) as (worker, teacher):
        labels = ids.where(SCORED[:2], -100)
        actual = lossd.torch.teacher_logprobs(teacher(ids, scored=SCORED[:2]), labels)
        whole = lossd.torch.teacher_logprobs(teacher(ids), labels)
        assert actual.equal(whole) and len(worker.seen) == 3
        worker.failure = "it cannot"
        with pytest.raises(lossd.Error, match="it cannot"):
            lossd.torch.teacher_logprobs(teacher(IDS[2:3], scored=SCORED[:1]), labels[:1])


def test_a_row_that_is_not_scored_is_refused(client, where, name):
    with served(client, name, Model()) as (_, teacher):
        states = teacher(IDS, MASK, scored=SCORED, prompts=PROMPTS)
        with pytest.raises(lossd.InvalidArgument, match=r"row 0 is at .* not scored"):
            lossd.torch.teacher_logprobs(states, IDS, client=where)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prompts": PROMPTS}, "prompts needs scored="),
        ({"prompts": PROMPTS[:2], "scored": SCORED}, "2 prompts for 4 sequences"),
        ({"prompts": [[999]] * 4, "scored": SCORED}, "has 999"),
        ({"prompts": ["text"] * 4, "scored": SCORED}, "must be integers"),
        ({"scored": SCORED[:, :3]}, r"scored has shape \[4, 3\]"),
        ({"scored": IDS.where(SCORED, -100)}, "scored must hold only 0 and 1"),
    ],
)
def test_mistakes_are_named(client, name, keywords, message):
    with (
        served(client, name, Model()) as (_, teacher),
        pytest.raises(lossd.InvalidArgument, match=message),
    ):
        teacher(IDS, MASK, **keywords)


def read_states(client, name, ids, scored):
    sequences = [{"token_ids": ids, "scored": scored}]
    request = pb.ReadTeacherStatesRequest(
        tokens={"teachers": [{"name": name}], "sequences": sequences}, piece_bytes=1 << 16
    )
    read = channel_of(client).unary_stream(
        "/lossd.v1.LossService/ReadTeacherStates",
        pb.ReadTeacherStatesRequest.SerializeToString,
        pb.ReadTeacherStatesResponse.FromString,
    )
    return b"".join(piece.data for piece in read(request, timeout=60))


def test_runs_of_rows_are_read_across_pieces_from_a_part_or_from_the_whole(client, name):
    model, ids = Model(width=1000), tokens(1, 90)[0].tolist()
    expected = model.states(ids)[np.r_[3:40, 41:42, 60:90]].numpy().tobytes()
    with served(client, name, model) as (worker, _):
        assert read_states(client, name, ids, [3, 40, 41, 42, 60, 90]) == expected
        assert len(read_states(client, name, ids, [0, 90])) == 90 * 4000
        assert read_states(client, name, ids, [3, 40, 41, 42]) == expected[: 38 * 4000]
        assert len(worker.seen) == 2


@pytest.mark.parametrize("scored", [[1], [2, 2], [3, 1], [-1, 2], [0, 5], [0, 1, 1, 2]], ids=str)
def test_bounds_that_do_not_rise_within_the_sequence_are_refused(client, name, scored):
    with (
        served(client, name, Model()),
        pytest.raises(grpc.RpcError, match="scored must hold pairs"),
    ):
        read_states(client, name, [1, 2, 3, 4], scored)


def test_stored_states_must_be_whole(client, name):
    piece = pb.TeachRequest(states={"token_ids": [1, 2], "scored": [1, 2], "data": bytes(128)})
    with pytest.raises(grpc.RpcError, match="all its tokens"):
        list(teach(client, iter([spec_of(client, name, Model(), stored=True), piece])))
