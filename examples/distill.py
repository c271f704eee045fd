"""Distils one causal language model into another. A worker runs the teacher, and lossd the loss."""

import argparse
import contextlib
import math
import pydoc_data.topics
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

import lossd
import lossd.torch
from lossd.worker import load_model, load_tokenizer, scale_and_softcap

Head = tuple[torch.Tensor, torch.Tensor]
"""Hidden states, and the weight that turns them into logits."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run demo",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a hub name or folder")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a hub name or folder")
    parser.add_argument("--text", type=Path, help="UTF-8; if None, Python's language reference")
    parser.add_argument("--address", help="of a running server; if None, one is started")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=80, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=3e-5, help="of AdamW")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    return args


@contextlib.contextmanager
def run_worker(model: str, name: str, address: str) -> Iterator[subprocess.Popen[bytes]]:
    """`lossd teacher`, in a process that ends when its input closes."""
    command = [sys.executable, "-m", "lossd", "teacher", f"--name={name}", f"--address={address}"]
    command += ["--dtype=float32", "--exit-with-stdin", "--", model]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
        yield worker


def wait_for_teacher(
    client: lossd.Client, name: str, tokenizer: Any, worker: subprocess.Popen[bytes]
) -> lossd.Teacher:
    while worker.poll() is None:
        with contextlib.suppress(lossd.NotFound):
            return client.teacher(name, tokenizer, wait=1)
    sys.exit(1)  # It has said why.


def read_batches(args: argparse.Namespace, tokenizer: Any) -> torch.Tensor:
    """[batches, batch, length] token ids, in a seeded order."""
    try:
        reference = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
        text = args.text.read_text(encoding="utf-8-sig") if args.text else reference
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {args.text} as UTF-8 text: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    batches = len(tokens) // (args.batch * args.length)
    if batches < 2:
        sys.exit(f"the text has {len(tokens)} tokens; it needs {2 * args.batch * args.length}")
    sequences = tokens[: batches * args.batch * args.length].view(-1, args.length)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order].view(batches, args.batch, args.length)


def hidden_states(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Not from the backbone alone, which would go round a wrapper such as DDP."""
    out = model(tokens, output_hidden_states=True, logits_to_keep=1)
    last: torch.Tensor = out.hidden_states[-1]
    return last


def last_layer(model: Any, tokens: torch.Tensor) -> Head:
    hidden = hidden_states(model, tokens)
    return hidden.flatten(0, 1), model.get_output_embeddings().weight


def plain_jsd(hidden: torch.Tensor, weight: torch.Tensor, *teacher: torch.Tensor) -> torch.Tensor:
    """As usually written: logits in the inputs' dtype, the softmax in float32 or better."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    log_q = (hidden @ weight.T).to(wide).log_softmax(-1)
    log_p = (teacher[0] @ teacher[1].T).to(wide).log_softmax(-1)
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1).mean() / 2


def show_gradient_errors(client: lossd.Client, trained: Head, untrained: Head) -> None:
    """An exact result needs both models in this process, so the student plays both parts."""
    jsd = lossd.torch.FusedLinearJSD(client=client)
    inputs = [tensor.detach().bfloat16() for tensor in (*trained, *untrained)]

    def gradients(loss: Any, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        tensors = [tensor.detach().to(dtype) for tensor in inputs]
        leaves = [tensor.requires_grad_() for tensor in tensors[:2]]
        return torch.autograd.grad(loss(*tensors), leaves)

    exact = gradients(plain_jsd, torch.float64)
    print("Gradients of the student's divergence from its untrained self, from bf16 inputs,")
    print("as relative error against float64:")
    print(f"{'':22}{'grad_input':>12}{'grad_weight':>13}")
    for name, loss in (
        ("lossd", lambda *heads: jsd(*heads, None)),
        ("plain bf16 PyTorch", plain_jsd),
    ):
        pairs = zip(gradients(loss, torch.bfloat16), exact, strict=True)
        errors = [(got.double() - want).norm() / want.norm() for got, want in pairs]
        print(f"  {name:20}{errors[0]:12.2%}{errors[1]:13.2%}", flush=True)


def distil(
    args: argparse.Namespace, client: lossd.Client, name: str, worker: subprocess.Popen[bytes]
) -> None:
    student = load_model(args.student, dtype="float32")
    if (tokenizer := load_tokenizer(args.student)) is None:
        sys.exit(f"{args.student} has no tokenizer")
    held_out, *batches = read_batches(args, tokenizer).to(student.device)
    teacher = wait_for_teacher(client, name, tokenizer, worker)
    logit_scale, softcap = scale_and_softcap(student)
    head = student.get_output_embeddings()

    def divergence(tokens: torch.Tensor) -> torch.Tensor:
        states = teacher(tokens)  # Returns at once; the teacher runs while the student does.
        hidden = hidden_states(student, tokens)
        with torch.autocast(student.device.type, torch.bfloat16):
            return lossd.torch.fused_loss(
                lossd.JSD(),
                hidden,
                head.weight,
                head.bias,
                logit_scale=logit_scale,
                softcap=softcap,
                teacher_hidden=states,
                client=client,
            ).loss

    optimizer = torch.optim.AdamW(student.parameters(), args.learning_rate, fused=True)
    with torch.no_grad():
        before = divergence(held_out).item()
        hidden, weight = last_layer(student, held_out)
        untrained = hidden.bfloat16(), weight.bfloat16()
    for step in (progress := tqdm(range(args.steps), "distilling", unit="step")):
        loss = divergence(batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(divergence=f"{loss.item():.4f}")
    with torch.no_grad():
        print(f"Divergence on held-out text: {before:.4f} -> {divergence(held_out).item():.4f}")
    show_gradient_errors(client, last_layer(student, held_out), untrained)


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    server = contextlib.nullcontext(args.address) if args.address else lossd.local_server()
    name = f"demo-{uuid.uuid4().hex[:8]}"  # Others may be using the same server.
    try:
        with server as address, lossd.Client(address) as client:
            print(f"lossd at {client.server} runs on {client.server_info().device}", flush=True)
            with run_worker(args.teacher, name, address) as worker:
                distil(args, client, name, worker)
            client.drop_teacher(name)
            client.drop_head(name)
    except lossd.Error as error:
        sys.exit(f"lossd: {error}")


if __name__ == "__main__":
    main()
