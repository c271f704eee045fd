"""All that decides the states of a model under vLLM, as a fingerprint."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lossd import _core
from lossd.errors import NotFound
from lossd.worker._checkpoint import files_by_key
from lossd.worker._fingerprint import essential
from lossd.worker._pretrained import Repo

# How a model is spread over devices, and how much it runs at once, change only its rounding.
_DECISIVE = (
    *("quantization", "quantization_config", "kv_cache_dtype", "disable_sliding_window"),
    *("hf_overrides", "hf_config_path", "code_revision", "model_impl"),
)
_READERS, _BLOCK_BYTES = 8, 16 << 20


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(_core.checksum(np.frombuffer(block, np.uint8)))
    return digest.hexdigest()


def _file(repo: Repo, name: str) -> Path:
    if (path := repo.file(name)) is None:
        raise NotFound(f"{repo.name} lacks {name}")
    return path


def version_of(repo: Repo, args: Any, dtype: object, tokenizer: bytes) -> bytes:
    """It reads every file of the weights, which vLLM then finds in the page cache."""
    config, names = repo.json("config.json"), sorted(set(files_by_key(repo).values()))
    with ThreadPoolExecutor(_READERS) as pool:
        weights = list(pool.map(lambda name: _checksum(_file(repo, name)), names))
    has_code = repo.trust_remote_code and "auto_map" in config
    code = sorted(_file(repo, "config.json").parent.glob("*.py")) if has_code else []
    described = {
        "config": essential(config),
        "dtype": str(dtype),
        "options": {name: getattr(args, name, None) or None for name in _DECISIVE},
        "random": args.load_format == "dummy",
        "weights": weights,
        "code": list(map(_checksum, code)),
    }
    text = json.dumps(described, sort_keys=True, default=str)
    return hashlib.sha256(b"vllm " + text.encode() + tokenizer).digest()[:16]
