"""The reference of the server, from its help, its metrics' page and its alerts."""

import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import yaml

import lossd
from lossd.local import find_server
from scripts.site.markdown import plain, table


def flags() -> str:
    # Abseil's --help exits with status 1.
    usage = subprocess.run([find_server(), "--help"], capture_output=True, text=True, check=False)
    found = re.findall(r'(--\w+) \((.*?)\); default: "?(.*?)"?;', " ".join(usage.stdout.split()))
    rows = [
        [f"`{name}`", f"`{default}`" if default else "", plain(meaning)]
        for name, meaning, default in found
    ]
    return table(["Flag", "Default", "Meaning"], rows)


def metrics() -> str:
    page = _metrics_page()
    rows = []
    for name, meaning, kind in sorted(
        re.findall(r"# HELP (lossd_\w+) (.*)\n# TYPE \1 (\w+)", page)
    ):
        sample = re.search(rf"^{name}{{(.*)}}", page, re.M)
        labels = re.findall(r'(\w+)="', sample[1]) if sample else []
        rows.append(
            [f"`{name}`", ", ".join([kind, *map("by `{}`".format, labels)]), plain(meaning)]
        )
    return table(["Name", "Kind", "Meaning"], rows)


def _metrics_page() -> str:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        lossd.local_server(device="cpu", workspace="1MiB", metrics_listen=listen) as address,
        lossd.Client(address) as client,
    ):
        # A metric with labels appears with its first value.
        ones = np.ones((1, 4), np.float32)
        head = client.put_head("head", ones)
        client.put_teacher("teacher", head, {"a": 0}, [])
        client.compute(lossd.CrossEntropy(), hidden=ones, head=head, labels=[0])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return str(direct.open(f"http://{listen}/metrics").read(), "utf-8")


def alerts(file: Path) -> str:
    rows = []
    for group in yaml.safe_load(file.read_text())["groups"]:
        for rule in group["rules"]:
            notes = rule["annotations"]
            summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda it: it[1].upper(), notes["summary"])
            cells = (rule.get("for", ""), summary, notes["description"])
            rows.append([f"`{rule['alert']}`", *map(plain, cells)])
    return table(["Alert", "After", "Meaning", "What to do"], rows)
