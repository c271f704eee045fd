"""The last layer of a language model: in this process, or as a service."""

from lossd import distribution
from lossd._served.call import OpenCall
from lossd._version import __version__
from lossd.accumulator import Accumulator, HeadGradient
from lossd.alignment import Alignment
from lossd.client import Client, replicas
from lossd.credentials import Credentials
from lossd.engine import Engine
from lossd.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    StepLost,
    Unauthenticated,
    Unavailable,
)
from lossd.head import BorrowedHead, Head, HeadInfo, Norm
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
from lossd.request import Request
from lossd.result import Result
from lossd.teacher import Teacher, TeacherInfo, TeacherStates, tokenizer_fingerprint
from lossd.tokenizers import TokenizerPair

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
    "Alignment",
    "BorrowedHead",
    "Client",
    "Cosine",
    "Credentials",
    "CrossEntropy",
    "DeadlineExceeded",
    "Denominators",
    "Engine",
    "Error",
    "FailedPrecondition",
    "Head",
    "HeadGradient",
    "HeadInfo",
    "InvalidArgument",
    "LogProbs",
    "Norm",
    "NotFound",
    "Objective",
    "OpenCall",
    "PermissionDenied",
    "Request",
    "ResourceExhausted",
    "Result",
    "SimPO",
    "StepLost",
    "Teacher",
    "TeacherInfo",
    "TeacherStates",
    "TokenizerPair",
    "Unauthenticated",
    "Unavailable",
    "__version__",
    "distribution",
    "local_server",
    "replicas",
    "tokenizer_fingerprint",
]
