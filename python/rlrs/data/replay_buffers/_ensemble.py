"""Several buffers, sampled as one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_dynamo_compiling

from rlrs._arguments import require_defaults
from rlrs.data.replay_buffers._backend import Links
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._clocks import COPYING, streams_of
from rlrs.data.replay_buffers._context import eagerly, holding
from rlrs.data.replay_buffers._ensemble_parts import SamplerEnsemble, StorageEnsemble, WriterEnsemble, choose
from rlrs.data.replay_buffers._indexing import Key, as_key
from rlrs.data.replay_buffers._limits import wait_until
from rlrs.data.replay_buffers._mixture import Mixture, require_member
from rlrs.data.replay_buffers._routing import Routes, as_array, lookup
from rlrs.data.replay_buffers._transforms import Transform

_OF_THE_WHOLE = {"pin_memory", "prefetch", "transform_factory", "compilable", "delayed_init", "checkpointer"}


def _build_members(storages: Any, samplers: Any, writers: Any, collate_fns: Any) -> list[ReplayBuffer]:
    if not (isinstance(storages, StorageEnsemble) and isinstance(samplers, SamplerEnsemble)):
        raise TypeError("Give one or more buffers, or a StorageEnsemble and a SamplerEnsemble.")
    writers = writers or [None] * len(storages)
    collate_fns = collate_fns or [None] * len(storages)
    if len({len(each) for each in (storages, samplers, writers, collate_fns)}) > 1 or not len(storages):
        raise ValueError("storages, samplers, writers and collate_fns need one entry for each member.")
    return [
        ReplayBuffer(storage=storage, sampler=sampler, writer=writer, transform=transform, collate_fn=collate)
        for storage, sampler, writer, transform, collate in zip(
            storages, samplers, writers, storages.transforms, collate_fns, strict=True
        )
    ]


def _require_unbroken(data: TensorDictBase, links: Links, rows: np.ndarray, stream: Any, name: str) -> None:
    """Refuses these rows of the batch if they lack steps between two with one id, which would be linked."""
    ids = next((found for key in links.id_keys if (found := lookup(data, key)) is not None), None)
    if not isinstance(ids, torch.Tensor) or ids.numel() != data.batch_size.numel():
        return
    names = np.stack([ids.numpy(force=True).ravel(), *([] if stream is None else [stream.ravel()])])
    order = np.lexsort(names)
    places = np.flatnonzero(np.isin(order, rows))
    own = names[:, order[places]]
    if ((np.diff(places) > 1) & (own[:, 1:] == own[:, :-1]).all(0)).any():
        raise ValueError(
            f"An episode leaves {name} and comes back, but that links the steps of an episode. Route all of "
            "an episode's steps to one member. Nothing was written."
        )


def _own_rows(data: TensorDictBase, rows: np.ndarray, ndim: int) -> TensorDictBase:
    """Whole lines of an ``[envs, time]`` batch stay lines, since those tell environments apart."""
    own, time = data.reshape(-1)[torch.from_numpy(rows)], data.shape[-1] if data.ndim > 1 else 0
    are_lines = ndim == 2 and time and len(np.unique(rows // time)) * time == len(rows)
    return own.reshape(-1, time) if are_lines else own


class ReplayBufferEnsemble(Mixture):
    """Draws batches of the size ``[num_buffer_sampled, rows]``, each line of which is from one member.

    A member draws as it would by itself. ``("index", "buffer_ids")`` and ``("index", "index")`` say where
    each row came from, and updates go back there. ``len`` counts the members, and ``rb[i]`` is one.

    Args:
        *rbs: the members.
        storages, samplers, writers, collate_fns: their parts, from which to build them instead.
        transform: applied to the whole batch, after each member's own.
        batch_size: the rows in a whole batch.
        collate_fn: makes the batch from the list of its lines.
        p: the members' weights, equal by default. With ``"sampleable"``, the rows of those that are ready.
        sample_from_all: draw one line from every member, in order.
        num_buffer_sampled: how many lines to draw, with replacement; by default one for each member.
        routing_key: lets it be written: this entry of each row names its member.
        routing_dim: lets it be written: this dimension of a batch runs over the members.
        generator: the source of seeds, for the members' draws too.
        exclude_keys: entries to leave out of batches, such as those that only some members have.
        **kwargs: ``prefetch``, ``pin_memory`` and ``transform_factory``, as in ``ReplayBuffer``.
    """

    _kind = "ReplayBufferEnsemble"

    def __init__(
        self,
        *rbs: ReplayBuffer,
        storages: StorageEnsemble | None = None,
        samplers: SamplerEnsemble | None = None,
        writers: WriterEnsemble | None = None,
        transform: Transform | None = None,
        batch_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        collate_fns: Sequence[Callable[[Any], Any] | None] | None = None,
        p: Any = None,
        sample_from_all: bool = False,
        num_buffer_sampled: int | None = None,
        routing_key: Key | None = None,
        routing_dim: int | None = None,
        generator: torch.Generator | None = None,
        shared: bool = False,
        exclude_keys: Iterable[Key] = (),
        **kwargs: Any,
    ) -> None:
        if routing_key is not None and routing_dim is not None:
            raise ValueError("Give routing_key or routing_dim, not both.")
        self.routing_key = None if routing_key is None else as_key(routing_key)
        self.routing_dim = None if routing_dim is None else operator.index(routing_dim)
        if others := sorted(name for name in kwargs.keys() - _OF_THE_WHOLE if kwargs[name] is not None):
            raise TypeError(f"An ensemble takes no {', '.join(others)}. Give that to its members.")
        choice = {"p": p, "sample_from_all": sample_from_all, "num_buffer_sampled": num_buffer_sampled}
        if rbs and any(each is not None for each in (storages, samplers, writers, collate_fns)):
            raise TypeError(
                "Give buffers, or their storages, samplers, writers and collate_fns, but not both."
            )
        if not rbs and (p is not None or sample_from_all or num_buffer_sampled is not None):
            raise TypeError(f"Without buffers, give {', '.join(choice)} to the SamplerEnsemble.")
        members = rbs or _build_members(storages, samplers, writers, collate_fns)
        buffers = {f"member {at}": require_member(f"Member {at}", each) for at, each in enumerate(members)}
        super().__init__(
            buffers,
            exclude_keys,
            storage=storages or StorageEnsemble(*(each.storage for each in members)),
            sampler=samplers or SamplerEnsemble(*(each.sampler for each in members), **choice),
            writer=WriterEnsemble(*(each.writer for each in members)),
            transform=transform,
            batch_size=batch_size,
            collate_fn=collate_fn,
            generator=generator,
            **kwargs,
        )

    def __len__(self) -> int:
        """The members. ``stats()["size"]`` counts their rows."""
        return len(self._members)

    def __repr__(self) -> str:
        choice = self._sampler.state_dict() | {"batch_size": self._batch_size}
        settings = ", ".join(f"{name}={value!r}" for name, value in choice.items() if value)
        lines = [*(repr(each.buffer).replace("\n", "\n    ") for each in self._members), settings]
        return f"{type(self).__name__}(\n" + "".join(f"    {line},\n" for line in lines) + ")"

    def __getitem__(self, index: Any) -> Any:
        """A member, or an ensemble of some. After a second index, their rows there."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        chosen = choose(first, len(self))
        inner = rest[0] if len(rest) == 1 else tuple(rest)
        if isinstance(chosen, int):
            return self._members[chosen].buffer[inner] if rest else self._members[chosen].buffer
        members = [self._members[at] for at in chosen]
        if rest:
            return self._backend.stacked(members, [each.buffer[inner] for each in members])  # type: ignore[attr-defined]
        if chosen == list(range(len(self))):
            return self
        some = ReplayBufferEnsemble(
            *(each.buffer for each in members),
            batch_size=self._batch_size,
            collate_fn=self._collate_fn,
            generator=self._seeds.generator,
            exclude_keys=self._excluded,
            **self._sampler.arguments(chosen),
        )
        for transform in self._transforms.on_read:
            some.append_transform(transform)
        return some

    def _ids(self, data: TensorDictBase) -> np.ndarray:
        """Each row's member, in the batch's shape."""
        if self.routing_key is not None:
            if (ids := data.get(self.routing_key, None)) is None:
                raise KeyError(
                    f"The rows have no {self.routing_key!r} to route them by. Nothing was written."
                )
            if (ids := as_array(repr(self.routing_key), ids)).size != data.batch_size.numel():
                raise ValueError(
                    f"{self.routing_key!r} must name one member for each row, but has the shape "
                    f"{list(ids.shape)} in a batch of {list(data.shape)}. Nothing was written."
                )
            return ids.reshape(data.shape)
        dim = self.routing_dim
        if dim is None:
            raise RuntimeError(
                "This ensemble cannot tell whose rows these are. Write to one, as in rb[0].extend(rows), "
                "or build it with routing_key or routing_dim."
            )
        if not -data.ndim <= dim < data.ndim or data.shape[dim] != len(self):
            raise ValueError(
                f"Dimension {dim} must have one entry for each of the {len(self)} members, but the batch has "
                f"the size {list(data.shape)}. Nothing was written."
            )
        trailing = [1] * (data.ndim - dim % data.ndim - 1)
        return np.broadcast_to(np.arange(len(self)).reshape(-1, *trailing), data.shape)

    def add(
        self, data: Any, *, priority: Any = None, stream: Any = None, timeout: float | None = None
    ) -> Any:
        """Writes one row to the member that its ``routing_key`` names, and returns where it went."""
        if self.routing_dim is not None:
            raise RuntimeError("With routing_dim a write has rows for every member. Use extend.")
        if isinstance(data, TensorDictBase):
            if data.ndim:
                raise ValueError(f"add takes one row, but got a batch of {list(data.shape)}. Use extend.")
            data = data.unsqueeze(0)
        return self.extend(data, priority=priority, stream=stream, timeout=timeout)[0]

    def extend(
        self,
        data: Any,
        *,
        update_priority: bool | None = None,
        priority: Any = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Writes each step to its member, and returns their ``buffer_ids`` and ``index``, flat.

        ``priority`` and ``stream`` have one value for each step, or one for all.
        """
        if is_dynamo_compiling():
            given = {"update_priority": update_priority, "priority": priority, "stream": stream}
            return eagerly(self.extend, data, **given, timeout=timeout)
        if not isinstance(data, TensorDictBase):
            raise TypeError(
                f"An ensemble routes a TensorDict, but got {type(data).__name__}. Write to a member."
            )
        data = self._transforms.inv(data)
        routes = Routes(self._members, self._ids(data), repr(self.routing_key))
        each_row = {
            name: routes.numbers(name, values, kinds)
            for name, values, kinds in (("priority", priority, "biuf"), ("stream", stream, "iu"))
            if values is not None
        }
        slots, written = np.zeros(routes.ids.size, np.int64), list[str]()
        noted = None if stream is not None else streams_of(data, data.ndim)
        for member, rows in routes if self.routing_dim is None else ():
            if (links := member.options.links) and not (links.across and noted):
                _require_unbroken(data, links, rows, each_row.get("stream"), member.name)
        if not wait_until(lambda: all(member.takes(len(rows)) for member, rows in routes), timeout):
            raise TimeoutError(f"Not every member had room within {timeout} s. Nothing was written.")
        # A member that has fields can refuse the rows; one that has none would take its fields from them.
        for member, rows in sorted(routes, key=lambda route: not route[0].buffer.write_count):
            options: dict[str, Any] = {name: values[rows] for name, values in each_row.items()}
            options |= {} if update_priority is None else {"update_priority": update_priority}
            options |= {} if timeout is None else {"timeout": timeout}
            if self.routing_dim is None:
                own = _own_rows(data, rows, member.buffer.storage.ndim)
            else:
                own = data[(*[slice(None)] * (self.routing_dim % data.ndim), member.number)]
            if own.ndim != (ndim := member.buffer.storage.ndim):
                own = own.reshape(*[1] * (ndim - 1), -1)
            steps = None
            if noted and (links := member.options.links) and links.across:
                options["stream"], steps = (each[torch.from_numpy(rows)] for each in noted)
            try:
                with holding(COPYING, (options.get("stream"), steps)):
                    slots[rows] = np.ravel(member.buffer.extend(own, **options))
            except (ValueError, TimeoutError) as error:
                if not written:
                    raise
                # Callers try again after a `TimeoutError`, which would write those rows twice.
                kind = RuntimeError if isinstance(error, TimeoutError) else ValueError
                raise kind(
                    f"In {member.name}: {error} But {', '.join(written)} had taken their rows."
                ) from error
            written.append(member.name)
        where = TensorDict(
            buffer_ids=torch.tensor(routes.ids), index=torch.from_numpy(slots), batch_size=[len(slots)]
        )
        if self._writer.tracks_generations:
            where["index_generation"] = self._generations(routes.ids, slots)
        return where

    def _generations(self, ids: np.ndarray, slots: np.ndarray) -> torch.Tensor:
        """Those of the rows just written, and -1 for one that was left out, or that a later one replaced."""
        _, from_end = np.unique((slots * len(self) + ids)[::-1], return_index=True)
        last = len(slots) - 1 - from_end
        stored, found = last[slots[last] >= 0], torch.full([len(slots)], -1)
        found[stored] = self._writer.generations_of({"buffer_ids": ids[stored], "index": slots[stored]})
        return found

    def end_streams(
        self,
        *,
        end_key: Key = ("next", "done"),
        terminated_key: Key | None = ("next", "terminated"),
        truncated_key: Key | None = ("next", "truncated"),
    ) -> None:
        """``end_episode``, for every member. It ends the links, and leaves the stored flags as they are."""
        require_defaults(
            "end_streams",
            end_key=(end_key, ("next", "done")),
            terminated_key=(terminated_key, ("next", "terminated")),
            truncated_key=(truncated_key, ("next", "truncated")),
        )
        self.end_episode()
