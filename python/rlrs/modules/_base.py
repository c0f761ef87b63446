"""What the TensorDict modules build on: the spec of their outputs, and coefficients in buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from rlrs import _torch
from rlrs.data.tensor_specs import Composite, TensorSpec


def output_spec(spec: TensorSpec | None, keys: Sequence[NestedKey]) -> Composite:
    """A Composite with an entry, perhaps None, for each key. A bare spec describes the first key."""
    if spec is not None and not isinstance(spec, TensorSpec):
        raise TypeError(f"spec must be one of rlrs.data's specs, but got {type(spec)}.")
    # The entries are shared, so that the module follows a mask that ``ActionMask`` keeps up to date.
    out = spec._sharing_leaves() if isinstance(spec, Composite) else Composite({keys[0]: spec})
    for key in keys:
        if key not in out:
            out[key] = None
    return out


def required(tensordict: TensorDictBase, key: NestedKey, reader: object) -> Tensor:
    value = tensordict.get(key, None)
    if value is None:
        raise KeyError(
            f"{type(reader).__name__} reads {key!r}, but the keys are {list(tensordict.keys(True, True))}."
        )
    return value


def _project_outputs(module: Any, inputs: Any, output: Any) -> Any:
    if isinstance(output, (Tensor, tuple)):
        keys = [key for key in module.out_keys if key != "_"]
        values = (output,) if isinstance(output, Tensor) else output
        specs = [module.spec.get(key, None) for key in keys]
        projected = [v if s is None else s.project(v) for s, v in zip(specs, values, strict=True)]
        return projected[0] if isinstance(output, Tensor) else tuple(projected)
    for key, spec in module.spec.items(True, True):
        value = None if spec is None else output.get(key, None)
        if value is not None:
            output.set(key, spec._at_step(output, value.shape).project(value))
    return output


class HasSpec:
    """Gives a module ``spec``, which follows it across devices, and ``safe``, which projects its outputs."""

    _spec: Composite
    out_keys: Any
    register_forward_hook: Any

    def _set_spec(self, spec: TensorSpec | None, safe: bool = False) -> None:
        self.spec, self.safe = spec, safe
        if safe:
            if all(entry is None for entry in self._spec.values(True, True)):
                raise RuntimeError(f"{type(self).__name__} with safe=True needs a spec to project onto.")
            self.register_forward_hook(_project_outputs)

    @property
    def spec(self) -> Composite:
        """The specs of the outputs, with None for those that have none."""
        return self._spec

    @spec.setter
    def spec(self, spec: TensorSpec | None) -> None:
        self._spec = output_spec(spec, [unravel_key(key) for key in self.out_keys])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        specs = [spec for spec in self._spec.values(True, True) if spec is not None]
        if specs:
            device = fn(torch.empty(0, device=specs[0].device)).device
            # A module is sent to "meta" to drop its weights; its bounds could not be brought back.
            if device != specs[0].device and device.type != "meta":
                self._spec = self._spec.to(device)
        return super()._apply(fn, recurse)  # type: ignore[misc]


class SafeModule(HasSpec, TensorDictModule):
    """A ``TensorDictModule`` that knows the specs of its outputs.

    Args:
        module: Maps the inputs to the outputs.
        in_keys, out_keys: Their keys.
        spec: The spec of the only output, or a Composite with those of some.
        safe: Whether to project the outputs onto ``spec``.
        inplace, **kwargs: As in ``TensorDictModule``.

    >>> from rlrs.data import Bounded
    >>> SafeModule(nn.Identity(), ["x"], ["y"], Bounded(0, 1, (1,)), safe=True)(x=torch.tensor([3.0]))
    tensor([1.])
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Any,
        out_keys: Any,
        spec: TensorSpec | None = None,
        safe: bool = False,
        inplace: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, in_keys, out_keys, inplace=inplace, **kwargs)
        self.register_spec(safe, spec)

    def register_spec(self, safe: bool, spec: TensorSpec | None) -> None:
        """Take ``spec`` as that of the outputs, and with ``safe`` project them onto it from now on."""
        if isinstance(spec, Composite):
            if strays := [key for key in spec.keys(True, True) if key not in self.out_keys]:
                raise RuntimeError(f"spec describes {strays}, but the outputs are {self.out_keys}.")
        elif spec is not None and len(self.out_keys) > 1:
            raise RuntimeError(f"Which of {self.out_keys} does spec describe? Pass a Composite.")
        self._set_spec(spec, safe)

    def random(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write a draw from its spec for each output that has one."""
        batch = tensordict.batch_size
        specs = {key: spec for key, spec in self.spec.items(True, True) if spec is not None}
        if not specs:
            raise RuntimeError(f"{type(self).__name__} has no spec to draw from. Pass spec=.")
        for key, spec in specs.items():
            tensordict.set(key, spec.rand(batch[: max(0, len(batch) - self.spec.ndim)]))
        return tensordict

    random_sample = random


class SafeSequential(TensorDictSequential):
    """A ``TensorDictSequential`` whose ``spec`` gathers those of its modules."""

    @property
    def spec(self) -> Composite:
        merged = Composite()
        for module in self.module.children():
            spec = getattr(module, "spec", None)
            if isinstance(spec, Composite):
                merged.update(spec.exclude(*(key for key, entry in spec.items(True, True) if entry is None)))
        return output_spec(merged, self.out_keys)

    def __getitem__(self, index: Any) -> Any:
        # tensordict would rebuild a slice with the subclass's constructor.
        return SafeSequential(*self.module[index]) if isinstance(index, slice) else self.module[index]


SpecSequential = SafeSequential  # Its name in the pickles of earlier releases.


class ScheduledModule(TensorDictModuleBase):
    """A number that is assigned to a buffer is written in place, so captured and compiled code follow it."""

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may set attributes before it calls __init__, which sets ``training``.
        is_number = isinstance(value, Real) and "training" in self.__dict__
        buffer = _torch.buffers_of(self).get(name) if is_number else None
        if buffer is not None:
            buffer.fill_(value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        has_keys = hasattr(self, "in_keys") and hasattr(self, "out_keys")
        return super().__repr__() if has_keys else nn.Module.__repr__(self)
