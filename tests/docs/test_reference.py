"""The generated reference lists what the programs have, and the manual's links lead somewhere."""

import re
import subprocess
import sys

import pytest

import lossd
from lossd.local import find_server
from lossd.v1 import compute_pb2, service_pb2
from scripts.site.pages import GENERATORS
from tests.manual import PAGES, ROOT, blocks_of, text_of


def flags_of(*command):
    usage = subprocess.run([*command, "--help"], capture_output=True, text=True).stdout
    return re.findall(r"^ {2,4}(--[\w-]+)", usage, re.M)


def rows(reference, heading=None):
    """What its tables, or those under that heading, have in their first and last columns."""
    text = GENERATORS[reference]()
    if heading:
        text = re.search(rf"^#+ {heading}\b.*?(?=^#|\Z)", text, re.S | re.M)[0]
    return re.findall(r"^\| `(.+?)` .*\| (.*) \|$", text, re.M)


def names(reference, heading=None):
    return sorted(name for name, _ in rows(reference, heading))


def test_the_servers_flags():
    assert names("flags") == sorted(flags_of(find_server()))


@pytest.mark.parametrize("command", ["teacher", "precompute", "put-head", "doctor"])
def test_the_commands_flags(command):
    headings = [f"lossd {command}", *["Servers"] * (command != "precompute")]
    flags = sorted(it for each in headings for it in names("commands", each) if it[0] == "-")
    assert flags == sorted(flags_of(sys.executable, "-m", "lossd", command))


def test_the_rpcs_and_fields():
    methods = service_pb2.DESCRIPTOR.services_by_name["LossService"].methods_by_name
    assert names("messages", "LossService") == sorted(methods)
    header = dict(rows("messages", "ComputeHeader"))
    assert sorted(header) == sorted(compute_pb2.ComputeHeader.DESCRIPTOR.fields_by_name)
    assert "-100" in header["ignore_index"]


def test_the_metrics():
    in_source = re.findall(r'"(\w+)",\s+"[A-Z]', text_of("server/state/metrics.cc"))
    listed = {name.removeprefix("lossd_").removesuffix("_seconds") for name in names("metrics")}
    assert listed == set(in_source)


@pytest.mark.parametrize("reference", GENERATORS)
def test_every_row_has_its_meaning(reference):
    found = rows(reference)
    assert found and [name for name, meaning in found if not meaning] == []


def test_the_tenants_file(tmp_path):
    (text,) = blocks_of("docs/security.md", "yaml")
    (tmp_path / "tenants.yaml").write_text(text)
    token = re.search(r"\[(.*?),", text)[1]
    with lossd.local_server(device="cpu", tenants_file=tmp_path / "tenants.yaml") as address:
        assert lossd.Client(address, credentials=lossd.Credentials(token=token)).list_heads() == []
        with pytest.raises(lossd.Unauthenticated):
            lossd.Client(address).list_heads()


def test_the_readme_and_the_site_list_every_page():
    assert [page for page in PAGES if f"- {page}" not in text_of("scripts/site/site.yml")] == []
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        # The site's build checks the headings that it generates.
        if anchor and target.parent.name != "reference":
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
