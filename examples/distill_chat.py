"""Distils a chat model into a smaller one with LoRA, and plots the student's KL from its teacher.

It trains three students: on the exact teacher, on the teacher's top 20 tokens, and on the text
alone. Stop it at any time. The same command goes on from the last checkpoint.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import matplotlib.pyplot as plt
import peft
import torch
import transformers
from trl.trainer.sft_config import SFTConfig

import lossd
import lossd.transformers
from lossd.trl import SFTTrainer
from lossd.worker import Worker, load_model

METHODS = {"exact": "The exact teacher", "top-20": "Its top 20 tokens", "text": "The text alone"}
# The columns of a question and its answer, in a data set that has no messages.
TURNS = [("prompt", "completion"), ("question", "answer"), ("instruction", "response")]
# These may differ when a run goes on.
MAY_CHANGE = ("folder", "methods")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "data", help="a JSON Lines file, or a data set's Hub name or folder, as NAME or NAME:SUBSET"
    )
    parser.add_argument(
        "--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub name or folder"
    )
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="likewise")
    parser.add_argument(
        "--folder", type=Path, default="distilled", help="for adapters and the plot"
    )
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=[*METHODS], help="to train"
    )
    parser.add_argument("--steps", type=int, default=30, help="optimizer steps")
    parser.add_argument("--batch", type=int, default=4, help="chats in a step")
    parser.add_argument("--length", type=int, default=512, help="a chat is cut to so many tokens")
    parser.add_argument("--held-out", type=int, default=24, help="chats to measure on")
    parser.add_argument(
        "--every", type=int, default=10, help="steps between measures and checkpoints"
    )
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="of AdamW")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length, args.held_out, args.every) < 1:
        parser.error("--steps, --batch, --length, --held-out and --every must be at least 1")
    return args


def as_chat(sample: dict[str, Any]) -> dict[str, Any]:
    """Only its last turn is learned."""
    messages = sample.get("messages") or []
    for names in () if messages else (it for it in TURNS if all(map(sample.get, it))):
        for role, turn in zip(("user", "assistant"), map(sample.get, names), strict=True):
            messages += turn if isinstance(turn, list) else [{"role": role, "content": turn}]
    if len(messages) < 2:
        pairs = ", or ".join(" and ".join(names) for names in TURNS)
        raise ValueError(f"a sample needs two or more messages, or {pairs}")
    return {"prompt": messages[:-1], "completion": messages[-1:]}


def samples_of(data: str) -> Iterator[Any]:
    if Path(data).is_file() or data.endswith((".json", ".jsonl")):
        with open(data, encoding="utf-8-sig") as lines:
            try:
                yield from map(json.loads, filter(str.strip, lines))
            except json.JSONDecodeError as error:
                raise ValueError(f"its line is not one JSON object ({error.msg})") from None
    else:
        yield from datasets.load_dataset(*data.split(":", 1), split="train", streaming=True)


def read_chats(args: argparse.Namespace) -> tuple[Any, Any]:
    """Those to train on, and those that are held out."""
    chats = []
    try:
        for sample in itertools.islice(
            samples_of(args.data), args.held_out + args.steps * args.batch
        ):
            chats.append(as_chat(sample))
    except (OSError, ValueError, AttributeError) as error:
        sys.exit(f"cannot read sample {len(chats) + 1} of {args.data}: {error}")
    if len(chats) <= args.held_out:
        sys.exit(f"{args.data} has {len(chats)} chats, and --held-out takes {args.held_out}")
    train, held_out = map(
        datasets.Dataset.from_list, (chats[args.held_out :], chats[: args.held_out])
    )
    return train, held_out


def with_top_tokens(collate: Callable[[Any], Any], model: Any) -> Callable[[Any], Any]:
    """Adds what an inference API would give of the teacher."""

    @torch.no_grad()
    def collate_with_top(samples: Any) -> Any:
        batch = collate(samples)
        logits = model(batch["input_ids"].to(model.device)).logits
        top = logits.float().log_softmax(-1).topk(20)
        return batch | {
            "teacher_top_ids": top.indices.cpu(),
            "teacher_top_log_probs": top.values.cpu(),
        }

    return collate_with_top


class HeldOutKL(transformers.TrainerCallback):
    """Logs the exact KL(teacher || student) for each held-out token, whatever was trained on."""

    def __init__(self, trainer: Any, teacher: lossd.Teacher, every: int) -> None:
        self._trainer, self._teacher, self._every = trainer, teacher, every
        self._batches = list(trainer.get_eval_dataloader())

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step % self._every and state.global_step < state.max_steps:
            return
        # SFTTrainer keeps the loss that it was made with.
        model = lossd.transformers.apply(self._trainer.model.eval(), teacher=self._teacher)
        tokens = sum((batch["labels"][:, 1:] != -100).sum() for batch in self._batches)
        batches = lossd.transformers.ahead(model, self._batches)
        kl = sum(model(**batch, num_items_in_batch=tokens).loss.item() for batch in batches)
        state.log_history.append({"step": state.global_step, "held_out_kl": kl})
        print(f"\nstep {state.global_step}: held-out KL {kl:.4f}", flush=True)

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == 0:
            self.on_step_end(args, state)


def train(
    args: argparse.Namespace,
    method: str,
    chats: tuple[Any, Any],
    teacher: lossd.Teacher,
    model: Any,
) -> dict[int, float]:
    """The held-out KL by step. `model` is the teacher's."""
    folder, on_gpu = args.folder / method, torch.cuda.is_available()
    if not (folder / "trainer_state.json").exists():
        print(f"== {METHODS[method]}", flush=True)
        config = SFTConfig(
            str(folder),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch if on_gpu else 1,  # A CPU pays for padding.
            gradient_accumulation_steps=1 if on_gpu else args.batch,
            per_device_eval_batch_size=args.batch if on_gpu else 1,
            learning_rate=args.learning_rate,
            max_length=args.length,
            logging_steps=args.every,
            save_steps=args.every,
            save_total_limit=2,
            bf16=on_gpu,
            gradient_checkpointing=False,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = SFTTrainer(
            args.student,
            config,
            train_dataset=chats[0],
            eval_dataset=chats[1],
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            teacher=teacher if method == "exact" else None,
            objective=None if method == "text" else lossd.KL(),
            client=teacher.route,
        )
        trainer.add_callback(HeldOutKL(trainer, teacher, args.every))
        if method == "top-20":
            trainer.data_collator = with_top_tokens(trainer.data_collator, model)
        # A checkpoint whose last file is missing was stopped while it was being written.
        states = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=os.path.getmtime)
        trainer.train(resume_from_checkpoint=str(states[-1].parent) if states else None)
        trainer.save_model()
        trainer.save_state()
    history = transformers.TrainerState.load_from_json(
        str(folder / "trainer_state.json")
    ).log_history
    return {int(log["step"]): log["held_out_kl"] for log in history if "held_out_kl" in log}


