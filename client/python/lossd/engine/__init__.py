"""The engine, in the caller's process."""

from lossd.engine._engine import Engine

__all__ = ["Engine"]
