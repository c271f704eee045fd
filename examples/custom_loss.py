"""A loss that lossd does not have, written on top of token_logprobs.

./run python examples/custom_loss.py
"""

import torch

import lossd
from lossd.torch import token_logprobs


def focal_loss(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, client: lossd.Client
) -> torch.Tensor:
    """Cross-entropy that fades out for tokens which the model already predicts well."""
    log_prob = token_logprobs(hidden, weight, labels, client=client).values
    focus = (1 - log_prob.exp()) ** 2
    return -(focus * log_prob).sum() / (labels != -100).sum().clamp(min=1)


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Embedding(1000, 64)
    head = torch.nn.Linear(64, 1000, bias=False)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.02)
    tokens = torch.randint(1000, (4, 33))
    with lossd.local_server(workspace="64MiB") as address, lossd.Client(address) as client:
        for step in range(10):
            loss = focal_loss(model(tokens[:, :-1]), head.weight, tokens[:, 1:], client)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
