"""Writers. Every table is written round-robin by the engine, so these only name that choice."""

from __future__ import annotations

__all__ = ["RoundRobinWriter", "TensorDictRoundRobinWriter"]


class RoundRobinWriter:
    """Overwrites the oldest row. Generations are always tracked."""

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        pass

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """The same, under the name that TensorDict buffers use."""
