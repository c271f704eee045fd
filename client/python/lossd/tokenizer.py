"""Tells whether two models read token ids alike."""

from collections.abc import Mapping
from typing import Any

import xxhash

from lossd.errors import InvalidArgument, reading_arguments


@reading_arguments()
def tokenizer_fingerprint(tokenizer: Any) -> bytes:
    """16 bytes that stand for a vocabulary, as teacher.proto defines them.

    Takes anything with get_vocab(), a mapping from token to id, or such a fingerprint.
    """
    if isinstance(tokenizer, bytes) and len(tokenizer) == 16:
        return tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    vocab = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else tokenizer
    if not isinstance(vocab, Mapping):
        raise InvalidArgument(
            f"the tokenizer is of type {type(tokenizer).__name__}, but must have get_vocab(), map "
            "tokens to ids, or be a 16-byte fingerprint"
        )
    entries = sorted(
        (int(id_), token.encode() if isinstance(token, str) else bytes(memoryview(token)))
        for token, id_ in vocab.items()
    )
    return xxhash.xxh3_128_digest(
        b"".join(b"%d:%d:%b" % (id_, len(token), token) for id_, token in entries)
    )
