"""Specs of choices among finitely many values, as indices or as one-hot vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlrs._arguments import require_defaults
from rlrs._transfer import beside
from rlrs.data.tensor_specs._base import Device, Shape, ShapeOp, TensorSpec, as_size, as_tensor


@dataclass(frozen=True)
class CategoricalBox:
    """The choices ``0, ..., n - 1``."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", int(self.n))
        if self.n < 1:
            raise ValueError(f"A discrete spec needs at least one choice, but got n={self.n}.")


def _one_hot(index: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    return (index.unsqueeze(-1) == torch.arange(n, device=index.device)).to(dtype)


def _argmax(vector: Tensor) -> Tensor:
    return (vector.view(torch.uint8) if vector.dtype == torch.bool else vector).argmax(-1)


def _rounded(val: Tensor) -> Tensor:
    return val.nan_to_num().round() if val.is_floating_point() else val


def as_mask(mask: Tensor) -> Tensor:
    """A mask of integers, as Gymnasium's are, as bool. Floats may be meant to be added, so they stay."""
    return mask if mask.is_floating_point() else mask.bool()


def _draw_allowed(mask: Tensor, size: torch.Size) -> Tensor:
    """For each element of ``size``, the index of one true entry of ``mask``, drawn uniformly."""
    n = mask.shape[-1]
    return torch.multinomial(mask.expand(*size, n).reshape(-1, n).float(), 1).reshape(size)


def _unmasked(index: Tensor, mask: Tensor) -> Tensor:
    return (_one_hot(index, mask.shape[-1], torch.bool) & beside(mask, index)).any(-1)


def _require_last(owner: TensorSpec, shape: torch.Size, size: int) -> None:
    if not shape or shape[-1] != size:
        raise ValueError(f"The shape of this {type(owner).__name__} must end with {size}, not {list(shape)}.")


def _require_choices(index: Tensor, n: Tensor | int) -> None:
    if not bool(((index >= 0) & (index < n)).all()):
        raise ValueError(f"Cannot encode {index.tolist()}: a choice must be at least 0 and less than {n}.")


class _Choice(TensorSpec):
    """One of ``n`` choices, of which a mask may forbid some."""

    mask: Tensor | None = None

    @property
    def n(self) -> int:
        return self.space.n

    def _mask_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.n)

    def update_mask(self, mask: Tensor | None) -> None:
        """Allow only the choices at which ``mask``, bool ``[..., n]``, is true. None allows all."""
        if mask is not None:
            mask = as_mask(mask)
            if mask.dtype != torch.bool or mask.shape[-1:] != (self.n,):
                raise ValueError(
                    f"A mask must be bool or integers, and end with {self.n}, but got {mask.dtype} "
                    f"{list(mask.shape)}."
                )
            mask = (mask.to(self.device) if mask.is_cpu else mask).expand(self._mask_shape())
        self.mask = mask

    def _map_tensors(self, op: ShapeOp) -> None:
        if self.mask is not None:
            self.mask = op(self.mask)

    def _describe(self) -> tuple[Any, ...]:
        return *super()._describe(), None if self.mask is None else self.mask.tolist()


