"""lossd put-head, heads and drop, on checkpoints as people have them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

import lossd
from lossd.cli import main
from tests.bounds import assert_loss
from tests.client.python.worker_support import (
    local_losses,
    random_tokens,
    remote_losses,
    save,
    serving,
    tiny,
)
from tests.e2e.harness import Server, eventually

TOKENS = random_tokens(2, 9)


@pytest.fixture
def put(client, request):
    """put(model, *flags) runs put-head, and gives the head."""

    def put(model, *flags):
        client.drop_head(request.node.name)
        main(["put-head", request.node.name, str(model), "--address", client.address, *flags])
        return client.get_head(request.node.name)

    return put


def assert_gives_own_logits(client, head, model, hidden=None):
    if hidden is None:
        hidden = model.base_model(input_ids=TOKENS).last_hidden_state
    losses = remote_losses(client, TOKENS, teacher_hidden=hidden.detach(), teacher_head=head)
    assert_loss(losses, local_losses(model, TOKENS))


def edit_weights(folder, edit):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(edit(weights), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "phi", "gpt_neox", "nested"])
def test_a_head_gives_its_models_own_logits(client, put, kind, tmp_path):
    model = tiny(kind)
    assert_gives_own_logits(client, put(save(model, tmp_path)), model)


@pytest.mark.parametrize(
    "kind, path, formula",
    [
        ("llama", "model.norm", "rms"),
        ("gemma2", "model.norm", "gemma_rms"),
        ("gpt2", "transformer.ln_f", "layer"),
        ("cohere", "model.norm", "layer"),
        ("nested", "model.language_model.norm", "layer"),
    ],
)
def test_with_its_norm_it_does_so_from_states_taken_before_that(
    client, put, kind, path, formula, tmp_path
):
    model, before = tiny(kind), []
    with model.get_submodule(path).register_forward_pre_hook(lambda _, x: before.append(x[0])):
        model(input_ids=TOKENS)
    head = put(save(model, tmp_path), "--with-norm")
    assert head.info.norm == formula
    assert_gives_own_logits(client, head, model, before[0])


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_shard_that_holds_the_head_is_downloaded(client, put, tied, tmp_path, monkeypatch):
    model, fetched = tiny(tie_word_embeddings=tied), set()
    save(model, tmp_path, max_shard_size="20KB")

    def download(repository, name, revision):
        assert (repository, revision) == ("some/model", "v2")
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        fetched.add(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_gives_own_logits(client, put("some/model", "--revision=v2"), model)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 3
    shard = shards["model.embed_tokens.weight" if tied else "lm_head.weight"]
    assert fetched == {"config.json", "model.safetensors.index.json", shard}


def test_an_old_checkpoint_of_a_backbone_with_a_tied_head_is_read(client, put, tmp_path):
    model = tiny("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    assert_gives_own_logits(client, put(tmp_path), model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_head(put, encoding, tmp_path):
    folder = save(tiny("gemma2"), tmp_path / "my model (2)", max_shard_size="20KB")
    clean = put(folder).info
    for name in ("config.json", "model.safetensors.index.json"):
        path = Path(folder, name)
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert put(folder).info == clean


def test_a_softcap_that_the_config_leaves_to_its_default_is_applied(put, tmp_path):
    path = Path(save(tiny("gemma2"), tmp_path), "config.json")
    config = json.loads(path.read_text())
    del config["final_logit_softcapping"]
    path.write_text(json.dumps(config))
    info = put(tmp_path, "--dtype=bfloat16").info
    assert (info.softcap, info.dtype) == (30.0, "bfloat16")


@pytest.mark.parametrize(
    "stored, words",
    [
        ({"lm_head.qweight": torch.int32}, r"quantised \(lm_head\.qweight\)"),
        ({"lm_head.weight": torch.float8_e4m3fn}, r"lm_head\.weight, is quantised.*float8"),
        ({"lm_head.weight": torch.half, "lm_head.weight_scale": torch.half}, "weight_scale"),
        ({}, r"has no weight lm_head\.weight"),
    ],
)
def test_a_quantised_or_missing_head_is_refused_by_name(put, stored, words, tmp_path):
    def replace_head(weights):
        head = weights.pop("lm_head.weight")
        return weights | {key: head.to(dtype, copy=True) for key, dtype in stored.items()}

    save(tiny(), tmp_path)
    edit_weights(tmp_path, replace_head)
    with pytest.raises(SystemExit, match=words):
        put(tmp_path)


def test_other_mistakes_name_their_cause(put, tmp_path):
    with pytest.raises(SystemExit, match=r"^lossd put-head: .*mistyped is neither a folder"):
        put(tmp_path / "mistyped")
    with pytest.raises(SystemExit, match="more than one linear layer"):
        put(save(tiny("bert", is_decoder=True), tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "llama",}')
    with pytest.raises(SystemExit, match=r"cannot read config\.json.*line 1"):
        put(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": "96"}')
    with pytest.raises(SystemExit, match=r"vocab_size.*expected int"):
        put(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mine"}')
    with pytest.raises(SystemExit, match="model_type 'mine'"):
        put(tmp_path)


def test_a_head_is_kept_past_the_lease_on_every_replica(tmp_path):
    folder = save(tiny(), tmp_path / "model")
    with (
        Server(tmp_path / "a.log", device="cpu", lease="50ms") as a,
        Server(tmp_path / "b.log", device="cpu", lease="50ms") as b,
    ):
        main(["put-head", "kept", folder, f"--address={a.address},{b.address}"])
        for server in (a, b):
            with lossd.Client(server.address) as client:
                client.put_head("passing", torch.ones(2, 2))
                eventually(lambda: len(client.list_heads()) < 2, "the other head expires")
                assert [head.name for head in client.list_heads()] == ["kept"]


def test_heads_lists_what_drop_then_frees(tmp_path, capsys, monkeypatch):
    with Server(tmp_path / "log", device="cpu") as server:
        monkeypatch.setenv("LOSSD_ADDRESS", server.address)
        lossd.Client().put_head("two\nlines\x1b[31m", torch.ones(3, 2))
        with serving("gemma", tiny("gemma2"), server.address) as worker:
            main(["heads"])
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert lines[2][:1] + lines[2][2:] == ["gemma", "96x32", "float32", "softcap=2"]
        assert lines[3][0] == r"two\nlines\x1b[31m"
        assert lines[5] == ["gemma", worker.version.hex(), "96x32", "float32", "1", "128", "you"]

        main(["drop", "gemma"])
        main(["drop", "two\nlines\x1b[31m"])
        main(["heads"])
        assert capsys.readouterr().out.endswith("has no heads and no teachers\n")
        with pytest.raises(SystemExit, match="there is no head or teacher 'gemma'"):
            main(["drop", "gemma"])


def test_any_name_is_shown_and_can_be_dropped_on_an_ascii_terminal(tmp_path):
    names = {"教师 é": rb"\u6559\u5e08 \xe9", "\x9b2J\u2028\u202e\r": rb"\x9b2J\u2028\u202e\r"}
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}

    def lossd_says(*arguments):
        command = [sys.executable, "-m", "lossd", *arguments, "--address", server.address]
        done = subprocess.run(command, env=os.environ | locale, capture_output=True, timeout=120)
        said = done.stdout + done.stderr
        assert b"Traceback" not in said and said.decode("ascii").replace("\n", "").isprintable()
        return done.returncode, said

    with Server(tmp_path / "log", device="cpu") as server, lossd.Client(server.address) as client:
        for name in names:
            client.put_head(name, torch.ones(3, 2))
        status, table = lossd_says("heads")
        assert status == 0 and len({row.index(b"3x2") for row in table.splitlines()[2:]}) == 1
        for name, shown in names.items():
            assert shown in table
            for expected in (0, 1):  # The second time it is not there.
                status, said = lossd_says("drop", name.encode())
                assert status == expected and shown in said
