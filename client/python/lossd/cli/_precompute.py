"""lossd precompute."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import lossd
from lossd._base.progress import count_bar
from lossd._folder.folder import SHARD_TOKENS, check_writable
from lossd.cli import _common, _engines

_MAX_LENGTH = 1024  # SFTConfig's.
# With these, accelerate and transformers would join the launcher's other processes.
_OF_A_LAUNCHER = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)

_NOTES = """\
It needs no server. A sample has `input_ids`, with or without `labels`; `text`;
`prompt` and `completion`; or `messages`. TRL's own code tokenises the data, so
the flags must say what the trainer's `SFTConfig` does. Their defaults are the
same. For a `Trainer` that cuts nothing, pass `--max-length none`.

For a student of another family, name it with `--tokenizer`. The folder then has
the states that its trainer asks for when it is given `teacher_tokenizer=`.

Processes on any machines may share the folder. Each claims a shard's worth of
samples by a lock on a file, and ends once all are done. If the file system has
no locks between machines, start them with torchrun or Slurm, whose ranks begin
with different samples. A process holds one shard in memory, and an index of 72
bytes for each sequence.

A sequence that the teacher cannot run is passed over. The command then ends
with status 1, and names the first. The notes of `lossd teacher` on models and
engines apply here too.
"""


def _length(text: str) -> int | None:
    return None if text.lower() == "none" else _common.count(text)


def add_commands(commands: Any) -> None:
    parser = _common.add_local_command(
        commands,
        "precompute",
        _run,
        "write a teacher's head and a data set's states to a folder",
        _NOTES,
    )
    _common.add_model(parser)
    parser.add_argument(
        "dataset", metavar="DATASET", help="JSON Lines, Parquet, a folder, or a name on the Hub"
    )
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, help="where to write; it may exist already"
    )
    _engines.add_flags(parser)
    parser.add_argument(
        "--shard-tokens",
        type=_common.count,
        default=SHARD_TOKENS,
        metavar="N",
        help="how many tokens it reads for each file (default: %(default)s)",
    )
    data = parser.add_argument_group("data, as TRL's SFTTrainer takes it")
    data.add_argument(
        "--split", default="train", help="which part of the data set (default: %(default)s)"
    )
    data.add_argument("--dataset-config", metavar="NAME", help="of a data set that has several")
    data.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="the student, if its tokens, chat template or end token differ (default: MODEL)",
    )
    data.add_argument(
        "--max-length",
        type=_length,
        default=_MAX_LENGTH,
        metavar="N",
        help="where the trainer cuts a sample, or none (default: %(default)s)",
    )
    data.add_argument(
        "--text-field",
        default="text",
        metavar="COLUMN",
        help="the trainer's dataset_text_field (default: text)",
    )
    data.add_argument(
        "--assistant-only-loss", action="store_true", help="only the assistant's turns are scored"
    )
    data.add_argument(
        "--packing", choices=("bfd", "bfd_split", "wrapped"), help="the trainer's packing_strategy"
    )
    data.add_argument(
        "--teacher-prompt", metavar="COLUMN", help="what the teacher reads in place of the prompt"
    )
    data.add_argument(
        "--all-tokens", action="store_true", help="keep the states of unscored tokens too"
    )
    data.add_argument(
        "--dataset-num-proc", type=_common.count, metavar="N", help="processes that tokenise"
    )


def _place_among_ranks() -> tuple[int, int]:
    for names in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        rank, ranks = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and ranks.isdecimal() and int(ranks) > 0:
            return int(rank), int(ranks)
    return 0, 1


def _take_own_gpus(device: str | None) -> None:
    """Under torchrun each process takes its share of them, and they meet only in the folder."""
    given = {name: os.environ.pop(name, "") for name in _OF_A_LAUNCHER}
    if not given["LOCAL_RANK"].isdecimal() or ":" in (device or ""):
        return
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus := visible.split(",") if visible else list(map(str, range(torch.cuda.device_count()))):
        share = max(1, len(gpus) // int(given["LOCAL_WORLD_SIZE"] or len(gpus)))
        first = int(given["LOCAL_RANK"]) * share % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + share])


def _load_samples(args: argparse.Namespace, own: Any) -> Any:
    """`own` is the teacher's tokenizer, if it has one."""
    import datasets

    from lossd.trl import _samples

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs what it then raises.
    tokenizer, pair = own, None
    if args.tokenizer is not None:
        load = _common.import_worker().load_tokenizer
        if (tokenizer := load(args.tokenizer, trust_remote_code=args.trust_remote_code)) is None:
            raise lossd.NotFound(f"found no tokenizer in {args.tokenizer}")
        if own is not None and len(set(map(lossd.tokenizer_fingerprint, (tokenizer, own)))) > 1:
            pair = lossd.TokenizerPair(tokenizer, own)
            _engines.log.info(
                "%s has other tokens than the teacher, so give its trainer teacher_tokenizer=%r",
                args.tokenizer,
                args.model,
            )
    how = _samples.Preparation(
        max_length=args.max_length,
        text_field=args.text_field,
        assistant_only=args.assistant_only_loss,
        packing=args.packing,
        teacher_prompt=args.teacher_prompt,
        all_tokens=args.all_tokens,
        processes=args.dataset_num_proc,
        pair=pair,
    )
    dataset = _samples.load(args.dataset, args.dataset_config, args.split)
    samples = _samples.Samples(dataset, tokenizer, how)
    if args.packing is None and (dropped := len(dataset) - len(samples)):
        _engines.log.warning("%d samples have nothing to score within --max-length", dropped)
    return samples


def _run(args: argparse.Namespace) -> None:
    _common.need_extra("trl")
    place = _place_among_ranks()
    _take_own_gpus(args.device)
    _engines.check(args)
    _engines.show_logs()
    if _engines.follow_first_node(args):
        return
    check_writable(args.folder)
    tokenizer = _engines.load_tokenizer(args)
    samples = _load_samples(args, tokenizer)

    from lossd.worker._precompute import Precompute
    from lossd.worker._stored import folder_for

    source = _engines.load(args, _common.name_for(args.model), tokenizer)
    folder = folder_for(args.folder, source)
    with count_bar("states", len(samples), "sample") as bar:
        tally = Precompute(source, folder, args.shard_tokens, bar.update).run(samples, *place)
    _common.say(
        f"{args.folder}: wrote {tally.written} sequences, and found {tally.found} there; teacher "
        f"version {source.spec.version.hex()}"
    )
    if tally.failed:
        raise lossd.InvalidArgument(
            f"{tally.failed} sequences could not be run, such as {tally.first_failure}"
        )
