"""Reads a model's head, and its final norm, without the rest of its weights."""

from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers import conversion_mapping, core_model_loading

from lossd import InvalidArgument, Norm, NotFound
from lossd._models import parts
from lossd._models.linear import linear_layer, refuse_quantised
from lossd._models.transform import transform_of
from lossd.worker._head import ModelHead
from lossd.worker._pretrained import Repo, reading, skeleton

_NORM_NAMES = ("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm")


def _keys_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(torch.load(path, "cpu", weights_only=True, mmap=True))
    with safetensors.safe_open(path, "pt") as file:
        return list(file.keys())


def files_by_key(repo: Repo) -> dict[str, str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := repo.file(name):
            return dict.fromkeys(_keys_in(path), name)
        if index := repo.json(f"{name}.index.json"):
            return dict(index["weight_map"])
    raise NotFound(f"{repo.name} has no model.safetensors, pytorch_model.bin or index of shards")


class _Checkpoint:
    """Tensors by their names in `model`, which may differ from those in the files."""

    def __init__(self, repo: Repo, model: Any) -> None:
        self._repo = repo
        self._files = files_by_key(repo)
        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        context: Any = (renamings, [], model.base_model_prefix, model.state_dict())
        self.keys = {core_model_loading.rename_source_key(k, *context)[0]: k for k in self._files}

    def read(self, name: str) -> torch.Tensor:
        if (key := self.keys.get(name)) is None:
            raise NotFound(f"{self._repo.name} has no weight {name}")
        if (path := self._repo.file(self._files[key])) is None:
            raise NotFound(f"{self._repo.name} lacks {self._files[key]}, which holds {key}")
        tensor: torch.Tensor
        if path.suffix != ".safetensors":
            tensor = torch.load(path, "cpu", weights_only=True, mmap=True)[key]
        else:
            with safetensors.safe_open(path, "pt") as file:
                tensor = file.get_tensor(key)
        return tensor

    def refuse_quantised(self, module: str) -> None:
        """Quantisers store scales or packed words beside a module's weight, or in its place."""
        for name, key in self.keys.items():
            if name.startswith(f"{module}.") and name[len(module) + 1 :] not in ("weight", "bias"):
                raise InvalidArgument(
                    f"the head of {self._repo.name} is quantised ({key}); lossd needs it in "
                    "bfloat16, float16 or float32"
                )


def _read_weight(model: Any, checkpoint: _Checkpoint) -> torch.Tensor:
    layer, embedding = linear_layer(model), model.get_input_embeddings()
    name = parts.module_name(model, layer)
    checkpoint.refuse_quantised(name)
    if f"{name}.weight" not in checkpoint.keys and layer.weight is embedding.weight:
        name = parts.module_name(model, embedding)
        checkpoint.refuse_quantised(name)
    weight = checkpoint.read(f"{name}.weight")
    refuse_quantised(f"{name}.weight", weight)
    if weight.shape != layer.weight.shape:
        raise InvalidArgument(
            f"{name}.weight has shape {tuple(weight.shape)}, but the config gives "
            f"{tuple(layer.weight.shape)}"
        )
    return weight


def _read_norm(model: Any, backbone: Any, checkpoint: _Checkpoint, hidden: int) -> Norm:
    """Tells the formula by running the model's own module, since class names do not say."""
    parents = (backbone, model.get_decoder())
    children = {name: child for parent in parents for name, child in parent.named_children()}
    module = next((children[name] for name in _NORM_NAMES if name in children), None)
    if module is None:
        raise InvalidArgument(f"found no final norm in {model.config.name_or_path}")
    name = parts.module_name(model, module)
    state = {key: checkpoint.read(f"{name}.{key}").float() for key in module.state_dict()}
    module.load_state_dict(state, assign=True)
    weight, bias = state.get("weight", torch.ones(hidden)), state.get("bias")
    eps = getattr(module, "eps", getattr(module, "variance_epsilon", 1e-5))

    if weight.shape == (hidden,) and eps is not None:
        x = torch.randn(2, hidden, generator=torch.Generator().manual_seed(0)) + 1
        x[1] *= eps**0.5  # Where a wrong eps shows.
        rms = torch.nn.functional.rms_norm(x, [hidden], eps=eps)
        layer = torch.nn.functional.layer_norm(x, [hidden], eps=eps)
        formulas: dict[Any, torch.Tensor]
        formulas = {"rms": weight * rms, "gemma_rms": (1 + weight) * rms, "layer": weight * layer}
        own = module(x).detach() - (0 if bias is None else bias)
        for kind, value in formulas.items():
            if (own - value).norm() <= 1e-4 * own.norm():
                return Norm(kind, weight, bias, eps)
    raise InvalidArgument(
        f"the final norm, {name}, is a {type(module).__name__}, which is not RMSNorm, Gemma's "
        "RMSNorm or LayerNorm on the head's input"
    )


def read_head(
    model: str,
    *,
    revision: str | None = None,
    with_norm: bool = False,
    trust_remote_code: bool = False,
) -> ModelHead:
    """The head of a model in a folder or on the Hub. Only the shards that hold it are fetched.

    `with_norm` adds the final norm, for hidden states that were taken before it.
    `trust_remote_code` runs the Python code that the model comes with.
    """
    repo = Repo(model, revision, trust_remote_code)
    if repo.file("adapter_config.json"):
        raise InvalidArgument(
            f"{model} has an adapter, which may change its head; merge it into its model first"
        )
    empty = skeleton(repo.config(), repo)
    transform = transform_of(empty)
    with reading(f"the head of {model}"):
        checkpoint = _Checkpoint(repo, empty)
        weight, bias, norm = _read_weight(empty, checkpoint), None, None
        if (layer := linear_layer(empty)).bias is not None:
            bias = checkpoint.read(f"{parts.module_name(empty, layer)}.bias")
        if with_norm:
            norm = _read_norm(empty, transform.backbone_of(empty), checkpoint, weight.shape[1])
        return ModelHead.of(transform, weight, bias, norm)
