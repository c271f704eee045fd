"""Distils a model into one with another tokenizer, and measures it in held-out bits a byte.

The teacher's states are kept in a folder, so later runs on the same samples do not pay for them.
Run it from the repository's root, as `python -m examples.distill_across`.
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import lossd
import lossd.cli
import lossd.transformers
from examples.distill_chat import as_chat, samples_of
from lossd.objectives import Divergence

OBJECTIVES: dict[str, tuple[type[Divergence], dict[str, Any]]] = {
    "kl": (lossd.KL, {}),
    "reverse-kl": (lossd.KL, {"reverse": True}),
    "jsd": (lossd.JSD, {}),
    "tvd": (lossd.TVD, {}),
}
# Many processors only emulate bfloat16, and take several times as long with it.
ON_GPU = torch.cuda.is_available()
# For a student that has no chat template. The teacher reads the same turns in its own.
TEMPLATE = (
    "{% for it in messages %}{% if it.role == 'assistant' %}{{ 'Answer:\n' + it.content }}"
    "{{ eos_token }}{% else %}{{ 'Question:\n' + it.content + '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Answer:\n' }}{% endif %}"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("train", help="a JSON Lines file of questions and answers, as GSM8K has")
    parser.add_argument("test", help="another, to measure on")
    parser.add_argument(
        "--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or folder"
    )
    parser.add_argument("--student", default="distilbert/distilgpt2", help="likewise")
    parser.add_argument("--folder", type=Path, default="across", help="for the teacher's states")
    parser.add_argument(
        "--objective", choices=[*OBJECTIVES, "text"], default="kl", help="text needs no teacher"
    )
    parser.add_argument("--hard-weight", type=float, default=0.0, help="of the text's own loss")
    parser.add_argument("--span-weight", type=float, default=1.0, help="of the spans' term")
    parser.add_argument("--samples", type=int, default=512, help="to train on, once each")
    parser.add_argument("--held-out", type=int, default=128, help="samples to measure on")
    parser.add_argument("--batch", type=int, default=4, help="samples in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="AdamW's at the start")
    parser.add_argument("--seed", type=int, default=0, help="for the samples' order")
    parser.add_argument("--save", type=Path, help="a folder for the trained student")
    args = parser.parse_args()
    if min(args.samples, args.held_out, args.batch) < 1:
        parser.error("--samples, --held-out and --batch must be at least 1")
    return args


def read(path: str, count: int, tokenizer: Any) -> tuple[list[dict[str, list[int]]], int]:
    """The first samples, with labels on their answers, and the bytes of those answers."""
    try:
        chats = list(map(as_chat, itertools.islice(samples_of(path), count)))
    except (OSError, ValueError, AttributeError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if not chats:
        sys.exit(f"{path} has no samples")
    samples = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True).input_ids
        ids = tokenizer.apply_chat_template(chat["prompt"] + chat["completion"]).input_ids
        samples.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    return samples, sum(len(chat["completion"][0]["content"].encode()) for chat in chats)


def stored_states(args: argparse.Namespace, samples: list[Any], tokenizer: Any) -> Path:
    """Runs the teacher on the samples that the folder lacks."""
    student, data, states = (args.folder / it for it in ("tokenizer", "samples.jsonl", "states"))
    tokenizer.save_pretrained(student)
    data.write_text("".join(json.dumps(it) + "\n" for it in samples))
    dtype = "bfloat16" if ON_GPU else "float32"
    flags = [f"--tokenizer={student}", "--max-length=none", f"--dtype={dtype}"]
    lossd.cli.main(["precompute", args.teacher, str(data), str(states), *flags])
    return Path(states)


def batches(samples: list[Any], size: int, tokenizer: Any, device: Any) -> list[Any]:
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    return [collate(samples[at : at + size]).to(device) for at in range(0, len(samples), size)]


def loss_of(model: Any, batch: Any, **more: Any) -> Any:
    with torch.autocast(model.device.type, torch.bfloat16, enabled=ON_GPU):
        return model(**batch, **more).loss


@torch.no_grad()
def bits(model: Any, held_out: list[Any]) -> float:
    """That the model needs for the answers and their ends."""
    lossd.transformers.apply(model.eval(), client=lossd.Engine())
    return float(sum(loss_of(model, it, num_items_in_batch=1) for it in held_out)) / math.log(2)


def train(model: Any, steps: list[Any], learning_rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(steps))
    for step, batch in enumerate(lossd.transformers.ahead(model, steps), 1):
        (loss := loss_of(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0 or step == len(steps):
            print(f"step {step} of {len(steps)}: loss {loss.item():.4f}", flush=True)
    if (share := lossd.transformers.scored_share(model)) is not None:
        print(f"The teacher scored {share:.2%} of the answers' tokens.")


def main() -> None:
    args = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.student)
    tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    samples, _ = read(args.train, args.samples, tokenizer)
    tests, test_bytes = read(args.test, args.held_out, tokenizer)
    distils = {}
    if args.objective != "text":
        kind, options = OBJECTIVES[args.objective]
        pair = lossd.TokenizerPair(tokenizer, args.teacher, span_weight=args.span_weight)
        distils = dict[str, Any](
            teacher=stored_states(args, samples, tokenizer),
            teacher_tokenizer=pair,
            objective=kind(hard_weight=args.hard_weight, **options),
        )

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.student, dtype="float32")
    model.to("cuda" if ON_GPU else "cpu")
    tests.sort(key=lambda it: len(it["input_ids"]))  # For less padding.
    held_out = batches(tests, args.batch, tokenizer, model.device)
    print(f"Before: {bits(model, held_out) / test_bytes:.4f} held-out bits a byte", flush=True)

    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(args.seed))
    steps = batches([samples[it] for it in order], args.batch, tokenizer, model.device)
    # It stays in evaluation mode, which leaves out dropout: each sample is seen only once.
    lossd.transformers.apply(model, client=lossd.Engine(), **distils)
    train(model, steps, args.learning_rate)
    print(f"After: {bits(model, held_out) / test_bytes:.4f} held-out bits a byte")
    if args.save is not None:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    try:
        main()
    except lossd.Error as error:
        sys.exit(f"lossd: {error}")
