"""Distils a teacher that lossd serves into a student, for a few steps on every rank of a job.

It tries out an installation: the text is Python's language reference, cut into prompts and
completions at random, and nothing is saved. The student's head is frozen.
"""

import argparse
import os
import pydoc_data.topics
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed
import transformers

import lossd
import lossd.torch
from lossd.worker import scale_and_softcap

IGNORED = -100


def batches(tokenizer: Any, size: int, length: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Token ids, and a mask of those that belong to a completion. The same on every rank."""
    text = torch.tensor(tokenizer("".join(pydoc_data.topics.topics.values())).input_ids)
    windows = text.unfold(0, length, length)
    generator = torch.Generator().manual_seed(0)
    while True:
        tokens = windows[torch.randint(len(windows), (size,), generator=generator)]
        prompt_lengths = torch.randint(1, length, (size, 1), generator=generator)
        yield tokens, torch.arange(length) >= prompt_lengths


def open_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        sys.exit(
            "PyTorch sees no GPU. Check that the pod has one, and that the driver's libraries are "
            "on LD_LIBRARY_PATH; or pass --device=cpu"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def train(args: argparse.Namespace, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.student)
    student: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.student, dtype=torch.float32
    )
    head = student.to(device).get_output_embeddings().requires_grad_(False)
    logit_scale, softcap = scale_and_softcap(student)
    # DDP averages gradients only for what is called through it, so the backbone is what it wraps.
    backbone = torch.nn.parallel.DistributedDataParallel(student.base_model)
    optimizer = torch.optim.AdamW(backbone.parameters(), 1e-5)
    data = batches(tokenizer, args.batch * ranks, args.length)

    with lossd.Client() as client:  # From $LOSSD_ADDRESS, $RANK and the credentials' variables.
        teacher = client.teacher(args.teacher, tokenizer, wait=1800)
        print(f"rank {rank} on {device} uses the server at {client.server}", flush=True)
        for step in range(args.steps):
            tokens, in_completion = next(data)
            # The state at a position predicts the next token, so the labels move one to the left.
            labels = tokens.masked_fill(~in_completion, IGNORED)[:, 1:]
            # DDP's mean over the ranks is then the mean over all their completions' tokens.
            denominator = int((labels != IGNORED).sum()) / ranks
            inputs, labels = tokens[rank::ranks, :-1], labels[rank::ranks]
            states = teacher(inputs)  # The teacher runs while the student does.
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss, _ = lossd.torch.fused_loss(
                    lossd.JSD(),
                    backbone(inputs.to(device)).last_hidden_state,
                    head.weight,
                    head.bias,
                    logit_scale=logit_scale,
                    softcap=softcap,
                    teacher_hidden=states,
                    labels=labels,
                    denominator=denominator,
                    client=client,
                )
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            mean = loss.detach() / ranks
            torch.distributed.all_reduce(mean)
            print(f"step {step}: divergence {mean:.7g}, gradient norm {norm:.7g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", required=True, help="a hub name or folder")
    parser.add_argument("--teacher", required=True, help="its name on the servers")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a rank's step")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    args = parser.parse_args()

    device = open_device(args.device)
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    # DDP is gone by now. If it were the last to hold the group, it could deadlock with gloo.
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
