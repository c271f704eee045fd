"""A batch as a teacher reads it when its prompts are not the student's."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lossd._base.arrays import Array, Host, to_host
from lossd._base.query import TeacherQuery
from lossd._served.tokens import Layout, integers
from lossd.errors import InvalidArgument

Prompts: TypeAlias = Array | Sequence[Array | None] | Mapping[str, Array] | Callable[..., Array]


def _prompt_end(query: TeacherQuery) -> int:
    """A prompt's last token is the first that is scored: its state predicts the completion."""
    return int(query.scored.argmax()) + 1


def with_prompt(query: TeacherQuery, prompt: Host) -> TeacherQuery:
    """With those tokens in place of its own prompt, if there are any. It keeps its rows."""
    if not len(prompt) or not query.rows:
        return query
    end, unscored = _prompt_end(query), np.zeros(len(prompt) - 1, bool)
    return TeacherQuery(
        np.concatenate([prompt, query.tokens[end:]]),
        np.concatenate([unscored, query.scored[end - 1 :]]),
    )


def _one(prompt: Any) -> Host:
    ids = integers("a prompt", () if prompt is None else prompt)
    if ids.ndim != 1:
        raise InvalidArgument(f"a prompt has shape {ids.shape}, but must be a list of token ids")
    own: Host = ids[ids >= 0]
    return own


def each_prompt(prompts: Any, queries: Sequence[TeacherQuery]) -> list[Host]:
    if callable(prompts):
        own = (it.tokens[: _prompt_end(it)].tolist() if it.rows else None for it in queries)
        return [_one(it and prompts(it)) for it in own]
    if isinstance(prompts, Mapping):  # As a tokenizer gives them.
        masks = prompts.get("attention_mask")
        prompts = prompts["input_ids"]
        if masks is not None:
            pairs = zip(prompts, masks, strict=True)
            prompts = [np.where(to_host(mask), to_host(ids), -1) for ids, mask in pairs]
    if hasattr(prompts, "shape"):
        prompts = to_host(prompts)
    if len(prompts) and prompts[0] is not None and np.ndim(to_host(prompts[0])) == 0:
        return [_one(prompts)] * len(queries)
    # Packed rows may end in padding that counts as a sequence.
    if len(prompts) > len(queries) or any(it.rows for it in queries[len(prompts) :]):
        raise InvalidArgument(f"there are {len(prompts)} prompts for {len(queries)} sequences")
    return [_one(it) for it, _ in itertools.zip_longest(prompts, queries)]


def prompted(layout: Layout, prompts: Prompts) -> tuple[Layout, Host]:
    """The teacher's packed tokens, and for each of the student's entries its own among them."""
    if layout.scored is None:
        raise InvalidArgument(
            "prompts needs scored=, such as labels != -100, to tell where the student's prompts end"
        )
    if not (given := layout.queries()):
        return layout, np.zeros(layout.ids.shape, int)
    queries = list(map(with_prompt, given, each_prompt(prompts, given)))
    # An unscored token at the end stands for every row that has no state.
    ids = np.concatenate([*(it.tokens for it in queries), [0]]).astype(np.int64)
    scored = np.concatenate([*(it.scored for it in queries), [False]]).astype(np.int64)
    offsets = np.cumsum([0, *map(len, queries)])
    offsets[-1] += 1
    own = Layout(ids, (np.arange(len(ids)) < len(ids) - 1).astype(np.int64), offsets, scored)
    index = np.full(layout.ids.size, len(ids) - 1)
    index[layout.has_state] = np.flatnonzero(scored)
    return own, index.reshape(layout.ids.shape)
