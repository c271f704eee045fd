"""Reading a teacher's head and states, who may, and scoring labels under a teacher alone."""

import contextlib
import signal
import time

import numpy as np
import pytest
from grpc import StatusCode

from tests import bounds
from tests.e2e.harness import Server, eventually
from tests.e2e.security import replace
from tests.e2e.stock import Stock, Teacher, metrics, noise, refusal

INVALID, DENIED = StatusCode.INVALID_ARGUMENT, StatusCode.PERMISSION_DENIED
PIECE = 64 << 10
SHORT, OTHER, LONG = [1, 2, 3], [4, 5], [7] * 2048


@pytest.fixture
def serve(start):
    with contextlib.ExitStack() as stack:

        def serve(**flags):
            server, _ = start(**flags)
            return server, stack.enter_context(Stock(server))

        yield serve


def read_head(stock, name, **fields):
    return stock.ask("ReadTeacherHead", teacher={"name": name}, **fields)


def read_states(stock, tokens, piece_bytes=PIECE):
    return stock.ask("ReadTeacherStates", tokens=tokens, piece_bytes=piece_bytes)


def joined(responses, field="data"):
    return b"".join(getattr(response, field) for response in responses)


def test_a_head_comes_back_as_it_was_put(serve):
    _, stock = serve()
    bias, norm = noise(20000), noise(2, 24)
    teacher = Teacher(stock, "t", 20000, 24, np.float16, bias=bias, norm=norm)
    for rows in (None, (0, 1), (123, 19001), (20000, 20000)):
        asked = {"rows": {"begin": rows[0], "end": rows[1]}} if rows else {}
        part = slice(*rows or (None,))
        responses = list(read_head(stock, "t", piece_bytes=PIECE, **asked))
        assert responses[0].norm == joined(responses, "norm") == norm.tobytes()
        assert joined(responses, "bias") == bias[part].tobytes()
        assert joined(responses, "weight") == teacher.weight[part].tobytes()
        assert max(len(each.bias) + len(each.weight) for each in responses) <= PIECE
        has_weight = [bool(each.weight) for each in responses]
        assert has_weight == sorted(has_weight)

    plain = Teacher(stock, "plain")
    (only,) = read_head(stock, "plain")
    assert (only.norm, only.bias, only.weight) == (b"", b"", plain.weight.tobytes())


def test_bad_reads_are_refused(serve):
    _, stock = serve(teacher_cache="64KiB")
    teacher = Teacher(stock, "t")
    stock.put_head("no teacher's", noise(4, 4))
    assert refusal(read_head(stock, "no teacher's"))[0] == StatusCode.NOT_FOUND
    other_version = stock.ask("ReadTeacherHead", teacher={"name": "t", "version": b"x" * 16})
    assert refusal(other_version)[0] == StatusCode.FAILED_PRECONDITION
    for begin, end in ((-1, 2), (3, 2), (0, 132)):
        assert refusal(read_head(stock, "t", rows={"begin": begin, "end": end})) == (
            INVALID,
            f"rows is [{begin}, {end}), but must be a part of [0, 131)",
        )
    for responses, code, text in (
        (read_head(stock, "t", piece_bytes=1), INVALID, "piece_bytes is 1"),
        (read_states(stock, teacher.tokens(SHORT), 1), INVALID, "piece_bytes is 1"),
        (read_states(stock, {}), INVALID, "0 teachers"),
        (read_states(stock, teacher.tokens([131])), INVALID, "token id 131"),
        (read_states(stock, teacher.tokens(LONG)), StatusCode.RESOURCE_EXHAUSTED, "teacher_cache"),
    ):
        actual, message = refusal(responses)
        assert actual == code and text in message


def test_states_come_in_order_from_the_cache_and_from_workers(serve):
    server, stock = serve(metrics_listen="127.0.0.1:0")
    a, b = Teacher(stock, "a", width=24), Teacher(stock, "b", width=7, dtype=np.float16)
    asked = [(a, LONG), (b, SHORT), (a, SHORT), (a, LONG)]
    tokens = {
        "teachers": [{"name": "a"}, {"name": "b"}],
        "sequences": [{"teacher": int(of is b), "token_ids": ids} for of, ids in asked],
    }
    expected = b"".join(of.states(ids).tobytes() for of, ids in asked)
    waiting = read_states(stock, tokens)
    for teacher in (b, a):
        teacher.answer(*reversed(teacher.pull()))
    for responses in (list(waiting), list(read_states(stock, tokens))):
        assert joined(responses) == expected
        assert {len(each.data) for each in responses[:-1]} == {PIECE}
    assert list(read_states(stock, a.tokens())) == []

    counts = metrics(server)
    assert counts['lossd_calls_total{loss="read_teacher_states",status="OK"}'] == 3
    assert counts["lossd_teacher_wait_seconds_count"] == 3
    assert counts["lossd_teacher_cache_misses_total"] == 3
    assert counts["lossd_sent_bytes_total"] == 2 * len(expected)


