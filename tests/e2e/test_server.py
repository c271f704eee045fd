"""lossd-server as an operator meets it."""

import importlib
import pkgutil
import re
import signal
import subprocess
import urllib.request

import grpc
import pytest
import torch

import lossd
from lossd import distribution
from lossd.local import find_server
from tests import calls
from tests.across_calls import across
from tests.conftest import has_gpu
from tests.e2e.batches import Job
from tests.e2e.harness import eventually
from tests.e2e.stock import metrics


def refusal(*flags):
    command = [find_server(), "--metrics_listen=", "--listen=127.0.0.1:0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and not ended.stdout
    return ended.stderr


def is_serving(address):
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\x08\x01"


def test_it_logs_its_device_and_answers_health_checks(start, backend):
    server, client = start()
    device = client.server_info().device
    assert device.startswith(backend["device"]) and device in server.log_path.read_text()
    assert ("portable" in device) >= backend.get("portable_kernels", False)
    assert is_serving(server.address)


def test_reflection_serves_the_protocol_that_the_python_stubs_were_made_from(client):
    database = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    from lossd import v1

    with grpc.insecure_channel(client.address) as channel:
        served = database.ProtoReflectionDescriptorDatabase(channel)
        assert "lossd.v1.LossService" in served.get_services()
        for module in pkgutil.iter_modules(v1.__path__):
            stub = importlib.import_module(f"lossd.v1.{module.name}")
            ours = FileDescriptorProto.FromString(stub.DESCRIPTOR.serialized_pb)
            assert served.FindFileByName(ours.name) == ours, "run ./run stubs"


def test_metrics_count_calls_and_hold_no_text_of_a_client(start):
    server, client = start(metrics_listen="127.0.0.1:0")
    job = Job(client)
    rows = job.compute(0).live_rows
    with pytest.raises(lossd.InvalidArgument):
        client.compute(lossd.DPO(loss_type="secret"), **job.arguments(0))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(server.metrics_url()).read().decode()
    assert 'lossd_calls_total{loss="jsd",status="OK"} 1' in page
    assert 'lossd_calls_total{loss="dpo",status="INVALID_ARGUMENT"} 1' in page
    assert f'lossd_rows_total{{loss="jsd"}} {rows}' in page
    assert "lossd_heads 2" in page and "secret" not in page


def test_each_heads_work_is_counted_at_its_own_vocabulary(start):
    server, client = start(metrics_listen="127.0.0.1:0")
    call = across(vocab=100, teacher_vocab=900)
    rows = calls.run(client, lossd.KL(), call).live_rows
    products = 3 * call["head"].weight.numel() + call["teacher_head"].weight.numel()
    assert metrics(server)["lossd_flops_total"] == 2 * rows * products


@pytest.mark.parametrize("log_calls", [False, True])
def test_a_failed_call_is_logged_and_any_other_on_request(start, log_calls):
    server, client = start(log_calls=log_calls)
    job, halves = Job(client), torch.full((1, 2), 0.5)
    job.compute(0)
    client.compute_distribution(distribution.TVD(), halves, halves)
    with pytest.raises(lossd.InvalidArgument):
        client.compute(lossd.DPO(loss_type="typo"), **job.arguments(0))
    client.close()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    log = server.log_path.read_text()
    assert "(dpo): INVALID_ARGUMENT" in log
    assert len(re.findall(r"call \w+ \(jsd\): OK", log)) == log_calls
    assert log.count("call (distribution_tvd): OK") == log_calls


def test_sigterm_lets_a_step_finish_and_then_ends_the_server(start):
    server, client = start(grace_period="1m")
    job, accumulator = Job(client), client.accumulator()
    job.compute(0, accumulator=accumulator)
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: not is_serving(server.address), "health checks fail")
    with (
        lossd.Client(server.address, timeout=1) as newcomer,
        pytest.raises(lossd.Unavailable, match="shutting down"),
    ):
        newcomer.compute(lossd.JSD(), **job.arguments(0))
    job.compute(1, accumulator=accumulator)
    job.check_sum(accumulator.read(), {0: 1.0, 1: 1.0})
    assert server.process.wait(60) == 0


def test_a_second_server_on_the_same_port_fails_at_start(client):
    assert "the port is in use" in refusal("--device=cpu", f"--listen={client.address}")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=gpu", "auto, cpu, cuda or cuda:N"),
        ("--workspace=5GB", "such as 5GiB"),
        ("--workspace=900TiB", "more than"),
        ("--listen=0.0.0.0:0", "--allow_unauthenticated"),
        ("--devise=cpu", "Did you mean: device"),
        ("--port=1", "--help"),
        ("serve", "--help"),
    ],
)
def test_a_bad_flag_is_explained(flag, words):
    assert words in refusal(flag)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_cpu_is_the_default_and_cuda_is_refused():
    with lossd.local_server() as address, lossd.Client(address) as client:
        assert client.server_info().device.startswith("cpu")
    with pytest.raises(lossd.Unavailable, match="CUDA"), lossd.local_server(device="cuda"):
        pass
