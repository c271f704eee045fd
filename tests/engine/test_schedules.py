"""Every way that a workspace can make a call go gives gradients within the bounds."""

import dataclasses

import pytest
import torch

import lossd
from lossd.engine._fused import FusedLoss
from lossd.torch import HeadAccumulator, fused_loss, token_divergence, token_logprobs
from tests import bounds, calls, oracle
from tests.calls import OBJECTIVES, label, noise, random_call
from tests.client.python.torch_calls import assert_grads, keywords, leaves, trainable

KEEP, EARLY, BY_ROWS, BY_COLUMNS = range(4)
WORKSPACES = [kib << 10 for kib in (52, 96, 160, 2048)]
# In too little room for all of G, the first goes by columns and the second through a sum.
WIDE = {"shape": (4, 40), "vocab": 601, "width": 24}
TALL = {"shape": (4, 100), "vocab": 301, "width": 24}


@pytest.fixture(params=[WIDE, TALL], ids=["wide", "tall"])
def sizes(request):
    return request.param


@pytest.fixture
def taken(monkeypatch):
    """The routes of the forward passes so far."""
    routes, forward = set(), FusedLoss.forward

    def record(self, *arguments):
        routes.add(self.schedule[0])
        return forward(self, *arguments)

    monkeypatch.setattr(FusedLoss, "forward", record)
    return routes


def gentle(objective):
    """Keeps long sequences' sums off the flat ends of their losses."""
    summed = objective.on_sequences and not isinstance(objective, lossd.GRPO)
    return dataclasses.replace(objective, beta=0.02) if summed else objective


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=label)
@pytest.mark.parametrize("objective", list(map(gentle, OBJECTIVES)), ids=label)
def test_every_loss_under_a_late_upstream_gradient(engine, device, taken, sizes, objective, dtype):
    given = random_call(objective, dtype, **sizes, bias=dtype != torch.bfloat16)
    scale = -300 if dtype == torch.float16 else 1 / 3
    expected = oracle.evaluate(objective, **given, upstream_scale=scale)
    for workspace in WORKSPACES:
        call = trainable(given, device)
        loss, details = fused_loss(objective, **keywords(call), client=engine(workspace))
        (loss * scale).backward()
        bounds.assert_values(details, expected)
        assert_grads(call, expected)
    through_a_sum = BY_ROWS if objective.on_sequences else EARLY
    assert {KEEP, BY_COLUMNS if sizes is WIDE else through_a_sum} <= taken


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1)], ids=str)
@pytest.mark.parametrize(
    ("objective", "dtype"),
    calls.in_turn([OBJECTIVES[0], lossd.CrossEntropy(), gentle(lossd.DPO())]),
    ids=label,
)
def test_some_gradients_alone(engine, device, sizes, objective, dtype, frozen):
    given = random_call(objective, dtype, **sizes)
    expected = oracle.evaluate(objective, **given, upstream_scale=256)
    for workspace in WORKSPACES:
        call = trainable(given, device)
        for index in frozen:
            leaves(call)[index].requires_grad_(False)
        (fused_loss(objective, **keywords(call), client=engine(workspace)).loss * 256).backward()
        assert_grads(call, expected)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=label)
@pytest.mark.parametrize("objective", [lossd.LogProbs(), lossd.JSD()], ids=label)
def test_each_rows_own_upstream_gradient_twice(engine, device, sizes, objective, dtype, entropy):
    given = random_call(objective, dtype, **sizes, bias=False)
    upstream = [noise(*sizes["shape"], seed=seed) for seed in range(1 + entropy)]
    weights = dict(zip(("row_weights", "entropy_weights"), upstream, strict=False))
    summed = {} if objective == lossd.LogProbs() else {"denominator": 1}
    expected = oracle.evaluate(objective, **given, **weights, **summed)
    for workspace in WORKSPACES:
        call = trainable(given, device)
        function = token_divergence if summed else token_logprobs
        out = function(**keywords(call), client=engine(workspace))
        total = sum((a * b.to(device)).sum() for a, b in zip(out, upstream, strict=False))
        first = torch.autograd.grad(total, leaves(call), retain_graph=True)
        total.backward()
        assert_grads(call, expected)
        assert all(torch.equal(a, b.grad) for a, b in zip(first, leaves(call), strict=True))


