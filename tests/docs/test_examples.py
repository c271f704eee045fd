"""The Python code in the manual runs as it is written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = {
    f"{page}-{number}": code
    for page in ("README.md", "docs/python.md")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
}


def test_the_pages_have_examples():
    assert len(BLOCKS) >= 3


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_an_example_runs_and_gives_finite_arrays(code):
    names = {}
    exec(code, names)
    arrays = [value for value in names.values() if hasattr(value, "shape")]
    arrays += [value.weight for value in names.values() if hasattr(value, "weight")]
    assert arrays and all(
        (abs(array) < float("inf")).all() for array in arrays if not callable(array)
    )
