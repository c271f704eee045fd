"""Folders of states: written, damaged, read by an Engine and served by a worker."""

import errno
import fcntl
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import lossd
from lossd._base.query import TeacherQuery
from lossd._folder import files
from lossd._folder.folder import Folder
from lossd.worker import Worker
from lossd.worker._precompute import Precompute
from lossd.worker._stored import folder_for
from lossd.worker._worker import source_of
from tests.bounds import assert_loss, assert_within
from tests.client.python.worker_support import (
    local_losses,
    losses_by_name,
    random_tokens,
    remote_losses,
    serving,
    tiny,
    tokenizer,
)

TOKENS = random_tokens(4, 9)
SAMPLE = Path(__file__).parent / "states_format_1"


class Rows:
    """A sample for each row of tokens."""

    def __init__(self, tokens, bounds=()):
        self._tokens, self._bounds = tokens, bounds

    def __len__(self):
        return len(self._tokens)

    def queries(self, samples):
        return ([TeacherQuery.of(self._tokens[number].numpy(), self._bounds)] for number in samples)


def precompute(model, path, rows=None, shard_tokens=18):
    source = source_of("tiny", model, tokenizer(), None, private=True)
    folder = folder_for(path, source)
    return Precompute(source, folder, shard_tokens, lambda _: None).run(rows or Rows(TOKENS))


def losses_from(path, tokens=TOKENS, scored=None):
    engine = lossd.Engine()
    states = engine.teacher(path, tokenizer())(tokens, scored=scored)
    labels = None if scored is None else tokens.where(scored, -100)
    return remote_losses(engine, tokens, teacher_hidden=states, labels=labels)


@pytest.fixture(scope="module")
def model():
    return tiny("gemma2")


@pytest.fixture
def folder(model, tmp_path):
    precompute(model, tmp_path / "states")
    return tmp_path / "states"


def shards(folder):
    return sorted(folder.glob("states-*"))


