"""Drawing a handle's batches: at once, ahead in threads, for one epoch, or for a ``DataLoader``."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from rlrs.data.replay_buffers._backend import Drawn, Layout
from rlrs.data.replay_buffers._batches import Delivery
from rlrs.data.replay_buffers._consumption import hand_over_groups_at_the_end
from rlrs.data.replay_buffers._destinations import about_to_change, fill
from rlrs.data.replay_buffers._engine import Claim, NothingToSampleError
from rlrs.data.replay_buffers._indexing import leaves_in
from rlrs.data.replay_buffers._limits import Gate
from rlrs.data.replay_buffers._prefetch import Prefetcher
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers.samplers._base import EngineSampler

# Each has a thread.
MOST_PREFETCHED = 1024
# How many batches in a row may lose their rows to writers before a sample gives up.
_MOST_LOST = 1000
# A draw's size, seed, beta, epoch and layout.
_Request = tuple[int, int, float, Any, Layout | None]


class Drawer:
    """``ready``, where a method takes it, is the buffer's ``can_sample``."""

    #: That of the newest iterator over an epoch.
    _ahead: Prefetcher | None = None
    _prefetcher: Prefetcher | None = None
    _passes = 0
    _terms: Any = None

    def connect(
        self, delivery: Delivery, sampler: EngineSampler, gate: Gate, seeds: Seeds, depth: int
    ) -> None:
        self._delivery, self._backend, self._sampler = delivery, delivery.backend, sampler
        self._gate, self._seeds, self._depth = gate, seeds, depth
        # Drawing ahead would move the shared epoch past what the caller has seen; only iteration does.
        is_ahead = depth and self._backend.options.epochs is None
        self._prefetcher = Prefetcher(depth, ordered=not delivery.is_native) if is_ahead else None
        options = self._backend.options
        self._claims = bool(options.uses) and delivery.is_native and not options.epochs
        self._needs_seeds = options.queue is None or options.hindsight is not None
        rules = self._backend.settings().consumption if options.uses else None
        if rules is not None and rules.group_key is not None:
            hand_over_groups_at_the_end(delivery.storage)
        self._watches = bool(rules and rules.is_queue and rules.group_key is None)
        self._dropped = self._backend.own_stats()["dropped_count"] if self._watches else 0

    def _draw(
        self, size: int, seed: int, epoch: Any = None, layout: Layout | None = None, out: Any = None
    ) -> Any:
        """A finished batch and its info, or None if ``epoch`` has ended."""
        backend, counts = self._backend, self._gate.cap is None
        given = size, seed, self._sampler._beta, epoch, layout or backend.layout
        if out is not None and not (all(each.is_cpu for each in about_to_change(out)) and backend.is_on_host):
            drawn = self._draw_and_fill(given, out, counts)
        else:
            drawn = backend.draw(*given, out, counts)
        return drawn and self._delivery.of_drawn(drawn, out)

    def _draw_and_fill(self, given: _Request, out: Any, counts: bool) -> Drawn | None:
        """Where ``out`` or the rows are on a device. If it is refused, an epoch gets its batch back."""
        backend, size, tensors = self._backend, given[0], leaves_in(out)
        device = self._delivery.storage.device
        if not backend.is_on_host and {each.device for each in tensors} != {device}:
            raise ValueError(f"out must be tensors on {device}, as the rows are. Pass an earlier batch.")
        epoch = self._sampler._epoch if backend.options.epochs else None
        undo = epoch and epoch.bookmark()
        if (drawn := backend.draw(*given, None, counts)) is None:
            return None
        try:
            return out, fill(out, drawn[0], drawn[1], {size, backend.options.units(size)}), drawn[2]
        except ValueError:
            if undo:
                undo()
            raise

    def _consume(self, size: int, layout: Layout | None, out: Any, whole: bool) -> Any:
        """Rows are used up last of all, so a ``collate_fn`` or a transform that raises costs none."""
        for tries in itertools.count(1):
            claim = Claim(whole)
            drawn = self._draw(size, self._seeds.next() if self._needs_seeds else 0, claim, layout, out)
            if self._watches:
                self._warn_of_drops()
            if claim.commit():
                return drawn
            if tries >= _MOST_LOST and self._backend.options.queue is None:
                raise NothingToSampleError("Rows go faster than they can be read. Use a larger table.")

    def _warn_of_drops(self) -> None:
        if (dropped := self._backend.table.skipped()[1] - self._dropped) > 0:  # type: ignore[attr-defined]
            self._watches = False
            warnings.warn(
                f"The queue dropped {dropped} rows that held up a writer: their earlier frames had been "
                "overwritten, or a process had stopped while it updated them. Give it room for several "
                "writes of each writer. rb.stats() counts such rows.",
                stacklevel=5,
            )

    def when_ready(
        self,
        size: int,
        layout: Layout | None,
        out: Any,
        ready: Callable[[int], bool],
        wait: bool,
        timeout: float | None,
        cancel_event: Any,
    ) -> Any:
        """A batch that passes the gate. With ``wait``, a queue gives a short one only at the timeout."""
        backend, gate = self._backend, self._gate
        if wait and backend.options.queue is not None:
            if gate.limiter is None and gate.cap is None and (timeout is None or timeout >= 0):
                try:
                    return self._consume(size, layout, out, True)
                except NothingToSampleError:
                    pass
            with contextlib.suppress(TimeoutError):
                whole = functools.partial(self._consume, size, layout, out, True)
                return gate.draw(backend, size, ready, whole, True, timeout, cancel_event)
            if not ready(size):
                raise TimeoutError(f"No batch could be sampled within {timeout} s.")
            timeout = 0
        fetch = functools.partial(self.fetch, size, layout, out)
        return gate.draw(backend, size, ready, fetch, wait, timeout, cancel_event)

    def fetch(self, size: int, layout: Layout | None, out: Any) -> Any:
        if self._claims:
            return self._consume(size, layout, out, False)
        if self._prefetcher and size == self._backend.options.batch_size and layout is None and out is None:
            if (terms := self._sampler._terms()) != self._terms:
                self._terms = terms
                self.discard(redraw=True)
            return self._prefetcher.take(functools.partial(self._draw, size), self._seeds)
        return self._draw(size, self._seeds.next(), None, layout, out)

    def now(self, size: int, ready: Callable[[int], bool], epoch: Any = None) -> Any:
        """A batch that has not been drawn ahead."""
        draw = lambda: self._draw(size, self._seeds.next(), epoch)  # noqa: E731
        drawn = self._gate.draw(self._backend, size, ready, draw)
        return drawn and drawn[0]

    def one_pass(self, size: int, ready: Callable[[int], bool]) -> Iterator[Any]:
        epoch, options, worker = self._sampler._epoch, self._backend.options, get_worker_info()
        assert epoch is not None
        self.discard()
        len(self._backend)  # A storage of the user's may have changed by itself.
        needed = options.units(size) if options.epochs and options.epochs.drop_last else 1
        if worker is None:
            key = self._seeds.next()
        else:
            # The workers of one pass have a base seed in common. Persistent ones keep it for the next pass.
            self._passes += 1
            key = hash((worker.seed - worker.id, self._passes)) % 2**63
        join = functools.partial(epoch.join, key, needed, None if worker is None else worker.id)
        current = self._gate.draw(self._backend, size, ready, join) if self._gate.limiter else join()
        if not self._depth:
            while epoch.progress()[1] and (batch := self.now(size, ready, current)) is not None:
                yield batch
            return
        self._ahead = ahead = Prefetcher(self._depth, True, epoch.bookmark)
        try:
            while drawn := ahead.take(functools.partial(self._draw, size, epoch=current), self._seeds):
                yield drawn[0]
        finally:
            ahead.discard()

    def ahead(self) -> int:
        """The batches that are being drawn ahead."""
        return sum(each.pending() for each in (self._prefetcher, self._ahead) if each is not None)

    def discard(self, *, redraw: bool = False) -> None:
        """Drops the batches that were drawn ahead. With ``redraw``, the next ones get their seeds."""
        for prefetcher in filter(None, (self._prefetcher, self._ahead)):
            seeds = prefetcher.discard()
            self._seeds.unused += reversed(seeds if redraw else [])


def until_consumed(buffer: Any) -> Iterator[Any]:
    """A consuming buffer's batches, for as long as it has any."""
    while True:
        try:
            # A rate limiter would wait for rows that may never come.
            if not len(buffer):
                return
            batch = buffer.sample()
        except NothingToSampleError:  # Those that are left cannot be given, or another reader has taken them.
            return
        yield batch


class _Batches(IterableDataset[Any]):
    #: For so many batches of a queue, it waits.
    _waits = False

    def __init__(self, buffer: Any, num_batches: int | None, waits: bool = False) -> None:
        self._buffer, self._num_batches, self._waits = buffer, num_batches, waits

    def __iter__(self) -> Iterator[Any]:
        worker, count = get_worker_info(), self._num_batches
        if count is not None and worker is not None:
            count = len(range(worker.id, count, worker.num_workers))
        if count is not None and self._waits:
            return (self._buffer.sample(wait=True) for _ in range(count))
        return itertools.islice(self._buffer, count)
