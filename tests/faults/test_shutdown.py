"""A server is stopped while it has a stream at every stage of every RPC."""

import re
import signal

import pytest
from grpc import StatusCode

from tests.e2e.harness import eventually
from tests.faults import raw
from tests.faults.requests import SMALL
from tests.faults.scene import Host, Scene
from tests.faults.stages import STAGES


def is_serving(address):
    with raw.connect(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        return check(b"", timeout=raw.PATIENCE) == b"\x08\x01"


def reach_every_stage(host):
    scenes = [Scene(host) for _ in STAGES]
    plays = [stage(scene) for stage, scene in zip(STAGES, scenes, strict=True)]
    for play in plays:
        next(play)
    assert all(held > host.at_rest[use] for use, held in host.reserved().items())
    return scenes, plays


@pytest.mark.parametrize(
    ("sent", "grace_period"), [(signal.SIGINT, "10m"), (signal.SIGTERM, "100ms")]
)
def test_streams_that_are_cut_short_return_all_they_held(backend, tmp_path, sent, grace_period):
    with Host(tmp_path / "log", **backend, grace_period=grace_period) as host:
        scenes, _ = reach_every_stage(host)
        host.process.send_signal(sent)
        raw.check_clean_exit(host)
        for scene in scenes:
            for victim in scene.victims:
                code = victim.failure().code()  # Any of these makes a client try again.
                assert code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.ABORTED)


def test_sigterm_fails_readiness_lets_all_finish_and_waits_for_no_worker(backend, tmp_path):
    with Host(tmp_path / "log", **backend) as host:
        port = re.search(r"health on port (\d+)", host.log_path.read_text())[1]
        addresses = host.address, f"127.0.0.1:{port}"
        scenes, plays = reach_every_stage(host)
        assert all(map(is_serving, addresses))
        host.process.send_signal(signal.SIGTERM)
        eventually(lambda: not any(map(is_serving, addresses)), "health checks fail")
        newcomer = raw.Stream(host.channel, "Compute", SMALL.header())
        assert newcomer.failure().code() == StatusCode.UNAVAILABLE

        for play in reversed(plays):
            next(play, None)
        raw.check_clean_exit(host)
        (idle,) = (
            scene.victims[0]
            for stage, scene in zip(STAGES, scenes, strict=True)
            if stage.__name__ == "worker_waiting_for_work"
        )
        assert idle.failure().code() == StatusCode.UNAVAILABLE
