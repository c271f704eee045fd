"""What lossd does for whole steps of a transformers Trainer."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from accelerate.state import GradientState

from lossd._models.linear import active_copy, is_lora
from lossd._models.parts import output_layer, unwrapped, without_runtime
from lossd._models.transform import Transform
from lossd.torch import HeadAccumulator

_Batch = TypeVar("_Batch")


def saves_its_place(loader: object) -> bool:
    """All of accelerate's have a state_dict, and say whether it is used."""
    return bool(getattr(loader, "use_stateful_dataloader", hasattr(loader, "state_dict")))


def started_ahead(
    batches: Iterable[_Batch], start: Callable[[_Batch], object], count: int
) -> Iterator[_Batch]:
    """The same batches. When one is given, `start` has had it and the `count` after it."""
    waiting: collections.deque[_Batch] = collections.deque()
    state = GradientState()
    # An earlier Trainer leaves its loader active, at its end. One that starts is added after it.
    is_spent = getattr(state.active_dataloader, "end_of_dataloader", False)
    earlier = len(state.dataloader_references) if is_spent else None
    for batch in batches:
        start(batch)
        waiting.append(batch)
        loader = None if len(state.dataloader_references) == earlier else state.active_dataloader
        if loader is not None and getattr(loader, "end_of_dataloader", False):
            # accelerate ends a step, and cuts what it gathers, at the batch that has this mark.
            while waiting:
                loader.end_of_dataloader = len(waiting) == 1
                yield waiting.popleft()
        elif len(waiting) > (0 if saves_its_place(loader) else count):
            yield waiting.popleft()
    yield from waiting


class Lookahead:
    """Reads a Trainer's batches a step before it does."""

    def __init__(self) -> None:
        self._source: object = None
        self._batches: Iterator[Any] = iter(())

    def over(
        self, trainer: Any, epoch: Iterator[Any], start: Callable[[Any], object]
    ) -> Iterator[Any]:
        """In place of the iterator that get_batch_samples is given."""
        if epoch is not self._source:
            # A loader that saves its own place would count those batches as done.
            resume = getattr(type(trainer), "get_resumed_dataloader", None)
            own_place = resume is not None and resume.__module__ != "transformers.trainer"
            count = 0 if own_place else trainer.args.gradient_accumulation_steps
            self._source, self._batches = epoch, started_ahead(epoch, start, count)
        return self._batches


def _reads_gradients_early(trainer: Any) -> bool:
    """Before the last backward pass has returned."""
    fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    steps_in_backward = trainer.args.optim.endswith(("lomo", "layerwise"))
    return bool(trainer.is_deepspeed_enabled or fsdp1 or steps_in_backward)


class HeadGradient:
    """Sums the head's gradient over a step, and puts it in `.grad` before the Trainer clips.

    Where it stands aside, autograd carries that gradient with each micro-batch.
    """

    def __init__(self) -> None:
        self._summed: HeadAccumulator | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HeadGradient, ()

    @contextlib.contextmanager
    def training_step(self, trainer: Any, transform: Transform) -> Iterator[None]:
        if self._summed is None and not _reads_gradients_early(trainer):
            # Only now has FSDP2 sharded the model.
            head = active_copy(without_runtime(output_layer(unwrapped(trainer.model))))
            # A cut or a mask makes other tensors of its parameters.
            as_they_are = transform.vocab is None and (head.bias is None or not transform.masked)
            trained = any(each.requires_grad for each in head.parameters())
            if as_they_are and trained and not is_lora(head):
                self._summed = HeadAccumulator(head)
        try:
            yield
            if self._summed is not None and trainer.accelerator.sync_gradients:
                self._summed.flush()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        summed, self._summed = self._summed, None
        if summed is not None:
            summed.close()
