"""Which gradients a call returns, their range, and what NaN does to them."""

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.bounds import DTYPES
from tests.calls import IGNORED, OBJECTIVES, check, label, noise, random_call

pytestmark = pytest.mark.both_routes

GRADIENTS = ("grad_input", "grad_weight", "grad_bias")
MAIN = [OBJECTIVES[0], lossd.CrossEntropy(), lossd.DPO()]


@pytest.fixture(params=["client", "cramped_client"])
def either_client(request, backend, route):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_only_what_is_asked_for_comes_back(either_client, objective, dtype):
    call = random_call(objective, dtype)
    expected = oracle.evaluate(objective, **call)
    with calls.uploaded(either_client, call) as arguments:
        for wanted in (None, *GRADIENTS):
            outputs = {name: name == wanted for name in GRADIENTS}
            out = either_client.compute(objective, **arguments, **outputs)
            bounds.assert_loss(out.loss, expected.loss)
            assert {name: getattr(out, name) is not None for name in GRADIENTS} == outputs
            if wanted:
                bounds.assert_gradient(getattr(out, wanted), getattr(expected, wanted), dtype)
            else:
                bounds.assert_values(out, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("wanted", DTYPES, ids=label)
def test_gradients_come_in_the_dtype_asked_for(client, dtype, wanted):
    call = random_call(MAIN[0], dtype)
    out = calls.run(client, MAIN[0], call, grad_input_dtype=wanted, grad_weight_dtype=wanted)
    assert {getattr(out, name).dtype for name in GRADIENTS} == {wanted}
    coarser = wanted if dtype == torch.float32 else dtype
    bounds.assert_gradients(out, oracle.evaluate(MAIN[0], **call), coarser)


@pytest.mark.parametrize("objective", MAIN, ids=label)
@pytest.mark.parametrize("denominator", [1e9, 1e-7])
def test_fp16_gradients_far_outside_its_range(either_client, objective, denominator):
    call = random_call(objective, torch.float16) | {"denominator": denominator}
    check(either_client, objective, call | {"upstream_scale": denominator})
    wide = {"grad_input_dtype": torch.float32, "grad_weight_dtype": torch.float32}
    check(either_client, objective, call, **wide)


def test_fp16_keeps_the_gradient_of_rows_that_are_almost_certain(client):
    call = calls.of_logits([20.0, 0.0, 1.0], dtype=torch.float16, labels=[0, 0])
    out = calls.run(client, lossd.CrossEntropy(), call | {"upstream_scale": 2.0**24})
    expected = oracle.evaluate(lossd.CrossEntropy(), **call, upstream_scale=2.0**24)
    bounds.assert_gradients(out, expected, torch.float16)


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
@pytest.mark.served
def test_a_late_upstream_gradient(either_client, objective, dtype):
    call = random_call(objective, dtype, shape=(4, 12), vocab=601)
    rows = None if objective.on_sequences else noise(4, 12)
    with calls.uploaded(either_client, call) as arguments:
        late = either_client.forward(objective, **arguments, grad_weight=True).backward(-96.0, rows)
    expected = oracle.evaluate(objective, **call, upstream_scale=-96.0, row_weights=rows)
    bounds.assert_gradient(late.grad_weight, expected.grad_weight, dtype)
    bounds.assert_gradient(late.grad_bias, expected.grad_bias, dtype)


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_the_same_call_gives_the_same_bits(client, objective, dtype):
    call = random_call(objective, dtype, shape=(4, 20), vocab=9001)
    first = calls.run(client, objective, call)
    calls.run(client, objective, random_call(objective, seed=1))  # Leaves the workspace different.
    calls.assert_identical(first, calls.run(client, objective, call))


@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_nan_in_ignored_rows_touches_nothing(client, objective, dtype):
    call = random_call(objective, dtype)
    clean = calls.run(client, objective, call)
    for name in call.keys() & {"hidden", "teacher_hidden", "old_log_probs"}:
        call[name][call["labels"] == IGNORED] = torch.nan
    calls.assert_identical(clean, calls.run(client, objective, call))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("objective", "dtype"), calls.in_turn(OBJECTIVES), ids=label)
def test_nan_in_a_live_row_reaches_that_call_and_no_other(client, objective, dtype, poison):
    call = random_call(objective, dtype)
    before = calls.run(client, objective, call)
    hidden = call["hidden"].clone()
    hidden[0, 0, 0] = poison
    out = calls.run(client, objective, call | {"hidden": hidden})
    assert not out.loss.isfinite()
    assert not out.grad_input[0, 0].isfinite().all()
    assert not out.grad_weight.isfinite().all()
    assert torch.equal(out.grad_input[1], before.grad_input[1])
    calls.assert_identical(before, calls.run(client, objective, call))


@pytest.mark.parametrize(
    "objective", [each for each in OBJECTIVES if "teacher_head" in random_call(each)], ids=label
)
def test_nan_from_the_teacher_reaches_the_loss(client, objective):
    call = random_call(objective)
    call["teacher_hidden"][0, 0, 0] = torch.nan
    assert calls.run(client, objective, call).loss.isnan()
