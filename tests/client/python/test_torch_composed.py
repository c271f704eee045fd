"""The modules that are put together from lossd's primitives, against float64 and Liger-Kernel."""

import math

import pytest
import torch

import lossd
import lossd.torch
from lossd.torch import ISCorrection, _picked, soft_labels
from tests import bounds

pytestmark = pytest.mark.both_routes

# With fewer rows, the roundings of a few of them would decide the error.
BATCH, LENGTH, WIDTH, VOCAB, TOP = 3, 45, 32, 101, 6
CORRECTIONS = [
    None,
    ISCorrection(high=1.3, outside="clamp"),
    ISCorrection(0.7, 1.5),
    ISCorrection(0.8, 1.2, sign="ppo"),
]


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(_picked, "_CHUNK_ROWS", 8)
    monkeypatch.setattr(soft_labels, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(soft_labels, "_LEAST_CHUNK_ROWS", 8)


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def drawn(dtype):
    """Hidden states, a weight, a nearby teacher's log-probabilities, and labels."""
    hidden = normal(BATCH, LENGTH, WIDTH, seed=0).to(dtype)
    weight = (normal(VOCAB, WIDTH, seed=1) / 2).to(dtype)
    near = hidden.float() @ weight.float().T + normal(BATCH, LENGTH, VOCAB, seed=2) / 3
    labels = (near + normal(BATCH, LENGTH, VOCAB, seed=3)).argmax(-1)
    labels[0, :2] = labels[2, -3:] = -100
    return hidden, weight, near.log_softmax(-1), labels


def soft_case(dtype):
    hidden, weight, log_p, labels = drawn(dtype)
    target = log_p.exp().where(log_p > -6, 0)  # So its rows add up to less than 1.
    return (hidden.flatten(0, 1), weight), (target.flatten(0, 1), labels.flatten())


def soft_oracle(hidden, weight, target, labels, reduction="batchmean", temperature=1.0, eps=1e-10):
    log_q, live = (hidden @ weight.T / temperature).log_softmax(-1), labels != -100
    total = (target * (target.clamp(min=eps).log() - log_q))[live].sum()
    return total / {"sum": 1, "batchmean": live.sum(), "mean": live.sum() * VOCAB}[reduction]


def mixed_case(dtype):
    hidden, weight, log_p, labels = drawn(dtype)
    return ((hidden @ weight.T).flatten(0, 1),), (log_p.flatten(0, 1).to(dtype), labels.flatten())


def mixed_oracle(student, teacher, labels):
    distance = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
    hard = torch.nn.functional.cross_entropy(student, labels, reduction="none")
    return hard, distance * (labels != -100)


def sampled_case(dtype):
    hidden, weight, log_p, labels = drawn(dtype)
    ids, top = labels.clamp(min=0), log_p.topk(TOP)
    own = log_p.gather(-1, ids[..., None])[..., 0]
    others = (ids, (labels >= 0).long(), torch.tensor([1.0, -2.0, 0.5]), own)
    return (hidden, weight), (*others, top.indices, top.values)


def sampled_oracle(
    hidden,
    weight,
    ids,
    mask,
    gains,
    own,
    top_ids,
    top,
    *,
    score_center=True,
    correction=None,
    temperature=1.0,
):
    """Over the whole vocabulary, with the sampler's rest spread out."""
    log_p = (hidden @ weight.T / temperature).log_softmax(-1)
    p, gains = log_p.detach().exp(), gains[:, None, None]

    def weight_of(ratio):
        if correction is None:
            return torch.ones_like(ratio)
        low, high = torch.tensor(correction.low), torch.tensor(correction.high)
        within = (ratio >= low) & (ratio <= high)
        if correction.sign == "ppo":
            within = torch.where(gains >= 0, ratio <= high, (ratio >= low) & (ratio <= 3))
        return ratio.where(within, ratio.clamp(low, high) * (correction.outside == "clamp"))

    rest = (1 - top.exp().sum(-1, True)) / (1 - p.gather(-1, top_ids).sum(-1, True))
    q = (rest * p).scatter(-1, top_ids, top.exp())
    chosen = log_p.gather(-1, ids[..., None])
    own_weight = weight_of((chosen.detach() - own[..., None]).exp())
    score = own_weight * chosen - score_center * (q * weight_of(p / q) * log_p).sum(-1, True)
    series = {
        "entropy": -(p * p.log()).sum(-1, True),
        "kl_head": (q * (q / p).log()).sum(-1, True),
        "frac_masked": (own_weight == 0).double(),
    }
    return (-gains * score)[mask == 1].mean(), {n: it[mask == 1].mean() for n, it in series.items()}


KL, MIXED, SAMPLED = "FusedLinearKLDivLoss", "FusedCETVDLoss", "FusedLinearScoreCenteringLoss"
MODULES = {
    KL: (soft_case, soft_oracle),
    MIXED: (mixed_case, mixed_oracle),
    SAMPLED: (sampled_case, sampled_oracle),
}
CASES = [
    (KL, {}),
    (KL, {"reduction": "mean", "temperature": 2.0}),
    (KL, {"reduction": "sum", "eps": 1e-2}),
    (MIXED, {}),
    *((SAMPLED, {"correction": each}) for each in CORRECTIONS),
    (SAMPLED, {"score_center": False, "temperature": 1.1, "correction": CORRECTIONS[1]}),
]


def outcome(function, trained, others, device="cpu", wide=False):
    """Its outputs, and the gradients of a weighted sum of them."""

    def placed(it):
        return it.detach().to(device, torch.float64 if wide and it.is_floating_point() else None)

    leaves = [placed(each).requires_grad_() for each in trained]
    outputs = torch.utils._pytree.tree_leaves(function(*leaves, *map(placed, others)))
    weighted = [
        (it * (1 + normal(*it.shape, seed=number).abs().to(it))).sum()
        for number, it in enumerate(outputs)
        if it.requires_grad
    ]
    return outputs, torch.autograd.grad(256 * sum(weighted), leaves)


def assert_alike(actual, expected, dtype):
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert ours.dtype == torch.float32
        bounds.assert_loss(ours, theirs)
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        assert ours.dtype == dtype
        bounds.assert_gradient(ours, theirs, dtype)


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_results_and_gradients_match_float64(backend, client, name, options, dtype):
    case, oracle = MODULES[name]
    module = getattr(lossd.torch, name)(**options, client=client)
    expected = outcome(lambda *given: oracle(*given, **options), *case(dtype), wide=True)
    assert_alike(outcome(module, *case(dtype), backend["device"]), expected, dtype)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_they_match_liger_kernels(tensor_device, name, options):
    if tensor_device.type == "cpu":
        pytest.skip("Liger's are Triton kernels, which need a GPU")
    ligers = pytest.importorskip("liger_kernel.transformers")
    ours, theirs = getattr(lossd.torch, name), getattr(ligers, f"Liger{name}")
    case = MODULES[name][0](torch.float32)
    found = (outcome(it(**options), *case, tensor_device) for it in (ours, theirs))
    assert_alike(*found, torch.float32)


@pytest.mark.parametrize("name", MODULES)
def test_they_compile_whole(tensor_device, name, monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    module, case = getattr(lossd.torch, name)(), MODULES[name][0](torch.float32)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_alike(*(outcome(it, *case, tensor_device) for it in (compiled, module)), torch.float32)


def test_a_mask_of_symbolic_size_fits_advantages_of_a_fixed_one(monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    torch.compiler.reset()
    trained, others = sampled_case(torch.float32)
    for axis in (0, 1):
        torch._dynamo.maybe_mark_dynamic(others[1], axis)
    module = getattr(lossd.torch, SAMPLED)()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*trained, *others)[0], module(*trained, *others)[0])


@pytest.mark.parametrize("name", MODULES)
def test_an_ignored_row_is_never_read(client, name):
    trained, others = MODULES[name][0](torch.float32)
    ignored = drawn(torch.float32)[3] == -100

    def spoiled(tensor):
        rows = ignored if name == SAMPLED else ignored.flatten()
        if tensor.is_floating_point() and tensor.shape[: rows.ndim] == rows.shape:
            return tensor.clone().index_put_((rows,), torch.tensor(math.nan))
        return tensor

    module = getattr(lossd.torch, name)(client=client)
    actual = outcome(module, map(spoiled, trained), map(spoiled, others))
    assert_alike(actual, outcome(module, trained, others), torch.float32)


def test_soft_labels_keep_the_bound_when_a_heads_rows_have_much_in_common(backend, client):
    (hidden, weight), others = soft_case(torch.float32)
    trained = (hidden.bfloat16(), (weight + 15 * normal(WIDTH, seed=4)).bfloat16())
    actual = outcome(
        lossd.torch.FusedLinearKLDivLoss(client=client), trained, others, backend["device"]
    )
    assert_alike(actual, outcome(soft_oracle, trained, others, wide=True), torch.bfloat16)


def test_score_centering_takes_a_bias_and_a_count(client):
    (hidden, weight), others = sampled_case(torch.float32)
    module = lossd.torch.FusedLinearScoreCenteringLoss(client=client)

    def ours(hidden, weight, bias, *others):
        return module(hidden, weight, *others, bias, 2 * others[1].sum())[0] * 2

    def plain(hidden, weight, bias, *others):
        with_one = torch.nn.functional.pad(hidden, (0, 1), value=1)
        return sampled_oracle(with_one, torch.cat([weight, bias[:, None]], 1), *others)[0]

    trained = (hidden, weight, normal(VOCAB, seed=5) / 4)
    assert_alike(
        outcome(ours, trained, others), outcome(plain, trained, others, wide=True), torch.float32
    )


@pytest.mark.parametrize(
    ("name", "options", "place", "change", "message"),
    [
        (KL, {"reduction": "none"}, 0, torch.clone, "reduction is 'none'"),
        (KL, {"temperature": 0}, 0, torch.clone, "temperature is 0"),
        (KL, {}, 0, lambda it: it[:, 1:], "target"),
        (KL, {}, 1, lambda it: it[1:], "shift_labels"),
        (MIXED, {}, 0, lambda it: it[:, 1:], "teacher"),
        (SAMPLED, {}, 2, lambda it: it[1:], "advantages"),
        (SAMPLED, {}, 4, lambda it: it + VOCAB, "a token id is"),
    ],
)
def test_bad_input_is_refused_by_name(client, name, options, place, change, message):
    trained, others = MODULES[name][0](torch.float32)
    others = [change(it) if number == place else it for number, it in enumerate(others)]
    with pytest.raises(lossd.InvalidArgument, match=message):
        getattr(lossd.torch, name)(**options, client=client)(*trained, *others)
