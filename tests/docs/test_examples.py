"""The Python code in the manual runs as it is written."""

import re
from pathlib import Path

import pytest

from lossd import operation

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
def test_an_example_runs_and_calls_a_server(code, monkeypatch):
    results = []
    assemble = operation.assemble

    def record(*arguments):
        results.append(assemble(*arguments))
        return results[-1]

    monkeypatch.setattr(operation, "assemble", record)
    exec(code, {})
    assert results and all(0 < result.loss < float("inf") for result in results)
