"""Transforms of single values: casts, clips, signs, scales and new dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs._transfer import beside
from rlrs.data.tensor_specs import Bounded, Composite
from rlrs.envs._frames import Key, leaves, to_tensor
from rlrs.envs._specs import leaf_specs
from rlrs.envs.transforms._arrays import ValueTransform, spec_between


def affine(value: Any, loc: Tensor, scale: Tensor, standardize: bool) -> Any:
    """``(value - loc) / scale`` if ``standardize``, otherwise ``value * scale + loc``."""
    if type(value) is np.ndarray:
        if value.dtype.kind != "f" or value.itemsize < max(loc.itemsize, scale.itemsize) or not value.ndim:
            # Here NumPy and torch promote differently, and torch's way is the one to follow.
            return affine(to_tensor(value), loc, scale, standardize).numpy(force=True)
        shift, factor = loc.numpy(force=True), scale.numpy(force=True)
        if shift.dtype != value.dtype:
            shift, factor = shift.astype(value.dtype), factor.astype(value.dtype)
        return (value - shift) / factor if standardize else value * factor + shift
    # Numbers on the host mix with tensors anywhere.
    if isinstance(value, Tensor) and (loc.ndim or scale.ndim or not (loc.is_cpu and scale.is_cpu)):
        loc, scale = beside(loc, value), beside(scale, value)
    return (value - loc) / scale if standardize else value * scale + loc


def _cast(value: Any, dtype: str) -> Any:
    return value.astype(dtype) if type(value) is np.ndarray else value.to(getattr(torch, dtype))


def _doubles(specs: Iterable[tuple[Key, Any]]) -> list[Key]:
    return [key for key, spec in specs if spec is not None and spec.dtype == torch.float64]


class DoubleToFloat(ValueTransform, arrays=True):
    """Casts float64 outputs to float32, and float32 actions back.

    Args:
        in_keys: The outputs to cast; by default, all that are float64.
        out_keys: Where they go.
        in_keys_inv: The inputs to cast back. Without it or ``in_keys``, all that are float64.
        out_keys_inv: Where they come from.
    """

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self._every_output = in_keys is None
        self._every_input = in_keys is None and in_keys_inv is None

    @functools.cached_property
    def _double_inputs(self) -> list[Key]:
        return [] if self.parent is None else _doubles(leaf_specs(self.parent, "action", "state").items())

    def _has_inverse(self) -> bool:
        return bool(self._double_inputs if self._every_input else self.in_keys_inv)

    def _apply_transform(self, obs: Any) -> Any:
        return _cast(obs, "float32")

    def _inv_apply_transform(self, state: Any) -> Any:
        return _cast(state, "float64")

    def _call(self, next_tensordict: Any) -> Any:
        if not self._every_output:
            return super()._call(next_tensordict)
        if isinstance(next_tensordict, dict):
            for key, value in next_tensordict.items():
                if value.dtype.char == "d":
                    next_tensordict[key] = value.astype(np.float32)
            return next_tensordict
        for key, value in leaves(next_tensordict).items():
            if isinstance(value, Tensor) and value.dtype == torch.float64:
                next_tensordict.set(key, value.float())
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict)

    def _inv_call(self, tensordict: Any) -> Any:
        if not self._every_input:
            return super()._inv_call(tensordict)
        for key in self._double_inputs:
            value = tensordict.get(key, None)
            if value is not None:
                tensordict[key] = _cast(value, "float64")
        return tensordict

    def _transform_spec(self, spec: Any) -> Any:
        return spec.to(torch.float32)

    def _all_cast(self, specs: Composite) -> Composite:
        doubles = _doubles(specs.items(True, True))
        return self._map_specs(specs, doubles, doubles, self._transform_spec)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        change = self._all_cast if self._every_output else super().transform_observation_spec
        return change(observation_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self.transform_observation_spec(reward_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return (self._all_cast if self._every_input else super().transform_action_spec)(action_spec)


class ClipTransform(ValueTransform, arrays=True):
    """Clips outputs, or actions, to ``[low, high]``.

    Args:
        in_keys: The outputs to clip.
        out_keys: Where they go.
        in_keys_inv: The inputs to clip.
        out_keys_inv: Where they come from.
        low: A number, or None for no lower bound.
        high: Likewise.
    """

    def __init__(
        self,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        *,
        low: Any = None,
        high: Any = None,
    ) -> None:
        if low is None and high is None:
            raise TypeError(f"{type(self).__name__} needs a lower bound, an upper bound or both.")
        if any(bound is not None and torch.as_tensor(bound).numel() != 1 for bound in (low, high)):
            raise TypeError(f"The bounds must be single numbers, but got {low} and {high}.")
        if low is not None and high is not None and low >= high:
            raise ValueError(f"The lower bound must be below the upper, but got {low} and {high}.")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.low = -float("inf") if low is None else float(low)
        self.high = float("inf") if high is None else float(high)

    def _apply_transform(self, obs: Any) -> Any:
        if type(obs) is not np.ndarray:
            return obs.clamp(self.low, self.high)
        obs = obs if obs.dtype.kind == "f" else obs.astype(np.float32)
        return np.asarray(np.minimum(np.maximum(obs, self.low), self.high))

    def _inv_apply_transform(self, state: Any) -> Any:
        return self._apply_transform(state)

    def _transform_spec(self, spec: Any) -> Any:
        like = self._apply_transform(spec.zero())
        return spec_between(torch.full_like(like, self.low), torch.full_like(like, self.high))

    def _transform_input_spec(self, spec: Any) -> Any:
        return spec


class RewardClipping(ClipTransform):
    """Clips rewards to ``[clamp_min, clamp_max]``. Either may be None."""

    def __init__(
        self, clamp_min: Any = None, clamp_max: Any = None, in_keys: Any = None, out_keys: Any = None
    ) -> None:
        super().__init__("reward" if in_keys is None else in_keys, out_keys, low=clamp_min, high=clamp_max)


class SignTransform(ValueTransform, arrays=True):
    """Replaces outputs (``in_keys``), or actions (``in_keys_inv``), by their signs: -1, 0 or 1."""

    def _apply_transform(self, obs: Any) -> Any:
        return np.asarray(np.sign(obs)) if type(obs) is np.ndarray else obs.sign()

    def _inv_apply_transform(self, state: Any) -> Any:
        return self._apply_transform(state)

    def _transform_spec(self, spec: Any) -> Any:
        return Bounded(-1 if spec.dtype.is_signed else 0, 1, spec.shape, spec.device, spec.dtype)

    def _transform_input_spec(self, spec: Any) -> Any:
        return spec


class RewardScaling(ValueTransform, arrays=True):
    """``reward * scale + loc``; with ``standard_normal``, ``(reward - loc) / scale``."""

    loc: Tensor
    scale: Tensor

    def __init__(
        self, loc: Any, scale: Any, in_keys: Any = None, out_keys: Any = None, standard_normal: bool = False
    ) -> None:
        super().__init__("reward" if in_keys is None else in_keys, out_keys)
        self.standard_normal = bool(standard_normal)
        self.register_buffer("loc", as_floats(loc))
        self.register_buffer("scale", as_floats(scale))
        if self.standard_normal and (self.scale == 0).any():
            raise ValueError("With standard_normal=True, the scale must not be zero.")

    def _apply_transform(self, obs: Any) -> Any:
        return affine(obs, self.loc, self.scale, self.standard_normal)


def as_floats(value: Any) -> Tensor:
    """A floating tensor as it is, and anything else in torch's default type."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    return torch.as_tensor(value, dtype=torch.get_default_dtype())


