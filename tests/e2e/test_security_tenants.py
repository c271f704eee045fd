"""Tokens, and what one tenant can know of another."""

import contextlib
import queue
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode

import lossd
from lossd.v1 import compute_pb2, head_pb2, teacher_pb2, tensor_pb2
from tests import calls
from tests.e2e.batches import Job
from tests.e2e.harness import Server, eventually, wait_until_free
from tests.e2e.security import codes_of_every_rpc, connect, is_let_in, replace
from tests.e2e.teachers import TOKENIZER, Model, Student, Worker, tokens
from tests.faults.raw import SERVICE
from tests.stock_client import EveryRow, channel_of

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("alice", "bob", "carol")}
TENANTS = """\
tenants:
  alice:
    tokens: [{alice}]
    share:
      lent: [bob]
  bob:
    tokens:
      - {bob}
  carol:
    tokens: [{carol}]
    quota: 1MiB
""".format(**TOKENS)
MODEL, IDS = Model(), tokens()


@contextlib.contextmanager
def tenancy(tmp_path, contents=TENANTS, **flags):
    file = replace(tmp_path / "tenants.yaml", contents)
    with contextlib.ExitStack() as stack:
        flags = {"device": "cpu", "tenants_file": file} | flags
        server = stack.enter_context(Server(tmp_path / "log", **flags))
        clients = {n: stack.enter_context(connect(server, token=t)) for n, t in TOKENS.items()}
        yield SimpleNamespace(server=server, file=file, **clients)


@pytest.fixture
def t(tmp_path):
    with tenancy(tmp_path) as tenants:
        yield tenants


def raw(client, method, messages):
    rpc = channel_of(client).stream_stream(f"/lossd.v1.LossService/{method}")
    return rpc((message.SerializeToString() for message in messages), timeout=30)


def code_of(responses):
    with pytest.raises(grpc.RpcError) as refusal:
        list(responses)
    return refusal.value.code()


def one_row_header(head, **fields):
    def tensor(dtype, *shape):
        return tensor_pb2.TensorSpec(dtype=dtype, shape=shape)

    inputs = [
        {"input": "INPUT_HIDDEN", "tensor": tensor("D_TYPE_FLOAT32", 1, head.hidden)},
        {"input": "INPUT_LABELS", "tensor": tensor("D_TYPE_INT64", 1)},
    ]
    usual = {"objective": {"cross_entropy": {}}, "head": head.ref(), "inputs": inputs}
    return compute_pb2.ComputeRequest(header=usual | fields)


def test_a_missing_or_wrong_token_is_refused_on_every_rpc(t):
    for token in (None, "nobody-0123456789abcdef", TOKENS["alice"][:-1], TOKENS["alice"] + "x"):
        with connect(t.server, token=token) as client:
            assert codes_of_every_rpc(client) == {StatusCode.UNAUTHENTICATED}
            with pytest.raises(lossd.Unauthenticated, match="LOSSD_TOKEN"):
                client.put_head("h", np.ones((2, 2), np.float32))
    assert codes_of_every_rpc(t.alice) == {StatusCode.OK, StatusCode.INVALID_ARGUMENT}
    job = Job(t.alice, wide=True)
    job.check(0, job.compute(0))
    assert "0123456789" not in t.server.log_path.read_text()


REFLECTION = [
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ("v1", "v1alpha")
]


