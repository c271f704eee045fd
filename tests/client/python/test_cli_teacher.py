"""lossd teacher, as a process. Each one that loads a model costs seconds, so there are few."""

import dataclasses
import json
import re
import signal
import urllib.request

import pytest
import torch
import trustme

import lossd
import lossd.torch
from lossd._base.threads import spawn
from lossd.cli import main, parse
from lossd.worker import load_model
from tests.bounds import assert_gradient, assert_loss
from tests.client.python.worker_support import (
    STUDENT_HIDDEN,
    VOCAB,
    local_losses,
    losses_by_name,
    own_logits,
    random_tokens,
    save,
    serving,
    teacher_process,
    tiny,
    token_jsd,
    tokenizer,
    with_logits,
)
from tests.e2e.harness import Server, eventually

TOKEN = "sixteen-characters-or-more"


def metric(server, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = opener.open(server.metrics_url()).read().decode()
    return float(re.search(rf"^lossd_teacher_{name}_total (\S+)", metrics, re.M)[1])


class Student:
    def __init__(self, loss):
        torch.manual_seed(0)
        self.embedding = torch.nn.Parameter(torch.randn(VOCAB, STUDENT_HIDDEN))
        self.head = torch.nn.Parameter(torch.randn(VOCAB, STUDENT_HIDDEN) / 4)
        self.start = self.weights()
        self._optimizer = torch.optim.SGD([self.embedding, self.head], lr=5.0)
        self._loss = loss

    def weights(self):
        return torch.cat([self.embedding, self.head]).detach()

    def train(self, batches):
        for tokens in batches:
            self._loss(self.embedding[tokens], self.head, tokens).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()


def test_training_survives_a_killed_worker_and_a_restart_and_runs_each_sequence_once(tmp_path):
    model, batches = tiny("gemma2"), random_tokens(4, 3, 10)
    folder = save(model, tmp_path / "model")
    local = Student(lambda x, w, tokens: token_jsd(x @ w.T, own_logits(model, tokens)).mean())
    local.train([*batches, *batches, *batches])

    def loss(hidden, weight, tokens):
        states = teacher(tokens)
        return lossd.torch.fused_loss(
            lossd.JSD(), hidden, weight, teacher_hidden=states, client=client
        ).loss

    student = Student(loss)
    with (
        Server(tmp_path / "log", device="cpu", metrics_listen="127.0.0.1:0") as server,
        lossd.Client(server.address) as client,
    ):
        arguments = (folder, "--address", server.address, "--device=cpu", "--batch-tokens=20")
        with teacher_process(tmp_path, *arguments) as first:
            first.ready()
            teacher = client.teacher(folder, tokenizer())
            student.train(batches[:2])
            first.send_signal(signal.SIGSTOP)  # So that it dies with work in hand.
            misses = metric(server, "cache_misses")
            rest_of_epoch = spawn(student.train, batches[2:])
            eventually(lambda: metric(server, "cache_misses") > misses, "the trainer asks")
            first.kill()

        with teacher_process(tmp_path, *arguments) as second:
            assert not rest_of_epoch.done()
            second.ready()
            rest_of_epoch.result()
            assert metric(server, "tokens") == batches.numel()

            second.send_signal(signal.SIGSTOP)  # A second epoch must not need it.
            student.train(batches)
            second.send_signal(signal.SIGCONT)
            assert metric(server, "tokens") == batches.numel()

            server.restart()
            student.train(batches)
            second.terminate()
            second.last_line(status=0)
    change = local.weights() - local.start
    assert_gradient(student.weights() - student.start, change, torch.float32)


def accept_only(tmp_path, token):
    (tmp_path / "tenants").write_text(json.dumps({"tenants": {"alice": {"tokens": [token]}}}))


@pytest.fixture
def secured(tmp_path):
    """A server that wants a token and a certificate, and the files that a client of it needs."""
    authority = trustme.CA()
    files = {name: tmp_path / f"{name}.pem" for name in ("ca_file", "cert_file", "key_file")}
    authority.cert_pem.write_to_path(files["ca_file"])
    flags = {"tls_cert": tmp_path / "server.crt", "tls_key": tmp_path / "server.key"}
    for identity, (cert, key) in {
        "127.0.0.1": flags.values(),
        "worker.invalid": (files["cert_file"], files["key_file"]),
    }.items():
        issued = authority.issue_cert(identity)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
    accept_only(tmp_path, TOKEN)
    flags |= {"tls_client_ca": files["ca_file"], "tenants_file": tmp_path / "tenants"}
    with Server(tmp_path / "log", device="cpu", **flags) as server:
        server.client_flags = [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]
        server.client_flags += ["--address", server.address]
        server.credentials = lossd.Credentials(token=TOKEN, **files)
        yield server


def test_it_serves_under_a_token_and_mutual_tls_until_its_teacher_is_dropped(secured, tmp_path):
    model, tokens = tiny("granite"), random_tokens(2, 9)
    arguments = (save(model.bfloat16(), tmp_path / "model"), "--name=mine", "--dtype=float32")
    with (
        teacher_process(tmp_path, *arguments, *secured.client_flags, LOSSD_TOKEN=TOKEN) as worker,
        lossd.Client(secured.address, credentials=secured.credentials) as client,
    ):
        worker.ready()
        expected = local_losses(load_model(arguments[0], dtype="float32"), tokens)
        assert_loss(losses_by_name(client, "mine", tokens), expected)
        main(["drop", "mine", f"--token={TOKEN}", *secured.client_flags])
        assert re.match("lossd teacher: .* refuses this worker: .*drop", worker.last_line(status=1))


def test_a_wrong_token_ends_it_before_the_model_is_looked_for(secured, tmp_path):
    arguments = (tmp_path / "no-model", *secured.client_flags)
    with teacher_process(tmp_path, *arguments, LOSSD_TOKEN=TOKEN + "?") as worker:
        assert re.match(r"lossd teacher: .*\$LOSSD_TOKEN", worker.last_line(status=1))


def test_a_worker_outlives_a_rotation_of_its_token_but_not_a_withdrawal(secured, tmp_path, caplog):
    token_file = tmp_path / "token"
    token_file.write_text(TOKEN)
    credentials = dataclasses.replace(secured.credentials, token=None, token_file=token_file)
    with (
        pytest.raises(lossd.Unauthenticated, match="refuses this worker"),
        serving("mine", tiny(), secured.address, credentials=credentials) as worker,
    ):
        token_file.write_text(f"{TOKEN}-2")
        accept_only(tmp_path, f"{TOKEN}-2")
        eventually(lambda: "withdrawn" in caplog.text and worker.servers, "it registers again")
        accept_only(tmp_path, f"{TOKEN}-3")
        worker.wait(30)


def test_it_exits_when_its_input_closes_even_while_it_starts(secured, tmp_path):
    arguments = (tmp_path / "no-model", *secured.client_flags)
    with teacher_process(tmp_path, *arguments, LOSSD_TOKEN=TOKEN) as worker:
        worker.stdin.close()
        assert worker.last_line(status=0) == ""


OWN_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "own"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, *arguments, **keywords):
        output = super().forward(*arguments, **keywords)
        output.logits = 2 * output.logits
        return output
