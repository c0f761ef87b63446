"""The base of the modules that keep their coefficients in buffers."""

from __future__ import annotations

from numbers import Real
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn


class ScheduledModule(TensorDictModuleBase):
    """A number that is assigned to a buffer is written in place, so captured and compiled code follow it."""

    def __setattr__(self, name: str, value: Any) -> None:
        buffer = self.__dict__.get("_buffers", {}).get(name)
        if buffer is not None and isinstance(value, Real):
            buffer.fill_(value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        has_keys = hasattr(self, "in_keys") and hasattr(self, "out_keys")
        return super().__repr__() if has_keys else nn.Module.__repr__(self)
