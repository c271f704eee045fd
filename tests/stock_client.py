"""grpcio beside a lossd.Client, for what that client would never send."""

from pathlib import Path

import grpc
import numpy as np
import torch

import lossd
from lossd._base.checks import INTEGERS
from lossd.v1 import compute_pb2
from lossd.v1.tensor_pb2 import D_TYPE_INT64


class _Bearer(grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_stream_stream(self, proceed, details, requests):
        return proceed(details._replace(metadata=self._metadata), requests)


def channel_of(client):
    """To the client's server, with its credentials as they are now."""
    given, options = client.credentials, [("grpc.enable_http_proxy", 0)]
    options += [("grpc.use_local_subchannel_pool", 1)]
    if given.tls:
        files = (given.ca_file, given.key_file, given.cert_file)
        tls = grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        channel = grpc.secure_channel(client.server, tls, options)
    else:
        channel = grpc.insecure_channel(client.server, options)
    token = Path(given.token_file).read_text().strip() if given.token_file else given.token
    return grpc.intercept_channel(channel, _Bearer(token)) if token else channel


def _spec(tensor):
    return {
        "dtype": f"D_TYPE_{str(tensor.dtype).removeprefix('torch.').upper()}",
        "shape": tensor.shape,
    }


class EveryRow:
    """Has a client's put_head and compute, and leaves the ignored rows to the server."""

    def __init__(self, client):
        self.put_head = client.put_head
        self._call = channel_of(client).stream_stream(
            "/lossd.v1.LossService/Compute",
            compute_pb2.ComputeRequest.SerializeToString,
            compute_pb2.ComputeResponse.FromString,
        )

    def compute(self, objective, **keywords):
        request = lossd.Request(objective, **keywords)
        head, shape = request.head.info, request.hidden.shape
        inputs = {
            name: torch.as_tensor(it)
            .flatten()
            .to(torch.int64 if name in INTEGERS else torch.float32)
            for name, it in request.inputs().items()
        }
        for name in {"hidden", "teacher_hidden"} & keywords.keys():
            inputs[name] = keywords[name].flatten(0, -2)
        if objective.on_sequences:
            inputs.setdefault("sequence_offsets", torch.arange(shape[0] + 1) * shape[1])
        inputs = {f"INPUT_{name.upper()}": tensor for name, tensor in inputs.items()}
        shapes = {"grad_input": shape, "grad_weight": (head.vocab, head.hidden)}
        shapes |= {"grad_bias": (head.vocab,)} if head.has_bias else {}
        header = {
            "objective": objective.to_proto(),
            "head": head.ref(),
            "teacher_head": request.teacher_head and request.teacher_head.info.ref(),
            "upstream_scale": request.upstream_scale,
            "inputs": [{"input": name, "tensor": _spec(it)} for name, it in inputs.items()],
            "outputs": [{"output": f"OUTPUT_{name.upper()}"} for name in shapes],
        }
        pieces = (
            {"piece": {"input": name, "data": it.contiguous().view(torch.uint8).numpy().tobytes()}}
            for name, it in inputs.items()
        )
        messages = (compute_pb2.ComputeRequest(**it) for it in ({"header": header}, *pieces))
        try:
            return _result(
                list(self._call(messages, timeout=60)), shapes, getattr(torch, head.dtype)
            )
        except grpc.RpcError as error:
            raise lossd.errors.of_status(error.code().name, error.details(), False) from None


def _result(responses, shapes, dtype):
    def joined(parts, dtype):
        return torch.frombuffer(bytearray(b"".join(part.data for part in parts)), dtype=dtype)

    gradients = dict.fromkeys(("grad_input", "grad_weight", "grad_bias"))
    for name, shape in shapes.items():
        output = compute_pb2.Output.Value(f"OUTPUT_{name.upper()}")
        pieces = [it.piece for it in responses if it.piece.output == output]
        gradients[name] = joined(pieces, dtype).view(shape)
    series = {"per_row": {}, "per_sequence": {}}
    for part in (it.series for it in responses if it.HasField("series")):
        values = joined([part], torch.int64 if part.dtype == D_TYPE_INT64 else torch.float32)
        if part.per_sequence:
            series["per_sequence"][part.name] = values
        else:
            series["per_row"][part.name] = values.view(shapes["grad_input"][:-1])
    (summary,) = (it.summary for it in responses if it.HasField("summary"))
    metrics = {name: (it.sum, it.count) for name, it in sorted(summary.metrics.items())}
    return lossd.Result(
        torch.tensor(summary.loss),
        **gradients,
        **series,
        timings={},
        metric_names=tuple(metrics),
        sums=np.array([(summary.loss, summary.live_rows), *metrics.values()]),
    )
