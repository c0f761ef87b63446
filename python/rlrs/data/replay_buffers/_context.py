"""Calls to and from a user's code. What their signatures have no room for travels in a context variable."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import torch

from rlrs.data.replay_buffers._indexing import as_numbers

#: As a generation: whichever row is in the slot.
ANY_ROW = -(2**63)
#: The slots and generations of the update that a buffer is handing to a method of the user's.
UPDATE: ContextVar[tuple[Any, Any]] = ContextVar("update", default=(None, None))
#: A load makes all its checks, and changes nothing.
ONLY_CHECKING = ContextVar("only_checking", default=False)
#: While an ensemble draws, where its members take their seeds from.
LENT_SEEDS: ContextVar[Callable[[], int] | None] = ContextVar("lent_seeds", default=None)
#: Collects the extension's ``Choice`` of each ``super().sample`` that a sampler of the user's calls.
CHOICES: ContextVar[list[Any] | None] = ContextVar("choices", default=None)


class holding:
    """In this block, ``variable`` has ``value``."""

    def __init__(self, variable: ContextVar[Any], value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> Any:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)


@torch.compiler.disable
def eagerly(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a buffer's method from compiled code, which breaks its graph there."""
    return method(*args, **kwargs)


def overrides(part: Any, base: type, *names: str) -> bool:
    """Whether the class of ``part`` has its own version of one of these members of ``base``."""
    return type(part) is not base and attrgetter(*names)(type(part)) != attrgetter(*names)(base)


def pending_generations(index: Any) -> torch.Tensor | None:
    """Those of the rows that the update under way means, whatever a subclass has done to its slots."""
    slots, generations = UPDATE.get()
    if generations is None:
        return None
    slots, generations = (torch.as_tensor(as_numbers(each)).cpu().flatten() for each in (slots, generations))
    wanted = torch.as_tensor(index).flatten().tolist()
    if slots.tolist() == wanted:
        return generations
    # Of two rows that had one slot, the older decides. Padding has a negative generation.
    pairs = sorted(
        zip(slots.tolist(), generations.tolist(), strict=True), key=lambda pair: (pair[1] >= 0, -pair[1])
    )
    known = dict(pairs)
    return torch.tensor([known.get(slot, ANY_ROW) for slot in wanted], dtype=torch.int64)
