"""The protocol as a caller with only the .proto sees it, and what the server makes of bad input."""

import math
import threading

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from lossd.v1 import compute_pb2 as pb
from lossd.v1 import head_pb2, objective_pb2, tensor_pb2
from tests.e2e.harness import wait_until_free

REF = head_pb2.HeadRef(name="raw", version=bytes(16))
WEIGHT = np.array([[math.log(3)], [0]], np.float32).tobytes()
INVALID, EXHAUSTED = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED


def floats(*shape):
    return tensor_pb2.TensorSpec(dtype=tensor_pb2.D_TYPE_FLOAT32, shape=shape)


def encode(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


def put_head(channel, weight=WEIGHT, ref=REF, shape=(2, 1), **header):
    spec = head_pb2.HeadSpec(ref=ref, weight=floats(*shape))
    request = head_pb2.PutHeadRequest(header={"spec": spec, **header}, weight=weight)
    put = channel.stream_unary("/lossd.v1.LossService/PutHead", encode)
    return head_pb2.PutHeadResponse.FromString(put(iter([request]), timeout=30)).complete


def compute(channel, messages):
    method = "/lossd.v1.LossService/Compute"
    return channel.stream_stream(method, encode, pb.ComputeResponse.FromString)(
        iter(messages), timeout=30
    )


def header(rows=2, width=1, **fields):
    labels = tensor_pb2.TensorSpec(dtype=tensor_pb2.D_TYPE_INT64, shape=[2])
    usual = {
        "objective": objective_pb2.Objective(cross_entropy={}),
        "head": REF,
        "inputs": [
            {"input": pb.INPUT_HIDDEN, "tensor": floats(rows, width)},
            {"input": pb.INPUT_LABELS, "tensor": labels},
        ],
        "outputs": [{"output": pb.OUTPUT_GRAD_INPUT}, {"output": pb.OUTPUT_GRAD_WEIGHT}],
    }
    return pb.ComputeRequest(header=usual | fields)


def piece(which, data, offset=0):
    return pb.ComputeRequest(piece={"input": which, "offset": offset, "data": data})


def labels(*values):
    return piece(pb.INPUT_LABELS, np.array(values, np.int64).tobytes())


ROWS = np.array([1, np.nan], np.float32).tobytes()
HIDDEN, LABELS = piece(pb.INPUT_HIDDEN, ROWS), labels(0, -100)


def check_a_good_call(channel):
    """Its pieces are out of order and cut inside a number, and its ignored row is NaN."""
    pieces = [piece(pb.INPUT_HIDDEN, ROWS[3:], 3), LABELS, piece(pb.INPUT_HIDDEN, ROWS[:3])]
    responses = list(compute(channel, [header(), *pieces]))
    (summary,) = (r.summary for r in responses if r.HasField("summary"))
    outputs = {r.piece.output: np.frombuffer(r.piece.data, np.float32) for r in responses}
    assert summary.loss == pytest.approx(-math.log(0.75))
    assert outputs[pb.OUTPUT_GRAD_INPUT] == pytest.approx([-0.25 * math.log(3), 0])
    assert outputs[pb.OUTPUT_GRAD_WEIGHT] == pytest.approx([-0.25, 0.25])


@pytest.fixture
def channel(client):
    with grpc.insecure_channel(client.address) as channel:
        assert put_head(channel)
        yield channel


BAD_CALLS = {
    "nothing": ([], INVALID, "before its header"),
    "garbage": ([b"\xff\xff\xff"], INVALID, "malformed"),
    "no header": ([HIDDEN], INVALID, "must be a header"),
    "two headers": ([header(), header()], INVALID, "only pieces"),
    "no objective": ([header(objective={})], INVALID, "no objective"),
    "a newer option": ([encode(header()) + b"\x0a\x03\xf8\x07\x01"], INVALID, "field 127"),
    "unknown head": (
        [header(head={"name": "x\n", "version": bytes(16)})],
        StatusCode.NOT_FOUND,
        r'"x\n"',
    ),
    "other version": (
        [header(head={"name": "raw", "version": b"1" * 16})],
        StatusCode.FAILED_PRECONDITION,
        "other versions",
    ),
    "negative rows": ([header(rows=-1)], INVALID, "-1 rows"),
    "huge rows": ([header(rows=2**62)], EXHAUSTED, "limit"),
    "huge width": ([header(width=2**62)], INVALID, "its head has shape [2, 1]"),
    "too many lanes": ([header(lanes=99)], INVALID, "lanes is 99"),
    "tiny pieces": ([header(piece_bytes=1)], INVALID, "piece_bytes is 1"),
    "no bias": ([header(outputs=[{"output": pb.OUTPUT_GRAD_BIAS}])], INVALID, "no bias"),
    "two upstreams": ([header(await_backward=True, upstream_scale=2)], INVALID, "exclude"),
    "labels short": ([header(rows=3), LABELS], INVALID, "labels has 2 entries, but needs 3"),
    "label too large": ([header(), labels(0, 2), HIDDEN], INVALID, "2 in row 1"),
    "label negative": ([header(), labels(-1, 0), HIDDEN], INVALID, "-1 in row 0"),
    "input cut short": ([header(), LABELS], INVALID, "hidden lacks byte 0"),
    "overrun": ([header(), piece(pb.INPUT_HIDDEN, ROWS, 1)], INVALID, "overruns"),
    "offset wraps": ([header(), piece(pb.INPUT_HIDDEN, ROWS, 2**63 - 1)], INVALID, "overruns"),
    "offset negative": ([header(), piece(pb.INPUT_HIDDEN, ROWS, -8)], INVALID, "overruns"),
    "overlap": ([header(), LABELS, HIDDEN, HIDDEN], INVALID, "overlaps"),
    "undeclared": ([header(), piece(pb.INPUT_ADVANTAGES, ROWS)], INVALID, "not declare"),
    "stray backward": ([header(), pb.ComputeRequest(backward={})], INVALID, "await_backward"),
    "no backward": ([header(await_backward=True), LABELS, HIDDEN], INVALID, "promised"),
    "scales short": (
        [
            header(await_backward=True),
            LABELS,
            HIDDEN,
            pb.ComputeRequest(backward={"row_scales": bytes(4)}),
        ],
        INVALID,
        "1 entries",
    ),
    "no such call": ([pb.ComputeRequest(join={"call_id": "x"})], StatusCode.NOT_FOUND, "no call"),
}


@pytest.mark.parametrize(("messages", "code", "words"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_refused_and_harms_nothing(channel, messages, code, words):
    with pytest.raises(grpc.RpcError) as failure:
        list(compute(channel, messages))
    assert failure.value.code() == code and words in failure.value.details()
    check_a_good_call(channel)


@pytest.mark.parametrize(
    ("upload", "code"),
    [
        ({"weight": WEIGHT[:5]}, INVALID),
        ({"weight": WEIGHT * 2}, INVALID),
        ({"rows": {"begin": 1, "end": 3}}, INVALID),
        ({"shape": (2, -1)}, INVALID),
        ({"shape": (2,)}, INVALID),
        ({"shape": (2**40, 2**40)}, EXHAUSTED),
        ({"ref": {"name": "x" * 257, "version": bytes(16)}}, EXHAUSTED),
        ({"ref": {"name": "raw", "version": b"short"}}, INVALID),
        ({"ref": REF, "shape": (1, 2)}, INVALID),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_upload_leaves_the_heads_as_they_were(client, channel, upload, code):
    before = client.list_heads(), client.server_info().reserved_bytes["resident"]
    with pytest.raises(grpc.RpcError) as failure:
        put_head(channel, **{"ref": {"name": "raw", "version": b"2" * 16}} | upload)
    assert failure.value.code() == code
    assert (client.list_heads(), client.server_info().reserved_bytes["resident"]) == before
    check_a_good_call(channel)


def test_a_head_appears_with_its_last_row_and_then_never_changes(start):
    _, client = start()
    with grpc.insecure_channel(client.address) as channel:
        assert not put_head(channel, WEIGHT[4:], rows={"begin": 1, "end": 2})
        assert client.list_heads() == []
        assert put_head(channel, WEIGHT[:4], rows={"begin": 0, "end": 1})
        assert put_head(channel, bytes(8))
        check_a_good_call(channel)


@pytest.mark.parametrize("ending", ["cancel", "stall"])
def test_a_call_that_breaks_off_returns_its_memory(start, ending):
    _, client = start(idle_timeout="300ms" if ending == "stall" else "1m")
    over = threading.Event()

    def messages():
        yield from (header(), LABELS)
        over.wait()

    with grpc.insecure_channel(client.address) as channel:
        put_head(channel)
        responses = compute(channel, messages())
        assert next(responses).HasField("accepted")
        if ending == "cancel":
            assert client.server_info().reserved_bytes["calls"] > 0
            responses.cancel()
        else:
            with pytest.raises(grpc.RpcError, match="gave up waiting for the client to send"):
                next(responses)
        over.set()
        wait_until_free(client)
        check_a_good_call(channel)
