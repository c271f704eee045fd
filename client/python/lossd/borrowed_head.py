"""A head that stays the caller's arrays."""

from dataclasses import dataclass

from lossd._arrays import Array

Settings = tuple[tuple[str, object], ...]


@dataclass(frozen=True, eq=False)
class BorrowedHead:
    """From Engine.put_head. A call reads its arrays as they are then."""

    weight: Array
    bias: Array | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    norm: Array | None = None
    """[2, hidden] in float32: a final norm's weight and bias."""
    norm_settings: Settings = ()

    def __enter__(self) -> "BorrowedHead":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def release(self) -> None:
        """Does nothing, so that a program for a server's head runs with this one."""

    def arrays(self, prefix: str = "") -> dict[str, Array]:
        named = {"weight": self.weight, "bias": self.bias, "norm": self.norm}
        return {prefix + name: array for name, array in named.items() if array is not None}

    def settings(self, prefix: str = "") -> dict[str, object]:
        """What the engine must know of it besides."""
        softcap = None if self.softcap is None else float(self.softcap)
        own = (("logit_scale", float(self.logit_scale)), ("softcap", softcap), *self.norm_settings)
        return {prefix + name: value for name, value in own}
