"""Inputs on which fused losses are known to have gone wrong."""

import math

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.bounds import DTYPES
from tests.calls import IGNORED, OBJECTIVES, check, label, of_logits, random_call, run

pytestmark = pytest.mark.both_routes

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=label)
each_objective = pytest.mark.parametrize("objective", OBJECTIVES, ids=label)


@each_dtype
def test_the_mixture_does_not_underflow(client, dtype):
    out = run(client, lossd.JSD(), of_logits([0, -120], [0, -120], dtype))
    assert out.loss == 0
    assert not out.grad_input.any()
    assert not out.grad_weight.any()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_widely_spread_bf16_logits_are_not_rounded(client, beta):
    call = random_call(lossd.JSD(), torch.bfloat16, shape=(96,), width=64, vocab=2003)
    call["head"] = calls.random_head(2003, 64, torch.bfloat16, spread=10.0, bias=False)
    check(client, lossd.JSD(beta=beta), call | calls.close_teacher(call, 0.01))


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.CrossEntropy()], ids=label)
def test_a_sum_over_512_chunks_does_not_stall(row_by_row_client, objective):
    one = random_call(objective, torch.bfloat16, shape=(1,)) | {"denominator": 1}
    rows = one.keys() & {"hidden", "teacher_hidden", "labels"}
    many = one | {name: one[name].repeat_interleave(512, 0) for name in rows}
    single, out = (run(row_by_row_client, objective, call) for call in (one, many))
    bounds.assert_gradient(out.grad_weight, 512 * single.grad_weight.double(), torch.bfloat16)
    bounds.assert_gradients(out, oracle.evaluate(objective, **many), torch.bfloat16)


def test_one_is_subtracted_before_the_probability_is_rounded(client):
    call = of_logits([6.9, 0], dtype=torch.bfloat16, labels=[0])
    out = check(client, lossd.CrossEntropy(), call)
    assert out.grad_weight[0].item() == pytest.approx(-1e-3, rel=0.01)


@pytest.mark.parametrize(
    "objective", [lossd.CrossEntropy(reduction="none"), lossd.JSD()], ids=label
)
@pytest.mark.served
def test_each_row_has_its_own_upstream_gradient(client, objective):
    call, upstream = random_call(objective, shape=(2,)), torch.tensor([0.0, 1.0])
    early = check(client, objective, call | {"row_weights": upstream})
    assert not early.grad_input[0].any()
    with calls.uploaded(client, call) as arguments:
        late = client.forward(objective, **arguments, grad_weight=True).backward(1.0, upstream)
    expected = oracle.evaluate(objective, **call, row_weights=upstream)
    bounds.assert_gradient(late.grad_weight, expected.grad_weight, torch.float32)


@each_objective
def test_every_label_ignored(client, objective):
    call = random_call(objective)
    call["labels"][:] = IGNORED
    out = check(client, objective, call)
    assert out.loss == 0
    assert out.live_rows == 0
    assert not any(each.any() for each in (out.grad_input, out.grad_weight, out.grad_bias))
    assert set(out.metrics.values()) == {0}


@pytest.mark.parametrize("objective", [o for o in OBJECTIVES if not o.on_sequences], ids=label)
def test_the_mask_moves_with_the_chunk(row_by_row_client, objective):
    call = random_call(objective, shape=(2,)) | {"labels": torch.tensor([0, IGNORED])}
    first = {name: call[name][:1] for name in call.keys() & {"hidden", "teacher_hidden", "labels"}}
    both, alone = (run(row_by_row_client, objective, each) for each in (call, call | first))
    assert both.loss == alone.loss
    assert torch.equal(both.grad_weight, alone.grad_weight)
    assert torch.equal(both.grad_input, torch.cat([alone.grad_input, torch.zeros(1, 24)]))


def test_beta_weights_the_teacher_and_its_ends_are_kl(client):
    q, p = (0.5, 0.5), (0.9, 0.1)
    call = of_logits([math.log(each) for each in q], [math.log(each) for each in p])

    def kl(a, b):
        return sum(x * math.log(x / y) for x, y in zip(a, b, strict=True))

    m = (0.54, 0.46)
    for beta, expected in {0: kl(p, q), 0.1: 0.1 * kl(p, m) + 0.9 * kl(q, m), 1: kl(q, p)}.items():
        bounds.assert_loss(run(client, lossd.JSD(beta=beta), call).loss, expected)


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.CrossEntropy()], ids=label)
def test_calls_of_one_and_three_rows_add_up(client, objective):
    call = random_call(objective, shape=(4,), ignored=0)
    rows = call.keys() & {"hidden", "teacher_hidden", "labels"}
    a, b = (
        run(client, objective, call | {name: call[name][part] for name in rows}, denominator=4)
        for part in (slice(0, 1), slice(1, 4))
    )
    whole = oracle.evaluate(objective, **call)
    bounds.assert_loss(a.loss + b.loss, whole.loss)
    bounds.assert_gradient(a.grad_weight + b.grad_weight, whole.grad_weight, torch.float32)


