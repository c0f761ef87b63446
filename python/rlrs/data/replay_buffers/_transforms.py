"""The transforms of a buffer."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

Transform = Callable[[Any], Any]


class Order(NamedTuple):
    rows: int
    #: The rows in each run that is in the table's order. None if there is no order.
    runs: list[int] | None


#: What one of our samplers drew, while a transform has it.
DRAWN: ContextVar[Order | None] = ContextVar("drawn", default=None)


class Transforms:
    """Callables applied in order to what is read. Any ``inv`` is applied, in reverse, to what is written.

    Modules are put in evaluation mode, but for a bare network with weights, which a loss may be training.
    """

    def __init__(self) -> None:
        self._items: list[tuple[Transform, bool]] = []
        self.on_read: list[Transform] = []
        self.on_write: list[Transform] = []

    def insert(self, index: int, transform: Transform, invert: bool) -> None:
        if not callable(transform):
            raise TypeError(f"A transform must be callable, but got {transform!r}.")
        if isinstance(transform, nn.Module) and (
            hasattr(transform, "inv") or not any(each.requires_grad for each in transform.parameters())
        ):
            transform.eval()
        self._items.insert(index, (transform, invert))
        pairs = [
            (getattr(t, "inv", None), t) if flipped else (t, getattr(t, "inv", None))
            for t, flipped in self._items
        ]
        self.on_read = [read for read, _ in pairs if read is not None]
        self.on_write = [write for _, write in reversed(pairs) if write is not None]

    def __call__(self, rows: Any) -> Any:
        for transform in self.on_read:
            rows = transform(rows)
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
