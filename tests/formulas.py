"""The oracle's terms for one row, pair or token, as docs/losses.md defines them."""

import math

import torch
from torch.nn.functional import logsigmoid

import lossd

ORPO_MAX_LOG_PROB = -1e-12
GRPO_MAX_EXPONENT = 40.0


def pick(values, labels):
    return values.gather(1, labels[:, None])[:, 0]


def entropy(z):
    return -(z.softmax(1) * z.log_softmax(1)).sum(1)


def kl(log_a, log_b):
    return (log_a.exp() * (log_a - log_b)).sum(1)


def softplus(t):
    return -logsigmoid(-t)


def distance(o, student, teacher):
    log_q, log_p = student.log_softmax(1), teacher.log_softmax(1)
    if isinstance(o, lossd.Cosine):
        norms = student.norm(dim=1) * teacher.norm(dim=1)
        cosine = (student * teacher).sum(1) / norms.where(norms != 0, 1)
        return o.beta * (1 - cosine.where(norms != 0, 0))
    if isinstance(o, lossd.TVD):
        return (log_q.exp() - log_p.exp()).abs().sum(1) / 2
    beta = float(o.reverse) if isinstance(o, lossd.KL) else o.beta
    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(math.log(beta) + log_p, math.log1p(-beta) + log_q)
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


def class_logits(z, table, classes):
    """For each of those classes, the log-sum-exp of its tokens' logits."""
    table = torch.cat([table.to(z.device), table.new_zeros(z.shape[1]).to(z.device)])[: z.shape[1]]
    floor = z.new_full((len(z), 1 + max(table.max().item(), *classes)), -1e30)
    largest = floor.scatter_reduce(1, table.expand_as(z), z.detach(), "amax")
    at_floor = (floor - largest).exp()  # So that a class without tokens has a logit.
    sums = at_floor.index_add(1, table, (z - largest[:, table]).exp())
    return (largest + sums.log())[:, sorted(classes)]


def label_log_probs(z, labels):
    """Unlike log_softmax, it knows how far from 1 a probability is that rounds to 1."""
    others = z.scatter(1, labels[:, None], -math.inf).logsumexp(1)
    return logsigmoid(pick(z, labels) - others)


def two_outcomes(log_prob):
    return torch.stack([log_prob, (-log_prob.clamp(max=-1e-20).expm1()).log()])[None]


def across_tokenizers(o, rows):
    tables = [torch.as_tensor(rows.inputs[name]).long() for name in ("classes", "teacher_classes")]
    classes = {*tables[0][: rows.z.shape[1]].tolist(), *[0] * (len(tables[0]) < rows.z.shape[1])}
    sides = zip((rows.z, rows.teacher_z), tables, strict=True)
    values = distance(o, *(class_logits(z / o.temperature, table, classes) for z, table in sides))
    positions = rows.row_input("span_positions", torch.zeros_like(values))
    values = values.where(positions == 0, 0)
    weights = rows.row_input("span_weights", torch.zeros_like(values))
    for first in weights.nonzero()[:, 0].tolist():
        end = first + 1
        while end < len(positions) and positions[end] > 0:
            end += 1
        student = label_log_probs(rows.z[first:end], rows.labels[first:end]).sum()
        teacher = rows.row_input("span_log_probs")[first].clamp(min=-1e30)
        term = weights[first] * distance(o, two_outcomes(student), two_outcomes(teacher))
        values = values.index_add(0, torch.tensor([first], device=values.device), term)
    return values


def cross_entropy_terms(o, rows):
    z, labels = rows.z, rows.labels
    w = rows.inputs.get("class_weights", z.new_ones(z.shape[1])).double()
    log_p, e = z.log_softmax(1), o.label_smoothing
    ce = -(1 - e) * w[labels] * pick(log_p, labels) - e * (w * log_p).mean(1)
    scale = pick(log_p, labels).exp().detach() if o.token_scaling else 1
    return scale * ce, scale * o.z_loss * z.logsumexp(1) ** 2, w[labels]