def keep_settings(args: argparse.Namespace) -> None:
    """A run must go on as it began."""
    path = args.folder / "settings.json"
    settings = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE}
    if any(args.folder.glob("*/checkpoint-*")) and path.exists():
        earlier = json.loads(path.read_text())
        for name in (name for name, value in settings.items() if earlier.get(name) != value):
            sys.exit(
                f"{args.folder} has a run whose {name} is {earlier.get(name)}; change --folder"
            )
    else:
        args.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for (method, curve), style in zip(curves.items(), ("o-", "x--", "s:"), strict=False):
        axes.plot(list(curve), list(curve.values()), style, label=METHODS[method])
        print(f"{METHODS[method]:20}", *(f"{kl:.4f}" for kl in curve.values()))
    axes.set(xlabel="Optimizer steps", ylabel="Held-out KL from the teacher, nats a token")
    axes.legend(title="Trained on")
    figure.savefig(path)
    print(f"The plot is {path}")


def main() -> None:
    args = parse_arguments()
    chats = read_chats(args)
    keep_settings(args)
    with contextlib.ExitStack() as stack:
        # With a teacher that others serve, only Engine.teacher is needed.
        client = stack.enter_context(lossd.Client(stack.enter_context(lossd.local_server())))
        model = load_model(
            args.teacher, dtype="bfloat16" if torch.cuda.is_available() else "float32"
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.teacher)
        stack.enter_context(Worker("teacher", model, tokenizer, address=client.address))
        teacher = lossd.Engine().teacher("teacher", tokenizer, wait=300, server=client)
        curves = {method: train(args, method, chats, teacher, model) for method in args.methods}
    plot(curves, args.folder / "held_out_kl.svg")


if __name__ == "__main__":
    try:
        main()
    except lossd.Error as error:
        sys.exit(f"lossd: {error}")
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command goes on from the last checkpoint.")
