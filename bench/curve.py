"""Whether training with precision="fast" follows training with exact gradients.

DistilGPT-2's head, and a new residual layer under it, learn GPT-2's distributions from both models'
real hidden states, with Adam, from the same start. A third run is exact too, but takes each
step's rows in reverse, which shows how far rounding alone moves a run.

$LOSSD_REAL_STATES may name a file from scripts/real_states.py, for a machine that cannot download
the models.
"""

import argparse
import os

import torch
from torch import Tensor

import lossd
import lossd.torch

REPORTS = 6


def train(
    states: dict[str, Tensor], precision: str, args: argparse.Namespace, reverse: bool = False
) -> Tensor:
    """Each step's loss."""
    torch.manual_seed(0)
    hidden = states["student_hidden"].float()
    width = hidden.shape[1]
    up, down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width, bias=False)
    torch.nn.init.zeros_(down.weight)
    layer = torch.nn.Sequential(torch.nn.LayerNorm(width), up, torch.nn.GELU(), down).to(
        hidden.device
    )
    weight = states["student_weight"].float().requires_grad_()
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3)
    optimizer.add_param_group({"params": [weight], "lr": 1e-5})
    losses = []
    for _ in range(args.steps):
        rows = torch.randperm(len(hidden))[: args.rows]
        rows = rows.flip(0) if reverse else rows
        with torch.autocast(hidden.device.type, torch.bfloat16):
            loss = lossd.torch.fused_loss(
                lossd.JSD(),
                hidden[rows] + layer(hidden[rows]),
                weight,
                teacher_hidden=states["teacher_hidden"][rows],
                teacher_weight=states["teacher_weight"],
                precision=precision,
                client=lossd.Engine(),
            ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.curve", description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=640, help="in a step; int8 takes 512 or more")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if path := os.environ.get("LOSSD_REAL_STATES"):
        states = torch.load(path)
    else:
        from scripts.real_states import real_states

        states = real_states(rows=1000, vocab=8192)
    states = {name: tensor.to(device) for name, tensor in states.items()}
    exact = train(states, "exact", args)
    others = {"fast": train(states, "fast", args), "reversed": train(states, "exact", args, True)}
    runs = {"exact": exact, **others}
    print(f"{'steps':>10}", *(f"{name:>11}" for name in runs))
    for steps in torch.arange(args.steps).chunk(REPORTS):
        span = f"{steps[0] + 1}-{steps[-1] + 1}"
        print(f"{span:>10}", *(f"{run[steps].mean():11.6f}" for run in runs.values()))
    for name, run in others.items():
        gaps = (run / exact - 1).abs()
        print(f"{name}: a step is off by {gaps.median():.1e} (median), {gaps.max():.1e} at most")


if __name__ == "__main__":
    main()
