"""What a chat template writes around its messages."""

import datetime
import functools
import re
from typing import Any

_MESSAGE = re.compile("\ue000([0-9]+)\ue001")
# A template that tells the date would otherwise give other tokens each day.
_TODAY = datetime.datetime(2025, 1, 1)
_CLOCK = "{% macro strftime_now(format) %}\ue002{{ format }}\ue003{% endmacro %}"
_DATE = re.compile("\ue002(.*?)\ue003")


class Template:
    """Renders chats whose messages are placeholders. Thread-safe."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self.source = tokenizer, source
        self.frames = functools.lru_cache(256)(self._frames)

    def _frames(
        self, roles: tuple[str, ...], prompts: bool = False, date: str | None = None
    ) -> list[str] | None:
        """The texts before, between and after messages of these roles.

        With `prompts` the last has the generation prompt, and `date` stands for any date. None if
        the template refuses the roles, or does not write each message once and in order.
        """
        contents = [f"\ue000{number}\ue001" for number in range(len(roles))]
        text = self._render(roles, contents, prompts)
        pieces = _MESSAGE.split(_DATE.sub(lambda found: date or _TODAY.strftime(found[1]), text))
        return pieces[::2] if pieces[1::2] == list(map(str, range(len(roles)))) else None

    @functools.cached_property
    def turn_end(self) -> str:
        """What follows an assistant's message."""
        frames = self.frames(("user", "assistant"))
        return frames[-1] if frames else ""

    @functools.cached_property
    def trims(self) -> bool:
        """Whether it removes the white space around a user's message."""
        return "\t\ue000\t" not in self._render(("user",), ["\t\ue000\t"], False)

    def _render(self, roles: tuple[str, ...], contents: list[str], prompts: bool) -> str:
        if self.source is None:
            return ""
        from jinja2 import TemplateError

        # Some processors' templates take only lists of parts.
        for given in (contents, [[{"type": "text", "text": it}] for it in contents]):
            try:
                text: str = self._tokenizer.apply_chat_template(
                    [{"role": role, "content": it} for role, it in zip(roles, given, strict=True)],
                    chat_template=_CLOCK + self.source,
                    tokenize=False,
                    add_generation_prompt=prompts,
                )
            except (TemplateError, TypeError, ValueError, LookupError):
                continue
            if "\ue000" in text:
                return text
        return ""
