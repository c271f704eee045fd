"""A made-up teacher model, and a worker for it on the raw Teach stream."""

import contextlib
import queue
import threading

import grpc
import torch

import lossd
from lossd.v1 import teacher_pb2 as pb
from tests import bounds, calls, oracle
from tests.stock_client import channel_of

VOCAB = 131
TOKENIZER = {f"token {i}": i for i in range(VOCAB)}


class Model:
    """A state depends on its token, on all the tokens before it, and on its position."""

    def __init__(self, width=32, dtype=torch.float32, seed=0, bias=True, **options):
        head = calls.random_head(VOCAB, width, dtype, 50 + seed, bias=bias)
        self.head = oracle.Head(head.weight, head.bias, **options)
        self._table = calls.noise(VOCAB, width, seed=70 + seed)

    def states(self, ids):
        sums = self._table[torch.as_tensor(ids)].cumsum(0)
        return (sums / torch.arange(1, len(ids) + 1).sqrt()[:, None]).to(self.head.weight.dtype)

    def padded(self, ids, mask=None):
        """[batch, length, hidden], with NaN at padding."""
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        whole = self.head.weight.new_full((*ids.shape, self.head.weight.shape[1]), torch.nan)
        for out, row, kept in zip(whole, ids, mask, strict=True):
            out[kept] = self.states(row[kept])
        return whole


def tokens(batch=4, length=7, seed=0):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def teach(client, messages, timeout=120):
    method = "/lossd.v1.LossService/Teach"
    channel = channel_of(client)
    stream = channel.stream_stream(
        method, pb.TeachRequest.SerializeToString, pb.TeachResponse.FromString
    )
    return stream(messages, timeout=timeout)


def spec_of(client, name, model, version=None, **limits):
    head = client.put_head(f"head of {name}", **vars(model.head)).info
    spec = pb.TeacherSpec(
        name=name,
        version=version or head.version,
        head=head.ref(),
        tokenizer=lossd.tokenizer_fingerprint(TOKENIZER),
        **limits,
    )
    return pb.TeachRequest(spec=spec)


class Worker(contextlib.AbstractContextManager):
    """`seen` lists the sequences that it was given. A `paused` one keeps them until resume()."""

    def __init__(self, client, name, model, *, paused=False, failure=None, timeout=120, **spec):
        self.model, self.failure = model, failure
        self.seen, self.status = [], None
        self._changed, self._running = threading.Condition(), threading.Event()
        if not paused:
            self.resume()
        self._outbox = queue.SimpleQueue()
        self._outbox.put(spec_of(client, name, model, **spec))
        self._stream = teach(client, iter(self._outbox.get, None), timeout)
        assert next(self._stream).HasField("registered")
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def resume(self):
        self._running.set()

    def wait_until_given(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.seen) >= count, 30)

    def wait_for_end(self):
        self.resume()
        self._thread.join(30)
        return self.status

    def kill(self):
        self._stream.cancel()
        self._outbox.put(None)
        self.wait_for_end()

    def __exit__(self, *exception):
        self.kill()

    def _serve(self):
        pull = pb.TeachRequest(pull={"max_tokens": 1000})
        self._outbox.put(pull)
        try:
            for response in self._stream:
                work = [list(sequence.token_ids) for sequence in response.work.sequences]
                with self._changed:
                    self.seen += work
                    self._changed.notify_all()
                self._running.wait()
                for ids in work:
                    self._answer(ids)
                self._outbox.put(pull)
        except grpc.RpcError as error:
            self.status = error.code()

    def _answer(self, ids):
        if self.failure is not None:
            self._outbox.put(pb.TeachRequest(failure={"token_ids": ids, "reason": self.failure}))
            return
        data = self.model.states(ids).view(torch.uint8).numpy().tobytes()
        self._outbox.put(pb.TeachRequest(states={"token_ids": ids, "data": data[:5]}))
        self._outbox.put(pb.TeachRequest(states={"data": data[5:]}))


@contextlib.contextmanager
def served(client, name, model, **options):
    """A worker and its teacher, which is dropped afterwards, for a server that tests share."""
    try:
        with Worker(client, name, model, **options) as worker:
            yield worker, client.teacher(name, TOKENIZER)
    finally:
        client.drop_teacher(name)
        client.drop_head(f"head of {name}")


class Student:
    """A head on a server, and one batch of states to distil into."""

    def __init__(self, client, shape=(4, 7)):
        self.client = client
        self.local = calls.random_head(VOCAB, 24, torch.float32)
        self.head = client.put_head("student", **vars(self.local))
        self.hidden = calls.noise(*shape, 24, seed=2)

    def submit(self, states, **more):
        return self.client.submit(
            lossd.KL(), hidden=self.hidden, head=self.head, teacher_hidden=states, **more
        )

    def check(self, future, model, ids):
        actual = future.result()
        expected = oracle.evaluate(
            lossd.KL(),
            hidden=self.hidden,
            head=self.local,
            teacher_hidden=model.padded(ids),
            teacher_head=model.head,
        )
        bounds.assert_loss(actual.loss, expected.loss)
        bounds.assert_gradient(actual.grad_input, expected.grad_input, torch.float32)
        return actual

    def distil(self, teacher, model, ids):
        return self.check(self.submit(teacher(ids, prefetch=False)), model, ids)
