"""The core of the package needs no framework, and none of the parts that are built on it."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

import lossd
from tests.manual import ROOT

FRAMEWORKS = {"torch", "jax", "transformers", "trl", "accelerate", "grpc"}
BUILT_ON_THE_CORE = {"lossd.torch", "lossd.jax", "lossd.trl", "lossd.worker", "lossd.cli"}
BUILT_ON_THE_CORE |= {"lossd._models", "lossd.transformers"}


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


def modules():
    root = Path(lossd.__file__).parent
    names = (path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py"))
    paths = root.rglob("*.py")
    return {
        ".".join(it).removesuffix(".__init__"): path for it, path in zip(names, paths, strict=True)
    }


def test_the_core_never_imports_what_is_built_on_it():
    for name, path in modules().items():
        if ".".join(name.split(".")[:2]) not in BUILT_ON_THE_CORE | {"lossd.__main__"}:
            packages = {".".join(name.split(".")[:2]) for name in imported_by(path)}
            assert not packages & BUILT_ON_THE_CORE, name


def test_no_imports_form_a_cycle():
    known = modules()

    def module_of(name):
        return name if name in known or name == "lossd._core" else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imported_by(path))) for name, path in known.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("lossd.errors") < order.index("lossd.client") < order.index("lossd.torch")


@pytest.mark.parametrize("extra", ["teacher", "transformers", "trl"])
def test_an_extra_allows_no_transformers_that_it_cannot_import(extra):
    """TRL alone takes version 4, which lacks PreTrainedConfig and core_model_loading."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]

    def required(extra):
        for each in map(Requirement, extras[extra]):
            for inner in each.extras if each.name == "lossd" else ():
                yield from required(inner)
            yield each

    allowed = [each.specifier for each in required(extra) if each.name == "transformers"]
    assert any("4.57.6" not in each for each in allowed)
