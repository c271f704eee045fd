"""A plain training loop, through lossd or in process, alone or as one of two ranks."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import lossd
import lossd.torch
from tests import bounds

STEPS, MICRO_BATCHES, WIDTH = 3, 2, 16


@dataclass(frozen=True)
class Case:
    wrap: str | None = None
    """ddp; ddp-unused, which looks for unused parameters; or one of the four in wrapped()."""
    summed: str | None = None
    """What HeadAccumulator is given, if there is one: the layer, or its weight."""
    tied: bool = False
    clip: bool = False
    lora: bool = False
    dtype: torch.dtype = torch.float32
    servers: int = 1
    vocab: int = 37
    idles: bool = False
    """Whether rank 1 calls no loss in the second step."""
    sums: bool = False
    """Whether FSDP2 adds the ranks' gradients, and does not average them."""
    restarts: bool = False
    """Whether its second server is killed and started again in the midst of each step."""

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return ",".join(changed) or "plain"


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(case.vocab, WIDTH)
        self.body = torch.nn.Linear(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, case.vocab)
        if case.tied:
            self.head.weight = self.embedding.weight
        if case.lora:
            import peft

            config = peft.LoraConfig(r=2, target_modules=["body"], init_lora_weights=False)
            peft.inject_adapter_in_model(config, self)

    def forward(self, tokens, finish=lambda hidden: hidden):
        return finish(self.body(self.embedding(tokens)).tanh())


def wrapped(model, case):
    if case.wrap.startswith("ddp"):
        unused = case.wrap == "ddp-unused"
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    from torch.distributed import device_mesh, fsdp

    policy = fsdp.MixedPrecisionPolicy(param_dtype=case.dtype, reduce_dtype=torch.float32)
    options = {"mesh": device_mesh.init_device_mesh("cpu", (2,)), "mp_policy": policy}
    fsdp.fully_shard(model.body, **options)
    # The loss sees a gathered weight in fsdp-root, and in fsdp-freed, which frees it before the
    # backward pass. It sees a DTensor in fsdp-head, where the head is a unit that never runs, and
    # in fsdp-after, where it follows the model's forward pass.
    if case.wrap == "fsdp-head":
        fsdp.fully_shard(model.head, **options)
    freed = case.wrap in ("fsdp-after", "fsdp-freed")
    fsdp.fully_shard(model, **options, reshard_after_forward=freed)
    for unit in model.modules():
        if case.sums and isinstance(unit, fsdp.FSDPModule):
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)  # Gloo has no other.
    return model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def batch(case, step, micro_batch, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
    tokens, labels = torch.randint(case.vocab, (2, 3, 5), generator=generator)
    labels[0, : rank + micro_batch] = -100
    return tokens, labels


def train(case, client=None, ranks=(0,), device="cpu", between=lambda: None):
    """The losses, the gradients' norms and how far each weight moved. It averages over `ranks`."""
    device = torch.device(device)
    model = Model(case).to(device)
    start = {name: whole(weight).clone() for name, weight in model.named_parameters()}
    outer = wrapped(model, case) if client and case.wrap else model
    head, summed = model.head, None
    if client and case.summed:
        given = (head,) if case.summed == "layer" else (head.weight, head.bias)
        summed = lossd.torch.HeadAccumulator(*given)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    # Its first step overflows and is skipped.
    scaler = torch.GradScaler(
        device.type, 2.0**40, backoff_factor=2.0**-30, enabled=case.dtype == torch.float16
    )

    def loss_of(tokens, labels):
        def finish(hidden):
            if case.idles and (step, rank) == (1, 1):
                return hidden.sum() * 0
            if client is None:
                return F.cross_entropy(head(hidden).flatten(0, 1).float(), labels.flatten())
            module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
            return module(head.weight, hidden, labels, head.bias)

        casts = case.dtype != torch.float32 and not (client and case.wrap)  # Else FSDP2 does.
        with torch.autocast(device.type, case.dtype, enabled=casts):
            return finish(outer(tokens)) if case.wrap == "fsdp-after" else outer(tokens, finish)

    losses, norms = {rank: [] for rank in ranks}, []
    for step in range(STEPS):
        for micro_batch in range(MICRO_BATCHES):
            last = micro_batch == MICRO_BATCHES - 1
            if hasattr(outer, "set_requires_gradient_sync"):
                outer.set_requires_gradient_sync(last or step > 0)
            waits = hasattr(outer, "no_sync") and not last and step == 0
            for rank in ranks:
                with outer.no_sync() if waits else contextlib.nullcontext():
                    loss = loss_of(*(t.to(device) for t in batch(case, step, micro_batch, rank)))
                    scaler.scale(loss / MICRO_BATCHES / (1 if case.sums else len(ranks))).backward()
                losses[rank].append(loss.item())
            if not last:
                between()
        if summed:
            summed.flush()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1 if case.clip else 1e9)
        norms.append(float(whole(norm).nan_to_num(-1, -1)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if summed:
        summed.close()
    moved = {name: whole(weight) - start[name] for name, weight in model.named_parameters()}
    return {"losses": losses, "norms": norms, "moved": moved}


def assert_same_run(actual, expected, case):
    # In 16 bits the run in process rounds its logits and their gradient, and lossd does not.
    bound = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}[case.dtype]
    for rank, losses in actual["losses"].items():
        bounds.assert_within(losses, expected["losses"][rank], bound, "losses")
    assert (expected["norms"][0] == -1) == (case.dtype == torch.float16)
    assert min(expected["norms"][1:]) > 0.1  # So clipping, where it is on, clips.
    bounds.assert_within(actual["norms"], expected["norms"], bound, "norms")
    for name, moved in expected["moved"].items():
        assert moved.any() == (not case.lora or "lora" in name), name
        bounds.assert_within(actual["moved"][name], moved, bound, name)
