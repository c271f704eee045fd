"""JSD across tokenizers, over the JSD of the same shape with one tokenizer.

The classes have the sizes of GPT-2's and SmolLM2's, in proportion, and lie in no order. The spans
are like those of the same pair on GSM8K, whose many numbers the teacher reads digit by digit.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch

import lossd
import lossd.torch
from bench import peers
from bench.losses import MIB, kernel_times, peak_bytes
from bench.timing import Bench
from bench.workloads import WORKLOADS, Tensors, Workload
from lossd._base.arrays import Host

CLASSES_PER_TOKEN = 0.74
# The student's and the teacher's tokens in a span, and how common such a span is.
SPANS = {(1, 1): 0.786, (1, 2): 0.126, (1, 3): 0.061, (1, 4): 0.019, (2, 3): 0.008}


def random_classes(vocab: int, random: np.random.Generator) -> Host:
    """Most have one token, and a few have hundreds."""
    count = int(vocab * CLASSES_PER_TOKEN)
    others = (count * random.random(vocab - count) ** 4).astype(np.int64)
    return random.permutation(np.concatenate([np.arange(count), others]))


def random_alignment(workload: Workload) -> lossd.Alignment:
    random, rows = np.random.default_rng(0), workload.rows
    own, other = random.choice(list(SPANS), rows, p=list(SPANS.values())).T
    span_of_row = np.repeat(np.arange(rows), own)[:rows]
    starts = np.flatnonzero(np.diff(span_of_row, prepend=-1))
    own, other = own[: len(starts)], other[: len(starts)]
    is_matched = own * other > 1
    weights = np.zeros(rows, np.float32)
    weights[starts] = is_matched
    entries = np.flatnonzero(np.repeat(is_matched, other))
    ids = random.integers(workload.vocab, size=(1, other.sum()))
    return lossd.Alignment(
        input_ids=ids,
        attention_mask=np.ones_like(ids),
        scored=np.ones_like(ids, bool),
        classes=random_classes(workload.vocab, random),
        teacher_classes=random_classes(workload.vocab, random),
        span_positions=np.arange(rows) - starts[span_of_row],
        span_weights=weights,
        teacher_rows=(np.cumsum(other) - other)[span_of_row],
        span_entries=entries,
        span_labels=ids[0, entries],
        span_starts=np.repeat(starts, other)[entries],
    )


def measure(bench: Bench, workload: Workload) -> None:
    tensors, alignment = Tensors(workload, bench.device), random_alignment(workload)
    assert tensors.teacher is not None
    states, weight = tensors.teacher
    own_states = states[np.arange(alignment.input_ids.size) % len(states)][None]
    module = functools.partial(
        lossd.torch.FusedLinearJSD(client=lossd.Engine()), tensors.hidden, tensors.weight
    )
    of_spans = ("span_entries", "span_labels", "span_starts")
    unmatched = dataclasses.replace(alignment, **{it: np.empty(0, np.int64) for it in of_spans})
    across = functools.partial(module, own_states, weight, tensors.labels)
    losses = {
        "one tokenizer": lambda: module(states, weight, tensors.labels),
        "across": lambda: across(alignment=alignment),
        "across, with span_weight=0": lambda: across(alignment=unmatched),
    }
    times = []
    for name, loss in losses.items():
        step = functools.partial(peers.step, tensors, loss)
        times.append(bench.median_ms(step))
        line = f"{workload.name}, {name}: {times[-1]:.2f} ms, {times[-1] / times[0]:.3f} x"
        if bench.device.type == "cuda":
            line += f", {peak_bytes(step) / MIB:.0f} MiB"
        print(line, flush=True)
        for kernel, ms in kernel_times(step).items() if bench.kernels else ():
            print(f"{ms:12.2f} ms {kernel[:90]}")


def main() -> None:
    gpu = torch.cuda.is_available()
    choices = [name for name, it in WORKLOADS.items() if it.loss == "jsd" and not it.ignored]
    parser = argparse.ArgumentParser(prog="python -m bench.across", description=__doc__)
    default = ["A", "small-student"] if gpu else ["GPT-2-fp32"]
    parser.add_argument("--workloads", nargs="+", choices=choices, default=default)
    parser.add_argument("--kernels", action="store_true", help="list each one's time on a GPU")
    parser.add_argument("--seconds", type=float, default=1.2, help="of timing for each figure")
    args = parser.parse_args()
    device = torch.device("cuda" if gpu else "cpu")
    bench = Bench(device, Path(), args.seconds, peers=False, kernels=args.kernels and gpu)
    for name in args.workloads:
        measure(bench, WORKLOADS[name])


if __name__ == "__main__":
    main()
