"""The servers that an address stands for, and which of them is a rank's."""

import os
import re
import socket

from lossd.errors import InvalidArgument, Unavailable

_NAME_AND_PORT = re.compile(r"(?!localhost:|unix:)([^:/\[\]]+):([0-9]+)", re.IGNORECASE)


def split(address: str) -> list[str]:
    """The parts between commas. gRPC's own lists, such as ipv4:A,B, stay whole."""
    if address.startswith(("ipv4:", "ipv6:")):
        return [address]
    return [part.strip() for part in address.split(",") if part.strip()]


def replicas(address: str) -> list[str]:
    """The HOST:PORT of every server at an address, sorted. Client(address, rank=i) takes entry i.

    The address is HOST:PORT, or several joined by commas. A name stands for each of its DNS
    records. `localhost`, and a gRPC target such as unix:PATH or dns:///HOST:PORT, is one server.
    """
    return list(resolve(address))


def resolve(address: str) -> dict[str, str]:
    """Each server, in order, with the part of the address that led to it."""
    found = {server: part for part in sorted(split(address)) for server in _servers(part)}
    if not found:
        raise InvalidArgument(f"the address is {address!r}, but must be HOST:PORT")
    return dict(sorted(found.items()))


def pick(servers: list[str], rank: int | None) -> str:
    if len(servers) == 1:
        return servers[0]
    if rank is None:
        text = os.environ.get("RANK") or "0"
        try:
            rank = max(int(text), 0)  # Some launchers set -1 for a process that is alone.
        except ValueError:
            raise InvalidArgument(f"$RANK is {text!r}, but must be a number") from None
    return servers[rank % len(servers)]


def _servers(part: str) -> list[str]:
    if part.startswith(("http://", "https://")):
        raise InvalidArgument(f"the address is {part!r}, but must be HOST:PORT, with no scheme")
    if (match := _NAME_AND_PORT.fullmatch(part)) is None:
        return [part]
    host, port = match.groups()
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"the name {host!r} does not resolve: {error}") from None
    v4 = {f"{at[0]}:{port}" for family, *_, at in records if family == socket.AF_INET}
    v6 = {f"[{at[0]}]:{port}" for family, *_, at in records if family == socket.AF_INET6}
    if len(v4) == len(v6) == 1:
        return [part]  # One machine, which may listen on either.
    return list(v4 or v6)  # Both together would count each machine twice.
