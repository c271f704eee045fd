"""Tiny random language models, and a tokenizer for them."""

import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(29)]
VOCAB = len(WORDS) + 3
# The scales and softcaps are strong enough that a run without them is far from one with them.
KINDS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5, "tie_word_embeddings": False}),
    "scaled": ("granite", {"logits_scaling": 0.4, "hidden_size": 24}),
    "padded": ("llama", {"vocab_size": VOCAB + 8}),
    "wide": ("llama", {"vocab_size": 8192}),
    "absolute": ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "recurrent": ("recurrent_gemma", {"logits_soft_cap": 0.5, "num_hidden_layers": 3}),
    "unread-keys": ("llama", {"final_logit_softcapping": 0.5, "logit_scale": 3.0}),
    "experts": ("mixtral", {"num_local_experts": 3, "router_aux_loss_coef": 0.5}),
}
TEACHERS = ("capped", "scaled", "padded")


def tokenizer(words=WORDS):
    vocab = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def build(kind, seed=1):
    model_type, options = KINDS[kind]
    sizes = dict(vocab_size=VOCAB, hidden_size=16, intermediate_size=32, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2)
    sizes |= dict(pad_token_id=0, eos_token_id=1, bos_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **sizes | options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def padded_batch():
    """input_ids, attention_mask and next-token labels, with padding on either side."""
    ids = torch.randint(3, VOCAB, (4, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, :2] = mask[2, -3:] = 0
    return ids, mask, ids[:, 1:].where((mask[:, 1:] & mask[:, :-1]).bool(), -100)
