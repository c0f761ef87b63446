"""How many of a batch's rows or slices each shard gives, so that the draw is that of one table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrs.data import NothingToSampleError
from rlrs.integrations.ray._cluster import Cluster
from rlrs.integrations.ray._shard import Handle, Part, State

_NOTHING = "No shard has a row to draw. Write rows first, or pass wait=True."
# Blind draws for each slice. Where too few of them can start one, the shards look at all their rows.
_PROBES, _SPARE_PROBES = 16, 256


def _seed(random: np.random.Generator) -> int:
    return int(random.integers(2**63))


def _without_replacement(
    sizes: dict[int, int], count: int, random: np.random.Generator | None
) -> dict[int, int]:
    """How many of ``count`` different items come from each group: at random, or else in order."""
    ends = np.cumsum(list(sizes.values()))
    items = np.arange(count) if random is None else random.choice(ends[-1], count, replace=False)
    counts = np.bincount(ends.searchsorted(items, "right"), minlength=len(ends))
    return dict(zip(sizes, counts.tolist(), strict=True))


def _with_replacement(shares: dict[int, float], count: int, random: np.random.Generator) -> dict[int, int]:
    odds = np.array(list(shares.values()), np.float64)
    return dict(zip(shares, random.multinomial(count, odds / odds.sum()).tolist(), strict=True))


@dataclass(frozen=True)
class ShardedEpoch:
    """A pass over all rows is one pass in each shard. They begin together."""

    cluster: Cluster
    number: int = 0

    def progress(self) -> tuple[int, int]:
        epochs = [state.epoch for state in self.cluster.states().values()]
        return sum(size for _, size, _ in epochs), sum(left for _, _, left in epochs)

    def current(self, needed: int, random: np.random.Generator) -> dict[int, State]:
        """The shards in a pass that has ``needed`` slots left. Of samplers that race, one begins the next."""
        states = self.cluster.states()
        if sum(state.epoch[2] for state in states.values()) >= needed:
            return states
        if not any(state.counts.rows for state in states.values()):
            raise NothingToSampleError(_NOTHING)
        return self.cluster.ask(
            {at: ("begin_epoch", each.epoch[0], _seed(random)) for at, each in states.items()}
        )

    def join(self, key: int, needed: int, worker: int | None) -> dict[int, int]:
        random = np.random.default_rng(key)
        if worker is not None:
            shards = range(len(self.cluster.nodes))
            return self.cluster.ask({at: ("join_epoch", _seed(random), worker) for at in shards})
        return {at: state.epoch[0] for at, state in self.current(needed, random).items()}

    def bookmark(self) -> Callable[[], None]:
        raise NotImplementedError("A shard cannot tell one remote sampler's draws from another's.")


@dataclass(frozen=True)
class Draw:
    """One batch of ``units`` rows or slices, of ``length`` steps each."""

    cluster: Cluster
    handle: Handle
    units: int
    length: int
    beta: float
    count: bool
    random: np.random.Generator

    def _ask(self, units: dict[int, int], epochs: dict[int, int]) -> dict[int, Any]:
        """Each shard's answer, which is None if it gives none."""
        sizes = {at: each * self.length for at, each in units.items() if each}
        requests = {
            at: ("draw", self.handle, size, _seed(self.random), self.beta, epochs.get(at), self.count)
            for at, size in sizes.items()
        }
        return dict.fromkeys(requests) | self.cluster.ask(requests)

    def _survey(self, probes: dict[int, Any]) -> dict[int, float]:
        return self.cluster.ask(
            {at: ("survey", self.handle, n, _seed(self.random)) for at, n in probes.items()}
        )

    def _split(self, shares: dict[int, float], missing: int) -> dict[int, int]:
        if self.handle[1].slices is None or len(shares) == 1:
            return _with_replacement(shares, missing, self.random)
        # Not every row starts a slice. Blind draws that hit one fall on the shards as slices should.
        hits = self._survey(_with_replacement(shares, _PROBES * missing + _SPARE_PROBES, self.random))
        if sum(hits.values()) >= missing:
            return _without_replacement({at: int(n) for at, n in hits.items()}, missing, self.random)
        exact = self._survey(dict.fromkeys(shares))
        return _with_replacement(exact if any(exact.values()) else shares, missing, self.random)

    def with_replacement(self) -> list[tuple[int, Part]]:
        """Each unit picks a shard by its share of the rows or of the mass, and the shard picks the unit."""
        states, by_mass = self.cluster.states(), self.handle[1].priorities is not None
        masses = {
            at: s.priorities.mass if by_mass and s.priorities else s.counts.rows for at, s in states.items()
        }
        shares = {at: mass for at, mass in masses.items() if mass}
        parts, missing, reason = [], self.units, NothingToSampleError(_NOTHING)
        while missing:
            if not shares:
                raise reason
            asked = self._split(shares, missing)
            for at, answer in self._ask(asked, {}).items():
                if isinstance(answer, Part):
                    parts.append((at, answer))
                    missing -= asked[at]
                else:
                    del shares[at]
                    reason = answer or reason
        if by_mass:
            seen = [states[at] for at in shares] + [part.state for _, part in parts]
            least = min(state.least_mass() for state in seen)
            for _, part in parts:
                if (own := part.state.least_mass()) < np.inf:
                    # (own / mass) ** beta becomes (least / mass) ** beta.
                    scale = np.float32((least / own) ** self.beta)
                    part.info["priority_weight"] = part.info["priority_weight"] * scale
        return parts

    def of_epoch(
        self, joined: dict[int, int] | None, shuffle: bool, drop_last: bool
    ) -> list[tuple[int, Part]] | None:
        """None if the pass that has been ``joined`` has no batch left. Without one, the next pass begins."""
        # The rest of one pass may give nothing, and a racing sampler may take most of the next.
        for _ in range(3):
            if joined is None:
                states = ShardedEpoch(self.cluster).current(self.units if drop_last else 1, self.random)
            else:
                states = {at: s for at, s in self.cluster.states().items() if joined.get(at) == s.epoch[0]}
            ids, left = ({at: state.epoch[field] for at, state in states.items()} for field in (0, 2))
            parts, missing = [], self.units
            while wanted := min(missing, sum(left.values())):
                asked = _without_replacement(left, wanted, self.random if shuffle else None)
                for at, answer in self._ask(asked, ids).items():
                    left[at] = 0
                    if isinstance(answer, Part):
                        parts.append((at, answer))
                        missing -= len(answer.lengths or answer.info["index"])
                        left[at] = answer.state.epoch[2] if answer.state.epoch[0] == ids[at] else 0
            if not missing or (parts and not drop_last):
                return parts
            if joined is not None:
                return None
        raise NothingToSampleError(
            f"An epoch gave only {self.units - missing} of a batch's {self.units} rows or slices."
        )
