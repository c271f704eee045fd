"""The losses on full distributions, through the Python client and the real server."""

import math

import numpy as np
import pytest
import torch

import lossd
from lossd import distribution
from tests.operators import support
from tests.operators.support import Arena, assert_rounded, assert_scalar, leaves

pytestmark = pytest.mark.both_routes

OBJECTIVES = {"jsd": distribution.JSD, "kl": distribution.KL, "tvd": distribution.TVD}
# Many blocks, on each of four connections.
LARGE = 61, 50_257


def inputs(operator, options, rows, vocab, dtype=torch.float32, device="cpu"):
    make = Arena(device)
    pair = support.distributions(operator, options, *(2 * make.normal(2, rows, vocab)))
    return *(tensor.to(device, dtype) for tensor in pair), make.labels(rows, vocab)


@pytest.mark.parametrize(
    ("operator", "options", "reduction"),
    [
        ("jsd", {"beta": 0.1}, "batchmean"),
        ("kl", {"eps": 1e-3}, "mean"),
        ("kl", {"log_target": True}, "sum"),
        ("tvd", {}, "none"),
    ],
)
def test_a_divergence_matches_float64(client, tensor_device, dtype, operator, options, reduction):
    student, teacher, labels = inputs(operator, options, 6, 1003, dtype, tensor_device)
    out = client.compute_distribution(
        OBJECTIVES[operator](**options, reduction=reduction),
        student.view(2, 3, -1),
        teacher.view(2, 3, -1),
        labels=labels.view(2, 3),
        upstream_scale=4096,
        elements=True,
    )
    (leaf,) = leaves(student)
    live = labels != -100
    elements = support.DIVERGENCES[operator](leaf, teacher.double(), **options) * live[:, None]
    loss = support.reduce_elements(elements, live, reduction)
    (4096 * loss).backward()
    assert (out.grad.dtype, out.grad.device, out.live_rows) == (dtype, student.device, 4)
    assert_scalar(out.loss, loss)
    assert_rounded(out.grad, leaf.grad.view(2, 3, -1))
    assert_rounded(out.elements, elements.view(2, 3, -1))
    assert_rounded(out.per_row["loss"], elements.sum(1).view(2, 3))


def test_a_mean_spans_all_blocks_and_connections(client):
    student, teacher, labels = inputs("jsd", {}, *LARGE)
    out = client.compute_distribution(
        distribution.JSD(), student, teacher.bfloat16(), labels=labels
    )
    (leaf,) = leaves(student)
    elements = support.jsd(leaf, teacher.bfloat16().double())
    loss = support.reduce_elements(elements, labels != -100, "batchmean")
    loss.backward()
    assert_scalar(out.loss, loss)
    assert_rounded(out.grad, leaf.grad)


def test_cross_entropy_weighs_labels_over_all_blocks_and_connections(client):
    logits, _, labels = inputs("jsd", {}, *LARGE)
    labels[-1] = logits[-1].argmax()
    weights = Arena("cpu").random(LARGE[1]).abs()
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 20}
    out = client.compute_distribution(
        distribution.CrossEntropy(**options), logits, labels=labels, class_weights=weights
    )
    (leaf,) = leaves(logits)
    loss, z_loss = support.cross_entropy(leaf, labels, "mean", weights, **options)
    loss.backward()
    assert_scalar(out.loss, loss)
    assert_rounded(out.grad, leaf.grad)
    assert_scalar(out.metrics["z_loss"], z_loss)
    assert out.totals["accuracy"] == (1, 41)
    assert out.per_row["prediction"].equal(torch.where(labels == -100, -1, logits.argmax(1)))


@pytest.mark.parametrize("weighted", [False, True])
def test_calls_add_up_given_a_denominator(client, weighted):
    logits, _, labels = inputs("jsd", {}, 6, 37)
    weights = torch.arange(37.0) if weighted else None

    def loss(rows, denominator=None):
        given = {"labels": labels[rows], "class_weights": weights, "denominator": denominator}
        return client.compute_distribution(distribution.CrossEntropy(), logits[rows], **given).loss

    total = weights[labels[labels >= 0]].sum() if weighted else lossd.Denominators(tokens=4)
    assert_scalar(loss(slice(2), total) + loss(slice(2, 6), total), loss(slice(6)))


def test_numpy_arrays_come_back_as_numpy_arrays_and_nothing_unasked_for_does(client):
    q, p = np.array([[0.5, 0.5]], np.float32), np.array([[1, 0]], np.float16)
    out = client.compute_distribution(distribution.TVD(), q, p)
    assert (out.loss, out.grad.tolist(), out.elements) == (0.5, [[-0.5, 0.5]], None)
    assert isinstance(out.grad, np.ndarray)
    assert client.compute_distribution(distribution.TVD(), q, p, grad=False).grad is None


@pytest.mark.parametrize("rows", [0, 3])
def test_no_live_rows_give_zero(client, rows):
    nan, labels = torch.full((rows, 5), math.nan), torch.full((rows,), -100)
    for objective, teacher in ((distribution.JSD(), nan), (distribution.CrossEntropy(), None)):
        out = client.compute_distribution(objective, nan, teacher, labels=labels)
        assert (out.loss, out.live_rows, out.grad.shape) == (0, 0, (rows, 5))
        assert not out.grad.any()


X, LABELS = torch.zeros(3, 5), torch.tensor([-100, 1, 2])
JSD, CE = distribution.JSD(), distribution.CrossEntropy()


@pytest.mark.parametrize(
    ("positional", "keywords", "message"),
    [
        ((JSD, X, X[:, :4]), {}, r"teacher has shape \(3, 4\), but student has shape \(3, 5\)"),
        ((JSD, X[0], X[0]), {}, r"student has shape \(5,\)"),
        ((JSD, X.double(), X), {}, "student is float64"),
        ((JSD, X), {}, "needs a teacher"),
        ((JSD, X, X), {"labels": LABELS[:2]}, r"labels has shape \(2,\)"),
        ((JSD, X, X), {"class_weights": X[0]}, "no use for class_weights"),
        ((JSD, X, X), {"denominator": -1}, "the denominator for tokens is -1"),
        ((JSD, X, X), {"denominator": lossd.Denominators(sequences=2)}, "sequences does not"),
        ((JSD, X, X), {"grad": False, "upstream_scale": 2}, "upstream_scale has no meaning"),
        ((JSD, X, X), {"label": LABELS}, "no argument label;"),
        ((lossd.JSD(), X, X), {}, "must be one of lossd.distribution's"),
        ((distribution.JSD(beta=2), X, X), {}, "beta is 2"),
        ((distribution.TVD(reduction="avg"), X, X), {}, 'reduction is "avg"'),
        ((distribution.TVD(reduction="sum"), X, X), {"denominator": 2}, "takes: none"),
        ((distribution.KL(log_target=True, eps=0.1), X, X), {}, "eps has no meaning"),
        ((CE, X), {}, "needs labels"),
        ((CE, X, X), {"labels": LABELS}, "no use for a teacher"),
        ((CE, X), {"labels": LABELS, "elements": True}, "no elements"),
        ((CE, X), {"labels": LABELS.float()}, "labels is float32, but must be integers"),
        ((CE, X), {"labels": torch.tensor([-100, 1, 5])}, "labels has 5 in row 2"),
        ((CE, X), {"labels": LABELS, "class_weights": X[0, :4]}, r"class_weights has shape \[4\]"),
    ],
)
def test_what_does_not_fit_is_named(client, positional, keywords, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        client.compute_distribution(*positional, **keywords)
