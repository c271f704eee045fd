"""The client of lossd: the last layer of a language model, as a service."""

from lossd.accumulator import Accumulator, HeadGradient
from lossd.client import Client
from lossd.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    StepLost,
    Unavailable,
)
from lossd.head import Head, HeadInfo
from lossd.local import local_server
from lossd.objectives import (
    CPO,
    DPO,
    GRPO,
    JSD,
    KL,
    KTO,
    ORPO,
    TVD,
    Cosine,
    CrossEntropy,
    Denominators,
    LogProbs,
    Objective,
    SimPO,
)
from lossd.operation import OpenCall
from lossd.result import Result

__all__ = [
    "CPO",
    "DPO",
    "GRPO",
    "JSD",
    "KL",
    "KTO",
    "ORPO",
    "TVD",
    "Accumulator",
    "Client",
    "Cosine",
    "CrossEntropy",
    "DeadlineExceeded",
    "Denominators",
    "Error",
    "FailedPrecondition",
    "Head",
    "HeadGradient",
    "HeadInfo",
    "InvalidArgument",
    "LogProbs",
    "NotFound",
    "Objective",
    "OpenCall",
    "ResourceExhausted",
    "Result",
    "SimPO",
    "StepLost",
    "Unavailable",
    "local_server",
]
