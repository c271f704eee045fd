"""What is proved is the `forward` that will run: the instance's own, and in training too."""

import functools

import pytest
import torch

import lossd
from lossd.transformers import apply
from tests.trainers import models
from tests.trainers.test_apply import BATCH, assert_as_its_own


def around(change, on_class=False):
    """A model whose output has been through change(model, output, labels)."""
    model = models.build("llama").train()
    own = type(model).forward

    @functools.wraps(own)
    def forward(self, **inputs):
        output = own(self, **inputs)
        if inputs.get("labels") is not None:
            change(self, output, inputs["labels"])
        return output

    if on_class:
        model.__class__ = type("LlamaForCausalLM", (type(model),), {"forward": forward})
    else:
        model.forward = lambda **inputs: forward(model, **inputs)
    return model


def z_loss(model, output, labels):
    output.loss = output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()


def cooler(model, output, labels):
    output.logits = output.logits / 2
    output.loss = model.loss_function(output.logits, labels, models.VOCAB)


@pytest.mark.parametrize("on_class", [False, True], ids=["instance", "class"])
@pytest.mark.parametrize("modes", [{True}, {False}, {True, False}], ids=["train", "eval", "both"])
@pytest.mark.parametrize("change", [z_loss, cooler])
def test_a_loss_that_needs_other_logits_is_refused(change, modes, on_class):
    model = around(lambda it, *given: it.training in modes and change(it, *given), on_class)
    before, modules = model(**BATCH).loss, dict(model._modules)
    with pytest.raises(lossd.InvalidArgument, match="the loss of LlamaForCausalLM: it"):
        apply(model)
    assert model.training and model._modules == modules and model(**BATCH).loss == before


def its_own_cross_entropy(model, output, labels):
    logits = output.logits[:, :-1].flatten(0, 1)
    output.loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())


@pytest.mark.parametrize("change", [lambda *_: None, its_own_cross_entropy])
def test_a_forward_that_gives_the_same_loss_serves(change):
    assert_as_its_own(around(change), own=around(change))


def test_a_compiled_forward_is_proved_without_compiling_it():
    model, graphs = models.build("llama"), []
    model.forward = torch.compile(model.forward, backend=lambda it, _: graphs.append(it) or it)
    apply(model)
    assert not graphs


def test_proving_leaves_the_global_generator_alone():
    model = around(lambda *_: torch.rand(1))
    before = torch.get_rng_state()
    apply(model)
    assert torch.get_rng_state().equal(before)


def test_a_forward_that_never_calls_the_head_is_refused():
    model = models.build("llama")
    model.forward = lambda labels, **inputs: model.model(**inputs)
    with pytest.raises(lossd.InvalidArgument, match="and then its head once"):
        apply(model)


def test_a_forward_that_goes_round_the_head_for_some_batches_is_refused_then():
    model = models.build("llama")
    own = model.forward
    model.forward = lambda **given: (model.model if "attention_mask" in given else own)(**given)
    apply(model)
    with pytest.raises(lossd.InvalidArgument, match="did not call its head"):
        model(**BATCH)
