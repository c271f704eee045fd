"""Each stage of each streaming RPC.

A stage is a generator. Up to its `yield` it takes streams to the stage. The rest takes them to
their end on a server that is draining, and checks the answers.
"""

from grpc import StatusCode

from tests.faults import raw
from tests.faults.requests import (
    FEW_LOGITS,
    MANY_LOGITS,
    PULL,
    SMALL,
    TOKENS,
    WIDE,
    by_name,
    into,
    read_of,
    registration,
)

STAGES = []
ANSWER = {"states": {"token_ids": TOKENS, "data": SMALL.states}}


def stage(function):
    STAGES.append(function)
    return function


@stage
def before_any_message(s):
    firsts = {
        "Compute": SMALL.header(),
        "ComputeDistribution": FEW_LOGITS.header(),
        "PutHead": SMALL.upload(s.name),
        "Teach": registration(s.name),
    }
    streams = {method: s.victim(method) for method in firsts}
    raw.reserved(s.channel)  # It follows them on their connection.
    yield
    for method, stream in streams.items():
        stream.send(firsts[method])
        assert stream.failure().code() == StatusCode.UNAVAILABLE


@stage
def call_admitted(s):
    call = s.victim("Compute", SMALL.header())
    call.read("accepted")
    yield
    SMALL.check(call.finish(*SMALL.pieces))


@stage
def call_half_computed(s):
    call = s.victim("Compute", SMALL.header(), SMALL.labels, SMALL.halves[0])
    call.read("piece")
    yield
    SMALL.check(call.finish(SMALL.halves[1]))


@stage
def call_with_results_unread(s):
    call = s.victim("Compute", WIDE.header(), *WIDE.pieces)
    call.read("piece")
    yield
    WIDE.check(call.finish())


@stage
def call_awaiting_backward(s):
    call = s.victim("Compute", SMALL.header(await_backward=True), *SMALL.pieces)
    call.read("summary")
    yield
    SMALL.check(call.finish({"backward": {}}))


@stage
def call_whose_lane_has_not_joined(s):
    call = s.victim("Compute", SMALL.header(lanes=1), *SMALL.pieces)
    join = {"join": {"call_id": call.read("accepted").call_id}}
    call.read("summary")
    yield
    call.close()
    SMALL.check(s.partner(join).finish() + call.finish())


def with_a_lane(s, open_call, open_lane):
    call = open_call(SMALL.header(lanes=1), SMALL.labels)
    lane = open_lane({"join": {"call_id": call.read("accepted").call_id}})
    s.deliver(lane, SMALL.halves[1])
    yield
    lane.close()
    SMALL.check(call.finish(SMALL.halves[0]) + lane.finish())


@stage
def call_with_a_lane(s):
    yield from with_a_lane(s, lambda *requests: s.victim("Compute", *requests), s.partner)


@stage
def lane(s):
    yield from with_a_lane(s, s.partner, lambda *requests: s.victim("Compute", *requests))


def check_and_drop_sum(s):
    SMALL.check_sum(raw.Stream(s.host.channel, "ReadAccumulator", read_of(s.name)).finish())
    assert s.host.ask("DropAccumulator", name=s.name).dropped


@stage
def contribution_half_computed(s):
    call = s.victim("Compute", SMALL.header(contribution=into(s.name)), *SMALL.pieces[:2])
    call.read("piece")
    yield
    SMALL.check(call.finish(SMALL.halves[1]), grad_weight=False)
    check_and_drop_sum(s)


@stage
def contribution_awaiting_backward(s):
    header = SMALL.header(contribution=into(s.name), await_backward=True)
    call = s.victim("Compute", header, *SMALL.pieces)
    call.read("summary")
    yield
    SMALL.check(call.finish({"backward": {}}), grad_weight=False)
    check_and_drop_sum(s)


@stage
def contribution_on_record(s):
    s.leaves("Accumulator")
    call = s.victim("Compute", SMALL.header(contribution=into(s.name)), *SMALL.pieces)
    call.read("summary")
    s.afterwards = lambda: check_and_drop_sum(s)
    yield
    SMALL.check(call.finish(), grad_weight=False)
    check_and_drop_sum(s)


