"""Tiny random teachers, and the loss that their own logits give."""

import contextlib
import math
import os
import subprocess
import sys
import time

import tokenizers
import torch
import transformers

import lossd
from lossd._models.transform import transform_of
from lossd.worker import Worker
from tests.e2e.harness import eventually

VOCAB, HIDDEN, STUDENT_HIDDEN, MAX_LENGTH = 96, 32, 16, 128

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": MAX_LENGTH,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_OPTIONS = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "recurrent_gemma": {"logits_soft_cap": 2.0, "lru_width": HIDDEN, "num_hidden_layers": 3},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 16},
}


def tiny(kind="llama", seed=0, **options):
    """Its norms and biases are random too, so that leaving one out shows."""
    fields = _COMMON | _OPTIONS.get(kind, {}) | options
    torch.manual_seed(seed)
    if kind == "nested":
        config = transformers.AyaVisionConfig(
            text_config=fields | {"model_type": "cohere2", "logit_scale": 0.25},
            vision_config=_VISION | {"model_type": "siglip_vision_model"},
            image_token_index=VOCAB,
            alignment_intermediate_size=16,
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **fields)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


def with_logits(model, change):
    def alter(_, __, output):
        if hasattr(output, "logits"):  # Not where TRL goes round the head.
            output.logits = change(output.logits)

    model.register_forward_hook(alter)
    return model


def tokenizer(prefix="t"):
    words = tokenizers.models.WordLevel({f"{prefix}{i}": i for i in range(VOCAB)}, f"{prefix}0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)


def random_tokens(*shape, seed=0):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def student_for(tokens):
    """Hidden states and a weight."""
    generator = torch.Generator().manual_seed(1)
    hidden = torch.randn(*tokens.shape, STUDENT_HIDDEN, generator=generator)
    return hidden, torch.randn(VOCAB, STUDENT_HIDDEN, generator=generator) / 4


@torch.no_grad()
def own_logits(model, tokens):
    return model(input_ids=tokens.to(model.device)).logits[:, -tokens.shape[1] :].cpu().double()


def token_jsd(student_logits, teacher_logits):
    log_q, log_p = student_logits.double().log_softmax(-1), teacher_logits.log_softmax(-1)
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def local_losses(model, tokens):
    hidden, weight = student_for(tokens)
    return token_jsd(hidden @ weight.T, own_logits(model, tokens))


def remote_losses(client, tokens, **teacher):
    """Each token's, given the teacher's arguments of Client.compute."""
    hidden, weight = student_for(tokens)
    head = client.put_head("student", weight)
    return client.compute(lossd.JSD(), hidden=hidden, head=head, **teacher).per_row["loss"]


def losses_by_name(client, name, tokens):
    states = client.teacher(name, tokenizer(), wait=30)(tokens)
    return remote_losses(client, tokens, teacher_hidden=states)


@contextlib.contextmanager
def serving(name, model, address, servers=1, **options):
    """A worker that has registered. Its `passes` are the shapes that its model has run since."""
    worker = Worker(name, model, tokenizer(), address=address, **options)
    worker.passes = []

    def record(_, __, keywords):
        if keywords["input_ids"] is not None:
            worker.passes.append(tuple(keywords["input_ids"].shape))

    backbone = transform_of(model).backbone_of(model)
    with backbone.register_forward_pre_hook(record, with_kwargs=True), worker:
        eventually(lambda: worker.wait(0) or len(worker.servers) == servers, "it registers")
        yield worker


@contextlib.contextmanager
def teacher_process(tmp_path, *arguments, **variables):
    """Gives it with ready(), which waits for its ready file, and last_line(), once it has ended."""
    ready_file, log = tmp_path / "ready", tmp_path / "worker.log"
    ready_file.unlink(missing_ok=True)
    command = [sys.executable, "-m", "lossd", "teacher", *arguments]
    command += ["--ready-file", ready_file, "--exit-with-stdin"]

    def ready():
        deadline = time.monotonic() + 600
        while not ready_file.exists():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def last_line(status):
        assert process.wait(240) == status and not ready_file.exists(), log.read_text()
        assert "Traceback" not in log.read_text()
        return log.read_text().rstrip().rpartition("\n")[2]

    with (
        log.open("w") as stderr,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=stderr, env=os.environ | variables
        ) as process,
    ):
        process.ready, process.last_line = ready, last_line
        try:
            yield process
        finally:
            process.kill()
