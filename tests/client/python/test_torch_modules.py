"""The loss modules against the oracle, and what they take beyond Liger-Kernel's arguments."""

import copy

import pytest
import torch

import lossd
from lossd import torch as lt
from tests import bounds, calls, oracle
from tests.calls import IGNORED, noise, random_call
from tests.client.python.torch_calls import assert_grads, loss_of, positions, trainable

pytestmark = pytest.mark.both_routes

# Each module, options for it, and the objective that it then stands for.
CASES = [
    (lt.FusedLinearJSD, {"jsd_beta": 0.2, "temperature": 2}, lossd.JSD(beta=0.2, temperature=2)),
    (lt.FusedLinearJSDLoss, {}, lossd.JSD(soft_weight=0.5, hard_weight=0.5)),
    (
        lt.FusedLinearCosineSimilarityLoss,
        {},
        lossd.Cosine(beta=0.5, soft_weight=0.5, hard_weight=0.5),
    ),
    (lt.FusedLinearCrossEntropyLoss, {}, lossd.CrossEntropy()),
    (lt.FusedLinearDPOLoss, {"loss_type": "ipo"}, lossd.DPO(loss_type="ipo")),
    (lt.FusedLinearORPOLoss, {"compute_nll_loss": False}, lossd.ORPO(nll_weight=0)),
    (lt.FusedLinearSimPOLoss, {"compute_nll_loss": False}, lossd.SimPO()),
    (lt.FusedLinearCPOLoss, {"alpha": 0}, lossd.CPO(nll_weight=0)),
    (
        lt.FusedLinearKTOLoss,
        {"use_ref_model": True, "desirable_weight": 2.0, "undesirable_weight": 0.5},
        lossd.KTO(desirable_weight=2.0, undesirable_weight=0.5),
    ),
    (lt.FusedLinearGRPOLoss, {}, lossd.GRPO()),
]
each_module = pytest.mark.parametrize(
    ("kind", "options", "objective"), CASES, ids=[case[0].__name__ for case in CASES]
)


def call_for(kind, objective, dtype=torch.float32):
    return random_call(objective, dtype, bias=kind is not lt.FusedLinearJSD)


@each_module
@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=calls.label)
def test_matches_float64(client, tensor_device, kind, options, objective, dtype):
    call = trainable(call_for(kind, objective, dtype), tensor_device)
    module = kind(**options, client=client)
    output = module(*positions(module, call))
    loss = loss_of(output)
    (loss * 3).backward()
    expected = oracle.evaluate(objective, **call, upstream_scale=3)
    bounds.assert_loss(loss, expected.loss)
    assert_grads(call, expected)
    assert (loss.dtype, loss.device) == (torch.float32, call["hidden"].device)
    for metric in output[1] if isinstance(output, tuple) else ():
        assert (metric.device, metric.requires_grad) == (loss.device, False)


@each_module
def test_scales_softcaps_a_denominator_and_a_cut(client, kind, options, objective):
    call = call_for(kind, objective) | {"denominator": torch.tensor(11)}
    call["head"].logit_scale, call["head"].softcap = 0.8, 7.0
    extras = {"denominator": call["denominator"], "logit_scale": 0.8, "softcap": 7.0}
    if teacher := call.get("teacher_head"):
        teacher.logit_scale, teacher.softcap, call["cut_vocab"] = 1.1, 5.0, True
        teacher.weight = torch.cat([teacher.weight, teacher.weight[:3]])
        if teacher.bias is not None:
            teacher.bias = torch.cat([teacher.bias, teacher.bias[:3]])
        extras |= {"teacher_logit_scale": 1.1, "teacher_softcap": 5.0, "cut_vocab": True}
    call, module = trainable(call), kind(**options, client=client)
    loss_of(module(*positions(module, call), **extras)).backward()
    assert_grads(call, oracle.evaluate(objective, **call))


@each_module
def test_a_deep_copy_shares_the_client_and_not_the_options(client, kind, options, objective):
    module = kind(**options, client=client)
    arguments = positions(module, call_for(kind, objective))
    before = loss_of(module(*arguments))
    twin = copy.deepcopy(module)
    module.client = module.beta = None
    assert twin.client is client
    assert loss_of(twin(*arguments)) == before


@each_module
def test_a_batch_with_nothing_live(client, kind, options, objective):
    call, module = trainable(call_for(kind, objective)), kind(**options, client=client)
    call["labels"][:] = IGNORED
    loss = loss_of(module(*positions(module, call)))
    loss.backward()
    assert loss == 0
    assert not call["hidden"].grad.any()
    assert not call["head"].weight.grad.any()


