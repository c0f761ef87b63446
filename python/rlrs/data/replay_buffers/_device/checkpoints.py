"""Between a ledger with its columns and an ordinary table, through which every checkpoint goes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlrs._transfer import CPU, to_device, to_host
from rlrs.data.replay_buffers._backend import Options
from rlrs.data.replay_buffers._device.columns import Columns
from rlrs.data.replay_buffers._device.form import Form
from rlrs.data.replay_buffers._device.shelf import Body, Shelf
from rlrs.data.replay_buffers._device.stubs import Stubs
from rlrs.data.replay_buffers._device.trees import part_of
from rlrs.data.replay_buffers._engine import EngineBackend, Table, blank_table, settings_of

_BYTES_AT_ONCE = 1 << 25


def blank_like(ledger: Table, body: Body | None) -> Table:
    """The table that a host storage would have in its place, without rows."""
    table = blank_table(ledger.capacity, False, settings_of(ledger))
    if (priorities := ledger.priorities()) is not None:
        table.prioritize(*priorities[:2])
    if body is not None:
        body.form.seal(table)
    return table


def _runs(table: Table, form: Form) -> Iterator[np.ndarray]:
    """The used slots, some at a time."""
    rows = max(_BYTES_AT_ONCE // (64 + sum(field.width for field in form.fields.values())), 1)
    return (np.arange(start, min(start + rows, table.used())) for start in range(0, table.used(), rows))


def host_table(ledger: Table, shelf: Shelf) -> Table:
    with shelf.held():
        table = blank_like(ledger, body := shelf.body)
        if body is None:
            return table
        shelf.follow()
        table.outline(ledger)
        source, target = EngineBackend(ledger, Options()), EngineBackend(table, Options())
        for run in _runs(ledger, body.form):
            slots = source.read(run, True, None)[1]["index"]
            index = to_device(slots, shelf.device)
            values = to_host({path: body.columns.take(path, index) for path in body.form.fields})
            target.rewrite(slots, body.form.build(values, tuple(slots.shape), CPU), 1)
    return table


def restore(ledger: Table, shelf: Shelf, saved: Table, epochs: list[int]) -> None:
    """All or nothing: the rows go to new memory, which replaces the old once the ledger has changed."""
    with shelf.held():
        shelf.follow()
        table = blank_like(ledger, shelf.body)
        table.restore(saved, epochs)
        if not (settings := settings_of(table)).sealed:
            return ledger.outline(table)
        form = shelf.body.form if shelf.body else Form(table)
        vacant = shelf.body.columns if shelf.body and not ledger.used() else None
        columns = vacant or Columns(form.fields, ledger.capacity, shelf.device)
        body, source = (
            Body(form, Stubs(form.fields, settings.links), columns),
            EngineBackend(table, Options()),
        )
        for run in _runs(table, form):
            rows, info, _ = source.read(run, True, None)
            columns.put(*to_device((info["index"], part_of(rows, 1).leaves), shelf.device))
        done = list[None]()
        try:
            EngineBackend(ledger, Options()).port.seal(body.stubs.of(form.any_row(), 1), 1)
            # Ctrl-C is raised between two of Python's instructions, so success is noted within the same one.
            done.extend(map(ledger.outline, [table]))
        finally:
            if done or (shelf.body is None and settings_of(ledger).sealed):
                shelf.body = body
