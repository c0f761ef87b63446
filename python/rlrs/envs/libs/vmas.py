"""VMAS, the vectorized multi-agent simulator."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlrs._arguments import positive, require_defaults
from rlrs.data.tensor_specs import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)
from rlrs.data.tensor_specs._base import as_device
from rlrs.envs._agent_groups import GroupMap, MarlGroupMapType, checked_group_map, group_spec, team_of
from rlrs.envs._casts import wrong_shape
from rlrs.envs._frames import Key, nest
from rlrs.envs._specs import flag_spec
from rlrs.envs.libs._simulator import Listed
from rlrs.envs.libs._wrapper import Wrapper

__all__ = ["VmasEnv", "VmasWrapper"]


def _scenarios() -> list[str]:
    if importlib.util.find_spec("vmas") is None:
        return []
    import vmas

    return [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]


def _default_groups(agents: list[str]) -> GroupMap:
    teams: Any = {}
    for agent in agents:
        teams.setdefault(team_of(agent), []).append(agent)
    return {"agents": agents} if None in teams or list(teams) == ["agent"] else teams


def _action_spec(space: Any, indices: bool) -> Any:
    """VMAS has the spaces of the old Gym, which rlrs does not import."""
    if hasattr(space, "low"):
        return Bounded(space.low, space.high, space.shape, dtype=torch.float32)
    if hasattr(space, "nvec"):
        return (MultiCategorical if indices else MultiOneHot)(space.nvec.tolist(), dtype=torch.int64)
    return (Categorical if indices else OneHot)(int(space.n), dtype=torch.int64)


def _leaves(value: Any, key: tuple[str, ...]) -> dict[Key, Tensor]:
    """The tensors in a tensor or in dicts of them, each with a dimension after that of the environments."""
    if isinstance(value, Mapping):
        return {at: leaf for name in value for at, leaf in _leaves(value[name], (*key, name)).items()}
    return {key: value.unsqueeze(-1) if value.ndim == 1 else value}


def _of_agent(observation: Any, info: Any) -> dict[Key, Tensor]:
    infos = {key: value.float() for key, value in _leaves(info, ("info",)).items()}
    return _leaves(observation, ("observation",)) | infos


def _specs_of(leaves: dict[Key, Tensor]) -> dict[Key, Any]:
    return {key: Unbounded(leaf.shape[1:], dtype=leaf.dtype) for key, leaf in leaves.items()}


class VmasWrapper(Wrapper):
    """A VMAS environment, with batch size ``[num_envs]``.

    Each group has ``"observation"``, ``"action"``, ``"reward"`` and any ``"info"``, as ``[num_envs, agents,
    ...]``. An entry of ``"info"`` is zero for the agents that do not give it. The end flags are at the root.

    VMAS reports its ``max_steps`` as a termination, unless it was made with ``terminated_truncated=True``.

    Args:
        env: What ``vmas.make_env`` returned.
        categorical_actions: Discrete actions are indices, and not one-hot.
        group_map: The agents of each group, or a ``MarlGroupMapType``. By default, "red_0" and "red_1" form
            the group ``"red"``; agents that are all named "agent_<n>", or not so at all, form ``"agents"``.
        from_pixels, pixels_only: Not implemented. Call ``render``, or add a ``PixelRenderTransform``.
        **kwargs: The arguments of ``EnvBase``. The device is the simulator's.

    Attributes:
        available_envs: The names of VMAS's scenarios.
        group_map: The agents of each group, in the order in which they are stacked.
    """

    available_envs = Listed(_scenarios)

    def __init__(
        self,
        env: Any = None,
        categorical_actions: bool = True,
        group_map: MarlGroupMapType | GroupMap | None = None,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        **kwargs: Any,
    ) -> None:
        if not hasattr(env, "get_from_scenario"):
            raise TypeError(f"VmasWrapper takes what vmas.make_env returns with no wrapper, but got {env!r}.")
        require_defaults("VmasWrapper", from_pixels=(from_pixels, False), pixels_only=(pixels_only, False))
        device = kwargs.pop("device", None)
        if device is not None and as_device(device) != as_device(env.device):
            raise ValueError(f"The simulator is on {env.device}, but got device={device!r}. Use to().")
        super().__init__(env, (env.num_envs,), device=env.device, **{"allow_done_after_reset": True} | kwargs)
        self.categorical_actions = categorical_actions
        self.agent_names = names = [agent.name for agent in env.agents]
        self.agent_names_to_indices_map = {name: index for index, name in enumerate(names)}
        self.group_map = checked_group_map(_default_groups(names) if group_map is None else group_map, names)

        observations, infos = env.get_from_scenario(True, False, True, False, dict_agent_names=True)
        spaces = dict(zip(names, map(env.get_agent_action_space, env.agents), strict=True))
        observed, actions, rewards = Composite(), Composite(), Composite()
        for group, agents in self.group_map.items():
            seen = [_of_agent(observations[agent], infos[agent]) for agent in agents]
            info = {key: leaf for each in seen for key, leaf in each.items() if key[0] == "info"}
            observed[group] = group_spec(group, [_specs_of(info | each) for each in seen])
            specs = [{"action": _action_spec(spaces[agent], categorical_actions)} for agent in agents]
            actions[group] = group_spec(group, specs)
            rewards[group] = Composite(reward=Unbounded((len(agents), 1)), shape=(len(agents),))
        self.full_observation_spec_unbatched = observed
        self.full_action_spec_unbatched = actions
        self.full_reward_spec_unbatched = rewards
        flags = ["done", "terminated", *(["truncated"] if env.terminated_truncated else [])]
        self.full_done_spec_unbatched = Composite({name: flag_spec((1,)) for name in flags})
        self._action_specs = {group: actions[group, "action"] for group in self.group_map}

    def _outcome(self, observations: Any, rewards: Any, ends: list[Tensor], infos: Any) -> TensorDictBase:
        terminated, *truncated = [flags.unsqueeze(-1) for flags in ends]
        entries: dict[Key, Any] = {"done": terminated.clone(), "terminated": terminated}
        if truncated:
            entries.update(done=terminated | truncated[0], truncated=truncated[0])
        for group, agents in self.group_map.items():
            where = agents if self._env.dict_spaces else map(self.agent_names_to_indices_map.get, agents)
            each = [
                _of_agent(observations[at], infos[at])
                | ({} if rewards is None else _leaves(rewards[at].float(), ("reward",)))
                for at in where
            ]
            like = {key: leaf for own in each for key, leaf in own.items()}
            stacked = {
                key: torch.stack([own[key] if key in own else torch.zeros_like(leaf) for own in each], 1)
                for key, leaf in like.items()
            }
            entries[group] = nest(stacked, torch.Size((*self.batch_size, len(agents))), self.device)
        return nest(entries, self.batch_size, self.device)

    def _reset(self, tensordict: TensorDictBase | None, seed: int | None = None) -> TensorDictBase:  # type: ignore[override]
        self._set_seed(seed)
        marked = None if tensordict is None else tensordict.get("_reset", None)
        indices = range(self.numel()) if marked is None else marked.reshape(-1).nonzero()[:, 0].tolist()
        if len(indices) == self.numel():
            self._env.reset(return_observations=False)
        else:
            for index in indices:
                self._env.reset_at(index, return_observations=False)
        observations, *ends, infos = self._env.get_from_scenario(True, False, True, True)
        return self._outcome(observations, None, ends, infos)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions: dict[str, Tensor] = {}
        for group, spec in self._action_specs.items():
            key, shape = (group, "action"), self.batch_size + spec.shape
            action = tensordict.get(key, None)
            if action is None:
                raise KeyError(f"A step needs {key!r}, but the keys are {list(tensordict.keys(True, True))}.")
            if action.shape != shape and action.squeeze().shape != tuple(size for size in shape if size != 1):
                raise ValueError(wrong_shape(key, action.shape, shape))
            action = action.reshape(shape)
            if isinstance(spec, (OneHot, MultiOneHot)):
                action = spec.to_categorical(action)
            actions.update(zip(self.group_map[group], action.reshape(*shape[:2], -1).unbind(1), strict=True))
        observations, rewards, *ends, infos = self._env.step(actions)
        return self._outcome(observations, rewards, ends, infos)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._env.seed(seed)

    def to(self, device: Any) -> Any:  # type: ignore[override]
        if device is not None:
            self._env.to(device)
        return super().to(device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.is_closed = True  # VMAS has nothing to release.


class VmasEnv(VmasWrapper):
    """A VMAS scenario, such as ``VmasEnv("balance", num_envs=32, n_agents=3)``.

    Args:
        scenario: Its name, the path of its file, or a ``vmas.simulator.scenario.BaseScenario``.
        num_envs: How many worlds are simulated together.
        continuous_actions: Actions are continuous, and not discrete.
        max_steps: The longest episode. It ends as a termination, unless ``terminated_truncated=True``.
        seed: Seeds the simulator.
        categorical_actions, group_map: As in ``VmasWrapper``.
        scenario_kwargs, **kwargs: ``device``, the other arguments of ``vmas.make_env``, and the scenario's.
    """

    def __init__(
        self,
        scenario: Any,
        *,
        num_envs: int,
        continuous_actions: bool = True,
        max_steps: int | None = None,
        categorical_actions: bool = True,
        seed: int | None = None,
        group_map: MarlGroupMapType | GroupMap | None = None,
        scenario_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        try:
            import vmas
        except ImportError as error:
            raise ImportError(f"VmasEnv needs VMAS: pip install 'rlrs[vmas]' ({error}).") from error
        if isinstance(scenario, str) and not scenario.endswith(".py") and scenario not in _scenarios():
            raise ValueError(f"VMAS has no scenario {scenario!r}. It has {', '.join(_scenarios())}.")
        kwargs = {**(scenario_kwargs or {}), **kwargs}
        names = ("batch_size", "allow_done_after_reset", "spec_locked", "from_pixels", "pixels_only")
        ours = {name: kwargs.pop(name) for name in names if name in kwargs}
        device = kwargs.pop("device", None)
        env = vmas.make_env(
            scenario,
            positive("num_envs", num_envs),
            torch.get_default_device() if device is None else as_device(device),
            continuous_actions,
            max_steps=max_steps,
            seed=seed,
            **kwargs,
        )
        super().__init__(env, categorical_actions, group_map, **ours)
        self.scenario_name = scenario

    def extra_repr(self) -> str:
        return f"{self.scenario_name!r}, n_agents={self.n_agents}, {super().extra_repr()}"
