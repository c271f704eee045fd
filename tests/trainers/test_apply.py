"""A model with lossd's loss gives what its own code does, and is otherwise unchanged."""

import copy
import inspect
import pickle
import threading

import accelerate
import peft
import pytest
import torch
import transformers

import lossd
from lossd.transformers import apply
from tests import bounds
from tests.client.python import families
from tests.client.python.worker_support import with_logits
from tests.trainers import applied_runs, models
from tests.trainers.applied_runs import with_lora

BATCH = applied_runs.collate(applied_runs.samples(4))


def gradients(model, loss):
    names, weights = zip(
        *((n, w) for n, w in model.named_parameters() if w.requires_grad), strict=True
    )
    return dict(zip(names, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True))


def assert_as_its_own(model, client=None, batch=BATCH, own=None, **keywords):
    own = own or copy.deepcopy(model)
    ours, theirs = (each(**batch, **keywords) for each in (apply(model, client=client), own))
    assert ours.logits is None and ours.keys() == theirs.keys() - {"logits"}
    bounds.assert_within(ours.loss, theirs.loss, 1e-5)
    expected = gradients(own, theirs.loss)
    for name, gradient in gradients(model, ours.loss).items():
        bounds.assert_within(gradient, expected[name], 1e-4, name, floor=1e-7)
    return ours, theirs


def lora(**options):
    return with_lora(models.build("scaled"), **options)


def two_adapters():
    model = lora()
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    return model


def changed(model, change):
    change(model)
    return model


def hooked():
    model = models.build("llama")
    model.lm_head.register_forward_pre_hook(lambda _, given: (given[0].tanh(),))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 3)
    return model


def with_bias(model):
    torch.manual_seed(0)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(models.VOCAB))
    return model


MODELS = {kind: lambda kind=kind: models.build(kind) for kind in ("tied", "capped", "recurrent")}
MODELS |= {
    "biased": lambda: with_bias(models.build("llama")),
    "hooked": hooked,
    "lora": lora,
    "lora-tied": lambda: with_lora(models.build("tied"), targets=["embed_tokens", "lm_head"]),
    "lora-biases": lambda: with_lora(with_bias(models.build("llama")), ["lm_head"], lora_bias=True),
    "lora-twice": two_adapters,
    "lora-merged": lambda: changed(lora(), lambda it: it.lm_head.merge()),
    "lora-disabled": lambda: changed(lora(), lambda it: it.lm_head.enable_adapters(False)),
    "lora-on-a-trained-base": lambda: lora().requires_grad_(),
    "head-as-a-copy": lambda: lora(targets=["v_proj"], modules_to_save=["lm_head"]),
    "learned-prompt": lambda: peft.get_peft_model(
        models.build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.both_routes
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_its_gradients_are_the_models_own(client, kind):
    assert_as_its_own(MODELS[kind](), client)


def test_peft_may_come_afterwards():
    assert_as_its_own(with_lora(apply(models.build("scaled"))), own=lora())


def test_the_vocabulary_may_be_resized_afterwards():
    both = [apply(models.build("llama")), models.build("llama")]
    for model in both:
        torch.manual_seed(0)
        model.resize_token_embeddings(models.VOCAB + 5, mean_resizing=False)
    assert_as_its_own(both[0], own=both[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.lm_head.register_forward_hook(lambda _, __, logits: logits / 2),
        lambda it: setattr(it.config, "final_logit_softcapping", None),
    ],
    ids=["a hook", "its config"],
)
def test_so_may_its_logits_change(change):
    ours, own = (changed(it, change) for it in (apply(MODELS["capped"]()), MODELS["capped"]()))
    bounds.assert_within(ours(**BATCH).loss, own(**BATCH).loss, 1e-5)


def test_a_mixture_of_experts_keeps_its_auxiliary_loss():
    ours, theirs = assert_as_its_own(models.build("experts"), output_router_logits=True)
    assert ours.aux_loss == theirs.aux_loss > 0


PACKED = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)


@pytest.mark.parametrize(
    ("batch", "keywords"),
    [
        (BATCH, {"num_items_in_batch": torch.tensor(77)}),
        (BATCH, {"num_items_in_batch": 77}),
        (BATCH, {"shift_labels": BATCH["labels"].flip(0)}),
        (BATCH | {"labels": BATCH["labels"].clamp(min=0)}, {"ignore_index": 0}),
        (PACKED(applied_runs.samples(4)), {"use_cache": False}),
        (BATCH, {"output_hidden_states": True}),
    ],
    ids=["items", "items-as-a-number", "shift_labels", "ignore_index", "packed", "hidden_states"],
)
def test_the_keywords_of_a_loss_are_honoured(batch, keywords):
    assert_as_its_own(models.build("llama"), batch=batch, **keywords)


def test_labels_may_be_int32_positional_or_all_ignored():
    model, expected = apply(models.build("llama")), models.build("llama")(**BATCH).loss
    bounds.assert_loss(model(**BATCH | {"labels": BATCH["labels"].int()}).loss, expected)
    names = list(inspect.signature(model.forward).parameters)
    loss, *_ = model(*map(BATCH.get, names[: names.index("labels") + 1]), return_dict=False)
    bounds.assert_loss(loss, expected)
    nothing = model(**BATCH | {"labels": torch.full_like(BATCH["labels"], -100)}).loss
    assert nothing == 0 and not gradients(model, nothing)["lm_head.weight"].any()


def test_an_objective_has_its_options():
    logits = models.build("llama")(**BATCH).logits[:, :-1].flatten(0, 1)
    labels = BATCH["labels"][:, 1:].flatten()
    model = apply(models.build("llama"), objective=lossd.CrossEntropy(label_smoothing=0.2))
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2)
    bounds.assert_loss(model(**BATCH).loss, expected)


