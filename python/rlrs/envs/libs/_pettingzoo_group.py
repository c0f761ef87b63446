"""A group of PettingZoo's agents: translation between their values, by agent, and stacked arrays."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlrs.data.tensor_specs import Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, Unbounded
from rlrs.envs._agent_groups import group_spec
from rlrs.envs._casts import cast, shaped
from rlrs.envs._frames import Frame, Key, as_keys, path
from rlrs.envs._info import Fields, learn_specs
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


def _info_specs(infos: list[Any], wanted: Any) -> dict[Key, Any]:
    """One agent's specs: float32 for each array of numbers in ``infos``, and those of the keys ``wanted``."""
    specs = {
        key: Unbounded(spec.shape, dtype=torch.float32)
        for key, spec in learn_specs(None, infos, ignore_private=False).items()
        if spec.dtype is not None and spec.shape.numel() and path(key)[0] != MASK
    }
    if isinstance(wanted, (Mapping, Composite)):
        return specs | dict(Composite(dict(wanted.items())).items(True, True))
    return specs | learn_specs(as_keys(wanted), infos, ignore_private=False)


def _mask_of(observation: Any, info: Any) -> Any:
    holders = (each for each in (observation, info) if isinstance(each, Mapping) and MASK in each)
    return next((each[MASK] for each in holders), None)


def _allowed(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A mask, or one for each choice of a ``MultiDiscrete``, as one boolean array."""
    flat = cast(MASK, np.concatenate(list(mask_parts(mask).values()), None), np.dtype(bool))
    return shaped(MASK, flat, (math.prod(shape),)).reshape(shape)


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
        info_keys: As in ``PettingZooWrapper``.
    """

    def __init__(
        self,
        name: str,
        agents: list[Any],
        env: Any,
        infos: Any,
        indices: bool,
        use_mask: bool,
        info_keys: Any,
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
        self.observation_spec = group_spec(name, [each.specs() for each in self._observations.values()])
        self.action_spec = group_spec(name, [each.specs() for each in self._actions.values()])
        self.reward_spec = Composite(reward=Unbounded((*size, *reward), dtype=torch.float32), shape=size)
        self.done_spec = Composite({flag: flag_spec((*size, 1)) for flag in FLAGS}, shape=size)
        self._action_shapes = {path(key): spec.shape for key, spec in self.action_spec.items(True, True)}

        self._info = Fields(_info_specs([infos.get(agent) for agent in agents], info_keys), size)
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
            self.action_spec["action"]._mask_key = (name, MASK)
        if use_mask:
            self.observation_spec["mask"] = flag_spec(size)
        self._blank = {
            path(key): np.full(spec.shape, "", object) if spec.dtype is None else spec.zero().numpy()
            for key, spec in self.observation_spec.items(True, True)
        }
        if self._info.specs:
            self.observation_spec["info"] = self._info.batched_specs()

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
            if self.has_action_mask and agent in acting and (mask := _mask_of(observation, info)) is not None:
                own[MASK,] = _allowed(mask, frame[MASK,].shape[1:])
            if self._use_mask:
                own["mask",] = np.array(agent in acting)
            for key, value in own.items():
                frame[key][index, ...] = value
        stored: Frame = {}
        self._info.write([infos.get(agent) for agent in self.agents], stored)
        return frame | {("info", *path(key)): value for key, value in stored.items()}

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
