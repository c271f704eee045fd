"""A teacher by name, for token ids that may be traced."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lossd import InvalidArgument, Teacher, TeacherStates


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["tokens", "choice", "index"],
    meta_fields=["teachers"],
)
@dataclasses.dataclass(frozen=True)
class TracedStates:
    """Stands for a teacher's last hidden states. Index its leading axes as that array's."""

    teachers: tuple[Teacher, ...]
    tokens: dict[str, Any]
    """The arrays that a Teacher is called with."""
    choice: Any
    """Each sequence's index among the teachers, if there are several."""
    index: Any
    """For each row, its token's place in the flattened input_ids."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape, max(teacher.info.head.hidden for teacher in self.teachers)

    def __getitem__(self, key: Any) -> "TracedStates":
        rows = self.index[..., None][key]
        if rows.shape[-1:] != (1,):
            raise InvalidArgument("the hidden axis of a teacher's states cannot be indexed")
        return dataclasses.replace(self, index=rows[..., 0])

    def reshape(self, *shape: Any) -> "TracedStates":
        """Reshapes the leading axes. The last axis must stay the hidden one."""
        *rows, hidden = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        if hidden not in (-1, self.shape[-1]):
            raise InvalidArgument(f"the last axis is {hidden}, but must stay {self.shape[-1]}")
        return dataclasses.replace(self, index=self.index.reshape(rows))

    def on_host(self, prefetch: bool = False) -> TeacherStates:
        """Within a callback, where the arrays have values."""
        teachers: Teacher | list[Teacher] = self.teachers[0]
        if self.choice is not None:
            choice = np.asarray(self.choice)
            if ((choice < 0) | (choice >= len(self.teachers))).any():
                raise InvalidArgument(f"choice must be in [0, {len(self.teachers)})")
            teachers = [self.teachers[number] for number in choice]
        tokens: dict[str, Any] = {name: np.asarray(array) for name, array in self.tokens.items()}
        states = TeacherStates.of(teachers, **tokens, prefetch=prefetch)
        return states.reshape(-1, states.shape[-1])[np.asarray(self.index)]


def _prefetch(states: TracedStates) -> None:
    states.on_host(prefetch=True)


def teacher_states(
    teacher: Teacher | Sequence[Teacher],
    input_ids: Any,
    attention_mask: Any = None,
    *,
    sequence_offsets: Any = None,
    scored: Any = None,
    prompts: Any = None,
    choice: Any = None,
    prefetch: bool = True,
) -> TracedStates:
    """As calling a lossd.Teacher, for arrays that may be traced. Pass it as teacher_hidden.

    `prompts` is an array, padded with negative numbers. With several teachers, `choice` gives
    each sequence's index among them.
    """
    teachers = (teacher,) if isinstance(teacher, Teacher) else tuple(teacher)
    if not teachers or not all(isinstance(each, Teacher) for each in teachers):
        raise InvalidArgument("a teacher must be what Client.teacher returned")
    if len(teachers) > 1 and choice is None:
        raise InvalidArgument("with several teachers, choice must say which reads each sequence")
    given = dict(input_ids=input_ids, attention_mask=attention_mask, scored=scored)
    given |= dict(sequence_offsets=sequence_offsets, prompts=prompts)
    tokens = {name: jnp.asarray(array) for name, array in given.items() if array is not None}
    index = jnp.arange(tokens["input_ids"].size).reshape(tokens["input_ids"].shape)
    states = TracedStates(teachers, tokens, None if choice is None else jnp.asarray(choice), index)
    if prefetch:
        # Unlike a pure callback, it runs with no result used.
        jax.debug.callback(_prefetch, states)
    return states
