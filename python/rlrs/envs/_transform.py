"""``Transform``, the class that every transform extends, and ``Compose``, which makes several into one."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rlrs._torch import MEMBERS
from rlrs.data.tensor_specs import Composite
from rlrs.envs._frames import Key, as_keys, is_host
from rlrs.envs._overrides import MayTakeArrays, overrides


class _KeyList:
    """Normalizes keys on assignment. It has no ``__get__``, so reading them is a plain attribute access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: Any, keys: Any) -> None:
        instance.__dict__[self._name] = as_keys(keys)


class Transform(MayTakeArrays, nn.Module):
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
    # What is given frames, or not called at all, where an environment steps on those.
    _HOOKS = (
        *("_step", "_call", "_reset", "_apply_transform"),
        *("inv", "_inv_call", "_inv_apply_transform", "_reset_env_preprocess"),
    )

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
        return self._container._ahead_of(self) if isinstance(self._container, Transform) else []

    def _ahead_of(self, part: Transform) -> list[Transform]:
        """The transforms that run before ``part``, which this one holds."""
        return self._predecessors()

    def set_container(self, container: Any) -> None:
        if self._container is not container:
            self._check_unattached()
        self.__dict__["_container"] = container
        if not is_host(device := getattr(self.container, "device", None)):
            self.to(device)
        self.empty_cache()

    def _check_unattached(self) -> None:
        if self._container is not None:
            raise AttributeError(
                f"This {type(self).__name__} is already part of an environment or a Compose. "
                "Use transform.clone()."
            )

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
        left_out = {"_container", *self._derived_names()}
        return {name: value for name, value in super().__getstate__().items() if name not in left_out}

    def clone(self) -> Transform:
        """A copy outside any environment, which shares this transform's parameters and buffers."""
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__getstate__())
        for name in MEMBERS:
            twin.__dict__[name] = copy.copy(self.__dict__[name])
        return twin

    def dump(self, **kwargs: Any) -> None:
        """Write out what has been recorded. Only recorders have anything."""

    def close(self) -> None:
        """Called when the environment closes."""

    def _named_keys(self) -> list[Key]:
        """The keys that it uses. A frame has no entry for a whole group, so these must be leaves."""
        return [*self.in_keys, *self.out_keys, *self.in_keys_inv, *self.out_keys_inv]

    def _primed_keys(self) -> list[Key]:
        """The entries that it keeps for a policy, which may write their next values."""
        return []

    def _has_inverse(self) -> bool:
        return bool(self.in_keys_inv) or overrides(self, Transform, "_inv_call")

    def _resets_by_mask(self) -> bool:
        """Whether a reset that marks no environment is known to change nothing in it."""
        return self._has_array_hooks() or not (
            self.enable_inv_on_reset
            or any(overrides(self, Transform, name) for name in ("_reset", "_reset_env_preprocess"))
        )

    def _latest_masks(self) -> dict[Key, Any]:
        """For each action whose spec it masks anew at every step, the mask; None before the first."""
        return {}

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


def taken_apart(transform: Transform) -> list[Transform]:
    """The parts of a plain ``Compose`` that nothing else uses, free to join another; or ``transform``."""
    if type(transform) is not Compose:
        return [transform]
    transform._check_unattached()
    for part in transform:
        if part._container is transform:
            part.reset_parent()
    return list(transform)


class Compose(Transform, arrays=True):
    """Transforms applied in order, and their inverses in the opposite order. It is indexed like a list."""

    def __init__(self, *trsfs: Any, transforms: Any = None) -> None:
        super().__init__()
        if transforms is not None and trsfs:
            raise TypeError("Pass the transforms one by one or as transforms=, not both.")
        if len(trsfs) == 1 and isinstance(trsfs[0], (list, tuple)):
            transforms = trsfs[0]
        self.transforms = nn.ModuleList()
        for transform in trsfs if transforms is None else transforms:
            self._place(len(self), as_transform(transform))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for part in self:
            part.__dict__["_container"] = self

    def insert(self, index: int, transform: Any) -> Compose:
        """Add ``transform`` before position ``index``, in evaluation mode."""
        if not -len(self) <= index <= len(self):
            raise ValueError(f"The index must be from {-len(self)} to {len(self)}, but got {index}.")
        transform = as_transform(transform)
        self._place(index if index >= 0 else index + len(self), transform)
        transform.eval()
        return self

    def _place(self, index: int, transform: Transform) -> None:
        transform.set_container(self)
        self.transforms.insert(index, transform)
        self._specs_changed()

    def append(self, transform: Any) -> Compose:
        """Add ``transform`` at the end. A ``Compose`` is added part by part."""
        if type(transform) is not Compose:
            return self.insert(len(self), transform)
        for part in taken_apart(transform):
            self.append(part)
        return self

    def pop(self, index: int | None = None) -> Transform:
        """Remove a transform, by default the last, and return it."""
        index = -1 if index is None else index
        transform = self[index]
        del self.transforms[index % len(self)]
        transform.reset_parent()
        self._specs_changed()
        return transform

    def __setitem__(self, index: int, transform: Any) -> None:
        if transform is not self.transforms[index]:
            index %= len(self)
            self.insert(index, transform).pop(index + 1)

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

    def _ahead_of(self, part: Transform) -> list[Transform]:
        return [*self._predecessors(), *itertools.takewhile(lambda other: other is not part, self)]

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

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return self._through("transform_done_spec", done_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return self._through("transform_action_spec", action_spec)

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self._through("transform_state_spec", state_spec)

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

    def _latest_masks(self) -> dict[Key, Any]:
        return {key: mask for part in self for key, mask in part._latest_masks().items()}

    def _primed_keys(self) -> list[Key]:
        return [key for part in self for key in part._primed_keys()]

    def _leaf_transforms(self) -> list[Transform]:
        if not self._has_array_hooks():
            return [self]
        return [leaf for part in self for leaf in part._leaf_transforms()]
