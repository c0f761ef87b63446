"""Specs of choices among finitely many values, as indices or as one-hot vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlrs._arguments import require_defaults
from rlrs._transfer import beside
from rlrs.data.tensor_specs._base import Device, Shape, ShapeOp, as_size, as_tensor
from rlrs.data.tensor_specs._choices import (
    CategoricalBox,
    Indices,
    Vectors,
    allowed_index,
    argmax,
    draw_allowed,
    one_hot,
    require_choices,
    require_last,
    rounded,
    unmasked,
)


class Categorical(Indices):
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

    def _mask_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.n)

    def enumerate(self, use_mask: bool = False) -> Tensor:
        return self._in_every_row(self._combinations(use_mask)[:, 0])

    def rand(self, shape: Shape | None = None) -> Tensor:
        size = as_size(shape) + self.shape
        if self.mask is None:
            return torch.randint(0, self.space.n, size, dtype=self.dtype, device=self.device)
        return draw_allowed(self.mask, size).to(self.device, self.dtype)

    def project(self, val: Tensor) -> Tensor:
        index = rounded(val).clamp(0, self.n - 1).long()
        if self.mask is not None:
            index = allowed_index(index, self.mask)
        return self._unbroadcast(val, index.to(self.dtype))

    def _allows(self, val: Tensor) -> Tensor:
        index = val.long()
        allowed = (index >= 0) & (index < self.n) if self.mask is None else unmasked(index, self.mask)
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
            require_last(self, self.shape, n)


class OneHot(Vectors):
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

    def rand(self, shape: Shape | None = None) -> Tensor:
        size, n = as_size(shape) + self.shape[:-1], self.space.n
        if self.mask is None:
            return one_hot(torch.randint(n, size, device=self.device), n, self.dtype)
        return one_hot(draw_allowed(self.mask, size).to(self.device), n, self.dtype)

    def project(self, val: Tensor) -> Tensor:
        return self._unbroadcast(val, one_hot(argmax(self._scores(val)), self.n, self.dtype))

    def encode(self, val: Any, *, ignore_device: bool = False) -> Tensor:
        index = as_tensor(val, torch.int64, None if ignore_device else self.device)
        require_choices(index, self.n)
        return one_hot(index, self.n, self.dtype)

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return self.to_categorical(val, safe).cpu().numpy()

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as indices."""
        if safe:
            self.assert_is_in(val)
        return argmax(val)

    def to_categorical_spec(self) -> Categorical:
        return Categorical(self.n, self.shape[:-1], self.device, mask=self.mask)


