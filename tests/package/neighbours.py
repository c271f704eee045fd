"""usage: neighbours.py PLAIN_ADDRESS TLS_ADDRESS CA_FILE NAME...

Loads each NAME in turn, and then has every package do real work. A path is a library, which is
loaded for all to bind to, as every module is after the name RTLD_GLOBAL.
"""

import ctypes
import importlib
import os
import sys
from pathlib import Path


def load(names):
    for name in names:
        if name == "RTLD_GLOBAL":
            sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        elif name.startswith("/"):
            ctypes.CDLL(name, os.RTLD_GLOBAL)
        else:
            importlib.import_module(name)


def use_the_frameworks():
    import jax.numpy
    import torch

    assert (torch.ones(512, 512) @ torch.ones(512, 512)).sum() == 512**3
    assert jax.numpy.ones(3).sum() == 3


def call_both_ways(plain, secure, ca_file):
    import grpc
    import numpy as np

    import lossd
    from lossd.v1.head_pb2 import ListHeadsResponse

    def check_a_loss(route, head):
        hidden, labels = np.ones((3, 8), np.float32), np.arange(3)
        out = route.compute(lossd.CrossEntropy(), hidden=hidden, head=head, labels=labels)
        assert abs(out.loss - np.log(50)) < 1e-5

    weight, name = np.ones((50, 8), np.float32), f"of-{os.getpid()}"
    trust = grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    direct = [("grpc.enable_http_proxy", 0)]
    for address, credentials, stock in [
        (plain, lossd.Credentials(), grpc.insecure_channel(plain, direct)),
        (secure, lossd.Credentials(ca_file=ca_file), grpc.secure_channel(secure, trust, direct)),
    ]:
        with stock, lossd.Client(address, credentials=credentials) as client:
            head = client.put_head(name, weight)
            reply = stock.unary_unary("/lossd.v1.LossService/ListHeads")(b"", timeout=60)
            assert name in [spec.ref.name for spec in ListHeadsResponse.FromString(reply).heads]
            check_a_loss(client, head)
    engine = lossd.Engine()
    check_a_loss(engine, engine.put_head(name, weight))


if __name__ == "__main__":
    load(sys.argv[4:])
    if "torch" in sys.argv:
        use_the_frameworks()
    call_both_ways(*sys.argv[1:4])
