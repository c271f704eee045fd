"""One tokenizer of a pair, loaded and checked."""

import os
from typing import Any

from lossd._tokenizers.encoder import Encoder
from lossd._tokenizers.template import Template
from lossd._tokenizers.vocabulary import Vocabulary
from lossd.errors import InvalidArgument


def loaded(role: str, given: Any) -> tuple[Any, str | None]:
    """The tokenizer and its chat template, from a tokenizer, a processor, a name or a folder."""
    if isinstance(given, str | os.PathLike):
        from transformers import AutoTokenizer

        try:
            given = AutoTokenizer.from_pretrained(os.fspath(given))
        except (OSError, ValueError) as error:
            raise InvalidArgument(
                f"the {role}'s tokenizer {os.fspath(given)!r} cannot be loaded: {error}"
            ) from error
    tokenizer = given if hasattr(given, "backend_tokenizer") else getattr(given, "tokenizer", given)
    source = getattr(given, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    return tokenizer, source.get("default") if isinstance(source, dict) else source


class Side:
    def __init__(self, role: str, tokenizer: Any, template: str | None) -> None:
        name = getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InvalidArgument(
                f"the {role}'s tokenizer, {name}, cannot give back its text's bytes: it is not a "
                "transformers tokenizer that is backed by the tokenizers library"
            )
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, template)
        self.vocabulary = Vocabulary(tokenizer, self.template.turn_end)
        self.encoder = Encoder(tokenizer, self.vocabulary)
        if fault := self.encoder.fault():
            raise InvalidArgument(
                f"the {role}'s tokenizer, {name}, cannot give back its text's bytes: {fault}; use "
                "byte-level BPE, or SentencePiece with byte fallback"
            )

    def reads_as(self, other: "Side") -> bool:
        """Whether it would give the other's text and chats the other's ids."""
        templates = {self.template.source, other.template.source} - {None}
        return (
            len(templates) < 2
            and self.vocabulary.ids == other.vocabulary.ids
            and self.encoder.prefix == other.encoder.prefix
            and self.encoder.steps == other.encoder.steps
            and self._model() == other._model()
        )

    def _model(self) -> bytes:
        """The merges or the scores."""
        state: bytes = self.tokenizer.backend_tokenizer.model.__getstate__()
        return state
