"""One handle on a ledger and its columns."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs._transfer import CPU, to_device, to_host
from rlrs.data.replay_buffers._backend import Backend, Drawn, Feature, Layout, Links, Options, Outcome, Saved
from rlrs.data.replay_buffers._clocks import clocks_of, streams_of
from rlrs.data.replay_buffers._device import checkpoints
from rlrs.data.replay_buffers._device.batches import Guide, make_batch, slice_guide, step_guide
from rlrs.data.replay_buffers._device.casts import is_real, name_of
from rlrs.data.replay_buffers._device.columns import Columns
from rlrs.data.replay_buffers._device.form import Form, Values
from rlrs.data.replay_buffers._device.shelf import Body, Shelf
from rlrs.data.replay_buffers._device.stubs import Stubs, blank
from rlrs.data.replay_buffers._device.trees import Part, Path, parts_of, shown
from rlrs.data.replay_buffers._engine import EngineBackend, Table
from rlrs.data.replay_buffers._indexing import KeyPath

_LACKS = dict.fromkeys(
    (
        Feature.STORE_ONCE,
        Feature.COMPRESS,
        Feature.HINDSIGHT,
        Feature.SELECTION,
        Feature.RECENCY,
        Feature.NUMPY,
        Feature.OWN_PARTS,
        Feature.RANKING,
        Feature.CONSUMPTION,
    ),
    "needs rows on the host, and a DeviceStorage has none. Use LazyTensorStorage(max_size, device=...).",
)
#: Where the ledger flags the starts of episodes in slices that go across them.
_STARTS = "rlrs:starts"


def _for_ledger(options: Options) -> Options:
    slices = options.slices and dataclasses.replace(options.slices, init_key=(_STARTS,))
    return dataclasses.replace(options, slices=slices, own_keys=False, priority_key=None, numpy=False)


def _despite_interrupt(change: Callable[[], None]) -> None:
    """Ctrl-C between two fields would leave rows that are half new."""
    try:
        change()
    except BaseException:
        change()
        raise


class DeviceBackend(EngineBackend):
    is_on_host = False

    def __init__(self, ledger: Table, shelf: Shelf, options: Options, after: Backend | None) -> None:
        shelf.require_home()
        super().__init__(ledger, _for_ledger(options), after)
        self.options, self._shelf, self._device = options, shelf, shelf.device
        self._marks = options.slices is not None and (options.own_keys or options.slices.across)
        self._has_steps = bool(options.n_step or options.frame_stack)
        special = options.epochs, options.priorities, options.slices, options.selector, options.generations
        self._is_uniform = not (self._has_steps or any(special))

    def lacks(self) -> dict[Feature, str]:
        return _LACKS

    def require_links(self, links: Links) -> None:
        raise ValueError(
            "This DeviceStorage was written without links between the steps of an episode. Build this buffer "
            "on a new storage, and give it the old one's state_dict, or its rows, oldest first."
        )

    def __len__(self) -> int:
        with self._shelf.held():
            return super().__len__()

    def _on_device(self, values: Values) -> Values:
        device = self._device
        return values if all(each.device == device for each in values.values()) else to_device(values, device)

    def _carried(self, parts: list[Part]) -> list[Tensor | None] | None:
        """Each part's priorities, if any has some and they are kept."""
        key = self.options.priority_key
        if key is None or not any(key in part.leaves for part in parts) or self.table.priorities() is None:
            return None
        return [part.leaves.get(key) for part in parts]

    def _one_for_each(self, carried: list[Tensor | None]) -> np.ndarray:
        """From those of a list of rows."""
        default = np.float32([self.default_priority()])  # type: ignore[arg-type]
        return np.concatenate([default if x is None else self.port.check_priorities(x, 1) for x in carried])

    def write(
        self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int, clocks: Any = None
    ) -> Any:
        shelf = self._shelf
        with shelf.held():
            shelf.follow()
            parts, steps = parts_of(rows, batch_dims, self.options.own_keys)
            if not parts:
                return self.port.write([], 1)
            if stream is None and self._crosses is not False and self._is_across():
                stream, clocks = streams_of(rows, batch_dims) or (None, None)
            elif stream is not None and clocks is None:
                clocks = clocks_of(stream)
            if (body := shelf.body) is None:
                form = Form.of(parts[0], self.options.own_keys)
                stubs = Stubs(form.fields, self.settings().links)
                body = Body(form, stubs, Columns(form.fields, self.capacity, self._device))
            values = body.form.fit(parts, self.options.priority_key, self._device)
            count = parts[0].rows if len(parts) == 1 else len(parts)
            told, carried = body.stubs.of(values, count), self._carried(parts) if priority is None else None
            if len(told) > 1 or carried or priority is not None or stream is not None:
                told, carried, priority, stream = to_host((told, carried, priority, stream))
            if carried:
                priority = carried[0] if len(parts) == 1 else self._one_for_each(carried)
            values, start, written = self._on_device(values), self.table.cursor(), self.counts().written
            try:
                slots = self.port.write(told, 1, priority, stream, steps, source, clocks)
                shelf.body = body
                body.columns.append(start, count, values)
            except BaseException:
                # The ledger may have refused the rows; or Ctrl-C has come since it took them.
                shelf.body = body if self.settings().sealed else None
                if self.counts().written != written:
                    body.columns.append(start, count, values)
                raise
        return slots if batch_dims else start

    def _find(self, slots: Any, generation: Any, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        """The flat slots of a change, and for each whether the row that it means is still there."""
        slots, generation = to_host((slots, generation))
        outcomes = self.port.patch(slots, generation, blank(sum(part.rows for part in parts)), None)
        return np.asarray(slots).astype(np.int64).ravel(), outcomes

    def _change(self, body: Body, slots: np.ndarray, outcomes: np.ndarray, values: Values) -> None:
        """Of several rows for one slot, the last stays."""
        meant = np.flatnonzero(outcomes == Outcome.UPDATED)[::-1]
        meant = np.sort(meant[np.unique(slots[meant], return_index=True)[1]])
        places = torch.from_numpy(slots[meant]), None if len(meant) == len(slots) else torch.from_numpy(meant)
        (index, chosen), values = to_device((places, values), self._device)
        _despite_interrupt(lambda: body.columns.put(index, values, chosen))

    def rewrite(self, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any = None) -> None:
        with self._shelf.held():
            self._shelf.follow()
            parts = parts_of(rows, batch_dims, self.options.own_keys)[0]
            slots, outcomes = self._find(slots, generation, parts)
            if parts and (body := self._shelf.body) is not None:
                values = body.form.fit(parts, self.options.priority_key, self._device)
                self._change(body, slots, outcomes, values)

    def patch(
        self, slots: Any, generation: Any, rows: Any, version: tuple[KeyPath, bool] | None
    ) -> np.ndarray:
        with self._shelf.held():
            self._shelf.follow()
            parts = parts_of(rows, 1, self.options.own_keys)[0]
            slots, outcomes = self._find(slots, generation, parts)
            if parts and (body := self._shelf.body) is not None:
                values = body.form.fit_some(parts, self._device)
                if version is not None:
                    self._turn_down_outdated(body, slots, outcomes, parts, *version)
                self._change(body, slots, outcomes, values)
        return outcomes

    def _turn_down_outdated(
        self, body: Body, slots: np.ndarray, outcomes: np.ndarray, parts: list[Part], key: Path, newer: bool
    ) -> None:
        if key not in parts[0].leaves:
            raise KeyError(f"Cannot update {shown(key)}: the rows have no such entry. Nothing was changed.")
        live = np.flatnonzero(outcomes == Outcome.UPDATED)
        stored = body.columns.take(key, to_device(torch.from_numpy(slots[live]), self._device))
        stored, given = to_host((stored, [part.leaves[key] for part in parts]))
        offers = [offer for each in given for offer in each.flatten().tolist()]
        are_real = all(is_real(each.dtype) for each in (stored, *given))
        if len(offers) != len(slots) or not are_real or any(offer != offer for offer in offers):
            raise ValueError(
                f"The version, {shown(key)}, must be one real number for each row. Nothing was changed."
            )
        best: dict[int, int] = {}
        for row in live.tolist():
            if offers[row] >= offers[best.get(slots[row], row)]:
                best[slots[row]] = row
        for row, own in zip(live.tolist(), stored.flatten().tolist(), strict=True):
            if best[slots[row]] != row or not (offers[row] > own if newer else offers[row] >= own):
                outcomes[row] = Outcome.OUTDATED

    def read(self, slots: Any, skip: bool, layout: Layout | None, only: KeyPath | None = None) -> Drawn:
        """The rows are on the device, and their info on the host."""
        with self._shelf.held():
            self._shelf.follow()
            info, body = self.port.read(slots, skip)[1], self._shelf.body
            assert body is not None
            index = to_device(info["index"], self._device)
            paths = (path for path in body.form.fields if only is None or path[: len(only)] == only)
            leaves = {path: body.columns.take(path, index) for path in paths}
        return body.form.build(leaves, tuple(index.shape), self._device), info, None

    def _choose(self, size: int, seed: int, beta: float, epoch: Any) -> tuple[Any, Guide, Any] | None:
        """A batch's info and guide, which go to the device in one copy, and the lengths of its slices."""
        if self._is_uniform:
            slots = torch.empty(size, dtype=torch.int64, device=CPU, pin_memory=self._shelf.is_cuda)
            if self.port.uniform_slots(seed, slots.numpy()):
                # Metal does not keep the source of a copy alive.
                return {"index": slots.to(self._device, non_blocking=self._device.type != "mps")}, {}, None
        if (drawn := self.port.sample(size, seed, beta, epoch, None, None, False)) is None:
            return None
        (stubs, info, lengths), guide = drawn, Guide()
        if self._has_steps:
            guide |= step_guide(self.options, *self.port.surroundings(info["index"]))
        if self._marks and self.options.slices and lengths:
            guide |= slice_guide(self.options.slices, lengths, info["index"].numel(), stubs.get(_STARTS))
        info, guide = to_device((info, guide), self._device)
        return info, guide, lengths

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn | None:
        assert out is None  # Only a backend on the host is given one.
        options = self.options
        with self._shelf.held():
            self._shelf.follow()
            bookmark = options.epochs and self.table.bookmark(options.epochs.number)
            if (chosen := self._choose(size, seed, beta, epoch)) is None:
                return None
            (info, guide, lengths), body = chosen, self._shelf.body
            assert body is not None
            try:
                batch = make_batch(body, options, info["index"], guide)
            except Exception:
                if options.epochs and bookmark:
                    self.table.rewind(options.epochs.number, bookmark)
                raise
        if count:
            self.count_sampled(info["index"].numel())
        return batch, info, lengths

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        self._shelf.require_home()
        self.port.update_priority(*to_host((index, priority, generation)))

    def prioritize(self, alpha: float, eps: float) -> None:
        with self._shelf.held():
            super().prioritize(alpha, eps)

    def end_episodes(self, streams: list[int] | None, source: int) -> None:
        with self._shelf.held():
            super().end_episodes(streams, source)

    def clear(self, counts: bool) -> None:
        with self._shelf.held():
            super().clear(counts)

    def fields(self, scan: bool) -> dict[KeyPath, str]:
        fields = self._shelf.body.form.fields if self._shelf.body else {}
        return {path: f"{name_of(dtype)}{list(shape)}" for path, (dtype, shape) in fields.items()}

    def own_stats(self) -> dict[str, Any]:
        columns = self._shelf.body.columns.tensors if self._shelf.body else {}
        return super().own_stats() | {"device_bytes": sum(each.nbytes for each in columns.values())}

    def save(self, directory: pathlib.Path | None, notes: str | None) -> Any:
        return EngineBackend(checkpoints.host_table(self.table, self._shelf), Options()).save(
            directory, notes
        )

    def open_saved(self, source: Any) -> Saved:
        ledger, shelf, saved = self.table, self._shelf, self.saved_table(source)
        opened = super().open_saved(saved)
        return opened._replace(
            restore=lambda epochs: checkpoints.restore(ledger, shelf, saved, epochs),
            check=lambda: checkpoints.blank_like(ledger, shelf.body).check_restore(saved),
        )
