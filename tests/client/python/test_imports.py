"""The core of the package needs no framework, and none of the parts that are built on it."""

import ast
import subprocess
import sys
from pathlib import Path

import lossd

FRAMEWORKS = {"torch", "jax", "transformers", "trl", "accelerate"}
BUILT_ON_THE_CORE = {"lossd.torch", "lossd.jax", "lossd.trl", "lossd.worker", "lossd.cli"}


def test_importing_lossd_loads_no_framework():
    command = [sys.executable, "-c", "import sys, lossd; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True, timeout=120).split()
    assert "lossd.client" in loaded
    assert not (FRAMEWORKS | BUILT_ON_THE_CORE).intersection(loaded)


def imported_by(path):
    """Dotted names, from functions and from blocks for the type checker too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_never_imports_what_is_built_on_it():
    for path in Path(lossd.__file__).parent.glob("*.py"):
        if path.name != "__main__.py":
            packages = {".".join(name.split(".")[:2]) for name in imported_by(path)}
            assert not packages & BUILT_ON_THE_CORE, path.name
