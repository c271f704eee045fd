"""What is too large is refused on its first message, by a server that could not allocate it."""

import re
import resource
from pathlib import Path

import pytest
from grpc import StatusCode

from lossd.v1 import compute_pb2 as pb
from tests.e2e.harness import eventually
from tests.faults import raw
from tests.faults.requests import (
    FEW_LOGITS,
    PULL,
    ROWS,
    SMALL,
    TOKENS,
    WIDE,
    by_name,
    floats,
    integers,
    into,
    read_of,
    ref,
    registration,
    tokens_for,
)
from tests.faults.scene import Host, Scene

INVALID, EXHAUSTED = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED
MOST_ROWS, MOST_VOCAB, MOST_HIDDEN, MOST_TOKENS = 2**21, 2**22, 2**17, 2**21
LONG = "x" * 257
ROOM_TO_GROW = 768 << 20


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    flags = {"resident_memory": "1100MiB", "open_call_memory": "4MiB", "teacher_cache": "1MiB"}
    flags |= {"host_memory": "256MiB", "max_queued_calls": 2, "max_streams": 40}
    with pytest.MonkeyPatch.context() as patch:
        # Each thread's arena would take 64 MiB of addresses: on many cores, all the room to grow.
        patch.setenv("MALLOC_ARENA_MAX", "1")
        host = Host(tmp_path_factory.mktemp("limits") / "log", device="cpu", **flags)
    with host:
        status = Path(f"/proc/{host.process.pid}/status").read_text()
        cap = int(re.search(r"VmSize:\s*(\d+)", status)[1]) * 1024 + ROOM_TO_GROW
        resource.prlimit(host.process.pid, resource.RLIMIT_AS, (cap, cap))
        raw.Stream(host.channel, "Teach").finish(registration("teacher"))
        yield host
        raw.stop(host)


def head(*shape, **more):
    return "PutHead", {"header": {"spec": {"ref": ref("new"), "weight": floats(*shape)}, **more}}


def call(rows=ROWS, **fields):
    return "Compute", WIDE.header(rows, **fields)


def with_input(which, tensor, rows=ROWS):
    hidden = {"input": pb.INPUT_HIDDEN, "tensor": floats(rows, WIDE.width)}
    return call(inputs=[hidden, {"input": which, "tensor": tensor}])


def top(rows, k):
    return with_input(pb.INPUT_TEACHER_TOP_IDS, integers(rows, k), rows)


def taught(*sequences, positions=(0,) * ROWS):
    tokens = tokens_for("teacher", *sequences)
    return "Compute", by_name("teacher", tokens=tokens, positions=positions)


def logits(*shape, **fields):
    header = FEW_LOGITS.header(objective={"tvd": {}}, labels=None, **fields)
    header["header"] |= {"student": floats(*shape), "teacher": floats(*shape)}
    return "ComputeDistribution", header


# Each makes a method and its first request.
TOO_LARGE = {
    "vocabulary": (lambda: head(MOST_VOCAB + 1, 1), EXHAUSTED, "past the limit"),
    "hidden size": (lambda: head(1, MOST_HIDDEN + 1), EXHAUSTED, "past the limit"),
    "head of 2^64 bytes": (lambda: head(2**31, 2**31), EXHAUSTED, "past the limit"),
    "largest head": (lambda: head(MOST_VOCAB, MOST_HIDDEN), EXHAUSTED, "--resident_memory"),
    "head past the cap": (lambda: head(2**18, 2**10), EXHAUSTED, "no memory"),
    "upload's rows": (lambda: head(2, 2, rows={"begin": -(2**63), "end": 2}), INVALID, "rows is"),
    "rows": (lambda: call(MOST_ROWS + 1), EXHAUSTED, "past the limit"),
    "rows of 2^64 bytes": (lambda: call(2**54), EXHAUSTED, "past the limit"),
    "most rows": (lambda: call(MOST_ROWS), EXHAUSTED, "--call_memory"),
    "open call": (lambda: call(3000, await_backward=True), EXHAUSTED, "--open_call_memory"),
    "lanes": (lambda: call(lanes=16), INVALID, "lanes is 16"),
    "pieces": (lambda: call(piece_bytes=2**23 + 1), INVALID, "piece_bytes"),
    "labels": (lambda: with_input(pb.INPUT_LABELS, integers(2**61)), EXHAUSTED, "past the limit"),
    "fewest labels": (lambda: with_input(pb.INPUT_LABELS, integers(-(2**63))), INVALID, "size"),
    "class weights": (
        lambda: with_input(pb.INPUT_CLASS_WEIGHTS, floats(MOST_VOCAB + 1)),
        EXHAUSTED,
        "past the limit",
    ),
    "top k": (lambda: top(ROWS, 2**61), INVALID, "with k from 1"),
    "top tokens": (lambda: top(MOST_ROWS, MOST_VOCAB), EXHAUSTED, "past the limit"),
    "most top tokens": (lambda: top(2**10, 2**20), EXHAUSTED, "--call_memory"),
    "head's name": (lambda: call(head=ref(LONG)), EXHAUSTED, "257 bytes"),
    "claim's name": (lambda: ("ClaimHead", {"ref": ref(LONG)}), EXHAUSTED, "257 bytes"),
    "accumulator's name": (lambda: call(contribution=into(LONG)), EXHAUSTED, "257 bytes"),
    "read's name": (lambda: ("ReadAccumulator", read_of(LONG)), EXHAUSTED, "257 bytes"),
    "id": (lambda: call(contribution=into("sum") | {"id": LONG}), EXHAUSTED, "257 bytes"),
    "teacher's name": (lambda: ("Teach", registration(LONG)), EXHAUSTED, "257 bytes"),
    "message": (lambda: ("PutHead", {"weight": bytes(2**24)}), EXHAUSTED, "larger than max"),
    "teachers": (
        lambda: ("Prefetch", {"tokens": {"teachers": [{"name": "teacher"}] * 65}}),
        INVALID,
        "from 1 to 64",
    ),
    "tokens": (lambda: taught(bytes(MOST_TOKENS), [0]), EXHAUSTED, "past the limit"),
    "sequences": (lambda: taught(*[[0]] * (2**16 + 1)), EXHAUSTED, "past the limit"),
    "positions": (lambda: taught([0], positions=bytes(MOST_ROWS + 1)), EXHAUSTED, "positions"),
    "position": (lambda: taught(TOKENS, positions=[2**31 - 1] * ROWS), INVALID, "positions has"),
    "most tokens": (lambda: taught(bytes(MOST_TOKENS)), EXHAUSTED, "--teacher_cache"),
    "logits": (lambda: logits(2**31, 2**31), EXHAUSTED, "limit"),
    "block": (lambda: logits(2**20, 2**20, block_rows=2**16), INVALID, "block_rows"),
    "block's rows": (lambda: logits(ROWS, 4, block_rows=2**62), INVALID, "block_rows"),
}