@pytest.mark.parametrize("kind", ["gemma2", "phi", "cohere"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_an_engine_reads_a_folder_with_no_server(tmp_path, kind, dtype, bound, tensor_device):
    model = tiny(kind).to(tensor_device, dtype)
    assert precompute(model, tmp_path).written == 4
    assert_within(losses_from(tmp_path), local_losses(model, TOKENS), bound)
    for path in tmp_path.glob("*.safetensors"):
        assert dtype in {it.dtype for it in safetensors.torch.load_file(path).values()}


def test_the_stored_sample_of_format_1_opens():
    """Its head is the identity, and each state is its token's number in every column."""
    teacher = lossd.Engine().teacher(SAMPLE, None)
    assert (teacher.info.name, teacher.info.head.softcap, teacher.info.max_length) == ("one", 8, 16)
    states = Folder(SAMPLE).read(TeacherQuery.of([3, 1, 2, 0], [1, 2, 3, 4]))
    assert states.astype(np.float32).tolist() == [[1] * 4, [0] * 4]


def test_scored_rows_alone_are_stored_and_answer_for_any_among_them(model, tmp_path):
    precompute(model, tmp_path, Rows(TOKENS, [2, 4, 6, 8]), shard_tokens=100)
    (shard,) = shards(tmp_path)
    assert len(safetensors.torch.load_file(shard)["states"]) == 4 * 4
    scored = torch.zeros_like(TOKENS, dtype=torch.bool)
    scored[:, [3, 6]] = True
    assert_loss(losses_from(tmp_path, scored=scored), local_losses(model, TOKENS) * scored)
    with pytest.raises(lossd.NotFound, match=r"those of 4 scored tokens.*--all-tokens"):
        losses_from(tmp_path)


def test_a_change_to_any_part_of_any_file_is_never_served(model, folder):
    expected = losses_from(folder)
    for path in (folder / "head.safetensors", shards(folder)[0]):
        whole = path.read_bytes()
        header = 8 + int.from_bytes(whole[:8], "little")
        for at in (*range(0, header, 7), *np.linspace(header, len(whole) - 1, 60, dtype=int)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(lossd.Error, match=path.name):
                losses_from(folder)
        path.write_bytes(whole)
    assert losses_from(folder).equal(expected)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_torn_shard_costs_only_itself_and_is_made_again(model, folder, kept, caplog):
    torn, opened = shards(folder)[0], Folder(folder)
    torn.write_bytes(torn.read_bytes()[:kept])
    with pytest.raises(lossd.NotFound, match=f"{torn.name} is damaged"):
        opened.read_states(
            [TeacherQuery.of(it) for it in TOKENS.numpy()], np.empty((36, 32), np.float32)
        )
    assert (precompute(model, folder).written, len(shards(folder))) == (2, 2)
    assert f"{torn.name} is damaged" in caplog.text
    assert_loss(losses_from(folder), local_losses(model, TOKENS))


def test_another_teachers_shard_or_folder_is_refused(model, folder, tmp_path):
    other = tiny("gemma2", seed=1)
    with pytest.raises(lossd.FailedPrecondition, match="holds the states of 'tiny', version"):
        precompute(other, folder)
    precompute(other, tmp_path / "other")
    for path in shards(folder):
        path.unlink()
    for path in shards(tmp_path / "other"):
        shutil.copy(path, folder)
    with pytest.raises(lossd.NotFound, match="is another teacher's"):
        losses_from(folder)
    with pytest.raises(lossd.InvalidArgument, match="another tokenizer"):
        lossd.Engine().teacher(folder, tokenizer("u"))


def test_a_later_format_is_refused_by_its_number(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(files, "FORMAT", "2")
        precompute(model, tmp_path)
    with pytest.raises(lossd.FailedPrecondition, match="has the format '2'"):
        losses_from(tmp_path)


@pytest.mark.parametrize(
    ("code", "error"),
    [(errno.ENOSPC, lossd.ResourceExhausted), (errno.EROFS, lossd.PermissionDenied)],
)
def test_a_disk_that_fails_is_named_and_loses_nothing(model, folder, monkeypatch, code, error):
    def fail(_):
        raise OSError(code, os.strerror(code))

    before, more = set(folder.iterdir()), Rows(random_tokens(2, 9, seed=1))
    with monkeypatch.context() as patched, pytest.raises(error, match=os.strerror(code)):
        patched.setattr(os, "fsync", fail)
        precompute(model, folder, more)
    assert set(folder.iterdir()) == before
    assert precompute(model, folder, more).written == 2


def test_sequences_that_cannot_run_are_counted_and_spare_the_others(model, tmp_path):
    tally = precompute(
        model, tmp_path, Rows([TOKENS[0], random_tokens(129), TOKENS[1] + 96, TOKENS[0]])
    )
    assert (tally.written, tally.found, tally.failed) == (1, 1, 2)
    assert tally.first_failure == "sample 1: it has 129 tokens, but the teacher takes 128"


def test_without_locks_a_rank_does_its_own_parts_first_and_then_what_is_left(
    model, tmp_path, monkeypatch
):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    source, order = source_of("tiny", model, tokenizer(), None, private=True), []
    folder = folder_for(tmp_path, source)
    monkeypatch.setattr(folder, "add", lambda it: order.append(it[0][0].tokens.tolist()))
    Precompute(source, folder, 9, lambda _: None).run(Rows(TOKENS), rank=1, ranks=2)
    assert order == TOKENS[[1, 3, 0, 2]].tolist()


def test_ten_times_the_data_takes_the_same_memory_but_for_the_index(tmp_path):
    model, peaks = tiny(hidden_size=256, num_hidden_layers=1), []
    for count in (40, 400):
        rows = Rows(random_tokens(count, 32))
        tracemalloc.start()
        precompute(model, tmp_path / str(count), rows, shard_tokens=640)
        opened = Folder(tmp_path / str(count))
        assert all(len(opened.read(it)) == 32 for (it,) in rows.queries(range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_worker_serves_a_folder_with_no_model(model, folder, client):
    with Worker("from-a-folder", None, None, states=folder, address=client.address):
        assert_loss(losses_by_name(client, "from-a-folder", TOKENS), local_losses(model, TOKENS))
        with pytest.raises(lossd.Error, match="lacks the states of a sequence of 5 tokens"):
            losses_by_name(client, "from-a-folder", more := random_tokens(1, 5))
        precompute(model, folder, Rows(more))
        assert_loss(losses_by_name(client, "from-a-folder", more), local_losses(model, more))


def test_a_model_runs_only_what_the_folder_lacks_or_has_damaged_and_adds_it(model, folder, client):
    tokens, altered = torch.cat([TOKENS, random_tokens(1, 9, seed=1)]), shards(folder)[0]
    data = bytearray(altered.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])["states"]["data_offsets"][0]] ^= 1
    altered.write_bytes(data)
    with serving("adding", model, client.address, states=folder) as worker:
        losses = losses_by_name(client, "adding", tokens)
        assert worker.passes == [(2, 9)]
    assert_loss(losses, local_losses(model, tokens))
    assert_loss(losses_from(folder, tokens), local_losses(model, tokens))


def test_a_worker_that_cannot_add_says_so_when_it_stops(model, folder, client, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with (
        pytest.raises(lossd.ResourceExhausted, match="No space left"),
        serving("full", model, client.address, states=folder),
    ):
        losses_by_name(client, "full", random_tokens(1, 5))


def test_a_folder_is_no_teacher_for_a_server(folder, client):
    states = lossd.Engine().teacher(folder, None)(TOKENS)
    with pytest.raises(lossd.InvalidArgument, match="lossd teacher --states"):
        remote_losses(client, TOKENS, teacher_hidden=states)
    with pytest.raises(lossd.InvalidArgument, match="lossd teacher --states"):
        client.teacher(folder, None)
    with pytest.raises(lossd.NotFound, match=r"pass it as a pathlib\.Path"):
        lossd.Engine().teacher(str(folder), None, server=client)
