"""A token leaves the machine only under TLS, or on the caller's word that the link is encrypted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lossd

OWN_NETWORK = ("unshare", "--map-root-user", "--net")


def test_the_switch_comes_from_the_environment_unless_it_is_given(monkeypatch):
    assert lossd.Credentials().encrypted_link is False
    monkeypatch.setenv("LOSSD_ENCRYPTED_LINK", "1")
    assert lossd.Credentials().encrypted_link
    assert not lossd.Credentials(encrypted_link=False).encrypted_link
    monkeypatch.setenv("LOSSD_ENCRYPTED_LINK", "maybe")
    with pytest.raises(lossd.InvalidArgument, match="LOSSD_ENCRYPTED_LINK"):
        lossd.Credentials()


def test_the_cases_pass_on_a_network_of_their_own():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs ip and unshare")
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    script = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    cases = (sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("link_cases.py"))
    ended = subprocess.run(
        [*OWN_NETWORK, "sh", "-c", script, "_", *cases], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-2000:]
