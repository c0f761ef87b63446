"""The base of the modules that keep their coefficients in buffers."""

from __future__ import annotations

from numbers import Real
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlrs import _torch


class ScheduledModule(TensorDictModuleBase):
    """A number that is assigned to a buffer is written in place, so captured and compiled code follow it."""

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may set attributes before it calls __init__, which sets ``training``.
        is_number = isinstance(value, Real) and "training" in self.__dict__
        buffer = _torch.buffers_of(self).get(name) if is_number else None
        if buffer is not None:
            buffer.fill_(value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        has_keys = hasattr(self, "in_keys") and hasattr(self, "out_keys")
        return super().__repr__() if has_keys else nn.Module.__repr__(self)
