"""The server, the worker and the example job work with the arguments and files that they are given.

Only the mounts' paths and the cluster's DNS names are replaced.
"""

import contextlib
import json
import re

import pytest
import tokenizers
import torch
import transformers
import trustme

import lossd
from tests.deploy.kubelet import Pod
from tests.deploy.one_call import check_a_call
from tests.deploy.programs import EXAMPLE, OPEN, free_ports, pod_of, render, training_job
from tests.deploy.ranks import Rendezvous

NAME = "lossd.ml.svc"
TOKEN = "the-first-token-of-the-team"
MUTUAL = {"security": {"clientCaSecret": "clients"}, "worker": {"certSecret": "client"}}


def certificate(authority, name):
    issued = authority.issue_cert(name)
    pems = (issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem)
    keys = ("tls.crt", "tls.key", "ca.crt")
    return {key: pem.bytes().decode() for key, pem in zip(keys, pems, strict=True)}


def new_secrets(token=TOKEN):
    client = certificate(trustme.CA(), "client.example")
    return {
        "lossd-tls": certificate(trustme.CA(), NAME),
        "lossd-tenants": {"tenants.yaml": json.dumps({"tenants": {"team": {"tokens": [token]}}})},
        "lossd-token": {"token": token + "\n"},
        "client": client,
        "clients": {"ca.crt": client["ca.crt"]},
    }


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(stack, tmp_path):
    """start_server(secrets, *values) gives the chart, the pod, its process and its address."""

    def start(secrets, *values):
        ports = dict(zip(("grpc", "metrics", "health"), free_ports(3), strict=True))
        flags = {"workspace": 64 << 20, "idle_timeout": "1m30s", "log_calls": True}
        here = {"device": "cpu", "cpu": 1, "listenHost": "127.0.0.1", "ports": ports}
        chart = render(*values, {"server": here | {"flags": flags}})
        pod = Pod(pod_of(chart["Deployment", "lossd"]), tmp_path, secrets)
        daemon = stack.enter_context(pod.start())
        daemon.wait_until(lambda: pod.passes("startupProbe"), "the startup probe passes")
        return chart, pod, daemon, f"127.0.0.1:{ports['grpc']}"

    return start


def connect(address, worker):
    """With the credentials that the chart gives a worker."""
    variables = {name: v for name, v in worker.variables.items() if name.startswith("LOSSD_")}
    files = {name.removeprefix("LOSSD_").lower(): path for name, path in variables.items()}
    credentials = lossd.Credentials(**files, server_name=NAME)
    return lossd.Client(address, credentials=credentials, connect_timeout=0, timeout=30)


def worker_pod(chart, folder, secrets):
    return Pod(pod_of(chart["Deployment", "lossd-teacher-qwen3-8b"]), folder, secrets)


def test_a_draining_server_is_not_ready_but_lets_its_step_finish(start_server):
    _, pod, daemon, address = start_server({}, OPEN)
    with lossd.Client(address) as client:
        step = client.accumulator()
        check_a_call(client, accumulator=step)
        assert pod.passes("readinessProbe")
        daemon.process.terminate()
        daemon.wait_until(lambda: not pod.passes("readinessProbe"), "the readiness probe fails")
        assert step.read().grad_weight.any()
    assert daemon.process.wait(timeout=30) == 0


@pytest.mark.parametrize("values", [{}, MUTUAL], ids=["tls", "mutual-tls"])
def test_a_secured_server_passes_its_probes_and_follows_its_secrets(start_server, tmp_path, values):
    old, new = new_secrets(), new_secrets("the-second-token-of-the-team")
    chart, pod, daemon, address = start_server(old, EXAMPLE, values)
    assert pod.passes("readinessProbe") and pod.passes("livenessProbe")
    with connect(address, worker_pod(chart, tmp_path, old)) as client:
        check_a_call(client)

    def accepts(secrets):
        with connect(address, worker_pod(chart, tmp_path, secrets)) as client:
            try:
                return bool(client.list_heads())
            except (lossd.Unauthenticated, lossd.Unavailable):
                return False

    assert not accepts(old | {"lossd-token": new["lossd-token"]})
    assert accepts(old | {"client": new["client"]}) == (values != MUTUAL)
    pod.sync(new)
    daemon.wait_until(lambda: accepts(new), "the server follows its Secrets")
    assert not accepts(new | {"lossd-token": old["lossd-token"]})


def save_model(folder, seed):
    words = ["[UNK]", "the", "of", "a", "is", "in", "and", "to"]
    table = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(table)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_the_example_job_trains_on_two_servers_with_the_charts_worker(
    start_server, stack, tmp_path
):
    job = training_job()
    stored = new_secrets() | {name: o["data"] for (_, name), o in job.items() if "data" in o}
    settings = {"model": "/cache/model", "gpus": 0, "dtype": "float32", "batchTokens": 64}
    values = {"teachers": {"qwen3-8b": settings}}
    (chart, *_, first), (*_, second) = (start_server(stored, EXAMPLE, values) for _ in range(2))
    dns = {"LOSSD_ADDRESS": f"{first},{second}", "LOSSD_SERVER_NAME": NAME}
    local = dns | {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}

    worker = worker_pod(chart, tmp_path, stored)
    save_model(worker.root / "cache/model", seed=0)
    save_model(tmp_path / "student", seed=1)
    assert f"--address={NAME}:{first.split(':')[1]}" in worker.command
    assert not worker.passes("readinessProbe")
    teacher = stack.enter_context(worker.start(f"--address={first},{second}", **local))

    rendezvous = Rendezvous()
    local |= rendezvous.variables
    short = (f"--student={tmp_path}/student", "--steps=2", "--length=16", "--device=cpu")
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    ranks = []
    for rank in range(job["Job", "distill"]["spec"]["completions"]):
        fields = {index: str(rank), "metadata.namespace": "ml"}
        pod = Pod(pod_of(job["Job", "distill"]), tmp_path, stored, fields)
        assert pod.variables["LOSSD_ADDRESS"] == f"{NAME}:50551"
        ranks.append(stack.enter_context(pod.start(*short, **local)))

    logs = "".join(rank.output() for rank in ranks)
    assert sorted(re.findall(r"uses the server at (\S+)", logs)) == sorted([first, second])
    divergences = [float(value) for value in re.findall(r"divergence (\S+),", logs)]
    assert len(divergences) == 4 and all(0 < value < 0.7 for value in divergences)
    assert worker.passes("readinessProbe")
    teacher.process.terminate()
    assert teacher.process.wait(timeout=30) == 0 and not worker.passes("readinessProbe")
