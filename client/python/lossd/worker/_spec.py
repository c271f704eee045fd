"""How a worker describes its model to a server."""

import hashlib
import json
from typing import Any

import torch

from lossd import tokenizer_fingerprint
from lossd._base.travel import digests
from lossd.v1 import teacher_pb2

# Where and how a model was saved, and how it generates, do not decide its logits.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "task_specific_params"}


def _essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        str(key): _essential(value)
        for key, value in config.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }


def _version(model: Any, tokenizer: bytes) -> bytes:
    """Reads every weight once, on the device where it lies."""
    config = json.dumps(_essential(model.config.to_dict()), sort_keys=True, default=str)
    digest = hashlib.sha256(config.encode() + tokenizer)
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            even = torch.cat([data, data[:1]]) if len(data) % 2 else data
            contents = digests([even.view(torch.bfloat16)]) if len(data) else ()
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)} {contents}".encode())
    return digest.digest()[:16]


def describe(name: str, model: Any, tokenizer: Any) -> teacher_pb2.TeacherSpec:
    """All but the head's reference."""
    fingerprint = b"" if tokenizer is None else tokenizer_fingerprint(tokenizer)
    text = model.config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None) or 0
    return teacher_pb2.TeacherSpec(
        name=name,
        version=_version(model, fingerprint),
        tokenizer=fingerprint,
        input_vocab=len(model.get_input_embeddings().weight),
        max_length=positions if positions > 0 else None,
    )
