"""A server that a test can signal and restart, and a proxy that can cut its connections."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import threading
import time

from lossd.local import find_server


def eventually(condition, what):
    """For state that the server changes on its own, with no event that a client could wait on."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.01)


def wait_until_free(client, *uses):
    def reserved():
        held = client.server_info().reserved_bytes
        return sum(held[use] for use in uses or ("calls", "open_calls"))

    eventually(lambda: reserved() == 0, "every reservation is returned")


class Server(contextlib.AbstractContextManager):
    def __init__(self, log_path, *, environment=None, **flags):
        self.log_path, self.environment = log_path, environment
        self.flags = {"metrics_listen": "", "workspace": "64MiB", "exit_with_stdin": True} | flags
        self.address = "127.0.0.1:0"
        self.start()

    def start(self):
        flags = self.flags | {"listen": self.address}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [find_server(), *(f"--{name}={value}" for name, value in flags.items())],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log_path.read_text()
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def restart(self):
        self.kill()
        self.start()

    def metrics_url(self):
        port = re.search(r"metrics on port (\d+)", self.log_path.read_text())[1]
        return f"http://127.0.0.1:{port}/metrics"

    def __exit__(self, *exception):
        self.kill()


class Proxy(contextlib.AbstractContextManager):
    """Forwards loopback connections to a server."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._server = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._allowance = {"up": None, "down": None}
        self.cuts = 0
        self.carried = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_after(self, direction, count):
        """Cuts, once, the connection that takes the total in that direction past `count` bytes."""
        with self._lock:
            self._allowance[direction] = count

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._server)
                self.carried.append(tally := {"up": 0, "down": 0})
                for arguments in ((near, far, "up", tally), (far, near, "down", tally)):
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _must_cut(self, direction, count):
        with self._lock:
            if self._allowance[direction] is None:
                return False
            self._allowance[direction] -= count
            if self._allowance[direction] >= 0:
                return False
            self._allowance[direction] = None
            self.cuts += 1
            return True

    def _forward(self, source, sink, direction, tally):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self._must_cut(direction, len(data)):
                tally[direction] += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *exception):
        self._listener.close()
