"""The sampling half of a buffer: waiting, drawing, finishing a batch, and iterating."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_dynamo_compiling
from torch.utils.data import IterableDataset, get_worker_info

from rlrs._arguments import positive
from rlrs._core import MAX_BATCH, NothingToSampleError, Port, Table
from rlrs.data.replay_buffers._indexing import ROWS, is_batch, map_tensors, stack_lazily
from rlrs.data.replay_buffers._limits import wait_until
from rlrs.data.replay_buffers._objects import CPU
from rlrs.data.replay_buffers._prefetch import Prefetcher
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._transforms import Drawn, Transforms
from rlrs.data.replay_buffers.samplers import Sampler, SamplerWithoutReplacement, SliceSampler
from rlrs.data.replay_buffers.storages import Storage

__all__ = ["Sampling", "eagerly"]

Layout = tuple[str, Any, bool] | None

_PYTHON_SAMPLER_TRIES = 100


@torch.compiler.disable
def eagerly(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a buffer's method from compiled code, which breaks its graph there."""
    return method(*args, **kwargs)


def _about_to_change(out: Any) -> None:
    """Makes a pending ``backward`` that needs the old batch raise, as after any change in place."""
    leaves = (
        out.values(True, True) if isinstance(out, TensorDictBase) else torch.utils._pytree.tree_leaves(out)
    )
    torch.autograd.graph.increment_version([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])


def _copy_into(out: Any, batch: Any) -> None:
    if isinstance(batch, (dict, TensorDictBase)):
        for key, value in batch.items():
            _copy_into(out[key], value)
    elif (out.shape, out.dtype) != (batch.shape, batch.dtype):
        raise ValueError(
            f"out has {out.dtype} of shape {out.shape} where the batch has {batch.dtype} of {batch.shape}."
        )
    else:
        out[...] = batch


class _Batches(IterableDataset[Any]):
    def __init__(self, buffer: Sampling, num_batches: int | None) -> None:
        self._buffer, self._num_batches = buffer, num_batches

    def __iter__(self) -> Iterator[Any]:
        worker, count = get_worker_info(), self._num_batches
        if count is not None and worker is not None:
            count = len(range(worker.id, count, worker.num_workers))
        return itertools.islice(self._buffer, count)


