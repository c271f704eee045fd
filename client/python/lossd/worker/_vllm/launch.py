"""How vLLM is started: with the user's options, once to generate and once to give states."""

import contextlib
import dataclasses
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import psutil
from vllm import EngineArgs
from vllm.config import PoolerConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from lossd.errors import InvalidArgument
from lossd.worker._pretrained import Repo

_Value = TypeVar("_Value")

_OURS = ("model", "runner", "convert", "pooler_config", "logprobs_mode", "max_logprobs")


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"neither lossd nor vLLM takes these options: {message}")


@dataclass(frozen=True)
class Launch:
    repo: Repo
    dtype: str | None
    options: tuple[str, ...]
    """As `vllm serve` takes them."""

    def _given(self) -> Any:
        parser = EngineArgs.add_cli_args(_Parser(prog="vllm"))
        given, default = parser.parse_args(list(self.options)), parser.parse_args([])
        for name in _OURS:
            if getattr(given, name) != getattr(default, name):
                raise InvalidArgument(f"vLLM's --{name.replace('_', '-')} is for lossd to set")
        given.model, given.revision = self.repo.name, self.repo.revision
        given.trust_remote_code, given.dtype = self.repo.trust_remote_code, self.dtype or "auto"
        given.skip_tokenizer_init = (
            given.skip_tokenizer_init or self.repo.file("tokenizer_config.json") is None
        )
        return EngineArgs.from_cli_args(given)

    def to_generate(self) -> Any:
        return dataclasses.replace(self._given(), runner="generate")

    def to_pool(self) -> Any:
        given = self._given()
        return dataclasses.replace(
            given,
            runner="pooling",
            dtype=self.to_generate().create_model_config().dtype,  # Its own choice may be another.
            convert="embed",
            pooler_config=PoolerConfig(task="token_embed"),
            hf_overrides={"head_dtype": "model", **(given.hf_overrides or {})},
            enable_prefix_caching=False,  # It would not be read.
        )


def kill_with_children(pid: int | None) -> None:
    """vLLM's workers outlive their parent if they are waiting for another node."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def exit_with_parent() -> None:
    def watch(parent: Any) -> None:
        parent.join()
        kill_with_children(os.getpid())

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def in_own_process(work: Callable[..., _Value], *arguments: object) -> _Value:
    """Only the end of its process surely gives back all the memory that an engine has taken."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent) as pool:
        return pool.submit(work, *arguments).result()
