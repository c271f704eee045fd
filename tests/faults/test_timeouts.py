"""Clients that fall silent, without so much as closing their connections."""

from grpc import StatusCode

from tests.faults import raw
from tests.faults.requests import SMALL, into
from tests.faults.scene import Host, Scene
from tests.faults.stages import STAGES, worker_waiting_for_work


def test_every_stalled_stream_times_out_and_all_but_kept_heads_expire(backend, tmp_path):
    short = dict.fromkeys(("idle_timeout", "open_call_timeout", "lease", "teacher_timeout"), "2s")
    with Host(tmp_path / "log", **backend, **short) as host:
        SMALL.put(host.channel, "forgotten")
        SMALL.check_a_call(host.channel, contribution=into("never read"))
        first_row = SMALL.upload("unfinished", rows={"end": 1}, keep=True)
        raw.Stream(host.channel, "PutHead").finish(first_row | {"weight": SMALL.weight[:16]})
        scenes = {stage: Scene(host) for stage in STAGES if stage is not worker_waiting_for_work}
        for stage, scene in scenes.items():
            next(stage(scene))

        host.check_at_rest()
        assert [head.ref.name for head in host.ask("ListHeads").heads] == ["small", "wide"]
        assert not host.ask("ListTeachers").teachers
        for stage, scene in scenes.items():
            # Only a cancellation ends a write that the client does not read.
            unread = stage.__name__.endswith(("unread", "half_read"))
            for victim in scene.victims:
                expected = StatusCode.CANCELLED if unread else StatusCode.DEADLINE_EXCEEDED
                assert victim.failure().code() == expected, stage.__name__
        raw.stop(host)
