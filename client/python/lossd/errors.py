"""Every failure of lossd is an Error. The subclasses follow gRPC's status codes."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base class of every failure. Its subclasses follow gRPC's statuses.

    INTERNAL has no subclass, and ABORTED is Unavailable.
    """


class InvalidArgument(Error, ValueError):
    """A shape, dtype, label or option is wrong."""


class NotFound(Error):
    """The server does not hold what was named."""


class FailedPrecondition(Error):
    """What was named is not in the state that the call needs."""


class ResourceExhausted(Error):
    """The request is past a limit, or the server has no room for it."""


class Busy(ResourceExhausted):
    """The server's queue has stayed full."""


class Unavailable(Error):
    """The server cannot be reached, is draining, or has lost its device.

    A refused certificate, or TLS on one side only, raises this too, and says what to check.
    """


class DeadlineExceeded(Error):
    """The operation, retries included, outlasted the client's timeout."""


class Unauthenticated(Error):
    """The server wants a token, and got none or a wrong one."""


class PermissionDenied(Error):
    """What was named is another tenant's to change or to read."""


class Unimplemented(Error):
    """What answers is not a lossd server of this release or a later one."""


class StepLost(Error):
    """A server has lost part of this step's gradient, and it cannot be sent again.

    That happens if the step took more than the client's `replay`, one of its calls failed, its head
    has changed, or its teacher has not come back. The step has then ended.
    """


_BY_STATUS: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InvalidArgument,
    "NOT_FOUND": NotFound,
    "FAILED_PRECONDITION": FailedPrecondition,
    "RESOURCE_EXHAUSTED": ResourceExhausted,
    "UNAVAILABLE": Unavailable,
    "ABORTED": Unavailable,
    "CANCELLED": Unavailable,  # By a server that is shutting down.
    "DEADLINE_EXCEEDED": DeadlineExceeded,
    "UNIMPLEMENTED": Unimplemented,
    "DATA_LOSS": StepLost,
    "UNAUTHENTICATED": Unauthenticated,
    "PERMISSION_DENIED": PermissionDenied,
}


def of_status(code: str, message: str, is_busy: bool) -> Error:
    """For a status from the binding. `is_busy` says that the server has asked for a retry."""
    if is_busy:
        return Busy(message)
    return _BY_STATUS[code](message) if code in _BY_STATUS else Error(f"{code}: {message}")


@contextlib.contextmanager
def reading_arguments() -> Iterator[None]:
    """Turns what libraries raise at an argument of the wrong type into InvalidArgument."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"an argument has the wrong type: {error}") from error
