"""The native module, which is loaded when first used: a client of a server needs none."""

import importlib
from typing import TYPE_CHECKING, Any

from lossd.errors import FailedPrecondition

__all__ = ["core"]


class _Core:
    def __getattr__(self, name: str) -> Any:
        try:
            module = importlib.import_module("lossd._core")
        except ModuleNotFoundError as error:
            if error.name != "lossd._core":
                raise
            raise FailedPrecondition(
                "this lossd has no engine, which is built only on Linux; name a server with "
                "client= or $LOSSD_ADDRESS"
            ) from None
        setattr(self, name, value := getattr(module, name))
        return value


if TYPE_CHECKING:
    from lossd import _core as core
else:
    core = _Core()