@pytest.mark.parametrize(("make", "code", "words"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_can_never_fit_is_refused_for_good(host, make, code, words):
    failure = raw.Stream(host.channel, *make()).failure()
    assert failure.code() == code and words in failure.details()
    assert not says_retry(failure)
    host.check_at_rest()


def says_retry(failure):
    return "lossd-retry-after-ms" in dict(failure.trailing_metadata())


def check_busy(stream, words):
    failure = stream.failure()
    assert failure.code() == EXHAUSTED and words in failure.details() and says_retry(failure)


def test_a_full_queue_says_to_retry(host):
    with Scene(host) as scene:
        scene.victim(*call(3500)).read("accepted")
        for length in (1, 2):
            scene.victim(*call(3500))
            scene.wait_for_queue(length)
        check_busy(scene.victim(*call()), "the queue is full")
    host.check_at_rest()


def test_too_many_streams_say_to_retry(host):
    with Scene(host) as scene:
        eventually(lambda: raw.metric(host, "open_streams") == 0, "earlier streams end")
        for _ in range(40):
            scene.victim("Compute", SMALL.header()).read("accepted")
        check_busy(scene.victim(*call()), "--max_streams")
    eventually(lambda: raw.metric(host, "open_streams") == 0, "the streams end")
    host.check_at_rest()


def test_a_cache_full_of_states_in_use_says_to_retry(host):
    with Scene(host) as scene:
        scene.leaves("Teacher")
        worker = scene.bystander("Teach", registration(scene.name), PULL)
        worker.read("registered")
        headers = [
            by_name(scene.name, tokens=tokens_for(scene.name, [i] * 30_000), positions=TOKENS)
            for i in (0, 1)
        ]
        scene.victim("Compute", headers[0])
        worker.read("work")
        check_busy(scene.victim("Compute", headers[1]), "--teacher_cache")
    host.check_at_rest()


@pytest.mark.parametrize(
    ("requests", "words"),
    [([PULL] * 17, "16 pulls"), ([{"states": {"token_ids": [0] * 2**16}}], "--teacher_cache")],
    ids=["pulls", "states"],
)
def test_a_worker_has_limits_too(host, requests, words):
    failure = raw.Stream(host.channel, "Teach", registration("teacher"), *requests).failure()
    assert failure.code() == EXHAUSTED and words in failure.details()
    host.check_at_rest()


@pytest.mark.parametrize(
    ("method", "field", "entry"),
    [
        ("Prefetch", 1, b"\x12\x00"),  # Sequences.
        ("Compute", 1, b"\x22\x00"),  # A header's inputs.
        ("ListHeads", 9, b""),  # Unknown fields.
    ],
)
def test_a_message_of_tiny_fields_is_refused_before_it_is_parsed(host, method, field, entry):
    """Parsed, it would take many times its size."""
    count = 7 << 20
    length = bytes([0x80, 0x80, 0x80, 2 * count >> 21])
    message = (
        bytes([field << 3 | 2]) + length + entry * count
        if entry
        else bytes([field << 3, 0]) * count
    )
    calls = [
        host.channel.stream_stream(f"/lossd.v1.LossService/{method}")(iter([message]))
        for _ in range(4)
    ]
    for each in calls:
        assert each.code() == EXHAUSTED and "more fields than the limit" in each.details()
    host.check_at_rest()
