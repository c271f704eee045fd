"""States that no worker can make again are stored whole, never change, and stay until dropped."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import lossd
from lossd._served import stored
from lossd.v1 import teacher_pb2 as pb
from tests.e2e.harness import eventually, wait_until_free
from tests.e2e.teachers import TOKENIZER, Model, Student, Worker, spec_of, teach, tokens
from tests.e2e.test_security_tenants import tenancy
from tests.e2e.test_teachers_in_process import check

MODEL, IDS = Model(), tokens()
OTHER = Model(seed=1)
OTHER.head = MODEL.head


@pytest.fixture(params=["held", "streamed"])
def either_size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(stored, "_MOST_BYTES_HELD", 1)


def put(client, model, ids, name="stored", **keywords):
    head = client.put_head("frozen", **vars(model.head))
    pairs = ((row, model.states(row)) for row in ids)
    return client.put_teacher(name, head, TOKENIZER, pairs, **keywords)


def check_both_routes(teacher, model, ids):
    for route in (teacher.client, lossd.Engine()):
        check(teacher(ids), [model.padded(ids)], [model.head] * len(ids), client=route)


def cached(client):
    return client.server_info().reserved_bytes["teacher_cache"]


@pytest.mark.usefixtures("either_size")
def test_other_states_for_the_same_tokens_are_refused_and_the_same_take_no_room(start):
    _, client = start()
    teacher, before = put(client, MODEL, IDS), cached(client)
    put(client, MODEL, IDS)
    with pytest.raises(lossd.InvalidArgument, match=r"sequence 4 has other states.* nothing was"):
        put(client, OTHER, torch.cat([tokens(seed=1), IDS]))
    head = client.get_head("frozen")
    twice = [(IDS[0], MODEL.states(IDS[0])), (IDS[0], OTHER.states(IDS[0]))]
    with pytest.raises(lossd.InvalidArgument, match="sequence 1 has other states"):
        client.put_teacher("new", head, None, twice)
    assert cached(client) == before and client.list_teachers() == [teacher.info]
    check_both_routes(teacher, MODEL, IDS)


def test_any_text_is_a_version(start):
    _, client = start()
    versions = ["v2", "sixteen letters.", "\u2028\udc80" * 500, b"short", bytes(16)]
    for number, version in enumerate(versions):
        put(client, (MODEL, OTHER)[number % 2], IDS, version=version)
    for number, version in enumerate(versions):
        teacher = lossd.Engine().teacher("stored", TOKENIZER, version=version, server=client)
        check_both_routes(teacher, (MODEL, OTHER)[number % 2], IDS)
    assert client.drop_teacher("stored", "v2") == 1 and len(client.list_teachers()) == 4
    with pytest.raises(lossd.InvalidArgument, match="version is of type int"):
        put(client, MODEL, IDS, version=2)


def test_a_version_has_one_head_and_is_either_stored_or_run(start):
    _, client = start()
    teacher = put(client, MODEL, IDS, version="v1")
    with pytest.raises(lossd.InvalidArgument, match="another head"):
        put(client, Model(seed=2), tokens(seed=1), version="v1")
    with pytest.raises(grpc.RpcError, match="takes no workers"):
        Worker(client, "stored", MODEL, version=teacher.info.version)


def test_an_engine_keeps_nothing_of_a_version_that_was_dropped_and_made_anew(start):
    _, client = start()
    teacher = put(client, MODEL, IDS, version="v1")
    check_both_routes(teacher, MODEL, IDS)
    client.drop_teacher("stored")
    put(client, OTHER, IDS, version="v1")
    check_both_routes(teacher, OTHER, IDS)

    client.drop_teacher("stored")
    put(client, Model(seed=2), IDS, version="v1")
    for route in (client, lossd.Engine()):
        with pytest.raises(lossd.InvalidArgument, match="made anew with another head"):
            check(teacher(IDS), [MODEL.padded(IDS)], [MODEL.head] * 4, client=route)


@pytest.mark.usefixtures("either_size")
def test_a_put_that_does_not_fit_is_refused_whole(start):
    _, client = start(teacher_cache="64KiB")
    model = Model(256)  # A batch is 30 KiB, so two fit.
    with pytest.raises(lossd.ResourceExhausted, match=r"nothing was stored.*--teacher_cache") as it:
        put(client, model, tokens(16))
    assert not isinstance(it.value, lossd.errors.Busy) and not client.list_teachers()
    teacher, before = put(client, model, IDS), cached(client)
    with pytest.raises(lossd.ResourceExhausted, match="nothing was stored"):
        put(client, model, tokens(8, seed=1))
    assert cached(client) == before
    put(client, model, torch.cat([IDS, tokens(seed=2), IDS]))
    for ids in (IDS, tokens(seed=2)):
        check_both_routes(teacher, model, ids)

    with (
        Worker(client, "big", model),
        pytest.raises(lossd.ResourceExhausted, match="stored states"),
    ):
        Student(client).submit(client.teacher("big", TOKENIZER)(IDS)).result()


@pytest.mark.usefixtures("either_size")
def test_a_put_whose_source_fails_stores_nothing(start):
    _, client = start()

    def pairs():
        yield from zip(IDS, MODEL.padded(IDS), strict=True)
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone") as kept_with_its_traceback:
        client.put_teacher("stored", client.put_head("h", MODEL.head.weight), None, pairs())
    wait_until_free(client, "teacher_cache")
    assert not client.list_teachers() and kept_with_its_traceback.tb


def test_a_stream_that_ends_without_its_commit_stores_nothing(client):
    data = MODEL.states(IDS[0]).numpy().tobytes()
    states = pb.TeachRequest(states={"token_ids": IDS[0].tolist(), "data": data})
    with pytest.raises(grpc.RpcError, match="without a commit"):
        list(teach(client, iter([spec_of(client, "partial", MODEL, stored=True), states])))
    assert client.drop_teacher("partial") == 0 and client.drop_head("head of partial") == 1


def test_ranks_that_put_the_same_states_at_once_need_room_for_one(start, monkeypatch):
    monkeypatch.setattr(stored, "_MOST_BYTES_HELD", 1)
    _, client = start(teacher_cache="64KiB")
    model, together = Model(256), threading.Barrier(3, timeout=60)
    head = client.put_head("frozen", **vars(model.head))

    def pairs():
        yield from zip(IDS, model.padded(IDS), strict=True)
        together.wait()

    with ThreadPoolExecutor(3) as ranks:
        puts = [ranks.submit(client.put_teacher, "stored", head, None, pairs()) for _ in range(3)]
        for each in puts:
            check_both_routes(each.result(), model, IDS)


def test_they_outlast_other_tenants_and_the_lease(tmp_path):
    with tenancy(tmp_path, teacher_cache="96KiB", lease="1s") as t:
        model = Model(256)
        put(t.alice, model, tokens(8))
        with Worker(t.bob, "big", model):
            flood, student = t.bob.teacher("big", TOKENIZER), Student(t.bob)
            for seed in range(1, 6):
                student.distil(flood, model, tokens(seed=seed))
        eventually(lambda: not t.bob.list_teachers(), "a lease that began later ends")
        check_both_routes(t.alice.teacher("stored", TOKENIZER), model, tokens(8)[:4])
        t.alice.drop_teacher("stored")
        wait_until_free(t.alice, "teacher_cache")


def test_they_count_against_the_quota(tmp_path):
    with tenancy(tmp_path) as t:
        model, batches = Model(256), [tokens(8, 64, seed) for seed in range(2)]  # Of 518 KiB each.
        put(t.carol, model, batches[0])
        with pytest.raises(lossd.ResourceExhausted, match=r"quota.* nothing was stored"):
            put(t.carol, model, batches[1])
        with pytest.raises(lossd.ResourceExhausted, match="quota"):
            t.carol.put_head("large", torch.ones(512, 256))
        t.carol.drop_teacher("stored")
        put(t.carol, model, batches[1])
