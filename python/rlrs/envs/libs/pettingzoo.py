"""PettingZoo environments, in which agents act together or in turn."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import pkgutil
import re
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs._transfer import CPU
from rlrs.data.tensor_specs import Composite
from rlrs.envs._agent_groups import GroupMap, MarlGroupMapType, checked_group_map, team_of
from rlrs.envs._frames import Frame, moved, path, set_end_flags, to_frame, to_tensordict
from rlrs.envs._masks import MASK
from rlrs.envs._specs import flag_spec
from rlrs.envs.libs._pettingzoo_group import FLAGS, AgentGroup, codec_of
from rlrs.envs.libs._simulator import BASE_ARGUMENTS, Listed
from rlrs.envs.libs._spaces import numbers
from rlrs.envs.libs._wrapper import Wrapper

__all__ = ["PettingZooEnv", "PettingZooWrapper"]

_FAMILIES = ("atari", "butterfly", "classic", "mpe", "sisl")


def _tasks() -> dict[str, str]:
    """The module of each task that is installed, such as "classic/chess_v6". None of them is imported."""
    found = {}
    places = [(family, "pettingzoo", f"/{family}") for family in _FAMILIES] + [("mpe", "mpe2", "")]
    for family, package, folder in places:
        if spec := importlib.util.find_spec(package):
            for module in pkgutil.iter_modules(
                [root + folder for root in spec.submodule_search_locations or ()]
            ):
                if re.search(r"_v\d+$", module.name):
                    found[f"{family}/{module.name}"] = f"{package}{folder.replace('/', '.')}.{module.name}"
    return found


def _default_groups(agents: list[Any], parallel: bool) -> GroupMap:
    groups: GroupMap = {}
    for agent in agents:
        groups.setdefault((parallel and team_of(agent)) or str(agent), []).append(agent)
    return groups


class PettingZooWrapper(Wrapper):
    """A PettingZoo environment, parallel or turn-based (AEC).

    Each group has ``"observation"``, ``"action"``, ``"reward"`` and end flags, as ``[agents, ...]``; the
    numbers that ``"info"`` has at a reset; and ``"action_mask"`` if the observation or the info has one. The
    flags at the root end the episode. In a turn-based game a step is one agent's move, and the other actions
    are ignored.

    Args:
        env: The environment.
        return_state: Add the simulator's ``state()`` as ``"state"``.
        group_map: The agents of each group, or a ``MarlGroupMapType``. By default, "red_0" and "red_1" form
            the group ``"red"`` if they act together, and each agent is alone if they take turns.
        use_mask: Add each group's ``"mask"``, true for the agents that act at this step. It is needed if
            agents take turns, or are absent for a part of an episode. An absent agent observes zeros.
        categorical_actions: Discrete actions are indices, and not one-hot.
        seed: Seeds the simulator.
        done_on_any: The episode ends with any agent's, and not with the last. By default, if it is parallel.
        info_keys: More entries of ``info`` to store, such as text or those that only steps have: a list of
            keys, or a dict of one agent's specs. One that a reset does not show is by default one float64.
        **kwargs: ``device`` and the other arguments of ``EnvBase``.

    Attributes:
        available_envs: The names of the installed tasks. Some need further packages.
        group_map: The agents of each group, in the order in which they are stacked.
    """

    available_envs = Listed(lambda: list(_tasks()))

    def __init__(
        self,
        env: Any = None,
        return_state: bool = False,
        group_map: MarlGroupMapType | GroupMap | None = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        info_keys: Any = None,
        **kwargs: Any,
    ) -> None:
        if not hasattr(env, "possible_agents"):
            raise TypeError(
                f"PettingZooWrapper takes a PettingZoo environment that has possible_agents, but got {env!r}."
            )
        parallel = not hasattr(env, "agent_iter")
        if not (parallel or use_mask):
            raise ValueError(
                "In this environment agents take turns. Pass use_mask=True, to know whose it is."
            )
        super().__init__(env, (), **{"allow_done_after_reset": True} | kwargs)
        self.parallel, self.done_on_any = parallel, parallel if done_on_any is None else done_on_any
        self.return_state, self.use_mask, self.seed = return_state, use_mask, seed
        self.categorical_actions = categorical_actions
        agents = list(env.possible_agents)
        group_map = _default_groups(agents, parallel) if group_map is None else group_map
        self.group_map = checked_group_map(group_map, agents)

        observations, infos = self._restart(seed=seed)
        self._groups = groups = [
            AgentGroup(name, members, env, infos, categorical_actions, use_mask, info_keys)
            for name, members in self.group_map.items()
        ]
        self.has_action_mask = {group.name: group.has_action_mask for group in groups}
        observed = Composite({group.name: group.observation_spec for group in groups})
        if return_state:
            if "state" in self.group_map:
                raise ValueError('return_state needs the key "state", which is a group. Pass a group_map.')
            if hasattr(env, "state_space"):
                self._state = codec_of(env.state_space, ("state",), False)
            else:
                state = np.asarray(env.state())
                self._state = numbers(("state",), -np.inf, np.inf, state.shape, state.dtype)
            observed.update(self._state.specs())
        self.observation_spec = observed
        self.action_spec = Composite({group.name: group.action_spec for group in groups})
        self.reward_spec = Composite({group.name: group.reward_spec for group in groups})
        flags = {name: flag_spec((1,)) for name in FLAGS}
        self.done_spec = Composite(flags | {group.name: group.done_spec for group in groups})
        self._observe(observations, infos)

    def _acting(self) -> set[Any]:
        return set(self._env.agents) if self.parallel else {self._env.agent_selection}

    def _observations_in_turn(self, agents: Any) -> dict[Any, Any]:
        return {agent: self._env.observe(agent) for agent in agents}

    def _restart(self, **kwargs: Any) -> tuple[Any, Any]:
        """Reset the simulator. Return the observations and the infos."""
        result = self._env.reset(**kwargs)
        # The agents that this episode has had so far, and whether it is over.
        self._met, self._is_over = set(self._env.agents), False
        return result if self.parallel else (self._observations_in_turn(self._env.agents), self._env.infos)

    def _observe(self, observations: Any, infos: Any) -> dict[str, Frame]:
        """The observed entries of each group."""
        absent = [agent for agent in self._env.possible_agents if agent not in observations]
        if absent and not self.use_mask:
            raise ValueError(f"The agents {absent} have left, or have yet to come. Pass use_mask=True.")
        acting = self._acting()
        frames = {group.name: group.observe(observations, infos, acting) for group in self._groups}
        self._masks = {(name, MASK): each[MASK,].copy() for name, each in frames.items() if (MASK,) in each}
        return frames

    def _outcome(self, groups: dict[str, Frame], root: Frame) -> TensorDictBase:
        if self.return_state:
            self._state.write(self._env.state(), root)
        out = to_tensordict(root, self.batch_size)
        for name, frame in groups.items():
            out.set(name, to_tensordict(frame, torch.Size([len(self.group_map[name])])))
        return out if self.device is None else moved(out, self.device)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        marked = None if tensordict is None else tensordict.get("_reset", None)
        if marked is not None and not marked.any():
            return self.full_observation_spec.zero()
        groups = self._observe(*self._restart(**kwargs))
        for name, frame in groups.items():
            frame.update({flag: np.zeros((len(self.group_map[name]), 1), bool) for flag in FLAGS})
        return self._outcome(groups, set_end_flags({}, False, False))

    def _take_turn(self, action: Any) -> tuple[Any, ...]:
        """One agent's move, with the results that a parallel environment's ``step`` has."""
        env = self._env
        env.step(action)
        rewards, terminations, truncations, infos = map(
            dict, (env.rewards, env.terminations, env.truncations, env.infos)
        )
        ended = [agent for agent in env.agents if terminations[agent] or truncations[agent]]
        observations = self._observations_in_turn(ended)
        # An agent that has ended gets a turn without a move, which removes it.
        while (
            len(ended) < len(terminations)
            and env.agent_selection in ended
            and env.agent_selection in env.agents
        ):
            env.step(None)
        living = [agent for agent in env.agents if agent not in ended]
        infos.update({agent: env.infos[agent] for agent in living})
        return observations | self._observations_in_turn(living), rewards, terminations, truncations, infos

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._is_over:
            raise RuntimeError("Every agent's episode has ended. Call reset before another step.")
        keys, acting = self.action_keys, self._acting()
        if self.device is not None and self.device.type != "cpu":
            tensordict = moved(tensordict.select(*keys, strict=False), CPU)
        given = {path(key): value for key, value in to_frame(tensordict, keys).items()}
        actions = {
            agent: each for group in self._groups for agent, each in group.actions(given, acting).items()
        }
        result = self._env.step(actions) if self.parallel else self._take_turn(*actions.values())
        observations, rewards, terminations, truncations, infos = result

        present = set(self._env.agents)
        self._met |= present
        # Each agent's (terminated, truncated). One that has left has both, and one yet to come has neither.
        ends = {
            agent: [bool(each.get(agent, agent not in present)) for each in (terminations, truncations)]
            for agent in self._met
        }
        groups = self._observe(observations, infos)
        for group in self._groups:
            flags: Any = np.array([ends.get(agent, (False, False)) for agent in group.agents])
            groups[group.name].update(
                reward=group.rewards(rewards),
                done=flags.any(1, keepdims=True),
                terminated=flags[:, :1].copy(),
                truncated=flags[:, 1:].copy(),
            )
        flags = np.array(list(ends.values()))
        self._is_over = bool(flags.any(1).all())
        if self.done_on_any:
            terminated, truncated = flags.any(0)
        else:
            terminated, truncated = flags.all(0)
            truncated = truncated or (self._is_over and not terminated)
        return self._outcome(groups, set_end_flags({}, terminated, truncated))

    def _latest_masks(self) -> Any:
        return self._masks

    def _set_seed(self, seed: int | None) -> None:
        self.seed = seed
        self._observe(*self._restart(seed=seed))


class PettingZooEnv(PettingZooWrapper):
    """A task of PettingZoo or MPE2, such as ``PettingZooEnv("tictactoe_v3", parallel=False, use_mask=True)``.

    Args:
        task: Its name, with or without its family, as in "mpe/simple_spread_v3".
        parallel: Agents act together, and not in turn.
        return_state, group_map, use_mask, categorical_actions, seed, done_on_any: As in the wrapper.
        **kwargs: ``info_keys``, ``device`` and the other arguments of ``EnvBase``; the rest go to the task.
    """

    def __init__(
        self,
        task: str,
        parallel: bool,
        return_state: bool = False,
        group_map: MarlGroupMapType | GroupMap | None = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if importlib.util.find_spec("pettingzoo") is None:
            raise ImportError("PettingZooEnv needs PettingZoo: pip install 'rlrs[pettingzoo]'.")
        tasks = _tasks()
        found = [module for name, module in tasks.items() if task in (name, name.partition("/")[2])]
        if not found:
            near = difflib.get_close_matches(str(task), tasks, cutoff=0)
            raise ValueError(
                f"No task {task!r} is installed. The nearest of PettingZooEnv.available_envs are {near}. "
                "The particle environments, such as simple_spread, come with the package mpe2."
            )
        make = getattr(importlib.import_module(found[0]), "parallel_env" if parallel else "env", None)
        if make is None:
            raise ValueError(f"In {task!r} agents take turns. Pass parallel=False and use_mask=True.")
        ours = {name: kwargs.pop(name) for name in (*BASE_ARGUMENTS, "info_keys") if name in kwargs}
        options = return_state, group_map, use_mask, categorical_actions, seed, done_on_any
        super().__init__(make(**kwargs), *options, **ours)
        self.task_name = task

    def extra_repr(self) -> str:
        return f"{self.task_name!r}, parallel={self.parallel}, {super().extra_repr()}"
