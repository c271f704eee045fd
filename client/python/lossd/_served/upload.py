"""A head's arrays, as the C++ client uploads them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lossd import _core
from lossd._base.arrays import Array, adopted, float_dtype, kind_of, to_host
from lossd._base.checks import check_head
from lossd._base.transfers import Digest
from lossd.head import BorrowedHead, Head, Norm, norm_to_proto
from lossd.v1 import head_pb2


class Options(NamedTuple):
    """With its weight's digest, all that decides a head's version but a norm and a base."""

    shape: tuple[int, ...]
    dtype: str
    bias: bytes | None
    """In float32."""
    logit_scale: float
    softcap: float | None


def describe(head: BorrowedHead, dtype: object) -> tuple[Array, Options]:
    """Its weight, cast to `dtype` if one is given, and the rest."""
    weight, bias = adopted(head.weight), None
    if head.bias is not None:
        # FSDP2 frees what it has gathered by resizing the storage, which a numpy view would forbid.
        bias = to_host(kind_of(head.bias).copy(adopted(head.bias)))
    check_head(weight, bias)
    name = float_dtype("the weight", dtype or weight.dtype)
    return adopted(weight, name), Options(
        tuple(weight.shape),
        name,
        None if bias is None else bias.astype(np.float32).tobytes(),
        float(head.logit_scale),
        None if head.softcap is None else float(head.softcap),
    )


def put(
    client: _core.Client,
    name: str,
    weight: _core.HostTensor,
    options: Options,
    digest: Digest | None,
    *,
    norm: Norm | None = None,
    keep: bool = False,
    progress: Callable[[int], object] | None = None,
    base: Head | None = None,
) -> _core.Head:
    spec = head_pb2.HeadSpec(
        ref=head_pb2.HeadRef(name=name),
        has_bias=options.bias is not None,
        logit_scale=options.logit_scale,
        softcap=options.softcap,
    )
    header = head_pb2.PutHeadHeader(spec=spec, keep=bool(keep))
    if norm is not None:
        header.MergeFrom(norm_to_proto(norm, options.shape[1] + (base.info.hidden if base else 0)))
    return client.put_head(
        header.SerializeToString(),
        weight,
        options.bias or b"",
        digest,
        progress,
        None if base is None else base.native,
    )
