"""Logs in which nobody's text can start a line of its own, or steer a terminal."""

import logging


def one_line(text: str) -> str:
    """With line breaks and control characters escaped, since names may hold anything."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = one_line(record.getMessage()), ()
    return True


def logger(name: str) -> logging.Logger:
    """logging.getLogger, with each message on one line whatever the program's handlers are."""
    found = logging.getLogger(name)
    found.addFilter(_escape)
    return found
