"""A rendezvous for the ranks of the example job."""

import socket

import torch.distributed


class Rendezvous:
    """Rank 0 would hold it on every address of this machine, so the test holds it."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._store = torch.distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.variables = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        self.variables["TORCHELASTIC_USE_AGENT_STORE"] = True
