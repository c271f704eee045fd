"""The packages, made as `./run package` makes them, and installed as docs/install.md says."""

import pytest

from lossd.local import find_server
from tests.manual import ROOT, blocks_of
from tests.package.support import SYSTEM_PATH, run, snapshot


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "dist"
    run(ROOT / "scripts/package.sh", find_server(), folder)
    return folder


@pytest.fixture(scope="session")
def home(dist, tmp_path_factory):
    """Of a user who has installed the server's archive."""
    folder = tmp_path_factory.mktemp("a home")
    commands = blocks_of("docs/install.md", "sh")[0]
    run("bash", "-euc", commands, cwd=dist.parent, HOME=folder, PATH=SYSTEM_PATH)
    return folder


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    return snapshot(tmp_path_factory.mktemp("remote") / "lossd.git")