@stage
def accumulator_half_read(s):
    s.leaves("Accumulator")
    WIDE.check_a_call(s.host.channel, contribution=into(s.name))
    read = s.victim("ReadAccumulator", read_of(s.name))
    read.read()
    yield
    WIDE.check_sum(read.finish())
    s.host.ask("DropAccumulator", name=s.name)


@stage
def upload_half_sent(s):
    upload = s.victim("PutHead")
    s.deliver(upload, SMALL.upload(s.name) | {"weight": SMALL.weight[:50]})
    yield
    assert upload.finish({"weight": SMALL.weight[50:]})[0].complete


@stage
def upload_of_the_last_rows_not_closed(s):
    def rows(begin, end):
        header = SMALL.upload(s.name, rows={"begin": begin, "end": end})
        return header | {"weight": SMALL.weight[begin * 16 : end * 16]}

    upload = s.victim("PutHead")
    s.deliver(upload, rows(3, 7))
    assert not s.bystander("PutHead").finish(rows(0, 3))[0].complete
    yield
    assert upload.finish()[0].complete


def registered(s, open_stream, *requests):
    s.leaves("Teacher")
    worker = open_stream("Teach", registration(s.name), *requests)
    worker.read("registered")
    return worker


@stage
def worker_that_has_not_pulled(s):
    registered(s, s.victim)
    yield


@stage
def worker_waiting_for_work(s):
    registered(s, s.victim, PULL)
    yield


def with_work(s, sent):
    worker = registered(s, s.victim, PULL)
    call = s.bystander("Compute", by_name(s.name))
    worker.read("work")
    if sent:
        s.deliver(worker, {"states": {"token_ids": TOKENS, "data": SMALL.states[:sent]}})
    yield
    worker.send({"states": {"data": SMALL.states[sent:]}} if sent else ANSWER)
    SMALL.check(call.finish(*SMALL.pieces), SMALL.distilled)


@stage
def worker_holding_work(s):
    yield from with_work(s, 0)


@stage
def worker_with_states_half_sent(s):
    yield from with_work(s, 50)


@stage
def call_waiting_for_a_teacher(s):
    worker = registered(s, s.bystander, PULL)
    call = s.victim("Compute", by_name(s.name))
    worker.read("work")
    s.unblock = lambda: worker.send(ANSWER)
    yield
    s.unblock()
    SMALL.check(call.finish(*SMALL.pieces), SMALL.distilled)


@stage
def call_by_name_half_computed(s):
    registered(s, s.bystander, ANSWER)
    call = s.victim("Compute", by_name(s.name), *SMALL.pieces[:2])
    call.read("piece")
    yield
    SMALL.check(call.finish(SMALL.halves[1]), SMALL.distilled)


@stage
def distribution_half_computed(s):
    call = s.victim("ComputeDistribution", FEW_LOGITS.header(), FEW_LOGITS.blocks[0])
    call.read("series")
    yield
    FEW_LOGITS.check(call.finish(FEW_LOGITS.blocks[1]))


@stage
def distribution_with_results_unread(s):
    call = s.victim("ComputeDistribution", MANY_LOGITS.header(), MANY_LOGITS.blocks[0])
    call.read("grad")
    yield
    MANY_LOGITS.check(call.finish(MANY_LOGITS.blocks[1]))


@stage  # Last, since no call can begin after it.
def calls_queued(s):
    over_half = WIDE.header(rows=3500)
    hogs = [s.bystander("Compute", over_half)]
    hogs[0].read("accepted")
    hogs.append(s.bystander("Compute", over_half))
    s.wait_for_queue(1)
    call = s.victim("Compute", SMALL.header())
    distribution = s.victim("ComputeDistribution", FEW_LOGITS.header())
    s.wait_for_queue(3)
    s.unblock = lambda: [hog.cancel() for hog in hogs]
    yield
    s.unblock()
    SMALL.check(call.finish(*SMALL.pieces))
    FEW_LOGITS.check(distribution.finish(*FEW_LOGITS.blocks))
