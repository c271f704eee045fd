"""A real kube-apiserver, which enforces the restricted Pod Security level, takes what we ship."""

import functools
import json
import re
import secrets
import shutil
import ssl
import urllib.request

import pytest
import trustme
import yaml

from tests.deploy.programs import (
    CHART,
    DEPLOY,
    EXAMPLE,
    OPEN,
    Daemon,
    Refused,
    free_ports,
    merged,
    objects,
    pod_of,
    render,
    run,
)
from tests.manual import blocks_of

PLACEMENT = {
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
            ]
        }
    },
    "podLabels": {"team": "007"},
    "podAnnotations": {"note": "a: b"},
}
RELEASES = {
    "lossd": EXAMPLE,
    "open": merged(OPEN, {"server": {"device": "cpu"}, "networkPolicy": {"enabled": False}}),
    "mutual-tls-under-the-longest-name-that-helm-allows-it": {
        "server": {"image": "lossd@sha256:" + "0" * 64, "flags": {"lease": "2h"}} | PLACEMENT,
        "security": {"tlsSecret": "tls", "clientCaSecret": "clients"},
        "worker": {"image": "teacher", "certSecret": "worker", "hubTokenSecret": "hub"} | PLACEMENT,
        "teachers": {
            "llama-3.1-70b": {"model": "/cache/l", "gpus": 4, "cacheClaim": "models"},
            "123": {"model": "org/true", "gpus": 0, "maxReplicas": 4, "env": {"A": "1"}},
        },
        "imagePullSecrets": ["registry"],
        "monitoring": {"dashboard": True},
    },
}
NAMESPACE = """
apiVersion: v1
kind: Namespace
metadata:
  name: ml
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default, namespace: ml}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs a program against the cluster."""
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    authority, token = trustme.CA(), secrets.token_hex(16)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "api.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    where = {"server": f"https://{api}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "clusters": [{"name": "test", "cluster": where}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [
            {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "ml"}}
        ],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=folder / "ca.pem"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def ready():
        try:
            opener.open(f"https://{api}/readyz", timeout=5).close()
        except OSError:
            return False
        return True

    with (
        Daemon(
            folder / "etcd.log",
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls=http://{etcd}",
            f"--advertise-client-urls=http://{etcd}",
            f"--listen-peer-urls=http://{peer}",
        ),
        Daemon(
            folder / "api.log",
            "kube-apiserver",
            f"--etcd-servers=http://{etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api.split(':')[1]}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens.csv",
            f"--tls-cert-file={folder}/api.pem",
            f"--tls-private-key-file={folder}/key.pem",
            f"--service-account-key-file={folder}/key.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            f"--service-account-issuer=https://{api}",
        ) as server,
    ):
        server.wait_until(ready, "kube-apiserver is ready")
        cluster = functools.partial(run, KUBECONFIG=folder / "config", HOME=folder)
        cluster("kubectl", "create", "--filename=-", input=NAMESPACE)
        yield cluster


def admit(cluster, *workloads):
    """Pod Security only warns of a Deployment or a Job, so this asks for their pods."""
    pods = [{"apiVersion": "v1", "kind": "Pod"} | each["spec"]["template"] for each in workloads]
    text = yaml.safe_dump_all(merged(pod, {"metadata": {"generateName": "pod-"}}) for pod in pods)
    answer = cluster("kubectl", "create", "--dry-run=server", "--filename=-", input=text)
    assert answer.count(" created") == len(pods) > 0


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_installs_and_its_pods_are_admitted(cluster, release):
    values = RELEASES[release]
    cluster("helm", "install", release, CHART, "--values=-", input=json.dumps(values))
    selector = f"--selector=app.kubernetes.io/instance={release}"
    found = json.loads(cluster("kubectl", "get", "deployments", selector, "--output=json"))["items"]
    assert len(found) == 1 + len(values.get("teachers", {}))
    admit(cluster, *found)


def test_a_release_can_be_upgraded_to_tls_and_teachers(cluster):
    cluster("helm", "install", "grown", CHART, "--values=-", input=json.dumps(OPEN))
    cluster("helm", "upgrade", "grown", CHART, "--values=-", input=json.dumps(EXAMPLE))
    server = json.loads(cluster("kubectl", "get", "deployment/grown-lossd", "--output=json"))
    assert "--allow_unauthenticated" not in pod_of(server)["containers"][0]["args"]
    admit(cluster, server)


def test_the_example_job_is_accepted_and_its_pods_are_admitted(cluster):
    cluster("kubectl", "create", "--validate=strict", "--kustomize", DEPLOY / "training")
    admit(cluster, objects(cluster("kubectl", "get", "job/distill", "-oyaml"))["Job", "distill"])


def test_the_manuals_commands_install_it(cluster, tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    _, secrets_by_hand, install, _ = blocks_of("docs/operations.md", "sh")
    *commands, follow_the_log = (secrets_by_hand + install).splitlines()
    assert "logs" in follow_the_log  # No pod runs here.
    # The other tests have the namespace ml.
    script = re.sub(r"\bml\b", "manual", "\n".join(commands))
    cluster("bash", "-euc", f'cd "$0"\n{script}', tmp_path)
    listed = cluster("kubectl", "-n", "manual", "get", "deployments,jobs,secrets", "-ojson")
    found = json.loads(listed)["items"]
    pods = [pod_of(each) for each in found if each["kind"] != "Secret"]
    mounted = set(re.findall(r'"(?:secretName|name)": "(lossd-t\w+)"', json.dumps(pods)))
    assert len(pods) == 3 and mounted == {"lossd-tls", "lossd-tenants", "lossd-token"}
    assert mounted <= {each["metadata"]["name"] for each in found}


def test_the_cluster_does_refuse_a_lax_pod_and_an_unknown_field(cluster):
    server = render(EXAMPLE)["Deployment", "lossd"]
    del pod_of(server)["securityContext"]["runAsNonRoot"]
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        admit(cluster, server)
    misspelt = json.dumps(merged(OPEN, {"server": {"affinity": {"nodeAfinity": {}}}}))
    with pytest.raises(Refused, match="nodeAfinity"):
        cluster("helm", "install", "misspelt", CHART, "--values=-", input=misspelt)
