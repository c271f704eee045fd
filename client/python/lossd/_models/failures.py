"""Other libraries' errors, in a line."""

import contextlib
from collections.abc import Iterator

from lossd.errors import Error, InvalidArgument


def summary(error: BaseException) -> str:
    """The first line of the error, with the next if it only leads to that."""
    if isinstance(error, KeyError):
        return f"{error} is missing, or is not a known value"
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


@contextlib.contextmanager
def refusing(lead: str) -> Iterator[None]:
    """Bad input makes other libraries raise errors that have no base in common."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InvalidArgument(f"{lead}: {summary(error)}") from error
