"""What a buffer with hindsight asks of its backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlrs.data.replay_buffers._indexing import KeyPath


@dataclass(frozen=True, eq=False)
class Hindsight:
    ratio: float
    strategy: str
    goal_key: KeyPath
    achieved_key: KeyPath
    reward_key: KeyPath
    #: None for the flags that end an episode by default.
    end_key: KeyPath | None
    #: The engine calls it with the relabelled steps, within the draw.
    rewards: Callable[[Any], Any]

    def links(self, sampler: dict[str, Any] | None) -> dict[str, Any]:
        """What it chooses about links, given its sampler's choices."""
        links, required = dict(sampler or {}), [self.goal_key, self.achieved_key, self.reward_key]
        if self.end_key is not None:
            ends = (*links.get("end_keys", ()), self.end_key, (*self.end_key[:-1], "terminated"))
            links["end_keys"] = tuple(dict.fromkeys(ends))
            required.append(self.end_key)
        return links | {"required": (*links.get("required", ()), *required)}
