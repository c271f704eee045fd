"""precision="fast" on few rows: the loss is exact, and the gradients have bounds of their own."""

import pytest
import torch

import lossd
from tests import bounds, calls, oracle

pytestmark = [pytest.mark.both_routes, pytest.mark.usefixtures("fp8")]

FAST = {"precision": "fast"}


def peaked_call(objective, dtype=torch.bfloat16, **sizes):
    """As in a trained model, a few tokens have most of each row's probability."""
    call = calls.random_call(objective, dtype, bias=False, **{"width": 32, "vocab": 1003} | sizes)
    for name in call.keys() & {"head", "teacher_head"}:
        call[name] = oracle.Head(call[name].weight * 2)
    return calls.without(call, "old_log_probs")


def check(client, objective, call, bound=bounds.FAST_BOUND):
    actual = calls.run(client, objective, call, grad_weight_dtype="float32", **FAST)
    expected = oracle.evaluate(objective, **call)
    bounds.assert_values(actual, expected)
    bounds.assert_within(actual.grad_input, expected.grad_input, bound, "grad_input")
    bounds.assert_within(actual.grad_weight, expected.grad_weight, bound, "grad_weight")
    return actual


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(calls.OBJECTIVES), ids=calls.label)
def test_every_loss(client, objective, dtype):
    flat = isinstance(objective, lossd.Cosine)  # Its G is a difference of logits.
    check(
        client,
        objective,
        peaked_call(objective, dtype),
        bounds.FLAT_BOUND if flat else bounds.FAST_BOUND,
    )


@pytest.mark.parametrize(
    ("rows", "vocab", "width"), [(3, 2, 16), (17, 129, 144), (300, 20_001, 48)]
)
def test_awkward_sizes(client, rows, vocab, width):
    call = peaked_call(lossd.JSD(), shape=(1, rows), vocab=vocab, width=width)
    check(client, lossd.JSD(), call)


@pytest.mark.parametrize("common_direction", [0, 1])
@pytest.mark.parametrize("vocab", [1000, 1100, 50_000])
def test_flat_rows_stay_within_their_bound(client, vocab, common_direction):
    """Around 1024 columns every entry is close to the threshold; at 50,000 none is large."""
    call = calls.random_call(lossd.KL(), torch.bfloat16, bias=False, width=64, vocab=vocab)
    for name in ("head", "teacher_head"):
        call[name] = oracle.Head(call[name].weight / 20)
    shift = common_direction * calls.noise(64, seed=9).bfloat16() / 80
    call["head"] = oracle.Head(call["head"].weight + shift)
    check(client, lossd.KL(), call, bounds.FLAT_BOUND * (1 + common_direction) ** 0.5)


def test_a_few_large_weights_keep_their_size(client):
    """A GPU guesses the head's range from a sample of its rows, which has none of these."""
    call = calls.random_call(lossd.KL(), torch.bfloat16, bias=False, width=64, vocab=50_000)
    for name in ("head", "teacher_head"):
        call[name] = oracle.Head(call[name].weight / 20)
    call["hidden"][..., 0] = 0
    call["head"].weight[1:41, 0] = 100 * call["head"].weight.float().std()
    check(client, lossd.KL(), call, bounds.FLAT_BOUND)


def test_softcap_and_the_entropys_gradient(client):
    call = peaked_call(lossd.LogProbs())
    call["head"] = oracle.Head(call["head"].weight, logit_scale=1.5, softcap=30.0)
    check(client, lossd.LogProbs(), call | {"entropy_weights": calls.noise(4, 7)})


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.DPO()], ids=calls.label)
def test_over_many_chunks_and_passes(cramped_client, objective):
    check(cramped_client, objective, peaked_call(objective, shape=(4, 30), vocab=131))


def test_it_does_round_but_not_the_loss_and_it_repeats(client):
    call = peaked_call(lossd.JSD(), torch.float32)
    exact, fast, again = (
        calls.run(client, lossd.JSD(), call, precision=p) for p in ("exact", "fast", "fast")
    )
    assert torch.equal(exact.loss, fast.loss)
    assert (fast.grad_input - exact.grad_input).norm() > 1e-4 * exact.grad_input.norm()
    calls.assert_identical(fast, again)


@pytest.mark.served
def test_fast_and_exact_calls_share_an_accumulator(client):
    call = peaked_call(lossd.JSD())
    accumulator = client.accumulator()
    with calls.uploaded(client, call) as arguments:
        for precision in ("fast", "exact", "fast", "fast"):
            client.compute(lossd.JSD(), **arguments, accumulator=accumulator, precision=precision)
        total = accumulator.read("float32").grad_weight
    bounds.assert_within(
        total, 4 * oracle.evaluate(lossd.JSD(), **call).grad_weight, bounds.FAST_BOUND
    )


def test_a_teacher_equal_to_the_student_gives_zeros(client):
    call = peaked_call(lossd.JSD())
    result = calls.run(client, lossd.JSD(), call | calls.close_teacher(call, 0), **FAST)
    assert result.loss == 0 and not result.grad_input.any() and not result.grad_weight.any()


def test_nan_reaches_its_own_row_and_the_head(client):
    call = peaked_call(lossd.JSD(), ignored=0)
    call["hidden"][1, 2, 0] = torch.nan
    result = calls.run(client, lossd.JSD(), call, **FAST)
    assert result.grad_input.isnan().any(-1).nonzero().tolist() == [[1, 2]]
    assert result.grad_weight.isnan().any()


@pytest.mark.parametrize(
    ("sizes", "precision", "message"),
    [
        ({"width": 24, "bias": False}, "fast", "multiple of 16, but it is 24"),
        ({"width": 32}, "fast", "no grad_bias"),
        ({"width": 32}, "fp8", '"fp8", but must be "exact" or "fast"'),
    ],
)
def test_what_it_cannot_honour_is_refused(client, sizes, precision, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        calls.run(client, lossd.JSD(), calls.random_call(lossd.JSD(), **sizes), precision=precision)
