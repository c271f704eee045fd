"""One of two DDP ranks: checks HeadAccumulator against the same step computed in process."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lossd
import lossd.torch
from tests import bounds


class Model(torch.nn.Module):
    def __init__(self, client):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 37)
        self.client = client

    def forward(self, inputs, labels):
        hidden = self.body(inputs)
        if self.client is None:
            return torch.nn.functional.cross_entropy(self.head(hidden), labels)
        loss = lossd.torch.FusedLinearCrossEntropyLoss(client=self.client)
        return loss(self.head.weight, hidden, labels, self.head.bias)


def train(rank, client):
    model = DistributedDataParallel(Model(client))
    head = model.module.head
    summed = client and lossd.torch.HeadAccumulator(head.weight, head.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    generator = torch.Generator().manual_seed(rank)
    for _step in range(3):
        for _micro_batch in range(2):
            inputs = torch.randn(5, 8, generator=generator)
            (model(inputs, torch.randint(37, (5,), generator=generator)) / 2).backward()
        if summed:
            summed.flush()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


if __name__ == "__main__":
    address, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for actual, expected in zip(train(rank, lossd.Client(address)), train(rank, None), strict=True):
        bounds.assert_gradient(actual, expected, torch.float32)
    dist.destroy_process_group()
