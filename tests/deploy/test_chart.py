"""What the Helm chart renders, and what it refuses to."""

import json
import re
import subprocess

import pytest

from lossd.cli import parse
from lossd.local import find_server
from tests.deploy.kubelet import expand
from tests.deploy.programs import CHART, EXAMPLE, OPEN, Refused, pod_of, render, training_job

TEACHER = "lossd-teacher-qwen3-8b"


def teacher(**settings):
    return {"teachers": {"qwen3-8b": settings}}


def container_of(deployment):
    return pod_of(deployment)["containers"][0]


def selects(labels, workload):
    return labels.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server": {"image": ""}}, "set server.image"),
        ({"worker": {"image": ""}}, "needs worker.image"),
        ({"security": {"tenantsSecret": ""}}, "whoever reaches the server"),
        ({"security": {"allowUnauthenticated": True}}, "contradicts"),
        ({"security": {"allowUnauthenticated": "false"}}, "allowUnauthenticated.*boolean"),
        ({"security": {"clientCaSecret": "ca"}}, "needs worker.certSecret"),
        ({"security": {"tlsSecret": ""}}, "token in the clear"),
        ({"security": {"tenantSecret": "misspelt"}}, "tenantSecret"),
        ({"worker": {"tokenSecret": ""}}, "needs worker.tokenSecret"),
        ({"server": {"flags": {"allow_unauthenticated": True}}}, "allow_unauthenticated"),
        ({"server": {"flags": {"workspace": "8GB"}}}, "workspace"),
        ({"server": {"memory": "64"}}, "memory"),
        ({"server": {"ports": {"health": 50551}}}, "must differ"),
        ({"networkPolicy": {"clients": [{}]}}, "clients"),
        ({"teachers": {"other": {"gpus": 2}}}, "model"),
        (teacher(model="--help"), "model"),
        (teacher(engine="sglang"), "engine"),
        (teacher(vllmArgs=["-tp=2"]), "its engine is not vllm"),
        (teacher(engine="vllm", device="cuda:1"), "vLLM takes all"),
        (teacher(states="/cache/states"), "need a cacheClaim"),
        (teacher(states="/tmp/states", cacheClaim="models"), "states"),
        (teacher(replica=2), "replica"),
        (teacher(replicas=3, maxReplicas=2), "from 1 to its maxReplicas"),
        (teacher(name="Qwen/Qwen3-8B", maxReplicas=2), "label value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsafe_or_mistaken_values_are_refused_by_name(change, message):
    with pytest.raises(Refused, match=message):
        render(EXAMPLE, change)


def test_every_flag_of_the_server_is_the_charts_or_can_be_set():
    usage = subprocess.run([find_server(), "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"^ +--(\w+) \(", usage, re.M))
    schema = json.loads((CHART / "values.schema.json").read_text())
    tunable = set(schema["properties"]["server"]["properties"]["flags"]["properties"])
    owned = set(re.findall(r'- "?--(\w+)', (CHART / "templates/server.yaml").read_text()))
    assert not tunable & owned
    assert tunable | owned == flags - {"exit_with_stdin"}


def test_users_text_stays_text():
    text = "a: b #c\n- {{ fail \"x\" }} $(HOME) $$ 'q' \\n <é>"
    settings = teacher(model=text, name=text, revision=text, env={"NOTE": text})
    deployment = render(EXAMPLE, settings, teacher(podAnnotations={"note": text}))[
        "Deployment", TEACHER
    ]
    container = container_of(deployment)
    arguments = {expand(word, {"HOME": "/tmp"}) for word in container["args"]}
    assert {text, f"--name={text}", f"--revision={text}"} <= arguments
    (note,) = (entry["value"] for entry in container["env"] if entry["name"] == "NOTE")
    assert expand(note, {"HOME": "/tmp"}) == text
    assert deployment["spec"]["template"]["metadata"]["annotations"] == {"note": text}


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("cpu", None)])
def test_a_server_has_its_device_its_memory_and_time_to_drain(device, gpus):
    values = {"server": {"device": device, "gracePeriodSeconds": 300, "memory": "10Gi"}}
    server = render(OPEN, values)["Deployment", "lossd"]
    container = container_of(server)
    assert {f"--device={device}", "--grace_period=300s"} <= set(container["args"])
    assert pod_of(server)["terminationGracePeriodSeconds"] > 300
    assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
    assert container["resources"]["limits"]["memory"] == "10Gi"


def test_a_teacher_replaces_the_workers_settings_for_itself_alone():
    small = {"teachers": {"a-small": {"model": "m", "gpus": 0, "maxReplicas": 3}}}
    chart = render(EXAMPLE, small)
    on_cpu, on_gpu = (chart["Deployment", name] for name in ("lossd-teacher-a-small", TEACHER))
    assert "nvidia.com/gpu" not in container_of(on_cpu)["resources"]["limits"]
    assert container_of(on_gpu)["resources"]["limits"]["nvidia.com/gpu"] == 1
    (scaler,) = (found for (kind, _), found in chart.items() if kind == "HorizontalPodAutoscaler")
    assert scaler["spec"]["scaleTargetRef"]["name"] == "lossd-teacher-a-small"
    assert "replicas" not in on_cpu["spec"], "an upgrade would undo the autoscaler's work"


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cuda"), (2, "all")])
def test_a_worker_uses_all_the_gpus_that_it_is_given(gpus, device):
    worker = render(EXAMPLE, {"worker": {"gpus": gpus}})["Deployment", TEACHER]
    assert f"--device={device}" in container_of(worker)["args"]


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (["--max-model-len", "8192"], ["--tensor-parallel-size=4", "--max-model-len", "8192"]),
        (["-tp=2", "--pipeline-parallel-size", "2"], ["-tp=2", "--pipeline-parallel-size", "2"]),
    ],
)
def test_a_vllm_worker_has_its_gpus_its_flags_and_shared_memory_and_may_autoscale(given, passed):
    settings = teacher(engine="vllm", gpus=4, vllmArgs=given, maxReplicas=3, trustRemoteCode=True)
    chart = render(EXAMPLE, settings)
    container = container_of(worker := chart["Deployment", TEACHER])
    parsed = parse(["teacher", *container["args"]])
    assert (parsed.model, parsed.engine, parsed.device) == ("Qwen/Qwen3-8B", "vllm", None)
    assert parsed.for_vllm == passed and parsed.trust_remote_code
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod_of(worker)["volumes"]
    assert ("HorizontalPodAutoscaler", TEACHER) in chart


