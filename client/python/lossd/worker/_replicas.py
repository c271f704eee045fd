"""Keeps a session open to every server behind an address."""

import dataclasses
import threading
from collections.abc import Callable, Iterable

from lossd import Client, Credentials, errors, replicas
from lossd._base.log import logger
from lossd._base.threads import Threads, spawn

log = logger("lossd.worker")

_LOOKUP_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_UPLOAD_SECONDS = 1800.0

_REFUSALS = (
    *(errors.InvalidArgument, errors.NotFound, errors.FailedPrecondition, errors.Unimplemented),
    *(errors.ResourceExhausted, errors.Unauthenticated, errors.PermissionDenied),
)


class Replicas:
    """Calls serve(client) for each, and again whenever that ends with an error that may pass.

    A server that leaves DNS keeps its session, since the calls that it drains need their teacher.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        serve: Callable[[Client], None],
        fail: Callable[[BaseException], None],
        serving: Threads,
    ) -> None:
        # Each name is looked up alone, so that one that does not resolve holds up no other.
        parts = [address] if address.startswith(("ipv4:", "ipv6:")) else address.split(",")
        self._names = [part.strip() for part in parts if part.strip()] or [address]
        self._credentials, self._serve, self._fail = credentials, serve, fail
        self._serving, self._lock = serving, threading.Condition()
        self._closed = threading.Event()
        self._found: dict[str, list[str]] = {}
        self._dialled: set[str] = set()
        self._clients: set[Client] = set()
        self._unsettled: set[str] = set()
        self._complaints: dict[str, str] = {}

    def start(self) -> None:
        for name in self._names:
            self._spawn(self._watch, name)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._hang_up()

    def redial(self, awaited: Iterable[Client]) -> None:
        """Starts every serve() anew. Waits until these clients' servers have settled or failed."""
        with self._lock:
            self._unsettled = {client.address for client in awaited} & self._dialled
            self._hang_up()
            self._lock.wait_for(lambda: not self._unsettled or self._closed.is_set())

    def wait_for_redial(self, client: Client) -> None:
        with self._lock:
            self._lock.wait_for(lambda: client not in self._clients)

    def settle(self, client: Client) -> None:
        with self._lock:
            if client in self._clients:
                self._unsettled.discard(client.address)
                self._lock.notify_all()

    def _hang_up(self) -> None:
        while self._clients:
            self._clients.pop().close()
        self._lock.notify_all()

    def _spawn(
        self, work: Callable[..., None], *arguments: str, among: Threads | None = None
    ) -> None:
        def run() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self._fail(error)

        spawn(run, among=among)

    def _watch(self, name: str) -> None:
        while not self._closed.is_set():
            try:
                servers = replicas(name)
            except errors.Unavailable as error:
                self._complain(name, error)
            else:
                with self._lock:
                    self._found[name] = servers
                    for server in set(servers) - self._dialled:
                        self._dialled.add(server)
                        self._spawn(self._dial, server, name, among=self._serving)
            self._closed.wait(_LOOKUP_SECONDS)

    def _dial(self, server: str, name: str) -> None:
        credentials = self._credentials
        if credentials.tls and credentials.server_name is None and name != server:
            credentials = dataclasses.replace(credentials, server_name=name)
        pause = _FIRST_PAUSE_SECONDS
        while client := self._open(server, credentials):
            try:
                client.server_info()
                self._complaints.pop(server, None)
                self._serve(client)
            except errors.Error as error:
                if client not in self._clients:  # It was hung up on.
                    continue
                if isinstance(error, _REFUSALS) and not isinstance(error, errors.Busy):
                    raise type(error)(f"{server} refuses this worker: {error}") from None
                self._complain(server, error)
                self.settle(client)
                self._closed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            finally:
                with self._lock:
                    self._clients.discard(client)
                client.close()

    def _open(self, server: str, credentials: Credentials) -> Client | None:
        """None if the server is no longer wanted."""
        with self._lock:
            if self._closed.is_set() or not any(server in each for each in self._found.values()):
                self._dialled.remove(server)
                self._complaints.pop(server, None)
                self._unsettled.discard(server)
                self._lock.notify_all()
                return None
            client = Client(server, timeout=_UPLOAD_SECONDS, credentials=credentials)
            self._clients.add(client)
            return client

    def _complain(self, subject: str, error: Exception) -> None:
        """Once, while the trouble stays the same."""
        if self._complaints.get(subject) != str(error):
            self._complaints[subject] = str(error)
            log.warning("%s: %s; trying again", subject, error)
