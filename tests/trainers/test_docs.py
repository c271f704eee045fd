"""The code in docs/trainers.md and the README runs as it is written."""

import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

import lossd.transformers
from lossd.worker import Worker
from tests import bounds
from tests.manual import block_with, blocks_of
from tests.trainers import models

# tests/docs runs the loss of one's own, which needs no model.
BLOCKS = [code for code in blocks_of("docs/trainers.md") if "token_logprobs" not in code]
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
    pytest.importorskip(re.search(r"lossd\.(trl|jax|torch|transformers)", code)[1])
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    monkeypatch.chdir(tmp_path)
    names = ("teacher_cache_hits_total", "sent_bytes_total")
    before = [server.metric(name) for name in names]
    exec(code, {"student": student})
    assert all(server.metric(name) > old for name, old in zip(names, before, strict=True))


def test_the_readmes_line_distils(server, student, monkeypatch):
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    model = transformers.AutoModelForCausalLM.from_pretrained(student)
    exec(*blocks_of("README.md"), {"lossd": lossd, "model": model})
    before, ids = server.metric("teacher_tokens_total"), torch.tensor([[9, 4, 8, 3]])
    assert model(input_ids=ids, labels=ids).loss > 0
    assert server.metric("teacher_tokens_total") > before


def test_the_loop_trains_on_two_ranks_as_on_one(server, student, tmp_path):
    code = block_with("docs/trainers.md", "WORLD_SIZE")
    # Unlike Adam's, its steps show the gradient's size.
    code = code.replace("AdamW(model.parameters(), 1e-4)", "SGD(model.parameters(), 1.0)")
    code = code.replace(
        "model.parameters(), 1.0)\n        optimizer", "model.parameters(), 9)\n        optimizer"
    )
    start = "vector = lambda: torch.nn.utils.parameters_to_vector(model.parameters()).detach()\n"
    code = code.replace("with lossd.torch.Head", f"{start}before = vector()\nwith lossd.torch.Head")
    script = tmp_path / "loop.py"
    script.write_text(
        f"student = {student!r}\n{code}torch.save(vector() - before, f'{{ranks}}-{{rank}}')"
    )
    variables = {
        "LOSSD_ADDRESS": server.address,
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    two = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    for launcher in ([], two):
        command = [sys.executable, *launcher, script]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=300)
    alone = torch.load(tmp_path / "1-0")
    assert alone.any()
    for rank in range(2):
        bounds.assert_within(torch.load(tmp_path / f"2-{rank}"), alone, 1e-4)
