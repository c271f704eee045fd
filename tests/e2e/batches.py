"""Seeded distillation batches for the tests of the service."""

import torch

import lossd
from tests import bounds, calls, oracle

JSD = lossd.JSD()


class Job:
    """Two heads on a server, and micro-batches for them. `wide` ones are large enough for lanes."""

    def __init__(self, client, wide=False):
        self.client = client
        self.rows, self.width = (1100, 2048) if wide else (12, 16)
        self.local = {
            name: calls.random_head(37, self.width, torch.float32, seed)
            for seed, name in enumerate(("head", "teacher_head"))
        }
        self.heads = {name: client.put_head(name, **vars(h)) for name, h in self.local.items()}

    def inputs(self, seed):
        labels = torch.arange(self.rows) % 37
        labels[seed % 5 :: 11] = -100
        return {
            "hidden": calls.noise(self.rows, self.width, seed=seed + 10).float(),
            "teacher_hidden": calls.noise(self.rows, self.width, seed=seed + 1000).float(),
            "labels": labels,
        }

    def arguments(self, seed, **more):
        return self.inputs(seed) | self.heads | more

    def compute(self, seed, **more):
        return self.client.compute(JSD, **self.arguments(seed, **more))

    def expected(self, seed, **more):
        return oracle.evaluate(JSD, **self.inputs(seed), **self.local, **more)

    def check(self, seed, result):
        expected = self.expected(seed)
        bounds.assert_loss(result.loss, expected.loss)
        bounds.assert_gradient(result.grad_input, expected.grad_input, torch.float32)

    def check_sum(self, actual, scales):
        """`scales` maps each micro-batch's seed to its upstream gradient."""
        parts = [self.expected(seed, upstream_scale=scale) for seed, scale in scales.items()]
        for name in ("grad_weight", "grad_bias"):
            total = sum(getattr(part, name) for part in parts)
            bounds.assert_gradient(getattr(actual, name), total, torch.float32, name)