@pytest.mark.served
def test_without_a_client_the_address_comes_from_the_environment(client, monkeypatch):
    monkeypatch.setenv("LOSSD_ADDRESS", client.address)
    call, module = random_call(lossd.JSD(), bias=False), lt.FusedLinearJSD()
    loss = module(*positions(module, call)[:4], None)
    bounds.assert_loss(loss, oracle.evaluate(lossd.JSD(), **calls.without(call, "labels")).loss)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_and_result_of_cross_entropy(client, tensor_device, reduction):
    call = random_call(lossd.CrossEntropy(), shape=(20,)) | {"class_weights": noise(131).abs()}
    call["labels"][call["labels"] == IGNORED] = call["ignore_index"] = -1
    call["head"].softcap = 9.0
    call = trainable(call, tensor_device)
    flags = ("return_z_loss", "return_token_accuracy", "return_predicted_tokens")
    module = lt.FusedLinearCrossEntropyLoss(
        *(call["class_weights"], -1, 0.01, 0.1, reduction, 9.0),
        **dict.fromkeys(flags, True),
        use_token_scaling=True,
        accum_dtype=torch.float32,
        client=client,
    )
    out = module(*positions(module, call))
    upstream = noise(20).to(tensor_device) if reduction == "none" else None
    out.loss.backward(upstream)

    objective = lossd.CrossEntropy(
        z_loss=0.01, label_smoothing=0.1, reduction=reduction, token_scaling=True
    )
    expected = oracle.evaluate(objective, **call, row_weights=upstream)
    assert_grads(call, expected)
    assert torch.equal(out.predicted_tokens, expected.per_row["prediction"])
    if reduction == "none":
        right = (expected.per_row["prediction"] == call["labels"]) & (call["labels"] != -1)
        values = expected.per_row["loss"], expected.per_row["z_loss"], right
    else:
        means = (torch.div(*expected.totals[name]) for name in ("z_loss", "accuracy"))
        values = expected.loss, *means
    for actual, value in zip((out.loss, out.z_loss, out.token_accuracy), values, strict=True):
        bounds.assert_loss(actual, value)

    module.return_z_loss = module.return_predicted_tokens = False
    out = module(*positions(module, call))
    assert (out.z_loss, out.predicted_tokens) == (None, None)


@pytest.mark.parametrize("kind", [lt.FusedLinearDPOLoss, lt.FusedLinearKTOLoss])
def test_a_precomputed_reference_and_packed_rows(client, kind):
    call, module = random_call(lossd.KTO()), kind(use_ref_model=True, client=client)
    with_head, _ = module(*positions(module, call))
    call = calls.with_precomputed_reference(call)
    reference = call.pop("reference_log_probs")
    of_rows, _ = module(*positions(module, call), reference_log_probs=reference)
    packed = call | {name: call[name].flatten(0, 1) for name in ("hidden", "labels")}
    of_sequences, _ = module(
        *positions(module, packed),
        reference_sequence_log_probs=reference.sum(1),
        sequence_offsets=torch.arange(5) * 7,
    )
    bounds.assert_loss(of_rows, with_head)
    bounds.assert_loss(of_sequences, with_head)


NO_REFERENCE = {"teacher_hidden": None, "teacher_head": oracle.Head(None)}
LABELS = torch.zeros(4, 7, dtype=torch.long)


@pytest.mark.parametrize(
    ("kind", "options", "changes", "keywords", "cause"),
    [
        (lt.FusedLinearDPOLoss, {"use_ref_model": False}, {}, {}, "ref_input.*use_ref_model"),
        (lt.FusedLinearKTOLoss, {}, {}, {}, "ref_input.*use_ref_model"),
        (lt.FusedLinearGRPOLoss, {"use_ref_model": False}, {}, {}, "ref_input.*use_ref_model"),
        (lt.FusedLinearDPOLoss, {}, NO_REFERENCE, {}, "no reference"),
        (lt.FusedLinearDPOLoss, {}, {"teacher_hidden": None}, {}, "given together"),
        (lt.FusedLinearDPOLoss, {"alpha": 0.5}, {}, {}, "alpha.*compute_nll_loss"),
        (lt.FusedLinearORPOLoss, {"compute_nll_loss": False}, {"nll_labels": LABELS}, {}, "nll_t"),
        (lt.FusedLinearCPOLoss, {}, {}, {"denominater": 3}, "no argument denominater"),
        (lt.FusedLinearCPOLoss, {}, {}, {"teacher_softcap": 3.0}, "needs its weight"),
        (lt.FusedLinearKTOLoss, {}, {"desirable": None}, {}, "preference_labels"),
        (lt.FusedLinearCrossEntropyLoss, {"softcap": 3.0}, {}, {"softcap": 4.0}, "twice"),
        (lt.FusedLinearGRPOLoss, {}, {}, {"reference_log_probs": LABELS.float()}, "one form"),
        (lt.FusedLinearGRPOLoss, {}, {}, {"denominator": 3, "num_items_in_batch": 3}, "twice"),
    ],
)
def test_nothing_is_silently_ignored(client, kind, options, changes, keywords, cause):
    call = random_call(lossd.GRPO()) | {"desirable": torch.ones(4, dtype=torch.bool)} | changes
    module = kind(**options, client=client)
    with pytest.raises(lossd.InvalidArgument, match=cause):
        module(*positions(module, call), **keywords)


@pytest.mark.parametrize(
    ("tokens", "mask", "cause"),
    [
        (LABELS, torch.full((4, 7), 0.5), "only 0 and 1"),
        (LABELS, torch.ones(4, 1), "attention_mask has shape"),
        (LABELS + IGNORED, torch.ones(4, 7), "-100 where"),
        (LABELS + 131, torch.ones(4, 7), "131 in row 0"),
    ],
)
def test_grpo_checks_its_tokens_and_mask(client, tokens, mask, cause):
    call = random_call(lossd.GRPO())
    module = lt.FusedLinearGRPOLoss(beta=0, use_ref_model=False, client=client)
    with pytest.raises(lossd.InvalidArgument, match=cause):
        module(call["hidden"], call["head"].weight, tokens, mask, call["advantages"])
