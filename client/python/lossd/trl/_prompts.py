"""Adds a teacher's own prompts to the data that TRL's SFTTrainer prepares."""

from collections.abc import Callable
from typing import Any

from lossd import InvalidArgument
from lossd._models.own_loss import IGNORED
from lossd.transformers._prompts import PROMPT_IDS, check_has_prompts, sample_prompt


def with_prompts(
    prepare: Callable[[Any], Any],
    dataset: Any,
    source: str | Callable[[Any], Any],
    tokenizer: Any,
    packing: bool,
) -> Any:
    """prepare(dataset), with the column PROMPT_IDS. `source` sees the samples as given."""
    if packing:
        raise InvalidArgument(
            "packing cannot be used with a teacher's prompt, since TRL then drops the other "
            "columns; use padding_free"
        )
    options = {}
    if (features := getattr(dataset, "features", None)) is not None:
        from datasets import List, Value  # The first prompts may be empty, and tell no type.

        options["features"] = type(features)({**features, PROMPT_IDS: List(Value("int64"))})
    prepared = prepare(
        dataset.map(lambda it: {PROMPT_IDS: sample_prompt(it, source, tokenizer)}, **options)
    )

    def check(sample: Any) -> None:
        check_has_prompts(bool(sample[PROMPT_IDS]) and sample["labels"][0] != IGNORED)

    return prepared.map(check)
