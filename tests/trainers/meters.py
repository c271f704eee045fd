"""A server whose metrics a test can read."""

import re
import urllib.request

from tests.e2e import harness


def read(url, name):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(url).read().decode()
    return float(re.search(rf"^lossd_{name} (\S+)$", page, re.M)[1])


class Server(harness.Server):
    def __init__(self, log_path, **flags):
        super().__init__(log_path, metrics_listen="127.0.0.1:0", **flags)

    def metric(self, name):
        return read(self.metrics_url(), name)
