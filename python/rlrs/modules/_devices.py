"""Bringing a constant to the device of the data."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def beside(constant: Any, data: Tensor) -> Any:
    """``constant``, a tensor or a number, for use with ``data``. The host does not wait for its upload.

    Even one number has to move: on a GPU, ``clamp`` and ``addcmul`` refuse a tensor on the CPU.
    """
    if not isinstance(constant, Tensor) or (constant.is_cpu and data.is_cpu):
        return constant
    return constant.to(data.device, non_blocking=constant.is_cpu)
