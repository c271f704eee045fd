"""One of several client processes that share a server: sends its workload until told to stop."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import lossd


def load(flags: dict[str, Any], client: lossd.Client) -> dict[str, Any]:
    """The arguments of a call on the tensors that Tensors.save wrote, as numpy arrays."""
    folder = Path(flags["folder"])
    arguments: dict[str, Any] = {"labels": np.fromfile(folder / "labels.bin", np.int64)}
    for prefix in ("", "teacher_"):
        width = flags[f"{prefix}hidden"]
        hidden = np.fromfile(folder / f"{prefix}hidden.bin", ml_dtypes.bfloat16)
        weight = np.memmap(folder / f"{prefix}weight.bin", ml_dtypes.bfloat16, "r")
        arguments[f"{prefix}hidden"] = hidden.reshape(-1, width)
        arguments[f"{prefix}head"] = client.put_head("numpy", weight.reshape(-1, width))
    return arguments


def main(address: str, flags: dict[str, Any]) -> None:
    """Says when it is ready, reads a period, and prints the latencies of its calls in it."""
    client = lossd.Client(address)
    arguments = load(flags, client)
    arguments["accumulator"] = client.accumulator("shared")
    print("ready", flush=True)
    begin, end = json.loads(input())
    latencies = []
    while (start := time.time()) < end:
        client.compute(lossd.JSD(), **arguments)
        if begin <= time.time() < end:
            latencies.append(time.time() - start)
    print(json.dumps(latencies))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
