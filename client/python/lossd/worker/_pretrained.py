"""Reads models, and their files, from a folder or the Hugging Face Hub."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors

from lossd.errors import Error, InvalidArgument, NotFound

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def summary(error: BaseException) -> str:
    """The first line of another library's error, with the next if it only leads to that."""
    if isinstance(error, KeyError):
        return f"{error} is missing, or is not a known value"
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Bad files make transformers and its readers raise errors that have no base in common."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InvalidArgument(f"cannot read {what}: {summary(error)}") from error


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the Hub."""

    name: str
    revision: str | None = None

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

    def config(self) -> Any:
        if (fields := self.json("config.json")) is None:
            at = f" at the revision {self.revision}" if self.revision else ""
            raise NotFound(
                f"found no config.json for {self.name}{at}; give a model's folder, or its name on "
                "the Hub if that is in reach"
            )
        # By way of a copy, since transformers refuses the encodings that Windows saves.
        with reading(f"config.json of {self.name}"), tempfile.TemporaryDirectory() as folder:
            if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
                raise InvalidArgument(
                    f"{self.name} has the model_type {kind!r}, which transformers "
                    f"{transformers.__version__} does not know"
                )
            Path(folder, "config.json").write_text(json.dumps(fields))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = self.name
        return config


def model_class(config: Any) -> Any:
    """The auto class that gives this model with its head."""
    if not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise InvalidArgument(
        f"{config.name_or_path} is a {config.model_type} model, and not a causal language model"
    )


def _device_map(device: str | None) -> torch.device | str:
    if device == "all":
        return "auto"
    gpus = torch.cuda.device_count()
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
    model: str, *, revision: str | None = None, device: str | None = None, dtype: str | None = None
) -> Any:
    """A causal language model from a folder or the Hub. No code of the model's own is run.

    Args:
        device: "cpu", "cuda[:N]", or "all" to spread it over the GPUs. Default: a GPU if any.
        dtype: "bfloat16", "float16" or "float32". Default: that of the checkpoint.
    """
    device_map = _device_map(device)
    config = Source(model, revision).config()
    with reading(f"the model {model}"):
        loaded, report = model_class(config).from_pretrained(
            model,
            config=config,
            generation_config=transformers.GenerationConfig(),
            revision=revision,
            dtype=dtype or "auto",
            device_map=device_map,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU it would download code from the Hub, and fail offline.
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InvalidArgument(
            f"{model} lacks {len(missing)} of its weights, such as {missing[0]}, which would be "
            "left random"
        )
    return loaded


def load_tokenizer(model: str, *, revision: str | None = None) -> Any:
    """The model's tokenizer, or None if it comes without one."""
    source = Source(model, revision)
    with reading(f"the tokenizer of {model}"):
        if not any(source.file(name) for name in _TOKENIZER_FILES):
            return None
        return transformers.AutoTokenizer.from_pretrained(
            model, config=source.config(), revision=revision, trust_remote_code=False
        )
