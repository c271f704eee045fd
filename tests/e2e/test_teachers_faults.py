"""When a worker or its server fails, a call is finished by another, or fails and says why."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import lossd
from lossd.v1 import teacher_pb2 as pb
from tests.e2e.harness import wait_until_free
from tests.e2e.teachers import TOKENIZER, Model, Student, Worker, served, spec_of, teach, tokens
from tests.e2e.test_teachers_in_process import check

MODEL = Model()
IDS = tokens()


def test_the_work_of_a_worker_that_dies_goes_to_another(client):
    student = Student(client)
    with served(client, "big", MODEL, paused=True) as (first, teacher):
        future = student.submit(teacher(IDS, prefetch=False))
        first.wait_until_given(4)
        first.kill()
        with Worker(client, "big", MODEL) as second:
            student.check(future, MODEL, IDS)
    assert sorted(second.seen) == sorted(IDS.tolist())


def test_the_work_of_a_worker_that_stalls_goes_to_another(start):
    _, client = start(teacher_timeout="1s")
    student = Student(client)
    with served(client, "big", MODEL, paused=True) as (stalled, teacher):
        future = student.submit(teacher(IDS, prefetch=False))
        stalled.wait_until_given(4)
        with Worker(client, "big", MODEL):
            student.check(future, MODEL, IDS)
        assert stalled.wait_for_end() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_without_a_worker_a_call_fails_by_the_servers_deadline_but_the_cache_serves(start):
    _, client = start(teacher_timeout="500ms")
    student = Student(client)
    with Worker(client, "big", MODEL):
        teacher = client.teacher("big", TOKENIZER)
        student.distil(teacher, MODEL, IDS)
    with pytest.raises(lossd.DeadlineExceeded, match=r"big.* has no worker"):
        student.submit(teacher(tokens(seed=1))).result()
    student.distil(teacher, MODEL, IDS)
    wait_until_free(client)


def test_a_timeout_says_which_teacher_it_waited_for(client):
    with served(client, "big", MODEL, paused=True) as (_, teacher):
        with lossd.Client(client.address, timeout=0.5) as hasty:
            student = Student(client)
            student.client = hasty
            with pytest.raises(lossd.DeadlineExceeded, match='waiting for the teacher "big"'):
                student.submit(teacher(IDS)).result()
        wait_until_free(client)


def test_a_workers_failure_reaches_the_call_and_is_not_cached(client):
    student = Student(client)
    with served(client, "big", MODEL, failure="out of memory") as (worker, teacher):
        with pytest.raises(lossd.Error, match=r"big.* could not run .*out of memory"):
            student.submit(teacher(IDS[[0, 0, 0, 0]], prefetch=False)).result()
        worker.failure = None
        student.distil(teacher, MODEL, IDS)


@pytest.mark.parametrize("size", [7 * 32 * 4 - 1, 7 * 32 * 4 + 1], ids=["short", "long"])
def test_states_of_the_wrong_size_are_refused_and_never_used(client, size):
    wrong = pb.TeachRequest(states={"token_ids": IDS[0].tolist(), "data": b"\xff" * size})
    with served(client, "big", MODEL) as (_, teacher):
        with pytest.raises(grpc.RpcError) as refusal:
            list(teach(client, iter([spec_of(client, "big", MODEL), wrong])))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        Student(client).distil(teacher, MODEL, IDS)


def test_after_a_restart_a_call_waits_for_its_worker_until_the_timeout(start):
    server, client = start()
    student = Student(client)
    with Worker(client, "big", MODEL) as worker:
        teacher = client.teacher("big", TOKENIZER)
        server.restart()
        assert worker.wait_for_end() == grpc.StatusCode.UNAVAILABLE

    with lossd.Client(server.address, connections=1, timeout=1) as hasty:
        impatient, total = Student(hasty), hasty.accumulator()
        with pytest.raises(lossd.NotFound, match='no teacher "big"'):
            impatient.submit(teacher(IDS), accumulator=total).result()
        assert total.contributions == 0
        hasty.drop_head("student")

    future = student.submit(teacher(IDS))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.teacher, "big", TOKENIZER, wait=60)
        with lossd.Client(server.address) as own, Worker(own, "big", MODEL):
            student.check(future, MODEL, IDS)
            assert waiting.result().info.version == teacher.info.version


def test_dropping_a_teacher_ends_its_workers_and_frees_what_it_held(start):
    _, client = start()
    with Worker(client, "big", MODEL) as worker:
        student = Student(client)
        student.distil(client.teacher("big", TOKENIZER), MODEL, IDS)
        with pytest.raises(lossd.NotFound, match=r'no teacher "bog" \(it has "big"\)'):
            client.teacher("bog", TOKENIZER)
        student.head.release()
        client.drop_head("head of big")
        assert [client.drop_teacher("big") for _ in range(2)] == [1, 0]
        assert worker.wait_for_end() == grpc.StatusCode.NOT_FOUND
    wait_until_free(client, "resident", "teacher_cache", "calls")


@pytest.mark.parametrize("in_process", [False, True], ids=["served", "engine"])
def test_a_call_for_a_dropped_teacher_says_so_without_waiting(start, in_process):
    """A call that waited would end by saying that the server has no such teacher."""
    _, client = start()

    def distil(teacher):
        route = lossd.Engine() if in_process else client
        check(teacher(IDS), [MODEL.padded(IDS)], [MODEL.head] * 4, client=route)

    with Worker(client, "big", MODEL, paused=True) as worker, ThreadPoolExecutor() as threads:
        teacher = client.teacher("big", TOKENIZER)
        waiting = threads.submit(distil, teacher)
        worker.wait_until_given(4)
        client.drop_teacher("big")
        with pytest.raises(lossd.NotFound, match='"big" was dropped'):
            waiting.result()
    with Worker(client, "big", Model(seed=1)), pytest.raises(lossd.NotFound, match="was dropped"):
        distil(teacher)
    with Worker(client, "big", MODEL):
        distil(teacher)
