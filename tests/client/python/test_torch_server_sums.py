"""Ranks share a sum only if they use one server. Nothing here connects to any."""

import socket
from types import SimpleNamespace

import pytest
import torch

from lossd.torch._server_sums import ServerSums

LOCAL = ["127.0.0.1:1", "localhost:1", "LocalHost:1", "[::1]:1", "0.0.0.0:1", "[::]:1"]
LOCAL += ["unix:/run/lossd", "unix-abstract:lossd", "dns:///localhost:1", "ipv4:127.0.0.1:1"]
REMOTE = ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.example:1", "dns:///lossd.example:1"]


@pytest.mark.parametrize("address", LOCAL + REMOTE)
def test_ranks_on_two_machines_share_a_sum_unless_the_address_is_local(address, monkeypatch):
    ranks = SimpleNamespace(gather=lambda _: ["run"])
    client = SimpleNamespace(server=address, accumulator=lambda name: name)

    def sum_named_on(machine):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        return ServerSums(ranks).on(client, torch.float32).accumulator

    assert sum_named_on("one") == sum_named_on("one")
    assert (sum_named_on("one") == sum_named_on("two")) == (address in REMOTE)