def test_no_logits_exist():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            out = function(*arguments, **keywords or {})
            if isinstance(out, torch.Tensor) and out.shape[-1:] == (8192,):
                self.size = max(self.size, out.numel())
            return out

    model = apply(models.build("wide"))
    with Largest() as largest:
        model(**BATCH).loss.backward()
    assert largest.size == len(BATCH["labels"]) * 8192


def test_without_labels_and_in_generate_it_is_unchanged():
    own, model = models.build("capped"), apply(models.build("capped"))
    ids = BATCH["input_ids"][:1, :4]
    assert model(ids).logits.equal(own(ids).logits)
    assert model(**BATCH, skip_logits=False).logits.equal(own(**BATCH).logits)
    assert inspect.signature(model.forward) == inspect.signature(own.forward)
    assert model.generate(ids, max_new_tokens=5).equal(own.generate(ids, max_new_tokens=5))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(ids, use_cache=False).logits.equal(own(ids).logits)


def test_another_thread_gets_logits_in_the_middle_of_a_loss():
    model, ids, seen = apply(models.build("llama")), BATCH["input_ids"], []

    def meanwhile(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: seen.append(model(ids).logits))
        thread.start()
        thread.join()

    handle = model.model.norm.register_forward_hook(meanwhile)
    assert model(**BATCH).logits is None
    assert seen[0].equal(models.build("llama")(ids).logits)


def test_a_failed_call_leaves_the_model_as_it_was():
    model = apply(models.build("llama"))
    head, names = model.lm_head, set(vars(model)) | set(vars(model.lm_head))
    with pytest.raises(lossd.InvalidArgument, match="999"):
        model(**BATCH | {"labels": torch.full_like(BATCH["labels"], 999)})
    assert model.lm_head is head and set(vars(model)) | set(vars(head)) == names


def test_the_backbone_is_still_compiled_and_only_once():
    graphs = []
    torch.compiler.reset()
    model = apply(models.build("llama"))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    expected = models.build("llama")(**BATCH).loss
    bounds.assert_loss(compiled(**BATCH).loss, expected)
    first = len(graphs)
    compiled(**BATCH).loss.backward()
    assert len(graphs) == first and any("embedding" in each.code for each in graphs)


@pytest.mark.both_routes
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_its_own_weights_and_lossds_loss(client, clone):
    model = apply(models.build("tied"), client=client)
    model(**BATCH)
    other, expected = clone(model), model(**BATCH).loss
    model.lm_head.weight.data.zero_()
    output = other(**BATCH)
    output.loss.backward()
    assert output.logits is None and output.loss == expected
    assert other.lm_head.weight.grad.any() and model.lm_head.weight.grad is None


def test_a_replica_for_data_parallel_runs_its_own_modules():
    replica, other = (
        apply(models.build("llama"))._replicate_for_data_parallel(),
        models.build("llama", 2),
    )
    replica._modules.update(other._modules)
    output = replica(**BATCH)
    assert output.logits is None
    bounds.assert_loss(output.loss, other(**BATCH).loss)


