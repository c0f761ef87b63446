"""Frames: one step's values as a flat dict of NumPy arrays, and their conversion to and from TensorDicts.

A frame's keys are a TensorDict's nested keys. Whoever returns a frame gives up its arrays, and nobody changes
them afterwards: they are new, or else read-only constants, which ``to_tensor`` copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    unravel_key,
)
from tensordict.utils import is_non_tensor

from rlrs._tensordict import batch_size_of, entries, make, make_like, names_of, set_names, top_level
from rlrs._transfer import to_device
from rlrs.envs._casts import flag

Key = Any
Frame = dict[Key, np.ndarray]

# The end flags of a single environment. Over bytes, they are read-only.
TRUE, FALSE = np.frombuffer(b"\1", bool), np.frombuffer(b"\0", bool)
_FLAG_TYPES = (bool, np.bool_)


def path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def sibling(key: Key, name: str) -> Key:
    """The key of ``name`` in the group that holds ``key``."""
    return name if isinstance(key, str) else (*key[:-1], name)


def as_keys(keys: Any) -> list[Key]:
    """A list of keys from None, one key, or a list of them. A tuple is one nested key."""
    if keys is None:
        return []
    return [unravel_key(key) for key in ([keys] if isinstance(keys, (str, tuple)) else keys)]


def name_time(steps: TensorDictBase) -> None:
    """Name the last batch dimension "time", and no other."""
    groups, size = [steps], steps.batch_size
    names = [*[None] * (len(size) - 1), "time"]
    for group in groups:
        if type(group) is not TensorDict or batch_size_of(group) != size or names_of(group):
            steps.names = names
            return
        groups += [value for value in entries(group).values() if not isinstance(value, torch.Tensor)]
    for group in groups:
        set_names(group, [*names])


def is_group(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and is_tensor_collection(value) and not is_non_tensor(value)


def leaves(tensordict: TensorDictBase, prefix: tuple[str, ...] = ()) -> dict[Key, Any]:
    """The entries by nested key. Anything but a plain TensorDict counts as a leaf."""
    found: dict[Key, Any] = {}
    for name, value in top_level(tensordict).items():
        if type(value) is TensorDict:
            found.update(leaves(value, (*prefix, name)))
        else:
            found[(*prefix, name) if prefix else name] = value
    return found


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def dense_leaves(tensordict: Any) -> dict[Key, torch.Tensor] | None:
    """The leaves of a plain TensorDict that holds nothing but ordinary tensors; otherwise None."""
    if type(tensordict) is not TensorDict:
        return None
    found = leaves(tensordict)
    return found if all(map(is_dense, found.values())) else None


def with_own_tensors(value: Any) -> Any:
    """A copy of a tensor, or of a TensorDict and its tensors. Non-tensor data is shared."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is not TensorDict:
        return value if is_non_tensor(value) else value.clone()
    return make_like(value, {name: with_own_tensors(each) for name, each in entries(value).items()})


def nest(values: Mapping[Key, Any], batch_size: torch.Size, device: Any = None) -> TensorDict:
    """The inverse of ``leaves``."""
    root = make({}, batch_size, device)
    top = entries(root)
    for key, value in values.items():
        if type(key) is str:
            top[key] = value
            continue
        level = top
        for name in key[:-1]:
            if name not in level:
                level[name] = make({}, batch_size, device)
            level = entries(level[name])
        level[key[-1]] = value
    return root


def is_host(device: torch.device | None) -> bool:
    return device is None or device.type == "cpu"


def moved(tensordict: Any, device: torch.device) -> Any:
    """``tensordict.to(device)`` in one transfer, whose result, and whose source on the host, are free to use.

    ``TensorDict.to`` copies each entry without blocking, and then waits at most for the current GPU.
    """
    return tensordict if tensordict.device == device else to_device(tensordict, device)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def to_non_tensor(array: np.ndarray) -> Any:
    """An array of objects as an entry of that batch size."""
    if not array.ndim:
        return NonTensorData(array.item())
    return NonTensorStack(*[to_non_tensor(array[index, ...]) for index in range(len(array))])


