"""The example job computes, on any number of ranks, what plain PyTorch does on one."""

import contextlib
import re
import runpy
import sys

import pytest
import torch
import transformers

import lossd
from lossd.worker import Worker
from tests.deploy.programs import DEPLOY, Daemon
from tests.deploy.ranks import Rendezvous
from tests.deploy.test_pods import save_model

TRAIN = DEPLOY / "training/train.py"
STEPS, SEQUENCES, LENGTH = 3, 4, 16
# DDP frees a group with the GIL held, and waits for gloo's threads, which sometimes need the GIL.
REFUSING_A_LATE_DDP = f"""import gc, runpy, torch
destroy = torch.distributed.destroy_process_group
def checked():
    assert torch.nn.parallel.DistributedDataParallel not in map(type, gc.get_objects())
    destroy()
torch.distributed.destroy_process_group = checked
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def plain_steps(student, teacher, tokenizer):
    """Each step's divergence and gradient norm, from whole logits."""
    student.lm_head.requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-5)
    data = runpy.run_path(str(TRAIN))["batches"](tokenizer, SEQUENCES, LENGTH)
    for _ in range(STEPS):
        tokens, in_completion = next(data)
        assert in_completion[0::2].sum() != in_completion[1::2].sum(), "the ranks' shares differ"
        row, position = in_completion.nonzero().T
        p, q = (
            model(tokens).logits[row, position - 1].double().softmax(-1)
            for model in (teacher, student)
        )
        loss = sum((r * (2 * r / (p + q)).log()).sum(-1).mean() / 2 for r in (p.detach(), q))
        loss.backward()
        yield loss.item()
        yield torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()


def test_two_ranks_train_as_one_does_on_the_tokens_of_the_completions(tmp_path):
    save_model(tmp_path / "teacher", seed=0)
    save_model(tmp_path / "student", seed=1)
    teacher = load(tmp_path / "teacher").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "teacher")
    expected = list(plain_steps(load(tmp_path / "student"), teacher, tokenizer))
    flags = (f"--student={tmp_path}/student", "--teacher=t", "--device=cpu")
    flags += (f"--steps={STEPS}", f"--length={LENGTH}")

    with contextlib.ExitStack() as stack:
        address = stack.enter_context(lossd.local_server(device="cpu", workspace="64MiB"))
        stack.enter_context(Worker("t", teacher, tokenizer, address=address))
        jobs = {1: Rendezvous(), 2: Rendezvous()}
        processes = [
            stack.enter_context(
                Daemon(
                    tmp_path / f"{rank}-of-{ranks}.log",
                    *(sys.executable, "-c", REFUSING_A_LATE_DDP),
                    *(*flags, f"--batch={SEQUENCES // ranks}"),
                    **rendezvous.variables,
                    RANK=rank,
                    WORLD_SIZE=ranks,
                    LOSSD_ADDRESS=address,
                    OMP_NUM_THREADS=1,
                    HF_HUB_OFFLINE=1,
                )
            )
            for ranks, rendezvous in jobs.items()
            for rank in range(ranks)
        ]
        for process in processes:
            printed = re.findall(r"(?:divergence|norm) ([^,\s]+)", process.output())
            assert list(map(float, printed)) == pytest.approx(expected, rel=1e-4)


def test_it_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["train.py", "--student=s", "--teacher=t"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        runpy.run_path(str(TRAIN), run_name="__main__")


def test_every_image_that_runs_looks_for_the_driver_where_gke_mounts_it():
    stages = re.split(r"^FROM ", (DEPLOY.parent / "Dockerfile").read_text(), flags=re.M)
    runnable = [stage for stage in stages if "ENTRYPOINT" in stage]
    assert len(runnable) == 3
    for stage in runnable:
        assert re.search(r"^ENV LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64$", stage, re.M)