"""


def test_a_models_own_code_runs_only_if_trusted_and_its_states_then_need_no_model(tmp_path):
    model, tokens, folder = tiny(), random_tokens(2, 9), tmp_path / "model"
    save(model, folder)
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    expected = local_losses(with_logits(model, lambda logits: 2 * logits), tokens)
    with pytest.raises(lossd.InvalidArgument, match="pass --trust-remote-code"):
        load_model(str(folder))

    modules, states = {"HF_MODULES_CACHE": str(tmp_path / "modules")}, tmp_path / "states"
    for arguments in ([folder, "--trust-remote-code"], []):
        with (
            Server(tmp_path / "log", device="cpu") as server,
            lossd.Client(server.address) as client,
            teacher_process(
                tmp_path, *arguments, "--states", states, "--address", server.address, **modules
            ) as worker,
        ):
            worker.ready()
            assert_loss(losses_by_name(client, str(folder), tokens), expected)
            worker.terminate()
            worker.last_line(status=0)


def test_other_flags_are_taken_only_for_vllm(capsys):
    assert parse(["teacher", "m", "--engine=vllm", "-tp", "2", "--name=n"]).for_vllm == ["-tp", "2"]
    for arguments in (["m", "--tensor-parallel-size=2"], []):
        with pytest.raises(SystemExit, match="2"):
            main(["teacher", *arguments])
    assert re.search("unrecognized.*\n.*MODEL is required", capsys.readouterr().err)
