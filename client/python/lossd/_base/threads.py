"""Work on other threads. They are daemons, so a call left open never holds up the exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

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
