"""A head's gradients on all the servers that its ranks use, from step to step."""

import hashlib
import re
import socket
import uuid
from concurrent import futures

import torch

from lossd._base.threads import spawn
from lossd.accumulator import HeadGradient
from lossd.client import Client
from lossd.errors import StepLost
from lossd.torch._ranks import Ranks
from lossd.torch._server_sum import Counts, ServerSum

# A sum that is not dropped expires, so neither a step nor Ctrl-C waits long for a frozen server.
_DROP_SECONDS = 0.5

# A Unix socket, or a loopback or unspecified host, perhaps after one of gRPC's schemes.
_ON_THIS_MACHINE = re.compile(
    r"unix(-abstract)?:|(dns:///|dns:|ipv[46]:)?(127\.|localhost:|0\.0\.0\.0:|\[::1?\]:)",
    re.IGNORECASE,
)


def _server_key(client: Client) -> str:
    """The same in ranks that use one server by one address. A local one is each machine's own."""
    server = client.server
    place = f"{socket.gethostname() if _ON_THIS_MACHINE.match(server) else ''}/{server}"
    return hashlib.sha256(place.encode()).hexdigest()[:16]


class ServerSums:
    """All ranks make it, and read it, together."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._name = ranks.gather(uuid.uuid4().hex)[0]
        self._step = 0
        self._sums: dict[str, ServerSum] = {}
        self._last_read: dict[str, Counts] = {}

    @property
    def is_empty(self) -> bool:
        return not any(each.accumulator.contributions for each in self._sums.values())

    def on(self, client: Client, dtype: torch.dtype) -> ServerSum:
        """This step's, which will be read in that dtype."""
        key = _server_key(client)
        accumulator = client.accumulator(f"{self._name}/{self._step}/{key}")
        return self._sums.setdefault(key, ServerSum(accumulator, dtype, self._last_read.get(key)))

    def read(self) -> tuple[list[HeadGradient], bool]:
        """This rank's share of the servers' sums, and whether any had to be sent again."""
        ranks, rank = self._ranks, self._ranks.own
        counts = ranks.gather({key: it.accumulator.contributions for key, it in self._sums.items()})
        self._last_read, parts, lost = {}, [], []

        def read() -> None:
            for key, each in self._sums.items():
                of_ranks = [of_rank.get(key, 0) for of_rank in counts]
                # The first rank that added to it reads it.
                if of_ranks[rank] and not any(of_ranks[:rank]):
                    self._last_read[key] = Counts(of_ranks[rank], sum(of_ranks))
                    try:
                        parts.append(each.read(self._last_read[key]))
                    except StepLost:
                        lost.append(key)

        def replay() -> None:
            own = (self._sums[key].accumulator for key in all_lost if counts[rank].get(key))
            parts.extend(accumulator.replay(torch.float32) for accumulator in own)

        ranks.together(read)
        all_lost = sorted(key for of_rank in ranks.gather(lost) for key in of_rank)
        # Each makes a sum of its own, since ranks may have other servers by now; and in turn, since
        # a server may have room for only one.
        for turn in range(ranks.count if all_lost else 0):
            ranks.together(replay if turn == rank else lambda: None)
        return parts, bool(all_lost)

    def end_step(self, was_read: bool) -> None:
        """Drops its sums. After a read, only the rank that has read one does."""
        sums, self._sums = self._sums, {}
        self._step += 1
        ending = []
        for key, each in sums.items():
            each.give_up_guess()
            each.accumulator.close()
            drops = not was_read or key in self._last_read
            ending.append(spawn(each.accumulator.discard if drops else each.accumulator.next_step))
        futures.wait(ending, _DROP_SECONDS)
