"""Specs of numbers that lie between two bounds."""

from __future__ import annotations

import math
from abc import ABCMeta
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlrs._torch import has_dispatch_mode
from rlrs._transfer import beside
from rlrs.data.tensor_specs._base import (
    Device,
    S,
    Shape,
    ShapeOp,
    TensorSpec,
    as_device,
    as_dtype,
    as_size,
    as_tensor,
)


@dataclass(eq=False, repr=False)
class ContinuousBox:
    """The inclusive bounds of a spec, each of the spec's shape."""

    low: Tensor
    high: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.low, self.high))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ContinuousBox)
            and torch.equal(self.low.cpu(), other.low.cpu())
            and torch.equal(self.high.cpu(), other.high.cpu())
        )

    def __repr__(self) -> str:
        low, high = (
            f"Tensor(shape={list(bound.shape)})"
            if bound.is_meta or bound.numel() > 8
            else repr(bound.tolist())
            for bound in self
        )
        return f"ContinuousBox(low={low}, high={high})"


def _domain(dtype: torch.dtype) -> str:
    return "continuous" if dtype.is_floating_point else "discrete"


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return False, True
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def _as_bound(value: Any, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """``value`` in ``dtype``. Infinity becomes an integer type's limit, and nothing wraps around."""
    bound = as_tensor(value, None, None)
    if dtype.is_floating_point or bound.dtype == dtype or bound.is_meta:
        return bound.to(device, dtype)
    (least, most), wide = _limits(dtype), bound.detach().cpu().double()
    if not (wide.isinf() | ((wide >= float(least)) & (wide <= float(most)))).all():
        raise ValueError(f"The bound {value} is outside {dtype}, which runs from {least} to {most}.")
    out = bound.cpu().to(dtype).numpy().copy()
    out[(wide <= float(least)).numpy()], out[(wide >= float(most)).numpy()] = least, most
    return torch.from_numpy(out).to(device or bound.device)


class _Interval(TensorSpec):
    """A spec whose domain follows its dtype."""

    def to(self: S, dest: torch.dtype | Device | None) -> S:
        out = TensorSpec.to(self, dest)
        if out.dtype.is_floating_point != self.dtype.is_floating_point:
            out.domain = _domain(out.dtype)
        return out


class Bounded(_Interval):
    """Numbers from ``low`` to ``high``, both included.

    Args:
        low: A number, array or tensor; it is broadcast to ``shape``. With an integer dtype, infinity
            stands for the dtype's limit.
        high: Likewise.
        shape: By default, that of the bounds.
        device: Where values are made.
        dtype: By default, torch's default floating type.
        domain: "continuous" or "discrete"; by default, what the dtype suggests.

    >>> Bounded(-1, 1, shape=(2,)).project(torch.tensor([0.5, 3.0]))
    tensor([0.5000, 1.0000])
    """

    def __init__(
        self,
        low: Any = None,
        high: Any = None,
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = None,
        *,
        domain: str | None = None,
    ) -> None:
        if low is None or high is None:
            raise TypeError("Bounded needs both low and high. For no bounds, use Unbounded.")
        dtype, device = as_dtype(dtype), as_device(device)
        low, high = _as_bound(low, dtype, device), _as_bound(high, dtype, device)
        if shape is None and low.ndim == high.ndim == 0:
            raise RuntimeError("Bounded got two scalar bounds and no shape. Pass shape=, such as (1,) or ().")
        try:
            size = torch.broadcast_shapes(low.shape, high.shape) if shape is None else as_size(shape)
            space = ContinuousBox(low.expand(size).clone(), high.expand(size).clone())
        except RuntimeError:
            raise RuntimeError(
                f"Bounds of shapes {list(low.shape)} and {list(high.shape)} do not broadcast to "
                f"{'each other' if shape is None else list(as_size(shape))}."
            ) from None
        if device.type != "meta" and not bool((space.low <= space.high).all()):
            raise ValueError(f"Bounded needs low <= high everywhere, but got low={low} and high={high}.")
        super().__init__(size, space, device, dtype, domain or _domain(dtype))

    @property
    def low(self) -> Tensor:
        return self.space.low

    @property
    def high(self) -> Tensor:
        return self.space.high

    def rand(self, shape: Shape | None = None) -> Tensor:
        """Uniform between the bounds; where one is infinite, normal, folded at the other."""
        size, (low, high) = as_size(shape) + self.shape, self.space
        if not self.dtype.is_floating_point:
            low64, span = low.double(), high.double() - low.double() + 1
            draw = (torch.rand(size, dtype=torch.float64, device=self.device) * span).floor() + low64
            return self.project(draw.clamp(max=2.0**63 - 1024).long()).to(self.dtype)
        fraction, span = torch.rand(size, dtype=self.dtype, device=self.device), high - low
        is_traced = torch.compiler.is_compiling() or has_dispatch_mode()
        if not is_traced and self.device.type == "cpu" and span.sum().isfinite():
            return torch.minimum(fraction * span + low, high)
        # The normal values come from the same draw, so finite bounds give the same values on both paths.
        normal = torch.special.ndtri(fraction.float().clamp(1e-7, 1 - 1e-7)).to(self.dtype)
        has_low, has_high = low.isfinite(), high.isfinite()
        between = torch.where(span.isfinite(), fraction * span + low, fraction * high + (1 - fraction) * low)
        above = torch.where(has_high, between, low + normal.abs())
        return self.project(torch.where(has_low, above, torch.where(has_high, high - normal.abs(), normal)))

    def project(self, val: Tensor) -> Tensor:
        low, high = beside(self.space.low, val), beside(self.space.high, val)
        return self._unbroadcast(val, torch.clamp(val, low, high))

    def _allows(self, val: Tensor) -> Tensor | bool:
        if val.shape[val.ndim - self.ndim :] != self.shape:
            return False
        return ((val >= beside(self.low, val)) & (val <= beside(self.high, val))).all()

    def _map_tensors(self, op: ShapeOp) -> None:
        low, high = (_as_bound(op(bound.expand(self.shape)), self.dtype) for bound in self.space)
        self.space = ContinuousBox(low, high)

    def cardinality(self) -> float:
        """Infinite, whatever the dtype."""
        return math.inf

    def _stack_unequal(self, specs: Sequence[Any], dim: int, key: tuple[str, ...]) -> Any:
        if any((spec.dtype, spec.device) != (self.dtype, self.device) for spec in specs):
            return None
        low, high = (torch.stack(each, dim) for each in zip(*[spec.space for spec in specs], strict=True))
        return Bounded(low, high, device=self.device, dtype=self.dtype, domain=self.domain)


class Unbounded(_Interval):
    """Any value of a dtype.

    Args:
        shape: The shape of a value.
        device: Where values are made.
        dtype: By default, torch's default floating type.
        domain: "continuous" or "discrete"; by default, what the dtype suggests.

    >>> Unbounded((3,)).rand((5,)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        shape: Shape = (1,),
        device: Device | None = None,
        dtype: Any = None,
        *,
        domain: str | None = None,
    ) -> None:
        super().__init__(shape, None, device, dtype, domain or _domain(as_dtype(dtype)))

    @property
    def space(self) -> ContinuousBox:
        """The limits of the dtype."""
        limits = torch.tensor(_limits(self.dtype), dtype=self.dtype, device=self.device)
        return ContinuousBox(limits[0].expand(self.shape), limits[1].expand(self.shape))

    @space.setter
    def space(self, space: None) -> None:
        if space is not None:
            raise AttributeError("An Unbounded spec has no bounds to set. Use Bounded.")

    def rand(self, shape: Shape | None = None) -> Tensor:
        """Standard normal for floating types; otherwise uniform from 0 to the largest value."""
        size = as_size(shape) + self.shape
        if self.dtype.is_floating_point:
            return torch.randn(size, dtype=self.dtype, device=self.device)
        return torch.empty(size, dtype=self.dtype, device=self.device).random_()

    def project(self, val: Tensor) -> Tensor:
        return val

    def _describe(self) -> tuple[Any, ...]:
        return Unbounded, self.shape, self.dtype, self.device, self.domain


class _OfOneDomain(ABCMeta):
    """Makes a class that names a ``_DOMAIN`` stand for every ``Unbounded`` of that domain."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if "_DOMAIN" not in vars(cls):
            return super().__instancecheck__(instance)
        return isinstance(instance, Unbounded) and instance.domain == vars(cls)["_DOMAIN"]


class UnboundedContinuous(Unbounded, metaclass=_OfOneDomain):
    """``Unbounded``. Every one whose domain is continuous is an instance."""

    _DOMAIN = "continuous"


class UnboundedDiscrete(Unbounded, metaclass=_OfOneDomain):
    """``Unbounded``, of int64 by default. Every one whose domain is discrete is an instance."""

    _DOMAIN = "discrete"

    def __init__(
        self,
        shape: Shape = (1,),
        device: Device | None = None,
        dtype: Any = torch.int64,
        *,
        domain: str | None = None,
    ) -> None:
        super().__init__(shape, device, dtype, domain=domain)
