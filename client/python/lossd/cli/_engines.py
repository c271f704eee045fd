"""The flags with which `teacher` and `precompute` choose and load a model."""

import argparse
import importlib.util
import logging
from typing import Any

import lossd
from lossd._base.log import logger
from lossd.cli import _common

log = logger("lossd.worker")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        choices=("transformers", "vllm"),
        default="transformers",
        help="what runs the model; vllm gets every flag that is not listed here "
        "(default: transformers)",
    )
    parser.add_argument(
        "--device",
        help="for transformers: cpu, cuda[:N], or all to spread its layers over the GPUs "
        "(default: auto, the first GPU or else the CPU)",
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", *_common.DTYPES),
        help="the model's (default: auto, the checkpoint's; vLLM runs float32 in 16 bits)",
    )
    parser.add_argument(
        "--batch-tokens",
        type=_common.count,
        metavar="N",
        help="the most tokens at once; a longer sequence runs alone "
        "(default: 8192 on a GPU, or 32768 with vLLM; 2048 on the CPU)",
    )


def show_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for each in (log, logger("lossd.states")):
        each.addHandler(handler)
        each.setLevel(logging.INFO)


def check(args: argparse.Namespace) -> None:
    _common.need_extra("teacher")
    if args.engine != "vllm":
        return
    if importlib.util.find_spec("vllm") is None:
        raise lossd.FailedPrecondition("--engine vllm needs vLLM: pip install vllm")
    if args.device not in (None, "auto", "all"):
        raise lossd.InvalidArgument(
            "vLLM takes no --device; set CUDA_VISIBLE_DEVICES and --tensor-parallel-size"
        )
    _launch(args).to_generate()


def _launch(args: argparse.Namespace) -> Any:
    _common.import_worker()
    from lossd.worker._pretrained import Repo
    from lossd.worker._vllm.launch import Launch

    repo = Repo(args.model, args.revision, args.trust_remote_code)
    return Launch(repo, args.dtype, tuple(args.for_vllm))


def follow_first_node(args: argparse.Namespace) -> bool:
    """If this is another of a model's nodes, it does that work and returns True."""
    if args.engine != "vllm" or (launch := _launch(args)).to_generate().node_rank == 0:
        return False
    from lossd.worker._vllm import nodes

    nodes.follow(launch)
    return True


def load_tokenizer(args: argparse.Namespace) -> Any:
    return _common.import_worker().load_tokenizer(
        args.model, revision=args.revision, trust_remote_code=args.trust_remote_code
    )


def load(args: argparse.Namespace, name: str, tokenizer: Any) -> Any:
    """A lossd.worker._jobs.Source."""
    if args.engine == "vllm":
        from lossd.worker._vllm.source import Vllm

        source = Vllm(name, _launch(args), tokenizer, args.batch_tokens)
        log.info("loaded %r in %s with vLLM", args.model, source.head.weight.dtype)
        return source

    import torch

    from lossd.worker._worker import source_of

    # cuDNN builds a plan for each new shape of batch, which takes longer than the batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = _common.import_worker().load_model(
        args.model,
        revision=args.revision,
        device=args.device,
        dtype=args.dtype,
        trust_remote_code=args.trust_remote_code,
    )
    loaded = source_of(name, model, tokenizer, args.batch_tokens, private=True)
    devices = sorted({str(weight.device) for weight in model.parameters()})
    log.info("loaded %r in %s on %s", args.model, model.dtype, ", ".join(devices))
    return loaded
