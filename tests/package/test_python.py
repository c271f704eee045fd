"""The Python package, in environments that have nothing else."""

import json
import re
import shlex
import shutil
import sys

import pytest

from tests.manual import ROOT, blocks_of
from tests.package.support import (
    SYSTEM_PATH,
    VERSION,
    as_user,
    check_jsd,
    environment,
    install,
    pip,
    run,
    site_packages,
    with_frameworks,
)

OLDEST = ["ml_dtypes==0.4.0", "numpy==1.26.0", "protobuf==5.26.1"]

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
try:  # An exception crosses from the binding's C++ run time to the process's.
    lossd.Engine("much")
    raise SystemExit("a bad workspace was accepted")
except lossd.InvalidArgument:
    pass
print("loss", out.loss)
for value in np.ravel(out.grad_input):
    print("grad_input", value)
"""


def check_the_manuals_example(python):
    example = blocks_of("docs/liger.md")[0] + "import lossd; print(lossd.__file__)"
    assert as_user(python, "-c", example).splitlines()[-1].startswith(str(site_packages(python)))


def test_the_wheel_distils_through_its_own_server(python):
    check_jsd(as_user(python, "-c", PROGRAM))
    assert run(python.with_name("lossd"), "--version").split() == ["lossd", VERSION]


def test_the_wheel_runs_the_manuals_example(trainer):
    check_the_manuals_example(trainer)


def test_the_wheel_serves_the_systems_python_and_its_older_libstdcxx(wheel, tmp_path):
    system = shutil.which("python3", path=SYSTEM_PATH)
    if not system or run(system, "-c", "import sys; print(sys.version_info < (3, 10))") == "True\n":
        pytest.skip("the system has no Python 3.10")
    check_jsd(as_user(install(tmp_path, wheel, base=system), "-c", PROGRAM))


def test_the_sdist_builds_and_works_with_the_oldest_libraries(dist, tmp_path):
    python = install(tmp_path, dist / f"lossd-{VERSION}.tar.gz", *OLDEST)
    check_jsd(as_user(python, "-c", PROGRAM))


def test_a_git_url_builds_with_progress_and_runs_the_manuals_example(git_url, tmp_path):
    python = environment(tmp_path / "environment")
    line = blocks_of("docs/install.md", "sh")[0].replace("$LOSSD_GIT", git_url)
    command = pip(python, *shlex.split(line, comments=True)[1:])
    on_a_terminal = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"
    log = tmp_path / "ccache.log"
    shown = run(sys.executable, "-c", on_a_terminal, *command, CCACHE_STATSLOG=log)
    assert "lossd: installing .tools/cpp" in shown and re.search(r"compiled \d+ of \d+", shown)
    # The checkout's build has compiled the same, and without its results this takes ten minutes.
    outcomes = log.read_text().split()
    assert "direct_cache_hit" in outcomes and "cache_miss" not in outcomes
    check_the_manuals_example(with_frameworks(python))
    check_jsd(as_user(python, "-c", PROGRAM))


def test_on_another_system_the_build_refuses_in_one_sentence(tmp_path):
    build = (
        "import sys, hatchling.build, hatchling.builders.wheel; sys.platform = 'darwin';"
        "hatchling.build.build_wheel(sys.argv[1])"
    )
    (message,) = run(sys.executable, "-c", build, tmp_path, cwd=ROOT, status=1).splitlines()
    assert "only on Linux, not darwin" in message


def test_a_server_installed_apart_comes_before_the_wheels(python, home):
    find = [python, "-c", "from lossd.local import find_server; print(find_server())"]
    assert as_user(*find).startswith(str(site_packages(python)))
    assert as_user(*find, HOME=home).strip() == str(home / ".local/bin/lossd-server")
    check_jsd(as_user(python, "-c", PROGRAM, HOME=home))


def test_without_a_server_it_says_how_to_get_one(python, tmp_path):
    without = shutil.ignore_patterns("lossd-server")
    shutil.copytree(site_packages(python) / "lossd", tmp_path / "lossd", ignore=without)
    output = as_user(python, "-m", "lossd", "serve", status=1, PYTHONPATH=tmp_path)
    assert "./run package" in output.splitlines()[-1]
    output = run(python, "-c", PROGRAM, status=1, LOSSD_SERVER=tmp_path / "typo")
    assert "$LOSSD_SERVER" in output.splitlines()[-1]


def test_it_brings_no_torch_cuda_or_grpcio(python):
    listed = run(*pip(python, "list", "--format=json", "--disable-pip-version-check"))
    names = {package["name"].replace("-", "_") for package in json.loads(listed)}
    needs = {"certifi", "ml_dtypes", "nanobind_backend", "numpy", "protobuf", "tqdm"}
    assert names == {"lossd", *needs}


def test_a_users_type_checker_sees_its_types(python, tmp_path):
    (tmp_path / "user.py").write_text("import lossd\nlossd.JSD(beta='half')\n")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", python, "user.py"]
    complaint, _ = run(*mypy, cwd=tmp_path, status=1).splitlines()
    assert '"beta"' in complaint and 'expected "float"' in complaint


def test_a_command_whose_extra_is_missing_names_it(python):
    (message,) = run(python.with_name("lossd"), "teacher", "gpt2", status=1).splitlines()
    assert "lossd[teacher]" in message