class Categorical(_Choice):
    """Indices from 0 to ``n - 1``.

    Args:
        n: The number of choices.
        shape: The shape of a value; by default a scalar.
        device: Where values are made.
        dtype: The type of an index. ``Categorical(2, dtype=torch.bool)`` is a flag.
        mask: Bool ``[*shape, n]``; false forbids a choice.

    >>> Categorical(3).project(torch.tensor([1, 7]))
    tensor([1, 2])
    """

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = torch.int64,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__(shape, CategoricalBox(n), device, dtype, "discrete")
        self.update_mask(mask)

    def rand(self, shape: Shape | None = None) -> Tensor:
        size = as_size(shape) + self.shape
        if self.mask is None:
            return torch.randint(0, self.space.n, size, dtype=self.dtype, device=self.device)
        return _draw_allowed(self.mask, size).to(self.device, self.dtype)

    def project(self, val: Tensor) -> Tensor:
        index = _rounded(val).clamp(0, self.n - 1).long()
        if self.mask is not None:
            mask = beside(self.mask, val)
            index = torch.where(_unmasked(index, mask), index, _draw_allowed(mask, index.shape))
        return self._unbroadcast(val, index.to(self.dtype))

    def _allows(self, val: Tensor) -> Tensor:
        index = val.long()
        allowed = (index >= 0) & (index < self.n) if self.mask is None else _unmasked(index, self.mask)
        return (allowed & (index == val)).all()

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as one-hot vectors."""
        if safe:
            self.assert_is_in(val)
        return torch.nn.functional.one_hot(val.long(), self.n).bool()

    def to_one_hot_spec(self) -> OneHot:
        return OneHot(self.n, (*self.shape, self.n), self.device, mask=self.mask)


class Binary(Categorical):
    """Vectors of ``n`` zeros and ones: Gymnasium's ``MultiBinary``.

    Args:
        n: The length of a vector; by default, the end of ``shape``.
        shape: By default ``(n,)``.
        device: Where values are made.
        dtype: The type of a value.
    """

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise TypeError("Binary needs n or shape.")
        super().__init__(2, n if shape is None else shape, device, dtype)
        if n:
            _require_last(self, self.shape, n)


class OneHot(_Choice):
    """Vectors of length ``n`` with a single one. ``encode`` takes an index, and ``to_numpy`` gives one.

    Args:
        n: The number of choices.
        shape: It ends with ``n``; by default ``(n,)``.
        device: Where values are made.
        dtype: The type of a value.
        use_register: Not implemented.
        mask: Bool, of shape ``shape``; false forbids a choice.

    >>> OneHot(3).encode(1)
    tensor([False,  True, False])
    """

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = torch.bool,
        use_register: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        require_defaults("OneHot", use_register=(use_register, False))
        super().__init__(n if shape is None else shape, CategoricalBox(n), device, dtype, "discrete")
        self._check_shape(self.shape)
        self.update_mask(mask)

    def _check_shape(self, shape: torch.Size) -> None:
        _require_last(self, shape, self.n)

    def _mask_shape(self) -> tuple[int, ...]:
        return self.shape

    def rand(self, shape: Shape | None = None) -> Tensor:
        size, n = as_size(shape) + self.shape[:-1], self.space.n
        if self.mask is None:
            return _one_hot(torch.randint(n, size, device=self.device), n, self.dtype)
        return _one_hot(_draw_allowed(self.mask, size).to(self.device), n, self.dtype)

    def project(self, val: Tensor) -> Tensor:
        scores = val if self.mask is None else val.float().masked_fill(~beside(self.mask, val), -math.inf)
        return self._unbroadcast(val, _one_hot(_argmax(scores), self.n, self.dtype))

    def _allows(self, val: Tensor) -> bool:
        return val.shape[-1] == self.n and torch.equal(val, self.project(val))

    def encode(self, val: Any, *, ignore_device: bool = False) -> Tensor:
        index = as_tensor(val, torch.int64, None if ignore_device else self.device)
        _require_choices(index, self.n)
        return _one_hot(index, self.n, self.dtype)

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return self.to_categorical(val, safe).cpu().numpy()

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as indices."""
        if safe:
            self.assert_is_in(val)
        return _argmax(val)

    def to_categorical_spec(self) -> Categorical:
        return Categorical(self.n, self.shape[:-1], self.device, mask=self.mask)