@pytest.mark.parametrize("name", ["old_log_probs", "reference_log_probs"])
@pytest.mark.parametrize("gap", [-200.0, 200.0])
def test_grpo_does_not_look_at_a_masked_place(client, name, gap):
    call = of_logits([1.0, 0.0], labels=[[0, IGNORED]], advantages=[-1.0])
    near, far = (call | {name: torch.tensor([[-0.4, value]])} for value in (0.0, gap))
    calls.assert_identical(check(client, lossd.GRPO(), far), run(client, lossd.GRPO(), near))


@each_dtype
def test_orpo_on_a_certain_sequence(client, dtype):
    out = run(client, lossd.ORPO(), of_logits([30, 0], dtype=dtype, labels=[[0], [1]]))
    assert all(each.isfinite().all() for each in calls.tensors_of(out))
    assert 0 <= out.loss < 1e-6


def test_ktos_sums_by_class_do_not_depend_on_chunks(client, cramped_client, row_by_row_client):
    call = random_call(lossd.KTO(), shape=(7, 2))
    for each in (client, cramped_client, row_by_row_client):
        totals = check(each, lossd.KTO(), call).totals
        assert (totals["desirable_reward"][1], totals["undesirable_reward"][1]) == (5, 2)


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.Cosine()], ids=label)
def test_vocabularies_that_differ_are_refused_or_cut(client, objective):
    call = of_logits([-10.0, -9.0], [0.0, 1.5, 30.0])
    with pytest.raises(lossd.InvalidArgument, match=r"\b2\b.*\b3\b.*cut_vocab"):
        run(client, objective, call)
    expected = oracle.evaluate(objective, **of_logits([-10.0, -9.0], [0.0, 1.5]))
    bounds.assert_loss(run(client, objective, call, cut_vocab=True).loss, expected.loss)


@each_dtype
def test_padding_lanes_stay_out_of_a_capped_softmax(client, dtype):
    call = of_logits([0, 0, 0], dtype=dtype, labels=[0])
    call["head"].softcap = 1.0
    assert run(client, lossd.CrossEntropy(), call).loss == pytest.approx(math.log(3), rel=1e-6)


@pytest.mark.parametrize("bad", [131, -1])
@each_objective
def test_a_label_out_of_range_names_its_row(client, objective, bad):
    call = random_call(objective)
    call["labels"][2, 3] = bad
    with pytest.raises(lossd.InvalidArgument, match=rf"{bad} in row 17\b.*131"):
        run(client, objective, call)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", [lossd.DPO, lossd.ORPO, lossd.SimPO, lossd.CPO])
def test_an_odd_number_of_paired_sequences(client, kind, count):
    with pytest.raises(lossd.InvalidArgument, match=rf"even number.*\b{count}\b"):
        run(client, kind(), random_call(kind(), shape=(count, 4)))


def test_frozen_hidden_states_still_train_the_head(client):
    call = random_call(lossd.CrossEntropy())
    out = run(client, lossd.CrossEntropy(), call, grad_input=False)
    expected = oracle.evaluate(lossd.CrossEntropy(), **call)
    assert out.grad_input is None
    bounds.assert_gradient(out.grad_weight, expected.grad_weight, torch.float32)


def test_a_new_row_count_on_every_call(client):
    for rows in range(1, 20):
        check(client, lossd.JSD(), random_call(lossd.JSD(), torch.bfloat16, shape=(rows,)))


def test_cispo_does_not_cap_tokens_that_are_on_policy(client):
    call = calls.without(random_call(lossd.GRPO()), "old_log_probs")
    out = check(client, lossd.GRPO(loss_type="cispo"), call)
    calls.assert_identical(out, run(client, lossd.GRPO(loss_type="cispo", epsilon_high=5), call))
    assert out.metrics["clip_ratio"] == 0


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.KL(), lossd.KL(reverse=True)], ids=label)
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_near_its_teacher_a_gradient_is_as_good_as_float32_logits_allow(client, objective, gap):
    call = of_logits([2, 0.01, 0], [2, 0.01 + gap, 0])
    actual, expected = run(client, objective, call), oracle.evaluate(objective, **call)
    bound, floor = bounds.GRADIENT_BOUNDS[torch.float32], 2 * bounds.LOGIT_FLOOR
    bounds.assert_within(actual.grad_weight, expected.grad_weight, bound, floor=floor)
