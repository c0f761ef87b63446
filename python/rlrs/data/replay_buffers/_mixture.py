"""A buffer that is made of others: what an ensemble and an offline-to-online buffer have in common."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch.compiler import is_dynamo_compiling

from rlrs.data.replay_buffers import _mixed_checkpoints, _mixed_updates
from rlrs.data.replay_buffers._assembly import Parts
from rlrs.data.replay_buffers._backend import Unsupported
from rlrs.data.replay_buffers._batches import Delivery
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._context import UPDATE, eagerly, holding
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers._limits import wait_until
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._mixed import MixedBackend
from rlrs.data.replay_buffers._routing import lookup
from rlrs.data.replay_buffers._updates import ConditionalUpdateResult


def require_member(name: str, buffer: Any) -> ReplayBuffer:
    if not isinstance(buffer, ReplayBuffer):
        kind = f"{type(buffer).__module__}.{type(buffer).__name__}"
        hint = " Give each buffer as an argument of its own." if isinstance(buffer, (list, tuple)) else ""
        raise TypeError(f"{name} must be an rlrs ReplayBuffer, but got {kind}.{hint}")
    if isinstance(buffer, Mixture):
        raise Unsupported(
            f"{name} is itself made of buffers, but a row's index names one member. Put all the buffers "
            "in one ReplayBufferEnsemble."
        )
    return buffer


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
        raise Unsupported(f"This {self._kind} cannot {what}. Do that to one of its buffers.")

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *, wait: bool = False, **options: Any
    ) -> Any:
        """As ``ReplayBuffer.sample``. It always waits if a member has a ``RateLimiter``."""
        return super().sample(batch_size, return_info, wait=wait or self._waits, **options)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Waits until there is a batch, and the members hold ``min_items`` rows together."""
        count, backend = self._size(min_items), self._backend
        if min_items is None or (count > backend.capacity and timeout is None and cancel_event is None):
            return super().wait_until_sampleable(min_items, timeout, cancel_event)
        size = self._batch_size or self._sampler.least(self._members)
        return wait_until(lambda: len(backend) >= count and backend.can_draw(size), timeout, cancel_event)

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
        return _mixed_updates.update_priority(
            self._members,
            index,
            priority,
            pending[1] if generation is None and pending[0] is index else generation,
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
            return _mixed_updates.update_priority(self._members, index, priority, generation)
        with holding(UPDATE, (index, generation)):
            return self.update_priority(index, priority)

    def update_slice_priority(self, batch: Any, error: Any, eta: float = 0.9) -> None:
        """As ``ReplayBuffer``'s, in the members with priorities. Slices lie along the last dimension."""
        if not self._backend.takes_priorities():
            raise ValueError("update_slice_priority needs a member with a PrioritizedSliceSampler.")
        eagerly(_mixed_updates.update_slice_priority, self._members, batch, error, eta)

    def update_if_present(
        self,
        *,
        index: Any,
        generation: Any,
        patch: Any,
        version_key: Key | None = None,
        version: Any = None,
        require_newer: bool = False,
    ) -> ConditionalUpdateResult:
        """As ``ReplayBuffer``'s, with the whole of a batch's ``index``."""
        rule = {"version_key": version_key, "require_newer": require_newer}
        return eagerly(
            _mixed_updates.update_if_present, self._members, index, generation, patch, version, rule
        )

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
