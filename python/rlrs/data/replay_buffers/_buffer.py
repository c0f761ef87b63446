"""The replay buffer: one process's handle on a shared table."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from rlrs._arguments import positive, require_defaults
from rlrs._core import MAX_BATCH, NeedsRows
from rlrs.data.replay_buffers import _checkpoint, _indexing
from rlrs.data.replay_buffers._episodes import DISCOUNTS, SOURCE, Steps, merge_links
from rlrs.data.replay_buffers._keys import Key, as_numbers, as_path, is_key
from rlrs.data.replay_buffers._limits import RateLimiter, wait_until
from rlrs.data.replay_buffers._objects import split_rows
from rlrs.data.replay_buffers._prefetch import Prefetcher
from rlrs.data.replay_buffers._sampling import Sampling, eagerly
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._transforms import Transform, Transforms
from rlrs.data.replay_buffers.samplers import (
    PrioritizedSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
)
from rlrs.data.replay_buffers.samplers._rows import EngineSampler, updating
from rlrs.data.replay_buffers.storages import ListStorage, Storage
from rlrs.data.replay_buffers.writers import RoundRobinWriter, TensorDictRoundRobinWriter

__all__ = ["ReplayBuffer", "build_part"]

# Each has a thread.
_MOST_PREFETCHED = 1024


def build_part(name: str, given: Any, base: type, default: Callable[[], Any]) -> Any:
    """A storage, sampler or writer, from itself or from a function that makes it."""
    part = (
        default() if given is None else given() if callable(given) and not isinstance(given, base) else given
    )
    if not isinstance(part, base):
        raise TypeError(
            f"{name} must be an rlrs {base.__name__}, but got {type(part).__module__}.{type(part).__name__}."
        )
    return part


def _own_class(instance: Any) -> str:
    """The name of the nearest class of ours."""
    return next(cls for cls in type(instance).__mro__ if cls.__module__.startswith("rlrs.data.")).__name__


class ReplayBuffer(Sampling):
    """A table of rows that any number of processes and threads write and sample.

    Handing the buffer to ``multiprocessing`` shares the table; ``deepcopy`` and ``pickle.dumps`` copy it.

    Args:
        storage: where rows live; by default a ``ListStorage`` of 1,000.
        sampler: how rows are chosen; by default a ``RandomSampler``.
        writer: a ``RoundRobinWriter``, which is the only kind.
        collate_fn: makes the batch, from a list of heterogeneous rows or a stacked batch of fixed ones.
        pin_memory: deliver batches in pinned memory.
        prefetch: how many batches to draw ahead in threads. It needs ``batch_size``.
        transform: applied to what is read. Its ``inv``, if it has one, is applied to what is written.
        transform_factory: a function that makes ``transform``.
        batch_size: the rows in a batch, unless ``sample`` is told otherwise.
        generator: the source of seeds, instead of torch's global generator.
        output: ``"torch"``, or ``"numpy"`` for arrays, with dicts in place of TensorDicts.
        rate_limiter: makes samplers and writers wait for each other.
        n_step: sample n-step transitions, whose rewards are discounted by ``gamma``.
        store_once: keys whose ``next`` value is kept only where it is not the following row's.
        frame_stack: for each of these keys, how many frames to stack when sampling.
    """

    _priority_key: Key | None = None
    #: How the table links rows, until this handle has written some.
    _unchecked_links: dict[str, Any] | None = None

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        sample_unit: Any = None,
        writer: RoundRobinWriter | Callable[[], RoundRobinWriter] | None = None,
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
    ) -> None:
        self._storage = build_part("storage", storage, Storage, lambda: ListStorage(1000))
        self._table = self._storage._table
        require_defaults(
            type(self).__name__,
            sample_unit=(sample_unit, None),
            dim_extend=(None if dim_extend == self._storage.ndim - 1 else dim_extend, None),
            checkpointer=(checkpointer, None),
            consume_after_n_samples=(consume_after_n_samples, None),
            delayed_init=(delayed_init or None, None),
            service_backend=(service_backend, "direct"),
            service_backend_options=(service_backend_options, None),
            transport=(transport, "auto"),
            transport_options=(transport_options, None),
        )
        default_writer = TensorDictRoundRobinWriter if self._adds_keys else RoundRobinWriter
        self._writer = build_part("writer", writer, RoundRobinWriter, default_writer)
        self._batch_size = None if batch_size is None else positive("batch_size", batch_size, MAX_BATCH)
        self._prefetch = positive("prefetch", prefetch, _MOST_PREFETCHED) if prefetch else 0
        self._collate_fn, self._output = collate_fn, output
        self._steps = Steps.of(n_step, gamma, store_once, frame_stack)
        if not isinstance(rate_limiter, RateLimiter | None):
            raise TypeError(f"rate_limiter must be a RateLimiter, but got {rate_limiter!r}.")
        self._limits = None if rate_limiter is None else rate_limiter._limits()
        self._pin_memory = pin_memory and torch.cuda.is_available()
        if pin_memory and not self._pin_memory:
            warnings.warn("pin_memory has no effect, since there is no CUDA device.", stacklevel=2)
        self._check_options()
        self.set_rng(generator)
        self._transforms = Transforms()
        if transform is not None and transform_factory is not None:
            raise TypeError("Give transform or transform_factory, not both.")
        if transform is not None or transform_factory is not None:
            self.append_transform(transform if transform_factory is None else transform_factory())  # type: ignore[arg-type]
        self._use_sampler(build_part("sampler", sampler, Sampler, RandomSampler))

    def _check_options(self) -> None:
        storage, device = self._storage, self._storage.device
        if self._output not in ("torch", "numpy"):
            raise ValueError(f"output must be 'torch' or 'numpy', but got {self._output!r}.")
        if self._output == "numpy" and (self._pin_memory or (device is not None and device.type != "cpu")):
            raise ValueError("output='numpy' cannot be combined with pin_memory or a device.")
        if self._prefetch and self._batch_size is None:
            raise ValueError("prefetch needs the buffer's batch_size.")
        if self._prefetch and (self._limits is not None or self._reserves):
            raise ValueError("prefetch cannot be combined with a rate limit: it would sample ahead of it.")
        if self._limits is not None and self._limits[1] > storage.max_size:
            raise ValueError(
                f"The rate limiter's min_size, {self._limits[1]}, is over the capacity, {storage.max_size}."
            )
        if storage._heterogeneous and self._steps.links(None) is not None:
            raise ValueError(
                "n_step, store_once and frame_stack need a storage of fixed fields, like LazyTensorStorage."
            )

    def _use_sampler(self, sampler: Sampler) -> None:
        """Agrees with the table on links and priorities. Nothing changes if they cannot agree."""
        storage, found = self._storage, self._storage._settings()
        settings = dict(found)
        engine = sampler if isinstance(sampler, EngineSampler) else None
        links = self._steps.links(None if engine is None else engine._episodes())
        if engine is not None:
            engine._check(storage)
            engine._batch_units = 1 if self._batch_size is None else engine._units(self._batch_size)
        written = self._table.is_sealed()
        if links is not None:
            settings["episodes"] = merge_links(settings["episodes"], links, written)
        if engine is not None:
            engine._reserve(storage)
        self._sampler, self._unchecked_links = sampler, settings["episodes"]
        self._native = type(sampler).sample is EngineSampler.sample
        self._prioritized = isinstance(sampler, PrioritizedSampler)
        self._notifies = not type(sampler).__module__.startswith("rlrs.")
        # A buffer that has only opened the table must not describe it: its creator may be about to.
        if not (written or settings["notes"] or storage._opened):
            settings["notes"] = self._notes()
        if not written and settings != found and not self._table.configure(json.dumps(settings)) and links:
            merge_links(storage._settings()["episodes"], links, True)
        if engine is not None:
            engine._bind(storage)
            engine._seeds = None if self._native else self._seeds
        # Drawing ahead would move the shared epoch past what the caller has seen; only iteration does.
        ahead = self._prefetch and not isinstance(sampler, SamplerWithoutReplacement)
        self._prefetcher = Prefetcher(self._prefetch, ordered=not self._native) if ahead else None
        storage._output = self._output
        self._connect(vars(self).get("_port"))
        if storage._initial is not None:
            self._write(storage._initial, storage.ndim, None, None)
            storage._initial = None

    def _connect(self, after: Any = None) -> None:
        """Opens the handle's port, which goes on with the episodes of the port ``after``."""
        engine = self._sampler if isinstance(self._sampler, EngineSampler) else RandomSampler()
        key = None if self._priority_key is None else as_path(self._priority_key)
        engine._drawing = {
            "write": engine._write_options() | {"priority_key": key, "batch_size": self._batch_size},
            "recipe": engine._recipe(self._adds_keys) | {"steps": self._steps.recipe()},
        }
        self._port = self._storage._port(
            after, **engine._drawing, numpy=self._output == "numpy", own_keys=self._adds_keys
        )
        if self._steps.n_step is not None and self._steps.n_step[0] > 1:
            DISCOUNTS[self] = self._steps.n_step[1]

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are plain data."""
        n_step, gamma = self._steps.n_step or (None, None)
        return {
            "batch_size": self._batch_size,
            "output": self._output,
            "rate_limiter": self._limits,
            "n_step": n_step,
            "gamma": gamma,
            "frame_stack": self._steps.frame_stack,
        }

    def _notes(self) -> dict[str, Any]:
        """What ``rlrs.open`` builds this buffer again from."""
        engine = self._sampler if isinstance(self._sampler, EngineSampler) else RandomSampler()
        return {
            "buffer": {"class": _own_class(self), "arguments": self._arguments()},
            "storage": {"class": _own_class(self._storage), "ndim": self._storage.ndim},
            "sampler": {"class": _own_class(engine), "arguments": engine._arguments()},
        }

    def __getstate__(self) -> dict[str, Any]:
        self._discard_prefetched(redraw=True)
        # The storage first: a deep copy of it makes the table that the other parts then share.
        return {"_storage": self._storage} | {
            name: value for name, value in vars(self).items() if name != "_port"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Any:
        return self._sampler

    @property
    def writer(self) -> RoundRobinWriter:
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
        return self._table.written()

    def __len__(self) -> int:
        """The rows stored. It is exact when no write is in flight, and otherwise not too high."""
        return eagerly(self._table.len) if is_dynamo_compiling() else self._table.len()

    def __repr__(self) -> str:
        parts = f"storage={self._storage}, sampler={self._sampler}, batch_size={self._batch_size}"
        return f"{type(self).__name__}({parts})"

    def set_rng(self, generator: torch.Generator | None) -> None:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, but got {generator!r}.")
        self._seeds = Seeds(generator)

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Replaces this handle's sampler, and returns the old one."""
        previous = self._sampler
        self._discard_prefetched()
        self._use_sampler(build_part("sampler", sampler, Sampler, RandomSampler))
        return previous

    def append_transform(self, transform: Transform, *, invert: bool = False) -> ReplayBuffer:
        """Adds a transform of what is read or, with ``invert``, of what is written."""
        return self.insert_transform(len(self._transforms), transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> ReplayBuffer:
        self._discard_prefetched()
        self._transforms.insert(index, transform, invert)
        return self

    def _write(self, rows: Any, batch_dims: int, priority: Any, stream: Any) -> Any:
        if priority is not None or stream is not None:
            priority, stream = as_numbers(priority), as_numbers(stream)
        if self._unchecked_links is not None:
            self._steps.check_time(rows, batch_dims, self._unchecked_links, stream is not None)
            self._unchecked_links = None
        if self._storage._follows_rows:
            self._storage.device, self._storage._follows_rows = getattr(rows, "device", None), False
            if not isinstance(self._storage.device, torch.device):
                self._storage.device = None
        try:
            return self._port.write(rows, batch_dims, priority, stream, None, SOURCE.get())
        except NeedsRows:
            rows, steps = split_rows(rows, batch_dims)
        return self._port.write(rows, 1, priority, stream, steps if batch_dims > 1 else None, SOURCE.get())

    def _may_write(self) -> bool:
        if self._limits is None or self._table.may_write(self._limits):
            return True
        # Samplers that have no complete window to draw cannot catch up.
        return not self._has_batch(self._any_size())

    def _before_write(self, rows: Any, timeout: float | None) -> Any:
        if not wait_until(self._may_write, timeout):
            raise TimeoutError(f"The samplers did not catch up within {timeout} s. Nothing was written.")
        if not self._transforms.on_write:
            return rows
        return (
            [self._transforms.inv(row) for row in rows]
            if isinstance(rows, list)
            else self._transforms.inv(rows)
        )

    def add(
        self, data: Any, *, priority: Any = None, stream: Any = None, timeout: float | None = None
    ) -> Any:
        """Writes one row, and returns its slot. With ``ndim=2`` a TensorDict ``[envs]`` is a step of each.

        The keyword arguments are those of ``extend``.
        """
        if is_dynamo_compiling():
            return eagerly(self.add, data, priority=priority, stream=stream, timeout=timeout)
        if self._storage.ndim > 1 and _indexing.is_batch(data) and data.ndim:
            return self.extend(
                data.unsqueeze(self._storage.ndim - 1), priority=priority, stream=stream, timeout=timeout
            )
        if self._limits is not None or self._transforms.on_write:
            data = self._before_write([data], timeout)[0]
        index = self._write(data, 0, priority, stream)
        if self._notifies:
            self._sampler.add(index)
        return index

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
            timeout: with a rate limiter, raise ``TimeoutError`` after waiting this many seconds.
        """
        if is_dynamo_compiling():
            return eagerly(
                self.extend,
                data,
                update_priority=update_priority,
                priority=priority,
                stream=stream,
                timeout=timeout,
            )
        if self._limits is not None or self._transforms.on_write:
            data = self._before_write(data, timeout)
        if update_priority is False and priority is None and self._prioritized:
            priority = self._sampler.default_priority if self._notifies else self._port.default_priority()
        batch_dims = self._storage.ndim
        if batch_dims > 1 and stream is not None and _indexing.is_batch(data):
            batch_dims = max(1, min(batch_dims, data.ndim))
        index = self._write(data, batch_dims, priority, stream)
        if self._notifies and len(index):
            self._sampler.extend(index)
        return index

    def end_episode(self, stream: Any = None) -> None:
        """Ends this handle's open episodes as if truncated: all, or those of these streams or ids."""
        streams = None if stream is None else torch.as_tensor(stream).reshape(-1).tolist()
        self._port.end_episodes(streams, SOURCE.get())

    def update_priority(self, index: Any, priority: Any, *, generation: Any = None) -> None:
        """Sets the priorities in these slots. With ``generation``, rows that have gone are passed over."""
        if is_dynamo_compiling():
            return eagerly(self.update_priority, index, priority, generation=generation)
        if self._notifies and type(self._sampler).update_priority is not PrioritizedSampler.update_priority:
            with updating(index, generation):
                return self._sampler.update_priority(index, priority, storage=self._storage)
        if not self._prioritized and self._table.priorities() is None:
            return warnings.warn("update_priority has no effect without a prioritized sampler.", stacklevel=2)
        return self._port.update_priority(as_numbers(index), as_numbers(priority), as_numbers(generation))

    def __getitem__(self, index: Any) -> Any:
        """Copies of the stored rows at ``index``, or of one entry of every row if it is a key."""
        if is_dynamo_compiling():
            return eagerly(self.__getitem__, index)
        if is_key(index):
            if self._transforms.on_read or (self._adds_keys and index == "index"):
                return self[:][index]
            return self._storage._deliver(_indexing.read_key(self._storage, self._port, index))
        rows, slots = _indexing.read(self._storage, self._port, index, as_list=self._collate_fn is not None)
        if self._collate_fn is not None and slots.ndim:
            rows = self._collate_fn(rows)
        if self._adds_keys:
            self._add_keys(rows, {"index": slots})
        return self._transforms(self._storage._deliver(rows))

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Replaces stored rows, which keep their generation, priority and links."""
        if is_key(index):
            raise TypeError(
                f"A key cannot be set by itself. Read the rows, change {index!r}, and set rb[:] = rows."
            )
        _indexing.rewrite(self._storage, self._port, index, self._transforms.inv(rows))
        if self._notifies:
            self._sampler.mark_update(index, storage=self._storage)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every row, for every process. The fields stay as the first write fixed them."""
        self._discard_prefetched()
        self._table.clear(empty_write_count)
        self._sampler._empty()

    def flush(self) -> None:
        """Makes the rows of a table in a directory survive a power loss. Others have nothing to flush."""
        self._table.flush()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves a checkpoint in a directory. One that is there stays whole until the new one replaces it."""
        _checkpoint.dumps(self, path)

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Replaces the rows, cursor, priorities and epoch by a checkpoint's, after checking all of it."""
        _checkpoint.loads(self, path, allow_pickle)

    save = dump = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, which ``torch.save`` can save."""
        return _checkpoint.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        _checkpoint.load_state_dict(self, state_dict, allow_pickle)
