"""The processes of bench.teacher. Both trainers run the same loop on the same data."""

import argparse
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import lossd
import lossd.torch
from bench.teacher import CACHES, HEADS, ROUTES

# Hidden size, intermediate size, layers and attention heads.
SHAPES = {"student": (1024, 3072, 28, 16), "teacher": (4096, 12288, 36, 32)}
TINY_SHAPES = {"student": (32, 64, 1, 8), "teacher": (64, 128, 2, 8)}

Loss = Callable[[Tensor, Any, Tensor], Tensor]
"""Of the student's hidden states, the teacher's, and the labels."""


def random_model(role: str, args: argparse.Namespace) -> Any:
    if args.liger_layers:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)
    hidden, intermediate, layers, heads = (TINY_SHAPES if args.tiny else SHAPES)[role]
    config = transformers.Qwen3Config(
        vocab_size=512 if args.tiny else 151_936,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=8 if args.tiny else 128,
        tie_word_embeddings=role == "student",
        initializer_range=0.2 if args.tiny else 0.02,
        use_cache=False,
    )
    torch.manual_seed(list(SHAPES).index(role))
    with torch.device("cpu" if args.tiny else "cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class Trainer:
    def __init__(self, args: argparse.Namespace, teach: Callable[[Tensor], Any]) -> None:
        """`teach` takes a step's tokens, and gives each micro-batch's teacher states in turn."""
        self._args, self._teach = args, teach
        self._student = random_model("student", args)
        self._device = self._student.device
        self.weight = self._student.lm_head.weight
        self._optimizer = torch.optim.AdamW(self._student.parameters(), lr=1e-4, fused=True)
        self.flush: Callable[[], None] = lambda: None

    def data(self, seed: int, steps: int, micro_batches: int | None = None) -> Tensor:
        args = self._args
        shape = (steps, micro_batches or args.micro_batches, args.batch, args.length)
        return torch.randint(len(self.weight), shape, generator=torch.Generator().manual_seed(seed))

    def set_head(self, head: str) -> None:
        """The head is tied, so the embedding is frozen with it."""
        self.weight.requires_grad_(head == "trainable")

    def step(self, loss: Loss, micro_batches: Tensor) -> Tensor:
        on_device = micro_batches.to(self._device)
        for tokens, states in zip(on_device, self._teach(micro_batches), strict=True):
            hidden = self._student.model(input_ids=tokens).last_hidden_state
            value = loss(hidden.flatten(0, 1), states, tokens.roll(-1, 1).flatten())
            (value / len(micro_batches)).backward()
        self.flush()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return value.detach()

    def timed(self, loss: Loss, steps: Tensor, ahead: bool = False) -> dict[str, float]:
        """With `ahead`, the teacher gets each step's tokens at the start of the one before."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for number, micro_batches in enumerate(steps):
            for early in steps[number + (number > 0) : number + 2] if ahead else ():
                self._teach(early)
            value = self.step(loss, micro_batches)
        last_loss = value.item()
        return {
            "tokens_per_second": steps.numel() / (time.perf_counter() - start),
            "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
            "last_loss": last_loss,
        }


@contextlib.contextmanager
def turn(pipe: Connection, first_loss: Tensor) -> Iterator[None]:
    """Waits, with the GPU idle and its spare memory given back, until this process may use it."""
    value = first_loss.item()
    torch.cuda.empty_cache()
    pipe.send(value)
    pipe.recv()
    yield
    torch.cuda.empty_cache()
    pipe.send(())


def serve_teacher(pipe: Connection, args: argparse.Namespace, address: str, tokens: Any) -> None:
    from lossd.worker import Worker

    def count(_: object, __: object, keywords: dict[str, Tensor]) -> None:
        tokens.value += keywords["input_ids"].numel()

    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    model = random_model("teacher", args)
    model.model.register_forward_pre_hook(count, with_kwargs=True)
    with Worker(
        "teacher", model, None, address=address, batch_tokens=args.batch_tokens, private=True
    ) as worker:
        pipe.send(sum(weight.nbytes for weight in model.parameters()))
        worker.wait()


def train_through_lossd(
    pipe: Connection, args: argparse.Namespace, address: str, teacher_tokens: Any
) -> None:
    client = lossd.Client(address, timeout=90)

    def teach(micro_batches: Tensor) -> list[Any]:
        """Asks for the whole step at its start."""
        return [teacher(tokens).reshape(-1, teacher.info.head.hidden) for tokens in micro_batches]

    def loss(hidden: Tensor, states: Any, labels: Tensor) -> Tensor:
        value: Tensor = lossd.torch.FusedLinearJSD()(hidden, trainer.weight, states, None, labels)
        return value

    trainer = Trainer(args, teach)
    teacher = client.teacher("teacher", None, wait=90)
    trainer.set_head("frozen")
    first_loss = trainer.step(loss, trainer.data(0, 1, 1)[0])
    with turn(pipe, first_loss):
        for seed, (route, head) in enumerate(itertools.product(ROUTES, HEADS), 1):
            trainer.set_head(head)
            if route == "Engine":
                teacher = lossd.Engine().teacher("teacher", None, server=client)
            with contextlib.ExitStack() as stack:
                trainer.flush = lambda: None
                if (route, head) == ("server", "trainable"):
                    summed = stack.enter_context(lossd.torch.HeadAccumulator(trainer.weight))
                    trainer.flush = summed.flush
                for _ in range(2):  # The second uploads a trainable head's new weights.
                    trainer.step(loss, trainer.data(0, 1)[0])
                for cache in CACHES:
                    before, ahead = teacher_tokens.value, cache.endswith("ahead")
                    figures = trainer.timed(
                        loss, trainer.data(seed + 100 * ahead, args.steps), ahead
                    )
                    figures["teacher_tokens"] = teacher_tokens.value - before
                    pipe.send((f"{head} head, {route}, {cache}", figures))


def train_in_process(pipe: Connection, args: argparse.Namespace) -> None:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    teacher = random_model("teacher", args).eval().requires_grad_(False)

    def teach(micro_batches: Tensor) -> Iterator[Tensor]:
        for tokens in micro_batches.to(teacher.device):
            with torch.no_grad():
                states = teacher.model(input_ids=tokens).last_hidden_state
            yield states.flatten(0, 1)

    def triton(hidden: Tensor, states: Tensor, labels: Tensor) -> Any:
        return LigerFusedLinearJSD()(hidden, trainer.weight, states, teacher.lm_head.weight, labels)

    def chunked(size: int, hidden: Tensor, states: Tensor, labels: Tensor) -> Any:
        # It forms the head's gradient even for a frozen head; this spares it a second compilation.
        weight = trainer.weight if trainer.weight.requires_grad else trainer.weight.detach()
        weight = weight.view_as(weight).requires_grad_()
        jsd = LigerFusedLinearJSDLoss(0.0, 1.0, chunk_size=size, compiled=not args.tiny)
        return jsd(hidden, weight, states, teacher.lm_head.weight, labels)

    torch._dynamo.config.automatic_dynamic_shapes = False
    losses: dict[str, Loss] = {f"chunked {n}": functools.partial(chunked, n) for n in args.chunks}
    if not args.tiny:
        losses["Triton"] = triton
    trainer = Trainer(args, teach)
    trainer.set_head("frozen")
    first_losses = [trainer.step(loss, trainer.data(0, 1, 1)[0]) for loss in losses.values()]
    with turn(pipe, first_losses[0]):
        for seed, head in enumerate(HEADS, 1):
            trainer.set_head(head)
            for name, loss in losses.items():
                trainer.step(loss, trainer.data(0, 1, 1)[0])
                steps = 1 if name == "Triton" else args.steps  # Its steps are long, and alike.
                figures = trainer.timed(loss, trainer.data(seed, steps))
                pipe.send((f"{head} head, Liger {name}", figures))
