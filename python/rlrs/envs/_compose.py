"""Several transforms, or a plain function, as one transform."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from rlrs.data.tensor_specs import Composite
from rlrs.envs._transform import Transform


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

    def _leaf_transforms(self) -> list[Transform]:
        return (
            [leaf for part in self for leaf in part._leaf_transforms()] if self._has_array_hooks() else [self]
        )
