"""Work on other threads. They are daemons, so a call left open never holds up the exit."""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lossd.errors import FailedPrecondition

Value = TypeVar("Value")

exiting = threading.Event()
"""From then on the binding lets no other thread return, so an exit handler must wait for none."""
atexit.register(exiting.set)


class Threads:
    """Those that use tensors. One that is inside PyTorch when Python exits aborts the process."""

    def __init__(self) -> None:
        self._started: list[threading.Thread] = []
        self._lock = threading.Lock()

    def add(self, thread: threading.Thread) -> None:
        with self._lock:
            self._started = [*filter(threading.Thread.is_alive, self._started), thread]

    def join(self, seconds: float) -> None:
        """Waits for them all, and for any that they start meanwhile."""
        end = time.monotonic() + seconds
        while not exiting.is_set() and (left := end - time.monotonic()) > 0:
            with self._lock:
                if not self._started:
                    return
                thread = self._started.pop(0)
            thread.join(left)


class _Spawned(Future[Value]):
    """At exit its thread may never finish, so it fails if it is not done."""

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if exiting.is_set() and not self.done():
            return FailedPrecondition("the program began to exit before this work had finished")
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> Value:
        if exiting.is_set() and (error := self.exception()) is not None:
            raise error
        try:
            return super().result(timeout)
        finally:
            del self  # An error's traceback holds this frame, and would make a cycle.


def spawn(
    work: Callable[..., Value], *arguments: object, among: Threads | None = None
) -> Future[Value]:
    future: Future[Value] = _Spawned()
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
        thread = threading.Thread(target=run, args=([future],), name="lossd", daemon=True)
        thread.start()
        if among is not None:
            among.add(thread)
    return future
