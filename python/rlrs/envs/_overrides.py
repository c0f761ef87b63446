"""Whether an object still has the methods that a fast path stands for."""

from __future__ import annotations

from typing import Any, ClassVar


def overrides(instance: Any, base: type, name: str) -> bool:
    """Whether ``instance`` has another method of this name than ``base`` has."""
    return name in vars(instance) or getattr(type(instance), name) is not getattr(base, name)


class MayTakeArrays:
    """Lets a class say, with ``class Name(Base, arrays=True)``, that it can be stepped on frames of arrays.

    That is said of the ``_HOOKS`` that the class has. Whatever replaces one, in a subclass or on an instance,
    expects to be called, and with tensors.
    """

    _HOOKS: ClassVar[tuple[str, ...]]
    _array_hooks: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, arrays: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if arrays:
            cls._array_hooks = {name: getattr(cls, name) for name in cls._HOOKS}

    def _has_array_hooks(self) -> bool:
        return bool(self._array_hooks) and all(
            name not in vars(self) and getattr(type(self), name) is hook
            for name, hook in self._array_hooks.items()
        )
