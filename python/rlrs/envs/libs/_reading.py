"""The part of a simulator's wrapper that hands each ``info`` to readers."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from rlrs.data.tensor_specs import Composite
from rlrs.envs._casts import cast, shaped
from rlrs.envs._frames import Frame, Key, leaves, path, to_frame, to_tensordict
from rlrs.envs._info import Fields, spec_of, unbatched
from rlrs.envs._overrides import overrides
from rlrs.envs._specs import leaf_specs
from rlrs.envs._steppable import Steppable
from rlrs.envs.gym_like import default_info_dict_reader
from rlrs.envs.libs._simulator import Simulator

# The outputs of a reset or a step, and each environment's info.
Sample = tuple[Frame, list[Any]]


class _OwnReader:
    """A user's reader. It is given the frame as a TensorDict, and a vector's infos joined into one."""

    def __init__(self, reader: Any, env: ReadsInfo, samples: Callable[[], list[Sample]]) -> None:
        self._reader, self._join, self._batch = reader, env._info_joiner(), tuple(env.batch_size)
        given = getattr(reader, "info_spec", None)

        def learn(_: Any = None) -> dict[Key, Any]:
            seen: dict[Key, list[Any]] = {}
            for frame, infos in samples():
                for key, value in self._read(infos, frame).items():
                    if key not in frame:
                        seen.setdefault(key, []).extend(value if self._batch else [value[()]])
            return {key: spec_of(values) for key, values in seen.items()}

        if given is None:
            specs = learn()
        else:
            given = given if isinstance(given, Composite) else Composite(given)
            specs = unbatched(dict(given.items(True, True)), self._batch, bool(given.shape), learn)
        self.fields = Fields(specs, self._batch)

    def _read(self, infos: list[Any], frame: Frame) -> Frame:
        tensordict = to_tensordict(frame, torch.Size(self._batch))
        out = self._reader(self._join(infos), tensordict)
        out = tensordict if out is None else out
        return to_frame(out, leaves(out))

    def write(self, infos: list[Any], frame: Frame) -> None:
        written = self._read(infos, frame)
        frame |= {key: blank.copy() for key, blank in self.fields.blanks.items()}
        for key, value in written.items():
            if key not in frame:
                raise KeyError(
                    f"The info reader wrote {key!r}, which has no spec. Subclass BaseInfoDictReader, and "
                    "give its info_spec every key that it may write."
                )
            like = frame[key]
            frame[key] = shaped(
                key, value if like.dtype.hasobject else cast(key, value, like.dtype), like.shape
            )


class ReadsInfo(Simulator):
    """A subclass calls ``_read_info`` on each frame that it makes, if it has ``_info_writers``."""

    _info_writers: tuple[Any, ...] = ()
    _info_readers: tuple[Any, ...] = ()
    _last_seed: int | None = None

    @abc.abstractmethod
    def _keep_infos(self) -> None:
        """From now on, ``_latest_infos`` will be asked."""

    @abc.abstractmethod
    def _latest_infos(self) -> list[Any]:
        """Each environment's info from the last reset or step."""

    @abc.abstractmethod
    def _info_joiner(self) -> Callable[[list[Any]], Any]:
        """What makes of those the info that a user's reader expects."""

    def _read_info(self, frame: Frame) -> Frame:
        infos = self._latest_infos()
        for writer in self._info_writers:
            writer.write(infos, frame)
        return frame

    def _sample_infos(self) -> list[Sample]:
        """A reset and a random step. The simulator is then reset, and seeded as it last was."""
        samples = [(self._reset_arrays(None), copy.deepcopy(self._latest_infos()))]
        with torch.random.fork_rng(devices=[]):
            action = to_frame(Steppable.rand_action(self), self.action_keys)
        samples.append((self._step_arrays(action), copy.deepcopy(self._latest_infos())))
        self._set_seed(self._last_seed)
        return samples

    @property
    def info_dict_reader(self) -> list[Any]:
        """The readers that have been set."""
        return list(self._info_readers)

    def set_info_dict_reader(self, info_dict_reader: Any = None, ignore_private: bool = True) -> Any:
        """Store entries of ``info`` as observations, and return this environment.

        Args:
            info_dict_reader: Called as ``reader(info, tensordict)`` after each reset and step; by default,
                ``default_info_dict_reader()``. Specs that it lacks are found by a reset and a step.
            ignore_private: The default reader's.
        """
        reader = info_dict_reader
        if reader is None:
            reader = default_info_dict_reader(ignore_private=ignore_private)
        if not callable(reader) or isinstance(reader, type):
            raise TypeError(f"Pass a reader, such as default_info_dict_reader(keys), but got {reader!r}.")
        self._keep_infos()
        samples, taken = functools.cache(self._sample_infos), [*map(path, leaf_specs(self)), ("next",)]

        def clashes(key: Key) -> bool:
            return any(all(map(str.__eq__, path(key), other)) for other in taken)

        writer: Any
        if isinstance(reader, default_info_dict_reader) and not overrides(
            reader, default_info_dict_reader, "__call__"
        ):
            infos = lambda: [info for _, each in samples() for info in each]  # noqa: E731
            writer = fields = reader._fields(tuple(self.batch_size), infos, clashes)
        else:
            writer = _OwnReader(reader, self, samples)
            fields = writer.fields
        if names := list(filter(clashes, fields.specs)):
            raise ValueError(
                f"The info's {names} have the names of other entries. Rename them with a Gymnasium wrapper, "
                "or a reader of your own."
            )
        self.observation_spec = self.observation_spec.clone().update(fields.batched_specs())
        self._info_writers, self._info_readers = (*self._info_writers, writer), (*self._info_readers, reader)
        return self

    def auto_register_info_dict(self, ignore_private: bool = True, *, info_dict_reader: Any = None) -> Any:
        """``set_info_dict_reader``, for an environment that has no reader yet."""
        if self._info_readers:
            raise RuntimeError(
                "This environment has an info reader already. Add more with set_info_dict_reader."
            )
        return self.set_info_dict_reader(info_dict_reader, ignore_private)
