"""Channels that all lead to one replica, and carry the client's credentials."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import grpc

from lossd import _wire, addresses, errors
from lossd.credentials import Certificates, Credentials

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.use_local_subchannel_pool", 1),  # Or equal channels would share one connection.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 16 << 20),
]


def tls_mistake(failure: str) -> str | None:
    """What to check, if gRPC's words for why it could not connect leave no doubt."""
    words = failure.lower()
    if "wrong_version_number" in words:
        return "it does not speak TLS; give it --tls_cert, or turn off TLS here"
    if "certificate_verify_failed" in words:
        return "its certificate has expired or is not trusted; check ca_file ($LOSSD_CA_FILE)"
    if "peer certificate" in words or "hostname verification" in words:
        return "its certificate is for another name; check server_name ($LOSSD_SERVER_NAME)"
    if "failed to create secur" in words:
        return "ca_file, cert_file or key_file is damaged, or the key is not the certificate's"
    return None


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,  # type: ignore[misc]
    grpc.UnaryStreamClientInterceptor,  # type: ignore[misc]
    grpc.StreamUnaryClientInterceptor,  # type: ignore[misc]
    grpc.StreamStreamClientInterceptor,  # type: ignore[misc]
):
    """Adds the token to every call. gRPC's own call credentials would need TLS."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.token = credentials.read_token()

    def _intercept(self, proceed: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        with contextlib.suppress(errors.InvalidArgument):  # The file is being rewritten.
            self.token = self._credentials.read_token()
        metadata = (*(details.metadata or ()), ("authorization", f"Bearer {self.token}"))
        return proceed(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept


class Pool:
    """Resolves the address and reads the credentials on first use. Thread-safe."""

    def __init__(self, address: str, size: int, credentials: Credentials, rank: int | None) -> None:
        self._address, self._size, self._credentials, self._rank = address, size, credentials, rank
        self._lock = threading.RLock()
        self._server: str | None = None
        self._named = address
        self._certificates: Certificates | None = None
        self._channels: list[grpc.Channel] = []
        self._retired: list[grpc.Channel] = []  # Other threads may still have calls on them.
        self._closed = False

    def server(self) -> str:
        with self._lock:
            if self._server is None:
                self._choose(addresses.resolve(self._address))
            assert self._server is not None
            return self._server

    def channels(self) -> list[grpc.Channel]:
        with self._lock:
            if self._closed:
                raise errors.FailedPrecondition("the client is closed")
            if not self._channels:
                _wire.keep_messages_on_the_heap()
                self._certificates = self._credentials.read_certificates()
                bearer = _Bearer(self._credentials)
                self._channels = [self._open(bearer) for _ in range(self._size)]
            return self._channels

    def reconsider(self) -> None:
        """After a failure: starts anew if the replica has left DNS or the certificates changed."""
        with contextlib.suppress(errors.Unavailable):
            found = addresses.resolve(self._address)
            with self._lock:
                if self._server not in found:
                    self._choose(found)
                    self._retire()
        with contextlib.suppress(errors.InvalidArgument), self._lock:
            if self._credentials.read_certificates() != self._certificates:
                self._retire()

    def advice(self, failure: str) -> str:
        """What to check, given gRPC's words for why it could not connect."""
        if (advice := tls_mistake(failure)) is not None:
            return advice
        words = failure.lower()
        if any(sign in words for sign in ("closed", "reset", "broken pipe", "alert", "tsi_")):
            if self._credentials.tls:
                return (
                    "it hangs up; check that it speaks TLS, and that cert_file ($LOSSD_CERT_FILE) "
                    "is signed by its --tls_client_ca, if it has one"
                )
            return "it hangs up; if it speaks TLS, set ca_file ($LOSSD_CA_FILE)"
        return "start one with lossd-server or lossd.local_server(), or correct the address"

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self._channels + self._retired:
                channel.close()

    def _choose(self, found: dict[str, str]) -> None:
        self._server = addresses.pick(list(found), self._rank)
        self._named = found[self._server]

    def _retire(self) -> None:
        self._retired += self._channels
        self._channels = []

    def _open(self, bearer: _Bearer) -> grpc.Channel:
        server, options = self.server(), list(_CHANNEL_OPTIONS)
        if name := self._credentials.server_name:
            options.append(("grpc.ssl_target_name_override", name))
        elif self._named != server:
            options.append(("grpc.default_authority", self._named))
            options.append(("grpc.ssl_target_name_override", self._named.rpartition(":")[0]))
        if self._certificates is None:
            channel = grpc.insecure_channel(server, options)
        else:
            tls = grpc.ssl_channel_credentials(*self._certificates)
            channel = grpc.secure_channel(server, tls, options)
        return channel if bearer.token is None else grpc.intercept_channel(channel, bearer)
