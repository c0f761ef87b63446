"""What all specs share: conversion of values, and shape operations that mirror a tensor's."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

S = TypeVar("S", bound="TensorSpec")
Shape = int | Sequence[int]
Device = torch.device | str | int
DEVICE_TYPING = Device
ShapeOp = Callable[[Tensor], Tensor]


def as_size(shape: Shape | None) -> torch.Size:
    if shape is None:
        return torch.Size()
    return torch.Size([shape] if isinstance(shape, (int, np.integer)) else shape)


def as_device(device: Device | None) -> torch.device:
    """The device that a tensor made on ``device`` reports, so that "cuda" equals "cuda:0"."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.index is None and device.type not in ("cpu", "meta"):
        return torch.empty(0, device=device).device
    return device


def as_dtype(dtype: Any) -> torch.dtype:
    if dtype is None:
        return torch.get_default_dtype()
    if isinstance(dtype, torch.dtype):
        return dtype
    return torch.from_numpy(np.empty(0, dtype=dtype)).dtype


def as_tensor(value: Any, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    """A tensor that shares no memory with an array, which a simulator may reuse."""
    if isinstance(value, Tensor):
        return value.to(dtype=dtype, device=device)
    return torch.from_numpy(np.array(value, order="C")).to(dtype=dtype, device=device)


def _unpack(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape


class TensorSpec(ABC):
    """The set of values that a tensor may take.

    A value may have more leading dimensions than ``shape``. Shape operations (``expand``, ``squeeze``,
    indexing and so on) return the spec of a value to which the same operation was applied.
    """

    shape: torch.Size
    space: Any
    device: Any
    dtype: Any
    domain: str

    def __init__(
        self,
        shape: Shape | None,
        space: Any,
        device: Device | None = None,
        dtype: Any = None,
        domain: str = "",
    ) -> None:
        self.shape = as_size(shape)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"A spec has fixed sizes, but got shape {list(self.shape)}.")
        self.space = space
        self.device = as_device(device)
        self.dtype = as_dtype(dtype)
        self.domain = domain

    @abstractmethod
    def rand(self, shape: Shape | None = None) -> Any:
        """A random value of shape ``[*shape, *self.shape]``."""

    @abstractmethod
    def project(self, val: Any) -> Any:
        """``val`` where it is allowed, and elsewhere a nearest allowed value. ``val`` is left as it was."""

    def _allows(self, val: Tensor) -> Tensor | bool:
        """Whether the values of a tensor of the right shape and dtype are allowed."""
        return True

    def _map_tensors(self, op: ShapeOp) -> None:
        """Replace each tensor that the spec holds by ``op`` of it. Its leading dimensions are ``shape``."""
        return None

    def _check_shape(self, shape: torch.Size) -> None:
        """Raise if the spec cannot take this shape."""
        return None

    def _unbroadcast(self, val: Tensor, projected: Tensor) -> Tensor:
        """``projected``, unless the spec's own tensors have given it another shape than ``val``."""
        if projected.shape != val.shape:
            raise ValueError(
                f"Cannot project a value of shape {list(val.shape)}: it does not end with the spec's shape, "
                f"{list(self.shape)}."
            )
        return projected

    def sample(self, shape: Shape | None = None) -> Any:
        """The same as ``rand``."""
        return self.rand(shape)

    def zero(self, shape: Shape | None = None) -> Any:
        """Zeros of shape ``[*shape, *self.shape]``, whether or not zero is allowed."""
        return torch.zeros(as_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def zeros(self, shape: Shape | None = None) -> Any:
        """The same as ``zero``."""
        return self.zero(shape)

    def one(self, shape: Shape | None = None) -> Any:
        """Ones of shape ``[*shape, *self.shape]``."""
        return self.zero(shape).fill_(1)

    def ones(self, shape: Shape | None = None) -> Any:
        """The same as ``one``."""
        return self.one(shape)

    def is_in(self, val: Any) -> bool:
        """Whether ``val`` has this dtype, ends with this shape and holds only allowed values.

        Except in ``Bounded``, a size of 1 in the spec's shape stands for any size.
        """
        if not isinstance(val, Tensor) or val.dtype != self.dtype or val.ndim < self.ndim:
            return False
        trailing = val.shape[val.ndim - self.ndim :]
        if any(ours not in (1, theirs) for ours, theirs in zip(self.shape, trailing, strict=True)):
            return False
        return bool(self._allows(val))

    def contains(self, item: Any) -> bool:
        """The same as ``is_in``."""
        return self.is_in(item)

    def __contains__(self, item: Any) -> bool:
        return self.is_in(item)

    def assert_is_in(self, value: Any) -> None:
        """Raise ``AssertionError`` unless ``is_in(value)``."""
        if not self.is_in(value):
            raise AssertionError(f"The value {value!r} is not in {self!r}.")

    def _at_step(self, step: Any, shape: torch.Size) -> Any:
        """This spec for a value of ``shape`` in the TensorDict ``step``, which may hold its mask."""
        return self

    def type_check(self, value: Any, key: Any = None) -> None:
        """Raise ``TypeError`` unless ``value`` has this dtype."""
        if value.dtype != self.dtype:
            what = "The value" if key is None else repr(key)
            raise TypeError(f"{what} has dtype {value.dtype}, but its spec says {self.dtype}.")

    def cardinality(self) -> Any:
        """The number of values."""
        raise NotImplementedError(f"The values of a {type(self).__name__} spec cannot be counted.")

    def enumerate(self, use_mask: bool = False) -> Any:
        """Every value, along a new first dimension; with ``use_mask``, those that the mask allows."""
        raise NotImplementedError(f"The values of a {type(self).__name__} spec cannot be listed.")

    def encode(self, val: Any, *, ignore_device: bool = False) -> Any:
        """Turn what a simulator returns into a tensor of this shape and dtype. A tensor passes as it is."""
        if isinstance(val, Tensor):
            return val
        return self._fit(as_tensor(val, self.dtype, None if ignore_device else self.device))

    def _fit(self, val: Tensor) -> Tensor:
        if val.numel() != self.shape.numel():
            raise RuntimeError(
                f"Cannot encode a value of shape {list(val.shape)} with a spec of shape {list(self.shape)}."
            )
        return val.reshape(self.shape)

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """The inverse of ``encode``. With ``safe=True``, a value outside the spec raises."""
        if safe:
            self.assert_is_in(val)
        return val.detach().cpu().numpy()

    def clone(self: S) -> S:
        """A copy that shares nothing with this spec."""
        out = copy.copy(self)
        out._map_tensors(torch.clone)
        return out

    def to(self: S, dest: torch.dtype | Device | None) -> S:
        """This spec with another dtype, or on another device."""
        if dest is None:
            return self
        name, target = ("dtype", dest) if isinstance(dest, torch.dtype) else ("device", as_device(dest))
        if getattr(self, name) == target:
            return self
        out = self.clone()
        setattr(out, name, target)
        out._map_tensors(lambda tensor: tensor.to(out.device))
        return out

    def cpu(self: S) -> S:
        return self.to("cpu")

    def cuda(self: S, device: int | None = None) -> S:
        return self.to("cuda" if device is None else f"cuda:{device}")

    def clear_device_(self: S) -> S:
        """Only a ``Composite`` can be without a device, so this changes nothing."""
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def ndimension(self) -> int:
        return self.ndim

    def _shape_after(self, op: ShapeOp) -> torch.Size:
        return op(torch.empty((), dtype=torch.bool, device="cpu").expand(self.shape)).shape

    def _transformed(self: S, op: ShapeOp) -> S:
        """The spec of ``op(value)``. ``op`` must leave alone any dimensions that follow ``shape``."""
        shape = self._shape_after(op)
        self._check_shape(shape)
        out = copy.copy(self)
        out._map_tensors(lambda tensor: op(tensor).clone(memory_format=torch.contiguous_format))
        out.shape = shape
        return out

    def _dim(self, dim: int, extra: int = 0) -> int:
        ndim = self.ndim + extra
        if not -ndim <= dim < ndim:
            raise IndexError(f"Dimension {dim} is out of range for a spec of shape {list(self.shape)}.")
        return dim % ndim

    def expand(self: S, *shape: Any) -> S:
        """Add leading dimensions, or widen those of size 1. ``shape`` is the whole new shape."""
        sizes, ndim = _unpack(shape), self.ndim
        pairs = zip(reversed(self.shape), reversed(sizes), strict=False)
        if len(sizes) < ndim or any(old != 1 and new not in (old, -1) for old, new in pairs):
            raise ValueError(
                f"Cannot expand a spec of shape {list(self.shape)} to {list(sizes)}: "
                "the new shape must end with the old one."
            )
        return self._transformed(lambda tensor: tensor.expand(sizes + tuple(tensor.shape[ndim:])))

    def reshape(self: S, *shape: Any) -> S:
        sizes, ndim = _unpack(shape), self.ndim
        return self._transformed(lambda tensor: tensor.reshape(sizes + tuple(tensor.shape[ndim:])))

    def view(self: S, *shape: Any) -> S:
        """The same as ``reshape``."""
        return self.reshape(*shape)

    def flatten(self: S, start_dim: int, end_dim: int) -> S:
        start, end = self._dim(start_dim), self._dim(end_dim)
        return self._transformed(lambda tensor: tensor.flatten(start, end))

    def unflatten(self: S, dim: int, sizes: Sequence[int]) -> S:
        dim = self._dim(dim)
        return self._transformed(lambda tensor: tensor.unflatten(dim, sizes))

    def squeeze(self: S, dim: int | None = None) -> S:
        dims = range(self.ndim) if dim is None else [self._dim(dim)]
        return self.reshape([size for i, size in enumerate(self.shape) if size != 1 or i not in dims])

    def unsqueeze(self: S, dim: int) -> S:
        dim = self._dim(dim, extra=1)
        return self._transformed(lambda tensor: tensor.unsqueeze(dim))

    def unbind(self: S, dim: int = 0) -> tuple[S, ...]:
        dim = self._dim(dim)
        return tuple(self[(slice(None),) * dim + (i,)] for i in range(self.shape[dim]))

    def __getitem__(self, idx: Any) -> Any:
        index, ndim = idx if isinstance(idx, tuple) else (idx,), self.ndim
        # The trailing slices keep an ellipsis from reaching past the spec's own dimensions.
        return self._transformed(lambda tensor: tensor[index + (slice(None),) * (tensor.ndim - ndim)])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return stack(*args, **(kwargs or {})) if func is torch.stack else NotImplemented

    def _stack_unequal(self, specs: Sequence[Any], dim: int, key: tuple[str, ...]) -> Any:
        """The stack of ``specs``, which have this class and shape; or None if one spec cannot say it."""
        return None

    def _describe(self) -> tuple[Any, ...]:
        return type(self), self.shape, self.dtype, self.device, self.domain, self.space

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._describe() == other._describe()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        names = ("shape", "space", "device", "dtype", "domain")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name, None)}' for name in names)})"


def stack(tensors: Sequence[Any], dim: int = 0, *, key: tuple[str, ...] = ()) -> Any:
    """``torch.stack`` of specs that are equal, or differ only in their bounds. ``key`` is their place."""
    first = tensors[0]
    others = [spec for spec in tensors if spec != first]
    if first is None and not others:
        return None
    if all(isinstance(spec, TensorSpec) and spec.shape == first.shape for spec in tensors):
        dim = first._dim(dim, extra=1)
        if not others:
            return first.unsqueeze(dim).expand(*first.shape[:dim], len(tensors), *first.shape[dim:])
        alike = all(type(spec) is type(first) for spec in others)
        if alike and (stacked := first._stack_unequal(tensors, dim, key)) is not None:
            return stacked
    raise ValueError(
        f"A stack or a batch needs the same specs, apart from their bounds, but got {first} and {others[0]}"
        f"{f' at {key}' if key else ''}."
    )
