"""Environments that step on frames, and get their TensorDict methods from that."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.tensor_specs import TensorSpec
from rlrs.envs._frames import Frame, Key, any_flag_set, to_array, to_frame, to_tensordict, widen
from rlrs.envs._overrides import MayTakeArrays
from rlrs.envs._steppable import Steppable

_NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in (*"?bBhHiIefd", "i8", "u8")}


def fits_numpy(spec: Any) -> bool:
    """Whether the values of a leaf spec are tensors of one shape that NumPy can view."""
    return (
        isinstance(spec, TensorSpec)
        and spec.dtype in _NUMPY_DTYPES
        and spec.device.type == "cpu"
        and all(size >= 0 for size in spec.shape)
    )


class ArrayEnv(MayTakeArrays, Steppable):
    """Comes before ``EnvBase`` in an environment whose steps are frames. Its end flags are at the root."""

    # What steps on frames do not call.
    _HOOKS = (
        *("_step", "step", "step_mdp", "step_and_maybe_reset", "rand_action"),
        *("_reset", "reset", "maybe_reset", "any_done"),
    )

    @abc.abstractmethod
    def _reset_arrays(self, mask: np.ndarray | None, **kwargs: Any) -> Frame:
        """Reset the environments where ``mask`` is true, or all. The others' values mean nothing."""

    @abc.abstractmethod
    def _step_arrays(self, now: Frame) -> Frame:
        """The frame that follows. Of ``now``, it only reads the actions, the state and ``"_step"``."""

    def _fits_arrays(self) -> bool:
        return True

    def _has_arrays(self) -> bool:
        def find() -> bool:
            on_host = self.device is None or self.device.type == "cpu"
            plain = on_host and not self.run_type_checks and self._has_array_hooks()
            return plain and self.reset_keys == ["_reset"] and self._fits_arrays()

        return self._derived_value("has_arrays", find)

    def _input_keys(self) -> list[Key]:
        return self._derived_value("input_keys", lambda: [*self.action_keys, *self.state_keys])

    def _reset_ended(self, now: Frame) -> Frame:
        """``now``, with new episodes in the environments that are done."""
        mask: Any = now["done"].reshape(*self.batch_size, -1).any(-1) if self.batch_size else None
        if mask is None or mask.all():
            return {**now, **self._reset_arrays(None)}
        fresh = self._reset_arrays(mask)
        return {**now, **{key: np.where(widen(mask, new.ndim), new, now[key]) for key, new in fresh.items()}}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        now = to_frame(tensordict, [*self._input_keys(), "_step"])
        for key in self.action_keys:
            if key not in now:
                raise KeyError(f"A step needs {key!r}, but the keys are {list(tensordict.keys(True, True))}.")
        return to_tensordict(self._step_arrays(now), self.batch_size, self.device)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else any_flag_set(tensordict, self.reset_keys)
        if mask is not None and not mask.any():
            return self.full_observation_spec.zero()
        frame = self._reset_arrays(None if mask is None or mask.all() else to_array(mask), **kwargs)
        return to_tensordict(frame, self.batch_size, self.device)
