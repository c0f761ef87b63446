"""The recurrent mode: whether a recurrent module takes a batch as single steps, or as sequences."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal

_NAMES = {"recurrent": True, "sequential": False}
#: The states that a module writes over sequences: those after every step, after each run's last, or none.
Kept = Literal["all", "last", "none"]


class _Thread(threading.local):
    mode: bool | None = None
    kept: Kept = "last"


current = _Thread()


def recurrent_mode() -> bool | None:
    """This thread's mode: True for sequences, False for single steps, None outside ``set_recurrent_mode``."""
    return current.mode


class set_recurrent_mode:
    """A context, or a decorator, in which this thread's recurrent modules run over sequences or single steps.

    Losses and value estimators choose sequences by themselves, and collectors and ``rollout`` single steps.

    Args:
        mode: True or ``"recurrent"`` for sequences, False or ``"sequential"`` for single steps. With None,
            each module follows its ``default_recurrent_mode``.

    >>> with set_recurrent_mode(True):
    ...     recurrent_mode()
    True
    """

    def __init__(self, mode: bool | str | None = True) -> None:
        if isinstance(mode, str):
            if mode.lower() not in _NAMES:
                raise ValueError(f"The mode must be a bool, 'recurrent' or 'sequential', but got {mode!r}.")
            mode = _NAMES[mode.lower()]
        elif callable(mode):
            raise TypeError("As a decorator, it needs its parentheses: @set_recurrent_mode().")
        self.mode = None if mode is None else bool(mode)
        self._outer: tuple[bool | None, ...] = ()

    def __enter__(self) -> None:
        self._outer += (current.mode,)
        current.mode = self.mode

    def __exit__(self, *exception: object) -> None:
        current.mode, self._outer = self._outer[-1], self._outer[:-1]

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return function(*args, **kwargs)

        return wrapper

    def clone(self) -> set_recurrent_mode:
        """Another context of the same mode."""
        return type(self)(self.mode)


class keeping_states:
    """While it is entered, modules that run over sequences write the states ``kept``."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept

    def __enter__(self) -> None:
        self._outer, current.kept = current.kept, self._kept

    def __exit__(self, *exception: object) -> None:
        current.kept = self._outer


@set_recurrent_mode(True)
def require_mode_followed(modules: Iterable[Any]) -> None:
    """Refuse another library's recurrent module, if it would stay at single steps in this recurrent mode."""
    for module in modules:
        if getattr(module, "recurrent_mode", None) is False:
            raise TypeError(
                f"{type(module).__module__}.{type(module).__name__} does not follow rlrs's recurrent mode, "
                "so it would take each row as a single step, and learn no memory. Use LSTMModule or "
                "GRUModule from rlrs.modules, which load the same weights."
            )
