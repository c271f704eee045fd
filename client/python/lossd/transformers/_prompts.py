"""A teacher's own prompts, from a trainer's data to token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from lossd._models.own_loss import IGNORED
from lossd.errors import InvalidArgument

PROMPT_IDS = "teacher_prompt_ids"
"""The column in which lossd.trl and `lossd precompute` keep them."""

# Padding, which says that the student's tokenizer has made a batch's prompts. A collator does not
# know the teacher, and a key of its own would reach the model's forward.
_BY_THE_STUDENT = IGNORED - 1


def prompt_ids(prompt: Any, tokenizer: Any, sample: Mapping[str, Any] | None = None) -> list[int]:
    """Of text, messages or token ids. None has none, and so keeps the student's prompt."""
    if isinstance(prompt, Mapping):  # As a tokenizer gives them.
        prompt = prompt.get("input_ids", prompt)
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if prompt is None or (isinstance(prompt, str | list | tuple) and not prompt):
        return []
    if isinstance(prompt, list | tuple) and all(isinstance(each, Integral) for each in prompt):
        return list(map(int, prompt))
    is_chat = isinstance(prompt, list | tuple) and all(isinstance(it, Mapping) for it in prompt)
    if not is_chat and not isinstance(prompt, str):
        raise InvalidArgument(
            f"a teacher's prompt is {prompt!r:.80}, but must be text, messages or token ids"
        )
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    if not callable(tokenizer):
        raise InvalidArgument("a teacher's prompt that is not token ids needs tokenizer=")
    if is_chat:
        options = (sample or {}).get("chat_template_kwargs") or {}
        prompt = tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True, **options
        )
    is_rendered = is_chat or bool(tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
    return list(tokenizer(prompt, add_special_tokens=not is_rendered)["input_ids"])


def _is_text(prompt: Any) -> bool:
    """Or messages."""
    is_filled = isinstance(prompt, str | list | tuple) and len(prompt) > 0
    return is_filled and isinstance(prompt[0], str | Mapping)


def sample_prompt(
    sample: Mapping[str, Any], source: str | Callable[[Any], Any], tokenizer: Any
) -> list[int]:
    """From a column, or a function of the sample."""
    if not callable(source) and source not in sample:
        raise InvalidArgument(
            f"the teacher's prompt is to be in the column {source!r}, but the data has only "
            f"{', '.join(sample)}"
        )
    return prompt_ids(source(sample) if callable(source) else sample[source], tokenizer, sample)


def check_source(source: object) -> None:
    if not isinstance(source, str | None) and not callable(source):
        raise InvalidArgument(
            f"teacher_prompt is a {type(source).__name__}, but must be a column or a function"
        )


def check_has_prompts(first_has_label: Any) -> None:
    if torch.as_tensor(first_has_label).any():
        raise InvalidArgument(
            "a sequence has a label on its first token, and so no prompt for the teacher's to "
            "replace; use prompts and completions, or give the prompt the label -100"
        )


def padded(prompts: Sequence[Sequence[int]]) -> torch.Tensor:
    rows = torch.full((len(prompts), max([1, *map(len, prompts)])), IGNORED)
    for row, prompt in zip(rows, prompts, strict=True):
        row[: len(prompt)] = torch.as_tensor(prompt)
    return rows


@dataclass(frozen=True)
class TeacherPrompt:
    """A batch's key, or a function of the student's prompt."""

    source: str | Callable[[list[int]], Any]
    tokenizer: Any

    def __post_init__(self) -> None:
        check_source(self.source)

    @property
    def key(self) -> str | None:
        return self.source if isinstance(self.source, str) else None

    def of_batch(self, batch: Mapping[str, Any], across: bool) -> Any:
        """As a lossd.Teacher takes them. `across` is for a teacher with another tokenizer."""
        if callable(source := self.source):
            return lambda own: prompt_ids(source(own), self.tokenizer)
        if (given := batch.get(source)) is None:
            raise InvalidArgument(
                f"the batch lacks {source!r}, which is to have the teacher's prompts; under a "
                "Trainer, wrap its collator in lossd.transformers.PromptCollator"
            )
        if across and isinstance(given, torch.Tensor) and (given == _BY_THE_STUDENT).any():
            raise InvalidArgument(
                "PromptCollator has tokenised the teacher's prompts with the student's tokenizer; "
                "with teacher_tokenizer, give it the teacher's as tokenizer="
            )
        if isinstance(given, torch.Tensor | Mapping):
            return given
        return [prompt_ids(each, self.tokenizer) for each in given]


@dataclass(frozen=True)
class PromptCollator:
    """A collator that also batches a column of the teacher's prompts, which others cannot pad.

    `tokenizer` is the teacher's, for prompts that are text or messages. By default it is the
    collator's, which a teacher with another tokenizer refuses.
    """

    collator: Callable[[list[Any]], Any]
    column: str
    tokenizer: Any = None

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> Any:
        own = self.tokenizer
        tokenizer = getattr(self.collator, "tokenizer", None) if own is None else own
        batch = self.collator([{k: v for k, v in it.items() if k != self.column} for it in samples])
        rows = padded([sample_prompt(it, self.column, tokenizer) for it in samples])
        if own is None and any(_is_text(it[self.column]) for it in samples):
            rows = torch.nn.functional.pad(rows, (0, 1), value=_BY_THE_STUDENT)
        batch[self.column] = rows
        return batch
