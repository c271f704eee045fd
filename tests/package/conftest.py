"""The packages, made as `./run package` makes them, and installed as docs/install.md says."""

import pytest

from tests.e2e.security import Authority
from tests.manual import ROOT, blocks_of
from tests.package.support import SYSTEM_PATH, install, run, snapshot, with_frameworks


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "dist"
    run(ROOT / "scripts/package.sh", ROOT / "build", folder)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


@pytest.fixture(scope="session")
def python(wheel, tmp_path_factory):
    """With the wheel, and the newest of what it needs."""
    return install(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="session")
def trainer(wheel, tmp_path_factory):
    """A Python with the wheel, PyTorch and JAX."""
    return with_frameworks(install(tmp_path_factory.mktemp("trainer"), wheel))


@pytest.fixture(scope="session")
def home(dist, tmp_path_factory):
    """Of a user who has installed the server's archive."""
    folder = tmp_path_factory.mktemp("a home")
    commands = blocks_of("docs/install.md", "sh")[1]
    run("bash", "-euc", commands, cwd=dist.parent, HOME=folder, PATH=SYSTEM_PATH)
    return folder


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and the server.pem and server.key that it has issued to localhost."""
    folder = tmp_path_factory.mktemp("certificates")
    Authority(folder / "ca.pem").issue(folder / "server.pem", "localhost")
    return folder


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    return snapshot(tmp_path_factory.mktemp("remote") / "lossd.git")
