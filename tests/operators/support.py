"""The definitions in float64, and tensors laid out awkwardly. Shares no code with the operators."""

import math
from types import SimpleNamespace

import torch

from bench.operators.library import call, loss_outputs
from tests.bounds import assert_within

# One rounding, and for float32 the hardware's exp and log.
BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}
DTYPES = list(BOUNDS)
GUARD = 12345.0


def assert_rounded(actual, expected, what=""):
    assert_within(actual, expected, BOUNDS[actual.dtype], what)


def assert_scalar(actual, expected, what="loss"):
    assert_within(actual, expected, 2e-5, what)


class Arena:
    """Makes tensors that start `offset` elements past an aligned address and have `padding` between
    rows, in memory that check() finds untouched around them."""

    def __init__(self, device, dtype=torch.float32, offset=0, padding=0):
        self.device, self.dtype, self.offset, self.padding = device, dtype, offset, padding
        self.generator = torch.Generator().manual_seed(0)
        self.made = []

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def labels(self, rows, vocab):
        """With every third row ignored, from the second on."""
        labels = torch.randint(vocab, (rows,), generator=self.generator)
        labels[1::3] = -100
        return labels.to(self.device)

    def put(self, values, dtype=None, offset=None):
        shape = values.shape or (1,)
        start, width = 16 + (self.offset if offset is None else offset), shape[-1] + self.padding
        size = math.prod(shape[:-1]) * width
        memory = torch.full((start + size + 16,), GUARD, dtype=dtype or self.dtype).to(self.device)
        tensor = memory[start : start + size].view(*shape[:-1], width)[..., : shape[-1]]
        self.made.append((memory, tensor))
        return tensor.copy_(values).view(values.shape)

    def random(self, *shape, **layout):
        return self.put(self.normal(*shape), **layout)

    def empty(self, *shape, **layout):
        return self.put(torch.full(shape, torch.nan), **layout)

    def check(self):
        for memory, tensor in self.made:
            tensor.fill_(GUARD)
            assert (memory == memory.new_tensor(GUARD)).all(), "written out of bounds"


def run_loss(operator, **arguments):
    student = arguments.get("student", arguments.get("logits"))
    outputs = loss_outputs(len(student), student.device)
    call(operator, **arguments, **outputs)
    per_row, totals = outputs["per_row"], outputs["totals"]
    live_rows, correct_rows = totals.view(torch.int64)[2:4].tolist()
    return SimpleNamespace(
        loss=totals[0].item(),
        z_loss=totals[1].item(),
        live_rows=live_rows,
        correct_rows=correct_rows,
        row_losses=per_row[:, 0],
        row_z_losses=per_row[:, 1],
        predictions=per_row.view(torch.int32)[:, 2],
    )


def leaves(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def jsd(log_q, log_p, beta=0.5):
    q, p = log_q.exp(), log_p.exp()
    if beta in (0, 1):
        return q * (log_q - log_p) if beta else p * (log_p - log_q)
    log_m = (beta * p + (1 - beta) * q).log()
    return beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m)


def kl(log_q, target, log_target=False, eps=1e-10):
    if log_target:
        return target.exp() * (target - log_q)
    return target * (target.clamp(min=eps).log() - log_q)


def tvd(q, p):
    return (q - p).abs() / 2


DIVERGENCES = {"jsd": jsd, "kl": kl, "tvd": tvd}


def distributions(operator, options, student_logits, teacher_logits):
    """In the form that the operator takes."""
    log_q, log_p = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    teacher_is_log = operator == "jsd" or options.get("log_target")
    return log_q.exp() if operator == "tvd" else log_q, log_p if teacher_is_log else log_p.exp()


def reduce_elements(elements, live, reduction):
    rows = max(int(live.sum()), 1)
    divisor = {"batchmean": rows, "mean": rows * elements.shape[1]}.get(reduction, 1)
    return elements[live].sum() / divisor


def cross_entropy(
    logits, labels, reduction="mean", class_weights=None, label_smoothing=0, z_loss=0, softcap=None
):
    """The loss and its z-loss part."""
    u = logits if softcap is None else softcap * (logits / softcap).tanh()
    weights = None if class_weights is None else class_weights.double()
    ce = torch.nn.functional.cross_entropy(
        u, labels, weights, reduction=reduction, label_smoothing=label_smoothing
    )
    live = labels != -100
    z = z_loss * u.logsumexp(-1).square() * live
    if reduction != "none":
        z = z.sum() / (live.sum() if reduction == "mean" else 1)
    return ce + z, z


def dyt(x, alpha, gamma, beta=0):
    return gamma * (alpha * x).tanh() + beta


def swiglu(a, b):
    return torch.nn.functional.silu(a) * b


def geglu(a, b):
    return torch.nn.functional.gelu(a, approximate="tanh") * b


GATES = {"swiglu": swiglu, "geglu": geglu}


def rope(x, cos, sin):
    """As a product of complex numbers. x is [batch, positions, heads, head_dim]."""
    half = x.shape[-1] // 2
    turn = torch.complex(cos[..., :half].double(), sin[..., :half].double()).unsqueeze(-2)
    turned = torch.complex(x[..., :half], x[..., half:]) * turn
    return torch.cat([turned.real, turned.imag], -1)
