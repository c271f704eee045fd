"""What a teacher's states cost: to compute, to read from a folder, and to cache after a prompt.

The teacher has Qwen3-8B's shape and the student Qwen3-0.6B's, on one GPU. Each figure is a ratio
within the run.
"""

import argparse
import itertools
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lossd
import lossd.torch
from bench.teacher_roles import random_model
from lossd._base.query import TeacherQuery
from lossd._folder.folder import SHARD_TOKENS
from lossd.worker import Worker
from lossd.worker._jobs import Source
from lossd.worker._precompute import Precompute
from lossd.worker._stored import folder_for
from lossd.worker._worker import source_of

SHORTEST, LONGEST = 64, 4096
PROMPT, SCORED = 2048, 256

Ratios = dict[str, float]
_SEEDS = itertools.count()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.teacher_states", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy models on the CPU, as a trial")
    parser.add_argument(
        "--small-teacher", action="store_true", help="of the student's shape, so overheads show"
    )
    parser.add_argument("--batches", type=int, default=6, help="in an epoch")
    parser.add_argument("--folder", type=Path, help="on the disk to try (default: a temporary one)")
    parser.add_argument("--json", type=Path, help="where to write the ratios too")
    args = parser.parse_args()
    args.liger_layers = False
    return args


def new_tokens(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(next(_SEEDS))
    return torch.randint(model.config.vocab_size, shape, generator=generator)


def rate(title: str, tokens: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    found = tokens / (time.perf_counter() - start)
    print(f"  {title:58}{found:12,.0f} tokens/s", flush=True)
    return found


def into_the_cache(teacher: lossd.Teacher, sequences: Sequence[Tensor]) -> None:
    """Returns once the server has all their states."""
    offsets = np.cumsum([0, *map(len, sequences)])
    states = teacher(torch.cat(list(sequences)), sequence_offsets=offsets, prefetch=False)
    lossd.torch.teacher_logprobs(states[offsets[1:] - 1], torch.zeros(len(sequences)).long())


def worker_against_bare(model: Any, teacher: lossd.Teacher, batch_tokens: int) -> Ratios:
    """A bare pass has no padding, and leaves its states on the device."""

    @torch.no_grad()
    def bare(batches: Sequence[Tensor]) -> None:
        for ids in batches:
            model.model(input_ids=ids, use_cache=False)

    def lengths(count: int) -> list[int]:
        return [int(it) for it in np.geomspace(SHORTEST, LONGEST, count).round()]

    def compare(title: str, batches: list[Tensor]) -> float:
        rows = [row for batch in batches for row in batch]
        rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
        tokens, on_device = sum(map(len, rows)), [it.to(model.device) for it in batches]
        bare([on_device[0], on_device[-1]])
        alone = rate(f"bare, {title}", tokens, lambda: bare(on_device))
        served = rate(
            "the worker, with those shuffled", tokens, lambda: into_the_cache(teacher, rows)
        )
        return served / alone

    print(f"Sequences of {SHORTEST} to {LONGEST} tokens:")
    into_the_cache(teacher, [new_tokens(model, length) for length in lengths(24)])
    single = [new_tokens(model, 1, length) for length in lengths(64)]
    full = [new_tokens(model, max(1, batch_tokens // it), it) for it in lengths(10)]
    return {
        "worker / bare, one at a time": compare("64 lengths, one at a time", single),
        "worker / bare, in full batches": compare("10 lengths, in full batches", full),
    }


@dataclass(frozen=True)
class _Rows:
    tokens: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def queries(self, samples: range) -> Iterator[list[TeacherQuery]]:
        return ([TeacherQuery.of(self.tokens[number].numpy())] for number in samples)


def _evict(folder: Path) -> None:
    """From the page cache, where the file system lets it."""
    for path in folder.glob("states-*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def folder_against_cache(
    args: argparse.Namespace, source: Source, client: lossd.Client, folder: Path
) -> Ratios:
    """The trainer asks for each batch a step ahead, as under a Trainer."""
    student = random_model("student", args)
    weight = student.lm_head.weight.requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5, fused=True)
    first, *batches = new_tokens(student, args.batches + 1, 8, 128 if args.tiny else 1024)
    rows = torch.cat([first, *batches])
    Precompute(source, folder_for(folder, source), SHARD_TOKENS, lambda _: None).run(_Rows(rows))
    into_the_cache(client.teacher("teacher", None), list(rows))

    def train(teacher: lossd.Teacher, some: Sequence[Tensor]) -> None:
        ahead = teacher(some[0])
        for ids, following in itertools.zip_longest(some, some[1:]):
            states, ahead = ahead, ahead if following is None else teacher(following)
            hidden = student.model(input_ids=ids.to(weight.device)).last_hidden_state
            lossd.torch.fused_loss(
                lossd.JSD(), hidden, weight, teacher_hidden=states
            ).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def epoch(
        title: str, teacher: lossd.Teacher, before: Callable[[], None] = lambda: None
    ) -> float:
        train(teacher, [first])  # Brings the heads.
        before()
        return rate(title, sum(it.numel() for it in batches), lambda: train(teacher, batches))

    print(f"An epoch of {len(batches)} x {' x '.join(map(str, first.shape))} tokens:")
    engine, read = lossd.Engine(), lossd.Engine().teacher(folder, None)
    on_server = epoch("the server's cache, loss on the server", client.teacher("teacher", None))
    near = epoch(
        "the server's cache, loss on an Engine", engine.teacher("teacher", None, server=client)
    )
    warm = epoch("the folder, in the page cache, loss on an Engine", read)
    cold = epoch("the folder, from its disk, loss on an Engine", read, lambda: _evict(folder))
    with Worker("stored", None, None, states=folder, address=client.address):
        stored = client.teacher("stored", None, wait=60)
        served = epoch("the folder, through a worker, loss on the server", stored)
    return {
        "folder / cache, on an Engine": warm / near,
        "folder from its disk / cache, on an Engine": cold / near,
        "folder through a worker / cache, on the server": served / on_server,
    }


def scored_against_whole(model: Any, teacher: lossd.Teacher) -> Ratios:
    ids, sizes = new_tokens(model, 4, PROMPT + SCORED), []
    rows = slice(PROMPT - 1, -1)
    completion = torch.zeros_like(ids, dtype=torch.bool)
    completion[:, rows] = True
    print(f"The cache for {SCORED} scored tokens after a prompt of {PROMPT}:")
    for title, scored in (("the scored rows", completion), ("every row", None)):
        before = teacher.client.server_info().reserved_bytes["teacher_cache"]
        lossd.torch.teacher_logprobs(teacher(ids, scored=scored)[:, rows], ids[:, PROMPT:])
        sizes.append(teacher.client.server_info().reserved_bytes["teacher_cache"] - before)
        print(f"  {title:58}{sizes[-1] // len(ids):12,} bytes")
    return {"scored rows / every row, in the cache": sizes[0] / sizes[1]}


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    flags = {"device": "cuda", "workspace": "4GiB", "teacher_cache": "16GiB"}
    if args.tiny:
        flags = {"device": "cpu", "workspace": "64MiB"}
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lossd.worker").setLevel(logging.INFO)  # It says if it cannot pack.
    torch.backends.cuda.enable_cudnn_sdp(False)  # As `lossd teacher` does.
    model = random_model("student" if args.small_teacher else "teacher", args)
    source = source_of("teacher", model, None, None, private=True)
    with (
        lossd.local_server(**flags) as address,
        lossd.Client(address, timeout=90) as client,
        Worker("teacher", source, None, address=address),
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
    ):
        print(client.server_info().device, flush=True)
        teacher = client.teacher("teacher", None, wait=90)
        ratios = worker_against_bare(model, teacher, source.batch_tokens)
        ratios |= scored_against_whole(model, teacher)
        ratios |= folder_against_cache(args, source, client, Path(folder))
    print(f"Ratios, after {time.monotonic() - start:.0f} s:")
    for title, ratio in ratios.items():
        print(f"  {title:58}{ratio:12.3f}")
    if args.json:
        args.json.write_text(json.dumps(ratios, indent=1))


if __name__ == "__main__":
    main()
