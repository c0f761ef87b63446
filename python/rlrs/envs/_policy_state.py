"""The state that a policy passes to its following step, by writing it under ``"next"``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.envs._frames import Key, any_flag_set, is_dense, path, widen


def state_in(step: dict[Key, Any]) -> dict[Key, Any]:
    """The entries under ``"next"``, by the keys that they will have at the root."""
    return {key[1] if len(key) == 2 else key[1:]: step[key] for key in step if key[:1] == ("next",)}


def forgotten(value: Any, ended: Any) -> Any:
    """An array or a tensor with zeros where ``ended``, which has its leading dimensions, is true."""
    if type(value) is np.ndarray:
        return np.where(widen(ended, value.ndim), value.dtype.type(0), value)
    if not is_dense(value):
        return value
    return value.masked_fill(widen(torch.as_tensor(ended, device=value.device), value.ndim), 0)


def forget(tensordict: TensorDictBase, keys: Iterable[Key], reset_keys: list[Key]) -> None:
    """Put zeros at ``keys`` where a reset is asked for: by the outermost group around each, or by any."""
    for key in keys:
        if (value := tensordict.get(key, None)) is None:
            continue
        around = (flag for flag in map(path, reset_keys) if path(key)[: len(flag) - 1] == flag[:-1])
        flag = next((flag for flag in around if flag in tensordict), None)
        if flag is None:
            ended = any_flag_set(tensordict, reset_keys)
        else:
            group = tensordict[flag[:-1]] if flag[:-1] else tensordict
            ended = tensordict[flag].reshape(*group.shape, -1).any(-1)
        tensordict.set(key, forgotten(value, ended))


def check_primed(key: Key, written: Any, primed: Any) -> None:
    if written.shape != primed.shape:
        raise ValueError(
            f"The policy wrote {key!r} under 'next' with the shape {list(written.shape)}, but its "
            f"TensorDictPrimer has {list(primed.shape)}."
        )
