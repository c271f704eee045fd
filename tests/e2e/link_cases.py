"""test_security_link.py runs these where HOST is the only address besides loopback's."""

import queue
import socket

import pytest

import lossd
from lossd import cli
from lossd._base.threads import Threads
from tests.e2e.security import Authority, replace

HOST = "192.0.2.1"
TOKEN = "a-token-of-enough-characters"


@pytest.fixture(autouse=True)
def own_network(monkeypatch):
    socket.create_server((HOST, 0)).close()  # Fails anywhere else, before a client is made.
    monkeypatch.setenv("LOSSD_TOKEN", TOKEN)


@pytest.fixture
def serve(tmp_path):
    tenants = replace(tmp_path / "tenants.yaml", f"tenants: {{team: {{tokens: [{TOKEN}]}}}}")
    usual = {"listen": f"{HOST}:0", "device": "cpu", "workspace": "64MiB", "tenants_file": tenants}
    return lambda **flags: lossd.local_server(**usual | flags)


def heads(address, **credentials):
    with lossd.Client(address, credentials=lossd.Credentials(**credentials)) as client:
        return client.list_heads()


def test_no_connection_is_opened():
    with socket.create_server((HOST, 0)) as listener:
        address = f"{HOST}:{listener.getsockname()[1]}"
        with pytest.raises(lossd.InvalidArgument, match=f"to {address} in the clear"):
            heads(address)
        with pytest.raises(SystemExit, match="LOSSD_ENCRYPTED_LINK"):
            cli.main(["heads", f"--address={address}"])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_callers_word_is_enough(serve, monkeypatch):
    with serve() as address:
        assert heads(address, encrypted_link=True) == []
        cli.main(["heads", f"--address={address}", "--encrypted-link"])
        monkeypatch.setenv("LOSSD_ENCRYPTED_LINK", "1")
        assert heads(address) == []


def test_so_is_tls(serve, tmp_path):
    authority = Authority(tmp_path / "ca.pem")
    cert, key = authority.issue(tmp_path / "server.pem", HOST)
    with serve(tls_cert=cert, tls_key=key) as address:
        assert heads(address, ca_file=authority.file) == []


def test_a_client_without_a_token_needs_neither(serve, monkeypatch):
    monkeypatch.delenv("LOSSD_TOKEN")
    with serve(tenants_file="", allow_unauthenticated=True) as address:
        assert heads(address) == []


def test_a_worker_is_held_to_the_same(serve):
    from lossd.worker._replicas import Replicas

    outcomes = queue.SimpleQueue()
    with serve() as address:
        for says_so, kind in ((False, lossd.InvalidArgument), (True, lossd.Client)):
            credentials = lossd.Credentials(encrypted_link=says_so)
            replicas = Replicas(address, credentials, outcomes.put, outcomes.put, Threads())
            replicas.start()
            assert isinstance(outcomes.get(timeout=60), kind)
            replicas.close()
