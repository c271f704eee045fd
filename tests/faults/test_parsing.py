"""What parsing a request takes is worked out first, and comes from a budget."""

import pytest
from grpc import StatusCode

from tests.faults import raw
from tests.faults.scene import Host

BUDGET = 8 << 20


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    log = tmp_path_factory.mktemp("parsing") / "log"
    with Host(log, device="cpu", host_memory=8 * BUDGET) as host:
        yield host
        raw.stop(host)


def prefetch(host, sequences):
    tokens = {"teachers": [{"name": "absent"}], "sequences": sequences}
    return raw.Stream(host.channel, "Prefetch", {"tokens": tokens})


@pytest.mark.parametrize(
    "sequences",
    [[{"token_ids": [0] * (BUDGET // 4)}], [{}] * (BUDGET // 32)],
    ids=["one-byte tokens", "empty sequences"],
)
def test_a_small_message_that_would_outgrow_the_budget_is_refused(host, sequences):
    failure = prefetch(host, sequences).failure()
    assert failure.code() == StatusCode.RESOURCE_EXHAUSTED
    assert "parsing a lossd.v1.PrefetchRequest" in failure.details()
    assert "--host_memory" in failure.details()
    host.check_at_rest()


def test_messages_that_fit_only_one_at_a_time_take_turns(host):
    streams = [prefetch(host, [{"token_ids": [0] * (BUDGET // 16)}]) for _ in range(8)]
    assert {stream.failure().code() for stream in streams} == {StatusCode.NOT_FOUND}
    host.check_at_rest()


def test_a_request_that_never_comes_is_an_error(host):
    for method in raw.SERVICE.methods_by_name:
        stream = raw.Stream(host.channel, method)
        stream.close()
        assert stream.failure().code() == StatusCode.INVALID_ARGUMENT, method
