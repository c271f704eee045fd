"""Reads models, and their files, from a folder or the Hugging Face Hub."""

import contextlib
import copy
import importlib.util
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors

from lossd._models.failures import refusing
from lossd.errors import FailedPrecondition, InvalidArgument, NotFound

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def reading(what: str) -> contextlib.AbstractContextManager[None]:
    return refusing(f"cannot read {what}")


@dataclass(frozen=True)
class Repo:
    """A model's files: a folder, or a name on the Hub."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    def file(self, name: str) -> Path | None:
        """Downloads it if need be. None if the model has no such file."""
        if (folder := Path(self.name)).is_dir():
            return folder / name if (folder / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub_errors.EntryNotFoundError:
            return None
        except hub_errors.RevisionNotFoundError as error:
            raise NotFound(f"{self.name} has no revision {self.revision!r}") from error
        except hub_errors.GatedRepoError as error:
            raise NotFound(f"{self.name} is gated; ask for access, and set $HF_TOKEN") from error
        except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
            raise NotFound(
                f"{self.name} is neither a folder nor a model that you can see on the Hub"
            ) from error

    def json(self, name: str) -> Any:
        with reading(f"{name} of {self.name}"):
            path = self.file(name)
            return path and json.loads(path.read_bytes())

    def base(self) -> str | None:
        """The model that this adapts, if it is one of PEFT's adapters."""
        if self.file("config.json") or (adapter := self.json("adapter_config.json")) is None:
            return None
        with reading(f"adapter_config.json of {self.name}"):
            base = str(adapter["base_model_name_or_path"] or "")
        if not base or base == self.name:
            raise InvalidArgument(f"the adapter {self.name} does not name the model that it adapts")
        return base

    def config(self) -> Any:
        if (fields := self.json("config.json")) is None:
            at = f" at the revision {self.revision}" if self.revision else ""
            raise NotFound(
                f"found no config.json for {self.name}{at}; give a model's folder, or its name on "
                "the Hub if that is in reach"
            )
        if self.trust_remote_code and "auto_map" in fields:
            with reading(f"config.json of {self.name}"):
                return transformers.AutoConfig.from_pretrained(
                    self.name, revision=self.revision, trust_remote_code=True
                )
        # By way of a copy, since transformers refuses the encodings that Windows saves.
        with reading(f"config.json of {self.name}"), tempfile.TemporaryDirectory() as folder:
            if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
                hint = "; to run the code that it comes with, pass --trust-remote-code"
                raise InvalidArgument(
                    f"{self.name} has the model_type {kind!r}, which transformers "
                    f"{transformers.__version__} does not know{hint * ('auto_map' in fields)}"
                )
            Path(folder, "config.json").write_text(json.dumps(fields))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = self.name
        return config


def model_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The auto class that gives this model with its head."""
    if not config.is_encoder_decoder:
        if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise InvalidArgument(
        f"{config.name_or_path or 'this'} is a {config.model_type} model, and not a causal "
        "language model that transformers knows"
    )


def skeleton(config: Any, repo: Repo | None = None) -> Any:
    """The model without weights. Its code comes from `repo`, if that is trusted."""
    trusted = repo is not None and repo.trust_remote_code
    auto = model_class(config, trusted)
    has_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    options = {"code_revision": repo.revision} if repo and trusted and has_code else {}
    with (
        reading(f"the {config.model_type} config"),
        torch.random.fork_rng([]),
        torch.device("meta"),
    ):
        model = auto.from_config(
            copy.deepcopy(config), trust_remote_code=trusted, attn_implementation="eager", **options
        )
        model.tie_weights()  # Early versions of transformers 5 do not, on this device.
    return model


def _device_map(device: str | None) -> torch.device | str:
    gpus = torch.cuda.device_count()
    if device == "all":
        if not gpus:
            raise InvalidArgument("the device is all, but PyTorch sees no GPU; check the driver")
        return "balanced"
    if device in (None, "auto"):
        device = "cuda" if gpus else "cpu"
    try:
        place = torch.device(device)
    except RuntimeError:
        raise InvalidArgument(
            f"the device is {device!r}, but must be cpu, cuda[:N], all or auto"
        ) from None
    if place.type == "cuda" and (place.index or 0) >= gpus:
        raise InvalidArgument(
            f"the device is {device}, but PyTorch sees {gpus} GPUs; "
            "choose one of them or the cpu, or check the driver"
        )
    return place


def load_model(
    model: str,
    *,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A causal language model from a folder or the Hub.

    One of PEFT's adapters stands for the model that it names, with that adapter.

    Args:
        device: "cpu", "cuda[:N]", or "all" to spread it over the GPUs. Default: a GPU if any.
        dtype: "bfloat16", "float16" or "float32". Default: that of the checkpoint.
        trust_remote_code: runs the Python code that the model comes with.
    """
    device_map, repo = _device_map(device), Repo(model, revision, trust_remote_code)
    if base := repo.base():
        return _with_adapter(_load(Repo(base, None, trust_remote_code), device_map, dtype), repo)
    return _load(repo, device_map, dtype)


def _with_adapter(model: Any, adapter: Repo) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise FailedPrecondition(f"{adapter.name} is an adapter, which needs: pip install peft")
    import peft

    with reading(f"the adapter {adapter.name}"):
        return peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision)


def _load(repo: Repo, device_map: torch.device | str, dtype: str | None) -> Any:
    model, revision, config = repo.name, repo.revision, repo.config()
    with reading(f"the model {model}"):
        loaded, report = model_class(config, repo.trust_remote_code).from_pretrained(
            model,
            config=config,
            generation_config=transformers.GenerationConfig(),
            revision=revision,
            dtype=dtype or "auto",
            device_map=device_map,
            trust_remote_code=repo.trust_remote_code,
            use_kernels=False,  # On a GPU it would download code from the Hub, and fail offline.
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InvalidArgument(
            f"{model} lacks {len(missing)} of its weights, such as {missing[0]}, which would be "
            "left random"
        )
    return loaded


def load_tokenizer(
    model: str, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """The model's tokenizer, or None if it comes without one."""
    repo = Repo(model, revision, trust_remote_code)
    with reading(f"the tokenizer of {model}"):
        described = Repo(base, None, trust_remote_code) if (base := repo.base()) else repo
        for each in (repo, described):
            if any(each.file(name) for name in _TOKENIZER_FILES):
                return transformers.AutoTokenizer.from_pretrained(
                    each.name,
                    config=described.config() if described.file("config.json") else None,
                    revision=each.revision,
                    trust_remote_code=trust_remote_code,
                )
    return None
