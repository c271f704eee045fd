"""Tiny models of three families, and the loss across tokenizers from their whole logits."""

import torch
import transformers

from tests import tokenizer_kinds as kinds

TOKENIZERS = {
    "student": lambda: kinds.byte_level(0, "chatml"),
    "kin": lambda: kinds.byte_level(0, "chatml"),
    "bytes": lambda: kinds.byte_level(1, "headers", merges=60, bos="<|begin|>"),
    "pieces": lambda: kinds.sentencepiece(2, "turns"),
}
TEACHERS = ("kin", "bytes", "pieces")


def tokenizer(name="student"):
    return TOKENIZERS[name]()


def build(name="student"):
    """Its head has a few rows more than its tokenizer has tokens."""
    own, seed = tokenizer(name), list(TOKENIZERS).index(name)
    config = transformers.LlamaConfig(
        vocab_size=len(own) + 3,
        hidden_size=16 + 8 * seed,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        bos_token_id=own.bos_token_id,
        eos_token_id=own.eos_token_id,
        pad_token_id=own.pad_token_id,
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def chats(count=4):
    return [
        {
            "prompt": [{"role": "user", "content": kinds.text(seed, 2 + seed % 3)}],
            "completion": [{"role": "assistant", "content": kinds.text(50 + seed, 5 - seed % 4)}],
            "hint": kinds.text(100 + seed, 3),
        }
        for seed in range(count)
    ]


def samples(count=4):
    """The chats in the student's tokens."""
    own, made = tokenizer(), []
    for chat in chats(count):
        prompt = own.apply_chat_template(chat["prompt"], add_generation_prompt=True).input_ids
        ids = own.apply_chat_template(chat["prompt"] + chat["completion"]).input_ids
        made.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return made


def collate(samples, side="right"):
    own = tokenizer()
    own.padding_side = side
    return dict(transformers.DataCollatorForSeq2Seq(own)(samples))


def labelled(samples):
    return sum(label != -100 for it in samples for label in it["labels"])


def kl(p, q):
    return (p * (p.clamp(min=1e-300).log() - q.clamp(min=1e-300).log())).sum()


def jsd(p, q, beta=0.5):
    mixed = beta * p + (1 - beta) * q
    return beta * kl(p, mixed) + (1 - beta) * kl(q, mixed)


def by_class(probabilities, classes, count):
    """A row beyond the tokenizer's tokens is in class 0."""
    classes = torch.nn.functional.pad(torch.tensor(classes), (0, len(probabilities) - len(classes)))
    return probabilities.new_zeros(count).index_add(0, classes, probabilities)


def summed_loss(student, teacher, pair, sample, divergence=kl, prompt=None):
    """Of one sequence that has no padding, in float64, and the rows that are in its spans."""
    ids, labels = torch.tensor([sample["input_ids"]]), [*sample["labels"][1:], -100]
    lined = pair.align(ids, torch.tensor([labels]), prompts=prompt)
    q = student(ids).logits[0].double().softmax(-1)
    with torch.no_grad():
        p = teacher(torch.tensor(lined.input_ids)).logits[0].double().softmax(-1)
    positions, count = lined.span_positions[0], 1 + max(*pair.classes, *pair.teacher_classes)
    total = q.new_zeros(())
    for row in (positions == 0).nonzero()[0]:
        theirs, own = p[lined.teacher_rows[0, row]], q[row]
        if not pair.is_same:
            theirs = by_class(theirs, pair.teacher_classes, count)
            own = by_class(own, pair.classes, count)
        total = total + divergence(theirs, own)
        if weight := float(lined.span_weights[0, row]):
            rows = [at for at in range(row, len(labels)) if positions[at] == at - row]
            within = lined.span_starts == row
            spans = (
                p[lined.span_entries[within], lined.span_labels[within]].prod(),
                q[rows, [labels[at] for at in rows]].prod(),
            )
            total = total + weight * divergence(*(torch.stack([it, 1 - it]) for it in spans))
    return total, int((positions >= 0).sum())


def expected(student, teacher, pair, samples, divergence=kl, prompts=None):
    """The mean loss of the labelled rows, and the share of them that is scored."""
    sums = [
        summed_loss(student, teacher, pair, sample, divergence, prompt)
        for sample, prompt in zip(samples, prompts or [None] * len(samples), strict=True)
    ]
    return tuple(sum(each) / labelled(samples) for each in zip(*sums, strict=True))


def gradient(model, loss):
    trained = [it for it in model.parameters() if it.requires_grad]
    return torch.cat([it.flatten() for it in torch.autograd.grad(loss, trained)])


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()