@pytest.mark.parametrize("objective", [lossd.JSD(), gentle(lossd.DPO())], ids=label)
def test_an_accumulator_sums_in_float32(engine, device, sizes, objective):
    """In bf16, a sum of this many equal parts would be off by several percent."""
    given = random_call(objective, torch.bfloat16, **sizes)
    expected = oracle.evaluate(objective, **given)
    for workspace, parts in zip(WORKSPACES, (3, 3, 3, 300), strict=True):
        call = trainable(given, device)
        call["hidden"].requires_grad_(False)
        with HeadAccumulator(call["head"].weight, call["head"].bias) as summed:
            for _ in range(parts):
                loss = fused_loss(objective, **keywords(call), client=engine(workspace)).loss
                (loss / parts).backward()
            assert call["head"].weight.grad is None
            summed.flush()
        assert_grads(call, expected)


def test_an_accumulator_takes_only_its_own_steps_gradients(engine, device):
    call = trainable(random_call(lossd.JSD()), device)
    head = call["head"]

    def loss():
        return fused_loss(lossd.JSD(), **keywords(call), client=engine()).loss

    with HeadAccumulator(head.weight, head.bias) as summed:
        torch.autograd.grad(loss(), call["hidden"])
        summed.flush()
        assert head.weight.grad is None
        loss().backward()
        late = loss()
        summed.discard()
        with pytest.raises(lossd.FailedPrecondition, match="too late"):
            late.backward()
        call["hidden"].grad = None
        loss().backward()
        summed.flush()
    assert_grads(call, oracle.evaluate(lossd.JSD(), **call))


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=label)
def test_rows_with_two_labels_wherever_a_chunk_ends(engine, device, sizes, dtype):
    given = random_call(lossd.ORPO(), dtype, **sizes)
    given["nll_labels"] = (given["labels"] + 1).where(noise(*sizes["shape"]) < 1, -100) % sizes[
        "vocab"
    ]
    expected = oracle.evaluate(lossd.ORPO(), **given, upstream_scale=64)
    for workspace in (60 << 10, *WORKSPACES[1:]):  # Twice the rows need a little more.
        call = trainable(given, device)
        (fused_loss(lossd.ORPO(), **keywords(call), client=engine(workspace)).loss * 64).backward()
        assert_grads(call, expected)


def test_a_cut_vocabulary_leaves_zeros(engine, device, sizes):
    given = random_call(lossd.KL(), torch.bfloat16, **sizes) | {"cut_vocab": True}
    given["head"] = calls.random_head(sizes["vocab"] + 19, 24, torch.bfloat16)
    expected = oracle.evaluate(lossd.KL(), **given)
    for workspace in WORKSPACES:
        call = trainable(given, device)
        fused_loss(lossd.KL(), **keywords(call), client=engine(workspace)).loss.backward()
        assert_grads(call, expected)


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize("objective", [lossd.CrossEntropy(), gentle(lossd.DPO())], ids=label)
def test_fast_precision(engine, device, objective):
    given = random_call(objective, torch.bfloat16, shape=(4, 40), vocab=601, width=32, bias=False)
    expected = oracle.evaluate(objective, **given)
    for workspace in (256 << 10, 400 << 10, None):
        call = trainable(given, device)
        out = fused_loss(objective, **keywords(call), precision="fast", client=engine(workspace))
        out.loss.backward()
        for leaf, wanted in zip(
            leaves(call), (expected.grad_input, expected.grad_weight), strict=True
        ):
            bounds.assert_within(leaf.grad, wanted, bounds.FAST_BOUND)


def test_a_workspace_that_is_too_small_names_one_that_is_not(engine, device):
    arguments = keywords(trainable(random_call(lossd.JSD(), **WIDE), device))
    with pytest.raises(lossd.ResourceExhausted, match="workspace of 1000 bytes") as caught:
        fused_loss(lossd.JSD(), **arguments, client=engine(1000))
    enough = engine(int(str(caught.value).split()[-1]))
    assert fused_loss(lossd.JSD(), **arguments, client=enough).loss > 0
