"""A server for faults to strike, and the streams of one stage on it."""

import contextlib
import itertools

from tests.e2e.harness import Server, eventually
from tests.faults import raw
from tests.faults.requests import SMALL, WIDE

FLAGS = {
    "metrics_listen": "127.0.0.1:0",
    "health_listen": "127.0.0.1:0",
    "call_memory": "16MiB",
    "chunk_rows": 4,
    "grace_period": "10m",
}
_NUMBERS = itertools.count()


class Host(Server):
    """With two heads that it keeps, and a connection that no fault touches."""

    def __init__(self, log_path, **flags):
        super().__init__(log_path, **FLAGS | flags)
        self.channel = raw.connect(self.address)
        for batch in (SMALL, WIDE):
            batch.put(self.channel, keep=True)
        self.at_rest = self.reserved()
        assert {use for use, held in self.at_rest.items() if not held} == {
            "calls",
            "open_calls",
            "host",
            "teacher_cache",
        }

    def ask(self, method, **fields):
        return raw.ask(self.channel, method, **fields)

    def reserved(self):
        return raw.reserved(self.channel)

    def check_at_rest(self):
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.reserved() == self.at_rest, "every reservation is returned")
        assert self.reserved() == self.at_rest
        SMALL.check_a_call(self.channel)

    def __exit__(self, *exception):
        self.channel.close()
        super().__exit__(*exception)


class Scene(contextlib.ExitStack):
    """Its exit ends the bystanders, and drops what is meant to outlast a stream."""

    def __init__(self, host, channel=None, timeout=raw.PATIENCE):
        super().__init__()
        self.host, self.channel, self._timeout = host, channel or host.channel, timeout
        self.name = f"scene {next(_NUMBERS)}"
        self.victims = []
        self.partners = []  # The other streams of a victim's call, which must fail with it.
        self.unblock = None  # Set while the victims wait for others, and so are not read.
        self.afterwards = lambda: None  # Checks what must survive the fault.

    def victim(self, method, *requests):
        stream = raw.Stream(self.channel, method, *requests, timeout=self._timeout)
        self.callback(stream.cancel)
        self.victims.append(stream)
        return stream

    def bystander(self, method, *requests):
        stream = raw.Stream(self.host.channel, method, *requests)
        self.callback(stream.cancel)
        return stream

    def partner(self, *requests):
        self.partners.append(self.bystander("Compute", *requests))
        return self.partners[-1]

    def leaves(self, kind):
        self.callback(self.host.ask, f"Drop{kind}", name=self.name)

    def deliver(self, stream, request):
        """Sends a request with bytes of a tensor, and waits until the server has them."""
        before = raw.metric(self.host, "received_bytes_total")
        stream.send(request)
        eventually(
            lambda: raw.metric(self.host, "received_bytes_total") > before or stream.ended(),
            "the bytes arrive",
        )

    def wait_for_queue(self, length):
        eventually(
            lambda: (
                raw.metric(self.host, "queued_calls") == length
                or any(victim.ended() for victim in self.victims)
            ),
            f"{length} calls are queued",
        )