def test_a_stranger_is_answered_before_it_has_sent_any_message(t):
    silence = queue.SimpleQueue()
    with grpc.insecure_channel(t.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        paths = [f"/{SERVICE.full_name}/{name}" for name in SERVICE.methods_by_name] + REFLECTION
        paths.append("/grpc.health.v1.Health/Check")
        try:
            *refused, health = (
                channel.stream_stream(path)(iter(silence.get, None), timeout=30) for path in paths
            )
            assert list(map(code_of, refused)) == [StatusCode.UNAUTHENTICATED] * len(refused)
            assert list(health) == [b"\x08\x01"]  # SERVING
        finally:
            for _ in paths:
                silence.put(None)


def test_reflection_serves_a_tenant_and_health_tells_anybody_of_a_drain(t):
    list_services = b"\x3a\x00"
    for path in REFLECTION:
        (listed,) = channel_of(t.alice).stream_stream(path)(iter([list_services]), timeout=30)
        assert SERVICE.full_name.encode() in listed
    Job(t.alice).compute(0, accumulator=t.alice.accumulator())  # It holds up the exit.
    with grpc.insecure_channel(t.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=30) == b"\x08\x01"
        t.server.process.terminate()
        eventually(lambda: check(b"", timeout=30) == b"\x08\x02", "health checks fail")


def test_files_saved_on_windows_work_and_a_token_file_may_change(tmp_path, monkeypatch):
    file = replace(tmp_path / "token", f"\ufeff{TOKENS['alice']}\r\n")
    monkeypatch.setenv("LOSSD_TOKEN_FILE", str(file))
    windows = "\ufeff" + TENANTS.replace("\n", "\r\n")
    with tenancy(tmp_path, windows) as t, lossd.Client(t.server.address) as client:
        Job(client)
        assert len(t.alice.list_heads()) == 2
        replace(file, "")
        assert len(client.list_heads()) == 2
        replace(file, TOKENS["bob"])
        assert not client.list_heads()


def test_the_tenants_file_is_reloaded_and_a_broken_one_leaves_the_old(t):
    Job(t.alice)
    newer = "alice-fedcba9876543210"
    replace(t.file, TENANTS.replace(TOKENS["alice"], newer))
    eventually(lambda: is_let_in(t.server, token=newer), "the new token is let in")
    with pytest.raises(lossd.Unauthenticated):
        t.alice.list_heads()
    replace(t.file, TENANTS + "  dave: [unclosed")
    eventually(lambda: "not YAML" in t.server.log_path.read_text(), "the file is found broken")
    assert not is_let_in(t.server, token=TOKENS["alice"])
    with connect(t.server, token=newer) as alice:
        assert len(alice.list_heads()) == 2


def test_a_tenant_can_neither_see_nor_use_anothers_heads(t):
    job = Job(t.alice)
    head = job.heads["head"].info
    assert not t.bob.list_heads() and t.bob.drop_head("head") == 0
    assert code_of(raw(t.bob, "Compute", [one_row_header(head)])) == StatusCode.NOT_FOUND
    (claim,) = raw(t.carol, "ClaimHead", [head_pb2.ClaimHeadRequest(ref=head.ref())])
    assert head_pb2.ClaimHeadResponse.FromString(claim).granted

    zeros = head_pb2.PutHeadRequest(weight=bytes(37 * 16 * 4))
    zeros.header.spec.ref.CopyFrom(head.ref())
    zeros.header.spec.weight.CopyFrom(tensor_pb2.TensorSpec(dtype="D_TYPE_FLOAT32", shape=[37, 16]))
    list(raw(t.bob, "PutHead", [zeros]))
    assert t.bob.drop_head("head") == 1 and len(t.alice.list_heads()) == 2
    job.check(0, job.compute(0))


def test_accumulators_of_one_name_are_apart(t):
    alice, bob = Job(t.alice), Job(t.bob)
    hers, his = t.alice.accumulator("sum"), t.bob.accumulator("sum")
    alice.compute(0, accumulator=hers)
    t.bob.accumulator("sum").discard()
    bob.compute(1, accumulator=his)
    bob.check_sum(his.read(), {1: 1.0})
    alice.check_sum(hers.read(), {0: 1.0})


def test_a_tenant_cannot_join_anothers_call(t):
    head = Job(t.alice).heads["head"].info
    outbox = queue.SimpleQueue()
    outbox.put(one_row_header(head, lanes=1))
    call = raw(t.alice, "Compute", iter(outbox.get, None))
    call_id = compute_pb2.ComputeResponse.FromString(next(call)).accepted.call_id
    join = compute_pb2.ComputeRequest(join={"call_id": call_id})
    assert code_of(raw(t.bob, "Compute", [join])) == StatusCode.NOT_FOUND

    lane = raw(t.alice, "Compute", [join])
    for which, size in (("INPUT_HIDDEN", 64), ("INPUT_LABELS", 8)):
        outbox.put(compute_pb2.ComputeRequest(piece={"input": which, "data": bytes(size)}))
    outbox.put(None)
    assert any(compute_pb2.ComputeResponse.FromString(r).summary.live_rows for r in list(call))
    list(lane)


def test_a_quota_bounds_one_tenants_heads_and_accumulators(t):
    weight = calls.noise(600, 256)
    head = t.carol.put_head("first", weight)
    with pytest.raises(lossd.ResourceExhausted, match="quota"):
        t.carol.put_head("second", weight)
    call = {"hidden": weight[:2], "head": head, "labels": [0, 1]}
    with pytest.raises(lossd.ResourceExhausted, match="quota"):
        t.carol.compute(lossd.CrossEntropy(), **call, accumulator=t.carol.accumulator())
    t.bob.put_head("second", torch.cat([weight, weight]))
    head.release()
    wait_until_free(t.carol)
    t.carol.put_head("second", weight)


def test_a_teacher_is_private_unless_it_is_shared(t):
    with Worker(t.alice, "own", MODEL), Worker(t.alice, "lent", MODEL) as worker:
        hers = {name: t.alice.teacher(name, TOKENIZER) for name in ("own", "lent")}
        Student(t.alice).distil(hers["lent"], MODEL, IDS)
        assert [(i.name, i.shared) for i in t.bob.list_teachers()] == [("lent", True)]
        assert not t.carol.list_teachers() and not t.bob.list_heads()
        Student(t.bob).distil(t.bob.teacher("lent", TOKENIZER), MODEL, IDS)
        assert len(worker.seen) == 4

        for client, name in [(t.bob, "own"), (t.carol, "lent")]:
            named = {"name": name, "version": hers[name].info.version}
            tokens = {"teachers": [named], "sequences": [{"token_ids": [1]}]}
            states = teacher_pb2.TeacherStates(tokens=tokens)
            header = one_row_header(Student(client).head.info, teacher_states=states)
            assert code_of(raw(client, "Compute", [header])) == StatusCode.NOT_FOUND
            prefetch = teacher_pb2.PrefetchRequest(tokens=states.tokens)
            assert code_of(raw(client, "Prefetch", [prefetch])) == StatusCode.NOT_FOUND
            assert client.drop_teacher(name) == 0

        other = Model(seed=1)
        with Worker(t.bob, "own", other, version=hers["own"].info.version):
            Student(t.bob).distil(t.bob.teacher("own", TOKENIZER), other, IDS)
            Student(t.alice).distil(hers["own"], MODEL, IDS)

        replace(t.file, TENANTS.replace("lent: [bob]", "lent: [carol]"))
        eventually(t.carol.list_teachers, "the share moves")
        assert [info.name for info in t.bob.list_teachers()] == ["own"]


def test_only_its_owner_feeds_replaces_or_drops_a_shared_teacher(t):
    with Worker(t.alice, "lent", MODEL):
        teacher = t.bob.teacher("lent", TOKENIZER)
        head = t.bob.put_head("copy", **vars(MODEL.head))
        for version in (teacher.info.version, bytes(16)):
            with pytest.raises(lossd.PermissionDenied, match="another tenant's"):
                zeros = [(IDS[0], torch.zeros(7, 32))]
                t.bob.put_teacher("lent", head, TOKENIZER, zeros, version=version)
        with pytest.raises(lossd.PermissionDenied):
            t.bob.drop_teacher("lent")
        Student(t.bob).distil(teacher, MODEL, IDS)


def test_no_bytes_of_an_earlier_caller_reach_a_later_one(tmp_path, backend):
    """All of alice's numbers are NaN, which would spread through whatever read them."""
    loss = lossd.JSD(hard_weight=0.5)
    call = calls.random_call(loss, torch.bfloat16, width=21, ignored=0.5)
    nothing = call | {"labels": torch.full_like(call["labels"], calls.IGNORED)}
    with tenancy(tmp_path, **backend) as t:

        def soil():
            for vocab in (131, 136):
                nan = torch.full((vocab, 29), torch.nan, dtype=torch.bfloat16)
                total, rows = t.alice.accumulator(), torch.full((28, 29), torch.nan).bfloat16()
                with t.alice.put_head("nan", nan, nan[:, 0]) as head:
                    both = dict(hidden=rows, head=head, teacher_hidden=rows, teacher_head=head)
                    t.alice.compute(lossd.JSD(), **both, grad_weight=True)
                    t.alice.compute(lossd.JSD(), **both, accumulator=total)
                    assert total.read().grad_weight.isnan().all()
            wait_until_free(t.alice, "calls", "resident")

        clean = calls.check(EveryRow(t.bob), loss, call)
        soil()
        calls.assert_identical(calls.run(EveryRow(t.bob), loss, call), clean)
        soil()
        assert not any(each.any() for each in results(t.bob, nothing) if each.is_floating_point())

        soil()
        spec = {"ref": {"name": "part", "version": bytes(16)}}
        spec["weight"] = {"dtype": "D_TYPE_FLOAT32", "shape": [136, 14]}
        half = head_pb2.PutHeadRequest(header={"spec": spec}, weight=bytes(68 * 14 * 4))
        assert code_of(raw(t.bob, "PutHead", [half])) == StatusCode.INVALID_ARGUMENT
        half.header.rows.end = 68
        list(raw(t.bob, "PutHead", [half]))
        header = one_row_header(lossd.HeadInfo.from_proto(half.header.spec))
        assert code_of(raw(t.bob, "Compute", [header])) == StatusCode.NOT_FOUND


def results(client, call):
    """Every tensor of a call, and of an accumulator that only it has added to."""
    total = client.accumulator()
    calls.run(client, lossd.JSD(), call, accumulator=total)
    return [*calls.tensors_of(calls.run(EveryRow(client), lossd.JSD(), call)), *total.read()]
