import math

import pytest
import torch

from tests.operators.support import (
    Arena,
    assert_rounded,
    assert_scalar,
    cross_entropy,
    leaves,
    run_loss,
)

OPTIONS = {
    "plain": {},
    "capped": {"softcap": 5.0, "z_loss": 0.01},
    "smoothed": {"label_smoothing": 0.1},
    "all": {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.2, "class_weights": True},
}


def check(arena, logits, labels, grad, reduction="mean", **options):
    rows, vocab = logits.shape
    if options.get("class_weights"):
        options["class_weights"] = arena.put(arena.normal(vocab).abs(), torch.float32)
    shape = (rows,) if reduction == "none" else ()
    upstream = arena.put(1000 + 500 * arena.normal(*shape), torch.float32)
    (leaf,) = leaves(logits)
    loss, z_loss = cross_entropy(leaf, labels, reduction, **options)
    (loss * upstream).sum().backward()
    predictions = torch.where(labels == -100, -1, leaf.argmax(1))

    given = {"logits": logits, "labels": labels, "reduction": reduction, **options}
    alone = run_loss("cross_entropy", **given)
    result = run_loss("cross_entropy", **given, grad=grad, upstream=upstream)
    assert_scalar(result.loss, loss.sum())
    assert_scalar(alone.loss, loss.sum())
    assert_scalar(result.z_loss, z_loss.sum(), "z-loss")
    assert_rounded(grad, leaf.grad)
    assert result.predictions.tolist() == predictions.tolist()
    assert result.correct_rows == (predictions == labels).sum()
    if reduction == "none":
        assert_scalar(result.row_losses, loss, "each row's loss")
        assert_scalar(result.row_z_losses, z_loss, "each row's z-loss")


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_loss_and_gradient_match_float64(arena, options):
    # The longest rows do not fit a block's shared memory.
    for rows, vocab in ((4, 3), (9, 1003), (1, 131_075)):
        logits, labels = arena.put(2 * arena.normal(rows, vocab)), arena.labels(rows, vocab)
        check(arena, logits, labels, arena.empty(rows, vocab), **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_reduction_divides_as_defined(plain, options, reduction):
    logits, labels = plain.random(7, 37), plain.labels(7, 37)
    labels[0] = logits[0].argmax()
    check(plain, logits, labels, plain.empty(7, 37), reduction, **options)


def test_every_column_can_be_the_label(tensor_device, dtype):
    arena = Arena(tensor_device, dtype)
    for vocab in (2, 8, 9, 27):
        labels = torch.arange(vocab, device=tensor_device)
        check(arena, arena.random(vocab, vocab), labels, arena.empty(vocab, vocab))
    arena.check()


def test_the_gradient_may_overwrite_the_logits_or_be_laid_out_otherwise(arena):
    logits, labels = arena.random(3, 70_001), arena.labels(3, 70_001)
    for grad in (arena.empty(3, 70_001, offset=3), arena.empty(3, 70_001, dtype=torch.float32)):
        check(arena, logits, labels, grad)
    check(arena, logits, labels, logits, label_smoothing=0.1)


def test_the_parts_of_a_batch_add_up_given_its_denominators(plain):
    logits, labels, weights = plain.random(6, 37), plain.labels(6, 37), plain.random(37).abs()
    options = {"class_weights": weights, "z_loss": 0.1}
    whole, parts = plain.empty(6, 37), plain.empty(6, 37)
    loss = run_loss("cross_entropy", logits=logits, labels=labels, grad=whole, **options).loss
    options |= {"denominator": 4, "label_weight": weights[labels[labels >= 0]].sum().item()}
    losses = [
        run_loss("cross_entropy", logits=logits[at], labels=labels[at], grad=parts[at], **options)
        for at in (slice(0, 2), slice(2, 6))
    ]
    assert_scalar(sum(part.loss for part in losses), loss)
    assert_rounded(parts, whole)


def test_a_confident_row_keeps_its_small_loss_and_gradient(plain, dtype):
    logits = plain.put(torch.tensor([[6.9, 0], [0, 14]]), dtype)
    check(plain, logits, torch.tensor([0, 1], device=plain.device), plain.empty(2, 2), "none")


def test_the_lowest_index_wins_a_tie(plain):
    logits = plain.put(torch.zeros(3, 40_003))
    logits[1, [39_000, 17, 40_002]] = logits[2, [40_002, 40_001]] = 1
    labels = torch.zeros(3, dtype=torch.int64, device=plain.device)
    result = run_loss("cross_entropy", logits=logits, labels=labels, softcap=1)
    assert result.predictions.tolist() == [0, 17, 40_001]
    assert result.row_losses[0].item() == pytest.approx(math.log(40_003))


def test_masked_tokens_take_no_part(plain):
    logits, labels = plain.random(4, 41), 2 * plain.labels(4, 20).clamp(min=0) + 1
    logits[:, ::2] = -math.inf
    check(plain, logits, labels, plain.empty(4, 41), z_loss=0.01)

    weights = plain.put((torch.arange(41) % 2).float())
    grad, options = plain.empty(4, 41), {"label_smoothing": 0.1, "class_weights": weights}
    loss = run_loss("cross_entropy", logits=logits, labels=labels, grad=grad, **options).loss
    assert_scalar(loss, cross_entropy(logits.double().clamp(min=-1e4), labels, **options)[0])
    assert grad.isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_shows_in_a_live_row_and_not_in_an_ignored_one(plain, bad):
    logits, grad = plain.random(3, 19), plain.empty(3, 19)
    logits[1:, 3] = bad
    result = run_loss("cross_entropy", logits=logits, labels=plain.labels(3, 19), grad=grad)
    assert result.row_losses.isfinite().tolist() == [True, True, False]
    assert grad.isfinite().all(1).tolist() == [True, True, False] and not grad[1].any()


@pytest.mark.parametrize("rows", [0, 3])
def test_no_live_rows_give_zero(plain, rows):
    grad, labels = plain.empty(rows, 19), torch.full((rows,), -100, device=plain.device)
    given = {"logits": plain.empty(rows, 19), "labels": labels, "class_weights": plain.random(19)}
    result = run_loss("cross_entropy", **given, grad=grad, z_loss=0.1)
    assert (result.loss, result.z_loss, result.live_rows) == (0, 0, 0) and not grad.any()


@pytest.mark.parametrize("label", [19, -1, 2**32])
def test_a_label_out_of_range_is_named_or_if_unchecked_gives_nan(plain, label):
    grad, labels = plain.put(torch.ones(2, 19)), torch.tensor([3, label], device=plain.device)
    given = {"logits": plain.random(2, 19), "labels": labels, "class_weights": plain.random(19)}
    with pytest.raises(ValueError, match=rf"{label} in row 1, but .* in \[0, 19\)"):
        run_loss("cross_entropy", **given, grad=grad)
    assert (grad == 1).all()
    assert math.isnan(run_loss("cross_entropy", **given, grad=grad, check_labels=False).loss)
    assert grad[0].isfinite().all() and grad[1].isnan().all()
