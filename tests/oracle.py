"""Every loss from its definition, in float64, with gradients by autograd.

It shares nothing with the server but the options' names, and runs wherever its tensors are.
"""

from dataclasses import dataclass, field, replace

import torch

import lossd
from tests import formulas
from tests.formulas import pick, softplus

MASKED_LOGIT = -1e30  # Stands for -inf, so that a probability of 0 times its log is 0.


@dataclass
class Head:
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden):
        z = hidden.double() @ self.weight.double().T
        if self.bias is not None:
            z = z + self.bias.double().clamp(min=MASKED_LOGIT)
        z = z * self.logit_scale
        return z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap)


@dataclass
class Expected:
    """As lossd.Result. `totals` holds each metric's (sum, count)."""

    loss: torch.Tensor
    totals: dict = field(default_factory=dict)
    per_row: dict = field(default_factory=dict)
    per_sequence: dict = field(default_factory=dict)
    live_rows: int = 0
    grad_input: torch.Tensor | None = None
    grad_weight: torch.Tensor | None = None
    grad_bias: torch.Tensor | None = None


class Rows:
    """A call's live rows, flattened. The others are never looked at."""

    def __init__(self, hidden, head, teacher_hidden, teacher_head, inputs):
        self.inputs = inputs
        self.shape, self.device = hidden.shape[:-1], hidden.device
        self.ignore_index = inputs.get("ignore_index", -100)
        self.live = torch.ones(self.shape.numel(), dtype=torch.bool, device=self.device)
        if "labels" in inputs:
            self.live = inputs["labels"].flatten() != self.ignore_index
        if "nll_labels" in inputs:
            self.live = self.live | (inputs["nll_labels"].flatten() != self.ignore_index)
        self.count = int(self.live.sum())
        self.z = head.logits(hidden.flatten(0, -2)[self.live])
        self.teacher_z = None
        if teacher_head is not None:
            self.teacher_z = teacher_head.logits(teacher_hidden.flatten(0, -2)[self.live]).detach()
            if inputs.get("cut_vocab"):
                vocab = min(self.z.shape[1], self.teacher_z.shape[1])
                self.z, self.teacher_z = self.z[:, :vocab], self.teacher_z[:, :vocab]
        self.labels = self.row_input("labels")

        offsets = inputs.get("sequence_offsets")
        if offsets is None and len(self.shape) == 2:
            offsets = torch.arange(self.shape[0] + 1, device=self.device) * self.shape[1]
        if offsets is not None:
            self.sequences = len(offsets) - 1
            self.sequence = torch.repeat_interleave(offsets.diff())[self.live]

    def row_input(self, name, default=None):
        if name not in self.inputs:
            return default
        values = self.inputs[name].flatten()[self.live]
        return values.double() if values.is_floating_point() else values.long()

    def sequence_input(self, name, default=None):
        if name not in self.inputs:
            return default
        values = torch.as_tensor(self.inputs[name], device=self.device)
        return values.double().flatten().expand(self.sequences)

    def denominator(self, name, own):
        given = self.inputs.get("denominator")
        if isinstance(given, lossd.Denominators):
            given = getattr(given, name)
        return given if given is not None else own if own > 0 else 1

    def sum_by_sequence(self, values):
        return self.z.new_zeros(self.sequences).index_add(0, self.sequence, values.double())

    def restore(self, values):
        whole = values.new_full(self.live.shape, 0 if values.is_floating_point() else -1)
        return whole.masked_scatter(self.live, values).view(self.shape)


def total(values):
    return values.double().sum(), values.numel()


def describe(out, rows, labels, temperature=1.0):
    """Adds what every loss reports."""
    entropy, prediction = formulas.entropy(rows.z / temperature), rows.z.argmax(1)
    out.live_rows = rows.count
    out.totals["entropy"] = total(entropy)
    out.per_row |= {"entropy": entropy, "prediction": prediction}
    if labels is not None:
        out.totals["accuracy"] = total(prediction == labels)
        out.per_row.setdefault("log_prob", pick(rows.z.log_softmax(1), labels))
    return out


def weighted_sum(rows, values, temperature):
    entropy = formulas.entropy(rows.z / temperature)
    terms = rows.row_input("row_weights", 1) * values
    return (terms + rows.row_input("entropy_weights", 0) * entropy).sum()


