"""What it costs to ship full distributions: JSD through a server, against the same in process."""

import argparse
import statistics
import timeit
from functools import partial

import torch

import lossd
from bench.operators.__main__ import median_ms
from bench.operators.library import bind, loss_outputs


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("./run python -m bench.operators.served", description=__doc__)
    parser.add_argument("--rows", type=int, default=4096 if gpu else 64)
    rows, device = parser.parse_args().rows, torch.device("cuda" if gpu else "cpu")

    torch.manual_seed(0)
    logits = 3 * torch.randn(2, rows, 128_256, device=device, dtype=torch.bfloat16)
    student, teacher = logits.log_softmax(-1)
    outputs = {"grad": torch.empty_like(student), **loss_outputs(rows, device)}
    local = median_ms(bind("jsd", student=student, teacher=teacher, **outputs), device, 0.2)
    with lossd.local_server(device=device.type) as address, lossd.Client(address) as client:
        call = partial(client.compute_distribution, lossd.distribution.JSD(), student, teacher)
        same = torch.equal(call().grad, outputs["grad"])  # type: ignore[arg-type]
        served = 1000 * statistics.median(timeit.repeat(call, number=1, repeat=3))
    moved = 3 * student.nbytes
    print(f"{list(student.shape)} in bfloat16, {moved / 1e9:.2f} GB in all; same gradient: {same}")
    print(f"in process {local:.2f} ms; served {served:.0f} ms, at {moved / served / 1e6:.1f} GB/s")


if __name__ == "__main__":
    main()
