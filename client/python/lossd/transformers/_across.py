"""A trainer's teacher whose tokenizer is not the student's."""

import os
from typing import Any

import torch

from lossd._models.own_loss import IGNORED
from lossd.errors import InvalidArgument, NotFound
from lossd.routes import Route
from lossd.teacher import Teacher, tokenizer_fingerprint
from lossd.tokenizers import TokenizerPair
from lossd.transformers._teachers import AnyTeacher, check_teacher, find_teacher, packed_offsets
from lossd.worker import load_tokenizer


def check_teacher_arguments(teacher: object, teacher_tokenizer: object) -> None:
    """A trainer's two arguments, either of which may be None."""
    if teacher is not None:
        check_teacher("teacher", teacher)
    elif teacher_tokenizer is not None:
        raise InvalidArgument("teacher_tokenizer needs teacher=")


def loaded_tokenizer(teacher_tokenizer: Any) -> Any:
    """The argument, with a tokenizer in place of a name or folder."""
    if not isinstance(teacher_tokenizer, str | os.PathLike):
        return teacher_tokenizer
    if (tokenizer := load_tokenizer(name := os.fspath(teacher_tokenizer))) is None:
        raise NotFound(f"found no tokenizer in {name}, which is the teacher_tokenizer")
    return tokenizer


def tokenizer_of_teacher(teacher_tokenizer: Any, tokenizer: Any) -> Any:
    """The tokenizer that the teacher reads with, from the loaded argument and the student's."""
    if isinstance(teacher_tokenizer, TokenizerPair):
        return teacher_tokenizer.teacher
    return tokenizer if teacher_tokenizer is None else teacher_tokenizer


def find_paired(
    route: Route, teacher: AnyTeacher, tokenizer: Any, teacher_tokenizer: Any
) -> tuple[Teacher, TokenizerPair | None]:
    """From the loaded argument. There is no pair where the ordinary loss will do."""
    if teacher_tokenizer is None:
        remedy = "to distil across tokenizers, pass the teacher's as teacher_tokenizer="
        return find_teacher(route, teacher, tokenizer, remedy=remedy), None
    pair = teacher_tokenizer
    if not isinstance(pair, TokenizerPair):
        pair = TokenizerPair(tokenizer, teacher_tokenizer)
    elif tokenizer_fingerprint(pair.student) != tokenizer_fingerprint(tokenizer):
        raise InvalidArgument(
            "teacher_tokenizer is a TokenizerPair whose student has another tokenizer than the "
            "trainer; make it as TokenizerPair(student's, teacher's)"
        )
    name = getattr(pair.teacher, "name_or_path", "")
    whose = f"teacher_tokenizer ({name})" if name else "teacher_tokenizer"
    found = find_teacher(route, teacher, pair.teacher, whose, "pass the one that it reads with")
    return found, None if pair.is_same else pair


def start_across(
    teacher: Teacher,
    pair: TokenizerPair,
    batch: dict[str, Any],
    labels: torch.Tensor,
    prompts: Any = None,
    ignore_index: int = IGNORED,
) -> dict[str, Any]:
    """Sets the teacher going on the batch's text, and returns its keywords of fused_loss.

    The batch is readable and padded on the right, and `labels` are its rows' next tokens.
    """
    alignment = pair.align(
        batch["input_ids"],
        labels,
        batch.get("attention_mask"),
        sequence_offsets=packed_offsets(batch),
        prompts=prompts,
        ignore_index=ignore_index,
    )
    # A teacher's states come ahead to where its token ids are.
    ids = torch.as_tensor(alignment.input_ids, device=batch["input_ids"].device)
    states = teacher(ids, alignment.attention_mask, scored=alignment.scored)
    return {"teacher_hidden": states, "alignment": alignment}
