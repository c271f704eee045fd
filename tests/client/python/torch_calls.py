"""Turns the tests' calls into the arguments of lossd.torch."""

import dataclasses

import torch

from lossd._served import upload
from tests import bounds, oracle
from tests.calls import IGNORED


def trainable(call, device="cpu"):
    """A copy on the device, with the student's tensors as leaves that need gradients."""

    def moved(value, leaf):
        if isinstance(value, oracle.Head):
            weight, bias = moved(value.weight, leaf), moved(value.bias, leaf)
            return dataclasses.replace(value, weight=weight, bias=bias)
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, copy=True).requires_grad_(leaf)
        return value

    return {name: moved(value, name in ("hidden", "head")) for name, value in call.items()}


def leaves(call):
    tensors = (call["hidden"], call["head"].weight, call["head"].bias)
    return [tensor for tensor in tensors if tensor is not None]


def assert_grads(call, expected, dtype=None):
    """Holds each leaf's .grad to the oracle's, under the bound of `dtype` or else of its own."""
    wanted = (expected.grad_input, expected.grad_weight, expected.grad_bias)
    for leaf, gradient in zip(leaves(call), wanted, strict=False):
        if leaf.requires_grad:
            assert (leaf.grad.dtype, leaf.grad.device) == (leaf.dtype, leaf.device)
            bounds.assert_gradient(leaf.grad, gradient, dtype or leaf.dtype)
        else:
            assert leaf.grad is None


def keywords(call):
    """For fused_loss and the primitives."""
    arguments = {name: value for name, value in call.items() if not name.endswith("head")}
    for prefix in ("", "teacher_"):
        if head := call.get(f"{prefix}head"):
            arguments |= {prefix + name: value for name, value in vars(head).items()}
    return arguments


def positions(module, call):
    """For the forward of one of our modules, or of Liger's with the same name."""
    x, w, b, y = call["hidden"], call["head"].weight, call["head"].bias, call["labels"]
    teacher = call.get("teacher_head", oracle.Head(None))
    other = (call.get("teacher_hidden"), teacher.weight, teacher.bias)
    match type(module).__name__.removeprefix("Liger").removeprefix("FusedLinear"):
        case "JSD":
            return x, w, *other[:2], y
        case "JSDLoss" | "CosineSimilarityLoss":
            return x, w, *other[:2], y, b, teacher.bias
        case "DPOLoss":
            return w, x, y, b, *other
        case "ORPOLoss":
            return w, x, y, b, call.get("nll_labels")
        case "KTOLoss":
            return x, w, y, b, call["desirable"], *other, call.get("kl_baseline")
        case "GRPOLoss":
            tokens, mask = y.clamp(min=0), (y != IGNORED).long()
            known = call.get("reference_log_probs"), call.get("old_log_probs")
            ratios = call.get("sampling_ratios", call.get("sequence_sampling_ratios"))
            return x, w, tokens, mask, call["advantages"], b, *known, *other, ratios
    return w, x, y, b


def loss_of(output):
    return output[0] if isinstance(output, tuple) else getattr(output, "loss", output)


def record_uploads(monkeypatch):
    """A list that gains an entry for each head whose bytes are sent."""
    uploads, put = [], upload.put

    def recorded(*arguments, **keywords):
        sent = []
        head = put(*arguments, **keywords | {"progress": sent.append})
        uploads.extend(sent[:1])
        return head

    monkeypatch.setattr(upload, "put", recorded)
    return uploads
