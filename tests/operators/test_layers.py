import math
import subprocess

import pytest
import torch

from bench.operators.library import call, dyt_workspace
from tests.bounds import assert_within
from tests.operators.support import BOUNDS, GATES, assert_rounded, dyt, leaves, rope


def check_dyt(arena, rows, hidden, *, has_beta=True, parameters=None, in_place=False):
    x, grad_y = arena.put(2 * arena.normal(rows, hidden)), arena.random(rows, hidden)
    given = {"x": x, "alpha": arena.put(torch.tensor([0.7]), parameters)}
    for name in ("gamma", "beta") if has_beta else ("gamma",):
        given[name] = arena.random(hidden, dtype=parameters)
    exact = dict(zip(given, leaves(*given.values()), strict=True))
    expected = dyt(**exact)
    expected.backward(grad_y.double())

    y = arena.empty(rows, hidden)
    call("dyt_forward", **given, y=y)
    assert_rounded(y, expected)
    grads = {f"grad_{name}": arena.empty(*t.shape, dtype=t.dtype) for name, t in given.items()}
    if in_place:
        grads["grad_x"] = grad_y
    workspace = arena.put(dyt_workspace(rows, hidden, arena.device), torch.float32)
    call("dyt_backward", **given, **grads, grad_y=grad_y, workspace=workspace)
    for name, leaf in exact.items():
        # alpha's gradient is one sum of terms of either sign, whose own errors do not cancel.
        floor = 1e-6 * math.sqrt(rows * hidden) if name == "alpha" else 0
        grad = grads[f"grad_{name}"]
        assert_within(grad, leaf.grad, BOUNDS[grad.dtype], name, floor)
    return grads


@pytest.mark.parametrize("shape", [(1, 1), (37, 1003), (300, 264), (33_001, 8)], ids=str)
def test_dyt_and_its_four_gradients_match_float64(arena, shape):
    check_dyt(arena, *shape)


def test_dyt_takes_no_beta_or_float32_parameters_and_works_in_place(arena):
    check_dyt(arena, 130, 520, has_beta=False, in_place=True)
    check_dyt(arena, 130, 520, parameters=torch.float32)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_dyt_of_nothing_has_zero_gradients(plain, shape):
    assert not any(grad.any() for grad in check_dyt(plain, *shape).values())


def check_glu(name, a, b, grad_y, y, grad_a, grad_b):
    exact = leaves(a, b)
    expected = GATES[name](*exact)
    expected.backward(grad_y.double())
    call(f"{name}_forward", a=a, b=b, y=y)
    assert_rounded(y, expected)
    call(f"{name}_backward", a=a, b=b, grad_y=grad_y, grad_a=grad_a, grad_b=grad_b)
    assert_rounded(grad_a, exact[0].grad, "grad_a")
    assert_rounded(grad_b, exact[1].grad, "grad_b")


@pytest.mark.parametrize("name", GATES)
def test_a_gated_unit_and_its_gradients_match_float64(arena, name):
    for shape in ((0, 3), (1, 5), (7, 1003), (3, 17_000)):
        inputs = (arena.put(3 * arena.normal(*shape)) for _ in range(3))
        check_glu(name, *inputs, *(arena.empty(*shape) for _ in range(3)))


@pytest.mark.parametrize("cols", [264, 1003])
@pytest.mark.parametrize("name", GATES)
def test_a_gated_unit_works_in_place_on_the_halves_of_one_projection(arena, name, cols):
    a, b = arena.random(5, 2 * cols).chunk(2, 1)
    check_glu(name, a, b, arena.random(5, cols), arena.empty(5, cols), a, b)


@pytest.mark.parametrize("name", GATES)
def test_a_gate_is_accurate_far_into_both_tails(plain, name):
    for value in (-1e30, -1e4, -5, 0, 100, 1e30):
        a, ones = plain.put(torch.full((1, 19), value)), plain.put(torch.ones(1, 19))
        check_glu(name, a, ones, ones, *(plain.empty(1, 19) for _ in range(3)))


def check_rope(q, k, angles, q_out, k_out, put):
    cos, sin = put(angles.cos()), put(angles.sin())
    for way in ("forward", "backward"):
        exact = leaves(q, k)
        expected = [rope(x, cos, sin) for x in exact]
        if way == "backward":  # q and k serve as the upstream gradients too.
            expected = torch.autograd.grad(expected, exact, [x.detach() for x in exact])
        call(f"rope_{way}", q=q, k=k, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
        assert_rounded(q_out, expected[0], f"q, {way}")
        assert_rounded(k_out, expected[1], f"k, {way}")


@pytest.mark.parametrize("batch", [(), (1,), (3,)], ids=["shared", "one", "each"])
def test_rope_and_its_gradient_match_float64(arena, batch):
    for q_heads, k_heads, half in ((1, 1, 1), (5, 2, 19), (3, 0, 8), (64, 8, 64)):
        q, k = (arena.random(3, 5, heads, 2 * half) for heads in (q_heads, k_heads))
        outputs = arena.empty(*q.shape), arena.empty(*k.shape)
        check_rope(q, k, 3 * arena.normal(*batch, 5, half), *outputs, arena.put)


def test_rope_takes_other_layouts_and_doubled_float32_tables_and_works_in_place(arena):
    def put(table):
        return arena.put(table.repeat(1, 1, 2), torch.float32)

    angles = 3 * arena.normal(2, 5, 16)
    q, k = (arena.random(2, heads, 5, 32).transpose(1, 2) for heads in (4, 2))
    check_rope(q, k, angles, q, k, put)

    projection = arena.random(2, 5, 8, 64)
    before = projection.clone()
    q, k = projection[:, :, :4, :32], projection[:, :, 4:6, :32]  # Half of each head is rotated.
    check_rope(q, k, angles, q, k, put)
    assert projection[:, :, 6:].equal(before[:, :, 6:])
    assert projection[..., 32:].equal(before[..., 32:])


def test_the_example_learns():
    lines = subprocess.run(["operators"], capture_output=True, check=True).stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert losses[0] == pytest.approx(math.log(10), rel=1e-5)  # gamma and beta start at zero.
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 4
