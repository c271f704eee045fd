"""Proves that a head times vLLM's states gives the log-probabilities that vLLM itself gives."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import vllm

from lossd._base.arrays import Host
from lossd.worker._checks import logits_of
from lossd.worker._head import ModelHead
from lossd.worker._vllm import nodes
from lossd.worker._vllm.launch import Launch

_TOKENS, _TOP = 32, 20


class Reference(NamedTuple):
    tokens: Host
    ids: Host
    """[tokens - 1, top]: the likeliest after each token."""
    log_probs: Host


def own_log_probs(launch: Launch, input_vocab: int) -> Reference:
    """From a load of its own, since an engine that gives states has no head."""
    llm = vllm.LLM.from_engine_args(nodes.arguments(launch, nodes.GENERATE))
    length = min(_TOKENS, llm.model_config.max_model_len - 1)
    tokens = np.random.default_rng(0).integers(max(1, input_vocab // 2), size=length)
    top = min(_TOP, input_vocab)
    asked = vllm.SamplingParams(max_tokens=1, prompt_logprobs=top, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens.tolist()}, asked, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    rows = [
        sorted(((it.logprob, token) for token, it in row.items()), reverse=True)[:top]
        for row in output.prompt_logprobs[1:]
    ]
    log_probs, ids = np.array(rows).transpose(2, 0, 1)
    return Reference(tokens, ids.astype(np.int64), log_probs)


def find_fault(reference: Reference, hidden: torch.Tensor, head: ModelHead) -> str | None:
    """`hidden` has the states of the reference's tokens.

    A row's error is relative to how far its likeliest logits stand out. The median row counts,
    since two loads may round a token over to another expert.
    """
    logits, ids = logits_of(hidden[:-1], head), torch.from_numpy(reference.ids)
    if ids.max() >= logits.shape[1]:
        return "vLLM gives probability to tokens that its head lacks"
    errors = logits.log_softmax(-1).gather(1, ids) - torch.from_numpy(reference.log_probs)
    spreads = logits.gather(1, ids) - logits.median(1, keepdim=True).values
    error = float((errors.norm(dim=1) / spreads.norm(dim=1)).median())
    if error <= (1e-3 if head.weight.dtype == torch.float32 else 3e-2):
        return None
    return (
        f"its head, with the logit scale {head.logit_scale:g} and softcap {head.softcap}, does not "
        f"turn vLLM's states into vLLM's log-probabilities (relative error {error:.2g})"
    )


def _record(version: bytes) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "lossd", "proved", f"{version.hex()}-vllm-{vllm.__version__}")


def is_recorded(version: bytes) -> bool:
    return os.path.exists(_record(version))


def record(version: bytes) -> None:
    """Where the cache cannot be written, the next start proves it again."""
    with contextlib.suppress(OSError):
        _record(version).parent.mkdir(parents=True, exist_ok=True)
        _record(version).touch()
