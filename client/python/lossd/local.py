"""A server of one's own, as a child process."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from typing import IO

from lossd.errors import NotFound, Unavailable

_READY = "listening on "
_LOG_LINE = re.compile(r"^[IWE]\d{4} .*\n", re.MULTILINE)

# The servers' standard inputs. Each server ends when the last copy of its pipe is closed.
_lifelines: set[IO[str]] = set()


def _close_lifelines() -> None:
    """In a forked child, such as a DataLoader's, which may outlive the program."""
    while _lifelines:
        _lifelines.pop().close()


os.register_at_fork(after_in_child=_close_lifelines)


def find_server() -> str:
    """$LOSSD_SERVER, or else lossd-server on the PATH, in this environment, in ~/.local/bin or,
    last, in this package."""
    named = os.environ.get("LOSSD_SERVER")
    folders = [
        *os.get_exec_path(),
        sysconfig.get_path("scripts"),
        os.path.expanduser("~/.local/bin"),
        os.path.join(os.path.dirname(__file__), "_native", "bin"),
    ]
    if path := shutil.which(named or "lossd-server", path=os.pathsep.join(folders)):
        return path
    if named:
        raise NotFound(f"$LOSSD_SERVER is {named!r}, which is not a program; correct or unset it")
    raise NotFound(
        "this installation of lossd has no lossd-server. In a checkout, use `./run python`; or "
        "install the wheel that `./run package` makes, or name a server in $LOSSD_SERVER "
        "(docs/install.md)"
    )


def server_environment() -> dict[str, str]:
    """Ours, but leading to PyTorch's cuBLAS, which may be in another site-packages than lossd."""
    folders = [os.path.abspath(os.path.join(each, "nvidia", "cu13", "lib")) for each in sys.path]
    search = [os.environ.get("LD_LIBRARY_PATH"), *filter(os.path.isdir, folders)]
    path = os.pathsep.join(filter(None, search))
    return {**os.environ, "LD_LIBRARY_PATH": path} if path else dict(os.environ)


@contextlib.contextmanager
def local_server(**flags: object) -> Iterator[str]:
    """Runs lossd-server on a free loopback port and gives its address.

    Keywords are the server's flags, as in local_server(device="cpu", workspace="1GiB"). The server
    ends with the block, or with this process, and a Ctrl-C that the program catches leaves it be.

    It runs `$LOSSD_SERVER`, or else the first `lossd-server` on the PATH, in this environment, in
    `~/.local/bin`, or in this package.
    """
    flags = {"listen": "127.0.0.1:0", "metrics_listen": "", "exit_with_stdin": True, **flags}
    command = [find_server(), *(f"--{name}={value}" for name, value in flags.items())]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            env=server_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # A terminal signals the whole of its foreground group.
        ) as server,
    ):
        assert server.stdin is not None and server.stdout is not None
        try:
            _lifelines.add(server.stdin)
            line = server.stdout.readline()
            if not line.startswith(_READY):
                server.wait()
                log.seek(0)
                reason = _LOG_LINE.sub("", log.read()).strip().removeprefix("lossd-server: ")
                raise Unavailable(
                    f"lossd-server did not start: {reason or f'status {server.returncode}'}"
                )
            yield line.removeprefix(_READY).strip()
        finally:
            _lifelines.discard(server.stdin)
            server.kill()  # It stores nothing, and nobody is left to wait for.
