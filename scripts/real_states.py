"""Saves real hidden states and heads of GPT-2 and DistilGPT-2, for tests/e2e/test_real_models.py.

The test makes them itself where it can download the models. For a machine that cannot, run this
elsewhere and name the file in $LOSSD_REAL_STATES.
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
import transformers

MODELS = {"student": "distilbert/distilgpt2", "teacher": "openai-community/gpt2"}


@torch.no_grad()
def real_states(rows: int, vocab: int | None) -> dict[str, torch.Tensor]:
    """In bf16. With `vocab`, keeps that many rows of each head, and ignores labels beyond them."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODELS["student"])
    text = " ".join(pydoc_data.topics.topics["objects"].split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : rows + 1]
    labels = tokens[0, 1:]
    states = {"labels": labels.where(labels < (vocab or len(tokenizer)), -100)}
    for role, name in MODELS.items():
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
        states[f"{role}_hidden"] = model.base_model(tokens[:, :-1])[0][0].bfloat16()
        states[f"{role}_weight"] = model.get_output_embeddings().weight[:vocab].bfloat16()
    return states


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--vocab", type=int)
    args = parser.parse_args()
    torch.save(real_states(args.rows, args.vocab), args.file)
