"""lossd teacher and lossd precompute under a real vLLM. `./run vllm` installs it and runs these."""

import contextlib
import importlib.util
import json
import socket
import subprocess
import sys

import psutil
import pytest
import safetensors.torch
import torch

import lossd
from tests.bounds import assert_within
from tests.client.python.worker_support import (
    VOCAB,
    local_losses,
    losses_by_name,
    random_tokens,
    remote_losses,
    save,
    teacher_process,
    tiny,
    tokenizer,
)
from tests.e2e.harness import eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs ./run vllm")

GPUS = torch.cuda.device_count()
SIZES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 128, "initializer_range": 0.1}
VLLM = ["--engine", "vllm", "--max-model-len", "64", "--kv-cache-memory-bytes", str(64 << 20)]
EAGER = [*VLLM, "--enforce-eager", "--dtype", "float32"]
TOKENS = random_tokens(3, 21)
WEIGHT_LEVELS = 63  # With more, oneDNN's sums of int8 saturate on a processor without VNNI.


@pytest.fixture(autouse=True)
def _on_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def client(monkeypatch):
    with lossd.local_server(device="cpu", workspace="64MiB") as address:
        monkeypatch.setenv("LOSSD_ADDRESS", address)
        yield lossd.Client(address)


def two_devices():
    if GPUS == 1:
        pytest.skip("needs two GPUs, or none")


def check(client, model, bound=1e-4):
    assert_within(losses_by_name(client, "t", TOKENS), local_losses(model, TOKENS), bound)


def proves(tmp_path):
    return "proving the head" in (tmp_path / "worker.log").read_text()


def test_a_teacher_gives_its_own_logits_and_is_proved_once_however_it_is_spread(client, tmp_path):
    model = tiny("granite", **SIZES)
    folder = save(model, tmp_path / "model")
    with teacher_process(tmp_path, folder, "--name", "t", *EAGER) as worker:
        worker.ready()
        assert proves(tmp_path)
        check(client, model)
        teacher, scored = client.teacher("t", tokenizer()), TOKENS % 2 == 0
        others = (TOKENS + 1) % VOCAB
        states, labels = teacher(others, scored=scored), others.where(scored, -100)
        losses = remote_losses(client, others, teacher_hidden=states, labels=labels)
        assert_within(losses, local_losses(model, others) * scored, 1e-4)
        assert losses_by_name(client, "t", random_tokens(1, 64)).isfinite().all()
        with pytest.raises(lossd.Error, match="65 tokens, past the --max-model-len of 64"):
            losses_by_name(client, "t", random_tokens(1, 65))
        worker.terminate()
        worker.last_line(0)

    two_devices()
    client.drop_teacher("t")
    with teacher_process(tmp_path, folder, "--name", "t", *EAGER, "-tp", "2") as worker:
        worker.ready()
        assert not proves(tmp_path)
        check(client, model)
        assert client.teacher("t", None).info.version == teacher.info.version


def test_experts_in_bfloat16_are_proved_under_tensor_parallelism(client, tmp_path):
    two_devices()
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    model = tiny("qwen3_moe", **SIZES, **experts, tie_word_embeddings=True)
    flags = ["--dtype", "auto", "--tensor-parallel-size", "2"]
    with teacher_process(tmp_path, save(model, tmp_path / "m"), "--name=t", *EAGER, *flags) as it:
        it.ready()
        assert proves(tmp_path) and client.teacher("t", None).info.head.dtype == "bfloat16"
        check(client, model, 3e-2)


def quantise(folder):
    """Its layers, to int8 with a scale for each row, as llm-compressor writes them."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [it for it in weights if it.endswith("proj.weight")]:
        scale = weights[name].abs().amax(1, keepdim=True) / WEIGHT_LEVELS
        weights |= {name: (weights[name] / scale).round().to(torch.int8), f"{name}_scale": scale}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": int8 | {"strategy": "channel"}}
    group["input_activations"] = int8 | {"strategy": "token", "dynamic": True}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = scheme | {"config_groups": {"all": group}}
    (folder / "config.json").write_text(json.dumps(config))


def rounded(rows, levels=127):
    scale = rows.abs().amax(-1, keepdim=True) / levels
    return (rows / scale).round() * scale


def test_a_quantised_checkpoint_is_proved_and_gives_the_states_of_its_rounded_layers(
    client, tmp_path
):
    model = tiny(**SIZES)
    folder = save(model, tmp_path / "model")
    quantise(tmp_path / "model")
    for name, layer in model.named_modules():
        if name.endswith("proj"):
            layer.weight.data = rounded(layer.weight.data, WEIGHT_LEVELS)
            layer.register_forward_pre_hook(lambda _, given: rounded(given[0]))
    with teacher_process(tmp_path, folder, "--name=t", *EAGER) as worker:
        worker.ready()
        assert proves(tmp_path)
        check(client, model, 1e-2)


def test_a_pipeline_of_two_stages_gives_the_same_states(client, tmp_path):
    two_devices()
    model, flags = tiny(**SIZES), ["--dtype", "float32", "--pipeline-parallel-size", "2"]
    with teacher_process(tmp_path, save(model, tmp_path / "m"), "--name=t", *VLLM, *flags) as it:
        it.ready()
        check(client, model)


def test_a_head_that_does_not_give_vllms_log_probabilities_is_refused(client, tmp_path):
    folder = save(tiny("granite", **SIZES), tmp_path / "model")
    other_scale = ["--hf-overrides", json.dumps({"logits_scaling": 2.9})]
    with teacher_process(tmp_path, folder, *EAGER, *other_scale) as worker:
        assert worker.wait(240) == 1
    assert "does not turn vLLM's states into" in (tmp_path / "worker.log").read_text()
    assert not client.list_teachers() and not list(tmp_path.glob("cache/lossd/proved/*"))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_model_spans_two_nodes_which_end_together(client, tmp_path):
    two_devices()
    model = tiny(**SIZES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [save(model, tmp_path / "model"), "--name=t", *EAGER, "-tp", "2", "--nnodes", "2"]
    flags += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    (tmp_path / "other").mkdir()
    apart = {"CUDA_VISIBLE_DEVICES": "1"} if GPUS else {}
    with (
        teacher_process(tmp_path / "other", *flags, "--node-rank", "1", **apart) as second,
        teacher_process(tmp_path, *flags) as first,
    ):
        first.ready()
        check(client, model)
        children = [
            it for node in (first, second) for it in psutil.Process(node.pid).children(True)
        ]
        first.kill()
        assert second.wait(60) == 0
        eventually(lambda: not any(map(is_running, children)), "no process of vLLM's is left")


def test_precompute_runs_under_vllm(tmp_path):
    model, data, folder = tiny(**SIZES), tmp_path / "data.jsonl", tmp_path / "states"
    data.write_text("".join(json.dumps({"input_ids": it}) + "\n" for it in TOKENS.tolist()))
    command = ["precompute", save(model, tmp_path / "model"), data, folder, *EAGER]
    subprocess.run([sys.executable, "-m", "lossd", *command], check=True, timeout=240)
    states = lossd.Engine().teacher(folder, tokenizer())(TOKENS)
    losses = remote_losses(lossd.Engine(), TOKENS, teacher_hidden=states)
    assert_within(losses, local_losses(model, TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--no-such-flag"], "neither lossd nor vLLM"), (["--runner", "draft"], "for lossd to set")],
)
def test_an_option_is_refused_before_anything_loads(tmp_path, flags, message):
    with teacher_process(tmp_path, save(tiny(), tmp_path / "model"), *VLLM, *flags) as worker:
        assert message in worker.last_line(1)
