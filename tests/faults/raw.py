"""RPCs made by hand, which a test can stop at any message."""

import queue
import re
import signal
import urllib.request

import grpc
from google.protobuf.message_factory import GetMessageClass

from lossd.v1 import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["LossService"]
GARBAGE = b"\xff\xff\xff"
PATIENCE = 60


def connect(address):
    """A connection of its own, whose small window soon stops a server that it does not read."""
    options = {"use_local_subchannel_pool": 1, "http2.bdp_probe": 0, "enable_http_proxy": 0}
    return grpc.insecure_channel(address, [(f"grpc.{k}", v) for k, v in options.items()])


class Stream:
    """Any RPC; on the wire all are streams. A request is a dict of its fields, or bytes."""

    def __init__(self, channel, method, *requests, timeout=PATIENCE):
        described = SERVICE.methods_by_name[method]
        self.streams_requests = described.client_streaming
        self.responses = []
        self._request = GetMessageClass(described.input_type)
        self._outbox = queue.SimpleQueue()
        self.send(*requests)
        if not self.streams_requests:
            self.close()
        self._call = channel.stream_stream(
            f"/{SERVICE.full_name}/{method}",
            response_deserializer=GetMessageClass(described.output_type).FromString,
        )(iter(self._outbox.get, None), timeout=timeout)
        self._call.add_callback(self.close)

    def send(self, *requests):
        for request in requests:
            encoded = isinstance(request, bytes)
            self._outbox.put(request if encoded else self._request(**request).SerializeToString())

    def close(self):
        self._outbox.put(None)

    def cancel(self):
        self._call.cancel()
        self.close()

    def ended(self):
        return not self._call.is_active()

    def read(self, kind=None):
        """The next response, or the next of that kind."""
        for response in self._call:
            self.responses.append(response)
            if kind is None or response.HasField(kind):
                return getattr(response, kind) if kind else response
        raise AssertionError(f"the stream ended without its {kind or 'response'}")

    def finish(self, *requests):
        """Sends the last requests, and returns all the responses that there have been."""
        self.send(*requests)
        self.close()
        self.responses.extend(self._call)
        return self.responses

    def failure(self):
        """Reads to the end, which must be an error."""
        try:
            self.responses.extend(self._call)
        except grpc.RpcError as error:
            return error
        raise AssertionError("the stream ended with OK")


def ask(channel, method, **fields):
    (response,) = Stream(channel, method, fields).finish()
    return response


def reserved(channel):
    return dict(ask(channel, "GetServerInfo").reserved_bytes)


def metric(server, name):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.metrics_url(), timeout=PATIENCE) as page:
        return float(re.search(rf"^lossd_{name} (\S+)$", page.read().decode(), re.MULTILINE)[1])


def check_clean_exit(server):
    """At exit every budget checks that it is empty, and a sanitizer's build that nothing leaked."""
    status = server.process.wait(PATIENCE)
    log = server.log_path.read_text()
    assert status == 0 and "never returned" not in log, log[-4000:]


def stop(server):
    """With a long grace period this also shows that no stream or accumulator is left."""
    server.process.send_signal(signal.SIGTERM)
    check_clean_exit(server)
