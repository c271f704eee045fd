"""The check that `./run lint` makes of the protocol does catch a break."""

import shutil

import pytest

from tests.manual import ROOT
from tests.package.support import run


@pytest.mark.parametrize(
    ("old", "new"),
    [("Orpo orpo = 8;", "Orpo orpo = 80;"), ("Orpo orpo", "Orpo odds"), ("Orpo orpo", "Cpo orpo")],
)
def test_a_field_may_not_change_its_number_name_or_type(old, new, tmp_path):
    proto = shutil.copytree(ROOT / "proto", tmp_path / "proto")
    check = ["buf", "breaking", proto, "--against", proto / "baseline.binpb"]
    run(*check)
    file = proto / "lossd/v1/objective.proto"
    file.write_text(file.read_text().replace(old, new))
    assert '"8"' in run(*check, status=100)
