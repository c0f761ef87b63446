"""A buffer that is made of others: what an ensemble and an offline-to-online buffer have in common."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from rlrs.data.replay_buffers import _mixed_checkpoints
from rlrs.data.replay_buffers._assembly import Parts
from rlrs.data.replay_buffers._backend import Unsupported
from rlrs.data.replay_buffers._batches import Delivery
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._context import UPDATE, eagerly, holding
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._mixed import UNTRACKED, MixedBackend
from rlrs.data.replay_buffers._routing import Routes, as_array, lookup, row_dims, split_index


def require_member(name: str, buffer: Any) -> ReplayBuffer:
    if not isinstance(buffer, ReplayBuffer):
        kind = f"{type(buffer).__module__}.{type(buffer).__name__}"
        hint = " Give each buffer as an argument of its own." if isinstance(buffer, (list, tuple)) else ""
        raise TypeError(f"{name} must be an rlrs ReplayBuffer, but got {kind}.{hint}")
    if isinstance(buffer, Mixture):
        raise Unsupported(
            f"{name} is an {type(buffer).__name__}, but a row's index names one member. Put all the buffers "
            "in one ReplayBufferEnsemble."
        )
    return buffer


def _known(generation: np.ndarray | None, rows: np.ndarray) -> torch.Tensor | None:
    own = None if generation is None else generation[rows]
    return None if own is None or own[0] == UNTRACKED else torch.from_numpy(own)


class Mixture(ReplayBuffer):
    """Its batches' ``index`` holds each row's slot as ``"index"``, and its member as ``"buffer_ids"``."""

    _sampler: Any

    def __init__(
        self, buffers: Mapping[str, ReplayBuffer], exclude_keys: Iterable[Key], **kwargs: Any
    ) -> None:
        self._buffers = dict(buffers)
        self._excluded = frozenset(
            map(as_path, [exclude_keys] if isinstance(exclude_keys, str) else exclude_keys)
        )
        super().__init__(**kwargs)

    def _assemble(self, parts: Parts, moves: bool = False) -> None:
        if "_backend" in vars(self):
            self._refuse("replace its storage, writer or sampler")
        self._storage, self._writer, self._sampler = parts
        self._connect()

    def _connect(self) -> None:
        self._members = members = [
            Member(each, at, name) for at, (name, each) in enumerate(self._buffers.items())
        ]
        if self._prefetch and (spent := next((each for each in members if not each.is_repeatable), None)):
            raise Unsupported(
                f"prefetch would draw ahead from {spent.name}, whose draws use up rows or a rate limit, or "
                "come from a sampler of your own. Leave prefetch out."
            )
        options = dataclasses.replace(self._options(), numpy=members[0].options.numpy)
        self._backend = MixedBackend(members, self._sampler, options, self._excluded, self._collate_fn)
        in_no_order = all(each.is_repeatable and not each.options.slices for each in members)
        self._delivery = Delivery(
            self._backend, self._storage, None, self._pin_memory, self._transforms, in_no_order
        )
        self._drawer.connect(self._delivery, self._sampler, self._gate, self._seeds, self._prefetch)
        self._is_limited, self._waits = False, any(each.waits for each in members)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_members"}

    def _refuse(self, what: str) -> NoReturn:
        raise Unsupported(f"An {self._kind} cannot {what}. Do that to one of its buffers.")

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *, wait: bool = False, **options: Any
    ) -> Any:
        """As ``ReplayBuffer.sample``. It always waits if a member has a ``RateLimiter``."""
        return super().sample(batch_size, return_info, wait=wait or self._waits, **options)

    def __iter__(self) -> Iterator[Any]:
        """Yields batches for ever: a member without replacement goes on to its next epoch."""
        while True:
            yield self.sample()

    def __setitem__(self, index: Any, rows: Any) -> NoReturn:
        self._refuse("replace rows, though update_if_present changes their fields")

    def empty(self, empty_write_count: bool = True) -> None:
        """Forgets every row that it can write."""
        self._drawer.discard()
        for member in self._written():
            member.forget()
            member.buffer.empty(empty_write_count)

    def end_episode(self, stream: Any = None) -> None:
        for member in self._written():
            member.buffer.end_episode(stream)

    def _written(self) -> list[Member]:
        return self._members

    def update_priority(self, index: Any, priority: Any, *, generation: Any = None) -> None:
        """Sets the priorities of the rows at a batch's ``index``, in those members that have priorities."""
        if is_dynamo_compiling():
            return eagerly(self.update_priority, index, priority, generation=generation)
        if not self._backend.takes_priorities():
            return warnings.warn("update_priority has no effect without a prioritized member.", stacklevel=2)
        pending = UPDATE.get()
        return self._prioritize(
            index, priority, pending[1] if generation is None and pending[0] is index else generation
        )

    def update_tensordict_priority(self, data: Any) -> None:
        """Gives each row the priority at its member's ``priority_key``, unless the row has gone."""
        if is_dynamo_compiling():
            return eagerly(self.update_tensordict_priority, data)
        keys = {
            each.options.priority_key or ("td_error",) for each in self._members if each.takes_priorities()
        }
        if not keys:
            return None
        if len(keys) > 1:
            raise ValueError(
                f"The members have the priority keys {sorted(keys)}. Call update_priority instead."
            )
        path = keys.pop()
        index, priority, generation = (lookup(data, key) for key in (("index",), path, ("index_generation",)))
        if index is None or priority is None:
            lacked = "index" if index is None else as_key(path)
            raise KeyError(f"The batch has no {lacked!r}, so no priority was changed.")
        if type(self).update_priority is Mixture.update_priority:
            return self._prioritize(index, priority, generation)
        with holding(UPDATE, (index, generation)):
            return self.update_priority(index, priority)

    def _prioritize(self, index: Any, priority: Any, generation: Any) -> None:
        ids, slots = split_index(index)
        if generation is not None:
            generation = self._generations(generation, ids.shape)
        priority = as_array("priority", priority, "biuf")
        if priority.shape[: ids.ndim] == ids.shape and (dims := row_dims(ids, slots, generation)) < ids.ndim:
            at: Any = (..., *[0] * (ids.ndim - dims))
            ids, slots, generation = ids[at], slots[at], None if generation is None else generation[at]
        routes = Routes(self._members, ids)
        slots, priority = slots.ravel(), routes.numbers("priorities", priority, "biuf")
        generation = None if generation is None else generation.ravel()
        updates = [(each, rows, priority[rows]) for each, rows in routes if each.takes_priorities()]
        for member, _, values in updates[1:]:
            if not 0 <= values.min() <= values.max() < np.inf:
                raise ValueError(
                    f"A priority must be finite and not negative, but those for {member.name} are from "
                    f"{values.min()} to {values.max()}. Nothing was changed."
                )
        for member, rows, values in updates:
            own = torch.from_numpy(slots[rows])
            # A subclass need not take `generation`.
            with holding(UPDATE, (own, _known(generation, rows))):
                if type(member.buffer).update_priority is ReplayBuffer.update_priority:
                    member.buffer.update_priority(own, values, generation=UPDATE.get()[1])
                else:
                    member.buffer.update_priority(own, torch.from_numpy(values))

    @staticmethod
    def _generations(generation: Any, shape: tuple[int, ...]) -> np.ndarray:
        generation = as_array("generation", generation)
        if generation.size != np.prod(shape):
            raise ValueError(
                f"Got generations of shape {list(generation.shape)} for rows of shape {list(shape)}."
            )
        return generation.reshape(shape)

    def _state(self) -> dict[str, Any]:
        self._drawer.discard(redraw=True)
        generator = self._seeds.generator
        return {
            "kind": self._kind,
            "batch_size": self._batch_size,
            "sampler": self._sampler.state_dict(),
            "transforms": self._transforms.state_dict(),
            "generator": None if generator is None else generator.get_state(),
            "seeds": list(self._seeds.unused),
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state["sampler"])
        self._transforms.load_state_dict(state["transforms"])
        if (generator := self._seeds.generator) is not None and state["generator"] is not None:
            generator.set_state(state["generator"].cpu())
        self._seeds.unused = list(state["seeds"] if self._prefetch or generator is not None else [])

    def _restore(self, state: dict[str, Any], load: Any) -> None:
        _mixed_checkpoints.restore(self._members, state, load, self._state(), self._set_state)
        self._batch_size = self._batch_size or state["batch_size"]
        self._connect()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves every member in a directory. A checkpoint there stays whole until this one replaces it."""
        _mixed_checkpoints.dumps(self._members, self._state(), Path(path))

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Loads every member, after checking the checkpoints of all."""
        options = {"allow_pickle": True} if allow_pickle else {}
        state = _mixed_checkpoints.read(Path(path), allow_pickle)
        self._restore(state, lambda buffer, saved: buffer.loads(saved, **options))

    save = dump = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        return self._state() | {"members": [member.buffer.state_dict() for member in self._members]}

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        options = {"allow_pickle": True} if allow_pickle else {}
        self._restore(state_dict, lambda buffer, saved: buffer.load_state_dict(saved, **options))
