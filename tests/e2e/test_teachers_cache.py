"""A teacher runs a sequence once, for as long as the cache has room for its states."""

import pytest
import torch

import lossd
from tests.e2e.harness import eventually, wait_until_free
from tests.e2e.teachers import TOKENIZER, Model, Student, Worker, served, tokens

MODEL = Model()
IDS = tokens()


def versions(client, name):
    """Other tests leave teachers on the shared server."""
    return [info for info in client.list_teachers() if info.name == name]


def test_a_prefetch_starts_the_teacher_and_no_call_runs_it_again(client):
    student = Student(client)
    with served(client, "big", MODEL) as (worker, teacher):
        states = teacher(IDS)
        worker.wait_until_given(4)
        student.check(student.submit(states), MODEL, IDS)
        with lossd.Client(client.address) as another_job:
            shuffled = IDS[[2, 2, 0, 1]]
            Student(another_job).distil(another_job.teacher("big", TOKENIZER), MODEL, shuffled)
    assert worker.seen == IDS.tolist()


def test_calls_that_wait_for_the_same_sequences_run_them_once_and_block_no_other(client):
    student = Student(client)
    with served(client, "big", MODEL, paused=True) as (worker, teacher):
        futures = [student.submit(teacher(IDS)) for _ in range(8)]
        worker.wait_until_given(4)
        with served(client, "other", MODEL) as (_, other):
            student.distil(other, MODEL, IDS)
        assert not any(future.done() for future in futures)
        worker.resume()
        timings = [student.check(future, MODEL, IDS).timings for future in futures]
    assert sorted(worker.seen) == sorted(IDS.tolist())
    assert all(each["teacher_seconds"] <= each["queue_seconds"] for each in timings)
    assert any(each["teacher_seconds"] > 0 for each in timings)


def test_the_cache_keeps_to_its_budget_and_evicts_what_was_used_longest_ago(start):
    _, client = start(teacher_cache="64KiB")
    model, student = Model(256), Student(client)  # A batch is 30 KiB, so two fit.
    with Worker(client, "big", model) as worker:
        teacher = client.teacher("big", TOKENIZER)
        runs = []
        for seed in (0, 1, 0, 2, 0, 1):
            before = len(worker.seen)
            student.distil(teacher, model, tokens(seed=seed))
            wait_until_free(client)
            runs.append(len(worker.seen) - before)
            assert 0 < client.server_info().reserved_bytes["teacher_cache"] <= 64 << 10
        assert runs == [4, 4, 0, 4, 0, 4]

        crowd = {s: student.submit(teacher(tokens(seed=s))) for s in range(3, 9)}
        for seed, future in crowd.items():
            student.check(future, model, tokens(seed=seed))
        with pytest.raises(lossd.ResourceExhausted, match="--teacher_cache"):
            student.submit(teacher(tokens(4, 20))[:, :7]).result()
    assert client.drop_teacher("big") == 1
    wait_until_free(client, "teacher_cache")


def test_versions_of_a_teacher_keep_their_own_states_and_a_client_keeps_its_version(client):
    student, newer = Student(client), Model(seed=1)
    with served(client, "big", MODEL) as (_, old):
        student.distil(old, MODEL, IDS)
        with Worker(client, "big", newer):
            eventually(lambda: [i.workers for i in versions(client, "big")] == [1, 1], "both pull")
            new = client.teacher("big", TOKENIZER)
            assert [i.version for i in versions(client, "big")] == [
                t.info.version for t in (new, old)
            ]
            student.distil(new, newer, IDS)
            student.distil(old, MODEL, IDS)
        eventually(
            lambda: client.teacher("big", None).info.version == old.info.version,
            "the name stands for the version that has a worker",
        )
        student.distil(client.teacher("big", None, version=new.info.version), newer, IDS)
        with pytest.raises(lossd.FailedPrecondition, match="only other versions"):
            client.teacher("big", None, version=bytes(16))


def test_precomputed_states_need_no_worker(start, monkeypatch):
    _, client = start(teacher_timeout="200ms")
    monkeypatch.setattr("lossd._served.stored._MOST_BYTES_HELD", 1000)
    model, student = Model(dtype=torch.bfloat16), Student(client)
    head = client.put_head("frozen", **vars(model.head))

    def through_one_buffer(batch):
        buffer = torch.empty(7, 32, dtype=torch.bfloat16)
        return ((ids, buffer.copy_(model.states(ids))) for ids in batch)

    client.put_teacher("stored", head, TOKENIZER, through_one_buffer(IDS[:1]))
    teacher = client.put_teacher("stored", head, TOKENIZER, through_one_buffer(IDS))
    assert client.list_teachers() == [teacher.info] and teacher.info.workers == 0
    head.release()
    student.distil(teacher, model, IDS)
    with pytest.raises(lossd.DeadlineExceeded, match=r"stored.* has no worker"):
        student.submit(teacher(tokens(seed=1))).result()


def test_precomputed_states_of_the_wrong_form_are_named(client):
    states = MODEL.states(IDS[0])
    mistakes = {
        r"must have shape \[7, 32\]": (IDS[0], states[1:]),
        "sequence 1 is float64": (IDS[0], states.double()),
        "a token outside": (IDS[0] + 131, states),
    }
    with client.put_head("frozen", **vars(MODEL.head)) as head:
        for words, wrong in mistakes.items():
            with pytest.raises(lossd.InvalidArgument, match=words):
                client.put_teacher("stored", head, None, [(IDS[0], states), wrong])
    assert not versions(client, "stored")
