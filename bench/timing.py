"""How everything is timed: the median of back-to-back runs, once the clocks have settled."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Bench:
    """The settings of one run."""

    device: torch.device
    folder: Path
    seconds: float
    peers: bool
    kernels: bool = False
    """Whether to list where the GPU's time goes."""

    def median_ms(
        self, work: Callable[[], object], prepare: Callable[[], object] = lambda: None
    ) -> float:
        """Times `work`, each time after an untimed `prepare`."""

        def once() -> float:
            prepare()
            start = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1000

        once()  # Compiles.
        times: list[float] = []
        for period, least in ((self.seconds / 2, 0), (self.seconds, 3)):
            times, end = [], time.perf_counter() + period
            while time.perf_counter() < end or len(times) < least:
                times.append(once())
        return statistics.median(times)

    def run_program(self, program: str, **flags: object) -> dict[str, Any]:
        """Runs one of the C++ benchmarks, which times in the same way."""
        flags = {"seconds": self.seconds, **flags}
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        figures: dict[str, Any] = json.loads(output)
        return figures
