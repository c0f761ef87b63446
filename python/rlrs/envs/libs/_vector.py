"""Gymnasium's vector environments, made to give final observations and to reset when they are asked."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics

from rlrs.envs._casts import cast, flag
from rlrs.envs._frames import widen
from rlrs.envs._info import info_of
from rlrs.envs._masks import MASK

# ALE's vector environment takes its seeds as int32.
_ALE_SEEDS = 2**31


def layers(env: Any) -> Iterator[Any]:
    """``env`` and all that it wraps, outermost first."""
    yield env
    while isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        env = env.env
        yield env


def _join(space: spaces.Space, items: Sequence[Any]) -> Any:
    """Several environments' values as a vector's. Unlike Gymnasium's ``concatenate``, it never casts."""
    if isinstance(space, spaces.Dict):
        return {name: _join(part, [item[name] for item in items]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_join(part, [item[i] for item in items]) for i, part in enumerate(space))
    return tuple(items) if isinstance(items[0], str) else np.array(items)


def _check_casts(space: Any, items: Sequence[Any]) -> None:
    """Raise if ``concatenate`` has changed one of these observations."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for name, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _check_casts(part, [item[name] for item in items])
    elif space.dtype is not None and space.dtype.kind in "biuf":
        for item in items:
            if getattr(item, "dtype", None) is not space.dtype:
                cast("observation", item, space.dtype)


def _entry(info: Any, name: str, index: int) -> Any:
    """One environment's entry in a vector's ``info``, which is a dict of arrays or a list of dicts."""
    if not isinstance(info, dict):
        return info[index].get(name) if isinstance(info[index], dict) else None
    given = info.get(f"_{name}")
    if name not in info or not (given is None or given[index]):
        return None
    value = info[name]
    if isinstance(value, dict):
        return {key: _entry(value, key, index) for key in value if not key.startswith("_")}
    return value[index]


class CopyFinal(gymnasium.Wrapper):
    """Keeps a final observation from being overwritten by the reset that SAME_STEP mode makes at once."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info


class _NoteKeys(VectorWrapper):
    """Notes the keys of the info beneath all wrappers, so that those which they add can be told apart."""

    def step(self, actions: Any) -> Any:
        outputs = self.env.step(actions)
        self.keys = set(outputs[-1])
        return outputs


class InTurn(SyncVectorEnv):
    """A ``SyncVectorEnv`` for ``GymWrapper`` alone, which resets ended episodes and casts the values.

    Without the bookkeeping for those and for infos, a step of CartPoles takes a fifth less time.
    """

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        super().__init__([make] * count, copy=False)
        space = self.single_observation_space
        self._join: Any = np.array if type(space) is spaces.Box else functools.partial(_join, space)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        count, options = self.num_envs, copy.copy(options)
        mask = (options or {}).pop("reset_mask", [True] * count)
        seeds = [None] * count if seed is None else range(seed, seed + count) if type(seed) is int else seed
        infos: list[Any] = [None] * count
        for i, (env, own, chosen) in enumerate(zip(self.envs, seeds, mask, strict=True)):
            if chosen:
                self._env_obs[i], infos[i] = env.reset(seed=own, options=options)
        return self._join(self._env_obs), infos

    def step(self, actions: Any) -> Any:
        pairs = zip(self.envs, iterate(self.action_space, actions), strict=True)
        observations, rewards, terminated, truncated, infos = zip(
            *[env.step(each) for env, each in pairs], strict=True
        )
        self._env_obs = list(observations)
        return self._join(observations), rewards, terminated, truncated, infos

    def step_some(self, actions: Any, running: np.ndarray, ended: np.ndarray, masks: Any) -> Any:
        """Those that are not ``running`` stay as they are: ``ended`` or not, and with their ``masks``."""
        each = list(iterate(self.action_space, actions))
        taken = {i: self.envs[i].step(each[i]) for i in np.flatnonzero(running).tolist()}
        zero = np.zeros_like(next((step[1] for step in taken.values()), 0.0))
        steps = [
            taken.get(i, (observation, zero, ended[i], False, {MASK: masks[i]} if masks else {}))
            for i, observation in enumerate(self._env_obs)
        ]
        observations, *rest = zip(*steps, strict=True)
        self._env_obs = list(observations)
        return self._join(observations), *rest


def _normalized_reset(wrapper: Any, mask: np.ndarray, **kwargs: Any) -> Any:
    """The partial reset that ``NormalizeObservation`` lacks. Its statistics see each observation once."""
    observations, info = wrapper.env.reset(**kwargs)
    updates, wrapper.update_running_mean = wrapper.update_running_mean, False
    try:
        if updates:
            wrapper.obs_rms.update(observations[mask])
        return wrapper.observations(observations), info
    finally:
        wrapper.update_running_mean = updates


@contextlib.contextmanager
def _sparing_others(wrappers: list[Any], mask: np.ndarray) -> Iterator[None]:
    """Keeps the wrappers' state for the environments outside ``mask``, through a reset.

    Most wrappers take any reset for a whole one. Their state is in arrays with a row for each environment.
    """
    saved = [
        (wrapper, name, value.copy())
        for wrapper in wrappers
        for name, value in vars(wrapper).items()
        if isinstance(value, np.ndarray) and value.shape[:1] == mask.shape
    ]
    with contextlib.ExitStack() as undo:
        for wrapper in wrappers:
            if isinstance(wrapper, NormalizeObservation):
                vars(wrapper)["reset"] = functools.partial(_normalized_reset, wrapper, mask)
                undo.callback(delattr, wrapper, "reset")
        yield
    for wrapper, name, old in saved:
        new = getattr(wrapper, name, None)
        if isinstance(new, np.ndarray) and new.shape == old.shape:
            setattr(wrapper, name, np.where(widen(mask, old.ndim), new, old))


class Vector:
    """Makes a vector environment in any autoreset mode return final observations, and reset when asked."""

    #: Each environment's latest action mask, if a reset's info had one.
    masks: list[Any] | None = None
    #: After ``keep_infos``, each environment's info from its latest reset or step.
    infos: Any = None
    _noted: Any = None

    def __init__(self, env: VectorEnv) -> None:
        self.env: Any = env
        # Environments of one class may share their metadata, which then tells the mode of the last one made.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", None) or declared)
        self._find_layers()
        self._tell_wrappers_the_mode()
        self._ended = np.zeros(env.num_envs, bool)
        # In SAME_STEP mode, the observations that the last step returned: after the resets that it made.
        self._restarted: Any = None
        is_standard = isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
        self._resets_some = is_standard or self.mode is not AutoresetMode.SAME_STEP
        if not is_standard and self.mode is AutoresetMode.NEXT_STEP:
            self._probe_reset_mask(env.unwrapped)
        if isinstance(env.unwrapped, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP:
            env.unwrapped.envs = [CopyFinal(each) for each in env.unwrapped.envs]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_layers()  # The first release's pickles lack them.

    def keep_infos(self) -> None:
        if self.infos is not None:
            return
        self._first_infos: list[Any] = [{}] * self.env.num_envs
        self.infos = list(self._first_infos)
        if self._wrappers and self.mode is AutoresetMode.SAME_STEP:
            self._noted = self._wrappers[-1].env = _NoteKeys(self._wrappers[-1].env)

    def joined(self, infos: list[Any]) -> dict[str, Any]:
        """``infos`` as a vector environment gives them."""
        info: dict[str, Any] = {}
        for index, each in enumerate(infos):
            info = self.env.unwrapped._add_info(info, each, index)
        return info

    def _split_step_info(self, info: Any) -> None:
        self.infos = [info_of(info, i) for i in range(self.env.num_envs)]
        if self.mode is not AutoresetMode.SAME_STEP:
            return
        # Where an episode has ended, the step's info is the final one and what wrappers have added.
        for i in np.flatnonzero(self._ended).tolist():
            first = self._first_infos[i] = self.infos[i]
            final = first.pop("final_info", {})
            first.pop("final_obs", None)
            added = first.keys() - self._noted.keys if self._noted is not None else ()
            self.infos[i] = final | {name: first.pop(name) for name in added}

    def _find_layers(self) -> None:
        *self._wrappers, inner = layers(self.env)
        # It keeps the observations that it has cast, so its casts can be checked.
        self._casting: Any = inner if type(inner) is SyncVectorEnv else None

    def _tell_wrappers_the_mode(self) -> None:
        for wrapper in self._wrappers:
            names = vars(wrapper).keys() & {"autoreset_mode", "_autoreset_mode"}
            vars(wrapper).update(dict.fromkeys(names, self.mode))
            misses_finals = not names and type(wrapper).step is gymnasium.vector.VectorObservationWrapper.step
            if misses_finals and self.mode is AutoresetMode.SAME_STEP:
                raise NotImplementedError(
                    f"{type(wrapper).__name__} leaves final observations as they are in SAME_STEP mode. Use "
                    "NEXT_STEP mode, wrap each environment instead, or use a transform of rlrs.envs."
                )

    def _probe_reset_mask(self, env: VectorEnv) -> None:
        def flat(observations: Any) -> list[Any]:
            each = iterate(env.observation_space, observations)
            return [spaces.flatten(env.single_observation_space, item) for item in each]

        env.reset()
        before = flat(env.step(env.action_space.sample())[0])
        after = flat(env.reset(options={"reset_mask": np.arange(env.num_envs) == 0})[0])
        if not all(map(np.array_equal, before[1:], after[1:])):
            raise NotImplementedError(
                f"{type(env).__name__} ignores options['reset_mask'], so an ended episode cannot be "
                "restarted without a false step. Make it with vectorization_mode='sync' or 'async'."
            )

    def _check_casts(self) -> None:
        if self._casting is not None:
            _check_casts(self._casting.single_observation_space, self._casting._env_obs)

    def reset(self, mask: np.ndarray | None, **kwargs: Any) -> Any:
        wanted = np.ones_like(self._ended) if mask is None else mask
        if self._restarted is not None and not kwargs and not (wanted & ~self._ended).any():
            self._ended = self._ended & ~wanted
            if self.infos is not None:
                self.infos = list(self._first_infos)
            return self._restarted
        if self._restarted is not None and not kwargs and self._resets_some:
            mask = wanted & ~self._ended
        seed = kwargs.get("seed")
        if isinstance(seed, int) and seed > 0 and hasattr(self.env.unwrapped, "ale"):
            kwargs["seed"] = seed % (_ALE_SEEDS - self.env.num_envs + 1)
        if mask is None or mask.all():
            observations, info = self.env.reset(**kwargs)
            masks = [_entry(info, MASK, i) for i in range(self.env.num_envs)]
            self.masks = None if all(each is None for each in masks) else masks
        else:
            observations, info = self._reset_some(mask, kwargs)
            if self.masks is not None:
                for i in np.flatnonzero(mask).tolist():
                    self.masks[i] = _entry(info, MASK, i)
        if self.infos is not None:
            for i in range(self.env.num_envs) if mask is None else np.flatnonzero(mask).tolist():
                self._first_infos[i] = info_of(info, i)
            self.infos = list(self._first_infos)
        self._check_casts()
        self._ended = self._ended & ~wanted
        if self._restarted is not None:
            self._restarted = observations
        return observations

    def _reset_some(self, mask: np.ndarray, kwargs: dict[str, Any]) -> Any:
        if not self._resets_some:
            raise NotImplementedError(f"{type(self.env.unwrapped).__name__} cannot reset only some episodes.")
        kwargs["options"] = {**(kwargs.get("options") or {}), "reset_mask": mask.copy()}
        with _sparing_others(self._wrappers, mask) if self._wrappers else contextlib.nullcontext():
            return self.env.reset(**kwargs)

    def idle(self, running: np.ndarray) -> np.ndarray:
        """The environments that have ended and are not ``running``."""
        return self._ended & ~running

    def step(self, actions: Any, running: np.ndarray | None) -> tuple[Any, Any, Any, Any]:
        """Only an ``InTurn`` may be told which environments are ``running``."""
        if 1 in self._ended.tobytes() and (running is None or (self._ended & running).any()):
            raise RuntimeError(
                f"The episodes of environments {np.flatnonzero(self._ended).tolist()} have ended. Reset "
                "them before the next step, as step_and_maybe_reset does."
            )
        observations, reward, terminated, truncated, info = (
            self.env.step(actions)
            if running is None
            else self.env.step_some(actions, running, self._ended, self.masks)
        )
        self._check_casts()
        terminated, truncated = _flags("terminated", terminated), _flags("truncated", truncated)
        self._ended = terminated | truncated
        if self.masks is not None:
            self.masks = [_entry(info, MASK, i) for i in range(self.env.num_envs)]
        if self.infos is not None:
            self._split_step_info(info)
        if self.mode is AutoresetMode.SAME_STEP:
            self._restarted = observations
            if self._ended.any():
                observations = self._with_finals(observations, info)
                self._restart_statistics()
        return observations, reward, terminated, truncated

    def _restart_statistics(self) -> None:
        """Older versions of this wrapper take the step after an end for a reset, in any mode."""
        for wrapper in self._wrappers:
            if isinstance(wrapper, RecordEpisodeStatistics):
                wrapper.episode_returns[self._ended] = wrapper.episode_lengths[self._ended] = 0
                wrapper.episode_start_times[self._ended] = time.perf_counter()
                wrapper.prev_dones = np.zeros_like(self._ended)

    def _with_finals(self, observations: Any, info: Any) -> Any:
        chosen = list(iterate(self.env.observation_space, observations))
        for i in np.flatnonzero(self._ended).tolist():
            chosen[i] = _entry(info, "final_obs", i)
            if chosen[i] is None:
                raise RuntimeError(
                    f"{type(self.env.unwrapped).__name__} is in SAME_STEP mode, but its info has no "
                    '"final_obs" for an episode that ended. Use NEXT_STEP mode.'
                )
        return _join(self.env.single_observation_space, chosen)


def _flags(key: str, values: Any) -> np.ndarray:
    array = np.array(values)
    return array if array.dtype.kind == "b" else np.array([flag(key, value) for value in values])
