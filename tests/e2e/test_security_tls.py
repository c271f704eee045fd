"""TLS and mutual TLS, with certificates that change."""

import re

import grpc
import pytest
from grpc import StatusCode

import lossd
from tests.e2e.batches import Job
from tests.e2e.harness import Server, eventually
from tests.e2e.security import Authority, codes_of_every_rpc, connect, is_let_in, replace
from tests.stock_client import channel_of


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca.pem")


@pytest.fixture
def stranger(tmp_path):
    return Authority(tmp_path / "stranger.pem")


def tls_server(tmp_path, ca, name="127.0.0.1", **flags):
    cert, key = ca.issue(tmp_path / "server.pem", name)
    return Server(tmp_path / "log", device="cpu", tls_cert=cert, tls_key=key, **flags)


def identity(authority, path):
    return dict(zip(("cert_file", "key_file"), authority.issue(path, "trainer"), strict=True))


def assert_refused(server, words, **credentials):
    with connect(server, **credentials) as client:
        with pytest.raises(lossd.Unavailable, match=words):
            client.list_heads()
        assert codes_of_every_rpc(client) == {StatusCode.UNAVAILABLE}


def test_a_client_checks_the_servers_authority_and_name(tmp_path, ca, stranger, monkeypatch):
    with tls_server(tmp_path, ca, "lossd.test") as server:
        assert_refused(server, "if it speaks TLS, set ca_file")
        assert_refused(server, "check server_name", ca_file=ca.file)
        assert_refused(server, "check ca_file", ca_file=stranger.file, server_name="lossd.test")
        monkeypatch.setenv("LOSSD_CA_FILE", str(ca.file))
        monkeypatch.setenv("LOSSD_SERVER_NAME", "lossd.test")
        with lossd.Client(server.address) as client:
            job = Job(client, wide=True)
            job.check(0, job.compute(0))


def test_tls_to_a_server_without_it_says_so(tmp_path, ca):
    with Server(tmp_path / "log", device="cpu") as server:
        assert_refused(server, "speaks? TLS", ca_file=ca.file)


def test_mutual_tls_refuses_every_rpc_but_leaves_a_health_port(tmp_path, ca, stranger):
    ours, theirs = identity(ca, tmp_path / "a.pem"), identity(stranger, tmp_path / "b.pem")
    with tls_server(tmp_path, ca, tls_client_ca=ca.file, health_listen="127.0.0.1:0") as server:
        assert_refused(server, "cert_file", ca_file=ca.file)
        assert_refused(server, "cert_file", ca_file=ca.file, **theirs)
        mixed = ours | {"key_file": theirs["key_file"]}
        assert_refused(server, "the key is not the certificate's", ca_file=ca.file, **mixed)
        with connect(server, ca_file=ca.file, **ours) as client:
            job = Job(client)
            job.check(0, job.compute(0))

        port = re.search(r"health on port (\d+)", server.log_path.read_text())[1]
        with lossd.Client(f"127.0.0.1:{port}") as probe:
            check = channel_of(probe).unary_unary("/grpc.health.v1.Health/Check")
            assert check(b"", timeout=30) == b"\x08\x01"  # SERVING
            assert codes_of_every_rpc(probe) == {grpc.StatusCode.UNIMPLEMENTED}


def test_both_ends_take_up_new_certificates(tmp_path, ca, stranger):
    old = {"ca_file": replace(tmp_path / "old-ca.pem", ca.file.read_bytes())}
    new = {"ca_file": stranger.file} | identity(stranger, tmp_path / "new.pem")
    rotating = {"ca_file": ca.file} | identity(ca, tmp_path / "rotating.pem")
    with (
        tls_server(tmp_path, ca, tls_client_ca=ca.file) as server,
        connect(server, **rotating) as client,
    ):
        job = Job(client)
        stranger.issue(tmp_path / "server.pem", "127.0.0.1")
        replace(ca.file, stranger.file.read_bytes())
        eventually(lambda: is_let_in(server, **new), "the server takes up its new files")
        assert not is_let_in(server, **new | old)
        assert not is_let_in(server, **rotating)
        job.check(0, job.compute(0))  # Connections that are open stay so.

        identity(stranger, tmp_path / "rotating.pem")
        server.restart()
        job.check(0, job.compute(0))


def test_credentials_that_cannot_work_are_named(tmp_path, ca, monkeypatch):
    mistakes = {
        "give one of them": {"token": "a", "token_file": "b"},
        "one line": {"token": "two\nlines"},
        "not empty": {"token_file": replace(tmp_path / "empty", "\n")},
        "printable ASCII": {"token_file": replace(tmp_path / "wide", "secret".encode("utf-16"))},
        "cannot read the token_file": {"token_file": tmp_path / "none"},
        "holds no certificate": {"ca_file": replace(tmp_path / "ca.der", b"\x30\x82")},
        "holds no private key": {"cert_file": ca.file, "key_file": ca.file},
        "together": {"cert_file": ca.file},
        "TLS is off": {"ca_file": ca.file, "tls": False},
    }
    for words, wrong in mistakes.items():
        with pytest.raises(lossd.InvalidArgument, match=words):
            lossd.Client("127.0.0.1:0", credentials=lossd.Credentials(**wrong)).server_info()
    assert "secret" not in repr(lossd.Credentials(token="secret"))
    monkeypatch.setenv("LOSSD_TLS", "1")
    assert lossd.Credentials().tls and not lossd.Credentials(tls=False).tls
    monkeypatch.setenv("LOSSD_TLS", "maybe")
    with pytest.raises(lossd.InvalidArgument, match="LOSSD_TLS"):
        lossd.Credentials()
