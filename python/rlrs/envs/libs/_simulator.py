"""What the wrappers of simulators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlrs.data.tensor_specs import Composite, NonTensor
from rlrs.envs._specs import flag_spec, leaf_specs
from rlrs.envs._steppable import ArrayEnv
from rlrs.envs.libs._spaces import numbers
from rlrs.envs.libs._wrapper import Wrapper

BASE_ARGUMENTS = ("device", "batch_size", "allow_done_after_reset", "spec_locked")


def check_frame_skip(frame_skip: Any) -> int:
    if not isinstance(frame_skip, int) or frame_skip < 1:
        raise ValueError(f"frame_skip must be an integer of at least 1, but got {frame_skip!r}.")
    return frame_skip


class Listed:
    """A class attribute that is computed whenever it is read."""

    def __init__(self, compute: Callable[[], list[Any]]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> list[Any]:
        return self._compute()


class Simulator(ArrayEnv, Wrapper, arrays=True):
    """A simulator whose steps are frames, with its three end flags at the root."""

    _rewards: Any

    def __init__(self, env: Any, shape: tuple[int, ...], batch_size: Any = None, **kwargs: Any) -> None:
        super().__init__(env, shape, batch_size, **kwargs)
        flags = {name: flag_spec((*shape, 1)) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(flags, shape=shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rewards" not in state:  # The first release stored one number for a reward.
            dtype = self.reward_spec.zero().cpu().numpy().dtype
            self._rewards = numbers("reward", -np.inf, np.inf, (1,), dtype, tuple(self.batch_size))

    def _fits_arrays(self) -> bool:
        return all(not isinstance(spec, NonTensor) for spec in leaf_specs(self).values())
