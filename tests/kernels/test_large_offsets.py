"""Tensors of more than 2^31 elements, which 32-bit offsets would wrap around in."""

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.conftest import has_gpu

VOCAB = 2**18 + 8
BOUNDS = {"exact": bounds.GRADIENT_BOUNDS[torch.bfloat16], "fast": bounds.FLAT_BOUND}


@pytest.fixture(scope="module")
def roomy_client(backend):
    if backend["device"] != "cuda" or not has_gpu():
        pytest.skip("needs a GPU")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs a GPU with 48 GiB free")
    with (
        lossd.local_server(**backend, workspace="22GiB", chunk_rows=8448) as address,
        lossd.Client(address) as client,
    ):
        yield client
    torch.cuda.empty_cache()


@pytest.fixture(params=BOUNDS)
def precision(request):
    if request.param == "fast":
        request.getfixturevalue("fp8")
    return request.param


def on_gpu(*shape, scale=1.0, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(*shape, generator=generator, device="cuda", dtype=torch.bfloat16).mul_(scale)


@pytest.mark.parametrize("objective", [lossd.JSD(), lossd.CrossEntropy()], ids=calls.label)
def test_rows_times_vocabulary(roomy_client, objective, precision):
    rows, width = 8448, 16
    assert rows * VOCAB > 2**31
    per_row = {"hidden": on_gpu(rows, width), "labels": torch.arange(rows, device="cuda") * 31}
    heads = {"head": oracle.Head(on_gpu(VOCAB, width, scale=0.5, seed=1))}
    if isinstance(objective, lossd.JSD):
        per_row["teacher_hidden"] = on_gpu(rows, width, seed=2)
        heads["teacher_head"] = oracle.Head(on_gpu(VOCAB, width, scale=0.5, seed=3))
    out = calls.run(roomy_client, objective, per_row | heads, precision=precision)

    loss, grad_weight = 0, 0
    for part in torch.arange(rows, device="cuda").split(256):
        inputs = {name: values[part] for name, values in per_row.items()}
        expected = oracle.evaluate(objective, **inputs, **heads, denominator=rows)
        bounds.assert_loss(out.per_row["loss"][part], expected.per_row["loss"])
        bounds.assert_within(out.grad_input[part], expected.grad_input, BOUNDS[precision])
        loss, grad_weight = loss + expected.loss.item(), grad_weight + expected.grad_weight
    bounds.assert_loss(out.loss, loss)
    bounds.assert_within(out.grad_weight, grad_weight, BOUNDS[precision])


def test_vocabulary_times_hidden(roomy_client, backend, precision):
    """The head is 64 copies of a narrow one, side by side, so that the oracle can stay small."""
    if backend.get("portable_kernels"):
        pytest.skip("no row kernel reads the head, so one GPU back end covers both")
    narrow, copies = 136, 64
    assert VOCAB * narrow * copies > 2**31
    weight, hidden = on_gpu(VOCAB, narrow, scale=0.25), on_gpu(16, narrow, seed=1)
    labels = VOCAB - 1 - torch.arange(16, device="cuda") * 16000
    wide = {
        "hidden": hidden.repeat(1, copies) / copies,
        "head": oracle.Head(weight.repeat(1, copies)),
    }
    out = calls.run(
        roomy_client, lossd.CrossEntropy(), wide | {"labels": labels}, precision=precision
    )

    expected = oracle.evaluate(
        lossd.CrossEntropy(), hidden=hidden, head=oracle.Head(weight), labels=labels
    )
    bounds.assert_loss(out.loss, expected.loss)
    bounds.assert_within(out.grad_input, expected.grad_input.repeat(1, copies), BOUNDS[precision])
    for part in out.grad_weight.split(narrow, 1):
        bounds.assert_within(part, expected.grad_weight / copies, BOUNDS[precision])
