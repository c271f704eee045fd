"""Small tokenizers of each kind that TokenizerPair takes, with chat templates.

Each is trained in a moment on a seeded corpus, and is the same in every process. Two seeds give
vocabularies that overlap in part. Every call returns a new object, which a test may change.
"""

import collections
import functools
import itertools
import math
import random
import re

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

PHRASES = [
    *["The", "sky", "is", "blue", "because", "the", "air", "scatters", "light", "and", "there"],
    *["then", "answer", "Hello", "world", "what", "why", "user", "assistant", "system", "café"],
    *["201", "2019", "3.14", "1,000", "42", "7", "+", "=", "?", "."],
    *["你好", "世界", "天空是蓝色的", "🙂", "👍🏽", "🎉"],
    *["def f(x):\n    return x", "if (a != b) {\r\n\treturn;\r\n}", "\n\n"],
]

_TURNS = "{% for m in messages %}"
_DEFAULT = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
)
TEMPLATES = {
    # As Qwen's and SmolLM's, with a default system prompt.
    "chatml": _DEFAULT + _TURNS + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # As Llama 3's, which trims each message.
    "headers": "{{ bos_token or '' }}" + _TURNS + "<|head|>{{ m.role }}<|body|>\n\n"
    "{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
    # As Gemma 2's, which has no system role.
    "turns": "{{ bos_token or '' }}" + _TURNS + "{% if m.role == 'system' %}"
    "{{ raise_exception('no system role') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    # As Llama 2's, whose delimiters are ordinary text.
    "inst": "{{ bos_token or '' }}" + _TURNS + "{% if m.role == 'system' %}"
    "<<SYS>>\n{{ m.content }}\n<</SYS>>\n\n{% elif m.role == 'user' %}"
    "[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} {{ eos_token }}{% endif %}"
    "{% endfor %}",
}
MARKERS = {
    None: [],
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "headers": ["<|head|>", "<|body|>", "<|eot|>"],
    "turns": ["<start_of_turn>", "<end_of_turn>"],
    "inst": [],
}


def text(seed, phrases=12):
    """English, numbers, Chinese, emoji and code, with no white space at either end."""
    return " ".join(random.Random(seed).choices(PHRASES, k=phrases)).strip() or "blue"


def _corpus(seed):
    return " ".join(random.Random(seed).choices(PHRASES, k=150))


@functools.cache
def _merges(words, count):
    """Byte-pair encoding, with ties broken by the alphabet."""
    words, merges = [list(word) for word in words], []
    for _ in range(count):
        pairs = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        if not pairs:
            break
        merges.append(best := max(sorted(pairs), key=pairs.get))
        for word in words:
            for at in range(len(word) - 1):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = ["".join(best)]
    return merges


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def _wrapped(backend, template, bos, eos, added, **named):
    backend.add_special_tokens([*filter(None, [bos, eos]), "<pad>", *MARKERS[template]])
    backend.add_tokens(list(added))
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token="<pad>",
        chat_template=TEMPLATES.get(template),
        **named,
    )


def byte_level(
    seed=0, template=None, *, merges=120, bos=None, eos="<|endoftext|>", nfc=False, added=()
):
    """Byte-level BPE, as GPT-2 has. With `nfc` it normalises as Qwen does."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learnt = _merges(tuple(word for word, _ in splitter.pre_tokenize_str(_corpus(seed))), merges)
    vocab = _numbered([*sorted(splitter.alphabet()), *map("".join, learnt)])
    backend = Tokenizer(models.BPE(vocab, learnt))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    if nfc:
        backend.normalizer = normalizers.NFC()
    return _wrapped(backend, template, bos, eos, added)


def sentencepiece(
    seed=0, template=None, *, merges=80, bos="<s>", dummy="first", unigram=False, added=()
):
    """BPE or Unigram with byte fallback, as Llama 2 has. Most Chinese and emoji fall back.

    `dummy` says where a space is put before the text: "first", "always" (after special tokens too),
    "never", or "legacy" (always, and even before another space).
    """
    words = re.findall("▁*[A-Za-z]+|▁+|[!-~你好]", _corpus(seed).replace(" ", "▁"))
    learnt = _merges(tuple(words), merges)
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = _numbered([*sorted({*"".join(words)}), *map("".join, learnt)])
    if unigram:
        scores = [(piece, -5 - math.log(2 + rank)) for piece, rank in pieces.items()]
        model = models.Unigram([*((piece, 0.0) for piece in reserved), *scores], 0, True)
    else:
        vocab = _numbered([*reserved, *pieces])
        model = models.BPE(vocab, learnt, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    if dummy == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=dummy, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (dummy != "never"))
    backend.add_special_tokens(reserved[:3])
    return _wrapped(backend, template, bos, "</s>", added, unk_token="<unk>")
