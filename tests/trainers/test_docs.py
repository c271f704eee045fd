"""The code in docs/trainers.md runs as it is written."""

import re

import pytest

from lossd.worker import Worker
from tests.manual import blocks_of
from tests.trainers import models

BLOCKS = blocks_of("docs/trainers.md")
WORDS = ["The", "sky", "is", "blue", "green", "Two", "and", "two", "make", *models.WORDS[9:]]


@pytest.fixture(scope="module")
def student(client, tmp_path_factory):
    """Its folder, once its teacher is being served."""
    folder, tokenizer = tmp_path_factory.mktemp("student"), models.tokenizer(WORDS)
    models.build("tied").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with Worker("teacher", models.build("capped"), tokenizer, address=client.address):
        client.teacher("teacher", tokenizer, wait=30)
        yield str(folder)


def test_the_page_has_examples():
    assert len(BLOCKS) >= 4


@pytest.mark.parametrize("code", BLOCKS, ids=range(len(BLOCKS)))
def test_an_example_trains_from_the_teacher(server, student, tmp_path, monkeypatch, code):
    pytest.importorskip(re.search(r"lossd\.(trl|jax|torch)", code)[1])
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # Or a student on a GPU needs the network.
    monkeypatch.chdir(tmp_path)
    names = ("teacher_cache_hits_total", "sent_bytes_total")
    before = [server.metric(name) for name in names]
    exec(code, {"student": student})
    assert all(server.metric(name) > old for name, old in zip(names, before, strict=True))
