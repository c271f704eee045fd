"""However an RPC breaks off, and at whatever stage, the server gets back all that it reserved."""

import contextlib

import grpc
import pytest
from grpc import StatusCode

from tests.e2e.harness import Proxy, eventually
from tests.faults import raw
from tests.faults.requests import SMALL, TOKENS, read_of, ref, registration, tokens_for
from tests.faults.scene import Host, Scene
from tests.faults.stages import STAGES, accumulator_half_read


def each(stages):
    return pytest.mark.parametrize("stage", stages, ids=lambda stage: stage.__name__)


@pytest.fixture(scope="module")
def host(backend, tmp_path_factory):
    with Host(tmp_path_factory.mktemp("matrix") / "log", **backend) as host:
        yield host
        raw.stop(host)


@pytest.fixture(autouse=True)
def ends_at_rest(host):
    yield
    host.check_at_rest()


def check_ends(scene, code, held):
    """`held` is what was reserved at the stage."""
    for victim in scene.victims:
        assert victim.failure().code() == code
    for partner in scene.partners:
        assert partner.failure().code() in (StatusCode.ABORTED, code)
    if scene.unblock:
        eventually(lambda: scene.host.reserved()["host"] < held["host"], "a waiting call ends")
    scene.afterwards()


def cut(proxy, channel):
    proxy.cut_after("up", 0)
    with contextlib.suppress(grpc.RpcError):
        raw.reserved(channel)


@each(STAGES)
def test_cancel(host, stage):
    with Scene(host) as scene:
        next(stage(scene))
        held = host.reserved()
        for victim in scene.victims:
            victim.cancel()
        check_ends(scene, StatusCode.CANCELLED, held)


@each(STAGES)
def test_deadline(host, stage):
    for timeout in (0.1, 0.4, 2, 10):  # The first that leaves the time to reach the stage.
        with Scene(host, timeout=timeout) as scene, contextlib.suppress(grpc.RpcError):
            next(stage(scene))
            held = host.reserved()
            if not any(victim.ended() for victim in scene.victims):
                eventually(scene.victims[-1].ended, "the deadline passes")
                return check_ends(scene, StatusCode.DEADLINE_EXCEEDED, held)
        host.ask("DropHead", name=scene.name)
        host.check_at_rest()
    pytest.fail("the stage was never reached")


@each(STAGES)
def test_disconnect(host, stage):
    with (
        Proxy(host.address) as proxy,
        raw.connect(proxy.address) as channel,
        Scene(host, channel) as scene,
    ):
        next(stage(scene))
        held = host.reserved()
        cut(proxy, channel)
        check_ends(scene, StatusCode.UNAVAILABLE, held)


@each([stage for stage in STAGES if stage is not accumulator_half_read])
def test_malformed_message(host, stage):
    with Scene(host) as scene:
        next(stage(scene))
        held = host.reserved()
        for victim in scene.victims:
            victim.send(raw.GARBAGE)
        if scene.unblock:
            scene.unblock()
        check_ends(scene, StatusCode.INVALID_ARGUMENT, held)
        assert all("malformed" in victim.failure().details() for victim in scene.victims)


ONE_REQUEST = {
    "ClaimHead": {"ref": ref("unknown")},
    "ListHeads": {},
    "DropHead": {"name": "unknown"},
    "ReadAccumulator": read_of("unknown"),
    "DropAccumulator": {"name": "unknown"},
    "Prefetch": {"tokens": tokens_for("prefetching", TOKENS)},
    "ReadTeacherHead": {"teacher": {"name": "prefetching"}},
    "ReadTeacherStates": {"tokens": tokens_for("prefetching")},
    "ListTeachers": {},
    "DropTeacher": {"name": "unknown"},
    "Hold": {"heads": [ref("unknown")]},
    "GetServerInfo": {},
}


@pytest.mark.parametrize(
    "method", [method.name for method in raw.SERVICE.methods if not method.client_streaming]
)
def test_faults_race_with_an_rpc_of_one_request(host, method):
    raw.Stream(host.channel, "Teach").finish(registration("prefetching"))
    request = ONE_REQUEST[method]
    with Proxy(host.address) as proxy, raw.connect(proxy.address) as channel:
        assert "malformed" in raw.Stream(channel, method, raw.GARBAGE).failure().details()
        newer = raw.Stream(channel, method, b"\xf8\x07\x01").failure()
        assert newer.code() == StatusCode.INVALID_ARGUMENT and "field 127" in newer.details()
        streams = [raw.Stream(channel, method, request, timeout=i / 2000) for i in range(1, 9)]
        for _ in range(8):
            raw.Stream(channel, method, request).cancel()
        streams += [raw.Stream(channel, method, request) for _ in range(8)]
        cut(proxy, channel)
        for stream in streams:
            with contextlib.suppress(grpc.RpcError):
                stream.finish()
    assert host.ask("DropTeacher", name="prefetching").dropped == 1
    assert [head.ref.name for head in host.ask("ListHeads").heads] == [SMALL.name, "wide"]
