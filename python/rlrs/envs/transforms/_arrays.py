"""What the built-in transforms share.

Those that say ``arrays=True`` take frames of arrays as well as TensorDicts, through what both have.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs.data.tensor_specs import Bounded, Composite, Unbounded
from rlrs.envs._frames import Key, any_flag_set, is_group, path, to_tensor
from rlrs.envs._transform import Transform


class ValueTransform(Transform):
    """Applies ``_apply_transform`` to each of ``in_keys``, after a reset as after a step."""

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        for ins, outs in ((self.in_keys, self.out_keys), (self.in_keys_inv, self.out_keys_inv)):
            if len(ins) != len(outs):
                raise ValueError(
                    f"{type(self).__name__} needs one output key for each of {ins}, but got {outs}."
                )

    def _has_inverse(self) -> bool:
        return bool(self.in_keys_inv)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        # Rewards are absent at a reset.
        with self._tolerating_missing_keys():
            return self._call(tensordict_reset)

    def _tensor(self, key: Key, value: Any) -> Tensor:
        """The entry ``key`` as a tensor, for a transform that cannot take a whole group."""
        if isinstance(value, np.ndarray):
            return to_tensor(value)
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{type(self).__name__} takes tensors, but {key!r} is a {type(value).__name__}. "
                "For a group, list its entries in in_keys."
            )
        return value

    def _transform_spec(self, spec: Any) -> Any:
        """The spec of the result. This default holds for a function that keeps or reverses order."""
        if isinstance(spec, Bounded) or (isinstance(spec, Unbounded) and spec.dtype == torch.uint8):
            return spec_between(*map(self._apply_transform, spec.space))
        return unbounded_like(self._apply_transform(spec.zero()))

    def _map_specs(self, specs: Any, ins: list[Key], outs: list[Key], change: Callable[[Any], Any]) -> Any:
        if not isinstance(specs, Composite):
            return change(specs)
        for source, target in zip(ins, outs, strict=True):
            if source in specs:
                specs[target] = self._changed_spec(specs[source], change)
        return specs

    def _changed_spec(self, spec: Any, change: Callable[[Any], Any]) -> Any:
        """A group is changed entry by entry."""
        if not isinstance(spec, Composite):
            return change(spec)
        keys = list(spec.keys())
        return self._map_specs(spec.clone(), keys, keys, change)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._map_specs(observation_spec, self.in_keys, self.out_keys, self._transform_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._map_specs(reward_spec, self.in_keys, self.out_keys, self._transform_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """The inner environment's inputs are replaced by those that they are computed from."""
        specs = self._map_specs(action_spec, self.in_keys_inv, self.out_keys_inv, self._transform_input_spec)
        return without(specs, [key for key in self.in_keys_inv if key not in self.out_keys_inv])

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self.transform_action_spec(state_spec)

    def _transform_input_spec(self, spec: Any) -> Any:
        return self._transform_spec(spec)


def spec_between(one: Tensor, other: Tensor) -> Bounded:
    """The values between two bounds, in either order. A NaN, as from ``inf * 0``, is no bound."""
    low, high = torch.minimum(one, other), torch.maximum(one, other)
    if low.is_floating_point():
        low, high = torch.where(low.isnan(), -torch.inf, low), torch.where(high.isnan(), torch.inf, high)
    return Bounded(low.detach(), high.detach(), low.shape, low.device, low.dtype)


def unbounded_like(value: Any) -> Unbounded:
    return Unbounded(value.shape, value.device, value.dtype)


def without(data: Any, keys: list[Key]) -> Any:
    """A frame, TensorDict or Composite, less ``keys``. The first two are changed in place."""
    if isinstance(data, dict):
        for key in keys:
            data.pop(key, None)
        return data
    data = data.exclude(*keys) if isinstance(data, Composite) else data.exclude(*keys, inplace=True)
    # A group goes with its last entry, as it does in a frame, unless it has dimensions of its own to tell.
    for key in keys:
        for depth in reversed(range(1, len(path(key)))):
            if key[:depth] not in data:
                continue
            group = data[key[:depth]]
            nested = isinstance(group, Composite) or is_group(group)
            if nested and not list(group.keys()) and group.shape == data.shape:
                del data[key[:depth]]
    return data


def reset_mask(tensordict: Any, parent: Any) -> Tensor | None:
    """Which environments a reset concerns, or None for all. A mask on a device is not looked at."""
    if isinstance(tensordict, dict):
        mask = tensordict.get("_reset")
        return None if mask is None else torch.from_numpy(mask)
    mask = None if parent is None or tensordict is None else any_flag_set(tensordict, parent.reset_keys)
    return None if mask is None or (mask.is_cpu and mask.all()) else mask
