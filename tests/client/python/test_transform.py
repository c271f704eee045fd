"""lossd forms a model's own logits, or refuses the model by name."""

import contextlib
import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import lossd
import lossd.torch
import lossd.transformers
from lossd._models.transform import transform_of
from lossd.worker import head_of, read_head, scale_and_softcap
from lossd.worker._version import Version
from tests.bounds import assert_loss, assert_within
from tests.client.python import families
from tests.client.python.worker_support import (
    VOCAB,
    local_losses,
    losses_by_name,
    random_tokens,
    save,
    serving,
    tiny,
    with_logits,
)

TOKENS = 3 + random_tokens(2, 6) % 40
# Their heads have several layers, or their states see later tokens.
REFUSED = """
    bert big_bird camembert cpmant data2vec-text electra ernie megatron-bert modernbert-decoder
    nemotron_h_omni paligemma prophetnet rembert roberta roberta-prelayernorm roc_bert roformer
    xlm-roberta xlm-roberta-xl xlnet xmod
"""
MUST_BE_BUILT = """
    chameleon cohere2_vision falcon_h1 gemma4 gpt2 inkling_text llama llama4 llava mamba minicpm3
    opt qwen2_vl qwen3 recurrent_gemma xlstm
"""


def at_least(count):
    """That many of the 294 families of transformers 5.27, less each that an older one lacks."""
    return count - (294 - len(families.kinds())) * families.IS_OLDER


def assert_forms(head, hidden, own):
    logits = torch.nn.functional.linear(hidden, head.weight, head.bias) * head.logit_scale
    if head.softcap is not None:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    masked = own < -1e30
    assert logits.isneginf().equal(masked)
    assert_within(logits[~masked], own[~masked], 1e-4)


