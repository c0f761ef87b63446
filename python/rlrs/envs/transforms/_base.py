"""``Transform``, ``Compose``, and the base of the transforms that also work on frames."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs.data.tensor_specs import Bounded, Composite, Unbounded
from rlrs.envs._frames import Key, as_keys

__all__ = ["Compose", "ObservationTransform", "Transform"]


class _KeyList:
    """Normalizes keys on assignment. It has no ``__get__``, so reading them is a plain attribute access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: Any, keys: Any) -> None:
        instance.__dict__[self._name] = as_keys(keys)


class Transform(nn.Module):
    """Changes what an environment returns, and what it is given; or the rows of a replay buffer.

    A subclass writes ``_apply_transform(tensor)``, or ``_call(tensordict)`` for a whole step, or
    ``_step(tensordict, next_tensordict)`` to see the step's input too. ``_reset`` does the same for first
    observations, ``_inv_apply_transform`` or ``_inv_call`` for actions, and the ``transform_*_spec`` methods
    for the specs.

    Args:
        in_keys: The entries to read.
        out_keys: Where the results go; by default, in their place.
        in_keys_inv: The entries that the inner environment reads.
        out_keys_inv: What they are computed from; by default, the same entries.
    """

    in_keys: Any = _KeyList()
    out_keys: Any = _KeyList()
    in_keys_inv: Any = _KeyList()
    out_keys_inv: Any = _KeyList()
    invertible = False
    enable_inv_on_reset = False
    missing_tolerance = False
    _container: Any = None

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__()
        given = {
            "in_keys": in_keys,
            "out_keys": in_keys if out_keys is None else out_keys,
            "in_keys_inv": in_keys_inv,
            "out_keys_inv": in_keys_inv if out_keys_inv is None else out_keys_inv,
        }
        for name, keys in given.items():
            if keys is None:
                self.__dict__.setdefault(name, [])
            else:
                setattr(self, name, keys)

    def _apply_transform(self, obs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has in_keys, so it must define _apply_transform.")

    def _inv_apply_transform(self, state: Any) -> Any:
        if self.invertible:
            raise NotImplementedError(f"{type(self).__name__} must define _inv_apply_transform.")
        return state

    def _missing_key_error(self, key: Key, data: Any) -> KeyError:
        keys = list(data if isinstance(data, dict) else data.keys(True, True))
        return KeyError(f"{type(self).__name__} needs {key!r}, but the keys are {keys}.")

    def _map_keys(
        self, data: Any, sources: list[Key], targets: list[Key], function: Callable[[Any], Any]
    ) -> Any:
        for source, target in zip(sources, targets, strict=True):
            value = data.get(source, None)
            if value is not None:
                data[target] = function(value)
            elif not self.missing_tolerance:
                raise self._missing_key_error(source, data)
        return data

    def _call(self, next_tensordict: Any) -> Any:
        return self._map_keys(next_tensordict, self.in_keys, self.out_keys, self._apply_transform)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        return self._call(next_tensordict)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return tensordict_reset

    def _inv_call(self, tensordict: Any) -> Any:
        return self._map_keys(tensordict, self.out_keys_inv, self.in_keys_inv, self._inv_apply_transform)

    def _reset_env_preprocess(self, tensordict: Any) -> Any:
        if not self.enable_inv_on_reset or tensordict is None:
            return tensordict
        with self._tolerating_missing_keys():
            return self._inv_call(tensordict)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Transform stored data, such as a sampled batch, in place."""
        return self._map_keys(tensordict, self.in_keys, self.out_keys, self._apply_transform)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The inverse direction, on a shallow copy: towards the inner environment, or into a buffer."""
        return self._inv_call(tensordict.copy())

    def set_missing_tolerance(self, mode: bool = False) -> None:
        """Whether to pass over ``in_keys`` that are absent, instead of raising."""
        self.__dict__["missing_tolerance"] = mode

    @contextlib.contextmanager
    def _tolerating_missing_keys(self) -> Iterator[None]:
        before = self.missing_tolerance
        self.set_missing_tolerance(True)
        try:
            yield
        finally:
            self.set_missing_tolerance(before)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """The observation spec after this transform. It is given a copy, as are the methods below."""
        return observation_spec

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return done_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return action_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec

    def _transform_specs(self, specs: Composite, *kinds: str) -> Composite:
        specs = specs.clone()
        for kind in kinds:
            spec = getattr(self, f"transform_{kind}_spec")(specs[f"full_{kind}_spec"])
            specs[f"full_{kind}_spec"] = spec if isinstance(spec, Composite) else {kind: spec}
        return specs

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        return self._transform_specs(output_spec, "observation", "reward", "done")

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return self._transform_specs(input_spec, "state", "action")

    @property
    def container(self) -> Any:
        """The environment that this transform is part of, or None."""
        return self._container.container if isinstance(self._container, Transform) else self._container

    @functools.cached_property
    def parent(self) -> Any:
        """The environment as this transform sees it, through the transforms before it. None outside one."""
        env = self.container
        return None if env is None else env._seen_by(self._predecessors())

    def _predecessors(self) -> list[Transform]:
        outer = self._container
        if not isinstance(outer, Compose):
            return []
        index = next(i for i, part in enumerate(outer) if part is self)
        return [*outer._predecessors(), *list(outer)[:index]]

    def set_container(self, container: Any) -> None:
        if self._container is not None and self._container is not container:
            raise AttributeError(
                f"This {type(self).__name__} is already part of an environment or a Compose. "
                "Use transform.clone()."
            )
        self.__dict__["_container"] = container
        self.empty_cache()

    def reset_parent(self) -> None:
        """Detach this transform from its environment."""
        self.__dict__["_container"] = None
        self.empty_cache()

    def _derived_names(self) -> list[str]:
        kind = type(self)
        return [
            name for name in vars(self) if isinstance(getattr(kind, name, None), functools.cached_property)
        ]

    def empty_cache(self) -> None:
        """Forget what was derived from the environment."""
        for name in self._derived_names():
            del self.__dict__[name]

    def _specs_changed(self) -> None:
        (self if self.container is None else self.container).empty_cache()

    def __getstate__(self) -> dict[str, Any]:
        # The container attaches it again. Alone, a transform does not drag its simulator along.
        left_out = {"_container", "_compiled_call_impl", *self._derived_names()}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def clone(self) -> Transform:
        """A copy outside any environment, which shares this transform's parameters and buffers."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__getstate__())
        for name in ("_parameters", "_buffers", "_modules"):
            twin.__dict__[name] = copy.copy(self.__dict__[name])
        return twin

    def dump(self, **kwargs: Any) -> None:
        """Write out what has been recorded. Only recorders have anything."""

    def close(self) -> None:
        """Called when the environment closes."""

    def _leaf_transforms(self) -> list[Transform]:
        return [self]

    def extra_repr(self) -> str:
        return f"keys={self.in_keys}" if self.in_keys else ""


class ObservationTransform(Transform):
    """A ``Transform`` whose ``in_keys`` are "observation" and "pixels" by default."""

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        in_keys = ["observation", "pixels"] if in_keys is None else in_keys
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)


class _Function(Transform):
    def __init__(self, function: Callable[[TensorDictBase], TensorDictBase]) -> None:
        super().__init__()
        self.function = function

    def _call(self, next_tensordict: Any) -> Any:
        return self.function(next_tensordict)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self.function(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.function(tensordict)


def as_transform(transform: Any) -> Transform:
    if isinstance(transform, Transform):
        return transform
    if not callable(transform) or isinstance(transform, type) or hasattr(transform, "transform_output_spec"):
        raise TypeError(
            f"Expected a Transform from rlrs.envs or a function of a TensorDict, but got {transform!r}."
        )
    return _Function(transform)


class Compose(Transform):
    """Transforms applied in order, and their inverses in the opposite order. It is indexed like a list."""

    def __init__(self, *trsfs: Any, transforms: Any = None) -> None:
        super().__init__()
        if transforms is not None and trsfs:
            raise TypeError("Pass the transforms one by one or as transforms=, not both.")
        if len(trsfs) == 1 and isinstance(trsfs[0], (list, tuple)):
            transforms = trsfs[0]
        self.transforms = nn.ModuleList()
        for transform in trsfs if transforms is None else transforms:
            self.append(transform)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for part in self:
            part.__dict__["_container"] = self

    def insert(self, index: int, transform: Any) -> Compose:
        """Add ``transform`` before position ``index``."""
        if not -len(self) <= index <= len(self):
            raise ValueError(f"The index must be from {-len(self)} to {len(self)}, but got {index}.")
        transform = as_transform(transform)
        transform.set_container(self)
        self.transforms.insert(index if index >= 0 else index + len(self), transform)
        self._specs_changed()
        return self

    def append(self, transform: Any) -> Compose:
        """Add ``transform`` at the end."""
        return self.insert(len(self), transform)

    def pop(self, index: int | None = None) -> Transform:
        """Remove a transform, by default the last, and return it."""
        index = -1 if index is None else index
        transform = self[index]
        del self.transforms[index % len(self)]
        transform.reset_parent()
        self._specs_changed()
        return transform

    def __delitem__(self, index: int) -> None:
        self.pop(index)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Compose(*[part.clone() for part in list(self)[index]])
        return self.transforms[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def _through(self, method: str, value: Any, *given: Any, backwards: bool = False) -> Any:
        for part in reversed(list(self)) if backwards else self:
            value = getattr(part, method)(*given, value)
        return value

    def _call(self, next_tensordict: Any) -> Any:
        return self._through("_call", next_tensordict)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        return self._through("_step", next_tensordict, tensordict)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._through("_reset", tensordict_reset, tensordict)

    def _inv_call(self, tensordict: Any) -> Any:
        return self._through("_inv_call", tensordict, backwards=True)

    def _reset_env_preprocess(self, tensordict: Any) -> Any:
        return self._through("_reset_env_preprocess", tensordict, backwards=True)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._through("__call__", tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._through("transform_observation_spec", observation_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._through("transform_reward_spec", reward_spec)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        return self._through("transform_output_spec", output_spec.clone())

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return self._through("transform_input_spec", input_spec.clone())

    def set_missing_tolerance(self, mode: bool = False) -> None:
        super().set_missing_tolerance(mode)
        for part in self:
            part.set_missing_tolerance(mode)

    def empty_cache(self) -> None:
        super().empty_cache()
        for part in self:
            part.empty_cache()

    def clone(self) -> Transform:
        twin = super().clone()
        twin.transforms = nn.ModuleList([part.clone() for part in self])
        twin.__setstate__({})
        return twin

    def dump(self, **kwargs: Any) -> None:
        for part in self:
            part.dump(**kwargs)

    def close(self) -> None:
        for part in self:
            part.close()

    def _leaf_transforms(self) -> list[Transform]:
        return (
            [leaf for part in self for leaf in part._leaf_transforms()] if type(self) is Compose else [self]
        )


class ArrayTransform(Transform):
    """A transform whose hooks take frames of arrays as well as TensorDicts of tensors.

    They use only what the two have in common. A subclass from outside this package is given TensorDicts.
    """

    def _named_keys(self) -> list[Key]:
        """The keys that it uses. A frame has no entry for a whole group, so these must be leaves."""
        return [*self.in_keys, *self.in_keys_inv, *self.out_keys_inv]

    def _has_inverse(self) -> bool:
        return bool(self.in_keys_inv)

    def _fits_arrays(self) -> bool:
        return True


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
                specs[target] = change(specs[source])
        return specs

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._map_specs(observation_spec, self.in_keys, self.out_keys, self._transform_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._map_specs(reward_spec, self.in_keys, self.out_keys, self._transform_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """The inner environment's inputs are replaced by those that they are computed from."""
        action_spec = self._map_specs(
            action_spec, self.in_keys_inv, self.out_keys_inv, self._transform_input_spec
        )
        return action_spec.exclude(*[key for key in self.in_keys_inv if key not in self.out_keys_inv])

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
            return method(self, torch.from_numpy(value)).numpy(force=True)
        return method(self, value)

    return either


def zeros_like(value: Any, dtype: str) -> Any:
    """Zeros of the kind and shape of ``value``. ``dtype`` is a name that NumPy and torch share."""
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, dtype)
    return torch.zeros_like(value, dtype=getattr(torch, dtype))


def entry_for(data: Any, value: np.ndarray) -> Any:
    """``value`` as the kind of entry that ``data`` holds."""
    return value if isinstance(data, dict) else torch.from_numpy(value)


def reset_mask(tensordict: Any, parent: Any) -> Tensor | None:
    """Which environments a reset concerns, or None for all."""
    if isinstance(tensordict, dict):
        mask = tensordict.get("_reset")
        return None if mask is None else torch.from_numpy(mask)
    mask = (
        None if parent is None or tensordict is None else parent._any_flag_set(tensordict, parent.reset_keys)
    )
    return None if mask is None or mask.all() else mask
