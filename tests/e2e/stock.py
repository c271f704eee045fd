"""A stock gRPC client of every RPC, and a teacher that a test feeds through it by hand."""

import contextlib
import queue
import urllib.request

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

from tests.faults.raw import SERVICE, connect


class Stock(contextlib.AbstractContextManager):
    """Requests are dictionaries of fields. Every RPC gives an iterator of responses."""

    def __init__(self, server, token=None):
        self._channel = connect(server.address)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def stream(self, name, requests):
        method = SERVICE.methods_by_name[name]
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        rpc = self._channel.stream_stream(
            f"/{SERVICE.full_name}/{name}",
            lambda fields: request(**fields).SerializeToString(),
            response.FromString,
        )
        return rpc(iter(requests), timeout=60, metadata=self._metadata)

    def ask(self, name, /, **fields):
        return self.stream(name, [fields])

    def reserved(self, use):
        return next(self.ask("GetServerInfo")).reserved_bytes[use]

    def put_head(self, name, weight, bias=None, norm=None, **options):
        """`norm` is the [2, hidden] weight and bias of a layer norm. Returns the head's ref."""
        ref = {"name": name, "version": bytes(16)}
        spec = {"ref": ref, "weight": spec_of(weight), "has_bias": bias is not None} | options
        header = {"spec": spec}
        if norm is not None:
            spec["norm"] = {"kind": "NORM_KIND_LAYER", "eps": 1e-5}
            header |= {"norm_weight": norm[0].tobytes(), "norm_bias": norm[1].tobytes()}
        rest = {"weight": weight.tobytes(), "bias": b"" if bias is None else bias.tobytes()}
        assert next(self.stream("PutHead", [{"header": header}, rest])).complete
        return ref

    def compute(self, header, **inputs):
        """Declares and sends the inputs. Returns all the responses."""
        inputs = {f"INPUT_{name.upper()}": array for name, array in inputs.items()}
        specs = [{"input": name, "tensor": spec_of(array)} for name, array in inputs.items()]
        pieces = [{"piece": {"input": name, "data": a.tobytes()}} for name, a in inputs.items()]
        return list(self.stream("Compute", [{"header": header | {"inputs": specs}}, *pieces]))

    def __exit__(self, *exception):
        self._channel.close()


def spec_of(array):
    return {"dtype": f"D_TYPE_{array.dtype.name.upper()}", "shape": array.shape}


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def refusal(responses):
    """The status and the message with which a stream fails."""
    with pytest.raises(grpc.RpcError) as failure:
        list(responses() if callable(responses) else responses)
    return failure.value.code(), failure.value.details()


def metrics(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.metrics_url(), timeout=30) as page:
        lines = page.read().decode().splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


class Teacher:
    """A random head, and a worker that does nothing until it is told to."""

    def __init__(self, stock, name, vocab=131, width=32, dtype=np.float32, **head):
        self.name = name
        self.weight = noise(vocab, width, seed=1, dtype=dtype) / 4
        ref = stock.put_head(name, self.weight, **head)
        self._outbox = queue.SimpleQueue()
        self._outbox.put({"spec": {"name": name, "version": bytes(16), "head": ref}})
        self._stream = stock.stream("Teach", iter(self._outbox.get, None))
        self._stream.add_done_callback(lambda _: self._outbox.put(None))
        assert next(self._stream).HasField("registered")

    def states(self, ids):
        return noise(len(ids), self.weight.shape[1], seed=ids, dtype=self.weight.dtype)

    def tokens(self, *sequences):
        return {
            "teachers": [{"name": self.name}],
            "sequences": [{"token_ids": ids} for ids in sequences],
        }

    def pull(self):
        """Waits for work."""
        self._outbox.put({"pull": {"max_tokens": 1 << 18}})
        return [list(sequence.token_ids) for sequence in next(self._stream).work.sequences]

    def answer(self, *sequences):
        for ids in sequences:
            self._outbox.put({"states": {"token_ids": ids, "data": self.states(ids).tobytes()}})

    def fail(self, ids, reason):
        self._outbox.put({"failure": {"token_ids": ids, "reason": reason}})

    def leave(self):
        """Returns once the server has all that was sent."""
        self._outbox.put(None)
        list(self._stream)