class MultiCategorical(TensorSpec):
    """Several indices, each with its own number of choices: Gymnasium's ``MultiDiscrete``.

    Args:
        nvec: The number of choices of each index.
        shape: It ends with the shape of ``nvec``, which is the default.
        device: Where values are made.
        dtype: The type of an index.
        mask: Not implemented.
        remove_singleton: Not implemented: a value always has the spec's shape.
    """

    def __init__(
        self,
        nvec: Sequence[int] | Tensor | int,
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = torch.int64,
        mask: Tensor | None = None,
        remove_singleton: bool = True,
    ) -> None:
        require_defaults("MultiCategorical", mask=(mask, None), remove_singleton=(remove_singleton, True))
        counts = torch.atleast_1d(as_tensor(nvec, torch.int64, None))
        super().__init__(counts.shape if shape is None else shape, None, device, dtype, "discrete")
        _require_last(self, self.shape, counts.shape[-1])
        self.nvec = counts.expand(self.shape).to(self.device)
        self._map_tensors(torch.clone)

    def _map_tensors(self, op: ShapeOp) -> None:
        def boxes(counts: Any) -> Any:
            return [boxes(row) for row in counts] if isinstance(counts, list) else CategoricalBox(counts)

        self.nvec = op(self.nvec)
        self.space = boxes(self.nvec.tolist())

    def rand(self, shape: Shape | None = None) -> Tensor:
        draw = torch.randint(2**62, as_size(shape) + self.shape, device=self.device)
        return (draw % self.nvec).to(self.dtype)

    def project(self, val: Tensor) -> Tensor:
        index = torch.minimum(_rounded(val).clamp(min=0), beside(self.nvec, val) - 1)
        return self._unbroadcast(val, index.to(self.dtype))

    def _allows(self, val: Tensor) -> bool:
        return torch.equal(val, self.project(val))


class MultiOneHot(TensorSpec):
    """Several one-hot vectors, end to end. ``encode`` takes their indices, and ``to_numpy`` gives them.

    Args:
        nvec: The length of each vector.
        shape: It ends with ``sum(nvec)``; by default ``(sum(nvec),)``.
        device: Where values are made.
        dtype: The type of a value.
        use_register, mask: Not implemented.
    """

    def __init__(
        self,
        nvec: Sequence[int],
        shape: Shape | None = None,
        device: Device | None = None,
        dtype: Any = torch.bool,
        use_register: bool = False,
        mask: Tensor | None = None,
    ) -> None:
        require_defaults("MultiOneHot", use_register=(use_register, False), mask=(mask, None))
        self.nvec = [int(n) for n in nvec]
        space = [CategoricalBox(n) for n in self.nvec]
        super().__init__(sum(self.nvec) if shape is None else shape, space, device, dtype, "discrete")
        self._check_shape(self.shape)

    def _check_shape(self, shape: torch.Size) -> None:
        _require_last(self, shape, sum(self.nvec))

    def _join(self, indices: Sequence[Tensor]) -> Tensor:
        return torch.cat([_one_hot(i, n, self.dtype) for i, n in zip(indices, self.nvec, strict=True)], -1)

    def rand(self, shape: Shape | None = None) -> Tensor:
        size = as_size(shape) + self.shape[:-1]
        return self._join([torch.randint(n, size, device=self.device) for n in self.nvec])

    def project(self, val: Tensor) -> Tensor:
        return self._join(self.to_categorical(val).unbind(-1))

    def _allows(self, val: Tensor) -> bool:
        return val.shape[-1] == self.shape[-1] and torch.equal(val, self.project(val))

    def encode(self, val: Any, *, ignore_device: bool = False) -> Tensor:
        index = as_tensor(val, torch.int64, None if ignore_device else self.device)
        if index.shape[-1:] != (len(self.nvec),):
            raise ValueError(f"Cannot encode shape {list(index.shape)}: expected {len(self.nvec)} indices.")
        _require_choices(index, torch.tensor(self.nvec, device=index.device))
        return self._join(index.unbind(-1))

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return self.to_categorical(val, safe).cpu().numpy()

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as indices, ``[..., len(nvec)]``."""
        if safe:
            self.assert_is_in(val)
        return torch.stack([_argmax(part) for part in val.split(self.nvec, -1)], -1)
