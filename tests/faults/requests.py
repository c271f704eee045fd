"""Requests that the server accepts, and checks of its answers."""

import torch

import lossd
from lossd.v1 import compute_pb2 as pb
from lossd.v1 import tensor_pb2
from tests import bounds, calls, oracle
from tests.faults.raw import Stream

FLOAT32 = tensor_pb2.D_TYPE_FLOAT32
SMALL_PIECES = 64 << 10
ROWS = 8


def to_bytes(tensor):
    return tensor.numpy().tobytes()


def from_bytes(parts, like):
    return torch.frombuffer(bytearray().join(parts), dtype=torch.float32).view(like.shape)


def floats(*shape):
    return {"dtype": FLOAT32, "shape": shape}


def integers(*shape):
    return {"dtype": tensor_pb2.D_TYPE_INT64, "shape": shape}


def ref(name):
    return {"name": name, "version": bytes(16)}


def piece(which, data, offset=0):
    return {"piece": {"input": which, "offset": offset, "data": data}}


class Batch:
    """A head and rows for it. The head is also that of any teacher."""

    def __init__(self, name, vocab, width):
        self.name, self.width = name, width
        self.head = calls.random_head(vocab, width, torch.float32, bias=False)
        self.weight = to_bytes(self.head.weight)
        hidden, states = (calls.noise(ROWS, width, seed=seed) for seed in (2, 3))
        inputs = {"hidden": hidden, "head": self.head, "labels": torch.arange(ROWS) % vocab}
        self.plain = oracle.evaluate(lossd.CrossEntropy(), **inputs)
        self.distilled = oracle.evaluate(
            lossd.KL(), **inputs, teacher_hidden=states, teacher_head=self.head
        )
        self.states = to_bytes(states)
        self.labels = piece(pb.INPUT_LABELS, to_bytes(inputs["labels"]))
        first, second = (to_bytes(half) for half in hidden.chunk(2))
        self.halves = piece(pb.INPUT_HIDDEN, first), piece(pb.INPUT_HIDDEN, second, len(first))
        self.pieces = (self.labels, *self.halves)

    def upload(self, name=None, **more):
        spec = {"ref": ref(name or self.name), "weight": floats(*self.head.weight.shape)}
        return {"header": {"spec": spec, **more}}

    def put(self, channel, name=None, **more):
        upload = self.upload(name, **more) | {"weight": self.weight}
        assert Stream(channel, "PutHead").finish(upload)[0].complete

    def header(self, rows=ROWS, **fields):
        usual = {
            "objective": {"cross_entropy": {}},
            "head": ref(self.name),
            "inputs": [
                {"input": pb.INPUT_HIDDEN, "tensor": floats(rows, self.width)},
                {"input": pb.INPUT_LABELS, "tensor": integers(rows)},
            ],
            "outputs": [{"output": pb.OUTPUT_GRAD_INPUT}, {"output": pb.OUTPUT_GRAD_WEIGHT}],
            "piece_bytes": SMALL_PIECES,
        }
        return {"header": usual | fields}

    def check(self, responses, expected=None, *, grad_weight=True):
        expected = expected or self.plain
        (summary,) = (r.summary for r in responses if r.HasField("summary"))
        bounds.assert_loss(summary.loss, expected.loss)
        pieces = sorted((r.piece for r in responses), key=lambda piece: piece.offset)
        wanted = {pb.OUTPUT_GRAD_INPUT: expected.grad_input}
        wanted |= {pb.OUTPUT_GRAD_WEIGHT: expected.grad_weight} if grad_weight else {}
        for output, values in wanted.items():
            actual = from_bytes((p.data for p in pieces if p.output == output), values)
            bounds.assert_gradient(actual, values, torch.float32)

    def check_a_call(self, channel, **fields):
        responses = Stream(channel, "Compute").finish(self.header(**fields), *self.pieces)
        self.check(responses, grad_weight="contribution" not in fields)

    def check_sum(self, responses):
        actual = from_bytes((response.data for response in responses), self.plain.grad_weight)
        bounds.assert_gradient(actual, self.plain.grad_weight, torch.float32)


SMALL = Batch("small", 7, 4)
WIDE = Batch("wide", 1024, 256)  # Its grad_weight is many times a connection's window.
TOKENS = [row % 7 for row in range(ROWS)]
PULL = {"pull": {"max_tokens": 100}}


def into(accumulator):
    return {"accumulator": accumulator, "id": "the one"}


def read_of(accumulator):
    return {
        "name": accumulator,
        "expected_contributions": 1,
        "dtype": FLOAT32,
        "piece_bytes": SMALL_PIECES,
    }


def registration(teacher):
    return {"spec": ref(teacher) | {"head": ref(SMALL.name)}}


def tokens_for(teacher, *sequences):
    return {"teachers": [{"name": teacher}], "sequences": [{"token_ids": s} for s in sequences]}


def by_name(teacher, **states):
    states = {"tokens": tokens_for(teacher, TOKENS)} | states
    return SMALL.header(objective={"kl": {}}, teacher_states=states)


class Logits:
    """A cross-entropy on full distributions, in two blocks."""

    def __init__(self, vocab):
        self.vocab, self.labels = vocab, torch.arange(ROWS) % vocab
        logits = calls.noise(ROWS, vocab)
        self.blocks = [{"block": {"student": to_bytes(half)}} for half in logits.chunk(2)]
        exact = logits.double().requires_grad_()
        self.loss = torch.nn.functional.cross_entropy(exact, self.labels)
        (self.grad,) = torch.autograd.grad(self.loss, exact)

    def header(self, **fields):
        usual = {
            "objective": {"cross_entropy": {}},
            "student": floats(ROWS, self.vocab),
            "labels": to_bytes(self.labels),
            "block_rows": ROWS // 2,
            "grad_dtype": FLOAT32,
            "piece_bytes": SMALL_PIECES,
        }
        return {"header": usual | fields}

    def check(self, responses):
        bounds.assert_loss(responses[-1].summary.loss, self.loss)
        actual = from_bytes((response.grad for response in responses), self.grad)
        bounds.assert_gradient(actual, self.grad, torch.float32)


FEW_LOGITS, MANY_LOGITS = Logits(7), Logits(1 << 16)
