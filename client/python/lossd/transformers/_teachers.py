"""Finds a trainer's teacher, and gives it a batch as the student reads it."""

import os
from typing import Any, TypeAlias

import numpy as np
import torch

from lossd._base.arrays import Host, to_host
from lossd.client import default_client
from lossd.engine import Engine
from lossd.errors import InvalidArgument
from lossd.routes import Route, choose_route, uses_a_server
from lossd.teacher import Teacher, TeacherStates, tokenizer_fingerprint

AnyTeacher: TypeAlias = str | os.PathLike[str] | Teacher
"""A name on a server, a folder of states, or one that has been found."""

# They say where tokens are, or what is wanted of them.
_ABOUT_TOKENS = frozenset(
    {"input_ids", "attention_mask", "position_ids", "cache_position", "seq_idx"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
    | {"labels", "shift_labels", "num_items_in_batch"}
)


def choose_client(client: Route | None, *teachers: object) -> Route:
    """As choose_route, for teachers that may also be names, which are a server's, or folders."""
    if client is None and any(isinstance(each, os.PathLike) for each in teachers):
        return Engine()
    named = any(isinstance(each, str) for each in teachers)
    if client is None and named and not uses_a_server(None, teachers):
        return default_client()
    return choose_route(client, *teachers)


def check_teacher(name: str, teacher: object) -> None:
    if not isinstance(teacher, str | os.PathLike | Teacher):
        raise InvalidArgument(
            f"{name} is or holds a {type(teacher).__name__}, but must be a teacher's name or a "
            "lossd.Teacher, or a folder's pathlib.Path; serve a model with `lossd teacher`"
        )


def find_teacher(
    route: Route,
    teacher: AnyTeacher,
    tokenizer: Any,
    whose: str = "the trainer",
    remedy: str = "give the trainer the teacher's",
) -> Teacher:
    """Refuses one with another tokenizer. A lossd.Teacher that has none is taken on trust."""
    found = teacher if isinstance(teacher, Teacher) else route.teacher(teacher, None)
    if found.info.tokenizer not in (b"", tokenizer_fingerprint(tokenizer)):
        raise InvalidArgument(
            f"the teacher {found.info.name!r} has another tokenizer than {whose}, so equal ids may "
            f"not be equal tokens; {remedy}"
        )
    if not found.info.tokenizer and found is not teacher:
        raise InvalidArgument(
            f"the teacher {found.info.name!r} has no tokenizer to compare with; if you know that "
            "the ids agree, find it with tokenizer=None and pass that lossd.Teacher"
        )
    return found


def refuse_images(inputs: dict[str, Any]) -> None:
    """Refuses every tensor among these, unless it is all zeros, as the token types of text are."""
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.any():
            raise InvalidArgument(f"{name} cannot be used: a teacher by name reads only token ids")


def check_readable(batch: dict[str, Any]) -> None:
    """The student must get nothing that a teacher would lack."""
    for name in ("inputs_embeds", "cache", "past_key_values"):
        if batch.get(name) is not None:
            raise InvalidArgument(
                f"{name} cannot be used, and so neither can a learned prompt or prefix: a teacher "
                "by name reads whole sequences of token ids"
            )
    refuse_images({name: it for name, it in batch.items() if name not in _ABOUT_TOKENS})
    ids = batch.get("input_ids")
    if ids is None or ids.ndim != 2:
        raise InvalidArgument("a teacher by name needs input_ids of shape [batch, length]")
    for name in ("attention_mask", "labels", "shift_labels"):
        if batch.get(name) is not None and getattr(batch[name], "shape", None) != ids.shape:
            hint = "; mark packed sequences by position_ids" if name == "attention_mask" else ""
            raise InvalidArgument(
                f"with a teacher by name, {name} must have the shape of input_ids{hint}"
            )


def packed_offsets(batch: dict[str, Any]) -> Host | None:
    """Where positions start again, in the rows end to end."""
    shape = tuple(batch["input_ids"].shape)
    if batch.get("position_ids") is None:
        offsets = batch.get("cu_seq_lens_q")
        return None if offsets is None else np.unique(to_host(offsets))
    given = to_host(batch["position_ids"])
    positions = np.broadcast_to(given[0] if given.ndim == 3 else given, shape)
    starts = np.ones(shape, bool)
    starts[:, 1:] = positions[:, 1:] <= positions[:, :-1]
    if batch.get("attention_mask") is not None:
        starts &= to_host(batch["attention_mask"]) != 0
    if (positions[starts] != 0).any():
        raise InvalidArgument(
            "a sequence's position_ids do not start at 0, but a teacher by name reads whole "
            "sequences from there"
        )
    starts[:, 0] = True
    return np.append(np.flatnonzero(starts), starts.size)


def start_teacher(
    teacher: Teacher, batch: dict[str, Any], scored: torch.Tensor | None = None, prompts: Any = None
) -> TeacherStates:
    """On a batch that is readable, and padded on the right."""
    return teacher(
        batch["input_ids"],
        batch.get("attention_mask"),
        sequence_offsets=packed_offsets(batch),
        scored=scored,
        prompts=prompts,
    )
