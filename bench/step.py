"""Whole training steps of a random model of Qwen3-0.6B's shape, with each library's loss.

First in a plain loop, and then under TRL's trainers and those of lossd.trl.
"""

import argparse
import contextlib
import gc
import importlib.util
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import lossd
import lossd.transformers
from bench.teacher_roles import random_model
from lossd.worker import Worker

Figures = tuple[float, float, float]
"""A step's median milliseconds, the peak MiB, and the first loss."""

_UNTIMED_STEPS = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy shapes on the CPU, as a trial")
    parser.add_argument("--steps", type=int, default=8, help="for each figure")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, help="of a sequence (default: 2048)")
    parser.add_argument(
        "--trl", action=argparse.BooleanOptionalAction, help="default: if it is installed"
    )
    args = parser.parse_args()
    args.length, args.liger_layers = args.length or (16 if args.tiny else 2048), False
    args.trl = importlib.util.find_spec("trl") is not None if args.trl is None else args.trl
    return args


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._ends: list[float] = []
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._ends.append(time.perf_counter())

    def figures(self, loss: float) -> Figures:
        ends = self._ends[_UNTIMED_STEPS - 1 :]
        seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
        return 1000 * seconds, torch.cuda.max_memory_allocated() / 2**20, loss


def with_liger(model: Any) -> None:
    """Its loss alone, so that the backbones are the same."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3
    from transformers.models.qwen3.modeling_qwen3 import Qwen3ForCausalLM

    own = Qwen3ForCausalLM.forward
    apply_liger_kernel_to_qwen3(rope=False, rms_norm=False, swiglu=False, model=model)
    Qwen3ForCausalLM.forward = own  # type: ignore[method-assign]


def in_a_loop(args: argparse.Namespace, change: Callable[[Any], object]) -> Figures:
    clock, model = Clock(), random_model("student", args)
    change(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    ids = torch.randint(model.config.vocab_size, (args.batch, args.length), device=model.device)
    for _ in range(_UNTIMED_STEPS + args.steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        clock.on_step_end()
    return clock.figures(losses[0].item())


def tokenizer_of(vocab: int) -> Any:
    """A token is its number."""
    import tokenizers

    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab)}, "w0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w1"
    )


def under_trl(args: argparse.Namespace, library: Any, name: str, address: str) -> Figures:
    """Those that sample their completions make them short, or that would be all of a step."""
    import datasets
    import trl

    clock, model, rng = Clock(), random_model("student", args), random.Random(0)
    vocab, steps = model.config.vocab_size, _UNTIMED_STEPS + args.steps
    tokenizer = tokenizer_of(vocab)

    def text(share: int) -> str:
        return "".join(f" w{rng.randrange(2, vocab)}" for _ in range(args.length // share - 1))

    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}
    samples = [
        {"prompt": text(8), **{key: text(2) for key in answers.get(name, ())}}
        | ({"label": bool(number % 2)} if name == "KTO" else {})
        for number in range(steps * args.batch)
    ]
    options: dict[str, Any] = dict(
        max_steps=steps, logging_steps=1, save_strategy="no", bf16=not args.tiny
    )
    options |= dict(
        report_to=[], disable_tqdm=True, gradient_checkpointing=False, use_cpu=args.tiny
    )
    options["per_device_train_batch_size"] = args.batch // (2 if name == "DPO" else 1)
    options |= {"max_length": None} if name in answers else {"max_completion_length": 16}
    given: dict[str, Any] = {} if library is trl else {"client": lossd.Engine()}
    if name == "GRPO":
        options["num_generations"] = 2
        given["reward_funcs"] = lambda completion_ids, **_: [it[0] % 5.0 for it in completion_ids]
    other = None if name in ("SFT", "GRPO") else random_model("student", args).eval()
    if other is not None:
        with torch.no_grad():
            other.model.norm.weight.mul_(2)
        given["teacher_model" if name == "Distillation" else "ref_model"] = other
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if name == "Distillation" and library is not trl:
            stack.enter_context(Worker("teacher", other, tokenizer, address=address))
            server = stack.enter_context(lossd.Client(address))
            given["teacher_model"] = given["client"].teacher(
                "teacher", tokenizer, wait=120, server=server
            )
        trainer = getattr(library, f"{name}Trainer")(
            model,
            args=getattr(trl, f"{name}Config")(folder, **options),
            train_dataset=datasets.Dataset.from_list(samples),
            processing_class=tokenizer,
            callbacks=[clock],
            **given,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.figures(trainer.state.log_history[0]["loss"])


def show(name: str, figures: Figures) -> None:
    print("| {} | {:.1f} | {:,.0f} | {:.4f} |".format(name, *figures), flush=True)


def main() -> None:
    args = parse_arguments()
    os.environ["CI"] = "true"  # Otherwise TRL reports each trainer to the Hub.
    print("| | Step, ms | Peak MiB | First loss |\n| --- | --- | --- | --- |")
    changes: dict[str, Callable[[Any], object]] = {
        "lossd": lambda model: lossd.transformers.apply(model, client=lossd.Engine()),
        "transformers": lambda model: None,
    }
    if not args.tiny and importlib.util.find_spec("liger_kernel"):
        changes["Liger-Kernel"] = with_liger
    for name, change in changes.items():
        show(name, in_a_loop(args, change))
    if args.trl:
        with lossd.local_server(
            device="cpu" if args.tiny else "cuda", workspace="64MiB"
        ) as address:
            for name in ("SFT", "DPO", "KTO", "GRPO", "Distillation"):
                for library in map(importlib.import_module, ("lossd.trl", "trl")):
                    show(
                        f"{library.__name__}.{name}Trainer", under_trl(args, library, name, address)
                    )


if __name__ == "__main__":
    main()
