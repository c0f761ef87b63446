"""How agents are put into groups. A group's entries are stacked along a dimension of agents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from rlrs.data.tensor_specs import Bounded, Composite
from rlrs.envs._frames import Key

GroupMap = dict[str, list[Any]]

# A group of one of these names would take the place of that entry of a step.
_TAKEN = ("next", "done", "terminated", "truncated", "_reset")


class MarlGroupMapType(Enum):
    """Two ways to group agents: all under ``"agents"``, or each alone under its own name.

    >>> MarlGroupMapType.ONE_GROUP_PER_AGENT.get_group_map(["cat", "mouse"])
    {'cat': ['cat'], 'mouse': ['mouse']}
    """

    ALL_IN_ONE_GROUP = 1
    ONE_GROUP_PER_AGENT = 2

    def get_group_map(self, agent_names: Sequence[Any]) -> GroupMap:
        """The agents of each group."""
        if self is MarlGroupMapType.ALL_IN_ONE_GROUP:
            return {"agents": list(agent_names)}
        return {str(name): [name] for name in agent_names}


def check_marl_grouping(group_map: Mapping[str, Sequence[Any]], agent_names: Sequence[Any]) -> None:
    """Raise ``ValueError`` unless each of ``agent_names`` is in exactly one group, and no group is empty."""
    agents = Counter(agent_names)
    if not agents:
        raise ValueError("There are no agents to group.")
    grouped = Counter(name for group in group_map.values() for name in group)
    for fault, names in {
        "groups are a string, and not a list": [key for key, each in group_map.items() if type(each) is str],
        "groups are empty": [key for key, group in group_map.items() if not len(group)],
        "names belong to several agents": [name for name, count in agents.items() if count > 1],
        "agents are not in the environment": [name for name in grouped if name not in agents],
        "agents are listed more than once": [name for name, count in grouped.items() if count > 1],
        "agents are in no group": [name for name in agents if name not in grouped],
    }.items():
        if names:
            raise ValueError(
                f"These {fault}: {names}. A group map lists each of {list(agents)} in exactly one group."
            )


def team_of(agent: Any) -> str | None:
    """The team in a name such as "red_0". None for a name of another form."""
    team, _, number = str(agent).rpartition("_")
    return team if team and number.isdigit() else None


def checked_group_map(given: Any, agents: Sequence[Any]) -> GroupMap:
    """The groups that a dict or a ``MarlGroupMapType`` stands for."""
    groups = given.get_group_map(agents) if hasattr(given, "get_group_map") else given
    if not isinstance(groups, Mapping):
        raise TypeError(
            f"group_map must be a dict of lists of agents or a MarlGroupMapType, but got {given!r}."
        )
    check_marl_grouping(groups, agents)
    for name in groups:
        if not isinstance(name, str) or name in _TAKEN:
            raise ValueError(
                f"A group cannot be named {name!r}. Pass a group_map with another string for it."
            )
    return {name: list(group) for name, group in groups.items()}


def _stacked(specs: Sequence[Any]) -> Any:
    """One spec for these, or None if they differ in more than their bounds."""
    first = specs[0]
    if any(each is None for each in specs):
        return None
    if all(each == first for each in specs):
        return first.expand(len(specs), *first.shape)
    if all(
        isinstance(each, Bounded) and (each.shape, each.dtype) == (first.shape, first.dtype) for each in specs
    ):
        low, high = torch.stack([each.low for each in specs]), torch.stack([each.high for each in specs])
        return Bounded(low, high, low.shape, dtype=first.dtype)
    return None


def group_spec(group: str, agents: Mapping[Any, Mapping[Key, Any]]) -> Composite:
    """The spec of a group, from the leaf specs of each of its agents."""
    spec = Composite(shape=(len(agents),))
    for key in dict.fromkeys(key for leaves in agents.values() for key in leaves):
        each = {agent: leaves.get(key) for agent, leaves in agents.items()}
        if (leaf := _stacked(list(each.values()))) is None:
            raise ValueError(
                f"The agents of the group {group!r} differ in {key!r}, so they cannot be stacked: {each}. "
                "Pass a group_map that keeps them apart, such as MarlGroupMapType.ONE_GROUP_PER_AGENT."
            )
        spec[key] = leaf
    return spec
