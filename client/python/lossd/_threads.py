"""Work on other threads. They are daemons, so a call left open never holds up the exit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def spawn(work: Callable[..., Value], *arguments: object) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="lossd", daemon=True).start()
    return future


def run_all(work: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """Runs work on every item at once. Raises the first item's error, after all have ended."""
    if len(items) == 1:
        return [work(items[0])]
    futures = [spawn(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]
