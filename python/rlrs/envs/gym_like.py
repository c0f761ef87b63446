"""Readers, which store entries of a simulator's ``info`` beside its observations."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase

from rlrs.data.tensor_specs import Composite, Unbounded
from rlrs.envs._frames import Frame, as_keys, to_tensordict
from rlrs.envs._info import Fields, info_of, learn_specs, unbatched

__all__ = ["BaseInfoDictReader", "default_info_dict_reader"]


class BaseInfoDictReader(abc.ABC):
    """What ``set_info_dict_reader`` takes: it writes entries, and says what their specs are."""

    @abc.abstractmethod
    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        """Write entries into ``tensordict``, which holds the outputs of a reset or a step, and return it."""

    @property
    @abc.abstractmethod
    def info_spec(self) -> Any:
        """The specs of those entries, as a Composite or a dict."""


class default_info_dict_reader(BaseInfoDictReader):
    """Stores entries of ``info`` under their own names, with zeros where they are missing.

    Args:
        keys: The entries, with tuples for nested ones; by default, those of ``spec``, or all.
        spec: Their specs: a list in the order of ``keys``, a dict or a Composite. An environment finds those
            that are not given, or are None, by a reset and a step.
        ignore_private: Among all, leave out those whose names begin with an underscore.
    """

    def __init__(self, keys: Any = None, spec: Any = None, ignore_private: bool = True) -> None:
        self.ignore_private = ignore_private
        self.keys = None if keys is None else as_keys(keys if isinstance(keys, str) else list(keys))
        if not (spec is None or isinstance(spec, (Mapping, Composite))):
            spec = list(spec) if isinstance(spec, (list, tuple)) else [spec]
            if len(spec) != len(self.keys or ()):
                raise ValueError(f"A list of specs needs one for each of {self.keys}, but has {len(spec)}.")
            spec = dict(zip(self.keys or (), spec, strict=True))
        self._given = spec.clone() if isinstance(spec, Composite) else Composite(spec or {})
        if self.keys is None and spec is not None:
            self.keys = list(self._given.keys(True, True))
        self._wanted = self.keys
        self._learned: Fields | None = None

    @property
    def info_spec(self) -> Composite | None:
        """Until an info has been seen, a key without a spec is taken for a number."""
        if self._learned is not None:
            return self._learned.batched_specs()
        if self._wanted is None:
            return None
        number = Unbounded(self._given.shape)
        specs = {
            key: number if (spec := self._given.get(key, None)) is None else spec for key in self._wanted
        }
        return Composite(specs, shape=self._given.shape)

    def reset(self) -> None:
        """Forget the keys and specs that were found."""
        self.keys, self._learned = self._wanted, None

    def _fields(self, batch: tuple[int, ...], samples: Any, clashes: Any) -> Fields:
        """Its entries in an environment. ``samples()`` gives infos; ``clashes(key)``, if a key is taken."""
        wanted = self._wanted
        given = self._given.select(*wanted or (), strict=False)
        specs = {key: spec for key, spec in given.items(True, True) if spec is not None}
        unknown = None if wanted is None else [key for key in wanted if given.get(key, None) is None]
        specs = unbatched(specs, batch, bool(given.shape), lambda keys: learn_specs(keys, samples(), False))
        if unknown is None or unknown:
            specs |= learn_specs(unknown, samples(), self.ignore_private)
        self._learned = Fields({key: specs[key] for key in specs if wanted or not clashes(key)}, batch)
        self.keys = list(self._learned.specs)
        return self._learned

    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        batch = tuple(tensordict.batch_size)
        infos = [info_of(info_dict, index) for index in range(batch[0])] if batch else [info_dict]
        fields = self._learned or self._fields(batch, lambda: infos, tensordict.__contains__)
        frame: Frame = {}
        fields.write(infos, frame)
        return tensordict.update(to_tensordict(frame, tensordict.batch_size))
