"""Writing, drawing and updating the rows of a sharded table."""

from __future__ import annotations

import contextlib
import json
import random
import threading
import uuid
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from rlrs._core import NeedsRows, NothingToSampleError, Port, Table
from rlrs.data.replay_buffers._indexing import ROWS, is_batch
from rlrs.data.replay_buffers._objects import CODEC, split_rows
from rlrs.integrations.ray._table import ShardedTable

__all__ = ["ShardedPort"]

_CPU = torch.device("cpu")


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)


def _take(rows: Any, positions: np.ndarray) -> Any:
    if isinstance(rows, list):
        return [rows[at] for at in positions]
    return _pytree.tree_map(lambda leaf: leaf[torch.from_numpy(positions)], rows, is_leaf=is_batch)


class ShardedPort:
    """Has those methods of the engine's ``Port`` that a buffer calls.

    Args:
        table: the shards.
        options: the options of the port that each shard opens for this one.
        home: the shard to write to; by default that of this node, or where there is none each in turn.
    """

    def __init__(self, table: ShardedTable, options: dict[str, Any], home: int | None) -> None:
        self._table, self._options, self._home = table, options, home
        self._handle = (uuid.uuid4().hex, json.dumps(options))
        settings = json.loads(table.settings())
        self._heterogeneous, self._linked = settings["heterogeneous"], settings["episodes"] is not None
        # Rows that may differ cross as a list, and are collated here.
        self._layout = ROWS if self._heterogeneous else None
        self._prioritized = options.get("recipe", {}).get("order", {}).get("kind") == "prioritized"
        self._turn = random.SystemRandom().randrange(len(table.nodes))
        self._scratch = threading.local()

    def _destination(self) -> int:
        live = self._table.live()
        if self._home is not None:
            if self._home not in live:
                raise ConnectionError(f"Shard {self._home} does not answer. Nothing was written.")
            return self._home
        if self._table.local:
            return next(iter(self._table.local))
        if not live:
            raise ConnectionError("None of this buffer's shards answers. Nothing was written.")
        # The steps of an episode are linked only within a shard, so they must stay in one.
        first = self._turn if self._linked else self._turn + 1
        self._turn = next((shard for shard in live if shard >= first), live[0])
        if self._linked and self._turn != first:
            # A new name starts new episodes, so that none is continued there over the steps that it missed.
            self._handle = (uuid.uuid4().hex, self._handle[1])
        return self._turn

    def write(
        self,
        rows: Any,
        batch_dims: int,
        priority: Any = None,
        stream: Any = None,
        steps: int | None = None,
        source: int = 0,
    ) -> Any:
        shard = self._destination()
        slots = self._table.write(
            shard, "port", self._handle, "write", rows, batch_dims, priority, stream, steps, source
        )
        return slots + shard * self._table.shard_capacity

    def end_episodes(self, streams: list[int] | None, source: int = 0) -> None:
        if self._linked:
            self._table.ask_all("port", self._handle, "end_episodes", streams, source)

    def default_priority(self) -> float:
        return max(self._table.ask_all("port", self._handle, "default_priority").values())

    def can_sample(self, size: int) -> bool:
        return any(self._table.ask_all("port", self._handle, "can_sample", size).values())

    def _join(self, parts: list[Any], order: np.ndarray, layout: Any, out: Any, keep: bool = True) -> Any:
        """One batch of the shards' rows. A small table collates them exactly as a local buffer would."""
        size, port = getattr(self._scratch, "joiner", (0, None)) if keep else (0, None)
        if port is None or size < len(order):
            table = Table.in_memory(len(order))
            table.configure(json.dumps({"heterogeneous": self._heterogeneous}))
            options = json.dumps({name: self._options[name] for name in ("numpy", "allow_pickle")})
            port = Port(table, CODEC, options, None if self._heterogeneous else _CPU)
            if keep:
                self._scratch.joiner = len(order), port
        try:
            slots = np.concatenate([port.write(part, 1) for part in parts])
        except ValueError as error:
            raise ValueError(
                f"The shards hold rows of different fields, which make no one batch: {error}"
            ) from None
        return port.read(slots[order], False, False, layout, out)[0]

    def _info(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        return (
            columns
            if self._options["numpy"]
            else {key: torch.from_numpy(each) for key, each in columns.items()}
        )

    def sample(
        self, size: int, seed: int, beta: float, epoch: None, layout: Any, out: Any, count: bool
    ) -> Any:
        """Each row picks a shard by its share of the rows or of the mass, and the shard picks the row."""
        generator, states = np.random.default_rng(seed), self._table.states()
        shares = {
            at: s.priorities[2] if self._prioritized and s.priorities else s.rows for at, s in states.items()
        }
        # For each answer: its shard, its rows, their info, and the shard's least mass.
        drawn: list[tuple[Any, ...]] = []
        missing = size
        while missing:
            odds = np.array(list(shares.values()), np.float64)
            if not odds.sum():
                raise NothingToSampleError("No shard has a row to draw. Write rows first, or pass wait=True.")
            counts = generator.multinomial(missing, odds / odds.sum()).tolist()
            asked = {shard: rows for shard, rows in zip(shares, counts, strict=True) if rows}
            answers = self._table.ask(
                {
                    shard: ("sample", self._handle, rows, int(generator.integers(2**63)), beta, self._layout)
                    for shard, rows in asked.items()
                }
            )
            for shard, rows in asked.items():
                if answers.get(shard) is None:
                    del shares[shard]
                else:
                    drawn.append((shard, *answers[shard]))
                    missing -= rows

        least = min([states[shard].least_mass() for shard in shares] + [each[3] for each in drawn])
        for shard, _, info, own_least in drawn:
            info["index"] = info["index"] + shard * self._table.shard_capacity
            if self._prioritized and own_least < np.inf:
                # (own_least / mass) ** beta becomes (least / mass) ** beta.
                info["priority_weight"] = info["priority_weight"] * np.float32((least / own_least) ** beta)
        order = generator.permutation(size)
        columns = {key: np.concatenate([each[2][key] for each in drawn])[order] for key in drawn[0][2]}
        return self._join([each[1] for each in drawn], order, layout, out), self._info(columns), None

    def _route(self, index: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The positions in ``index`` that belong to each shard, and each position's slot there."""
        outside = index[(index < 0) | (index >= self._table.capacity)]
        if outside.size:
            raise IndexError(
                f"Index {outside[0]} is not among the {self._table.capacity} slots of this buffer."
            )
        shards, slots = np.divmod(index, self._table.shard_capacity)
        return {int(shard): np.flatnonzero(shards == shard) for shard in np.unique(shards)}, slots

    def _require_used(self, routes: dict[int, np.ndarray], slots: np.ndarray, lost_too: bool) -> None:
        states = self._table.states()
        for shard, positions in routes.items():
            last = slots[positions].max()
            if last >= states[shard].used if shard in states else lost_too:
                index = shard * self._table.shard_capacity + last
                raise IndexError(f"Index {index} names no row of shard {shard}. Nothing was changed.")

    def read(
        self,
        index: np.ndarray,
        skip: bool,
        transitions: bool = False,
        layout: Any = None,
        out: Any = None,
        only: str | None = None,
    ) -> Any:
        routes, slots = self._route(index.reshape(-1))
        answers = self._table.ask(
            {
                shard: ("read", self._handle, slots[at], skip, self._layout, only)
                for shard, at in routes.items()
            }
        )
        if not skip and len(answers) < len(routes):
            raise IndexError(
                f"These rows are on shards {sorted(routes.keys() - answers)}, which do not answer."
            )
        found = {shard: answer for shard, answer in answers.items() if answer is not None}
        if not found:
            return [], self._info({"index": np.zeros(0, np.int64)}), None
        indices = np.concatenate(
            [at + shard * self._table.shard_capacity for shard, (_, at) in found.items()]
        )
        # Only a slice skips, and it ascends or descends.
        direction = -1 if index.flat[0] > index.flat[-1] else 1
        order = np.argsort(direction * indices if skip else np.concatenate([routes[at] for at in found]))
        rows = self._join([part for part, _ in found.values()], order, layout, out, keep=False)
        return rows, self._info({"index": indices[order]}), None

    def rewrite(self, index: np.ndarray, rows: Any, batch_dims: int) -> None:
        routes, slots = self._route(index.reshape(-1))
        self._require_used(routes, slots, lost_too=True)
        if len(routes) > 1:
            flat = batch_dims == 1 and (isinstance(rows, list) or is_batch(rows))
            rows, batch_dims = rows if flat else split_rows(rows, batch_dims)[0], 1
            if len(rows) != len(slots):
                raise ValueError(f"Got {len(rows)} rows for {len(slots)} indices. Nothing was changed.")
        parts = {shard: _take(rows, at) if len(routes) > 1 else rows for shard, at in routes.items()}
        # Only a shard can tell whether it takes its part. If one does not, those before it are put back.
        with contextlib.ExitStack() as undo:
            for shard, at in routes.items():
                read = ("read", self._handle, slots[at], False, self._layout, None)
                before = None if shard == max(routes) else self._table.write(shard, *read)[0]
                self._rewrite(shard, slots[at], parts[shard], batch_dims)
                if before is not None:
                    undo.callback(self._rewrite, shard, slots[at], before, 1)
            undo.pop_all()

    def _rewrite(self, shard: int, slots: np.ndarray, rows: Any, batch_dims: int) -> None:
        try:
            self._table.write(shard, "port", self._handle, "rewrite", slots, rows, batch_dims)
        except NeedsRows:
            self._table.write(
                shard, "port", self._handle, "rewrite", slots, split_rows(rows, batch_dims)[0], 1
            )

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        """It is checked before any shard is told. Updates for a lost shard are dropped with its rows."""
        index, priority = _array(index).reshape(-1), _array(priority)
        if not index.size:
            return
        if index.dtype.kind not in "iu":
            raise TypeError(f"index must hold integers, but got {index.dtype}. No priority was changed.")
        wrong = priority[~((priority >= 0) & (priority <= np.finfo(np.float32).max))]
        if wrong.size:
            raise ValueError(
                f"A priority must be finite and not negative, but got {wrong[0]}. Nothing was changed."
            )
        if priority.size == 1:
            priority = priority.repeat(index.size)
        if not priority.size or (index.size > 1 and index.size not in np.cumprod(priority.shape)):
            raise ValueError(
                f"Got priorities of shape {list(priority.shape)} for {index.size} rows. Nothing was changed."
            )
        routes, slots = self._route(index.astype(np.int64))
        if generation is None:
            self._require_used(routes, slots, lost_too=False)
        elif (generation := _array(generation).reshape(-1)).size != index.size:
            raise ValueError(f"There must be one generation for each of the {index.size} indices.")
        priority = priority.reshape(index.size, -1)
        greatest, columns = float(self._reduce(priority).max()), (slots, priority, generation)
        self._table.ask(
            {
                shard: (
                    "update_priority",
                    self._handle,
                    greatest,
                    *(c if c is None else c[at] for c in columns),
                )
                for shard, at in routes.items()
            }
        )

    def _reduce(self, priority: np.ndarray) -> np.ndarray:
        """Each row's one priority, from its several values."""
        if priority.shape[1] == 1:
            return priority
        reduction = self._options.get("write", {}).get("reduction", "max")
        if reduction == "median":  # The engine takes the lower of two middle values.
            return np.quantile(priority.astype(np.float64), 0.5, axis=1, method="lower")
        return getattr(np, reduction)(priority.astype(np.float64), axis=1)