def divergence(o, rows):
    n, weights = rows.denominator("tokens", rows.count), rows.row_input("row_weights", 1)
    across = "classes" in rows.inputs
    if across:
        soft = formulas.across_tokenizers(o, rows)
    else:
        soft = formulas.distance(o, rows.z / o.temperature, rows.teacher_z / o.temperature)
    hard = 0 if rows.labels is None else -pick(rows.z.log_softmax(1), rows.labels)
    both, teachers = o.soft_weight * soft + o.hard_weight * hard, rows.teacher_z.argmax(1)
    out = Expected(weighted_sum(rows, both, o.temperature) / n)
    out.totals["soft_loss"] = (weights * soft).sum(), n
    if rows.labels is not None:
        out.totals["hard_loss"] = (weights * hard).sum(), n
    out.per_row = {"loss": both, "divergence": soft}
    if across:
        positions = rows.row_input("span_positions", torch.zeros_like(teachers))
        out.totals |= {"scored": total(positions >= 0), "aligned": total(positions == 0)}
    else:
        out.totals["top1_agreement"] = total(rows.z.argmax(1) == teachers)
        out.per_row["teacher_prediction"] = teachers
    return describe(out, rows, rows.labels, o.temperature)


def cross_entropy(o, rows):
    ce, z_loss, label_weights = formulas.cross_entropy_terms(o, rows)
    weights, n, label_weight = rows.row_input("row_weights", 1), 1, 1
    if o.reduction == "mean":
        n = label_weight = rows.denominator("tokens", rows.count)
        if "class_weights" in rows.inputs:
            label_weight = rows.denominator("label_weight", float(label_weights.sum()))
    out = Expected((weights * (ce / label_weight + z_loss / n)).sum())
    out.totals["z_loss"] = (weights * z_loss).sum(), n if o.z_loss else label_weight
    out.per_row = {"loss": ce + z_loss, "z_loss": z_loss}
    return describe(out, rows, rows.labels)


def log_probs(o, rows):
    log_prob = pick((rows.z / o.temperature).log_softmax(1), rows.labels)
    per_row = {"log_prob": log_prob, "mean_logit": rows.z.mean(1)}
    out = Expected(weighted_sum(rows, log_prob, o.temperature), per_row=per_row)
    return describe(out, rows, rows.labels, o.temperature)


def reference_log_probs(rows, labels, temperature=1.0):
    if rows.teacher_z is None:
        return rows.row_input("reference_log_probs")
    return pick((rows.teacher_z / temperature).log_softmax(1), labels)


class Scored:
    """Each sequence's log-probability and reward, and a report on a class of sequences."""

    def __init__(self, rows, beta, average):
        counted = rows.labels != rows.ignore_index
        labels = rows.labels.where(counted, 0)

        def sums(values):
            return rows.sum_by_sequence(values.where(counted, 0))

        self.lengths, self.logits = rows.sum_by_sequence(counted), sums(rows.z.mean(1))
        reference = reference_log_probs(rows, labels)
        if reference is None:
            given = rows.sequence_input("reference_sequence_log_probs", 0 * self.lengths)
            reference = given.where(self.lengths > 0, 0)
        else:
            reference = sums(reference)
        divisor = self.lengths.clamp(min=1) if average else 1
        self.log_prob = sums(pick(rows.z.log_softmax(1), labels)) / divisor
        self.reward = beta * (self.log_prob - reference / divisor)

    def report(self, out, side, which):
        out.totals[f"{side}_log_prob"] = total(self.log_prob[which])
        out.totals[f"{side}_reward"] = total(self.reward[which])
        out.totals[f"{side}_logit"] = self.logits[which].sum(), float(self.lengths[which].sum())
        out.per_sequence = {"log_prob": self.log_prob, "reward": self.reward}


def paired(o, rows):
    pairs = rows.sequences // 2
    s = Scored(rows, o.beta, getattr(o, "average_log_prob", True))
    c = (s.lengths[:pairs] + s.lengths[pairs:]).nonzero()[:, 0]
    r, metrics = c + pairs, {}
    if isinstance(o, lossd.DPO):
        lengths = s.lengths.clamp(min=1)
        f = formulas.dpo_term(o, s.reward[c], s.reward[r], lengths[c], lengths[r])
    elif isinstance(o, lossd.ORPO):
        d = formulas.log_odds(s.log_prob[c]) - formulas.log_odds(s.log_prob[r])
        f = o.beta * softplus(-d)
        metrics = {"log_odds": total(d), "log_sigmoid_odds": total(-softplus(-d))}
    else:
        d = s.reward[c] - s.reward[r] - getattr(o, "gamma", 0)
        f = (1 - o.label_smoothing) * softplus(-d) + o.label_smoothing * softplus(d)

    targets = rows.row_input("nll_labels", rows.labels)
    in_nll = (targets != rows.ignore_index) & (rows.sequence < pairs)
    nll = -pick(rows.z[in_nll].log_softmax(1), targets[in_nll])
    n = rows.denominator("nll_tokens", len(nll)) if o.nll_weight else max(len(nll), 1)
    count = rows.denominator("sequences", pairs)
    out = Expected(f.sum() / count + o.nll_weight * nll.sum() / n, metrics)
    out.totals |= {"preference_loss": (f.sum(), count), "nll_loss": (nll.sum(), n)}
    out.totals["reward_accuracy"] = total(s.reward[c] > s.reward[r])
    s.report(out, "chosen", c)
    s.report(out, "rejected", r)
    return describe(out, rows, rows.labels.where(rows.labels != rows.ignore_index, targets))


