"""A group of PettingZoo's agents: translation between their values, by agent, and stacked arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlrs.data.tensor_specs import Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, Unbounded
from rlrs.envs._agent_groups import group_spec
from rlrs.envs._casts import cast, shaped
from rlrs.envs._frames import Frame, Key, path
from rlrs.envs._masks import MASK, mask_parts
from rlrs.envs._specs import flag_spec
from rlrs.envs.libs._spaces import Codec, Group, gym_codec, numbers

FLAGS = ("done", "terminated", "truncated")
_FLOAT32 = np.dtype(np.float32)


def codec_of(space: Any, key: tuple[str, ...], indices: bool, without: str | None = None) -> Codec:
    """The codec of ``space``, with a Dict's entries under ``key`` by their own names."""
    if not isinstance(space, spaces.Dict):
        return gym_codec(space, key, (), indices, root=False)
    return Group(
        {name: codec_of(space[name], (*key, str(name)), indices) for name in space if name != without}
    )


def _numbers_in(value: Any, key: tuple[str, ...] = ("info",)) -> dict[Key, np.ndarray]:
    """The numbers in an agent's ``info``, but for its action mask."""
    if isinstance(value, Mapping):
        parts = (_numbers_in(value[name], (*key, str(name))) for name in value if name != MASK)
        return {at: leaf for part in parts for at, leaf in part.items()}
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        return {}
    return {key: array} if array.dtype.kind in "biuf" and array.size else {}


def _mask_of(observation: Any, info: Any) -> Any:
    holders = (each for each in (observation, info) if isinstance(each, Mapping) and MASK in each)
    return next((each[MASK] for each in holders), None)


def _options(spec: Any) -> tuple[int, ...] | None:
    """The shape of a mask for one agent's action. None if the action is not discrete."""
    if isinstance(spec, (OneHot, MultiOneHot)):
        return tuple(spec.shape)
    if isinstance(spec, MultiCategorical):
        return (int(spec.nvec.sum()),)
    return (*spec.shape, spec.n) if isinstance(spec, Categorical) else None


class AgentGroup:
    """The specs of the group ``name``, and its entries of a step. Keys are within the group.

    Args:
        name: The group's.
        agents: Its members.
        env: The simulator.
        infos: What a reset gave, by agent.
        indices: Discrete actions are indices, and not one-hot.
        use_mask: Add ``"mask"``, which marks the agents that act.
    """

    def __init__(
        self, name: str, agents: list[Any], env: Any, infos: Any, indices: bool, use_mask: bool
    ) -> None:
        self.name, self.agents, self._use_mask = name, agents, use_mask
        size = (len(agents),)
        self._observations = {
            agent: codec_of(env.observation_space(agent), ("observation",), False, MASK) for agent in agents
        }
        self._actions = {agent: codec_of(env.action_space(agent), ("action",), indices) for agent in agents}
        # Multi-objective environments declare a vector.
        reward = env.reward_space(agents[0]).shape if hasattr(env, "reward_space") else (1,)
        self._rewards = numbers(("reward",), -np.inf, np.inf, reward, _FLOAT32)
        self.observation_spec = group_spec(
            name, {at: each.specs() for at, each in self._observations.items()}
        )
        self.action_spec = group_spec(name, {agent: each.specs() for agent, each in self._actions.items()})
        self.reward_spec = Composite(reward=Unbounded((*size, *reward), dtype=torch.float32), shape=size)
        self.done_spec = Composite({flag: flag_spec((*size, 1)) for flag in FLAGS}, shape=size)
        self._action_shapes = {path(key): spec.shape for key, spec in self.action_spec.items(True, True)}

        self._info = {key: each for agent in agents for key, each in _numbers_in(infos.get(agent)).items()}
        for key, value in self._info.items():
            self.observation_spec[key] = Unbounded((*size, *value.shape), dtype=torch.float32)
        declared = [getattr(env.observation_space(agent), "spaces", None) for agent in agents]
        self.has_action_mask = any(
            _mask_of(space, infos.get(agent)) is not None
            for agent, space in zip(agents, declared, strict=True)
        )
        if self.has_action_mask:
            options = _options(self.action_spec["action"][0])
            if options is None:
                raise NotImplementedError(
                    f"The group {name!r} has an action mask, which needs Discrete or MultiDiscrete actions, "
                    f"but its actions are {env.action_space(agents[0])}."
                )
            self.observation_spec[MASK] = flag_spec((*size, *options))
        if use_mask:
            self.observation_spec["mask"] = flag_spec(size)
        self._blank = {
            path(key): np.full(spec.shape, "", object) if spec.dtype is None else spec.zero().numpy()
            for key, spec in self.observation_spec.items(True, True)
        }

    def observe(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], acting: Collection[Any]
    ) -> Frame:
        """An agent without an observation has zeros. One that is not ``acting`` is allowed every action."""
        frame = {key: blank.copy() for key, blank in self._blank.items()}
        if self.has_action_mask:
            frame[MASK,][...] = True
        for index, agent in enumerate(self.agents):
            own: Frame = {}
            observation, info = observations.get(agent), infos.get(agent)
            if observation is not None:
                self._observations[agent].write(observation, own)
            for key, value in _numbers_in(info).items() if self._info else ():
                if key in self._info:
                    own[key] = shaped(key, cast(key, value, _FLOAT32), self._info[key].shape)
            if self.has_action_mask and agent in acting and (mask := _mask_of(observation, info)) is not None:
                allowed, blank = np.concatenate(list(mask_parts(mask).values()), None), self._blank[MASK,][0]
                own[MASK,] = shaped(MASK, cast(MASK, allowed, blank.dtype), (blank.size,)).reshape(
                    blank.shape
                )
            if self._use_mask:
                own["mask",] = np.array(agent in acting)
            for key, value in own.items():
                frame[key][index, ...] = value
        return frame

    def rewards(self, rewards: Mapping[Any, Any]) -> np.ndarray:
        """An agent without a reward has zero."""
        stacked, own = np.zeros(self.reward_spec["reward"].shape, _FLOAT32), {}  # type: ignore[var-annotated]
        for index, agent in enumerate(self.agents):
            if agent in rewards:
                self._rewards.write(rewards[agent], own)
                stacked[index] = own["reward",]
        return stacked

    def actions(self, frame: Frame, acting: Collection[Any]) -> dict[Any, Any]:
        """The actions of the members that are ``acting``. ``frame`` has whole keys."""
        chosen = [(index, agent) for index, agent in enumerate(self.agents) if agent in acting]
        stacked = {}
        for key, shape in self._action_shapes.items() if chosen else ():
            whole = (self.name, *key)
            if whole not in frame:
                raise KeyError(f"A step needs {whole!r}, for {[agent for _, agent in chosen]}.")
            stacked[key] = shaped(whole, frame[whole], shape)
        return {
            agent: self._actions[agent].read({key: each[index, ...] for key, each in stacked.items()})
            for index, agent in chosen
        }
