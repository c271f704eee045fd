"""All of a model that decides its hidden states, in a form that can be compared and hashed."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import get_relative_import_files

from lossd._base.transfers import digests

# Where and how a model was saved, and how it generates, do not decide its logits.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "task_specific_params"}
_INCIDENTAL |= {"base_model_name_or_path", "revision", "inference_mode", "auto_mapping"}
_INCIDENTAL |= {"peft_version"}
# What one of PEFT's layers has besides its weights.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def essential(config: Any) -> Any:
    if isinstance(config, set):
        return sorted(config)
    if not isinstance(config, dict):
        return config
    return {
        str(key): essential(value)
        for key, value in config.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }


def settings(model: Any) -> str:
    """Its config, and those of its adapters, and which of them are on."""
    found = {"config": model.config.to_dict()}
    if adapters := getattr(model, "peft_config", None):
        found["adapters"] = {name: config.to_dict() for name, config in adapters.items()}
        found["active"] = vars(model).get("active_adapter")
        found["on"] = not vars(model).get("_adapters_disabled")
        found["layers"] = {
            name: [essential(getattr(module, key, None)) for key in _ADAPTER_STATE]
            for name, module in model.named_modules()
            if isinstance(getattr(type(module), "disable_adapters", None), property)
        }
    return json.dumps(essential(found), sort_keys=True, default=str)


def own_code(model: Any) -> str:
    """The checksums of the files that it came with, if it runs by them. Otherwise empty."""
    kinds = {type(each) for each in model.modules()}
    own = (it for it in kinds if it.__module__.startswith("transformers_modules."))
    paths = {Path(inspect.getfile(kind)) for kind in own}
    paths |= {Path(it) for path in paths for it in get_relative_import_files(path)}
    return "".join(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths))


def _as_halves(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return (torch.cat([data, data[:1]]) if len(data) % 2 else data).view(torch.bfloat16)


def weights(model: Any) -> bytes:
    """Reads every one, on the device where it lies: a version counter misses writes to `.data`."""
    state = sorted(model.state_dict().items())
    tensors = {name: it for name, it in state if isinstance(it, torch.Tensor) and it.numel()}
    contents = digests([_as_halves(tensor) for tensor in tensors.values()])
    digest = hashlib.sha256()
    for (name, tensor), each in zip(tensors.items(), contents, strict=True):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)} {each}".encode())
    return digest.digest()
