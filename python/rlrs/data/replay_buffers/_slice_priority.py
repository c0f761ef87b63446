"""The priority of a slice, from the errors of its steps (R2D2): ``eta * max + (1 - eta) * mean``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.replay_buffers._backend import Options, Slicing
from rlrs.data.replay_buffers._indexing import KeyPath, as_key

_UNCHANGED = "No priority was changed."
#: For each key of a slice's first step, where a transform that cuts the slice keeps it.
ORIGINS = {"index": "slice_index", "index_generation": "slice_generation"}


def keep_slice_origin(whole: TensorDictBase, cut: TensorDictBase) -> TensorDictBase:
    """``cut``, some steps of each of the ``[slices, time]`` in ``whole``, with the row that each began at."""
    if whole.ndim == 2 and whole.shape[0] == cut.shape[0]:
        for key, kept in ORIGINS.items():
            value = whole.get(kept, whole.get(key, None))
            if isinstance(value, torch.Tensor) and value.shape == whole.shape:
                cut.set(kept, value[:, :1].expand(cut.shape).contiguous())
    return cut


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.double() if value.is_floating_point() else value).numpy(force=True)


def _entry(batch: Any, path: KeyPath | None) -> np.ndarray | None:
    """An entry of a batch, or of an info, whose keys are not nested."""
    found = None if path is None else batch.get(as_key(path), None)
    if found is None and path is not None:
        found = batch
        for part in path:
            found = found.get(part, None) if isinstance(found, Mapping) else None
    return None if found is None else _array(found)


def _bounds(batch: Any, slices: Slicing, shape: tuple[int, ...], may_be_short: bool) -> np.ndarray:
    """Where each slice starts among the batch's rows, and where the last one ends."""
    rows = math.prod(shape)
    if len(shape) == 2:
        if slices.slice_len not in (None, shape[1]):
            raise ValueError(
                f"The batch has the shape {list(shape)}, but a slice has {slices.slice_len} steps. Give the "
                f"whole batch, and the error of each slice's last steps. {_UNCHANGED}"
            )
        return np.arange(0, rows + 1, shape[1])
    if may_be_short:
        key = slices.slice_end_key or slices.truncated_key
        if (ends := _entry(batch, key)) is None:
            raise KeyError(
                f"These slices may be short, and the batch has no {key or 'truncated_key'} to show where "
                f"they end. Use pad_output=True. {_UNCHANGED}"
            )
        is_last = ends.reshape(rows, -1)[:-1, 0]
        return np.append(np.flatnonzero(np.append(True, is_last)), rows)
    if rows % (given := slices.slice_len or slices.num_slices or 1):
        raise ValueError(f"The batch has {rows} steps, which are not whole slices. {_UNCHANGED}")
    return np.arange(0, rows + 1, slices.slice_len or rows // given)


def _by_slice(error: np.ndarray, bounds: np.ndarray, is_flat: bool) -> tuple[np.ndarray, np.ndarray]:
    """The error as ``[slices, steps, values]``, and each step's row. A row before its slice is no step."""
    count, rows, longest = len(bounds) - 1, int(bounds[-1]), int(np.diff(bounds).max())
    leading = error.shape[0] if error.ndim and error.size else 0
    if leading == rows and (is_flat or error.size == rows):
        places = bounds[1:, None] + np.arange(-longest, 0)
        return error.reshape(rows, -1)[places.clip(0)], places
    if leading == count:
        steps = error.shape[1] if error.ndim > 1 else 1
    else:
        steps = leading // count if leading == error.size and not leading % count else 0
    if not 0 < steps <= longest:
        raise ValueError(
            f"error has the shape {list(error.shape)}, but the batch has {count} slices of {longest} steps. "
            f"Give [slices, steps], for all the steps or the last ones. {_UNCHANGED}"
        )
    return error.reshape(count, steps, -1), bounds[1:, None] + np.arange(-steps, 0)


def slice_priorities(options: Options, batch: Any, error: Any, eta: float) -> tuple[Any, Any, Any]:
    """The slot of each slice's first step, the slice's priority, and that row's generation."""
    if (slices := options.slices) is None or options.priorities is None:
        raise ValueError(f"update_slice_priority needs a PrioritizedSliceSampler. {_UNCHANGED}")
    if not 0 <= (eta := float(eta)) <= 1:
        raise ValueError(f"eta must be from 0 to 1, but got {eta}. {_UNCHANGED}")
    is_mapping = isinstance(batch, (Mapping, TensorDictBase))
    index, generation = (
        _entry(batch, (key,)) if is_mapping else None for key in ("index", "index_generation")
    )
    if index is None or generation is None:
        raise KeyError(
            "The batch has no 'index' and 'index_generation'. Where rows have no place for them, sample with "
            f"return_info=True and pass the info as the batch. {_UNCHANGED}"
        )
    # Those of a row that has batch dimensions of its own are expanded along them.
    while index.ndim > 1 + slices.batch_time and all((x == x[..., :1]).all() for x in (index, generation)):
        index, generation = index[..., 0], generation[..., 0]
    if index.ndim not in (1, 2) or not index.size:
        raise ValueError(f"A batch is flat or [slices, time], but got {list(index.shape)}. {_UNCHANGED}")
    origin, origin_generation = (_entry(batch, (key,)) for key in ORIGINS.values())
    if origin is None or origin_generation is None:
        origin, origin_generation = index, generation
        bounds = _bounds(
            batch, slices, index.shape, slices.may_be_short and not slices.pad and not slices.batch_time
        )
    elif origin.ndim == 2:
        bounds = np.arange(0, origin.size + 1, origin.shape[1])
    else:
        raise ValueError(f"Give a batch whose slices have been cut as [slices, time]. {_UNCHANGED}")
    errors, places = _by_slice(_array(error), bounds, index.ndim == 1)
    index, generation, starts = index.ravel(), generation.ravel(), bounds[:-1]
    # Padding has a negative generation.
    is_real = (places >= starts[:, None]) & (generation.take(places, mode="clip") >= 0)
    if errors.dtype.kind not in "fiub":
        raise TypeError(f"error must be real numbers, but got {errors.dtype}. {_UNCHANGED}")
    errors = (errors if is_real.all() else np.where(is_real[..., None], errors, 0)).reshape(len(starts), -1)
    greatest = errors.max(1)
    if not (errors.min() >= 0 and greatest.max() < math.inf):
        is_allowed = np.isfinite(errors) & (errors >= 0)
        raise ValueError(
            f"error must be finite and not negative, like error.abs(), but has {errors[~is_allowed][0]}. "
            f"{_UNCHANGED}"
        )
    counts = is_real.sum(1) * (errors.shape[1] // is_real.shape[1])
    priority, kept = eta * greatest + (1 - eta) * errors.sum(1) / np.maximum(counts, 1), counts > 0
    first = starts[kept]
    return (
        torch.from_numpy(origin.ravel()[first]),
        torch.from_numpy(priority[kept]),
        torch.from_numpy(origin_generation.ravel()[first]),
    )
