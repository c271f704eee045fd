"""A data set as TRL's SFTTrainer would give it to a teacher, tokenised by TRL's own code."""

import contextlib
import glob
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from trl.chat_template_utils import get_training_chat_template
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from lossd._base.arrays import Host
from lossd._base.query import TeacherQuery
from lossd._models.failures import summary
from lossd._models.own_loss import IGNORED
from lossd._served.prompts import with_prompt
from lossd._served.tokens import Layout, integers
from lossd.errors import Error, InvalidArgument, NotFound
from lossd.tokenizers import TokenizerPair
from lossd.transformers._prompts import PROMPT_IDS
from lossd.trl._prompts import with_prompts

_BUILDERS = {".jsonl": "json", ".json": "json", ".ndjson": "json", ".parquet": "parquet"}
_SAMPLES_AT_ONCE = 256


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except StopIteration:
        raise InvalidArgument(f"cannot {what}: it has no samples") from None
    except FileNotFoundError as error:
        raise NotFound(f"cannot {what}: {summary(error)}") from error
    except Exception as error:  # datasets wraps the cause in an error that does not tell it.
        raise InvalidArgument(f"cannot {what}: {summary(error.__cause__ or error)}") from error


def load(name: str, config: str | None, split: str) -> Any:
    """From a file, a folder or the Hub."""
    path = Path(name)
    suffixes = map(str.lower, reversed(path.suffixes))  # The last may be a compression's.
    builder = next((_BUILDERS[it] for it in suffixes if it in _BUILDERS), None)
    if path.is_file() and builder is None:
        raise InvalidArgument(f"{name} must end in one of {', '.join(_BUILDERS)}")
    if builder is not None and not path.exists():
        raise NotFound(f"there is no file {name}")
    with _reading(f"read the data set {name}"):
        if path.is_file():
            return datasets.load_dataset(builder, data_files=glob.escape(name), split=split)
        if (path / "state.json").is_file():
            return datasets.load_from_disk(name)
        if (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(name)[split]
        return datasets.load_dataset(name, config, split=split)


@dataclass(frozen=True)
class Preparation:
    """What SFTConfig has of these, and `teacher_prompt` as the trainer takes it."""

    max_length: int | None
    text_field: str
    assistant_only: bool
    packing: str | None
    teacher_prompt: str | None
    all_tokens: bool
    """Whether states are kept for the tokens that the trainer would not score."""
    processes: int | None
    pair: TokenizerPair | None
    """For a student whose tokenizer is not the teacher's."""


class Samples:
    def __init__(self, dataset: Any, tokenizer: Any, how: Preparation) -> None:
        self._how = how
        _check_columns(dataset, tokenizer, how)
        with _reading("tokenise the data set"):
            prepared = _prepare(dataset, tokenizer, how)
        used = {"input_ids", "labels", "seq_lengths", PROMPT_IDS}
        if how.teacher_prompt is None:
            used.remove(PROMPT_IDS)
        self._data = prepared.select_columns(sorted(used & set(prepared.column_names)))

    def __len__(self) -> int:
        return len(self._data)

    def queries(self, samples: range) -> Iterator[list[TeacherQuery]]:
        for start in samples[::_SAMPLES_AT_ONCE]:
            some = self._data[start : min(start + _SAMPLES_AT_ONCE, samples.stop)]
            for number, values in enumerate(zip(*some.values(), strict=True), start):
                yield list(self._of_sample(number, dict(zip(some, values, strict=True))))

    def _of_sample(self, number: int, sample: dict[str, Any]) -> Iterator[TeacherQuery]:
        """Several, if it is packed."""
        ids, labels, prompt = (
            integers(f"{name} of sample {number}", sample.get(name, []))
            for name in ("input_ids", "labels", PROMPT_IDS)
        )
        if ids.ndim != 1 or labels.shape != ids.shape:
            raise InvalidArgument(
                f"sample {number} must have a list of input_ids, and as many labels"
            )
        ends = itertools.accumulate(sample.get("seq_lengths") or [len(ids)])
        for begin, end in itertools.pairwise([0, *ends]):
            shifted = np.append(labels[begin + 1 : end], IGNORED)
            if not (own := self._as_read(ids[begin:end], shifted, prompt[prompt >= 0])).rows:
                continue
            tokens = own.tokens.clip(-1, np.iinfo(np.int32).max).astype(np.int32)
            # With the last token too, so that a caller may also ask for the whole sequence.
            whole = self._how.all_tokens or own.scored[:-1].all()
            yield TeacherQuery.of(tokens) if whole else TeacherQuery(tokens, own.scored)

    def _as_read(self, ids: Host, shifted_labels: Host, prompt: Host) -> TeacherQuery:
        """One sequence, as the teacher reads it."""
        if (pair := self._how.pair) is None or not len(ids):
            return with_prompt(TeacherQuery(ids, shifted_labels != IGNORED), prompt)
        read = pair.align(
            ids[None], shifted_labels[None], prompts=[prompt] if len(prompt) else None
        )
        (query,) = Layout.of(read.input_ids, read.attention_mask, None, read.scored).queries()
        return query


def _check_columns(dataset: Any, tokenizer: Any, how: Preparation) -> None:
    forms = (
        ["input_ids"],
        ["prompt", "completion"],
        ["messages"],
        ["conversations"],
        [how.text_field],
    )
    used = next((it for it in forms if set(it) <= set(dataset.column_names)), None)
    if not len(dataset):
        raise InvalidArgument("the data set has no samples")
    if used is None:
        raise InvalidArgument(
            f"the data set has the columns {', '.join(dataset.column_names)}, but needs input_ids, "
            f"{how.text_field}, prompt and completion, or messages"
        )
    for name in used:
        if (column := dataset.data.column(name)).null_count:
            raise InvalidArgument(f"sample {column.is_null().index(True)} has no {name}")
    if tokenizer is None and used != ["input_ids"]:
        raise InvalidArgument(
            "the model has no tokenizer; give --tokenizer, or data with input_ids"
        )


def _prepare(dataset: Any, tokenizer: Any, how: Preparation) -> Any:
    """TRL's method needs only these few parts of a trainer, whose making would need a student."""
    template = None
    if how.assistant_only:
        template = get_training_chat_template(tokenizer, require_prefix_preservation=False)
    trainer: Any = types.SimpleNamespace(
        _tokenizer=tokenizer,
        _is_vlm=False,
        completion_only_loss={"prompt", "completion"} <= set(dataset.column_names),
        chat_template=template,
    )
    args = SFTConfig(
        use_cpu=True,
        bf16=False,
        report_to=[],
        max_length=how.max_length,
        dataset_text_field=how.text_field,
        dataset_num_proc=how.processes,
        assistant_only_loss=how.assistant_only,
        packing=how.packing is not None,
        packing_strategy=how.packing or "bfd",
    )

    def prepare(data: Any) -> Any:
        return SFTTrainer._prepare_dataset(
            trainer, data, tokenizer, args, args.packing, None, "the"
        )

    if how.teacher_prompt is None:
        return prepare(dataset)
    reader = tokenizer if how.pair is None else how.pair.teacher
    return with_prompts(prepare, dataset, how.teacher_prompt, reader, args.packing)
