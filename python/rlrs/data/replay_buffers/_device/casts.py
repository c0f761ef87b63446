"""A table's rule for another dtype, on any device: each value is kept, but float64 may round to float32."""

from __future__ import annotations

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_WHOLE = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, *_SIGNED)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_real(dtype: torch.dtype) -> bool:
    return dtype in _FLOATS or dtype in _WHOLE


def has_conversions(dtype: torch.dtype) -> bool:
    return is_real(dtype) or dtype in _COMPLEX


def _range(dtype: torch.dtype) -> tuple[int, int]:
    """The least and the greatest of the whole numbers that it holds without a gap."""
    if dtype in _FLOATS:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _holds_all(held: torch.dtype, given: torch.dtype) -> bool:
    if given in _FLOATS:
        return held is given or (held in _FLOATS and held.itemsize > given.itemsize)
    (least, most), (low, high) = _range(held), _range(given)
    return least <= low and high <= most


def _kept(values: Tensor, dtype: torch.dtype, may_round: bool) -> Tensor | None:
    if _holds_all(dtype, values.dtype):
        return None
    least, most = _range(dtype)
    if values.dtype in _FLOATS:
        wide = values.double()
        if dtype not in _FLOATS:
            return (wide == wide.trunc()) & (wide >= float(least)) & (wide < float(most + 1))
        narrow = values.to(dtype)
        kept = (narrow.double() == wide) | wide.isnan()
        return kept | narrow.isfinite() if may_round else kept
    is_unsigned = values.dtype is torch.uint64
    wide = values.view(torch.int64) if is_unsigned else values.long()
    if dtype not in _FLOATS:
        return (wide >= (0 if is_unsigned else least)) & (wide <= min(most, 2**63 - 1))
    # Back to a whole number in two halves, neither of which can overflow.
    narrow = values.to(dtype).double()
    finite = narrow.nan_to_num(0.0, 0.0, 0.0)
    high = (finite / 2**32).floor()
    own_high = (wide >> 32) & (2**32 - 1) if is_unsigned else wide >> 32
    is_same = (high.long() == own_high) & ((finite - high * 2**32).long() == wide & (2**32 - 1))
    return is_same & narrow.isfinite()


def cast(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """``values`` as ``dtype``, and which of them are as the rule asks. None if the dtypes alone say so."""
    real, may_round = dtype.to_real(), (values.dtype, dtype) == (torch.float64, torch.float32)
    if not values.is_complex():
        return values.to(real).to(dtype), _kept(values, real, may_round)
    halves = torch.view_as_real(values.resolve_conj())
    if dtype.is_complex:
        kept = _kept(halves, real, False)
        return values.to(dtype), None if kept is None else kept.all(-1)
    kept, is_flat = _kept(halves[..., 0], dtype, False), halves[..., 1] == 0
    return halves[..., 0].to(dtype), is_flat if kept is None else kept & is_flat
