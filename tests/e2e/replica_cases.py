"""Clients take a replica by rank from one DNS name, and stay with it.

test_replicas.py runs these.
"""

import contextlib
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lossd
from tests.e2e.batches import Job
from tests.e2e.harness import Server
from tests.e2e.security import Authority, replace


class Replica(Server):
    def __init__(self, log_path, address, **flags):
        self._first_address = address
        super().__init__(log_path, device="cpu", **flags)

    def start(self):
        self.address, self._first_address = self._first_address or self.address, None
        super().start()


class Records:
    """From names to their records, for fake_dns.cc. Any other name does not resolve."""

    folder = Path(os.environ["FAKE_DNS"])

    def __getitem__(self, name):
        return (self.folder / name).read_text().split()

    def __setitem__(self, name, ips):
        replace(self.folder / name, "\n".join(ips))


@pytest.fixture
def dns(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    return Records()


@contextlib.contextmanager
def service(tmp_path, dns, **flags):
    """Two servers on one port, behind the name lossd.test."""
    with Replica(tmp_path / "a", "127.0.0.2:0", **flags) as a:
        port = a.address.split(":")[1]
        with Replica(tmp_path / "b", f"127.0.0.3:{port}", **flags) as b:
            dns["lossd.test"] = ["127.0.0.3", "127.0.0.2"]
            yield f"lossd.test:{port}", a, b


def heads_on(server):
    with lossd.Client(server.address) as client:
        return len(client.list_heads())


def test_an_address_stands_for_its_servers_in_one_order(dns):
    records = {
        "two": ["127.0.0.9", "127.0.0.2", "127.0.0.9"],
        "two-dual": ["::2", "127.0.0.2", "::3", "127.0.0.3"],
        "one-dual": ["::1", "127.0.0.1"],
        "six": ["::3", "::2"],
    }
    for name, ips in records.items():
        dns[name] = ips
    assert lossd.replicas("127.0.0.5:1, two:1,") == ["127.0.0.2:1", "127.0.0.5:1", "127.0.0.9:1"]
    assert lossd.replicas("two-dual:1") == ["127.0.0.2:1", "127.0.0.3:1"]
    assert lossd.replicas("six:1") == ["[::2]:1", "[::3]:1"]
    targets = ["unix:/a", "dns:///two:1", "ipv4:127.0.0.1:1,127.0.0.2:1"]
    for one in ["one-dual:1", "localhost:1", "[::1]:1", *targets]:
        assert lossd.replicas(one) == [one]


def test_the_rank_picks_and_defaults_to_the_launchers(dns, monkeypatch):
    clients = [lossd.Client("later:1", rank=rank) for rank in (None, 1, 2)]
    dns["later"] = ["127.0.0.3", "127.0.0.2"]  # A client resolves on first use.
    assert [client.server for client in clients] == ["127.0.0.2:1", "127.0.0.3:1", "127.0.0.2:1"]
    monkeypatch.setenv("RANK", "3")
    assert lossd.Client("later:1").server == "127.0.0.3:1"
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(lossd.InvalidArgument, match="RANK"):
        _ = lossd.Client("later:1").server
    with pytest.raises(lossd.Unavailable, match='"nowhere" does not resolve'):
        lossd.Client("nowhere:1", connect_timeout=0.1).list_heads()


def test_a_client_stays_with_its_replica_until_that_has_left_dns(tmp_path, dns):
    with service(tmp_path, dns) as (address, a, b), lossd.Client(address, rank=1) as client:
        job, total = Job(client, wide=True), client.accumulator()
        job.compute(0, accumulator=total)
        job.check_sum(total.read(), {0: 1.0})
        assert (client.server, heads_on(a), heads_on(b)) == (b.address, 0, 2)

        dns["lossd.test"] += ["127.0.0.20"]  # Rank 1 would now pick this one.
        b.restart()
        job.compute(0, accumulator=total)
        assert (client.server, heads_on(a), heads_on(b)) == (b.address, 0, 2)

        dns["lossd.test"] = ["127.0.0.2"]
        b.kill()
        job.check_sum(total.read(), {0: 1.0})
        assert (client.server, heads_on(a)) == (a.address, 2)


def test_tls_checks_the_name_that_was_given_and_not_the_ip(tmp_path, dns):
    ca = Authority(tmp_path / "ca.pem")
    cert, key = ca.issue(tmp_path / "server.pem", "lossd.test")
    options = {"credentials": lossd.Credentials(ca_file=ca.file), "connect_timeout": 0.5}
    with service(tmp_path, dns, tls_cert=cert, tls_key=key) as (address, _, b):
        with lossd.Client(address, rank=1, **options) as client:
            job = Job(client)
            job.check(0, job.compute(0))
            assert client.server == b.address
        dns["alias.test"] = dns["lossd.test"]
        with (
            lossd.Client(address.replace("lossd", "alias"), **options) as client,
            pytest.raises(lossd.Unavailable, match="another name"),
        ):
            client.list_heads()


def test_a_tls_gateway_is_told_the_host_name_without_the_port(tmp_path, dns):
    names, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*Authority(tmp_path / "ca.pem").issue(tmp_path / "a.pem", "lossd.test"))
    context.sni_callback = lambda _, name, __: names.append(name)
    dns["lossd.test"] = ["127.0.0.1"]
    credentials = lossd.Credentials(ca_file=Authority(tmp_path / "other.pem").file)
    with socket.create_server(("127.0.0.1", 0)) as gateway, ThreadPoolExecutor() as threads:
        gateway.settimeout(30)
        threads.submit(lambda: context.wrap_socket(gateway.accept()[0], server_side=True))
        address = f"lossd.test:{gateway.getsockname()[1]}"
        with (
            lossd.Client(address, credentials=credentials) as client,
            pytest.raises(lossd.Unavailable, match="not trusted"),
        ):
            client.list_heads()
    assert names == ["lossd.test"]
