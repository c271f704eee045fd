"""A loss on a causal model's next tokens: what it is, and where it runs."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lossd._base.checks import TOP_K, check_integers
from lossd._models.own_loss import IGNORED, next_labels
from lossd._models.padding import padded_right
from lossd.client import Client
from lossd.engine import Engine
from lossd.errors import InvalidArgument
from lossd.objectives import KL, Cosine, CrossEntropy, Divergence, Objective
from lossd.routes import Route
from lossd.teacher import Teacher
from lossd.tokenizers import TokenizerPair
from lossd.transformers._across import start_across
from lossd.transformers._prompts import TeacherPrompt, check_has_prompts
from lossd.transformers._teachers import check_readable, start_teacher

# The keys of a batch that decide what its teacher reads and scores.
_FOR_THE_TEACHER = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cu_seq_lens_q",
    "labels",
    "shift_labels",
    "ignore_index",
)


class Batch(NamedTuple):
    inputs: dict[str, Any]
    """For the model."""
    targets: dict[str, Any]
    """The keywords of lossd.torch.fused_loss that do not describe the student."""


class TokenLoss:
    """Immutable, so copies of a model share it.

    A pickle has a server's address or a folder's path, a teacher's version, and no credentials.
    """

    def __init__(
        self,
        objective: Objective | None,
        teacher: Teacher | None,
        route: Route,
        precision: str | None,
        cut_vocab: bool,
        prompt: TeacherPrompt | None = None,
        pair: TokenizerPair | None = None,
    ) -> None:
        """`pair` is for a teacher with another tokenizer."""
        if objective is None:
            objective = CrossEntropy() if teacher is None else KL()
        is_mean = isinstance(objective, CrossEntropy) and objective.reduction == "mean"
        if not isinstance(objective, Divergence) and not (is_mean and teacher is None):
            raise InvalidArgument(
                f"the objective is {objective!r}, but must be a divergence such as lossd.KL() or, "
                "without a teacher, lossd.CrossEntropy() with its default reduction"
            )
        if prompt is not None and teacher is None:
            raise InvalidArgument("teacher_prompt needs teacher=")
        if pair is not None and isinstance(objective, Cosine):
            raise InvalidArgument(
                "Cosine compares two models' logits, and so needs one tokenizer; with "
                "teacher_tokenizer, use lossd.KL(), JSD() or TVD()"
            )
        self.objective, self.teacher, self.route, self.pair = objective, teacher, route, pair
        self.precision, self.cut_vocab, self.prompt = precision, cut_vocab, prompt

    def __deepcopy__(self, memo: object) -> "TokenLoss":
        return self

    def __getstate__(self) -> dict[str, Any]:
        route, teacher = self.route, self.teacher
        place = teacher and (teacher.folder or teacher.client.address)
        return vars(self) | {
            "route": route.address if isinstance(route, Client) else route,
            "teacher": None,
            "_named": teacher and (place, teacher.info.name, teacher.info.version),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["route"], str):
            self.route = Client(state["route"])
        if state["_named"]:
            del self.teacher

    @functools.cached_property
    def teacher(self) -> Teacher | None:
        """After unpickling, so that a model loads without its server."""
        place, name, version = vars(self)["_named"]
        if isinstance(place, str):
            teacher = Client(place).teacher(name, None, version=version)
        else:
            teacher = Engine().teacher(place, None, version=version)
        teacher.route = self.route
        return teacher

    @property
    def distils(self) -> bool:
        return isinstance(self.objective, Divergence)

    @property
    def is_plain(self) -> bool:
        """The cross-entropy that a model has of its own."""
        return self.objective == CrossEntropy()

    @property
    def keywords(self) -> tuple[str, ...]:
        """What it takes from a batch, and the model does not."""
        key = self.prompt and self.prompt.key
        return (*(TOP_K if self.distils else ()), *([key] if key else ()))

    def start(self, batch: Mapping[str, Any], shifts: bool = True) -> None:
        """Sets the teacher going on a batch that is to come. Its faults are left for then."""
        if self.teacher is not None and isinstance(batch, Mapping):
            read = {
                name: batch[name] for name in (*_FOR_THE_TEACHER, *self.keywords) if name in batch
            }
            with contextlib.suppress(InvalidArgument):
                if batch.get("labels") is not None or batch.get("shift_labels") is not None:
                    self.prepare(read, shifts)
                elif self.prompt is None and self.pair is None:
                    # A loop that makes its labels later may score any token.
                    check_readable(read)
                    start_teacher(self.teacher, padded_right(read))

    def prepare(self, inputs: dict[str, Any], shifts: bool = True) -> Batch:
        """From the keywords of a model's forward, with labels. It sets the teacher going."""
        targets = {name: inputs[name] for name in TOP_K if name in inputs}
        prompts = self.prompt and self.prompt.of_batch(inputs, across=self.pair is not None)
        inputs = {name: it for name, it in inputs.items() if name not in (*TOP_K, *self.keywords)}
        if self.distils and self.teacher is None and not targets:
            raise InvalidArgument(
                f"{type(self.objective).__name__} needs teacher=, or {' and '.join(TOP_K)} in each "
                "batch"
            )
        if self.teacher is not None:
            check_readable(inputs)
            # With a cache, transformers lets packed sequences see each other.
            inputs = padded_right(inputs) | {"use_cache": False}
        ignored = inputs.get("ignore_index", IGNORED)
        labels: torch.Tensor | None = inputs.get("shift_labels")
        check_integers("labels", inputs["labels"] if labels is None else labels)
        if labels is None:
            if prompts is not None:
                check_has_prompts(inputs["labels"][:, 0] != ignored)
            labels = next_labels(inputs["labels"], ignored) if shifts else inputs["labels"]
        if self.teacher is not None:
            if (mask := inputs.get("attention_mask")) is not None:
                labels = labels.where(mask.to(labels.device) != 0, ignored)
            if self.pair is None:
                scored = labels != ignored
                targets["teacher_hidden"] = start_teacher(self.teacher, inputs, scored, prompts)
            else:
                targets |= start_across(self.teacher, self.pair, inputs, labels, prompts, ignored)
        targets |= {"labels": labels, "ignore_index": ignored, "client": self.route}
        # It changes only gradients.
        targets |= {"precision": self.precision if torch.is_grad_enabled() else None}
        cuts = self.cut_vocab and self.pair is None
        return Batch(inputs, targets | {"cut_vocab": cuts or None})
