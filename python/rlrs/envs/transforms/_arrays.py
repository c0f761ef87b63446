"""What the built-in transforms share, so that one definition serves frames of arrays and TensorDicts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs.data.tensor_specs import Bounded, Composite, Unbounded
from rlrs.envs._frames import Key, any_flag_set, is_group, path, sibling, to_tensor
from rlrs.envs._transform import Transform


class ArrayTransform(Transform):
    """A transform whose hooks take frames of arrays as well as TensorDicts of tensors.

    They use only what the two have in common. Each class that is written so says ``arrays=True``.
    """

    def _named_keys(self) -> list[Key]:
        """The keys that it uses. A frame has no entry for a whole group, so these must be leaves."""
        return [*self.in_keys, *self.out_keys, *self.in_keys_inv, *self.out_keys_inv]

    def _has_inverse(self) -> bool:
        return bool(self.in_keys_inv)

    def _takes_arrays(self) -> bool:
        return self._has_array_hooks()

    def _entry(self, data: Any, key: Key) -> Any:
        value = data.get(key, None)
        if value is None:
            raise self._missing_key_error(key, data)
        return value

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


class ValueTransform(ArrayTransform):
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

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        # Rewards are absent at a reset.
        with self._tolerating_missing_keys():
            return self._call(tensordict_reset)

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
        action_spec = self._map_specs(
            action_spec, self.in_keys_inv, self.out_keys_inv, self._transform_input_spec
        )
        return without(action_spec, [key for key in self.in_keys_inv if key not in self.out_keys_inv])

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


def in_torch(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    """Lets a method that is written for tensors take an array, and then return one."""

    @functools.wraps(method)
    def either(self: Any, value: Any) -> Any:
        if type(value) is np.ndarray:
            return method(self, to_tensor(value)).numpy(force=True)
        return method(self, value)

    return either


def zeros_like(value: Any, dtype: str) -> Any:
    """Zeros of the kind and shape of ``value``. ``dtype`` is a name that NumPy and torch share."""
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, dtype)
    return torch.zeros_like(value, dtype=getattr(torch, dtype))


def entry_for(data: Any, value: np.ndarray) -> Any:
    """``value`` as the kind of entry that ``data`` holds."""
    return value if isinstance(data, dict) else to_tensor(value)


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


def group_reset_mask(tensordict: Any, parent: Any, key: Key, shape: torch.Size) -> Tensor | None:
    """Which leading indices of the entry ``key`` a reset concerns, or None for all.

    Without a ``"_reset"`` at the root, each group has its own, which can tell its agents apart.
    """
    if isinstance(tensordict, TensorDictBase) and "_reset" not in tensordict:
        for depth in range(2, len(path(key)) + 1):
            flags = tensordict.get(sibling(key[:depth], "_reset"), None)
            if flags is not None and shape[: flags.ndim - 1] == flags.shape[:-1]:
                return flags.any(-1)
    return reset_mask(tensordict, parent)


def reset_mask(tensordict: Any, parent: Any) -> Tensor | None:
    """Which environments a reset concerns, or None for all."""
    if isinstance(tensordict, dict):
        mask = tensordict.get("_reset")
        return None if mask is None else torch.from_numpy(mask)
    mask = None if parent is None or tensordict is None else any_flag_set(tensordict, parent.reset_keys)
    return None if mask is None or mask.all() else mask
