"""Other libraries' errors, in a line."""


def summary(error: BaseException) -> str:
    """The first line of the error, with the next if it only leads to that."""
    if isinstance(error, KeyError):
        return f"{error} is missing, or is not a known value"
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
