"""Teachers that give states from before their final norm, or only their top k; shared heads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lossd
from tests import bounds, calls, formulas, oracle
from tests.e2e.harness import Proxy, eventually
from tests.e2e.teachers import Model, Student, tokens

pytestmark = pytest.mark.both_routes

KL = lossd.KL()
TOP_K_LOSSES = [
    lossd.JSD(beta=0.3, temperature=1.5, hard_weight=0.25),
    KL,
    lossd.KL(reverse=True, temperature=0.7),
    lossd.TVD(),
]


def random_norm(kind, width=32):
    options = {"alpha": 0.4} if kind == "dyt" else {"eps": 0.1}
    bias = None if kind == "rms" else calls.noise(width, seed=21) / 4
    return lossd.Norm(kind, (1 + calls.noise(width, seed=20) / 4).bfloat16(), bias, **options)


def normed(norm, hidden):
    """In float64, and then rounded once, as head.proto says."""
    x, g = hidden.double(), norm.weight.double() + (norm.kind == "gemma_rms")
    if norm.kind == "dyt":
        y = torch.tanh(norm.alpha * x)
    else:
        x = x - x.mean(-1, keepdim=True) if norm.kind == "layer" else x
        y = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return (g * y + (0 if norm.bias is None else norm.bias.double())).to(hidden.dtype)


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=calls.label)
@pytest.mark.parametrize("kind", ["rms", "gemma_rms", "layer", "dyt"])
def test_a_head_applies_its_final_norm(client, route, kind, dtype):
    call, norm = calls.random_call(KL, dtype), random_norm(kind)
    before = 3 * call["teacher_hidden"] + 1
    expected = oracle.evaluate(KL, **call | {"teacher_hidden": normed(norm, before)})
    with client.put_head("normed", **vars(call.pop("teacher_head")), norm=norm) as head:
        if route == "server":
            assert client.get_head("normed").info == head.info and head.info.norm == kind
        actual = calls.run(client, KL, call | {"teacher_hidden": before}, teacher_head=head)
    bounds.assert_values(actual, expected)
    bounds.assert_gradients(actual, expected, dtype)


@pytest.mark.served
def test_precomputed_states_may_be_from_before_the_norm(cramped_client):
    client, model, norm, ids = cramped_client, Model(), random_norm("layer"), tokens()
    head = client.put_head("normed", **vars(model.head), norm=norm)
    teacher = client.put_teacher("raw", head, None, [(row, model.states(row)) for row in ids])
    before = model.states
    model.states = lambda row: normed(norm, before(row))
    Student(client).distil(teacher, model, ids)
    assert client.drop_teacher("raw") == client.drop_head("normed") == 1


@pytest.mark.served
def test_no_gradient_passes_a_norm_and_a_norm_is_part_of_the_version(client):
    loss, norm = lossd.CrossEntropy(), random_norm("rms", 24)
    call = calls.random_call(loss)
    expected = oracle.evaluate(loss, **call | {"hidden": normed(norm, call["hidden"])})
    local = vars(call.pop("head"))
    head = client.put_head("normed", **local, norm=norm)
    bounds.assert_values(client.compute(loss, **call, head=head, grad_input=False), expected)
    with pytest.raises(lossd.InvalidArgument, match="norm"):
        client.compute(loss, **call, head=head)

    g = norm.weight
    others = [("rms", g, None, 0.2), ("layer", g, None, 0.1), ("rms", -g, None, 0.1)]
    for other in [None, norm, *(lossd.Norm(*each) for each in [*others, ("rms", g, g, 0.1)])]:
        client.put_head("normed", **local, norm=other)
    mistakes = {"kind is 'RMS'": ("RMS", g), "hidden size is 24": ("rms", g[1:]), "eps": ("rms", g)}
    for words, wrong in mistakes.items():
        with pytest.raises(lossd.InvalidArgument, match=words):
            client.put_head("normed", **local, norm=lossd.Norm(*wrong))
    assert client.drop_head("normed") == 6


def top_k_call(objective, k, dtype=torch.float32):
    call = calls.random_call(objective, dtype)
    logits = call.pop("teacher_head").logits(call.pop("teacher_hidden"))
    top = (logits / objective.temperature).log_softmax(-1).topk(k)
    return call | {"teacher_top_ids": top.indices, "teacher_top_log_probs": top.values.float()}


def check_top_k(client, o, call):
    """Against the loss between two distributions over k + 1 classes."""
    leaves = [call["hidden"], call["head"].weight, call["head"].bias]
    hidden, weight, bias = leaves = [each.double().requires_grad_() for each in leaves]
    live = call["labels"] != calls.IGNORED
    ids, given = call["teacher_top_ids"][live], call["teacher_top_log_probs"][live].double()
    z = oracle.Head(weight, bias).logits(hidden[live])
    log_q = (z / o.temperature).log_softmax(1)
    in_top = (ids[:, :, None] == torch.arange(z.shape[1])).any(1)
    rest = log_q.masked_fill(in_top, oracle.MASKED_LOGIT).logsumexp(1, keepdim=True)
    top = log_q.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, oracle.MASKED_LOGIT)
    given = given.masked_fill(ids < 0, oracle.MASKED_LOGIT)
    tail = (1 - given.exp().sum(1, keepdim=True)).clamp(min=2**-24).log()
    soft = formulas.distance(o, torch.cat([top, rest], 1), torch.cat([given, tail], 1))
    hard = -formulas.pick(z.log_softmax(1), call["labels"][live])
    expected = oracle.Expected((o.soft_weight * soft + o.hard_weight * hard).mean())
    expected.grad_input, expected.grad_weight, expected.grad_bias = torch.autograd.grad(
        expected.loss, leaves
    )
    actual = calls.run(client, o, call)
    bounds.assert_loss(actual.loss, expected.loss)
    bounds.assert_loss(actual.per_row["divergence"][live], soft)
    bounds.assert_gradients(actual, expected, call["hidden"].dtype)


@pytest.mark.parametrize("k", [1, 20])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(TOP_K_LOSSES), ids=calls.label)
def test_beyond_the_top_k_all_tokens_are_one_class(client, objective, dtype, k):
    check_top_k(client, objective, top_k_call(objective, k, dtype))


@pytest.mark.parametrize("objective", TOP_K_LOSSES, ids=calls.label)
def test_rows_may_be_short_leave_no_tail_or_be_ignored(cramped_client, objective):
    call = top_k_call(objective, 5)
    ids, log_probs = call["teacher_top_ids"], call["teacher_top_log_probs"]
    ids[0, :, 1::2], log_probs[0, :, 1::2] = -1, 0
    log_probs[1, :, 0], log_probs[1, :, 1:] = 0, -40
    ignored = call["labels"] == calls.IGNORED
    ids[ignored], log_probs[ignored] = 10**6, torch.nan
    check_top_k(cramped_client, objective, call | {"teacher_top_ids": ids.int()})


@pytest.mark.parametrize("objective", TOP_K_LOSSES, ids=calls.label)
def test_a_top_k_of_the_whole_vocabulary_gives_the_exact_loss(client, objective):
    expected = oracle.evaluate(objective, **calls.random_call(objective))
    actual = calls.run(client, objective, top_k_call(objective, 131))
    bounds.assert_values(actual, expected)
    bounds.assert_gradients(actual, expected, torch.float32)


def test_a_top_k_that_is_no_distribution_is_refused(client):
    call = top_k_call(KL, 5)
    ids, log_probs = call["teacher_top_ids"], call["teacher_top_log_probs"]
    mistakes = {
        "twice": {"teacher_top_ids": ids[..., [0, 1, 2, 3, 0]]},
        "not logits": {"teacher_top_log_probs": log_probs + 5},
        r"in \[0, 131\)": {"teacher_top_ids": ids + 131},
        "must be integers": {"teacher_top_ids": log_probs},
        "together": {"teacher_top_ids": None},
        "but both|same shape": {"teacher_top_ids": ids[..., 1:]},
        "one entry for each row": {"teacher_top_ids": ids[:, 1:]},
        "one of the three": calls.random_call(KL),
    }
    for words, wrong in mistakes.items():
        with pytest.raises(lossd.InvalidArgument, match=words):
            calls.run(client, KL, call | wrong)
    with pytest.raises(lossd.InvalidArgument, match="cosine needs all"):
        calls.run(client, lossd.Cosine(), call)


@pytest.mark.served
def test_clients_that_put_one_head_at_once_send_it_once(client):
    weight, reported = calls.noise(2200, 1024), []
    together = threading.Barrier(4)

    def put(_):
        with lossd.Client(proxy.address) as rank:
            together.wait()
            head = rank.put_head("shared", weight, keep=True, progress=reported.append)
            assert head.info in rank.list_heads()

    with Proxy(client.address) as proxy, ThreadPoolExecutor(4) as threads:
        list(threads.map(put, range(4)))
    assert sum(reported) == weight.nbytes
    assert sum(tally["up"] for tally in proxy.carried) < 1.02 * weight.nbytes
    assert client.drop_head("shared") == 1


def test_keep_reaches_a_head_that_is_there_and_others_can_get_it(start):
    _, client = start(lease="1s")
    call = calls.random_call(lossd.CrossEntropy())
    expected = oracle.evaluate(lossd.CrossEntropy(), **call)
    local = vars(call.pop("head"))
    for name, keep in [("kept", False), ("kept", True), ("brief", False)]:
        client.put_head(name, **local, keep=keep)
    brief = client.get_head("brief")
    eventually(lambda: "brief" not in [head.name for head in client.list_heads()], "it expires")
    kept = client.get_head("kept")
    bounds.assert_values(client.compute(lossd.CrossEntropy(), **call, head=kept), expected)
    with pytest.raises(lossd.NotFound, match='lost the head "brief"'):
        client.compute(lossd.CrossEntropy(), **call, head=brief)

    client.put_head("kept", np.ones((2, 2), np.float32), keep=True)
    with pytest.raises(lossd.FailedPrecondition, match=kept.info.version.hex()):
        client.get_head("kept")
    assert client.get_head("kept", kept.info.version).info == kept.info
