"""The manual's tables list what the programs have, each once, and its links lead somewhere."""

import re
import subprocess
import sys
import urllib.request

import pytest

import lossd
from lossd.local import find_server
from lossd.v1 import service_pb2
from tests.calls import noise
from tests.e2e.harness import Server
from tests.manual import PAGES, ROOT, blocks_of, first_column, text_of


def flags_of(*command):
    usage = subprocess.run([*command, "--help"], capture_output=True, text=True).stdout
    return re.findall(r"^ {2,4}(--[\w-]+)", usage, re.M)


def test_the_servers_flags():
    assert sorted(first_column("docs/server.md", "Flags")) == sorted(flags_of(find_server()))


@pytest.mark.parametrize("command", ["teacher", "precompute", "put-head", "doctor"])
def test_the_commands_flags(command):
    sections = [command, *["Servers and credentials"] * (command != "precompute")]
    sections += ["Models"] * (command != "doctor")
    sections += ["Engines"] * (command in ("teacher", "precompute"))
    names = [name for section in sections for name in first_column("docs/cli.md", section)]
    flags = [name for name in names if name.startswith("--")]
    assert sorted(flags) == sorted(flags_of(sys.executable, "-m", "lossd", command))


def test_the_rpcs():
    methods = service_pb2.DESCRIPTOR.services_by_name["LossService"].methods_by_name
    assert sorted(first_column("docs/protocol.md", "The protocol")) == sorted(methods)


def test_the_metrics(tmp_path):
    with (
        Server(tmp_path / "log", device="cpu", metrics_listen="127.0.0.1:0") as server,
        lossd.Client(server.address) as client,
    ):
        # A metric with labels appears with its first value.
        head = client.put_head("head", noise(5, 4))
        client.put_teacher("teacher", head, {"a": 0}, [])
        client.compute(lossd.CrossEntropy(), hidden=noise(1, 4) / 0, head=head, labels=[0])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(server.metrics_url()).read().decode()
    served = re.findall(r"^# TYPE lossd_(\w+)", page, re.M)
    assert sorted(first_column("docs/server.md", "Metrics")) == sorted(served)


def test_the_tenants_file(tmp_path):
    (text,) = blocks_of("docs/security.md", "yaml")
    (tmp_path / "tenants.yaml").write_text(text)
    token = re.search(r"\[(.*?),", text)[1]
    with lossd.local_server(device="cpu", tenants_file=tmp_path / "tenants.yaml") as address:
        assert lossd.Client(address, credentials=lossd.Credentials(token=token)).list_heads() == []
        with pytest.raises(lossd.Unauthenticated):
            lossd.Client(address).list_heads()


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