def kto(o, rows):
    s = Scored(rows, o.beta, o.average_log_prob)
    good, present = rows.sequence_input("desirable") == 1, s.lengths > 0
    gain = s.reward - o.beta * rows.sequence_input("kl_baseline", 0)
    f = torch.where(good, o.desirable_weight * (-gain).sigmoid(), 0)
    f = f + torch.where(good, 0, o.undesirable_weight * gain.sigmoid())
    out = Expected(f[present].sum() / rows.denominator("sequences", rows.sequences))
    s.report(out, "desirable", good & present)
    s.report(out, "undesirable", ~good & present)
    return describe(out, rows, rows.labels)


def grpo(o, rows):
    log_prob = pick((rows.z / o.temperature).log_softmax(1), rows.labels)
    reference = reference_log_probs(rows, rows.labels, o.temperature)
    g, penalty, clipped = formulas.grpo_terms(o, rows, log_prob, reference)
    h = g + o.beta * penalty
    if o.loss_type in ("grpo", "sapo"):
        h = h / rows.sum_by_sequence(torch.ones_like(h))[rows.sequence]
    if o.loss_type in ("bnpo", "dapo", "cispo", "vespo"):
        n = rows.denominator("tokens", rows.count)
    else:
        n = rows.denominator("sequences", rows.sequences) * (o.max_completion_length or 1)
    totals = {"kl": total(penalty), "clip_ratio": total(clipped)}
    out = Expected(h.sum() / n, totals, {"log_prob": log_prob})
    if reference is not None:
        out.per_row["reference_log_prob"] = reference
    return describe(out, rows, rows.labels, o.temperature)


DEFINITIONS = {
    **dict.fromkeys([lossd.JSD, lossd.KL, lossd.TVD, lossd.Cosine], divergence),
    **dict.fromkeys([lossd.DPO, lossd.ORPO, lossd.SimPO, lossd.CPO], paired),
    lossd.CrossEntropy: cross_entropy,
    lossd.LogProbs: log_probs,
    lossd.KTO: kto,
    lossd.GRPO: grpo,
}


def forward(objective, *, hidden, head, teacher_hidden=None, teacher_head=None, **inputs):
    """The loss and its series, still in the autograd graph of `hidden` and `head`."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if "nll_labels" in inputs:
        inputs["nll_labels"] = chosen_only(inputs)
    rows = Rows(hidden, head, teacher_hidden, teacher_head, inputs)
    out = DEFINITIONS[type(objective)](objective, rows)
    out.per_row = {name: rows.restore(values) for name, values in out.per_row.items()}
    return out


def chosen_only(inputs):
    """nll_labels, without those of the rejected sequences."""
    targets, offsets = inputs["nll_labels"].flatten().clone(), inputs.get("sequence_offsets")
    first_rejected = len(targets) // 2 if offsets is None else offsets[len(offsets) // 2]
    targets[first_rejected:] = inputs.get("ignore_index", -100)
    return targets


def evaluate(objective, *, hidden, head, upstream_scale=1.0, **inputs):
    """What Client.compute(objective, grad_weight=True, ...) should return."""
    leaves = [
        tensor.detach().double().requires_grad_()
        for tensor in (hidden, head.weight, head.bias)
        if tensor is not None
    ]
    head = replace(head, **dict(zip(("weight", "bias"), leaves[1:], strict=False)))
    out = forward(objective, hidden=leaves[0], head=head, **inputs)
    gradients = torch.autograd.grad(upstream_scale * out.loss, leaves)
    out.grad_input, out.grad_weight, out.grad_bias = (*gradients, None)[:3]
    return out
