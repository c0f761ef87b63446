"""How agents are put into groups. A group's entries are stacked along a dimension of agents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from rlrs.data.tensor_specs import Composite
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


def group_spec(group: str, agents: Sequence[Mapping[Key, Any]]) -> Any:
    """The spec of a group, from the leaf specs of each of its agents."""
    specs: Any = [Composite(dict(leaves)) for leaves in agents]
    try:
        return torch.stack(specs)
    except ValueError as error:
        raise ValueError(
            f"The agents of the group {group!r} differ. {error} Pass a group_map that keeps them apart, "
            "such as MarlGroupMapType.ONE_GROUP_PER_AGENT."
        ) from None
