"""Certificates and tenants for a test's own server, and a knock on each of its RPCs."""

import grpc
import pytest

import lossd
from lossd.v1 import service_pb2
from tests.stock_client import channel_of


def replace(path, contents):
    """In one step, as Kubernetes updates a secret."""
    fresh = path.with_suffix(".new")
    fresh.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return fresh.replace(path)


class Authority:
    def __init__(self, path):
        self._ca = pytest.importorskip("trustme").CA()
        self.file = replace(path, self._ca.cert_pem.bytes())

    def issue(self, path, *names):
        """Writes a certificate, and its key beside it. Returns both paths."""
        leaf = self._ca.issue_cert(*names)
        key = replace(path.with_suffix(".key"), leaf.private_key_pem.bytes())
        return replace(path, leaf.cert_chain_pems[0].bytes()), key


def connect(server, **credentials):
    credentials = lossd.Credentials(**credentials)
    return lossd.Client(server.address, timeout=60, connect_timeout=0.5, credentials=credentials)


def is_let_in(server, **credentials):
    with connect(server, **credentials) as client:
        try:
            client.list_heads()
        except (lossd.Unauthenticated, lossd.Unavailable):
            return False
    return True


def codes_of_every_rpc(client):
    """The set of statuses that one empty message gets."""
    codes = set()
    for method in service_pb2.DESCRIPTOR.services_by_name["LossService"].methods:
        rpc = channel_of(client).stream_stream(f"/lossd.v1.LossService/{method.name}")
        try:
            list(rpc(iter([b""]), timeout=30))
            codes.add(grpc.StatusCode.OK)
        except grpc.RpcError as error:
            codes.add(error.code())
    return codes
