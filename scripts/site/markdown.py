"""What the generated references share."""

import re
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """Text from a comment or a flag's help, on one line, with its flags as code."""
    parts = " ".join(text.split()).split("`")
    for at in range(0, len(parts), 2):
        escaped = re.sub(r"[*\[\]|]", r"\\\g<0>", parts[at]).replace("<", "&lt;")
        parts[at] = re.sub(r"(?<![\w-])--\w[\w-]*", r"`\g<0>`", escaped)
    return "`".join(parts)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if lines[2:] else ""
