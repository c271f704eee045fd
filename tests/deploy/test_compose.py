"""The Compose file is valid, and its server starts with its arguments."""

import json

import pytest

import lossd
from lossd.local import find_server
from tests.deploy.one_call import check_a_call
from tests.deploy.programs import DEPLOY, Daemon, Refused, free_ports, run


def services(**variables):
    command = ("--file", DEPLOY / "compose.yaml", "config", "--format=json")
    return json.loads(run("docker-compose", *command, **variables))["services"]


def test_it_will_not_start_without_secrets():
    with pytest.raises(Refused, match="LOSSD_SECRETS"):
        services(LOSSD_TEACHER="org/model", LOSSD_SECRETS_GID=1)


def test_its_server_is_on_loopback_and_wants_a_token(tmp_path):
    server = services(LOSSD_TEACHER="m", LOSSD_SECRETS=tmp_path, LOSSD_SECRETS_GID=1)["server"]
    assert {port["host_ip"] for port in server["ports"]} == {"127.0.0.1"}
    (mount,) = server["volumes"]
    (tmp_path / "server").mkdir()
    token = "a-token-of-enough-characters"
    (tmp_path / "server/tenants.yaml").write_text(f"tenants: {{team: {{tokens: [{token}]}}}}")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    arguments = [word.replace(mount["target"], mount["source"]) for word in server["command"]]
    here = (f"--listen={address}", "--metrics_listen=", "--device=cpu", "--workspace=64MiB")
    with Daemon(tmp_path / "log", find_server(), *arguments, *here) as daemon:
        daemon.wait_until(lambda: "listening on" in daemon.log_path.read_text(), "it listens")
        with lossd.Client(address, credentials=lossd.Credentials(token=token)) as client:
            check_a_call(client)
        with lossd.Client(address) as client, pytest.raises(lossd.Unauthenticated):
            client.list_heads()


def test_its_worker_may_send_its_token_to_the_server(tmp_path, monkeypatch):
    worker = services(LOSSD_TEACHER="m", LOSSD_SECRETS=tmp_path, LOSSD_SECRETS_GID=1)["teacher"]
    for name, value in worker["environment"].items():
        monkeypatch.setenv(name, value)
    credentials = lossd.Credentials()
    assert credentials.token_file and credentials.encrypted_link
