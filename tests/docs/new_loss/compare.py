"""Run in the patched copy: the new Python class, through its message, against the new oracle."""

import subprocess

import torch

import lossd
from tests import bounds, calls, oracle

objective = lossd.DPOP(beta=0.3, penalty=2.0, nll_weight=0.5)
call = calls.with_precomputed_reference(calls.random_call(objective, shape=(8, 7), bias=False))
hidden, weight = call["hidden"], call["head"].weight
sizes = torch.tensor([len(hidden), call["labels"].numel(), *weight.shape])
tensors = (sizes, weight, hidden, call["labels"], call["reference_log_probs"])
numbers = " ".join(str(number) for each in tensors for number in each.flatten().tolist())

message = objective.to_proto()
name = message.WhichOneof("kind")
options = [it for field, value in getattr(message, name).ListFields() for it in (field.name, value)]
printed = subprocess.check_output(
    ["build/bin/run_pairs", name, *map(str, options)], input=numbers, text=True
)
loss, *gradient = map(float, printed.split())

expected = oracle.evaluate(objective, **call)
bounds.assert_loss(loss, expected.loss)
bounds.assert_gradient(torch.tensor(gradient).view_as(hidden), expected.grad_input, torch.float32)
# Or this batch could not tell the new loss from DPO.
assert loss > 1.01 * oracle.evaluate(lossd.DPO(beta=0.3, nll_weight=0.5), **call).loss
print("agrees")