class UnsqueezeTransform(ValueTransform, arrays=True):
    """Inserts a dimension of size 1 into outputs, and takes it out of inputs.

    Args:
        dim: Its position, from the end.
        allow_positive_dim: Accept a position from the start. It does not count an environment's batch.
        in_keys: The outputs; likewise ``out_keys``, ``in_keys_inv`` and ``out_keys_inv`` as in ``Transform``.
    """

    invertible = True

    def __init__(
        self,
        dim: int | None = None,
        *,
        allow_positive_dim: bool = False,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
    ) -> None:
        if dim is None:
            raise TypeError("UnsqueezeTransform needs dim.")
        if dim >= 0 and not allow_positive_dim:
            raise RuntimeError(
                f"dim={dim} depends on the batch. Count from the end, or pass allow_positive_dim=True."
            )
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self._dim = dim

    @property
    def dim(self) -> int:
        return self._dim + self.parent.ndim if self._dim >= 0 and self.parent is not None else self._dim

    def _apply_transform(self, obs: Any) -> Any:
        return np.expand_dims(obs, self.dim) if type(obs) is np.ndarray else obs.unsqueeze(self.dim)

    def _inv_apply_transform(self, state: Any) -> Any:
        return state.squeeze(self.dim)

    def _transform_spec(self, spec: Any) -> Any:
        return spec.unsqueeze(self.dim)

    def _changed_spec(self, spec: Any, change: Callable[[Any], Any]) -> Any:
        # A group gains a batch dimension, as a TensorDict does.
        return change(spec)
