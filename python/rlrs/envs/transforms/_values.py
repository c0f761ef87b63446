"""Transforms of single values: casts, clips, signs, scales and shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs._transfer import beside
from rlrs.data.tensor_specs import Binary, Bounded, Composite, MultiOneHot, OneHot
from rlrs.data.tensor_specs._base import as_dtype
from rlrs.envs._frames import Key, leaves, path, to_tensor
from rlrs.envs._specs import leaf_specs
from rlrs.envs._steppable import NUMPY_DTYPES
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


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.astype(_numpy_dtype(dtype)) if type(value) is np.ndarray else value.to(dtype)


class DTypeCastTransform(ValueTransform, arrays=True):
    """Casts outputs from ``dtype_in`` to ``dtype_out``, and inputs back.

    Args:
        dtype_in: The inner environment's dtype.
        dtype_out: The dtype that is seen outside.
        in_keys: The outputs to cast; by default, all of ``dtype_in`` but the end flags.
        out_keys: Where they go.
        in_keys_inv: The inputs to cast back. Without it or ``in_keys``, all of an environment's that have
            ``dtype_in``.
        out_keys_inv: Where they come from.
    """

    def __init__(
        self,
        dtype_in: torch.dtype,
        dtype_out: torch.dtype,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dtype_in, self.dtype_out = as_dtype(dtype_in), as_dtype(dtype_out)
        self._every_output = in_keys is None
        self._every_input = in_keys is None and in_keys_inv is None

    def _matching(self, specs: Iterable[tuple[Key, Any]]) -> list[Key]:
        return [key for key, spec in specs if spec is not None and spec.dtype == self.dtype_in]

    @functools.cached_property
    def _cast_inputs(self) -> list[Key]:
        return (
            [] if self.parent is None else self._matching(leaf_specs(self.parent, "action", "state").items())
        )

    @functools.cached_property
    def _flags(self) -> list[Key]:
        if self.dtype_in is not torch.bool:
            return []
        keys = ["done", "terminated", "truncated"] if self.parent is None else self.parent.done_keys
        return [*keys, *[("next", *path(key)) for key in keys]]

    @functools.cached_property
    def _numpy_dtypes(self) -> tuple[np.dtype, np.dtype]:
        return _numpy_dtype(self.dtype_in), _numpy_dtype(self.dtype_out)

    def _has_array_hooks(self) -> bool:
        return super()._has_array_hooks() and {self.dtype_in, self.dtype_out} <= NUMPY_DTYPES

    def _has_inverse(self) -> bool:
        return bool(self._cast_inputs if self._every_input else self.in_keys_inv)

    def _apply_transform(self, obs: Any) -> Any:
        return _cast(obs, self.dtype_out)

    def _inv_apply_transform(self, state: Any) -> Any:
        return _cast(state, self.dtype_in)

    def _call(self, next_tensordict: Any) -> Any:
        if not self._every_output:
            return super()._call(next_tensordict)
        if isinstance(next_tensordict, dict):
            source, target = self._numpy_dtypes
            for key, value in next_tensordict.items():
                if value.dtype == source and key not in self._flags:
                    next_tensordict[key] = value.astype(target)
            return next_tensordict
        for key, value in leaves(next_tensordict).items():
            if isinstance(value, Tensor) and value.dtype == self.dtype_in and key not in self._flags:
                next_tensordict.set(key, value.to(self.dtype_out))
        return next_tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict)

    def _inv_call(self, tensordict: Any) -> Any:
        if not self._every_input:
            return super()._inv_call(tensordict)
        for key in self._cast_inputs:
            value = tensordict.get(key, None)
            if value is not None:
                tensordict[key] = _cast(value, self.dtype_in)
        return tensordict

    def _transform_spec(self, spec: Any) -> Any:
        return spec.to(self.dtype_out)

    def _all_cast(self, specs: Composite) -> Composite:
        keys = self._matching(specs.items(True, True))
        return self._map_specs(specs, keys, keys, self._transform_spec)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        change = self._all_cast if self._every_output else super().transform_observation_spec
        return change(observation_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self.transform_observation_spec(reward_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return (self._all_cast if self._every_input else super().transform_action_spec)(action_spec)


class DoubleToFloat(DTypeCastTransform):
    """Casts float64 outputs to float32, and float32 actions back. The keys are as in its base class."""

    # Earlier releases' pickles lack them.
    dtype_in, dtype_out = torch.float64, torch.float32

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__(torch.float64, torch.float32, in_keys, out_keys, in_keys_inv, out_keys_inv)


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


def _past_batch(dim: int, transform: ValueTransform) -> int:
    return dim + transform.parent.ndim if dim >= 0 and transform.parent is not None else dim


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
        return _past_batch(self._dim, self)

    def _apply_transform(self, obs: Any) -> Any:
        return np.expand_dims(obs, self.dim) if type(obs) is np.ndarray else obs.unsqueeze(self.dim)

    def _inv_apply_transform(self, state: Any) -> Any:
        return state.squeeze(self.dim)

    def _transform_spec(self, spec: Any) -> Any:
        return spec.unsqueeze(self.dim)

    def _changed_spec(self, spec: Any, change: Callable[[Any], Any]) -> Any:
        # A group gains a batch dimension, as a TensorDict does.
        return change(spec)


class FlattenObservation(ValueTransform, arrays=True):
    """Joins the dimensions from ``first_dim`` to ``last_dim`` into one.

    Args:
        first_dim: The first, from the end.
        last_dim: The last, from the end.
        in_keys: By default, "pixels".
        out_keys: Where the results go.
        allow_positive_dim: Accept positions from the start. They do not count an environment's batch.
    """

    def __init__(
        self,
        first_dim: int,
        last_dim: int,
        in_keys: Any = None,
        out_keys: Any = None,
        allow_positive_dim: bool = False,
    ) -> None:
        if max(first_dim, last_dim) >= 0 and not allow_positive_dim:
            raise ValueError(
                f"first_dim={first_dim} and last_dim={last_dim} depend on the batch. Count from the end, or "
                "pass allow_positive_dim=True."
            )
        super().__init__("pixels" if in_keys is None else in_keys, out_keys)
        self._first_dim, self._last_dim = first_dim, last_dim

    @property
    def first_dim(self) -> int:
        return _past_batch(self._first_dim, self)

    @property
    def last_dim(self) -> int:
        return _past_batch(self._last_dim, self)

    def _apply_transform(self, obs: Any) -> Any:
        if type(obs) is not np.ndarray:
            return obs.flatten(self.first_dim, self.last_dim)
        shape, first, end = obs.shape, self.first_dim % obs.ndim, self.last_dim % obs.ndim + 1
        return obs.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])

    def _transform_spec(self, spec: Any) -> Any:
        shape = self._apply_transform(spec.zero()).shape
        if self.parent is not None and self.first_dim % spec.ndim < self.parent.ndim:
            raise ValueError(
                f"first_dim={self._first_dim} of shape {list(spec.shape)} is a dimension of the batch, "
                f"{list(self.parent.batch_size)}. Flatten only those after it."
            )
        if isinstance(spec, (OneHot, MultiOneHot)) and shape[-1] != spec.shape[-1]:
            return Binary(shape=shape, device=spec.device, dtype=spec.dtype)
        return spec.reshape(shape)
