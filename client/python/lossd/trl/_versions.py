"""Refuses a TRL that lossd has not been tested with, since the trainers rest on its internals."""

import trl

TESTED = ("1.20", "1.21")

if ".".join(trl.__version__.split(".")[:2]) not in TESTED:
    raise ImportError(
        f"lossd.trl works with TRL {' and '.join(TESTED)}, but this is {trl.__version__}; install "
        "one of those, or use lossd.transformers.apply with transformers' own Trainer"
    )