@pytest.fixture
def one_thread():
    """Tiny models spend longer waiting for other threads than computing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def built():
    """Each family that runs: its name, a model, and one like it without weights."""
    found = []
    for kind, auto in families.classes():
        # It may need an image, another package, or sizes of its own.
        with contextlib.suppress(Exception), torch.no_grad():
            model, empty = families.build(kind, auto)
            model(input_ids=TOKENS, use_cache=False)
            found.append((kind, model, empty))
    return found


@pytest.mark.usefixtures("one_thread")
@pytest.mark.filterwarnings("ignore")
def test_every_family_gives_its_own_loss_or_is_refused_by_name(built):
    reproduced, refused = set(), {}
    batch = {"input_ids": TOKENS, "labels": TOKENS.where(TOKENS % 3 > 0, -100), "use_cache": False}
    for kind, model, _ in built:
        model = copy.deepcopy(model)
        routes = hasattr(model.config.get_text_config(), "output_router_logits")
        inputs = batch | ({"output_router_logits": True} if routes else {})
        try:
            own = model(**inputs).loss
        except Exception:  # Its own code cannot make one.
            continue
        try:
            output = lossd.transformers.apply(model)(**inputs)
        except lossd.InvalidArgument as error:
            assert type(model).__name__ in str(error)
            refused[kind] = str(error)
            continue
        assert output.logits is None, kind
        assert_within(output.loss, own, 1e-5, kind)
        reproduced.add(kind)
    assert reproduced >= set(MUST_BE_BUILT.split()) and len(reproduced) >= at_least(240)
    assert "prophetnet" in refused and len(refused) <= 5, refused


@pytest.mark.usefixtures("one_thread")
@pytest.mark.filterwarnings("ignore")
def test_every_family_gives_its_own_logits_or_is_refused_by_name(built):
    """A family that is new in transformers may be either."""
    reproduced, refused = set(), set()
    for kind, model, empty in built:
        own = model(input_ids=TOKENS, use_cache=False).logits
        try:
            teacher = Version(kind, model, b"", watched=True)
        except lossd.InvalidArgument as error:
            assert type(model).__name__ in str(error)
            refused.add(kind)
            continue
        hidden = teacher.backbone(TOKENS)
        for head in (teacher.head, head_of(model)):
            assert_forms(head, hidden, own)
        assert transform_of(empty) == transform_of(model) and teacher.fault() is None, kind
        reproduced.add(kind)
    assert reproduced >= set(MUST_BE_BUILT.split()) and len(reproduced) >= at_least(230)
    expected = {it for it in REFUSED.split() if it in families.kinds() or not families.IS_OLDER}
    assert refused >= expected, expected - refused
    assert len(refused) <= len(expected) + 3, refused - expected


def llava_around_granite():
    config = families.shrunk(transformers.LlavaConfig(text_config={"model_type": "granite"}))
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def family(kind, auto="AutoModelForImageTextToText"):
    return families.build(kind, auto)[0]


UNLIKE_THEIR_CONFIGS = {
    "inkling": lambda: family("inkling_text", "AutoModelForCausalLM"),
    "chameleon": lambda: family("chameleon"),
    "cohere2_vision": lambda: family("cohere2_vision"),
    "llava": llava_around_granite,
    "llama": lambda: tiny(final_logit_softcapping=2.0, logit_scale=3.0),
}


@pytest.mark.parametrize("kind", UNLIKE_THEIR_CONFIGS)
def test_a_checkpoints_head_is_that_of_its_code_and_not_of_its_config(kind, tmp_path):
    model = UNLIKE_THEIR_CONFIGS[kind]()
    hidden, own = model.model(input_ids=TOKENS)[0], model(input_ids=TOKENS).logits
    assert_forms(read_head(save(model, tmp_path)), hidden, own)
    for given in (model, model.config):
        if kind in ("inkling", "chameleon"):
            with pytest.raises(lossd.InvalidArgument, match=r"removes some tokens.*head_of"):
                scale_and_softcap(given)
        else:
            assert scale_and_softcap(given) == (1, None)


def test_a_scale_of_the_hidden_states_is_found_exactly():
    config = family("inkling_text", "AutoModelForCausalLM").config
    config.unpadded_vocab_size = None
    assert scale_and_softcap(config) == (1 / 24, None)


def mask(logits):
    return logits.index_fill(-1, torch.tensor([5, VOCAB - 1]), -torch.inf)


@pytest.mark.both_routes
@pytest.mark.parametrize("change", [mask, lambda z: 2 * torch.tanh(0.4 * z)], ids=["mask", "cap"])
def test_a_hook_that_masks_or_caps_reaches_the_loss(client, connect, request, change):
    model, served = with_logits(tiny("phi"), change), connect(workspace="256MiB")
    hidden, head = model.model(TOKENS)[0], head_of(model)
    loss = lossd.torch.fused_loss(
        lossd.CrossEntropy(),
        *(hidden, head.weight, head.bias),
        **dict(logit_scale=head.logit_scale, softcap=head.softcap, labels=TOKENS + 3),
        client=client,
    ).loss
    own = torch.nn.functional.cross_entropy(model(TOKENS).logits.mT, TOKENS + 3)
    assert_loss(loss, own)
    for ours, theirs in zip(
        *(torch.autograd.grad(each, [*model.lm_head.parameters()]) for each in (loss, own)),
        strict=True,
    ):
        assert_within(ours, theirs, 1e-4)
    with serving(request.node.name, model, served.address):
        expected = local_losses(with_logits(copy.deepcopy(model), lambda z: z.clamp(-1e4)), TOKENS)
        assert_loss(losses_by_name(served, request.node.name, TOKENS), expected)


def before_the_head(change, kind="llama"):
    model = tiny(kind)
    model.lm_head.register_forward_pre_hook(lambda _, inputs: change(inputs[0]))
    return model


class NormalHead(torch.nn.Linear):
    def forward(self, states):
        return states @ torch.nn.functional.normalize(self.weight).T


def with_normal_head():
    model = tiny()
    model.lm_head.__class__ = NormalHead
    return model


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: with_logits(tiny(), lambda z: z.clamp(-100, 100)), "more to its head's output"),
        (lambda: with_logits(tiny(), lambda z: z + 1e-3), "more to its head's output"),
        (lambda: with_logits(tiny(), lambda z: z.flip(-1)), "more to its head's output"),
        (lambda: with_logits(tiny(), lambda z: z.roll(1, 1)), "more to its head's output"),
        (lambda: with_logits(tiny(), lambda z: z[:, -1:]), "shape"),
        (lambda: with_logits(tiny("gemma2"), mask), "masks tokens after a softcap"),
        (lambda: before_the_head(lambda x: x / x.norm(dim=-1, keepdim=True)), "hidden states"),
        (lambda: before_the_head(lambda x: x / 2, "phi"), "but not its head's bias"),
        (with_normal_head, "NormalHead"),
        (lambda: peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"])), "lora"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_anything_else_is_refused_by_name(make, words):
    for ask in (head_of, scale_and_softcap):
        with pytest.raises(lossd.InvalidArgument, match=f"ForCausalLM.*{words}"):
            ask(make())


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fully_sharded(model):
    mesh = init_device_mesh("cpu", (1,))
    for unit in (*model.model.layers, model.lm_head, model):
        fsdp.fully_shard(unit, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp2": fully_sharded,
    "fsdp1": lambda model: fsdp.FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=lambda **_: True
    ),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "peft-in-ddp": lambda model: torch.nn.parallel.DistributedDataParallel(
        peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
        )
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("one_rank")
def test_a_wrapped_model_is_asked_in_the_middle_of_a_step_and_does_not_notice(wrap):
    def step(ask):
        model = WRAPPERS[wrap](tiny("granite", attention_dropout=0.5).train())
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
        if ask:
            assert scale_and_softcap(model) == (1 / 3, None)
        loss.backward()
        gradients = [it.grad for it in model.parameters() if it.grad is not None]
        local = [it.to_local() if wrap == "fsdp2" else it for it in gradients]
        return local, torch.rand(1), [module.training for module in model.modules()]

    torch.testing.assert_close(step(ask=True), step(ask=False), rtol=0, atol=0)
