"""Work on other threads. They are daemons, so a call left open never holds up the exit."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")

exiting = threading.Event()
"""From then on the binding lets no other thread return, so an exit handler must wait for none."""
atexit.register(exiting.set)


def spawn(work: Callable[..., Value], *arguments: object) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run(held: list[Future[Value]]) -> None:
        try:
            held[0].set_result(work(*arguments))
        except BaseException as error:
            # Its traceback holds this frame, and in a cycle the work's arrays would linger.
            held.pop().set_exception(error)

    if exiting.is_set():
        run([future])
    else:
        threading.Thread(target=run, args=([future],), name="lossd", daemon=True).start()
    return future
