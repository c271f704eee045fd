"""Runs the programs of scripts/deploy_tools.sh, out of reach of the user's own clusters."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.e2e.harness import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/lossd"
EXAMPLE = yaml.safe_load((DEPLOY / "helm/example-values.yaml").read_text())
OPEN = {"server": {"image": "lossd"}, "security": {"allowUnauthenticated": True}}


def find(program):
    return shutil.which(program) or pytest.skip(f"needs {program}, which ./run test installs")


def environment(**variables):
    theirs = ("HELM_", "KUBE", "ETCD_", "DOCKER_", "COMPOSE_", "LOSSD_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"KUBECONFIG": os.devnull} | {name: str(v) for name, v in variables.items()}


class Refused(Exception):
    pass


def run(program, *arguments, input="", **variables):
    done = subprocess.run(
        [find(program), *map(str, arguments)],
        input=input,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise Refused(done.stderr + done.stdout)
    return done.stdout


class Daemon(contextlib.AbstractContextManager):
    def __init__(self, log_path, program, *arguments, **variables):
        self.log_path = log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                [find(program), *map(str, arguments)],
                env=environment(**variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until(self, condition, what):
        def holds():
            assert self.process.poll() is None, self.log_path.read_text()
            return condition()

        eventually(holds, what)

    def output(self):
        """All that it prints, once it has ended well."""
        assert self.process.wait(timeout=240) == 0, self.log_path.read_text()
        return self.log_path.read_text()

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def merged(*layers):
    result = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def objects(text):
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def render(*layers, release="lossd"):
    """The chart's objects in the namespace ml, by kind and name."""
    arguments = ("template", release, CHART, "--namespace=ml", "--values=-")
    return objects(run("helm", *arguments, input=json.dumps(merged(*layers))))


def training_job():
    return objects(run("kubectl", "kustomize", DEPLOY / "training"))


def pod_of(workload):
    return workload["spec"]["template"]["spec"]
