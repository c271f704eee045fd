"""The patch in docs/adding-a-loss.md still fits the source. Building it all would take minutes."""

import shutil

from tests.manual import ROOT, blocks_of
from tests.package.support import run


def test_it_applies_and_its_formula_compiles(tmp_path):
    for folder in ("client", "kernels", "proto", "server", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / "lossd" / folder)
    (tmp_path / "patch").write_text("".join(blocks_of("docs/adding-a-loss.md", "diff")))
    run("git", "apply", tmp_path / "patch", cwd=tmp_path / "lossd")
    run("buf", "breaking", "proto", "--against", "proto/baseline.binpb", cwd=tmp_path / "lossd")
    run("g++", "-std=c++20", "-fsyntax-only", "-I.", "lossd/kernels/losses/dpop.cc", cwd=tmp_path)
