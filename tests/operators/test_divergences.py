import math

import pytest
import torch

from tests.operators.support import (
    DIVERGENCES,
    Arena,
    assert_rounded,
    assert_scalar,
    distributions,
    leaves,
    reduce_elements,
    run_loss,
)

MEASURES = [
    *(("jsd", {"beta": beta}) for beta in (0, 0.1, 0.5, 0.9, 1)),
    ("kl", {}),
    ("kl", {"eps": 1e-3}),
    ("kl", {"log_target": True}),
    ("tvd", {}),
]
each_measure = pytest.mark.parametrize(("operator", "options"), MEASURES, ids=str)


def inputs(arena, operator, options, rows, vocab):
    logits = (2 * arena.normal(rows, vocab) for _ in range(2))
    return [arena.put(values) for values in distributions(operator, options, *logits)]


def check(operator, options, student, teacher, grad, labels, reduction="batchmean", scale=1024.0):
    upstream = torch.tensor(scale, device=grad.device)  # As a loss scale, for float16.
    live = torch.ones(len(student), dtype=torch.bool) if labels is None else labels != -100
    (leaf,) = leaves(student)
    elements = DIVERGENCES[operator](leaf, teacher.double(), **options)
    loss = reduce_elements(elements, live, reduction)
    (scale * loss).backward()

    given = {"student": student, "teacher": teacher, "labels": labels, "reduction": reduction}
    alone = run_loss(operator, **given, **options)
    result = run_loss(operator, **given, grad=grad, upstream=upstream, **options)
    assert_scalar(result.loss, loss)
    assert_scalar(alone.loss, loss)
    assert_scalar(result.row_losses, elements.sum(1) * live.to(grad.device), "each row's loss")
    assert result.live_rows == live.sum()
    assert_rounded(grad, leaf.grad)


@each_measure
def test_loss_and_gradient_match_float64(arena, operator, options):
    for rows, vocab in ((4, 7), (5, 1003), (2, 20_008)):
        student, teacher = inputs(arena, operator, options, rows, vocab)
        check(operator, options, student, teacher, arena.empty(rows, vocab), arena.labels(rows, 2))


def test_every_length_of_head_and_tail_is_scored(tensor_device, dtype):
    arena = Arena(tensor_device, dtype)
    for vocab in range(1, 27):  # Rows of an odd length start at every alignment.
        student, teacher = arena.random(9, vocab), arena.random(9, vocab)
        check("tvd", {}, student, teacher, arena.empty(9, vocab), None)
    arena.check()


@pytest.mark.parametrize("reduction", ["none", "sum", "batchmean", "mean"])
@pytest.mark.parametrize("operator", DIVERGENCES)
def test_each_reduction_divides_as_defined(plain, operator, reduction):
    student, teacher = inputs(plain, operator, {}, 5, 37)
    for labels in (None, plain.labels(5, 2)):
        check(operator, {}, student, teacher, plain.empty(5, 37), labels, reduction)


@pytest.mark.parametrize("shape", [(5,), (5, 1003)], ids=["rows", "elements"])
@pytest.mark.parametrize("operator", DIVERGENCES)
def test_unreduced_terms_take_their_own_upstream_gradients(arena, operator, shape):
    student, teacher = inputs(arena, operator, {}, 5, 1003)
    labels, upstream = arena.labels(5, 2), arena.put(99 * arena.normal(*shape), torch.float32)
    out = {"grad": arena.empty(5, 1003), "elements": arena.empty(5, 1003, dtype=torch.float32)}
    given = {"student": student, "teacher": teacher, "labels": labels, "upstream": upstream}
    run_loss(operator, reduction="none", **given, **out)
    (leaf,) = leaves(student)
    elements = DIVERGENCES[operator](leaf, teacher.double()) * (labels != -100)[:, None]
    (elements * upstream.reshape(5, -1)).sum().backward()
    assert_rounded(out["elements"], elements)
    assert_rounded(out["grad"], leaf.grad)


def test_tensors_may_differ_in_dtype_and_alignment(plain):
    log_q, log_p = distributions("jsd", {}, plain.normal(3, 1003), plain.normal(3, 1003))
    student = plain.put(log_q, torch.bfloat16)
    for layout in ({"dtype": torch.float32}, {"dtype": torch.bfloat16, "offset": 3}):
        check("jsd", {}, student, plain.put(log_p, **layout), plain.empty(3, 1003), None)
    teacher = plain.put(log_p, torch.bfloat16)
    for layout in ({}, {"dtype": torch.float16}, {"dtype": torch.bfloat16, "offset": 5}):
        check("jsd", {}, student, teacher, plain.empty(3, 1003, **layout), None)


def test_the_gradient_may_overwrite_the_student(arena):
    student, teacher = inputs(arena, "jsd", {}, 3, 5003)
    check("jsd", {}, student, teacher, student, None)


def test_the_parts_of_a_batch_add_up_given_its_denominator(plain):
    student, teacher = inputs(plain, "jsd", {}, 4, 37)
    whole, parts = plain.empty(4, 37), plain.empty(4, 37)
    loss = run_loss("jsd", student=student, teacher=teacher, grad=whole).loss
    losses = [
        run_loss("jsd", student=student[at], teacher=teacher[at], grad=parts[at], denominator=4)
        for at in (slice(0, 1), slice(1, 4))
    ]
    assert_scalar(sum(part.loss for part in losses), loss)
    assert_rounded(parts, whole)