def to_tensordict(frame: Frame, batch_size: torch.Size, device: Any = None) -> TensorDict:
    tensors = {
        key: to_non_tensor(value) if value.dtype.hasobject else to_tensor(value)
        for key, value in frame.items()
    }
    if device is None or device.type == "cpu":
        return nest(tensors, batch_size, device)
    return moved(nest(tensors, batch_size), device)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_frame(tensordict: TensorDictBase, keys: Iterable[Key]) -> Frame:
    """Those of ``keys`` that ``tensordict`` has. The arrays share its memory."""
    found = ((key, tensordict.get(key, None)) for key in keys)
    return {
        key: to_array(value) if isinstance(value, torch.Tensor) else np.array(value.tolist(), object)
        for key, value in found
        if value is not None
    }


def set_end_flags(frame: Frame, terminated: Any, truncated: Any) -> Frame:
    """Give the frame of a single environment its three flags."""
    if type(terminated) not in _FLAG_TYPES or type(truncated) not in _FLAG_TYPES:
        terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
    frame["done"] = TRUE if terminated or truncated else FALSE
    frame["terminated"] = TRUE if terminated else FALSE
    frame["truncated"] = TRUE if truncated else FALSE
    return frame


def widen(mask: Any, ndim: int) -> Any:
    """``mask`` with trailing dimensions of size 1, to broadcast against a value of ``ndim`` dimensions."""
    return mask.reshape((*mask.shape, *[1] * (ndim - mask.ndim)))


def any_flag_set(tensordict: TensorDictBase, keys: list[Key]) -> torch.Tensor | None:
    """For each environment, whether a flag among the outermost of ``keys`` is set. None without any."""
    found, depth = None, None
    for key in keys:
        flags = tensordict.get(key, None)
        if flags is None or depth not in (None, len(path(key))):
            continue
        flags, depth = flags.reshape(*tensordict.batch_size, -1).any(-1), len(path(key))
        found = flags if found is None else found | flags
    return found


def choose(mask: torch.Tensor, new: TensorDictBase, old: TensorDictBase) -> TensorDictBase:
    """``old``, updated with ``new`` in the environments where ``mask`` is true. Neither is changed."""
    fresh = dense_leaves(new)
    if fresh is not None and type(old) is TensorDict:
        stale = {key: old.get(key, None) for key in fresh}
        if all(
            was is None or (is_dense(was) and was.shape == fresh[key].shape) for key, was in stale.items()
        ):
            out = old.copy().update(new)
            for key, was in stale.items():
                value = fresh[key]
                was = torch.zeros_like(value) if was is None else was
                out.set(key, torch.where(widen(mask, value.ndim), value, was))
            return out
    # Strings and ragged tensors have no `where`: take them an environment at a time.
    if mask.ndim == 0:
        return old.copy().update(new) if mask else old
    return stack([choose(*parts) for parts in zip(mask, new.unbind(0), old.unbind(0), strict=True)], 0)


def choose_some(mask: torch.Tensor, new: TensorDictBase, old: TensorDictBase) -> TensorDictBase:
    """``choose``, or just ``new`` if ``mask`` is all true. On a device it is read only if that matters."""
    fresh = None if mask.is_cpu or type(old) is not TensorDict else dense_leaves(new)
    is_alike = fresh is not None and all(
        (was := old.get(key, None)) is None
        or (is_dense(was) and (was.shape, was.dtype) == (value.shape, value.dtype))
        for key, value in fresh.items()
    )
    return new if not is_alike and mask.all() else choose(mask, new, old)


def stack(tensordicts: list[TensorDictBase], dim: int) -> TensorDictBase:
    """A dense stack where keys and shapes agree, and a lazy one where they do not."""
    try:
        return TensorDict.maybe_dense_stack(tensordicts, dim)
    except RuntimeError:  # Some are ragged themselves.
        return LazyStackedTensorDict.lazy_stack(tensordicts, dim)
