"""Progress bars for the command and the worker."""

import sys
from typing import Any

from tqdm import tqdm


def count_bar(title: str, total: int, unit: str) -> Any:
    """Seldom, if it goes to a log."""
    return tqdm(desc=title, total=total, unit=unit, mininterval=0.1 if sys.stderr.isatty() else 10)


def transfer_bar(title: str, total_bytes: int) -> Any:
    """Shows itself only once a transfer has lasted a second, and seldom if it goes to a log."""
    seconds_apart = 0.1 if sys.stderr.isatty() else 1.0
    return tqdm(
        desc=title, total=total_bytes, unit="B", unit_scale=True, delay=1, mininterval=seconds_apart
    )
