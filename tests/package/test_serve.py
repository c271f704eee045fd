"""`lossd serve`, from the wheel."""

import os
import signal
import subprocess

import lossd
from tests.package.support import SYSTEM_PATH, VERSION, as_user, site_packages


def test_it_becomes_the_wheels_server(python):
    flags = ["--device", "cpu", "--listen=127.0.0.1:0", "--metrics_listen="]
    command = [python.with_name("lossd"), "serve", *flags]
    variables = {"HOME": "/nonexistent", "PATH": SYSTEM_PATH}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            with lossd.Client(server.stdout.readline().split()[-1]) as client:
                assert client.server_info().version == VERSION
            assert os.readlink(f"/proc/{server.pid}/exe").startswith(str(site_packages(python)))
            server.send_signal(signal.SIGTERM)
            assert server.wait(timeout=30) == 0
        finally:
            server.kill()


def test_its_help_version_and_errors_are_the_servers(python):
    command = python.with_name("lossd")
    assert "serve" in as_user(command, "--help").split()
    assert "--workspace" in as_user(command, "serve", "--help", status=1)
    assert as_user(command, "serve", "--version").split() == ["lossd-server", VERSION]
    assert "wrokspace" in as_user(command, "serve", "--wrokspace=1GiB", status=1)


def test_it_leads_the_server_to_the_cublas_of_another_site_packages(python, tmp_path):
    (cublas := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    variables = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": "/mine", "LOSSD_SERVER": "printenv"}
    path = as_user(python.with_name("lossd"), "serve", "LD_LIBRARY_PATH", **variables)
    assert path.strip() == f"/mine:{cublas}"
