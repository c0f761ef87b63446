"""The spec of a TensorDict."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key

from rlrs._arguments import require_defaults
from rlrs.data.tensor_specs._base import Device, Shape, ShapeOp, TensorSpec, as_device, as_size, stack

_NO_DEFAULT: Any = object()


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(_is_key, key)))


def _path(key: NestedKey) -> tuple[str, ...]:
    if not _is_key(key):
        raise TypeError(f"A key is a string or a tuple of strings, but got {key!r}.")
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key


class _Keys(list[Any]):
    """A list of keys, in which ``("a",)`` and ``"a"`` are the same key."""

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(unravel_key(key) if _is_key(key) else key)


class Composite(TensorSpec):
    """Specs by key: the spec of a TensorDict. An index that is no key selects from ``shape``.

    Args:
        *args: At most one mapping from keys to specs, nested mappings or None.
        shape: The batch size, with which every entry's shape begins. ``batch_size`` is another name.
        device: If given, the device of every entry.
        data_cls, step_mdp_static, names: Not implemented.
        **kwargs: More entries.

    >>> from rlrs.data import Unbounded
    >>> spec = Composite(observation=Unbounded((3,)))
    >>> spec["goal", "position"] = Unbounded((2,))
    >>> spec.expand(4).zero()["goal", "position"].shape
    torch.Size([4, 2])
    """

    space = None
    domain = "composite"
    is_locked = False

    def __init__(
        self,
        *args: Any,
        shape: Shape | None = None,
        device: Device | None = None,
        data_cls: type | None = None,
        step_mdp_static: bool = False,
        names: Any = None,
        **kwargs: Any,
    ) -> None:
        require_defaults(
            "Composite",
            data_cls=(data_cls, None),
            step_mdp_static=(step_mdp_static, False),
            names=(names, None),
        )
        if "batch_size" in kwargs:
            if shape is not None:
                raise TypeError("Composite takes shape or batch_size, not both.")
            shape = kwargs.pop("batch_size")
        if len(args) > 1 or (args and not isinstance(args[0], (Mapping, Composite))):
            raise TypeError(f"Composite takes one mapping of specs, or keyword arguments, but got {args!r}.")
        self._specs: dict[str, Any] = {}
        self._shape = as_size(shape)
        self.device = None if device is None else as_device(device)
        for entries in (*args, kwargs):
            for key, spec in entries.items():
                self.set(key, spec)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        self._check_unlocked()
        size = as_size(shape)
        self._specs = {name: self._fitted(name, spec, size) for name, spec in self._specs.items()}
        self._shape = size

    @property
    def batch_size(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all the entries have, or None."""
        dtypes = {spec.dtype for spec in self.values(True, True) if spec is not None}
        return dtypes.pop() if len(dtypes) == 1 else None

    @staticmethod
    def _fitted(name: str, spec: Any, shape: torch.Size) -> Any:
        if spec is None or spec.shape[: len(shape)] == shape:
            return spec
        if isinstance(spec, Composite) and shape[: spec.ndim] == spec.shape:
            spec = spec.clone()
            spec.shape = shape
            return spec
        raise ValueError(
            f"The spec of {name!r} has shape {list(spec.shape)}, which does not begin with the Composite's "
            f"shape, {list(shape)}. Expand it first."
        )

    def set(self, name: NestedKey, spec: Any) -> Composite:
        """Set an entry, making the Composites on the way to it."""
        self._check_unlocked()
        first, *rest = _path(name)
        if rest:
            child = self._specs.get(first)
            if child is None:
                child = self.empty()
            elif not isinstance(child, Composite):
                raise KeyError(
                    f"Cannot set {name!r}: {first!r} is a {type(child).__name__}, not a Composite."
                )
            self._specs[first] = child.set(tuple(rest), spec)
            return self
        if isinstance(spec, Mapping):
            spec = Composite(spec, shape=self.shape, device=self.device)
        if spec is not None and not hasattr(spec, "is_in"):
            raise TypeError(f"The entry {name!r} must be a spec or None, but got {type(spec).__name__}.")
        if spec is not None and self.device is not None and spec.device != self.device:
            if spec.device is not None:
                raise RuntimeError(
                    f"The spec of {name!r} is on {spec.device}, but the Composite is on {self.device}. "
                    "Move it with .to(device)."
                )
            spec = spec.to(self.device)
        self._specs[first] = self._fitted(first, spec, self.shape)
        return self

    def get(self, item: NestedKey, default: Any = _NO_DEFAULT) -> Any:
        """An entry; if there is none, ``default``, or a ``KeyError`` where none is given."""
        spec: Any = self
        for name in (item,) if isinstance(item, str) else _path(item):
            if not isinstance(spec, Composite) or name not in spec._specs:
                if default is _NO_DEFAULT:
                    raise KeyError(f"No spec has the key {item!r}. The keys are {self.keys(True, True)}.")
                return default
            spec = spec._specs[name]
        return spec

    def pop(self, key: NestedKey, default: Any = _NO_DEFAULT) -> Any:
        """Remove an entry and return it."""
        spec = self.get(key, default)
        if key in self:
            del self[key]
        return spec

    def __getitem__(self, idx: Any) -> Any:
        return self.get(idx) if _is_key(idx) else super().__getitem__(idx)

    def __setitem__(self, key: NestedKey, spec: Any) -> None:
        self.set(key, spec)

    def __delitem__(self, key: NestedKey) -> None:
        self.get(key)
        *parents, name = _path(key)
        owner = self.get(tuple(parents)) if parents else self
        owner._check_unlocked()
        del owner._specs[name]

    def _check_unlocked(self) -> None:
        if self.is_locked:
            raise RuntimeError("This Composite is locked. Call unlock_(), or change a clone().")

    def _set_locked(self, locked: bool, recurse: bool | None) -> Composite:
        for spec in [self] if recurse is False else [self, *self.values(True)]:
            if isinstance(spec, Composite):
                spec.is_locked = locked
        return self

    def lock_(self, recurse: bool | None = None) -> Composite:
        """Refuse to set or remove entries; unless ``recurse`` is False, in nested Composites too."""
        return self._set_locked(True, recurse)

    def unlock_(self, recurse: bool | None = None) -> Composite:
        """Undo ``lock_``."""
        return self._set_locked(False, recurse)

    @property
    def locked(self) -> bool:
        return self.is_locked

    def __contains__(self, item: Any) -> bool:
        """Whether a key has an entry, or a TensorDict is in the spec."""
        return self.get(item, self) is not self if _is_key(item) else self.is_in(item)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Any, Any]]:
        """Pairs of key and spec. ``include_nested`` descends; ``leaves_only`` leaves out the Composites."""
        found: list[tuple[Any, Any]] = []
        for name, spec in self._specs.items():
            if include_nested and isinstance(spec, Composite):
                found += [((name, *_path(key)), entry) for key, entry in spec.items(True, leaves_only)]
            if not (leaves_only and isinstance(spec, Composite)):
                found.append((name, spec))
        return found

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        """The keys of ``items``."""
        return _Keys([key for key, _ in self.items(include_nested, leaves_only)])

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        """The specs of ``items``."""
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def is_empty(self, recurse: bool = False) -> bool:
        """Whether there is no entry; with ``recurse``, no entry other than empty Composites."""
        return not (self.items(True, True) if recurse else self._specs)

    def empty(self) -> Composite:
        """A Composite of this shape and device, with no entries."""
        return Composite(shape=self.shape, device=self.device)

    def update(self, dict_or_spec: Composite | Mapping[Any, Any]) -> Composite:
        """Set copies of another's entries, merging nested Composites."""
        for key, spec in dict_or_spec.items():
            ours = self.get(key, None)
            if isinstance(ours, Composite) and isinstance(spec, (Composite, Mapping)):
                ours.update(spec)
            else:
                self.set(key, spec.to(self.device).clone() if isinstance(spec, TensorSpec) else spec)
        return self

    def select(self, *keys: NestedKey, strict: bool = True) -> Composite:
        """A copy with these entries alone. Unless ``strict``, missing keys are passed over."""
        out = self.empty()
        for key in keys:
            if strict or key in self:
                *parents, _ = path = _path(key)
                spec = self.get(key)
                for depth in range(1, len(parents) + 1):
                    if path[:depth] not in out:
                        out.set(path[:depth], self.get(path[:depth]).empty())
                out.set(key, None if spec is None else spec.clone())
        return out

    def exclude(self, *keys: NestedKey) -> Composite:
        """A copy without these entries."""
        out = self.clone()
        for key in keys:
            out.pop(key, None)
        return out

    def separates(self, *keys: NestedKey, default: Any = None) -> Composite | None:
        """Move these entries into a new Composite; None if there are none. ``default`` stands for one."""
        out = self.empty()
        for key in keys:
            if (spec := self.pop(key, default)) is not None:
                out.set(key, spec)
        return out or None

    def _present(self) -> list[tuple[str, Any]]:
        return [(name, spec) for name, spec in self._specs.items() if spec is not None]

    def _build(self, method: str, shape: Shape | None) -> TensorDict:
        size = as_size(shape)
        values = {name: getattr(spec, method)(size) for name, spec in self._present()}
        return TensorDict(values, size + self.shape, device=self.device)

    def rand(self, shape: Shape | None = None) -> TensorDict:
        return self._build("rand", shape)

    def zero(self, shape: Shape | None = None) -> TensorDict:
        return self._build("zero", shape)

    def one(self, shape: Shape | None = None) -> TensorDict:
        return self._build("one", shape)

    def rand_update(self, val: TensorDictBase) -> TensorDictBase:
        """Put random values in ``val``, and return it."""
        return val.update(self.rand(val.shape[: val.ndim - self.ndim]))

    def zeros_update(self, val: TensorDictBase) -> TensorDictBase:
        """Put zeros in ``val``, and return it."""
        return val.update(self.zero(val.shape[: val.ndim - self.ndim]))

    def ones_update(self, val: TensorDictBase) -> TensorDictBase:
        """Put ones in ``val``, and return it."""
        return val.update(self.one(val.shape[: val.ndim - self.ndim]))

    def cardinality(self) -> Any:
        counts = [spec.cardinality() for _, spec in self._present()]
        return math.prod(counts) if counts else 0

    def enumerate(self, use_mask: bool = False) -> TensorDict:
        values = {name: spec.enumerate(use_mask) for name, spec in self._present()}
        if not values:
            return self.zero((0,))
        ranges = [torch.arange(len(each), device=each.device) for each in values.values()]
        picks = torch.cartesian_prod(*ranges).reshape(-1, len(ranges))
        chosen = {name: each[at] for (name, each), at in zip(values.items(), picks.T, strict=True)}
        return TensorDict(chosen, (len(picks), *self.shape), device=self.device)

    def type_check(self, value: Any, selected_keys: Any = None) -> None:
        """Raise ``TypeError`` unless the entries of ``value``, or ``selected_keys``, have these dtypes."""
        if isinstance(selected_keys, str):
            value = {selected_keys: value} if isinstance(value, torch.Tensor) else value
            selected_keys = [selected_keys]
        for name, spec in self._present():
            if selected_keys is None or name in selected_keys:
                spec.type_check(value[name], None if isinstance(spec, Composite) else name)

    def is_in(self, val: Any) -> bool:
        """Whether every entry of the spec is in ``val``, and allowed. ``val`` may have other keys too."""
        return hasattr(val, "get") and all(
            (isinstance(spec, Composite) and spec.is_empty(True)) or spec.is_in(val.get(name, None))
            for name, spec in self._present()
        )

    def project(self, val: TensorDictBase) -> TensorDictBase:
        """Project each entry, and put the result in ``val``, which is returned."""
        for name, spec in self._present():
            val.set(name, spec.project(val[name]))
        return val

    def encode(self, val: Any, *, ignore_device: bool = False) -> TensorDict:
        values = {key: self.get(key).encode(item, ignore_device=ignore_device) for key, item in val.items()}
        return TensorDict(values, self.shape, None if ignore_device else self.device, non_blocking=False)

    def to_numpy(self, val: Any, safe: bool | None = None) -> dict[str, Any]:
        return {key: self.get(key).to_numpy(item, safe) for key, item in val.items()}

    def _mapped(self, change: Callable[[Any], Any], shape: torch.Size, device: Any) -> Composite:
        out = Composite(shape=shape)
        out.device = device
        out._specs = {name: None if spec is None else change(spec) for name, spec in self._specs.items()}
        return out

    def clone(self) -> Composite:
        return self._mapped(lambda spec: spec.clone(), self.shape, self.device)

    def _at_step(self, step: Any, shape: torch.Size) -> Composite:
        if all(getattr(spec, "_mask_key", None) is None for spec in self.values(True, True)):
            return self
        out = self.expand(shape)
        return out._mapped(lambda spec: spec._at_step(step, spec.shape), shape, self.device)

    def _sharing_leaves(self) -> Composite:
        """A copy of the Composites alone."""
        return self._mapped(
            lambda spec: spec._sharing_leaves() if isinstance(spec, Composite) else spec,
            self.shape,
            self.device,
        )

    def to(self, dest: torch.dtype | Device | None) -> Composite:
        if dest is None:
            return self
        device = self.device if isinstance(dest, torch.dtype) else as_device(dest)
        if not isinstance(dest, torch.dtype) and device == self.device:
            return self
        return self._mapped(lambda spec: spec.to(dest).clone(), self.shape, device)

    def clear_device_(self) -> Composite:
        """Let the entries be on any device."""
        self.device = None
        for spec in self._specs.values():
            if isinstance(spec, Composite):
                spec.clear_device_()
        return self

    def _transformed(self, op: ShapeOp) -> Composite:
        return self._mapped(lambda spec: spec._transformed(op), self._shape_after(op), self.device)

    def _stack_unequal(self, specs: Sequence[Any], dim: int, key: tuple[str, ...]) -> Any:
        if any(set(spec) != set(self) for spec in specs):
            return None
        parts = {name: stack([spec[name] for spec in specs], dim, key=(*key, name)) for name in self}
        return Composite(parts, shape=(*self.shape[:dim], len(specs), *self.shape[dim:]), device=self.device)

    def _describe(self) -> tuple[Any, ...]:
        return Composite, self.shape, self.device, self._specs

    def __repr__(self) -> str:
        lines = [f"{name}: {spec!r}" for name, spec in self._specs.items()]
        body = ",\n".join([*lines, f"device={self.device}", f"shape={self.shape}"])
        return f"Composite(\n{textwrap.indent(body, '    ')})"
