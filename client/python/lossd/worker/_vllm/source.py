"""A teacher's states from vLLM's pooling engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from lossd import tokenizer_fingerprint
from lossd._base.arrays import Host, to_host
from lossd._base.log import logger
from lossd._models.failures import refusing, summary
from lossd.errors import InvalidArgument, Unavailable
from lossd.v1 import teacher_pb2
from lossd.worker._checkpoint import read_head
from lossd.worker._jobs import Job, not_finite
from lossd.worker._vllm import nodes, proof
from lossd.worker._vllm.launch import Launch, in_own_process
from lossd.worker._vllm.version import version_of

log = logger("lossd.worker")

# On a GPU that is several of vLLM's steps, which keeps a pipeline's stages busy.
_BATCH_TOKENS_ON_CPU, _BATCH_TOKENS_ON_GPU = 2048, 32768


class Vllm:
    """A Source. Constructing it raises InvalidArgument for a model that cannot be a teacher."""

    def __init__(self, name: str, launch: Launch, tokenizer: Any, batch_tokens: int | None) -> None:
        repo, args = launch.repo, launch.to_generate()
        default = _BATCH_TOKENS_ON_CPU if current_platform.is_cpu() else _BATCH_TOKENS_ON_GPU
        self.batch_tokens = batch_tokens or default
        head = read_head(
            repo.name, revision=repo.revision, trust_remote_code=repo.trust_remote_code
        )
        fingerprint = b"" if tokenizer is None else tokenizer_fingerprint(tokenizer)
        with refusing(f"vLLM cannot load {repo.name}"):
            self._nodes, config = nodes.FirstNode(args), args.create_model_config()
            bias = None if head.bias is None else head.bias.to(config.dtype)
            self.head = dataclasses.replace(head, weight=head.weight.to(config.dtype), bias=bias)
            # It has no max_length, so that workers with another --max-model-len may join.
            self.spec = teacher_pb2.TeacherSpec(
                name=name,
                version=version_of(repo, args, config.dtype, fingerprint),
                tokenizer=fingerprint,
                input_vocab=config.get_vocab_size(),
            )
            self._load(launch)

    def _load(self, launch: Launch) -> None:
        reference = None
        if not proof.is_recorded(self.spec.version):
            log.info(
                "proving the head of version %s, in a load of its own", self.spec.version.hex()
            )
            self._nodes.begin(nodes.GENERATE)
            reference = in_own_process(proof.own_log_probs, launch, self.spec.input_vocab)
        self._nodes.begin(nodes.POOL)
        self._llm = vllm.LLM.from_engine_args(nodes.arguments(launch, nodes.POOL))
        if reference is not None:
            (hidden,) = self._states([reference.tokens])
            if fault := proof.find_fault(reference, hidden, self.head):
                raise InvalidArgument(f"{launch.repo.name} cannot be a teacher: {fault}")
            proof.record(self.spec.version)

    def fault(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """Unavailable if vLLM fails, since it is then in no known state."""
        limit, some, tokens = self._llm.model_config.max_model_len, [], 0
        for job in jobs:
            if len(job.query) > limit:
                job.settle(f"it has {len(job.query)} tokens, past the --max-model-len of {limit}")
            else:
                some.append(job)
                tokens += len(job.query)
            if some and (tokens >= self.batch_tokens or job is jobs[-1]) and not stopping():
                self._run(some)
                some, tokens = [], 0

    def _run(self, jobs: Sequence[Job]) -> None:
        try:
            states = self._states([job.query.tokens for job in jobs])
        except Exception as error:
            raise Unavailable(f"vLLM no longer runs: {summary(error)}") from error
        for job, hidden in zip(jobs, states, strict=True):
            scored = hidden[torch.from_numpy(job.query.scored)].to(self.head.weight.dtype)
            job.settle(to_host(scored) if scored.isfinite().all() else not_finite(scored.dtype))

    def _states(self, sequences: Sequence[Host]) -> list[torch.Tensor]:
        outputs = self._llm.encode(
            [{"prompt_token_ids": tokens.tolist()} for tokens in sequences],
            vllm.PoolingParams(use_activation=False),  # Or each row is scaled to length 1.
            pooling_task="token_embed",
            use_tqdm=False,
        )
        return [output.outputs.data.cpu() for output in outputs]
