"""What must hold of the built images. scripts/check_images.sh runs it, on a network of its own."""

import json
import os
import re
import signal
import urllib.request

import numpy as np
import pytest

import lossd
from tests.deploy.one_call import check_a_call
from tests.deploy.programs import Daemon, Refused, run
from tests.deploy.test_pods import save_model
from tests.e2e.harness import Server

CONTAINER = os.environ["LOSSD_CONTAINER"]
TOKEN = "a-token-of-enough-characters"


def inside(*command, volume=None):
    """The command that runs one in the container, as the image's user."""
    mount = [f"--volume={volume}:/mnt:ro"] if volume else []
    return ["buildah", "run", "--network=host", *mount, CONTAINER, "--", *command]


def entrypoint():
    return json.loads(run("buildah", "inspect", CONTAINER))["OCIv1"]["config"]["Entrypoint"]


def check_the_environment():
    assert run(*inside("id", "-u")).strip() == "10001"
    folders = run(*inside("printenv", "LD_LIBRARY_PATH")).strip().split(":")
    assert "/usr/local/nvidia/lib64" in folders and "" not in folders


def check_the_files():
    check_the_environment()
    found = dict(re.findall(r"(\S+) => (\S+)", run(*inside("ldd", "/opt/lossd/bin/lossd-server"))))
    assert found and all(path.startswith("/") for path in found.values()), found
    assert "Apache" in run(*inside("cat", "/opt/lossd/licenses/libgrpc/LICENSE"))


@pytest.fixture
def shared(tmp_path):
    tmp_path.chmod(0o755)
    return tmp_path


def check_the_server(folder):
    check_the_files()
    with pytest.raises(Refused, match="--allow_unauthenticated"):
        run(*inside(*entrypoint()))
    (folder / "tenants.yaml").write_text(f"tenants: {{team: {{tokens: [{TOKEN}]}}}}")
    arguments = ("--tenants_file=/mnt/tenants.yaml", "--device=cpu", "--workspace=64MiB")
    script = ("sh", "-c", 'echo "pid $$" && exec "$@"', "_", *entrypoint(), *arguments)
    with Daemon(folder / "log", *inside(*script, volume=folder)) as daemon:
        daemon.wait_until(lambda: "listening on" in daemon.log_path.read_text(), "it listens")
        try:
            with lossd.Client("127.0.0.1:50551", credentials=lossd.Credentials(TOKEN)) as client:
                check_a_call(client)
            assert (
                b"lossd_calls_total{"
                in urllib.request.urlopen("http://127.0.0.1:50552/metrics").read()
            )
        finally:
            os.kill(int(re.search(r"pid (\d+)", daemon.log_path.read_text())[1]), signal.SIGTERM)
        assert "draining" in daemon.output()


def test_the_cpu_image_answers_a_call(shared):
    assert "libcublas" not in run(*inside("/sbin/ldconfig", "--print-cache"))
    check_the_server(shared)


def test_the_cuda_image_lacks_only_the_driver(shared):
    assert "libcublasLt.so.13" in run(*inside("/sbin/ldconfig", "--print-cache"))
    with pytest.raises(Refused, match="driver"):
        run(*inside(*entrypoint(), "--device=cuda", "--allow_unauthenticated"))
    check_the_server(shared)


def test_the_teacher_image_serves_a_model(shared):
    check_the_environment()
    assert "--ready-file" in run(*inside(*entrypoint(), "--help"))
    save_model(shared / "model", seed=0)
    for file in (shared / "model").iterdir():
        file.chmod(0o644)
    with (
        Server(shared / "server.log", device="cpu") as server,
        lossd.Client(server.address) as client,
    ):
        arguments = ("/mnt/model", "--name=t", f"--address={server.address}")
        with Daemon(shared / "log", *inside(*entrypoint(), *arguments, volume=shared)) as daemon:
            daemon.wait_until(client.list_teachers, "the worker registers")
            states = client.teacher("t", None)([[1, 2, 3]])
            head = client.put_head("student", np.ones((8, 4), np.float32))
            hidden = np.ones((1, 3, 4), np.float32)
            loss = client.compute(lossd.JSD(), hidden=hidden, head=head, teacher_hidden=states).loss
            assert 0 < loss < 0.7
            client.drop_teacher("t")  # Which ends its workers.
            daemon.process.wait(timeout=30)
