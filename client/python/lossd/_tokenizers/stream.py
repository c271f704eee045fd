"""The form in which text and special tokens are searched and compared.

A stream is a str with one character for each byte of the text, below U+0100, and one symbol above
those for each special token. Text that spells a special token therefore never equals that token.
"""

import re

DUMMY = "\u0100"
"""The space that a tokenizer puts before a text, and that is no part of the text."""
UNREAD_STOP = "\u0101"
"""A place where the teacher is asked whether it would stop, but then reads no stop token."""
NO_TEXT = "\u0102"
"""An id that the tokenizer does not have, such as a padding row of the head."""
_FIRST_SPECIAL = 0x103

SYMBOLS = re.compile(f"([^\x00-\xff{DUMMY}])")
"""Splits a stream into texts, at the even places, and the symbols between them."""
BLANKS = " \t\r\n"


def of_text(text: str) -> str:
    return text if text.isascii() else text.encode(errors="surrogatepass").decode("latin-1")


def of_special(token: int) -> str:
    return chr(_FIRST_SPECIAL + token)


def special_of(symbol: str) -> int:
    """The token's id, which is negative for a byte and for the symbols above."""
    return ord(symbol) - _FIRST_SPECIAL
