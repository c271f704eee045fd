"""Moving over from Liger-Kernel is a change of import. Its chunked losses run on the CPU."""

import importlib.metadata
import inspect

import pytest
import torch

import lossd
import lossd.torch
from tests import bounds, calls
from tests.calls import IGNORED, noise, random_call
from tests.client.python.torch_calls import leaves, loss_of, positions, trainable

pytestmark = pytest.mark.both_routes

chunked = pytest.importorskip("liger_kernel.chunked_loss")
if importlib.metadata.version("liger-kernel") != "0.8.7":
    pytest.skip("needs liger-kernel 0.8.7", allow_module_level=True)

MODULES = [name for name in lossd.torch.__all__ if name.startswith("Fused")]
DPO_TYPES = ["hinge", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]
GRPO_TYPES = ["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo"]


def ligers(name):
    if hasattr(chunked, f"Liger{name}"):
        return getattr(chunked, f"Liger{name}")
    return getattr(pytest.importorskip("liger_kernel.transformers"), f"Liger{name}")


def assert_alike(ours, theirs, skipped=()):
    if isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype
        bounds.assert_within(ours, theirs, 1e-4, floor=1e-6)
        return
    assert type(ours) is type(theirs)
    assert len(ours) == len(theirs)
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if i not in skipped:
            assert_alike(a, b, skipped)


def compare(client, name, options, call, skipped=(), **keywords):
    """Results, but the metrics at the `skipped` places, and gradients."""
    modules = (
        getattr(lossd.torch, name)(**options, client=client),
        ligers(name)(**options, compiled=False),
    )
    outputs, gradients = [], []
    for module in modules:
        own = trainable(call)
        outputs.append(output := module(*positions(module, own), **keywords))
        gradients.append(torch.autograd.grad(0.5 * loss_of(output), leaves(own)))
    assert_alike(*outputs, skipped)
    for ours, theirs in zip(*gradients, strict=True):
        bounds.assert_gradient(ours, theirs, torch.float32)


@pytest.mark.parametrize("method", ["__init__", "forward"])
@pytest.mark.parametrize("name", MODULES)
def test_the_same_arguments_order_and_defaults(name, method):
    def listed(module):
        parameters = inspect.signature(getattr(module, method)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    # lossd's default for that depends on the loss's type.
    theirs = [(it, None if it == "epsilon_high" else value) for it, value in listed(ligers(name))]
    assert listed(getattr(lossd.torch, name)) == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.0, "weight_hard_loss": 0.0, "weight_soft_loss": 1.0},
        {"beta": 1.0, "chunk_size": 4},
        {"beta": 0.2, "temperature": 2.0, "weight_hard_loss": 0.3, "return_soft_hard_loss": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["FusedLinearJSDLoss", "FusedLinearCosineSimilarityLoss"])
def test_distillation(client, name, options):
    compare(client, name, options, random_call(lossd.JSD(), shape=(20,)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DPO", {}),
        ("DPO", {"use_ref_model": False, "compute_nll_loss": True, "alpha": 0.4}),
        ("DPO", {"average_log_prob": True, "beta": 0.5}),
        ("DPO", {"loss_type": "robust", "label_smoothing": 0.2}),
        ("DPO", {"loss_type": "exo_pair", "label_smoothing": 0.01}),
        # At its default tau, 0.05, float32 rounding alone sets two implementations 1e-4 apart.
        ("DPO", {"loss_type": "discopop", "discopop_tau": 0.3}),
        *(("DPO", {"loss_type": each}) for each in DPO_TYPES),
        ("ORPO", {}),
        ("ORPO", {"beta": 0.6, "compute_nll_loss": False}),
        ("SimPO", {}),
        ("SimPO", {"beta": 2.0, "gamma": 1.0, "alpha": 0.3, "label_smoothing": 0.1}),
        ("SimPO", {"compute_nll_loss": False}),
        ("CPO", {}),
        ("CPO", {"alpha": 0.0, "label_smoothing": 0.1, "average_log_prob": True}),
    ],
    ids=str,
)
def test_paired_losses(client, name, options):
    referenced = options.get("use_ref_model", name == "DPO")
    objective = lossd.DPO() if referenced else lossd.CPO()
    name = f"FusedLinear{name}Loss"
    compare(client, name, options, random_call(objective, ignored=0))
    compare(client, name, options, random_call(objective), skipped=(2, 3))  # The mean logits.