def test_a_read_fails_with_its_teacher(serve):
    _, stock = serve(teacher_timeout="2s")
    teacher = Teacher(stock, "t")
    waiting = read_states(stock, teacher.tokens(SHORT))
    teacher.fail(*teacher.pull(), "out of memory")
    code, message = refusal(waiting)
    assert code == StatusCode.INTERNAL and "out of memory" in message

    teacher.leave()
    code, message = refusal(read_states(stock, teacher.tokens(SHORT)))
    assert code == StatusCode.DEADLINE_EXCEEDED and "has no worker" in message

    teacher = Teacher(stock, "dropped")
    waiting = read_states(stock, teacher.tokens(SHORT))
    teacher.pull()
    assert next(stock.ask("DropTeacher", name="dropped")).dropped == 1
    assert refusal(waiting) == (StatusCode.NOT_FOUND, 'the teacher "dropped" was dropped')


def long_read(stock):
    """A read of 8 MiB that has begun, of a teacher that has no worker any more."""
    teacher = Teacher(stock, "t", width=1024)
    teacher.answer(LONG)
    teacher.leave()
    responses = read_states(stock, teacher.tokens(LONG))
    return teacher, next(responses), responses


def test_states_outlast_eviction_and_their_teacher_while_they_are_read(serve):
    _, stock = serve(teacher_cache="12MiB")
    teacher, first, rest = long_read(stock)
    code, message = refusal(read_states(stock, teacher.tokens([8] * 2048)))
    assert code == StatusCode.RESOURCE_EXHAUSTED and "retry" in message
    next(stock.ask("DropTeacher", name="t"))
    assert stock.reserved("teacher_cache") > 8 << 20
    assert joined([first, *rest]) == teacher.states(LONG).tobytes()
    eventually(lambda: stock.reserved("teacher_cache") == 0, "the states are freed")


@pytest.mark.parametrize("how", ["cancels", "stalls", "dawdles"])
def test_a_reader_holds_nothing_for_ever(serve, how):
    flags = {"stalls": {"idle_timeout": "1s"}, "dawdles": {"open_call_timeout": "1s"}}
    _, stock = serve(**flags.get(how, {}))
    _, _, rest = long_read(stock)
    next(stock.ask("DropTeacher", name="t"))
    if how == "cancels":
        rest.cancel()
    if how == "dawdles":
        code, message = refusal(time.sleep(0.05) for _ in rest)
        assert code == StatusCode.DEADLINE_EXCEEDED and "--open_call_timeout" in message
    eventually(lambda: stock.reserved("teacher_cache") + stock.reserved("host") == 0, "it is freed")


def test_a_draining_server_ends_the_reads_that_have_begun_and_takes_no_other(serve):
    server, stock = serve()
    teacher, first, rest = long_read(stock)
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: "draining" in server.log_path.read_text(), "it drains")
    for responses in (read_head(stock, "t"), read_states(stock, teacher.tokens(LONG))):
        assert refusal(responses) == (StatusCode.UNAVAILABLE, "the server is shutting down")
    assert joined([first, *rest]) == teacher.states(LONG).tobytes()
    assert server.process.wait(30) == 0


def tenants(rights):
    others = "".join(f"  {name}: {{tokens: [{name * 8}]}}\n" for name in ("bob", "carol", "dave"))
    return f"tenants:\n  alice: {{tokens: [{'alice' * 8}], {rights}}}\n{others}"


def test_others_read_a_teacher_only_while_it_is_exported_to_them(tmp_path):
    shared = "share: {t: [bob, carol]}"
    file = replace(tmp_path / "tenants.yaml", tenants(shared + ", export: {t: [bob]}"))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(tmp_path / "log", device="cpu", tenants_file=file))
        alice, bob, carol, dave = (
            stack.enter_context(Stock(server, name * 8))
            for name in ("alice", "bob", "carol", "dave")
        )
        teacher = Teacher(alice, "t", width=1024)
        teacher.answer(SHORT, LONG)

        def readable(stock):
            return [info.readable for info in next(stock.ask("ListTeachers")).teachers]

        assert [*map(readable, (alice, bob, carol, dave))] == [[True], [True], [False], []]
        for stock in (alice, bob):
            assert joined(read_head(stock, "t"), "weight") == teacher.weight.tobytes()
            states = joined(read_states(stock, teacher.tokens(SHORT)))
            assert states == teacher.states(SHORT).tobytes()
        own = Teacher(carol, "own")
        mixed = own.tokens(SHORT) | {"teachers": [{"name": "own"}, {"name": "t"}]}
        for responses in (read_head(carol, "t"), read_states(carol, mixed)):
            code, message = refusal(responses)
            assert code == DENIED and "lossd.Client" in message and "`export`" in message
        for responses in (read_head(dave, "t"), read_states(dave, teacher.tokens(SHORT))):
            assert refusal(responses)[0] == StatusCode.NOT_FOUND
        assert len(log_probs(carol, {"tokens": teacher.tokens(SHORT)}, np.arange(3))) == 3

        begun = read_states(bob, teacher.tokens(LONG))
        next(begun)
        replace(file, tenants(shared))
        eventually(lambda: readable(bob) == [False], "the right is withdrawn")
        assert refusal(begun)[0] == refusal(read_head(bob, "t"))[0] == DENIED

        replace(file, tenants('share: {t: "*"}, export: {t: "*"}'))
        eventually(lambda: readable(dave) == [True], "everybody has the right")


