"""What the specs of choices share: masks, and one-hot arithmetic."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, is_tensor_collection
from torch import Tensor

from rlrs._transfer import beside
from rlrs.data.tensor_specs._base import ShapeOp, TensorSpec


@dataclass(frozen=True)
class CategoricalBox:
    """The choices ``0, ..., n - 1``."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", int(self.n))
        if self.n < 1:
            raise ValueError(f"A discrete spec needs at least one choice, but got n={self.n}.")


def one_hot(index: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    return (index.unsqueeze(-1) == torch.arange(n, device=index.device)).to(dtype)


def argmax(vector: Tensor) -> Tensor:
    return (vector.view(torch.uint8) if vector.dtype == torch.bool else vector).argmax(-1)


def rounded(val: Tensor) -> Tensor:
    return val.nan_to_num().round() if val.is_floating_point() else val


def as_mask(mask: Tensor) -> Tensor:
    """A mask of integers, as Gymnasium's are, as bool. Floats may be meant to be added, so they stay."""
    return mask if mask.is_floating_point() else mask.bool()


def draw_allowed(mask: Tensor, size: torch.Size) -> Tensor:
    """For each element of ``size``, the index of one true entry of ``mask``, drawn uniformly."""
    n = mask.shape[-1]
    return torch.multinomial(mask.expand(*size, n).reshape(-1, n).float(), 1).reshape(size)


def unmasked(index: Tensor, mask: Tensor) -> Tensor:
    return (one_hot(index, mask.shape[-1], torch.bool) & beside(mask, index)).any(-1)


def allowed_index(index: Tensor, mask: Tensor) -> Tensor:
    """``index`` where ``mask`` allows it, and elsewhere a random one that it allows."""
    return torch.where(unmasked(index, mask), index, draw_allowed(beside(mask, index), index.shape))


def require_last(owner: TensorSpec, shape: torch.Size, size: int) -> None:
    if not shape or shape[-1] != size:
        raise ValueError(f"The shape of this {type(owner).__name__} must end with {size}, not {list(shape)}.")


def require_choices(index: Tensor, n: Tensor | int) -> None:
    if not bool(((index >= 0) & (index < n)).all()):
        raise ValueError(f"Cannot encode {index.tolist()}: a choice must be at least 0 and less than {n}.")


class Choice(TensorSpec):
    """One choice or several, of whose options a mask may forbid some."""

    mask: Tensor | None = None
    # Where a step holds the mask, if ``ActionMask`` keeps it. Copies of the spec then find it there too.
    _mask_key: NestedKey | None = None

    @property
    def n(self) -> Any:
        return self.space.n

    def _counts(self) -> list[int]:
        """The number of options of each choice that the last dimension of a mask covers."""
        return [self.n]

    @abstractmethod
    def _mask_shape(self) -> tuple[int, ...]: ...

    def update_mask(self, mask: Any) -> None:
        """Allow only the options at which ``mask`` is true, and all if it is None.

        Its last dimension has the options; those of several choices, end to end.
        """
        if mask is not None:
            shape, mask = self._mask_shape(), as_mask(torch.as_tensor(mask))
            if mask.shape[-1:] != shape[-1:] and mask.numel() == shape[-1]:  # A board, with an option a cell.
                mask = mask.flatten()
            if mask.dtype != torch.bool or mask.shape[-1:] != shape[-1:]:
                raise ValueError(
                    f"A mask must be bool or integers, and end with {shape[-1]}, but got {mask.dtype} "
                    f"{list(mask.shape)}."
                )
            mask = (mask.to(self.device) if mask.is_cpu else mask).expand(shape)
        self.mask = mask

    def _observed_mask(self, given: Any, key: NestedKey) -> Tensor:
        """The observation ``given`` as a mask. Where it allows nothing, the first option is allowed."""
        if is_tensor_collection(given):
            given = torch.cat(list(given.values(True, True)), -1)
        mask, shape = torch.as_tensor(given != 0), self._mask_shape()
        if mask.numel() not in (shape[-1], math.prod(shape)):
            raise ValueError(
                f"{key!r} has shape {list(mask.shape)}, but the action's options need {list(shape)}."
            )
        mask = mask.reshape(-1 if mask.numel() == shape[-1] else shape).to(self.device).expand(shape)
        parts = mask.split(self._counts(), -1)
        filled = [(part[..., :1] | ~part.any(-1, keepdim=True), part[..., 1:]) for part in parts]
        return torch.cat([piece for pair in filled for piece in pair], -1)

    def _at_step(self, step: Any, shape: torch.Size) -> Any:
        given = None if self._mask_key is None else step.get(self._mask_key, None)
        if given is None or shape[len(shape) - self.ndim :] != self.shape:
            return self
        out = copy.copy(self) if shape == self.shape else self.expand(shape)
        out.mask = out._observed_mask(given, self._mask_key)
        return out

    def cardinality(self) -> int:
        """The number of values that one row can take, whatever the mask."""
        return math.prod(self._counts())

    def _combinations(self, use_mask: bool) -> Tensor:
        """Every row of indices, ``[count, choices]``; with ``use_mask``, those that the mask allows."""
        counts = self._counts()
        options = [torch.arange(n, device=self.device) for n in counts]
        if use_mask and self.mask is not None:
            rows = self.mask.reshape(-1, sum(counts))
            if not (rows == rows[0]).all():
                raise ValueError("The rows of this spec have different masks. Enumerate each: spec[i].")
            options = [each[kept] for each, kept in zip(options, rows[0].split(counts), strict=True)]
        return torch.cartesian_prod(*options).reshape(-1, len(counts))

    def _in_every_row(self, values: Tensor) -> Tensor:
        ones = [1] * (self.ndim + 1 - values.ndim)
        return values.to(self.dtype).reshape(len(values), *ones, *values.shape[1:]).expand(-1, *self.shape)

    def _map_tensors(self, op: ShapeOp) -> None:
        if self.mask is not None:
            self.mask = op(self.mask)

    def _describe(self) -> tuple[Any, ...]:
        return *super()._describe(), None if self.mask is None else self.mask.tolist()


class Indices(Choice):
    """Choices as indices."""

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val``, which holds indices already."""
        if safe:
            self.assert_is_in(val)
        return val

    def to_categorical_spec(self) -> Any:
        return self

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        """The entries of the last dimension of ``tensor_to_index`` that the value ``index`` chooses."""
        index = index if self.ndim else index.unsqueeze(-1)
        return tensor_to_index.gather(-1, index.long().expand(*tensor_to_index.shape[:-1], -1))


class Vectors(Choice):
    """Choices as one-hot vectors, end to end."""

    def _mask_shape(self) -> tuple[int, ...]:
        return self.shape

    def _check_shape(self, shape: torch.Size) -> None:
        require_last(self, shape, sum(self._counts()))

    def _join(self, indices: Any) -> Tensor:
        pairs = zip(indices, self._counts(), strict=True)
        return torch.cat([one_hot(index, n, self.dtype) for index, n in pairs], -1)

    def _scores(self, val: Tensor) -> Tensor:
        return val if self.mask is None else val.float().masked_fill(~beside(self.mask, val), -math.inf)

    def _allows(self, val: Tensor) -> bool:
        return val.shape[-1] == self.shape[-1] and torch.equal(val, self.project(val))

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """``val``, which is one-hot already."""
        if safe:
            self.assert_is_in(val)
        return val

    def to_one_hot_spec(self) -> Any:
        return self

    def enumerate(self, use_mask: bool = False) -> Tensor:
        return self._in_every_row(self._join(self._combinations(use_mask).unbind(-1)))

    def index(self, index: Tensor, tensor_to_index: Tensor) -> Tensor:
        """The entries of the last dimension of ``tensor_to_index`` that the value ``index`` chooses."""
        counts, rows = self._counts(), tensor_to_index.shape[:-1]
        pairs = zip(index.split(counts, -1), tensor_to_index.split(counts, -1), strict=True)
        return torch.cat([part.gather(-1, argmax(hot).expand(rows)[..., None]) for hot, part in pairs], -1)
