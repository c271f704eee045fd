"""How a client proves who it is, and checks who the server is."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import TypeAlias

import certifi

from lossd import _core
from lossd.errors import reading_arguments

File: TypeAlias = str | os.PathLike[str]

_SWITCHES = ("tls", "encrypted_link")

# Where gRPC looks for the machine's authorities.
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)


@dataclass(frozen=True)
class Credentials:
    """A client's token and TLS settings. A field left at None comes from the environment.

    Files may be replaced while a client runs. It reads the token for each operation, and the
    certificates again whenever it cannot connect.

    The variables are `LOSSD_TOKEN`, `LOSSD_TOKEN_FILE`, `LOSSD_CA_FILE`, `LOSSD_CERT_FILE`,
    `LOSSD_KEY_FILE`, `LOSSD_SERVER_NAME`, `LOSSD_TLS=1` and `LOSSD_ENCRYPTED_LINK=1`.
    """

    token: str | None = field(default=None, repr=False)
    """The tenant's bearer token."""
    token_file: File | None = None
    """A file that holds the token."""
    ca_file: File | None = None
    """Who may sign the server's certificate. Default: the public authorities."""
    cert_file: File | None = None
    """With key_file, the client's own certificate, for mutual TLS."""
    key_file: File | None = None
    server_name: str | None = None
    """The name in the server's certificate. Default: the host in the address."""
    tls: bool | None = None
    """Default: whether a CA or a certificate is given."""
    encrypted_link: bool | None = None
    """Says that something else encrypts the link, such as a service mesh. Unless it is set, a token
    goes without TLS only to loopback or a Unix socket."""

    def __post_init__(self) -> None:
        complete = self.native()
        for name in self._texts():
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(complete, name) or None)
        for name in _SWITCHES:
            object.__setattr__(self, name, getattr(complete, name))

    def with_authorities(self) -> "Credentials":
        """These, but trusting certifi's authorities if TLS would otherwise have none."""
        named = self.ca_file or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        if not self.tls or named or any(map(os.path.isfile, _BUNDLES)):
            return self
        return dataclasses.replace(self, ca_file=certifi.where())

    @reading_arguments()
    def native(self) -> _core.Credentials:
        switches = (getattr(self, name) for name in _SWITCHES)
        return _core.Credentials(
            self._texts(), *(on if on is None else bool(on) for on in switches)
        )

    def _texts(self) -> dict[str, str]:
        names = [each.name for each in dataclasses.fields(self) if each.name not in _SWITCHES]
        return {name: os.fspath(getattr(self, name) or "") for name in names}
