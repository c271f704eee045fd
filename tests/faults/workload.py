"""What the soak's clients do. Every answer is held to the float64 oracle."""

import contextlib
import itertools

import grpc
import torch

import lossd
from tests import bounds, calls, oracle
from tests.e2e import teachers
from tests.faults import raw
from tests.faults.requests import SMALL, WIDE, by_name, into
from tests.stock_client import channel_of

# Rows, hidden size and vocabulary.
SIZES = {"cpu": (48, 128, 1000), "cuda": (256, 512, 4099)}
OBJECTIVES = [lossd.CrossEntropy(), lossd.JSD(), lossd.DPO(), lossd.KL(reverse=True)]
DTYPES = [torch.float32, torch.bfloat16]
PROMPTS = 24  # The teacher's cache has room for half of them.
TEACHER_WIDTH = 32


class Workload:
    """Seeded batches with their expected results, shared by all clients."""

    def __init__(self, device):
        self.rows, self.width, self.vocab = SIZES[device]
        self.heads = {
            (role, dtype): calls.random_head(self.vocab, self.width, dtype, seed)
            for seed, role in enumerate(("head", "teacher_head"))
            for dtype in DTYPES
        }
        self.teacher = teachers.Model(TEACHER_WIDTH)
        self.call_bytes = (self.vocab + 4 * self.rows) * self.width * 4
        self.cache_bytes = PROMPTS // 2 * self.rows * (TEACHER_WIDTH + 8) * 4
        # Up front, or many clients would work out the same one at once while the server idles.
        self.batches = {key: self._batch(*key) for key in itertools.product(OBJECTIVES, DTYPES)}
        self.prompts = [self._prompt(number) for number in range(PROMPTS)]
        self._first_answers = {}

    def _hidden(self, seed, dtype=torch.float32):
        return calls.noise(4, self.rows // 4, self.width, seed=seed).to(dtype)

    def _batch(self, objective, dtype):
        seed = 10 + OBJECTIVES.index(objective)
        labels = teachers.tokens(4, self.rows // 4, seed)
        labels[:, ::5] = calls.IGNORED
        inputs, roles = {"hidden": self._hidden(seed, dtype), "labels": labels}, ["head"]
        if not isinstance(objective, lossd.CrossEntropy):
            inputs["teacher_hidden"] = self._hidden(seed + 100, dtype)
            roles.append("teacher_head")
        heads = {role: self.heads[role, dtype] for role in roles}
        return inputs, roles, oracle.evaluate(objective, **inputs, **heads)

    def _prompt(self, number):
        ids, hidden = teachers.tokens(4, self.rows // 4, 200 + number), self._hidden(number)
        expected = oracle.evaluate(
            lossd.KL(),
            hidden=hidden,
            head=self.heads["head", torch.float32],
            teacher_hidden=self.teacher.padded(ids),
            teacher_head=self.teacher.head,
            cut_vocab=True,
        )
        return ids, hidden, expected

    def check(self, key, result, expected, dtype):
        """The loss and grad_input must also have the same bits every time."""
        bounds.assert_loss(result.loss, expected.loss)
        bounds.assert_gradient(result.grad_input, expected.grad_input, dtype)
        first = self._first_answers.setdefault(key, result)
        assert first.loss == result.loss and torch.equal(first.grad_input, result.grad_input), key


class Trainer:
    """One client."""

    def __init__(self, client, workload, random):
        self.client, self.workload, self.random = client, workload, random
        self._channel = channel_of(client)
        self.heads = {
            key: client.put_head(f"{key[0]} {key[1]}", **vars(head))
            for key, head in workload.heads.items()
        }
        self.teacher = client.teacher("teacher", teachers.TOKENIZER, wait=raw.PATIENCE)

    def act(self):
        """Returns what it did, or what came of it."""
        actions = [self.call, self.by_name, self.step, self.bad_call, self.cancelled_call]
        (action,) = self.random.choices(actions, weights=[5, 3, 2, 1, 2])
        return action() or action.__name__

    def _choose(self, dtype=None):
        key = self.random.choice(OBJECTIVES), dtype or self.random.choice(DTYPES)
        inputs, roles, expected = self.workload.batches[key]
        return key, inputs | {role: self.heads[role, key[1]] for role in roles}, expected

    def call(self):
        (objective, dtype), arguments, expected = self._choose()
        result = self.client.compute(objective, **arguments, grad_weight=True)
        self.workload.check((objective, dtype), result, expected, dtype)
        bounds.assert_gradient(result.grad_weight, expected.grad_weight, dtype, "grad_weight")

    def by_name(self):
        number = self.random.randrange(PROMPTS)
        ids, hidden, expected = self.workload.prompts[number]
        result = self.client.compute(
            lossd.KL(),
            hidden=hidden,
            head=self.heads["head", torch.float32],
            teacher_hidden=self.teacher(ids, prefetch=self.random.random() < 0.5),
            cut_vocab=True,
            grad_weight=True,
        )
        self.workload.check(number, result, expected, torch.float32)
        bounds.assert_gradient(result.grad_weight, expected.grad_weight, torch.float32)

    def step(self):
        """Two micro-batches into an accumulator, one of them with a late backward."""
        accumulator = self.client.accumulator()
        key, arguments, first = self._choose(torch.float32)
        result = self.client.compute(key[0], **arguments, accumulator=accumulator)
        self.workload.check(key, result, first, torch.float32)
        key, arguments, second = self._choose(torch.float32)
        late = self.client.forward(key[0], **arguments, accumulator=accumulator)
        self.workload.check(key, late.result, second, torch.float32)
        late.backward(0.5)
        total = accumulator.read()
        for name in ("grad_weight", "grad_bias"):
            expected = getattr(first, name) + 0.5 * getattr(second, name)
            bounds.assert_gradient(getattr(total, name), expected, torch.float32, name)

    def bad_call(self):
        if self.random.random() < 0.5:
            self._send_raw(SMALL.header(), SMALL.labels, raw.GARBAGE).failure()
            return
        (objective, _), arguments, _ = self._choose()
        arguments["labels"] = torch.full_like(arguments["labels"], self.workload.vocab)
        with contextlib.suppress(lossd.InvalidArgument):
            self.client.compute(objective, **arguments, grad_weight=True)
            raise AssertionError("a label outside the vocabulary was accepted")

    def cancelled_call(self):
        """At once, and so perhaps in the queue, or after its first responses."""
        batch, header = self.random.choice(
            [
                (WIDE, WIDE.header()),
                (SMALL, SMALL.header(await_backward=True)),
                (SMALL, SMALL.header(contribution=into("never begun"), await_backward=True)),
                (SMALL, {"header": by_name("teacher")["header"] | {"cut_vocab": True}}),
            ]
        )
        stream = self._send_raw(header, *batch.pieces)
        with contextlib.suppress(grpc.RpcError):
            for _ in range(self.random.randrange(4)):
                stream.read()
        stream.cancel()

    def _send_raw(self, *requests):
        return raw.Stream(self._channel, "Compute", *requests)