def test_a_teacher_of_states_alone_takes_no_gpu():
    stored = {"teachers": {"stored": {"states": "/cache/states", "cacheClaim": "models"}}}
    container = container_of(render(EXAMPLE, stored)["Deployment", "lossd-teacher-stored"])
    parsed = parse(["teacher", *container["args"]])
    assert (parsed.model, str(parsed.states), parsed.name) == (None, "/cache/states", "stored")
    assert "nvidia.com/gpu" not in container["resources"]["limits"]


def test_selectors_tell_servers_from_workers_whatever_their_own_labels():
    labels = {"podLabels": {"app.kubernetes.io/component": "server"}}
    chart = render(EXAMPLE, {"worker": labels, "monitoring": {"serviceMonitor": True}})
    server, worker = chart["Deployment", "lossd"], chart["Deployment", TEACHER]
    service = chart["Service", "lossd"]
    assert service["spec"]["clusterIP"] == "None"
    assert not service["spec"]["publishNotReadyAddresses"]
    for selector, own, other in [
        (service["spec"]["selector"], server, worker),
        (chart["PodDisruptionBudget", "lossd"]["spec"]["selector"]["matchLabels"], server, worker),
        (chart["PodDisruptionBudget", TEACHER]["spec"]["selector"]["matchLabels"], worker, server),
    ]:
        assert selects(selector, own) and not selects(selector, other)
    monitor = chart["ServiceMonitor", "lossd"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]


def test_the_network_policy_admits_the_workers_and_the_example_job_alone():
    chart, job = render(EXAMPLE), training_job()["Job", "distill"]
    calls, _ = chart["NetworkPolicy", "lossd"]["spec"]["ingress"]

    def admits(workload):
        return any(selects(peer["podSelector"]["matchLabels"], workload) for peer in calls["from"])

    assert admits(chart["Deployment", TEACHER]) and admits(job)
    assert not admits(render(EXAMPLE, release="other")["Deployment", f"other-{TEACHER}"])


def test_an_empty_list_of_peers_admits_nobody():
    chart = render(OPEN, {"networkPolicy": {"clients": [], "scrapers": []}})
    (rule,) = chart["NetworkPolicy", "lossd"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": 50551}] and len(rule["from"]) == 1


def test_a_worker_is_given_neither_the_servers_key_nor_the_tenants():
    volumes = pod_of(render(EXAMPLE)["Deployment", TEACHER])["volumes"]
    secrets = [source["secret"] for source in volumes[-1]["projected"]["sources"]]
    given = {(secret["name"], item["key"]) for secret in secrets for item in secret["items"]}
    assert given == {("lossd-token", "token"), ("lossd-tls", "ca.crt")}


def test_without_tls_workers_send_their_tokens_only_on_the_operators_word():
    def variables(*values):
        container = container_of(render(EXAMPLE, *values)["Deployment", TEACHER])
        return {entry["name"]: entry["value"] for entry in container["env"]}

    assert "LOSSD_ENCRYPTED_LINK" not in variables()
    meshed = variables({"security": {"tlsSecret": "", "encryptedLink": True}})
    assert meshed["LOSSD_ENCRYPTED_LINK"] == "1" and "LOSSD_CA_FILE" not in meshed
