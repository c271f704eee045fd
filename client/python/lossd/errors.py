"""Every failure of lossd is an Error. The subclasses follow gRPC's status codes."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base class."""


class InvalidArgument(Error, ValueError):
    """A shape, dtype, label or option is wrong."""


class NotFound(Error):
    """The server does not hold what was named."""


class FailedPrecondition(Error):
    """What was named is not in the state that the call needs."""


class ResourceExhausted(Error):
    """The request is past a limit, or the server has no room for it."""


class Unavailable(Error):
    """The server cannot be reached, is draining, or has lost its device."""


class DeadlineExceeded(Error):
    """The operation, retries included, outlasted the client's timeout."""


class Unauthenticated(Error):
    """The server wants a token, and got none or a wrong one."""


class PermissionDenied(Error):
    """What was named is another tenant's to change."""


class StepLost(Error):
    """An accumulator lacks part of this step's gradient. Skip the step or repeat it."""


@contextlib.contextmanager
def reading_arguments() -> Iterator[None]:
    """Turns what numpy and protobuf raise at an argument of the wrong type into InvalidArgument."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"an argument has the wrong type: {error}") from error
