"""The Python package, in environments that have nothing else."""

import json
import sys

import pytest

from tests.manual import blocks_of
from tests.package.support import SYSTEM_PATH, VERSION, check_jsd, run

OLDEST = ["grpcio==1.63.0", "ml_dtypes==0.4.0", "numpy==1.26.0", "protobuf==5.26.1"]

PROGRAM = """
import numpy as np
import lossd

weight = np.array([[1, 0], [0, 1], [1, 1]], np.float32)
with lossd.local_server(device="cpu") as address, lossd.Client(address) as client:
    out = client.compute(
        lossd.JSD(beta=0.5),
        hidden=np.array([[1, 2]], np.float32),
        head=client.put_head("student", weight),
        teacher_hidden=np.array([[2]], np.float32),
        teacher_head=client.put_head("teacher", np.array([[3], [2], [1]], np.float32)),
    )
    assert client.server_info().version == lossd.__version__
print("loss", out.loss)
for value in np.ravel(out.grad_input):
    print("grad_input", value)
"""


def environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def pip(python, *arguments):
    # A dependency that came as source might need a compiler.
    options = {"PIP_ONLY_BINARY": ":all:", "PIP_NO_BINARY": "", "PIP_COMPILE": "0"}
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, **options)


@pytest.fixture(scope="module")
def python(dist, tmp_path_factory):
    """With the wheel, and the newest of what it needs."""
    python = environment(tmp_path_factory.mktemp("wheel"))
    pip(python, "install", dist / f"lossd-{VERSION}-py3-none-any.whl")
    return python


def test_the_wheel_distils_through_the_installed_server(python, home):
    check_jsd(run(python, "-c", PROGRAM, HOME=home, PATH=SYSTEM_PATH))
    assert run(python.with_name("lossd"), "--version").split() == ["lossd", VERSION]


def test_the_sdist_does_so_with_the_oldest_libraries(dist, home, tmp_path):
    python = environment(tmp_path)
    pip(python, "install", dist / f"lossd-{VERSION}.tar.gz", *OLDEST)
    check_jsd(run(python, "-c", PROGRAM, HOME=home, PATH=SYSTEM_PATH))


def test_a_git_url_does_so_too(git_url, home, tmp_path):
    python = environment(tmp_path)
    _, *arguments = blocks_of("docs/install.md", "sh")[1].split("#")[0].split(maxsplit=2)
    pip(python, *(word.strip('" ').replace("$LOSSD_GIT", git_url) for word in arguments))
    check_jsd(run(python, "-c", PROGRAM, HOME=home, PATH=SYSTEM_PATH))


def test_it_brings_neither_torch_nor_cuda(python):
    listed = pip(python, "list", "--format=json", "--disable-pip-version-check")
    names = {package["name"].replace("-", "_") for package in json.loads(listed)}
    needs = {"grpcio", "ml_dtypes", "numpy", "protobuf", "tqdm", "xxhash"}
    assert names - {"typing_extensions"} == {"lossd", *needs}


def test_a_users_type_checker_sees_its_types(python, tmp_path):
    (tmp_path / "user.py").write_text("import lossd\nlossd.JSD(beta='half')\n")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", python, "user.py"]
    complaint, _ = run(*mypy, cwd=tmp_path, status=1).splitlines()
    assert '"beta"' in complaint and 'expected "float"' in complaint


def test_without_a_server_it_says_how_to_get_one(python, tmp_path):
    output = run(python, "-c", PROGRAM, status=1, HOME=tmp_path, PATH=tmp_path)
    assert "./run package" in output.splitlines()[-1]
    output = run(python, "-c", PROGRAM, status=1, LOSSD_SERVER=tmp_path / "typo")
    assert "$LOSSD_SERVER" in output.splitlines()[-1]


def test_a_command_whose_extra_is_missing_names_it(python):
    (message,) = run(python.with_name("lossd"), "teacher", "gpt2", status=1).splitlines()
    assert "lossd[teacher]" in message