@each_measure
def test_tokens_of_probability_zero_on_both_sides_change_nothing(plain, operator, options):
    logits = plain.normal(2, 3, 41)
    logits[..., ::2] = -math.inf
    student, teacher = (plain.put(x) for x in distributions(operator, options, *logits))
    grad = plain.empty(3, 41)
    result = run_loss(operator, student=student, teacher=teacher, grad=grad, **options)
    (leaf,) = leaves(student[:, 1::2])
    loss = DIVERGENCES[operator](leaf, teacher[:, 1::2].double(), **options).sum() / 3
    loss.backward()
    assert_scalar(result.loss, loss)
    assert_rounded(grad[:, 1::2], leaf.grad)
    assert not grad[:, ::2].any()


@pytest.mark.parametrize(
    ("operator", "options", "q", "p", "loss", "gradient"),
    [
        ("jsd", {"beta": 0.5}, 1, 0, math.log(2) / 2, math.log(2) / 2),
        ("jsd", {"beta": 0.5}, 0, 1, math.log(2) / 2, 0),
        ("jsd", {"beta": 0.9}, 1, 0, 0.1 * math.log(10), 0.1 * math.log(10)),
        ("jsd", {"beta": 0.9}, 0, 1, -0.9 * math.log(0.9), 0),
        ("jsd", {"beta": 0.5}, math.exp(-120), math.exp(-120), 0, 0),
        ("jsd", {"beta": 0}, 1, 0, 0, 0),
        ("jsd", {"beta": 0}, 0, 1, math.inf, -1),
        ("jsd", {"beta": 1}, 0, 1, 0, 0),
        ("kl", {"eps": 0}, 1, 0, 0, 0),
        ("kl", {"log_target": True}, 1, 0, 0, 0),
        ("tvd", {}, 0.25, 0.25, 0, 0),
    ],
)
def test_zeros_and_ties_give_the_limit(plain, operator, options, q, p, loss, gradient):
    q, p = (torch.full((1, 19), x, dtype=torch.float64) for x in (q, p))
    student = plain.put(q if operator == "tvd" else q.log())
    teacher = plain.put(p.log() if operator == "jsd" or "log_target" in options else p)
    grad = plain.empty(1, 19)
    result = run_loss(operator, student=student, teacher=teacher, grad=grad, **options)
    assert result.loss == pytest.approx(19 * loss, rel=1e-5, abs=0)
    assert grad[0].tolist() == pytest.approx([gradient] * 19, rel=1e-5, abs=0)


def test_jsd_stays_accurate_when_the_student_is_close_to_the_teacher(plain):
    logits = 3 * plain.normal(2, 5003)
    near = logits + 0.02 * plain.normal(2, 5003)
    student, teacher = (plain.put(x) for x in distributions("jsd", {}, near, logits))
    check("jsd", {}, student, teacher, plain.empty(2, 5003), None)


@each_measure
@pytest.mark.parametrize("side", [0, 1], ids=["student", "teacher"])
def test_nan_shows_in_a_live_row_and_not_in_an_ignored_one(plain, operator, options, side):
    pair = inputs(plain, operator, options, 3, 19)
    pair[side][1:, 3] = math.nan
    grad, labels = plain.empty(3, 19), plain.labels(3, 2)
    result = run_loss(
        operator, student=pair[0], teacher=pair[1], labels=labels, grad=grad, **options
    )
    assert result.row_losses.isnan().tolist() == [False, False, True]
    assert grad[0].isfinite().all() and not grad[1].any()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("operator", DIVERGENCES)
def test_no_live_rows_give_zero(plain, operator, rows):
    student, teacher, grad = (plain.empty(rows, 19) for _ in range(3))
    labels = torch.full((rows,), 7, device=plain.device)
    given = {"student": student, "teacher": teacher, "labels": labels, "ignore_index": 7}
    result = run_loss(operator, **given, grad=grad, reduction="mean")
    assert (result.loss, result.live_rows) == (0, 0) and not grad.any()


@pytest.mark.parametrize("operator", ["kl", "tvd"])
def test_a_divergence_of_logits_matches_float64(arena, operator):
    for vocab in (7, 1003, 20_008):
        student, teacher = (2 * arena.normal(5, vocab) for _ in range(2))
        student[0, 3] = teacher[0, 3] = 30  # Nearly all the mass, so that 1 - q must not cancel.
        teacher[0, 4] = 18
        student, teacher = (
            arena.put(student),
            arena.put(teacher if operator == "tvd" else teacher.softmax(-1)),
        )
        (leaf,), labels = leaves(student), arena.labels(5, 2)
        upstream = 1024 + 100 * torch.arange(5.0, device=arena.device)
        if operator == "tvd":
            terms = DIVERGENCES["tvd"](leaf.softmax(-1), teacher.double().softmax(-1))
        else:
            terms = DIVERGENCES["kl"](leaf.log_softmax(-1), teacher.double())
        rows = terms.sum(1) * (labels != -100)
        rows.backward(upstream.double())
        given = {"student": student, "teacher": teacher, "labels": labels, "reduction": "none"}
        grad = arena.empty(5, vocab)
        result = run_loss(operator, **given, logits=True, grad=grad, upstream=upstream)
        assert_scalar(result.row_losses, rows)
        assert_rounded(grad, leaf.grad)
        if operator == "kl" and arena.dtype == torch.float32:
            assert_rounded(grad[0], leaf.grad[0])
    arena.check()
