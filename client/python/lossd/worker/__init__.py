"""Serves a Hugging Face causal model as a teacher. docs/distillation.md describes it."""

from lossd.worker._checkpoint import read_head
from lossd.worker._head import ModelHead, head_of, scale_and_softcap
from lossd.worker._pretrained import load_model, load_tokenizer
from lossd.worker._worker import Worker

__all__ = [
    "ModelHead",
    "Worker",
    "head_of",
    "load_model",
    "load_tokenizer",
    "read_head",
    "scale_and_softcap",
]