def dpo_term(o, u, v, lengths_c, lengths_r):
    d, e, tau = u - v, o.label_smoothing, o.discopop_tau or 0.05
    sig, sp = torch.sigmoid, softplus
    normed = (u / lengths_c - v / lengths_r) / o.beta
    return {
        "sigmoid": lambda: sp(-d),
        "hinge": lambda: (1 - d).relu(),
        "robust": lambda: ((1 - e) * sp(-d) - e * sp(d)) / (1 - 2 * e),
        "exo_pair": lambda: (
            sig(d) * (logsigmoid(d) - math.log(1 - e)) + sig(-d) * (logsigmoid(-d) - math.log(e))
        ),
        "nca_pair": lambda: sp(-u) + (sp(u) + sp(v)) / 2,
        "bco_pair": lambda: sp(-u) + sp(v),
        "sppo_hard": lambda: ((u - 0.5) ** 2 + (v + 0.5) ** 2) / o.beta**2,
        "apo_zero": lambda: sig(-u) + sig(v),
        "apo_down": lambda: sig(u) + sig(-d),
        "discopop": lambda: sig(-d / tau) * sp(-d) + (logsigmoid(d / tau) - d).exp(),
        "ipo": lambda: (normed - 1 / (2 * o.beta)) ** 2,
        "sigmoid_norm": lambda: sp(-o.beta * normed),
    }[o.loss_type]()


def log_odds(log_prob):
    log_prob = log_prob.clamp(max=ORPO_MAX_LOG_PROB)
    return log_prob - torch.log(-torch.expm1(log_prob))


def grpo_terms(o, rows, log_prob, reference):
    """Each token's policy term, KL estimate and whether it was clipped."""

    def option(name, default):
        return default if getattr(o, name) is None else getattr(o, name)

    def exp(t):
        return t.clamp(max=GRPO_MAX_EXPONENT).exp()

    of, a = rows.sequence, rows.sequence_input("advantages")[rows.sequence]
    whole_w = rows.sequence_input("sequence_sampling_ratios")
    w = rows.row_input("sampling_ratios", torch.ones_like(a)) if whole_w is None else whole_w[of]
    log_ratio = log_prob - rows.row_input("old_log_probs", log_prob.detach())
    rho = exp(log_ratio)
    if o.importance_sampling_level == "sequence":
        lengths = rows.sum_by_sequence(torch.ones_like(a)).clamp(min=1)
        rho = exp(rows.sum_by_sequence(log_ratio) / lengths)[of]
    low, high = (
        option("epsilon_low", 0.2),
        option("epsilon_high", 5 if o.loss_type == "cispo" else 0.2),
    )
    clipped = torch.zeros_like(a, dtype=torch.bool)

    def by_sign(positive, name, pos, neg):
        pos, neg = option(f"{name}_pos", pos), option(f"{name}_neg", neg)
        return torch.full_like(a, pos).where(positive, neg)

    if o.loss_type == "cispo":
        g = -w * rho.clamp(max=high).detach() * a * log_prob
        clipped = (rho > high) & (a > 0)
    elif o.loss_type == "sapo":
        t = by_sign(a > 0, "sapo_temperature", 1.0, 1.05)
        g = -w * a * 4 / t * torch.sigmoid(t * (rho - 1))
    elif o.loss_type == "vespo":
        floor = math.log(1e-8)
        k = by_sign(a >= 0, "vespo_k", 2.0, 3.0)
        lam = by_sign(a >= 0, "vespo_lambda", 3.0, 2.0).clamp(min=1e-4)
        log_w = (w if whole_w is None else whole_w).log().clamp(floor, 20)
        log_w = rows.sum_by_sequence(log_w) if whole_w is None else log_w
        s = (rows.sum_by_sequence(log_ratio.clamp(-20, 20)) + log_w).clamp(floor, 20)[of]
        g = -(lam + k * s - lam * s.exp()).exp().detach() * a * log_prob
    else:
        capped = rho.clamp(max=option("delta", math.inf))
        g = -w * torch.minimum(capped * a, rho.clamp(1 - low, 1 + high) * a)
        clipped = ((rho < 1 - low) & (a < 0)) | ((rho > 1 + high) & (a > 0))
    gap = (log_prob.detach() if reference is None else reference) - log_prob
    penalty = (exp(gap) - gap - 1) * (rho if o.use_bias_correction_kl else 1)
    return g, penalty, clipped
