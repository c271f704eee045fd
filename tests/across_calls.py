"""Random calls whose teacher has another vocabulary."""

import torch

import lossd
from tests import calls
from tests.calls import IGNORED, noise, random_call


def random_classes(vocab, count, generator):
    """Each class has a token, and the first three have most of the others."""
    others = (count * torch.rand(vocab - count, generator=generator) ** 12).long()
    return torch.cat([torch.arange(count), others])[torch.randperm(vocab, generator=generator)]


def across(dtype=torch.float32, *, vocab=331, teacher_vocab=402, longest=4, **options):
    """A call with spans of every length up to `longest`, and rows in none."""
    call = random_call(lossd.KL(), dtype, vocab=vocab, **{"shape": (4, 13)} | options)
    generator = torch.Generator().manual_seed(1)
    width = call["teacher_hidden"].shape[-1]
    call["teacher_head"] = calls.random_head(teacher_vocab, width, dtype, 9)
    count = min(vocab, teacher_vocab) // 2
    call["classes"] = random_classes(vocab, count, generator)
    call["teacher_classes"] = random_classes(teacher_vocab, count, generator)

    live = call["labels"] != IGNORED
    pattern = [0, -1, *(at for rows in range(longest, 0, -1) for at in range(rows))]
    positions = torch.full_like(call["labels"], -1)
    positions[live] = torch.tensor(pattern * live.numel())[: int(live.sum())]
    weights = torch.rand(live.shape, generator=generator) * (positions == 0)
    call["span_positions"], call["span_weights"] = positions, 2 * weights * (weights > 0.1)
    call["span_log_probs"] = -noise(*live.shape, seed=3).square()
    return call