class MultiCategorical(Indices):
    """Several indices, each with its own number of choices: Gymnasium's ``MultiDiscrete``.

    Args:
        nvec: The number of choices of each index.
        shape: It ends with the shape of ``nvec``, which is the default.
        device: Where values are made.
        dtype: The type of an index.
        mask: Bool ``[*shape[:-1], sum(nvec)]``, the options end to end; false forbids one.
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
        require_defaults("MultiCategorical", remove_singleton=(remove_singleton, True))
        counts = torch.atleast_1d(as_tensor(nvec, torch.int64, None))
        super().__init__(counts.shape if shape is None else shape, None, device, dtype, "discrete")
        require_last(self, self.shape, counts.shape[-1])
        self.nvec = counts.expand(self.shape).to(self.device)
        self._map_tensors(torch.clone)
        self.update_mask(mask)

    @property
    def n(self) -> Tensor:
        return self.nvec

    def _counts(self) -> list[int]:
        rows = np.array(self.space).reshape(-1, self.shape[-1] if self.ndim else 1)
        if (rows != rows[0]).any():
            raise ValueError(f"This needs the same nvec in every row, but it is {self.nvec.tolist()}.")
        return [box.n for box in rows[0]]

    def _mask_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], sum(self._counts()))

    def _mask_by_index(self, mask: Tensor) -> Tensor:
        """``mask`` as ``[*shape, most options]``."""
        counts = self._counts()
        parts = [pad(part, (0, max(counts) - part.shape[-1])) for part in mask.split(counts, -1)]
        return torch.stack(parts, -2).reshape(*self.nvec.shape, -1)

    def _map_tensors(self, op: ShapeOp) -> None:
        def boxes(counts: Any) -> Any:
            return [boxes(row) for row in counts] if isinstance(counts, list) else CategoricalBox(counts)

        mask = None if self.mask is None else op(self._mask_by_index(self.mask))
        self.nvec = op(self.nvec)
        self.space, self.shape = boxes(self.nvec.tolist()), self.nvec.shape
        if mask is not None:
            pairs = zip(torch.atleast_2d(mask).unbind(-2), self._counts(), strict=True)
            self.mask = torch.cat([part[..., :n] for part, n in pairs], -1)

    def rand(self, shape: Shape | None = None) -> Tensor:
        size = as_size(shape) + self.shape
        if self.mask is not None:
            return draw_allowed(self._mask_by_index(self.mask), size).to(self.device, self.dtype)
        return (torch.randint(2**62, size, device=self.device) % self.nvec).to(self.dtype)

    def project(self, val: Tensor) -> Tensor:
        index = torch.minimum(rounded(val).clamp(min=0), beside(self.nvec, val) - 1)
        if self.mask is not None:
            index = allowed_index(index.long(), self._mask_by_index(self.mask))
        return self._unbroadcast(val, index.to(self.dtype))

    def _allows(self, val: Tensor) -> Tensor | bool:
        if self.mask is None:
            return torch.equal(val, self.project(val))
        return unmasked(val, self._mask_by_index(self.mask)).all()

    def enumerate(self, use_mask: bool = False) -> Tensor:
        return self._in_every_row(self._combinations(use_mask))

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as one-hot vectors, end to end."""
        return self.to_one_hot_spec()._join(self.to_categorical(val, safe).unbind(-1))

    def to_one_hot_spec(self) -> MultiOneHot:
        return MultiOneHot(self._counts(), self._mask_shape(), self.device, mask=self.mask)


class MultiOneHot(Vectors):
    """Several one-hot vectors, end to end. ``encode`` takes their indices, and ``to_numpy`` gives them.

    Args:
        nvec: The length of each vector.
        shape: It ends with ``sum(nvec)``; by default ``(sum(nvec),)``.
        device: Where values are made.
        dtype: The type of a value.
        use_register: Not implemented.
        mask: Bool, of shape ``shape``; false forbids an option.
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
        require_defaults("MultiOneHot", use_register=(use_register, False))
        self.nvec = [int(n) for n in nvec]
        space = [CategoricalBox(n) for n in self.nvec]
        super().__init__(sum(self.nvec) if shape is None else shape, space, device, dtype, "discrete")
        self._check_shape(self.shape)
        self.update_mask(mask)

    @property
    def n(self) -> list[int]:
        return self.nvec

    def _counts(self) -> list[int]:
        return self.nvec

    def rand(self, shape: Shape | None = None) -> Tensor:
        size = as_size(shape) + self.shape[:-1]
        if self.mask is None:
            return self._join([torch.randint(n, size, device=self.device) for n in self.nvec])
        return self._join(
            [draw_allowed(part, size).to(self.device) for part in self.mask.split(self.nvec, -1)]
        )

    def project(self, val: Tensor) -> Tensor:
        return self._unbroadcast(val, self._join(self.to_categorical(self._scores(val)).unbind(-1)))

    def encode(self, val: Any, *, ignore_device: bool = False) -> Tensor:
        index = as_tensor(val, torch.int64, None if ignore_device else self.device)
        if index.shape[-1:] != (len(self.nvec),):
            raise ValueError(f"Cannot encode shape {list(index.shape)}: expected {len(self.nvec)} indices.")
        require_choices(index, torch.tensor(self.nvec, device=index.device))
        return self._join(index.unbind(-1))

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return self.to_categorical(val, safe).cpu().numpy()

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val`` as indices, ``[..., len(nvec)]``."""
        if safe:
            self.assert_is_in(val)
        return torch.stack([argmax(part) for part in val.split(self.nvec, -1)], -1)

    def to_categorical_spec(self) -> MultiCategorical:
        return MultiCategorical(self.nvec, (*self.shape[:-1], len(self.nvec)), self.device, mask=self.mask)