class Sampling:
    _adds_keys = False
    _storage: Storage
    _table: Table
    _port: Port
    _sampler: Any
    _seeds: Seeds
    _transforms: Transforms
    _batch_size: int | None
    _collate_fn: Callable[[Any], Any] | None
    _pin_memory: bool
    _prefetch: int
    _prefetcher: Prefetcher | None = None
    #: That of the newest iterator over an epoch.
    _ahead: Prefetcher | None = None
    _limits: tuple[float, int, float] | None
    #: The engine runs the sampler, rather than its Python ``sample``.
    _native: bool
    #: Sampled rows are counted before they are drawn.
    _reserves = False
    _passes = 0
    _told_end = False

    def _size(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return positive("batch_size", batch_size, MAX_BATCH)
        if self._batch_size is None:
            raise RuntimeError(
                "batch_size is not given. Pass it to this call, or to the buffer's constructor."
            )
        return self._batch_size

    def _has_batch(self, size: int) -> bool:
        if self._native:
            return self._port.can_sample(size)
        return self._table.len() > 0 and self._sampler.can_sample(self._storage, size)

    def _ask_for_rows(self) -> bool:
        """Tells writers that a rate limiter must not hold them back, as there is no batch. Returns False."""
        if self._limits is not None:
            self._table.starve()
        return False

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether ``sample`` would return a batch now, without waiting."""
        size = self._size(batch_size)
        if self._limits is not None and not self._table.may_sample(self._limits):
            return False
        return self._has_batch(size) or self._ask_for_rows()

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Waits until ``min_items`` rows are stored, by default a batch. False on a timeout or cancel."""
        count, capacity = self._size(min_items), self._table.capacity
        if min_items is None:
            count = min(count, capacity)
        elif count > capacity and timeout is None and cancel_event is None:
            raise ValueError(f"min_items is {count}, but this buffer never holds more than {capacity} rows.")

        def ready() -> bool:
            return (self._table.len() >= count and self._has_batch(self._any_size())) or self._ask_for_rows()

        return wait_until(ready, timeout, cancel_event)

    def _any_size(self) -> int:
        """The buffer's batch size, or else the least that its sampler can draw."""
        sampler = self._sampler
        return (
            self._batch_size
            or getattr(sampler, "slice_len", None)
            or getattr(sampler, "num_slices", None)
            or 1
        )

    def _admits(self, size: int, waits: bool) -> bool:
        """Whether the rate limit allows a draw now. If the caller ``waits``, there must be a batch too."""
        return self.can_sample(size)

    def _limited(
        self, size: int, draw: Callable[[], Any], wait: bool, timeout: float | None, cancel_event: Any
    ) -> Any:
        """The result of ``draw``, once the rate limit allows it and there is something to draw."""
        if not wait and self._limits is None:
            if self._reserves:
                self._admits(size, False)
            return draw()
        drawn: list[Any] = []

        def attempt() -> bool:
            if not self._admits(size, True):
                return False
            try:
                drawn.append(draw())
            except NothingToSampleError:  # The rows have gone since.
                return self._ask_for_rows()
            return True

        if wait_until(attempt, timeout, cancel_event):
            return drawn[0]
        if cancel_event is not None and cancel_event.is_set():
            raise RuntimeError("The wait for a batch was cancelled.")
        raise TimeoutError(f"No batch could be sampled within {timeout} s.")

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        out: Any = None,
        layout: str | None = None,
        padding_value: float = 0,
        padding_side: str = "right",
    ) -> Any:
        """Draws a batch, in memory that later writes never change.

        Args:
            batch_size: rows to draw; by default the buffer's.
            return_info: also return a dict with ``index`` and, with priorities, ``index_generation`` and
                ``priority_weight``.
            wait: wait for something to draw instead of raising. A ``RateLimiter`` always waits.
            timeout: raise ``TimeoutError`` after waiting this many seconds.
            cancel_event: raise ``RuntimeError`` if its ``is_set()`` comes true during a wait.
            out: an earlier batch, pinned or not, to gather into and return.
            layout: for heterogeneous rows, ``"padded"`` or ``"jagged"``.
            padding_value: what ``"padded"`` pads with. Booleans are padded with False.
            padding_side: ``"right"``, or ``"left"`` to pad the start of the first dimension.
        """
        if is_dynamo_compiling():
            options = {
                "out": out,
                "layout": layout,
                "padding_value": padding_value,
                "padding_side": padding_side,
            }
            waits = {"wait": wait, "timeout": timeout, "cancel_event": cancel_event}
            return eagerly(self.sample, batch_size, return_info, **waits, **options)
        size = self._size(batch_size)
        plain = layout is None and padding_value == 0 and padding_side == "right"
        shape = None if plain else self._layout(layout, padding_value, padding_side)
        if wait or self._limits is not None or self._reserves:
            drawn = self._limited(
                size, functools.partial(self._fetch, size, shape, out), wait, timeout, cancel_event
            )
        elif timeout is not None or cancel_event is not None:
            raise ValueError("timeout and cancel_event apply to a wait. Pass wait=True.")
        else:
            drawn = self._fetch(size, shape, out)
        return drawn if return_info else drawn[0]

    def _fetch(self, size: int, layout: Layout, out: Any) -> Any:
        if self._prefetcher is not None and size == self._batch_size and layout is None and out is None:
            return self._prefetcher.take(functools.partial(self._draw, size), self._seeds)
        return self._draw(size, self._seeds.next(), None, layout, out)

    def next(self) -> Any:
        """The next batch, or None once at the end of an epoch."""
        if self._sampler.ran_out and not self._told_end:
            self._told_end = True
            return None
        self._told_end = False
        return self.sample()

    def _layout(self, layout: str | None, padding_value: float, padding_side: str) -> Layout:
        if layout not in ("padded", "jagged") or padding_side not in ("left", "right"):
            raise ValueError(
                f"layout must be 'padded' or 'jagged' and padding_side 'left' or 'right', "
                f"but got {layout!r} and {padding_side!r}."
            )
        if not self._storage._heterogeneous or self._collate_fn is not None:
            raise ValueError(
                "layout collates the rows of a ListStorage or LazyStackStorage that has no collate_fn."
            )
        if layout == "jagged" and (padding_value != 0 or padding_side != "right"):
            raise ValueError("padding_value and padding_side need layout='padded'.")
        return layout, padding_value, padding_side == "left"

    def _draw(
        self, size: int, seed: int, epoch: int | None = None, layout: Layout = None, out: Any = None
    ) -> Any:
        """A finished batch and its info, or None if ``epoch`` has ended."""
        storage, sampler, collate = self._storage, self._sampler, self._collate_fn
        if storage._heterogeneous and layout is None:
            layout = storage._layout if collate is None else ROWS
        if out is not None:
            _about_to_change(out)
        if self._native:
            # The flags that mark slices are made after the rows have been gathered.
            marked = out is not None and self._adds_keys and isinstance(sampler, SliceSampler)
            drawn = self._port.sample(
                size, seed, sampler._beta, epoch, layout, None if marked else out, not self._reserves
            )
            if drawn is None:
                return None
            batch, info, lengths = drawn
            if marked:
                self._port.check_destination(out)
                _copy_into(self._trim(out, info["index"]), batch)
        else:
            origin = self._table.origin()
            try:
                batch, info, lengths = self._ask_sampler(size, layout, out)
            except (IndexError, RuntimeError, ValueError) as error:
                if self._table.origin() == origin:
                    raise
                raise NothingToSampleError("The buffer was emptied while it was being sampled.") from error
        if out is not None:
            batch = self._trim(out, info["index"])
        if collate is not None:
            batch = collate(batch)
        elif storage._heterogeneous:
            batch = self._stack(batch, info["index"].shape)
        if lengths is not None:
            self._describe_slices(batch, info, lengths)
        if self._adds_keys:
            flat = type(batch) is TensorDict and len(batch._batch_size) == 1
            if flat and collate is None and out is None and self._native:
                batch._tensordict.update(info)
            else:
                self._add_keys(batch, info)
        if self._pin_memory and out is None:
            batch = map_tensors(lambda each: each.pin_memory(), batch)
        if storage.device is not None and storage.device != CPU:
            batch = storage._deliver(batch, non_blocking=self._pin_memory and out is None)
        if self._transforms.on_read:
            batch = self._transforms.of_drawn(batch, self._order_of(lengths, info["index"]))
        return batch, info

    def _order_of(self, lengths: list[int] | None, index: Any) -> Drawn | None:
        rows, sampler = torch.Size(index.shape).numel(), self._sampler
        if lengths is not None:  # Padding makes them equal.
            return Drawn(rows, lengths if sum(lengths) == rows else [rows // len(lengths)] * len(lengths))
        in_order = isinstance(sampler, SamplerWithoutReplacement) and not sampler.shuffle
        return Drawn(rows, [rows] if in_order else None) if self._native else None

    def _ask_sampler(self, size: int, layout: Layout, out: Any) -> tuple[Any, dict[Any, Any], None]:
        if not self._table.used():
            raise NothingToSampleError(
                "Cannot sample from an empty buffer. Write rows first, or pass wait=True."
            )
        for tries in itertools.count(1):
            chosen, info = self._sampler.sample(self._storage, size)
            index = torch.as_tensor(
                chosen[0] if isinstance(chosen, tuple) and len(chosen) == 1 else chosen
            ).reshape(-1)
            try:
                batch, found, _ = self._port.read(index, False, True, layout, out)
                break
            except IndexError:
                # Only a slot that is empty for now is worth another try.
                if tries == _PYTHON_SAMPLER_TRIES or not 0 <= index.min() <= index.max() < self._table.used():
                    raise
        if not self._reserves:
            self._table.count_sampled(len(index))
        return batch, {**found, **info, "index": found["index"]}, None

    @staticmethod
    def _trim(out: Any, index: Any) -> Any:
        """``out``, or its start where the batch is shorter."""
        cut = lambda each: each if len(each) == len(index) else each[: len(index)]  # noqa: E731
        if is_batch(out):
            return cut(out)
        leaves = torch.utils._pytree.tree_leaves(out)
        return (
            out if all(len(leaf) == len(index) for leaf in leaves) else torch.utils._pytree.tree_map(cut, out)
        )

    @staticmethod
    def _stack(rows: Any, shape: tuple[int, ...]) -> Any:
        if type(rows) is list and len(shape) == 2 and len(rows) == shape[0] * shape[1]:
            rows = [stack_lazily(rows[start : start + shape[1]]) for start in range(0, len(rows), shape[1])]
        return stack_lazily(rows)

    def _describe_slices(self, batch: Any, info: dict[Any, Any], lengths: list[int]) -> None:
        sampler: SliceSampler = self._sampler
        if not self._adds_keys:
            info.update(sampler._slice_info(lengths, info["index"]))
        name = sampler._slicing["time_dim_name"]
        if sampler._batch_time and name is not None and type(batch) is TensorDict:
            batch.names = [None, name, *(None if own == name else own for own in batch.names[2:])]

    @staticmethod
    def _add_keys(batch: Any, info: dict[Any, Any]) -> None:
        if type(batch) is dict:
            batch.update(info)
        elif isinstance(batch, TensorDictBase):
            rows = info["index"].shape
            for key, value in info.items():
                value = torch.as_tensor(value)
                if value.shape[: len(rows)] != rows or batch.batch_size[: len(rows)] != rows:
                    continue
                extra = batch.batch_size[value.ndim :]
                value = value.reshape(value.shape + (1,) * len(extra)).expand(value.shape + extra)
                with batch.unlock_():
                    batch.set(key, value)

    def __iter__(self) -> Iterator[Any]:
        """Yields batches: for one epoch without replacement, and otherwise until the sampler runs out."""
        size = self._size(None)
        sampler: Sampler = self._sampler
        if self._native and isinstance(sampler, SamplerWithoutReplacement):
            yield from self._epoch(sampler, size)
            return
        while True:
            # With a Python sampler, a prefetched batch would run ahead of `ran_out`.
            yield self.sample() if self._native else self._sample_now(size)
            if sampler.ran_out:
                return

    def _sample_now(self, size: int, epoch: int | None = None) -> Any:
        drawn = self._limited(size, lambda: self._draw(size, self._seeds.next(), epoch), False, None, None)
        return None if drawn is None else drawn[0]

    def _epoch(self, sampler: SamplerWithoutReplacement, size: int) -> Iterator[Any]:
        self._discard_prefetched()
        needed, worker = sampler._units(size) if sampler.drop_last else 1, get_worker_info()
        if worker is None:
            key = self._seeds.next()
        else:
            # The workers of one pass have a base seed in common. Persistent ones keep it for the next pass.
            self._passes += 1
            key = hash((worker.seed - worker.id, self._passes)) % 2**63
        table, lane = self._table, sampler._lane
        join = functools.partial(table.join_epoch, lane, key, needed, None if worker is None else worker.id)
        epoch = join() if self._limits is None else self._limited(size, join, False, None, None)
        if not self._prefetch:
            while table.progress(lane)[1] and (batch := self._sample_now(size, epoch)) is not None:
                yield batch
            return
        self._ahead = ahead = Prefetcher(
            self._prefetch, True, lambda: functools.partial(table.rewind, lane, table.bookmark(lane))
        )
        try:
            while drawn := ahead.take(functools.partial(self._draw, size, epoch=epoch), self._seeds):
                yield drawn[0]
        finally:
            ahead.discard()

    def _discard_prefetched(self, *, redraw: bool = False) -> None:
        """With ``redraw``, the next batches get the seeds of those that are dropped."""
        for prefetcher in filter(None, (self._prefetcher, self._ahead)):
            seeds = prefetcher.discard()
            self._seeds.unused += reversed(seeds if redraw else [])

    def as_dataset(self, *, num_batches: int | None = None) -> IterableDataset[Any]:
        """The buffer's batches, for ``DataLoader(..., batch_size=None)``.

        Workers split an epoch, or ``num_batches``. The loader's default conversion cannot take TensorDicts:
        for those, give it a ``collate_fn`` that returns its argument.
        """
        self._size(None)
        return _Batches(self, None if num_batches is None else positive("num_batches", num_batches))
