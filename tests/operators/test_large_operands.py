"""Past 2^31 elements, where a 32-bit offset would wrap. Needs about 30 GiB of GPU memory."""

import pytest
import torch

from bench.operators.library import call, dyt_workspace
from tests.bounds import assert_within
from tests.conftest import has_gpu
from tests.operators import support
from tests.operators.support import assert_rounded, assert_scalar, leaves, run_loss

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

ROWS, COLS = 16_400, 131_072
ENDS = (slice(0, 8), slice(ROWS - 24, ROWS))  # The last 16 rows lie past 2^31.
each_width = pytest.mark.parametrize("cols", [COLS, COLS + 1], ids=["even", "odd"])


@pytest.fixture(autouse=True)
def _seed_and_free():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def poisoned(like):
    return torch.full_like(like, torch.nan)


def pieces(rows=ROWS):
    return (slice(first, first + 512) for first in range(0, rows, 512))


def check_divergence(operator, student, teacher, grad, result):
    rows, total = len(student), 0
    for at in pieces(rows):
        (leaf,) = leaves(student[at])
        loss = support.DIVERGENCES[operator](leaf, teacher[at].double()).sum() / rows
        loss.backward()
        assert_rounded(grad[at], leaf.grad)
        total += loss.item()
    assert_scalar(result.loss, total)


def distributions(operator, rows, cols, dtype):
    student, teacher = (random(rows, cols, dtype=dtype).sub_(12) for _ in range(2))
    return student.exp_() if operator == "tvd" else student, (
        teacher if operator == "jsd" else teacher.exp_()
    )


@pytest.mark.parametrize("operator", support.DIVERGENCES)
def test_a_divergence_is_right_in_every_row(operator):
    student, teacher = distributions(operator, ROWS, COLS + 1, torch.bfloat16)
    grad = poisoned(student)
    result = run_loss(operator, student=student, teacher=teacher, grad=grad)
    check_divergence(operator, student, teacher, grad, result)


@pytest.mark.parametrize("operator", ["kl", "tvd"])
def test_float32_needs_no_memory_beyond_the_inputs_and_one_gradient(operator):
    student, teacher = distributions(operator, 16_384, COLS, torch.float32)
    grad = poisoned(student)
    run_loss(operator, student=student[:1], teacher=teacher[:1])  # Loads the kernels.
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(free - (64 << 20), dtype=torch.uint8, device="cuda")
    result = run_loss(operator, student=student, teacher=teacher, grad=grad)
    del ballast
    check_divergence(operator, student, teacher, grad, result)


def test_cross_entropy_is_right_in_every_row():
    logits, labels = random(ROWS, COLS + 1), torch.randint(COLS, (ROWS,), device="cuda")
    grad, total = poisoned(logits), 0
    result = run_loss("cross_entropy", logits=logits, labels=labels, grad=grad, reduction="sum")
    for at in pieces():
        (leaf,) = leaves(logits[at])
        loss, _ = support.cross_entropy(leaf, labels[at], "sum")
        loss.backward()
        assert_rounded(grad[at], leaf.grad)
        total += loss.item()
    assert_scalar(result.loss, total)


@each_width
def test_dyt_is_right_in_every_row(cols):
    x, grad_y = random(ROWS, cols), random(ROWS, cols)
    given = {name: random(cols, dtype=torch.float32) for name in ("gamma", "beta")}
    given["alpha"] = torch.tensor(0.7, device="cuda")
    y, grad_x = poisoned(x), poisoned(x)
    grads = {f"grad_{name}": poisoned(tensor) for name, tensor in given.items()}
    call("dyt_forward", x=x, **given, y=y)
    workspace = dyt_workspace(ROWS, cols, x.device)
    call("dyt_backward", x=x, **given, grad_y=grad_y, grad_x=grad_x, **grads, workspace=workspace)
    exact = dict(zip(given, leaves(*given.values()), strict=True))
    for at in pieces():
        (leaf,) = leaves(x[at])
        expected = support.dyt(leaf, **exact)
        expected.backward(grad_y[at].double())
        assert_rounded(y[at], expected)
        assert_rounded(grad_x[at], leaf.grad)
    assert_rounded(grads["grad_gamma"], exact["gamma"].grad)
    assert_rounded(grads["grad_beta"], exact["beta"].grad)
    assert_within(grads["grad_alpha"], exact["alpha"].grad, 1e-5, floor=1e-6 * x.numel() ** 0.5)


@pytest.mark.parametrize("name", support.GATES)
def test_a_gated_unit_is_right_at_both_ends(name):
    a, b, grad_y = (random(ROWS, COLS + 1) for _ in range(3))
    y, grad_a, grad_b = (poisoned(a) for _ in range(3))
    call(f"{name}_forward", a=a, b=b, y=y)
    call(f"{name}_backward", a=a, b=b, grad_y=grad_y, grad_a=grad_a, grad_b=grad_b)
    assert not any(out.isnan().any() for out in (y, grad_a, grad_b))
    for at in ENDS:
        exact = leaves(a[at], b[at])
        expected = support.GATES[name](*exact)
        expected.backward(grad_y[at].double())
        assert_rounded(y[at], expected)
        assert_rounded(grad_a[at], exact[0].grad)
        assert_rounded(grad_b[at], exact[1].grad)


@pytest.mark.parametrize("head_dim", [128, 130])
def test_rope_is_right_at_both_ends(head_dim):
    q, k = random(ROWS, 32, 32, head_dim), random(ROWS, 32, 2, head_dim)
    angles = random(ROWS, 32, head_dim // 2, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    for way, direction in (("forward", 1), ("backward", -1)):
        q_out, k_out = poisoned(q), poisoned(k)
        call(f"rope_{way}", q=q, k=k, cos=cos, sin=sin, q_out=q_out, k_out=k_out)
        assert not q_out.isnan().any()
        for x, out, at in ((x, out, at) for x, out in ((q, q_out), (k, k_out)) for at in ENDS):
            assert_rounded(out[at], support.rope(x[at].double(), cos[at], direction * sin[at]))
