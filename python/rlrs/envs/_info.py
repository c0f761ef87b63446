"""A simulator's ``info`` as entries that have specs, and that every step has."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rlrs.data.tensor_specs import Composite, NonTensor, Unbounded
from rlrs.envs._casts import cast, shaped
from rlrs.envs._frames import Frame, Key, path, to_array
from rlrs.envs._masks import MASK, mask_parts

_REMEDY = "Give its spec: info_keys={key: spec}, or default_info_dict_reader(spec={key: spec})."


def info_of(info: Any, index: int) -> dict[Any, Any]:
    """One environment's part of a vector's ``info``: a list of dicts, or a dict of arrays and their masks."""
    if not isinstance(info, Mapping):
        return dict(info[index] or {})
    return {
        name: info_of(value, index)
        if isinstance(value, Mapping)
        else value[index]
        if _has_rows(value)
        else value
        for name, value in info.items()
        if not (str(name).startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][index])
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or bool(getattr(value, "ndim", 0))


def _flat(info: Any, where: tuple[str, ...] = ()) -> dict[Key, Any]:
    """The values that are not None, by nested key."""
    found: dict[Key, Any] = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        key = (*where, str(name))
        if key == (MASK,):
            found |= {each if each[1:] else MASK: part for each, part in mask_parts(value).items()}
        elif isinstance(value, Mapping):
            found |= _flat(value, key)
        elif value is not None:
            found[key if where else key[0]] = value
    return found


def _find(info: Any, names: tuple[str, ...]) -> Any:
    """The value at ``names``, or None. As in a vector's info, "_name" says whether there is a "name"."""
    for name in names:
        if isinstance(info, Mapping):
            if name in info:
                info = info[name]
            elif name.startswith("_"):
                info = info.get(name[1:]) is not None
            else:
                info = next(
                    (value for key, value in info.items() if type(key) is not str and str(key) == name), None
                )
        elif isinstance(info, (tuple, list)) and name.isdigit():
            info = info[int(name)]
        else:
            return None
    return info


def _as_numbers(value: Any) -> np.ndarray | None:
    try:
        array = to_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    return array if array.dtype.kind in "biuf" else None


def spec_of(values: list[Any]) -> Any:
    """A spec that holds all of ``values``, which one environment gave for one key."""
    arrays: list[Any] = list(map(_as_numbers, values))
    if any(array is None for array in arrays) or len({array.shape for array in arrays}) > 1:
        return NonTensor((), example_data="" if all(isinstance(each, str) for each in values) else None)
    dtype = functools.reduce(np.promote_types, [array.dtype for array in arrays])
    return Unbounded(arrays[0].shape, "cpu", dtype)


def learn_specs(keys: list[Key] | None, samples: list[Any], ignore_private: bool) -> dict[Key, Any]:
    """The specs of ``keys``, or of all, from some infos. A key that none has is taken for a number."""
    seen: dict[Key, list[Any]] = {}
    for info in samples:
        for key, value in _flat(info).items():
            seen.setdefault(key, []).append(value)
    public = [key for key in seen if not (ignore_private and any(name[:1] == "_" for name in path(key)))]
    specs: dict[Key, Any] = {}
    for key in public if keys is None else keys:
        below = (
            [key] if key in seen else [each for each in public if path(each)[: len(path(key))] == path(key)]
        )
        specs |= {each: spec_of(seen[each]) for each in below}
        if not below:
            specs[key] = Unbounded((), "cpu", torch.bool if path(key)[-1][:1] == "_" else torch.float64)
    return specs


def unbatched(
    specs: dict[Key, Any], batch: tuple[int, ...], is_batched: bool, learn: Callable[[list[Key]], Any]
) -> dict[Key, Any]:
    """Specs for one environment, from those given for it or for the whole ``batch``.

    Unless it surely ``is_batched``, one that begins with ``batch`` is compared with what ``learn`` finds.
    """
    unclear = [key for key, spec in specs.items() if batch and spec.shape[: len(batch)] == batch]
    found = learn(unclear) if unclear and not is_batched else {}
    whole = [key for key in unclear if key not in found or found[key].shape != specs[key].shape]
    return specs | {key: specs[key][(0,) * len(batch)] for key in whole}


class Fields:
    """Writes entries of infos into frames, and blanks where they are missing.

    Args:
        specs: One environment's spec of each entry.
        batch: The environment's batch size.
    """

    def __init__(self, specs: Mapping[Key, Any], batch: tuple[int, ...]) -> None:
        self.specs, self.batch = {}, batch
        self.blanks: Frame = {}
        for key, spec in specs.items():
            if isinstance(spec, NonTensor):
                spec = NonTensor((), example_data=spec.example_data)
                self.blanks[key] = np.empty(batch, object)
                self.blanks[key].fill(spec.example_data)
            else:  # Without a mask, every action is allowed.
                self.blanks[key] = to_array(spec.one(batch) if path(key)[0] == MASK else spec.zero(batch))
            self.specs[key] = spec
        self._unseen = {key for key in specs if not path(key)[-1].startswith("_")}

    def batched_specs(self) -> Composite:
        return Composite(self.specs).expand(self.batch)

    def write(self, infos: list[Any], frame: Frame) -> None:
        """``infos`` has one for each environment."""
        for key, blank in self.blanks.items():
            column = frame[key] = blank.copy()
            rows, names = column if self.batch else column[None], path(key)
            for index, info in enumerate(infos):
                if (value := _find(info, names)) is not None:
                    rows[index] = copy.deepcopy(value) if rows.dtype.hasobject else _fitted(key, value, rows)
                    self._unseen.discard(key)
        if self._unseen and "done" in frame and frame["done"].any():
            warnings.warn(
                f"An episode has ended, and no info has had {sorted(self._unseen, key=path)}, so they are "
                f"blank so far. The last has {list(_flat(infos[int(frame['done'].argmax())]))}.",
                stacklevel=1,
            )
            self._unseen.clear()


def _fitted(key: Key, value: Any, rows: np.ndarray) -> np.ndarray:
    if isinstance(value, Mapping):
        raise ValueError(
            f"The info's {key!r} is a dict, which the first step did not show. Name its entries instead: "
            f"{list(_flat(value, path(key)))}."
        )
    try:
        array = cast(key, to_array(value) if isinstance(value, torch.Tensor) else value, rows.dtype)
        return array if array.shape == rows.shape[1:] else shaped(key, array, rows.shape[1:])
    except ValueError as error:
        raise ValueError(f"The info's {key!r} does not fit its spec. {error} {_REMEDY}") from None
