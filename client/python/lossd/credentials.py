"""How a client proves who it is, and checks who the server is."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from lossd.errors import InvalidArgument

File: TypeAlias = str | os.PathLike[str]

_SWITCH = {"1": True, "true": True, "0": False, "false": False}


class Certificates(NamedTuple):
    """PEM, in the order of grpc.ssl_channel_credentials."""

    ca: bytes | None
    key: bytes | None
    cert: bytes | None


@dataclass(frozen=True)
class Credentials:
    """A field left at None comes from the environment: token from $LOSSD_TOKEN, and so on.

    Files may be replaced while a client runs. It reads the token for each operation, and the
    certificates again whenever it cannot connect.
    """

    token: str | None = field(default=None, repr=False)
    token_file: File | None = None
    ca_file: File | None = None
    """Who may sign the server's certificate. Default: the public authorities."""
    cert_file: File | None = None
    """With key_file, the client's own certificate, for mutual TLS."""
    key_file: File | None = None
    server_name: str | None = None
    """The name in the server's certificate. Default: the host in the address."""
    tls: bool | None = None
    """Default: whether a CA or a certificate is given."""

    def __post_init__(self) -> None:
        self._default_to_environment("token", "token_file")
        if self.token is not None and self.token_file is not None:
            raise InvalidArgument(
                "there is both a token ($LOSSD_TOKEN) and a token_file ($LOSSD_TOKEN_FILE); "
                "give one of them"
            )
        if self.tls is None and (switch := os.environ.get("LOSSD_TLS")):
            if switch.lower() not in _SWITCH:
                raise InvalidArgument(f"$LOSSD_TLS is {switch!r}, but must be 1 or 0")
            object.__setattr__(self, "tls", _SWITCH[switch.lower()])
        if self.tls is None or self.tls:
            for name in ("ca_file", "cert_file", "key_file", "server_name"):
                self._default_to_environment(name)
        if self.tls is None:
            object.__setattr__(self, "tls", bool(self.ca_file or self.cert_file))
        if (self.cert_file is None) != (self.key_file is None):
            raise InvalidArgument(
                "cert_file ($LOSSD_CERT_FILE) and key_file ($LOSSD_KEY_FILE) must be given together"
            )
        if not self.tls and (self.ca_file or self.cert_file or self.server_name):
            raise InvalidArgument(
                "TLS is off, so ca_file, cert_file and server_name would have no effect; "
                "set tls=True or $LOSSD_TLS=1"
            )

    def read_token(self) -> str | None:
        """The token as it is now, without the white space around it."""
        if self.token_file is not None:
            source = f"the token_file {str(self.token_file)!r}"
            token = _read("token_file", self.token_file).decode("utf-8-sig", "replace").strip()
        elif self.token is not None:
            source, token = "the token", self.token.strip()
        else:
            return None
        if not re.fullmatch(r"[ -~]+", token):
            raise InvalidArgument(f"{source} must be one line of printable ASCII, and not empty")
        return token

    def read_certificates(self) -> Certificates | None:
        """The files as they are now. None without TLS."""
        if not self.tls:
            return None
        return Certificates(
            _read_pem("ca_file", self.ca_file, "CERTIFICATE"),
            _read_pem("key_file", self.key_file, "PRIVATE KEY"),
            _read_pem("cert_file", self.cert_file, "CERTIFICATE"),
        )

    def _default_to_environment(self, *names: str) -> None:
        if all(getattr(self, name) is None for name in names):
            for name in names:
                object.__setattr__(self, name, os.environ.get(f"LOSSD_{name.upper()}") or None)


def _read(what: str, file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read the {what} {str(file)!r}: {error.strerror}") from None


def _read_pem(what: str, file: File | None, label: str) -> bytes | None:
    if file is None:
        return None
    pem = _read(what, file)
    if f"{label}-----".encode() not in pem or b"ENCRYPTED" in pem:
        raise InvalidArgument(
            f"the {what} {str(file)!r} holds no {label.lower()} in unencrypted PEM form"
        )
    return pem
