"""Random calls, and their comparison with the oracle.

A call is a dict of the keywords of Client.compute, with oracle.Head in place of each head.
"""

import contextlib
import dataclasses

import torch

import lossd
from lossd.objectives import Divergence
from tests import bounds, oracle

IGNORED = -100

# One of each loss, with most of its terms switched on.
OBJECTIVES = [
    lossd.JSD(beta=0.3, temperature=1.5, hard_weight=0.25),
    lossd.KL(),
    lossd.KL(reverse=True),
    lossd.TVD(),
    lossd.Cosine(),
    lossd.CrossEntropy(label_smoothing=0.1, z_loss=1e-2),
    lossd.LogProbs(temperature=0.8),
    lossd.DPO(nll_weight=0.5),
    lossd.ORPO(),
    lossd.SimPO(),
    lossd.CPO(),
    lossd.KTO(),
    lossd.GRPO(),
]


def label(value):
    """A test id: an objective with the options that it changes, or a dtype."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if not isinstance(value, lossd.Objective):
        return None
    options = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value)]
    changed = [f"{name}={given}" for name, given, default in options if given != default]
    return ",".join([type(value).__name__, *changed])


def in_turn(cases):
    """Pairs each case with one of the dtypes."""
    return [(case, bounds.DTYPES[i % len(bounds.DTYPES)]) for i, case in enumerate(cases)]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def random_head(vocab, width, dtype, seed=0, spread=2.0, bias=True):
    weight = (noise(vocab, width, seed=seed) * spread / width**0.5).to(dtype)
    return oracle.Head(weight, noise(vocab, seed=seed + 1).to(dtype) / 2 if bias else None)


def random_call(
    objective,
    dtype=torch.float32,
    *,
    shape=(4, 7),
    width=24,
    vocab=131,
    bias=True,
    ignored=0.25,
    seed=0,
):
    """What the objective needs. Every sequence has a live row, and some labels are predicted."""
    seed *= 100
    head = random_head(vocab, width, dtype, seed, bias=bias)
    hidden = noise(*shape, width, seed=seed + 2).to(dtype)
    generator = torch.Generator().manual_seed(seed + 3)
    labels = torch.randint(vocab, shape, generator=generator)
    labels[..., 1:2] = head.logits(hidden[..., 1:2, :]).argmax(-1)
    labels[..., 2:][torch.rand(shape, generator=generator)[..., 2:] < ignored] = IGNORED
    call = {"hidden": hidden, "head": head, "labels": labels}
    if isinstance(objective, Divergence):
        call["teacher_hidden"] = noise(*shape, width + 8, seed=seed + 4).to(dtype)
        call["teacher_head"] = random_head(vocab, width + 8, dtype, seed + 5, bias=bias)
    if isinstance(objective, lossd.DPO | lossd.KTO | lossd.GRPO):
        call |= close_teacher(call, 0.2, seed + 7)
    if isinstance(objective, lossd.KTO):
        call["desirable"] = torch.arange(shape[0]) % 3 != 1
    if isinstance(objective, lossd.GRPO):
        call["advantages"] = noise(shape[0], seed=seed + 8).abs() * (-1) ** torch.arange(shape[0])
        drift = 0.3 * noise(*shape, seed=seed + 9)
        call["old_log_probs"] = log_probs(hidden, head, labels, objective.temperature) + drift
    return call


def close_teacher(call, distance, seed=7):
    """A teacher with the student's head, whose hidden states are that far from the student's."""
    hidden = call["hidden"]
    moved = (hidden + distance * noise(*hidden.shape, seed=seed)).to(hidden.dtype)
    return {"teacher_hidden": moved, "teacher_head": dataclasses.replace(call["head"])}


def log_probs(hidden, head, labels, temperature=1.0):
    objective = lossd.LogProbs(temperature=temperature)
    out = oracle.forward(objective, hidden=hidden, head=head, labels=labels)
    return out.per_row["log_prob"].float()


def without(call, *names):
    return {name: value for name, value in call.items() if name not in names}


def with_precomputed_reference(call, temperature=1.0):
    reference = log_probs(call["teacher_hidden"], call["teacher_head"], call["labels"], temperature)
    return without(call, "teacher_hidden", "teacher_head") | {"reference_log_probs": reference}


def of_logits(student, teacher=None, dtype=torch.float32, rows=1, **inputs):
    """A call whose rows all have these logits: the hidden state is 1, and the head a column."""
    call = {name: torch.tensor(values) for name, values in inputs.items()}
    shape = call["labels"].shape if "labels" in call else (rows,)
    for prefix, logits in (("", student), ("teacher_", teacher)):
        if logits is not None:
            call[f"{prefix}hidden"] = torch.ones(*shape, 1, dtype=dtype)
            call[f"{prefix}head"] = oracle.Head(torch.tensor(logits, dtype=dtype)[:, None])
    return call


@contextlib.contextmanager
def uploaded(client, call):
    """The call with its heads on the server."""
    with contextlib.ExitStack() as stack:
        heads = {
            name: stack.enter_context(client.put_head(name, **vars(call[name])))
            for name in ("head", "teacher_head")
            if name in call
        }
        yield call | heads


def run(client, objective, call, **outputs):
    with uploaded(client, call) as arguments:
        return client.compute(objective, **arguments, **{"grad_weight": True} | outputs)


def check(client, objective, call, **outputs):
    """Holds all that the server returns to the oracle, and returns it."""
    expected = oracle.evaluate(objective, **call)
    if call["hidden"].dtype == torch.float16 and not outputs and "upstream_scale" not in call:
        largest = float(expected.grad_weight.abs().max())
        if 0 < largest < 2**-7:  # Most of it would be subnormal, so scale as a trainer would.
            call = call | {"upstream_scale": 1 / largest}
            expected = oracle.evaluate(objective, **call)
    actual = run(client, objective, call, **outputs)
    bounds.assert_values(actual, expected)
    bounds.assert_gradients(actual, expected, call["hidden"].dtype)
    return actual


def tensors_of(result):
    gradients = [result.grad_input, result.grad_weight, result.grad_bias]
    series = [each[name] for each in (result.per_row, result.per_sequence) for name in sorted(each)]
    return [result.loss, *series, *(each for each in gradients if each is not None)]


def assert_identical(a, b):
    assert a.totals == b.totals
    for ours, theirs in zip(tensors_of(a), tensors_of(b), strict=True):
        assert torch.equal(ours, theirs)
