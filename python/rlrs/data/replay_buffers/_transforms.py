"""The transforms of a buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

__all__ = ["DRAWN", "Transforms"]

Transform = Callable[[Any], Any]

#: True while a transform has rows that a sampler chose, whose order is therefore not the caller's.
DRAWN = ContextVar("drawn", default=False)


def _of_drawn(transform: Transform, rows: Any) -> Any:
    token = DRAWN.set(True)
    try:
        return transform(rows)
    finally:
        DRAWN.reset(token)


class Transforms:
    """Callables applied in order to what is read. Any ``inv`` is applied, in reverse, to what is written.

    Modules are put in evaluation mode.
    """

    def __init__(self) -> None:
        self._items: list[tuple[Transform, bool]] = []
        #: For a sampler's batches. Rows that were indexed go through ``__call__``.
        self.on_read: list[Transform] = []
        self.on_write: list[Transform] = []

    def insert(self, index: int, transform: Transform, invert: bool) -> None:
        if not callable(transform):
            raise TypeError(f"A transform must be callable, but got {transform!r}.")
        if isinstance(transform, nn.Module):
            transform.eval()
        self._items.insert(index, (transform, invert))
        pairs = self._pairs()
        self.on_read = [functools.partial(_of_drawn, read) for read, _ in pairs if read is not None]
        self.on_write = [write for _, write in reversed(pairs) if write is not None]

    def _pairs(self) -> list[tuple[Any, Any]]:
        """What each does on reading and on writing."""
        return [
            (getattr(t, "inv", None), t) if flipped else (t, getattr(t, "inv", None))
            for t, flipped in self._items
        ]

    def __call__(self, rows: Any) -> Any:
        for read, _ in self._pairs():
            rows = rows if read is None else read(rows)
        return rows

    def inv(self, rows: Any) -> Any:
        for transform in self.on_write:
            rows = transform(rows)
        return rows

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Transform:
        return self._items[index][0]

    def state_dict(self) -> dict[str, Any]:
        stateful = ((str(at), t) for at, (t, _) in enumerate(self._items) if hasattr(t, "state_dict"))
        return {at: state for at, transform in stateful if (state := transform.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for at, (transform, _) in enumerate(self._items):
            if str(at) in state and hasattr(transform, "load_state_dict"):
                transform.load_state_dict(state[str(at)])
