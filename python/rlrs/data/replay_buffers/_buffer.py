"""The replay buffer: one process's handle on some rows, which a backend keeps."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import IterableDataset

from rlrs._arguments import positive, require_defaults
from rlrs.data.replay_buffers import _checkpoints, _reports, _updates
from rlrs.data.replay_buffers._assembly import Parts, build_part
from rlrs.data.replay_buffers._backend import Backend, Links, Options
from rlrs.data.replay_buffers._batches import Delivery
from rlrs.data.replay_buffers._checkpoints import Handle
from rlrs.data.replay_buffers._compression import Keys, compressed_keys
from rlrs.data.replay_buffers._consumption import check_uses
from rlrs.data.replay_buffers._context import UPDATE, eagerly, holding, pending_generations
from rlrs.data.replay_buffers._engine import MAX_BATCH, QueueFull
from rlrs.data.replay_buffers._episodes import DISCOUNTS, SOURCE, Steps
from rlrs.data.replay_buffers._indexing import Key, as_numbers, as_path, is_batch, is_key, map_tensors
from rlrs.data.replay_buffers._limits import Gate, RateLimiter, wait_until, write_when_room
from rlrs.data.replay_buffers._sampling import MOST_PREFETCHED, Drawer, _Batches, until_consumed
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._slice_priority import slice_priorities
from rlrs.data.replay_buffers._storage import Storage, adopt, deliver, note_first_rows
from rlrs.data.replay_buffers._transforms import Transform, Transforms
from rlrs.data.replay_buffers._write_back import note_read, set_rows
from rlrs.data.replay_buffers.samplers import ConsumingSampler, RandomSampler, Sampler
from rlrs.data.replay_buffers.samplers._base import is_native
from rlrs.data.replay_buffers.storages import ListStorage
from rlrs.data.replay_buffers.writers import RoundRobinWriter, TensorDictRoundRobinWriter, Writer


class ReplayBuffer:
    """A table of rows that any number of processes and threads write and sample.

    Handing the buffer to ``multiprocessing`` shares the table; ``deepcopy`` and ``pickle.dumps`` copy it.

    Args:
        storage: where rows live; by default a ``ListStorage`` of 1,000.
        sampler: how rows are chosen; by default a ``RandomSampler``.
        writer: which slots new rows take; by default a ``RoundRobinWriter``.
        collate_fn: makes the batch, from a list of heterogeneous rows or a stacked batch of fixed ones.
        pin_memory: deliver batches in pinned memory.
        prefetch: how many batches to draw ahead in threads. It needs ``batch_size``.
        transform: applied to what is read. Its ``inv``, if it has one, is applied to what is written.
        transform_factory: a function that makes ``transform``.
        batch_size: the rows in a batch, unless ``sample`` is told otherwise.
        generator: the source of seeds, instead of torch's global generator.
        consume_after_n_samples: how many batches a row is in before it is used up, for every handle.
        output: ``"torch"``, or ``"numpy"`` for arrays, with dicts in place of TensorDicts.
        rate_limiter: makes samplers and writers wait for each other.
        n_step: sample n-step transitions, whose rewards are discounted by ``gamma``.
        store_once: keys whose ``next`` value is kept only where it is not the following row's.
        frame_stack: for each of these keys, how many frames to stack when sampling.
        compress: keys to keep compressed, without loss, each with its ``next`` twin; or True for all.
    """

    #: The nearest class of ours, which ``rlrs.open`` builds.
    _kind = "ReplayBuffer"
    _adds_keys = False
    _priority_key: Key | None = None
    _cap: float | None = None
    _compress: tuple[tuple[str, ...], ...] = ()
    _told_end = False
    _has_written = False
    _sample_calls = 0
    _uses: int | None = None

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        sample_unit: Any = None,
        writer: Writer | Callable[[], Writer] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        batch_size: int | None = None,
        dim_extend: int | None = None,
        checkpointer: Any = None,
        generator: torch.Generator | None = None,
        consume_after_n_samples: int | None = None,
        shared: bool = False,
        compilable: bool | None = None,
        delayed_init: bool | None = None,
        service_backend: str = "direct",
        service_backend_options: Any = None,
        transport: str = "auto",
        transport_options: Any = None,
        output: str = "torch",
        rate_limiter: RateLimiter | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        store_once: Iterable[Key] | None = None,
        frame_stack: Mapping[Key, int] | None = None,
        compress: Keys = None,
    ) -> None:
        built: Storage = build_part("storage", storage, Storage, lambda: ListStorage(1000))
        require_defaults(
            type(self).__name__,
            sample_unit=(sample_unit, None),
            dim_extend=(None if dim_extend == built.ndim - 1 else dim_extend, None),
            checkpointer=(checkpointer, None),
            delayed_init=(delayed_init or None, None),
            service_backend=(service_backend, "direct"),
            service_backend_options=(service_backend_options, None),
            transport=(transport, "auto"),
            transport_options=(transport_options, None),
        )
        self._batch_size = None if batch_size is None else positive("batch_size", batch_size, MAX_BATCH)
        self._prefetch = positive("prefetch", prefetch, MOST_PREFETCHED) if prefetch else 0
        self._collate_fn, self._output = collate_fn, output
        self._steps = Steps.of(n_step, gamma, store_once, frame_stack)
        self._compress = compressed_keys(compress)
        if consume_after_n_samples is not None:
            self._uses = check_uses("consume_after_n_samples", consume_after_n_samples)
        self._gate = Gate(rate_limiter, self._cap)
        self._pin_memory = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pin_memory:
            warnings.warn("pin_memory has no effect, since there is no CUDA device.", stacklevel=2)
        if output not in ("torch", "numpy"):
            raise ValueError(f"output must be 'torch' or 'numpy', but got {output!r}.")
        if self._prefetch and self._batch_size is None:
            raise ValueError("prefetch needs the buffer's batch_size.")
        self._seeds, self._drawer = Seeds(None), Drawer()
        self.set_rng(generator)
        self._transforms = Transforms()
        if transform is not None and transform_factory is not None:
            raise TypeError("Give transform or transform_factory, not both.")
        if transform_factory is not None:
            self.append_transform(transform_factory())
        elif transform is not None:
            self.append_transform(transform)
        default_writer = TensorDictRoundRobinWriter if self._adds_keys else RoundRobinWriter
        writer = build_part("writer", writer, Writer, default_writer)
        sampler = build_part("sampler", sampler, Sampler, RandomSampler)
        if self._uses is not None and type(sampler) is RandomSampler:
            sampler = ConsumingSampler(self._uses)
        self._assemble(Parts(built, writer, sampler))

    def _options(self) -> Options:
        return Options(
            n_step=self._steps.n_step,
            frame_stack=self._steps.frame_stack,
            compress=self._compress,
            uses=self._uses,
            priority_key=None if self._priority_key is None else as_path(self._priority_key),
            batch_size=self._batch_size,
            links=Links() if self._steps else None,
            own_keys=self._adds_keys,
            numpy=self._output == "numpy",
            as_list=self._collate_fn is not None,
        )

    def _assemble(self, parts: Parts, moves: bool = False) -> None:
        storage = parts.storage
        if self._output == "numpy" and (self._pin_memory or getattr(storage.device, "type", "cpu") != "cpu"):
            raise ValueError("output='numpy' cannot be combined with pin_memory or a device.")
        self._gate.check(storage.max_size, self._prefetch)
        parts.agree(self._options(), self._steps, self._prefetch, self._notes(parts), moves)
        self._drawer.discard()
        self._storage, self._writer, self._sampler = parts
        initial, self._has_written = adopt(storage, self._output), False
        self._connect()
        if initial is not None:
            self._write(initial, storage.ndim, None, None)

    def _connect(self) -> None:
        """Makes all that follows from the parts, and is not pickled."""
        parts = self._parts()
        self._backend: Backend = parts.open(self._options(), self._seeds, vars(self).get("_backend"))
        finishing = self._collate_fn, self._pin_memory, self._transforms
        self._delivery = Delivery(self._backend, parts.storage, *finishing, is_native(parts.sampler))
        self._drawer.connect(self._delivery, parts.chooser, self._gate, self._seeds, self._prefetch)
        self._is_limited = self._gate != Gate()
        if self._steps.n_step is not None and self._steps.n_step[0] > 1:
            DISCOUNTS[self] = self._steps.n_step[1]

    def _parts(self) -> Parts:
        return Parts(self._storage, self._writer, self._sampler)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are plain data."""
        n_step, gamma = self._steps.n_step or (None, None)
        return {
            "batch_size": self._batch_size,
            "output": self._output,
            "rate_limiter": self._gate.limits(),
            "n_step": n_step,
            "gamma": gamma,
            "frame_stack": self._steps.frame_stack,
        }

    def _notes(self, parts: Parts) -> dict[str, Any]:
        """What ``rlrs.open`` builds this buffer again from."""
        return {"buffer": {"class": self._kind, "arguments": self._arguments()}} | parts.notes()

    def __getstate__(self) -> dict[str, Any]:
        self._drawer.discard(redraw=True)
        derived = ("_backend", "_delivery", "_drawer")
        kept = {name: value for name, value in vars(self).items() if name not in derived}
        # The storage first: a deep copy of it makes the table that the other parts then share.
        return {"_storage": self._storage} | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _drawer=Drawer())
        if vars(self).pop("_table", None) is not None:  # As the first release pickled it.
            limits, cap = vars(self).pop("_limits"), vars(self).pop("samples_per_insert", None)
            self._gate = Gate(limits and RateLimiter(*limits), cap)
        self._connect()

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Any:
        return self._sampler

    @property
    def writer(self) -> Writer:
        return self._writer

    @property
    def transform(self) -> Transforms:
        return self._transforms

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def write_count(self) -> int:
        """The rows written by all processes, overwritten ones included."""
        return self._backend.counts().written

    def __len__(self) -> int:
        """The rows stored. It is exact when no write is in flight, and otherwise not too high."""
        return eagerly(len, self._backend) if is_dynamo_compiling() else self._backend.__len__()

    def __repr__(self) -> str:
        own = {
            "store_once": self._steps.store_once,
            "prefetch": self._prefetch or None,
            "transform": len(self._transforms) or None,
        }
        options = self._parts()._asdict() | self._arguments() | own
        return _reports.describe(type(self).__name__, self._backend, options)

    def keys(self) -> list[Key]:
        """The keys of the stored entries, nested ones as tuples. Heterogeneous rows are all looked at."""
        return _reports.keys(self._backend)

    def stats(self) -> dict[str, Any]:
        """Counters for a log. Only ``sample_calls`` and ``prefetch_queue_size`` are this handle's own."""
        return _reports.stats(self._backend, self._sample_calls, self._drawer.ahead())

    def set_rng(self, generator: torch.Generator | None) -> None:
        self._seeds.use(generator)

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Replaces this handle's sampler, and returns the old one."""
        previous = self._sampler
        self._assemble(self._parts()._replace(sampler=build_part("sampler", sampler, Sampler, RandomSampler)))
        return previous

    def set_writer(self, writer: Writer) -> Writer:
        """Replaces this handle's writer, and returns the old one."""
        previous = self._writer
        self._assemble(self._parts()._replace(writer=build_part("writer", writer, Writer, RoundRobinWriter)))
        return previous

    def set_storage(self, storage: Storage, collate_fn: Callable[[Any], Any] | None = None) -> Storage:
        """Moves this handle, with its writer and sampler, to another storage, and returns the old one."""
        previous, storage = self._storage, build_part("storage", storage, Storage, lambda: None)
        self._assemble(self._parts()._replace(storage=storage), moves=True)
        if collate_fn is not None:
            self._collate_fn = collate_fn
            self._connect()
        return previous

    def append_transform(self, transform: Transform, *, invert: bool = False) -> ReplayBuffer:
        """Adds a transform of what is read or, with ``invert``, of what is written."""
        return self.insert_transform(len(self._transforms), transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> ReplayBuffer:
        self._drawer.discard()
        self._transforms.insert(index, transform, invert)
        return self

    def _write(
        self, rows: Any, batch_dims: int, priority: Any, stream: Any, timeout: float | None = 0
    ) -> Any:
        if priority is not None or stream is not None:
            priority, stream = as_numbers(priority), as_numbers(stream)
        if not self._has_written:
            self._steps.check_time(rows, batch_dims, self._backend, stream is not None)
            self._steps.meet_groups(rows, self._backend)
            note_first_rows(self._storage, rows)
            self._has_written = True
        try:
            return self._backend.write(rows, batch_dims, priority, stream, SOURCE.get())
        except QueueFull as full:
            count = full.rows
        return write_when_room(
            self._backend, count, timeout, rows, batch_dims, priority, stream, SOURCE.get()
        )

    def _before_write(self, rows: Any, timeout: float | None) -> Any:
        if not wait_until(functools.partial(self._gate.may_write, self._backend), timeout):
            raise TimeoutError(f"The samplers did not catch up within {timeout} s. Nothing was written.")
        if not self._transforms.on_write:
            return rows
        if timeout is not None and self._backend.options.uses:
            rows = map_tensors(
                lambda each: each.clone(), rows
            )  # After a timeout the caller gives them again.
        return list(map(self._transforms.inv, rows)) if isinstance(rows, list) else self._transforms.inv(rows)

    def add(
        self, data: Any, *, priority: Any = None, stream: Any = None, timeout: float | None = None
    ) -> Any:
        """Writes one row, and returns its slot. With ``ndim=2`` a TensorDict ``[envs]`` is a step of each.

        The keyword arguments are those of ``extend``.
        """
        if is_dynamo_compiling():
            return eagerly(self.add, data, priority=priority, stream=stream, timeout=timeout)
        if self._storage.ndim > 1 and is_batch(data) and data.ndim:
            step = data.unsqueeze(self._storage.ndim - 1)
            return self.extend(step, priority=priority, stream=stream, timeout=timeout)
        if self._is_limited or self._transforms.on_write:
            data = self._before_write([data], timeout)[0]
        return self._write(data, 0, priority, stream, timeout)

    def extend(
        self,
        data: Any,
        *,
        update_priority: bool | None = None,
        priority: Any = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Writes a batch or a list of rows, and returns their slots. A batch that is refused changes nothing.

        Args:
            data: the rows. A list is rows; a tuple or dict is a batch of its entries.
            update_priority: False to ignore the priority key that the rows carry.
            priority: one for each row, or one for all.
            stream: which sequence of steps each row continues: one for each row, each environment, or all.
            timeout: with a queue or a rate limiter, raise ``TimeoutError`` after waiting this many seconds.
        """
        if is_dynamo_compiling():
            given = {"update_priority": update_priority, "priority": priority, "stream": stream}
            return eagerly(self.extend, data, **given, timeout=timeout)
        if self._is_limited or self._transforms.on_write:
            data = self._before_write(data, timeout)
        if update_priority is False and priority is None and self._backend.options.priorities:
            priority = self._backend.default_priority()
        batch_dims = self._storage.ndim
        if batch_dims > 1 and stream is not None and is_batch(data):
            batch_dims = max(1, min(batch_dims, data.ndim))
        return self._write(data, batch_dims, priority, stream, timeout)

    def end_episode(self, stream: Any = None) -> None:
        """Ends this handle's open episodes as if truncated: all, or those of these streams or ids."""
        streams = None if stream is None else torch.as_tensor(stream).reshape(-1).tolist()
        self._backend.end_episodes(streams, SOURCE.get())

    def update_priority(self, index: Any, priority: Any, *, generation: Any = None) -> None:
        """Sets the priorities in these slots. With ``generation``, rows that have gone are passed over."""
        if is_dynamo_compiling():
            return eagerly(self.update_priority, index, priority, generation=generation)
        if not self._backend.takes_priorities():
            return warnings.warn("update_priority has no effect without a prioritized sampler.", stacklevel=2)
        index = as_numbers(index)
        generation = pending_generations(index) if generation is None else as_numbers(generation)
        return self._backend.update_priority(index, as_numbers(priority), generation)

    def update_slice_priority(self, batch: Any, error: Any, eta: float = 0.9) -> None:
        """Gives each slice of a batch the priority ``eta * max + (1 - eta) * mean`` of its ``error``.

        Args:
            batch: as a ``PrioritizedSliceSampler`` drew it, or its info. Stale slices are passed over.
            error: not negative; ``[slices, steps]`` or flat, for all steps or only the last (burn-in).
            eta: the weight of the greatest error.
        """
        if is_dynamo_compiling():
            return eagerly(self.update_slice_priority, batch, error, eta)
        return self._update_drawn(*slice_priorities(self._backend.options, batch, error, eta))

    def _update_drawn(self, index: Any, priority: Any, generation: Any) -> None:
        """Through ``update_priority``, if a subclass has its own, which may take no generations."""
        if type(self).update_priority is not ReplayBuffer.update_priority:
            with holding(UPDATE, (index, generation)):
                return self.update_priority(index, priority)
        return self._backend.update_priority(index, priority, generation)

    def __getitem__(self, index: Any) -> Any:
        """Copies of the stored rows at ``index``, or of one entry of every row if it is a key."""
        if is_dynamo_compiling():
            return eagerly(self.__getitem__, index)
        if not is_key(index):
            return note_read(self._backend.options, self._delivery.of_indexed(*self._backend.get(index)))
        if self._transforms.on_read or (self._adds_keys and index == "index"):
            return self[:][index]
        return deliver(self._storage, self._backend.get(index)[0])

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Replaces stored rows, which keep their generation, priority and links; or one entry of every row.

        Of a sampled batch it leaves out rows whose ``index_generation`` is stale, and the sampler's flags.
        """
        if is_key(index):
            self.set_(index, rows)
        else:
            set_rows(self._backend, index, rows, self._transforms.inv)

    def update_if_present(
        self,
        *,
        index: Any,
        generation: Any,
        patch: Any,
        version_key: Key | None = None,
        version: Any = None,
        require_newer: bool = False,
    ) -> _updates.ConditionalUpdateResult:
        """Changes entries of the rows that are still stored, each row in one step, with no transform.

        Args:
            index, generation: a batch's ``index`` and ``index_generation``.
            patch: for each key, the rows' new values: a tensor, or a list where they differ in shape.
            version_key: an entry of one number, which is set to ``version`` with the others. A row whose
                own is greater is left as it is.
            version: one for each row, or one for all.
            require_newer: also leave a row whose version is equal.
        """
        given = index, generation, patch, version_key, version, require_newer
        return eagerly(_updates.update_if_present, self._backend, *given)

    def set_at_(self, key: Key, value: Any, index: Any) -> ReplayBuffer:
        """Changes one entry of whichever rows are at ``index``, broadcasting as an assignment does."""
        eagerly(_updates.set_entries, self._backend, index, {as_path(key): value})
        return self

    def set_(self, key: Key, value: Any) -> ReplayBuffer:
        """Changes one entry of every row."""
        return self.set_at_(key, value, slice(None))

    def update_(
        self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Iterable[Key] | None = None
    ) -> ReplayBuffer:
        """Changes these entries of every row, or those under ``keys_to_update``. Values are always copied."""
        eagerly(_updates.set_entries, self._backend, slice(None), input_dict_or_td, keys_to_update)
        return self

    def _size(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return positive("batch_size", batch_size, MAX_BATCH)
        if self._batch_size is None:
            raise RuntimeError(
                "batch_size is not given. Pass it to this call, or to the buffer's constructor."
            )
        return self._batch_size

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether ``sample`` would return a batch now, without waiting."""
        return self._gate.may_draw(self._backend, self._size(batch_size))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Waits until ``min_items`` rows are stored, by default a batch. False on a timeout or cancel."""
        count, capacity = self._size(min_items), self._backend.capacity
        if min_items is None:
            count = min(count, capacity)
        elif count > capacity and timeout is None and cancel_event is None:
            raise ValueError(f"min_items is {count}, but this buffer never holds more than {capacity} rows.")
        return self._gate.wait_for_rows(self._backend, count, timeout, cancel_event)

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
            padding = {"layout": layout, "padding_value": padding_value, "padding_side": padding_side}
            waits = {"wait": wait, "timeout": timeout, "cancel_event": cancel_event}
            return eagerly(self.sample, batch_size, return_info, out=out, **waits, **padding)
        size = self._size(batch_size)
        plain = layout is None and padding_value == 0 and padding_side == "right"
        shape = None if plain else self._delivery.layout(layout, padding_value, padding_side)
        if wait or self._is_limited:
            drawn = self._drawer.when_ready(size, shape, out, self.can_sample, wait, timeout, cancel_event)
        elif timeout is not None or cancel_event is not None:
            raise ValueError("timeout and cancel_event apply to a wait. Pass wait=True.")
        else:
            drawn = self._drawer.fetch(size, shape, out)
        self._sample_calls += 1
        return drawn if return_info else drawn[0]

    def next(self) -> Any:
        """The next batch, or None once at the end of an epoch."""
        if self._sampler.ran_out and not self._told_end:
            self._told_end = True
            return None
        self._told_end = False
        return self.sample()

    def __iter__(self) -> Iterator[Any]:
        """Yields batches: for one epoch without replacement, and otherwise until the sampler runs out."""
        size, sampler, is_native = self._size(None), self._sampler, self._delivery.is_native
        if is_native and self._backend.options.uses and not self._backend.options.epochs:
            yield from until_consumed(self)
            return
        if is_native and self._backend.options.epochs:
            yield from self._drawer.one_pass(size, self.can_sample)
            return
        while True:
            # With a Python sampler, a prefetched batch would run ahead of `ran_out`.
            yield self.sample() if is_native else self._drawer.now(size, self.can_sample)
            if sampler.ran_out:
                return

    def as_dataset(self, *, num_batches: int | None = None) -> IterableDataset[Any]:
        """The buffer's batches, for ``DataLoader(..., batch_size=None)``.

        Workers split an epoch, or ``num_batches``. The loader's default conversion cannot take TensorDicts:
        for those, give it a ``collate_fn`` that returns its argument.
        """
        self._size(None)
        count = None if num_batches is None else positive("num_batches", num_batches)
        return _Batches(self, count, waits=self._backend.options.queue is not None)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every row, for every process. The fields stay as the first write fixed them."""
        self._drawer.discard()
        self._backend.clear(empty_write_count)

    def flush(self) -> None:
        """Makes the rows of a table in a directory survive a power loss. Others have nothing to flush."""
        self._backend.flush()

    def _handle(self) -> Handle:
        """Take it before the rows are saved: batches that were drawn ahead go back."""
        self._drawer.discard(redraw=True)
        parts, is_ahead = self._parts(), bool(self._prefetch)
        return Handle(parts, self._transforms, self._seeds, is_ahead, self._notes(parts), self._restored)

    def _restored(self, batch_size: int | None, allow_pickle: bool) -> None:
        self._batch_size = self._batch_size or batch_size
        adopt(self._storage, self._output, allow_pickle)
        self._connect()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves a checkpoint in a directory. One that is there stays whole until the new one replaces it."""
        _checkpoints.dumps(self._backend, self._handle(), Path(path))

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Replaces the rows, cursor, priorities and epoch by a checkpoint's, after checking all of it."""
        _checkpoints.loads(self._backend, self._handle(), Path(path), allow_pickle)

    save = dump = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, which ``torch.save`` can save."""
        return _checkpoints.state_dict(self._backend, self._handle())

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        _checkpoints.load_state_dict(self._backend, self._handle(), state_dict, allow_pickle)


def backend_under(buffer: ReplayBuffer) -> Backend:
    """For a buffer that is made of others. It is a new one after a load, or a change of parts."""
    return buffer._backend


def gate_of(buffer: ReplayBuffer) -> Gate:
    return buffer._gate
