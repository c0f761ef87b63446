"""Transforms that join, rename and remove entries."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.tensor_specs import Bounded, Composite
from rlrs.envs._frames import Key, as_keys, path, to_tensor
from rlrs.envs._specs import leaf_specs
from rlrs.envs._transform import Transform
from rlrs.envs.transforms._arrays import ValueTransform, spec_between, unbounded_like, without


def _sorted(keys: list[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: "_-|-_".join(path(key)))


class CatTensors(Transform, arrays=True):
    """Concatenates entries into one.

    Args:
        in_keys: The entries; by default, every observation that is a vector.
        out_key: Where the result goes.
        dim: The dimension to join along.
        del_keys: Remove the entries.
        unsqueeze_if_oor: Give a dimension to an entry that lacks ``dim``.
        sort: Join in the order of the keys' names, not in the order given.
    """

    def __init__(
        self,
        in_keys: Any = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        if in_keys is None and dim != -1:
            raise ValueError(f"Without in_keys, CatTensors joins vectors, so dim must be -1, not {dim}.")
        # One entry is nothing to join, so here a tuple is several keys.
        keys = as_keys(list(in_keys) if isinstance(in_keys, tuple) else in_keys)
        super().__init__(_sorted(keys) if sort else keys, [out_key])
        self.dim, self.del_keys, self.unsqueeze_if_oor = dim, del_keys, unsqueeze_if_oor

    @functools.cached_property
    def _sources(self) -> list[Key]:
        if self.in_keys:
            return self.in_keys
        specs = {} if self.parent is None else leaf_specs(self.parent, "observation")
        keys = _sorted([key for key, spec in specs.items() if spec.ndim == self.parent.ndim + 1])
        if not keys:
            raise ValueError("CatTensors found no observation that is a vector. Pass in_keys.")
        return keys

    @functools.cached_property
    def _removed(self) -> list[Key]:
        return [key for key in self._sources if self.del_keys and key != self.out_keys[0]]

    def _join(self, values: list[Any]) -> Any:
        if self.unsqueeze_if_oor:
            needed, index = (self.dim + 1, (..., None)) if self.dim >= 0 else (-self.dim, (None, ...))
            values = [value if value.ndim >= needed else value[index] for value in values]
        if type(values[0]) is not np.ndarray:
            return torch.cat(values, self.dim)
        try:
            return np.concatenate(values, self.dim, casting="no")
        except TypeError:  # The dtypes differ, and torch promotes them in its own way.
            return torch.cat([to_tensor(value) for value in values], self.dim).numpy()

    def _call(self, next_tensordict: Any) -> Any:
        values = []
        for key in self._sources:
            value = next_tensordict.get(key, None)
            if value is None:
                raise self._missing_key_error(key, next_tensordict)
            values.append(value)
        next_tensordict[self.out_keys[0]] = self._join(values)
        return without(next_tensordict, self._removed)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._call(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key in self._sources:
            if key not in observation_spec:
                raise self._missing_key_error(key, observation_spec)
        specs = [observation_spec[key] for key in self._sources]
        joined: Any
        if all(isinstance(spec, Bounded) for spec in specs):
            low, high = self._join([spec.low for spec in specs]), self._join([spec.high for spec in specs])
            joined = spec_between(low, high)
        else:
            joined = unbounded_like(self._join([spec.zero() for spec in specs]))
        return without(observation_spec.set(self.out_keys[0], joined), self._removed)


class ExcludeTransform(Transform, arrays=True):
    """Removes entries from the outputs or, with ``inverse``, from the inputs."""

    def __init__(self, *excluded_keys: Key, inverse: bool = False) -> None:
        if any(not isinstance(key, (str, tuple)) for key in excluded_keys):
            raise TypeError(f"Pass the keys one by one, as strings or tuples, but got {excluded_keys}.")
        super().__init__()
        self.excluded_keys, self.inverse = as_keys(list(excluded_keys)), inverse

    def _named_keys(self) -> list[Key]:
        return self.excluded_keys

    def _has_inverse(self) -> bool:
        return self.inverse

    def _call(self, next_tensordict: Any) -> Any:
        return next_tensordict if self.inverse else without(next_tensordict, self.excluded_keys)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._call(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict.copy())

    def _inv_call(self, tensordict: Any) -> Any:
        return without(tensordict, self.excluded_keys) if self.inverse else tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec if self.inverse else without(observation_spec, self.excluded_keys)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self.transform_observation_spec(reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return self.transform_observation_spec(done_spec)


class RenameTransform(ValueTransform, arrays=True):
    """Renames outputs, and inputs.

    Args:
        in_keys: The outputs' names.
        out_keys: Their new names.
        in_keys_inv: The inputs' names in the inner environment.
        out_keys_inv: Their new names.
        create_copy: Keep the outputs under their old names too.
    """

    def __init__(
        self,
        in_keys: Any,
        out_keys: Any,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if set(self.in_keys) & set(self.out_keys):
            raise ValueError(f"The new names {self.out_keys} must all differ from the old, {self.in_keys}.")
        self.create_copy = create_copy

    def _apply_transform(self, obs: Any) -> Any:
        return obs

    def _transform_spec(self, spec: Any) -> Any:
        return spec.clone()

    def _call(self, next_tensordict: Any) -> Any:
        next_tensordict = super()._call(next_tensordict)
        return next_tensordict if self.create_copy else without(next_tensordict, self.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict)

    def _inv_call(self, tensordict: Any) -> Any:
        tensordict = super()._inv_call(tensordict)
        renamed = [key for key in self.out_keys_inv if key not in self.in_keys_inv]
        return tensordict if self.create_copy else without(tensordict, renamed)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec = super().transform_observation_spec(observation_spec)
        return spec if self.create_copy else without(spec, self.in_keys)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self.transform_observation_spec(reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return self.transform_observation_spec(done_spec)