@pytest.mark.parametrize(
    ("rights", "fault"),
    [
        ("export: {t: [bob]}", 'the tenant "alice" exports the teacher "t", but does not share it'),
        ("share: {t: bob}, export: {t: carol}", 'the teacher "t" is exported to "carol", but not'),
        ('share: {t: bob}, export: {t: "*"}', 'the teacher "t" is exported to "*", but not'),
        ('share: {t: "*"}, export: {t: eve}', 'there is no tenant "eve" to export to'),
        ("share: {t: bob}, export: [t]", "export must be a mapping"),
    ],
)
def test_a_bad_export_is_a_fault_in_the_file(tmp_path, rights, fault):
    file = replace(tmp_path / "tenants.yaml", tenants('share: {t: "*"}'))
    with Server(tmp_path / "log", device="cpu", tenants_file=file) as server:
        replace(file, tenants(rights))
        eventually(lambda: f"line 2: {fault}" in server.log_path.read_text(), "it is logged")


def log_probs(stock, states, labels, temperature=1.0):
    header = {"objective": {"log_probs": {"temperature": temperature}}, "states": states}
    series = [response.series for response in stock.compute(header, labels=labels)]
    return np.frombuffer(joined(each for each in series if each.name == "log_prob"), np.float32)


@pytest.mark.parametrize("positions", [None, [4, 0, 0, 2, 3, 1, 4]])
def test_labels_are_scored_under_a_teacher_alone(serve, positions):
    _, stock = serve(chunk_rows=2)
    bias, norm = noise(131), noise(2, 32)
    teacher = Teacher(stock, "t", bias=bias, norm=norm, logit_scale=0.5, softcap=3)
    teacher.answer(SHORT, OTHER)
    x = np.concatenate([teacher.states(SHORT), teacher.states(OTHER)]).astype(np.float64)
    x = x[positions or slice(None)]
    labels = np.array([5, 130, -100, 0, 77, 1, 2][: len(x)])

    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * norm[0] + norm[1]
    z = 3 * np.tanh(0.5 * (x @ teacher.weight.T + bias) / 3) / 0.7
    live = labels != -100
    expected = live * (z[np.arange(len(x)), labels * live] - np.log(np.exp(z).sum(1)))
    states = {"tokens": teacher.tokens(SHORT, OTHER), "positions": positions}
    bounds.assert_loss(log_probs(stock, states, labels, 0.7).copy(), expected)
    assert len(log_probs(stock, {"tokens": teacher.tokens()}, labels[:0])) == 0
    eventually(lambda: stock.reserved("calls") + stock.reserved("host") == 0, "it is freed")


def test_a_call_on_a_teacher_alone_takes_no_head_no_gradient_and_no_other_teacher(serve):
    _, stock = serve()
    teacher = Teacher(stock, "t")
    teacher.answer(SHORT)
    ref, tokens = {"name": "t", "version": bytes(16)}, teacher.tokens(SHORT)

    def reason(fields, **inputs):
        header = {"objective": {"log_probs": {}}, "states": {"tokens": tokens}} | fields
        code, message = refusal(lambda: stock.compute(header, **{"labels": np.arange(3)} | inputs))
        assert code == INVALID
        return message

    for name, value in {
        "head": ref,
        "teacher_head": ref,
        "teacher_states": {"tokens": tokens},
        "outputs": [{"output": "OUTPUT_GRAD_INPUT"}],
        "contribution": {"accumulator": "sum", "id": "1"},
        "await_backward": True,
        "upstream_scale": 2,
    }.items():
        assert reason({name: value}).endswith(f"takes no {name}")
    for name in ("hidden", "teacher_hidden", "teacher_top_ids", "teacher_top_log_probs"):
        assert reason({}, **{name: noise(3, 32)}).endswith(f"takes no {name}")
    two = tokens | {"teachers": [{"name": "t"}] * 2}
    assert reason({"states": {"tokens": two}}) == "states names 2 teachers, but must name 1"
    assert "positions has 3" in reason({"states": {"tokens": tokens, "positions": [0, 1, 3]}})
    assert "labels" in reason({}, labels=np.arange(4))
    assert "teacher" in reason({"objective": {"kl": {}}})