def test_orpos_nll_target(client):
    call = random_call(lossd.ORPO())
    call["nll_labels"] = call["labels"].clone()
    call["labels"][:, 0] = IGNORED
    compare(client, "FusedLinearORPOLoss", {}, call, skipped=(2, 3))


@pytest.mark.parametrize(
    "options",
    [{}, {"use_ref_model": True}, {"use_ref_model": True, "average_log_prob": True, "beta": 0.7}],
    ids=str,
)
def test_kto(client, options):
    for ignored, skipped, extra in ((0, (), {}), (0.3, (2, 3), {"kl_baseline": torch.ones(1)})):
        call = random_call(lossd.KTO(), ignored=ignored) | extra
        if not options:
            call = calls.without(call, "teacher_hidden", "teacher_head")
        compare(client, "FusedLinearKTOLoss", options, call, skipped)


@pytest.mark.parametrize("loss_type", GRPO_TYPES)
def test_each_type_of_grpo(client, loss_type):
    options = {"loss_type": loss_type, "max_completion_length": 9}
    options |= {"epsilon_high": 5.0} if loss_type == "cispo" else {}
    call = random_call(lossd.GRPO())
    compare(client, "FusedLinearGRPOLoss", options, call, num_items_in_batch=torch.tensor(50))
    ratios = (0.2 * noise(4, 7)).exp().where(call["labels"] != IGNORED, 1)
    call = calls.with_precomputed_reference(call)
    for each in (ratios, ratios[:, :1], ratios[:, 0]):
        compare(client, "FusedLinearGRPOLoss", options, call | {"sampling_ratios": each})


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.0, "use_ref_model": False},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.0},
        {"importance_sampling_level": "sequence", "epsilon_low": 0.02, "epsilon_high": 0.03},
        {"temperature": 0.7, "delta": 1.3, "use_bias_correction_kl": True, "beta": 0.5},
        {"loss_type": "cispo", "epsilon_high": 1.2},
        {"loss_type": "cispo", "epsilon_high": 0.2, "epsilon_low": 0.1, "delta": 2.0},
        {"loss_type": "sapo", "epsilon_low": 0.1, "epsilon_high": 0.28, "vespo_k_pos": 1.0},
        {"loss_type": "vespo", "epsilon_high": 0.28, "sapo_temperature_pos": 2.0},
        {"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 0.5},
        {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_pos": 2.0},
        {"loss_type": "vespo", "vespo_k_neg": 1.0, "vespo_lambda_neg": 0.5},
    ],
    ids=str,
)
def test_each_option_of_grpo(client, options):
    call = random_call(lossd.GRPO(temperature=options.get("temperature", 1)))
    if not options.get("use_ref_model", True):
        call = calls.without(call, "teacher_hidden", "teacher_head", "old_log_probs")
    compare(client, "FusedLinearGRPOLoss", options, call)


@pytest.mark.parametrize("total", [None, 90])
@pytest.mark.parametrize("loss_type", ["dapo", "bnpo"])
def test_grpo_counts_tokens_over_ranks(client, monkeypatch, loss_type, total):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group=None: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda count, op=None: count.add_(70))
    options, call = {"loss_type": loss_type}, random_call(lossd.GRPO())
    compare(client, "FusedLinearGRPOLoss", options, call, num_items_in_batch=total)


@pytest.mark.filterwarnings("ignore:Both ref_per_token_logps")
@pytest.mark.parametrize("dropped", [(), ("teacher_hidden",)], ids=str)
def test_grpo_takes_the_references_log_probabilities_over_its_model(client, dropped):
    call = random_call(lossd.GRPO())
    call["reference_log_probs"] = -noise(*call["labels"].shape).abs() - 3
    compare(client, "FusedLinearGRPOLoss", {}, calls.without(call, *dropped))


def test_dpo_ignores_the_options_of_other_types(client):
    options = {"loss_type": "hinge", "label_smoothing": 0.1, "discopop_tau": 0.5}
    compare(client, "FusedLinearDPOLoss", options, random_call(lossd.DPO(), ignored=0))
