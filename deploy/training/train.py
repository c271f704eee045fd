"""Distils a teacher that lossd serves into a student, for a few steps on every rank of a job.

It tries out an installation: the text is Python's language reference, and nothing is saved. The
student's head is frozen, and must have no bias, scale or softcap.
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
import torch.distributed
import transformers

import lossd
import lossd.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", required=True, help="a hub name or folder")
    parser.add_argument("--teacher", required=True, help="its name on the servers")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a rank's step")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = torch.distributed.get_rank()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.student)
    student: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.student, dtype=torch.float32
    )
    head = student.to(device).get_output_embeddings().weight.requires_grad_(False)
    body = torch.nn.parallel.DistributedDataParallel(student.base_model)
    optimizer = torch.optim.AdamW(body.parameters(), 1e-5)
    text = torch.tensor(tokenizer("".join(pydoc_data.topics.topics.values())).input_ids)
    windows = text.unfold(0, args.length, args.length)
    generator = torch.Generator().manual_seed(rank)

    with lossd.Client() as client:  # From $LOSSD_ADDRESS, $RANK and the credentials' variables.
        teacher = client.teacher(args.teacher, tokenizer, wait=1800)
        print(f"rank {rank} uses the server at {client.server}", flush=True)
        jsd = lossd.torch.FusedLinearJSD(client=client)
        for step in range(args.steps):
            tokens = windows[torch.randint(len(windows), (args.batch,), generator=generator)]
            states = teacher(tokens)  # The teacher runs while the student does.
            with torch.autocast(device.type, torch.bfloat16):
                hidden = body(tokens.to(device)).last_hidden_state.flatten(0, 1)
                loss = jsd(hidden, head, states.reshape(-1, states.shape[-1]), None, None)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"rank {rank}, step {step}: divergence {loss.item():.6f}", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
