"""Whom the wheel trusts when TLS is on and no ca_file is given."""

import shutil
import subprocess

import pytest

import lossd
from tests.package.support import as_user

CALL = """
import sys, lossd
credentials = lossd.Credentials(tls=True, server_name="localhost")
lossd.Client(sys.argv[1], credentials=credentials, connect_timeout=float(sys.argv[2])).list_heads()
"""
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(autouse=True)
def no_named_authorities(monkeypatch):
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)


@pytest.fixture(scope="module")
def address(certificates):
    tls = {"tls_cert": certificates / "server.pem", "tls_key": certificates / "server.key"}
    with lossd.local_server(device="cpu", workspace="64MiB", **tls) as address:
        yield address


@pytest.fixture
def with_etc(tmp_path):
    """The start of a command that sees tmp_path as /etc."""
    if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return [*OWN_MOUNTS, "sh", "-c", 'mount --bind "$0" /etc && exec "$@"', tmp_path]


def test_an_unknown_authority_is_refused(python, address):
    assert "is not trusted" in as_user(python, "-c", CALL, address, "1", status=1)


def test_grpcs_variable_names_the_authorities(python, address, certificates):
    roots = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": certificates / "ca.pem"}
    as_user(python, "-c", CALL, address, "30", **roots)


@pytest.mark.parametrize("bundle", ["ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt"])
def test_it_trusts_the_machines(python, address, certificates, bundle, with_etc, tmp_path):
    (tmp_path / bundle).parent.mkdir(parents=True)
    shutil.copy(certificates / "ca.pem", tmp_path / bundle)
    as_user(*with_etc, python, "-c", CALL, address, "30")


def test_a_machine_with_none_trusts_certifis(python, address, certificates, with_etc):
    assert "is not trusted" in as_user(*with_etc, python, "-c", CALL, address, "1", status=1)
    listed = f"import certifi; certifi.where = lambda: '{certificates}/ca.pem'"
    as_user(*with_etc, python, "-c", listed + CALL, address, "30")