@pytest.mark.parametrize("applied_first", [True, False])
def test_accelerate_wraps_copies_and_unwraps_it_as_it_would_a_method(applied_first):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, own = (
        accelerate.Accelerator(cpu=True, mixed_precision="bf16"),
        models.build("llama"),
    )
    first, second = (apply, accelerator.prepare)[:: 1 if applied_first else -1]
    model = second(first(models.build("llama")))
    assert inspect.signature(model.forward) == inspect.signature(own.forward)
    other = copy.deepcopy(model)
    other(**BATCH).loss.backward()
    assert other.lm_head.weight.grad.any() and model.lm_head.weight.grad is None
    assert pickle.loads(pickle.dumps(model))(**BATCH).logits is None
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    output = pickle.loads(pickle.dumps(model))(**BATCH)
    assert output.logits is None
    bounds.assert_within(output.loss, own(**BATCH).loss, 1e-5)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_ligers_forward_serves_if_it_came_first_and_is_refused_if_it_comes_later():
    forward = pytest.importorskip("liger_kernel.transformers.model.llama").lce_forward
    model = models.build("llama").train()
    model.forward = forward.__get__(model)
    assert_as_its_own(model, own=models.build("llama"), use_cache=False)
    model.forward = forward.__get__(model)
    with pytest.raises(lossd.InvalidArgument, match="fused_linear_cross_entropy"):
        model(**BATCH)


def test_it_saves_and_loads_as_before(tmp_path):
    for name, model in (("ours", apply(models.build("tied"))), ("own", models.build("tied"))):
        model.save_pretrained(tmp_path / name)
    for path in (tmp_path / "own").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()


def test_a_head_that_accelerate_has_offloaded_is_loaded_for_the_loss():
    model = accelerate.cpu_offload(models.build("llama"), torch.device("cpu"))
    with torch.no_grad():
        bounds.assert_loss(apply(model)(**BATCH).loss, models.build("llama")(**BATCH).loss)
    assert model.lm_head.weight.is_meta
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert model(**BATCH).logits is None


def test_the_base_of_a_head_with_lora_goes_up_once(server, served):
    model = apply(with_lora(models.build("wide", seed=5)), client=served)
    optimizer = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], 0.1)
    before = server.metric("received_bytes_total")
    for _ in range(3):
        model(**BATCH).loss.backward()
        optimizer.step()
    # The adapter is padded to the base's 16 columns here.
    sent = (server.metric("received_bytes_total") - before) / model.lm_head.weight.nbytes
    assert sent == pytest.approx(1 + 3, abs=0.1)
    assert sum(head.frozen_columns > 0 and head.vocab == 8192 for head in served.list_heads()) == 1


def with_own_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()
    return model


def with_patched_head(model):
    model.lm_head.forward = lambda hidden: hidden @ model.lm_head.weight.T / 2
    return model


REFUSED = {
    "LlamaForCausalLM, lm_head, .* patched": lambda: with_patched_head(models.build("llama")),
    "LlamaForCausalLM: it does more": lambda: with_logits(models.build("llama"), torch.sin),
    "LlamaForCausalLM: it is not the mean": lambda: with_own_loss(models.build("llama")),
    "GraniteForCausalLM, lm_head, .* plain LoRA": lambda: lora(use_dora=True),
    "LlamaModel has no language-model head": lambda: models.build("llama").model,
    "Linear, but must be a causal": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_be_proved_is_refused_by_name_and_left_alone(message):
    model = REFUSED[message]()
    with pytest.raises(lossd.InvalidArgument, match=message):
        apply(model)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("change", [with_own_loss, with_patched_head])
def test_so_is_one_that_is_changed_afterwards(change):
    with pytest.raises(lossd.InvalidArgument, match="LlamaForCausalLM"):
        change(apply(models.build("llama")))(**BATCH)


def test_an_adapter_for_each_sample_is_refused_on_the_head():
    with pytest.raises(lossd.InvalidArgument, match="adapter_names"):
        apply(lora().eval())(**BATCH, adapter_names=["default", "__base__"] * 2)


def test_a_z_loss_that_reads_the_logits_is_refused():
    model = families.build("bamba", "AutoModelForCausalLM")[0]
    model.z_loss_coefficient = 0.1
    with pytest.raises(lossd.InvalidArgument, match="the loss of BambaForCausalLM"):
        apply(model)


@pytest.mark.parametrize("objective", [lossd.DPO(), lossd.CrossEntropy(reduction="sum"), "kl"])
def test_an_objective_that_is_no_mean_over_tokens_is_refused(objective):
    with pytest.raises(lossd.InvalidArgument, match="the objective is"):
        apply(models.build("llama"), objective=objective)
