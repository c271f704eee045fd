"""Runs a pod's container as a process of this machine, with folders for its volumes."""

import re
import sys
import tempfile
from pathlib import Path

import grpc

from lossd.local import find_server
from tests.deploy.programs import Daemon

PROGRAMS = {
    "lossd-server": lambda: [find_server()],
    "lossd": lambda: [sys.executable, "-m", "lossd"],
    "python": lambda: [sys.executable],
}


def expand(text, variables):
    """As Kubernetes reads an argument or a variable's value."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Pod:
    """`stored` holds Secrets and ConfigMaps by name, and `fields` the pod's own, by path."""

    def __init__(self, spec, folder, stored, fields=None):
        (self.container,) = spec["containers"]
        self.root = Path(tempfile.mkdtemp(dir=folder))
        self._volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        self._mounts = self.container.get("volumeMounts", [])
        self.sync(stored)
        self.variables = {}
        for entry in self.container["env"]:
            if "value" in entry:
                value = self._relocate(expand(entry["value"], self.variables))
            else:
                value = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            self.variables[entry["name"]] = value
        words = self.container["command"] + self.container["args"]
        self.command = [self._relocate(expand(word, self.variables)) for word in words]

    def _relocate(self, text):
        for mount in self._mounts:
            text = re.sub(rf"(^|=){mount['mountPath']}(?=/|$)", rf"\1\0{mount['name']}", text)
        return text.replace("\0", f"{self.root}/")

    def sync(self, stored):
        """Fills the volumes as the kubelet does: files are links through one that it swaps."""
        for mount in self._mounts:
            assert "subPath" not in mount, "the kubelet never updates a subPath"
            volume, folder = self._volumes[mount["name"]], self.root / mount["name"]
            folder.mkdir(exist_ok=True)
            files = dict(stored[volume["configMap"]["name"]]) if "configMap" in volume else {}
            for source in volume.get("projected", {}).get("sources", []):
                secret = stored[source["secret"]["name"]]
                files |= {item["path"]: secret[item["key"]] for item in source["secret"]["items"]}
            version = Path(tempfile.mkdtemp(dir=folder, prefix=".."))
            for name, text in files.items():
                (version / name).write_text(text)
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(f"..data/{name}")
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")

    def start(self, *more, **variables):
        program, *arguments = self.command
        command = [*PROGRAMS[program](), *arguments, *more]
        return Daemon(self.root / "log", *command, **self.variables | variables)

    def passes(self, probe_name, host="127.0.0.1"):
        probe = self.container[probe_name]
        if "exec" in probe:
            command = map(self._relocate, probe["exec"]["command"])
            return Daemon(self.root / "probe.log", *command).process.wait() == 0
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"{host}:{probe['grpc']['port']}", options) as channel:
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            try:
                return check(b"", timeout=probe["timeoutSeconds"]) == b"\x08\x01"  # SERVING
            except grpc.RpcError:
                return False
