"""A small call whose answer is checked."""

import numpy as np
import torch

import lossd


def check_a_call(client, **options):
    rng = np.random.default_rng(0)
    hidden, weight = (rng.standard_normal(shape, np.float32) for shape in [(6, 8), (50, 8)])
    labels = rng.integers(50, size=6)
    head = client.put_head("head", weight)
    got = client.compute(lossd.CrossEntropy(), hidden=hidden, head=head, labels=labels, **options)
    logits = torch.tensor(hidden).double() @ torch.tensor(weight).double().T
    wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()
    assert abs(got.loss - wanted) < 1e-5 * wanted
