"""The Python code in the manual runs as it is written."""

import pytest
import torch

import lossd
import lossd.torch
from lossd._base import report
from lossd._served.call import Call
from tests.calls import noise
from tests.client.python.worker_support import random_tokens, save, tiny, tokenizer
from tests.manual import block_with, blocks_of

BLOCKS = {
    f"{page}-{number}": code
    for page in ("docs/liger.md", "docs/python.md")
    for number, code in enumerate(blocks_of(page))
}


def recorded(monkeypatch, results, owner, name):
    make = getattr(owner, name)

    def record(*arguments):
        results.append(make(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, record)
    return results


@pytest.fixture
def results(monkeypatch):
    """Those of every call to a server."""
    return recorded(monkeypatch, [], Call, "result")


def test_the_pages_have_examples():
    assert len(BLOCKS) >= 3


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_an_example_runs_on_its_route(code, results, monkeypatch):
    monkeypatch.delenv("LOSSD_ADDRESS", raising=False)
    exec(code, names := {})
    assert bool(results) == ("local_server" in code)
    losses = [result.loss for result in results] or [names["loss"]]
    assert all(0 < loss < float("inf") for loss in losses)


def test_a_loss_of_ones_own_is_the_focal_loss(client, monkeypatch):
    hidden, weight, labels = noise(6, 8), noise(20, 8), torch.tensor([0, 3, -100, 19, 7, 7])
    given = {"lossd": lossd, "hidden": hidden, "weight": weight, "labels": labels}
    monkeypatch.setenv("LOSSD_ADDRESS", client.address)
    exec(block_with("docs/trainers.md", "token_logprobs"), given)
    nll = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="none")
    focal = ((1 - (-nll).exp()) ** 2 * nll).sum() / 5
    assert given["loss"].item() == pytest.approx(focal.item(), rel=1e-4)


@torch.no_grad()
def states_before_the_norm(model, batch):
    sequences = [ids[mask == 1] for ids, mask in zip(*batch.values(), strict=True)]
    states = []
    with model.model.norm.register_forward_pre_hook(lambda _, x: states.append(x[0][0])):
        for ids in sequences:
            model(ids[None])
    return list(zip(sequences, states, strict=True))


def test_the_distillation_guide_runs_as_one_program(results, tmp_path, monkeypatch):
    recorded(monkeypatch, results, report, "unpack")  # And those of an Engine.
    teacher = tiny(seed=1)
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    batches = [{"input_ids": ids, "attention_mask": mask} for ids in random_tokens(2, 2, 8)]
    given = {
        "student": tiny(seed=0),
        "teacher_model": teacher,
        "other_teacher_model": tiny("gemma2", seed=2),
        "teacher_folder": save(teacher, tmp_path),
        "stored_states": states_before_the_norm(teacher, batches[0]),
        "tokenizer": tokenizer(),
        "batches": batches,
    }
    starts_worker, *others = blocks_of("docs/distillation.md")
    others.append(block_with("docs/states.md", "put_teacher"))
    with lossd.local_server(device="cpu", workspace="64MiB") as address:
        monkeypatch.setenv("LOSSD_ADDRESS", address)
        exec(starts_worker, given)
        try:
            for code in others:
                results.clear()
                exec(code, given)
                assert results and all(0 < each.loss < float("inf") for each in results), code
        finally:
            given["worker"].stop()
    assert len(others) >= 5
