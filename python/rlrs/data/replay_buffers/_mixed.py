"""The backend on other buffers: it asks each for its share of a batch, and joins them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import batch_size_of, device_of, entries, make, make_like
from rlrs._torch import tree_map
from rlrs.data.replay_buffers._backend import Counts, Drawn, Layout, Options, Unsupported
from rlrs.data.replay_buffers._buffer import backend_under
from rlrs.data.replay_buffers._context import LENT_SEEDS, holding
from rlrs.data.replay_buffers._engine import Collator, NothingToSampleError
from rlrs.data.replay_buffers._indexing import KeyPath, copy_into, is_batch, reshape, trim
from rlrs.data.replay_buffers._joining import Joiner, Misfit, length_of
from rlrs.data.replay_buffers._member import MARKS, Member, Part, add_end_flags
from rlrs.data.replay_buffers.samplers import Sampler

#: The generation of a row whose buffer gives none. Like any that is negative, it matches no row.
UNTRACKED = -2
_STEPS = "steps_to_next_obs"
#: What a row that has no such mark would have had.
_NEUTRAL = {"index_generation": (UNTRACKED, "int64"), "priority_weight": (1, "float32")}
# They say where a step was recorded, or repeat the step before. No loss reads them.
_BOOKKEEPING = frozenset((key,) for key in ("collector", "episode", "done", "terminated", "truncated"))


def _full(like: Any, value: Any, dtype: str, *trailing: int) -> Any:
    if isinstance(like, np.ndarray):
        return np.full((*like.shape, *trailing), value, dtype)
    return like.new_full((*like.shape, *trailing), value, dtype=getattr(torch, dtype))


class MemberSampler(Sampler):
    """Chooses members, and leaves the choice of rows to them."""

    #: The shares are equal, and lie along a new first dimension.
    stacks: bool
    # What a drawer asks of any sampler.
    _beta = 0.0

    def least(self, members: Sequence[Member]) -> int:
        """A size that every member can draw."""
        return math.lcm(*[dataclasses.replace(each.options, batch_size=None).any_size() for each in members])

    def has_fixed_odds(self) -> bool:
        """Whether it chooses at random, with no regard to what the members hold."""
        return False

    def _terms(self) -> Any:
        """What batches that were drawn ahead depend on."""
        return self.state_dict()

    @abstractmethod
    def shares(self, members: Sequence[Member], size: int, seed: int) -> list[tuple[int, int]]:
        """The member and the number of rows for each part of a batch."""

    @abstractmethod
    def is_ready(self, members: Sequence[Member], size: int) -> bool:
        """Whether whichever shares it chose could be drawn."""

    @abstractmethod
    def check(self, members: Sequence[Member], size: int | None) -> None:
        """Refuses members, or a batch size, that it cannot make a batch of."""

    def sample(self, storage: Any, batch_size: int) -> NoReturn:
        raise NotImplementedError(f"A {type(self).__name__} draws only through its buffer: call rb.sample.")


class MixedBackend:
    """The part of ``Backend`` that draws and counts. ``index`` names a member, and a slot there."""

    layout: Layout | None = None
    is_untouched = False
    is_on_host = True
    #: A choice of members that could not be drawn. Choosing again would favour those that are seldom short.
    _unmet: tuple[int, dict[str, Any], list[tuple[int, int]]] | None = None

    def __init__(
        self,
        members: Sequence[Member],
        sampler: MemberSampler,
        options: Options,
        excluded: frozenset[KeyPath],
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        self.members, self._sampler, self.options = members, sampler, options
        self._excluded, self._collate_fn = excluded, collate_fn
        self.capacity = sum(member.buffer.storage.max_size for member in members)
        self.heterogeneous = collate_fn is None and any(member.heterogeneous for member in members)
        own = [member.options for member in members]
        _require_agreement(members)
        sampler.check(members, options.batch_size)
        # A batch has the same keys whichever members it comes from.
        self._marks = {"index", *(_NEUTRAL if any(each.priorities for each in own) else ())}
        self._marks |= {"index_generation" for each in own if each.generations}
        self._has_steps = any(each.n_step for each in own)
        padded = [each.slices for each in own if each.slices and (each.slices.pad or each.slices.batch_time)]
        self._masks = {each.mask_key for each in padded if each.mask_key}
        self._cuts = {each.slices.truncated_key for each in own if each.slices and each.slices.truncated_key}
        self._optional = _BOOKKEEPING | {each.priority_key for each in own if each.priority_key}
        self._optional |= {("staleness",) for each in own if each.selector}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported("A mixture of buffers has no slots of its own. Do that to one of its buffers.")

    def __len__(self) -> int:
        return sum(len(member.buffer) for member in self.members)

    def counts(self) -> Counts:
        rows, written, sampled, starved, *_ = zip(
            *(backend_under(member.buffer).counts() for member in self.members), strict=True
        )
        return Counts(sum(rows), sum(written), sum(sampled), any(starved))

    def stored(self) -> int:
        return sum(backend_under(member.buffer).stored() for member in self.members)

    def own_stats(self) -> dict[str, Any]:
        sums: Counter[str] = Counter(num_buffers=len(self.members))
        for member in self.members:
            sums.update(backend_under(member.buffer).own_stats())
        return dict(sums)

    def fields(self, every: bool) -> dict[KeyPath, str]:
        own = (backend_under(member.buffer).fields(every) for member in self.members)
        return {path: form for fields in own for path, form in fields.items()}

    def can_draw(self, size: int) -> bool:
        return self._sampler.is_ready(self.members, size)

    def takes_priorities(self) -> bool:
        return any(member.takes_priorities() for member in self.members)

    def flush(self) -> None:
        for member in self.members:
            member.buffer.flush()

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn:
        if layout is not None and layout.kind == "jagged" and self._sampler.stacks:
            raise Unsupported("An ensemble's batch has two dimensions, so it cannot be jagged. Use 'padded'.")
        shares = self._sampler.shares(self.members, size, seed)
        if self._unmet is not None and self._unmet[:2] == (size, self._sampler.state_dict()):
            shares = self._unmet[2]
        turns = itertools.count()
        with holding(LENT_SEEDS, lambda: hash((seed, next(turns))) % 2**63):
            try:
                blocks, self._unmet = self._draw_blocks(shares), None
            except NothingToSampleError:
                if self._sampler.has_fixed_odds() and not all(each.is_repeatable for each in self.members):
                    self._unmet = size, self._sampler.state_dict(), shares
                raise
        batch, info = self._join(blocks, len(shares), layout)
        if type(batch) is list and self.heterogeneous and info["index"].shape[1:] == (1,):
            batch = [line[0] for line in batch]  # A list that is as long as its index is cut up on delivery.
        if out is not None:
            copy_into(trim(out, length_of(batch, self.heterogeneous)), batch)
        return batch, info, None

    def _draw_blocks(self, shares: list[tuple[int, int]]) -> list[tuple[list[int], list[Part]]]:
        """The places in the batch that each draw fills, and its parts."""
        places: dict[int, list[int]] = {}
        for place, (number, _) in enumerate(shares):
            places.setdefault(number, []).append(place)
        # Rows that can be drawn only once come last, when the others are at hand.
        first: list[tuple[Member, list[int]]] = []
        last: list[tuple[Member, list[int]]] = []
        for number, own in places.items():
            (member := self.members[number]).refresh()
            is_one = len(own) == 1 or (self._collate_fn is None and member.pools())
            if is_one and len(own) > 1:
                member.options.units(shares[own[0]][1])
            draws = [(member, own)] if is_one else [(member, [place]) for place in own]
            (first if member.is_repeatable else last).extend(draws)
        for member, own in last[1:]:
            if not member.can_draw(size := shares[own[0]][1]):
                raise NothingToSampleError(f"Cannot draw {size} rows from {member.name} now. Pass wait=True.")
        blocks: list[tuple[list[int], list[Part]]] = []
        try:
            for member, own in first + last:
                blocks.append((own, member.draw(len(own) * shares[own[0]][1])))
        except BaseException:
            for own, parts in reversed(blocks):
                parts[0].member.keep(len(own) * shares[own[0]][1], parts)
            raise
        return sorted(blocks, key=lambda block: block[0][0])

    def _join(
        self, blocks: list[tuple[list[int], list[Part]]], shares: int, layout: Layout | None
    ) -> tuple[Any, Any]:
        parts = [part for _, own in blocks for part in own]
        has_steps = self._has_steps or any(_holds(part.rows, _STEPS) for part in parts)
        if has_steps or self._masks or self._cuts:
            for part in parts:
                self._complete(part, has_steps)
        joiner = self._joiner(parts)
        if self._sampler.stacks:
            joiner.groups, places = shares, [place for own, _ in blocks for place in own]
            joiner.order = None if places == sorted(places) else np.argsort(places).tolist()
            _require_equal(blocks)
        if self._collate_fn is not None:
            batch = self._collate_fn([self._rows(self._joiner(own), own, None) for _, own in blocks])
        else:
            batch = self._rows(joiner, parts, layout)
        joiner.excluded = frozenset()
        return self._marked(batch, self._joined_marks(joiner, parts))

    def stacked(self, members: list[Member], batches: list[Any]) -> Any:
        """What these members gave for one index, along a new first dimension."""
        if self._collate_fn is not None:
            return self._collate_fn(batches)
        parts = [
            Part(member, _with_first_dimension(rows), {})
            for member, rows in zip(members, batches, strict=True)
        ]
        return self._rows(self._joiner(parts), parts, None)

    def _joiner(self, parts: list[Part]) -> Joiner:
        owners, varied = (
            [part.member.name for part in parts],
            any(part.member.heterogeneous for part in parts),
        )
        return Joiner(owners, None, None, self._excluded, self._optional, varied)

    def _complete(self, part: Part, has_steps: bool) -> None:
        """A row that is no n-step transition spans one step, and one that is not padded is real."""
        rows, index = part.rows, part.marks["index"]
        if not isinstance(rows, (dict, TensorDictBase)):
            return
        if has_steps and not _holds(rows, _STEPS):
            top = entries(rows) if type(rows) is TensorDict else rows
            top[_STEPS] = _full(index, 1, "int64", 1)
        if not part.member.options.slices and isinstance(rows, TensorDictBase):
            for key in self._cuts:
                add_end_flags(rows, key, _full(index, False, "bool", 1))
        for key in self._masks:
            if isinstance(rows, TensorDictBase) and rows.get(key, None) is None:
                rows.set(key, _full(index, True, "bool"))
            elif isinstance(rows, dict) and part.member.options.own_keys:
                group = rows
                for name in key[:-1]:
                    group = group.setdefault(name, {})
                group.setdefault(key[-1], _full(index, True, "bool"))

    def _rows(self, joiner: Joiner, parts: list[Part], layout: Layout | None) -> Any:
        batches = [part.rows for part in parts]
        if layout is not None:
            return self._laid_out(joiner, parts, layout)
        try:
            return joiner(batches)
        except Misfit:
            if not joiner.lists_are_rows:
                raise
        return joiner.rows(batches)

    def _laid_out(self, joiner: Joiner, parts: list[Part], layout: Layout) -> Any:
        """Padding follows the longest row of all, so the rows go through one table together."""
        shape = parts[0].marks["index"].shape[1:]
        flat = Joiner(joiner.owners, excluded=joiner.excluded).rows([part.rows for part in parts])
        order = np.arange(len(flat) * math.prod(shape)).reshape(-1, *shape)
        order = Joiner(joiner.owners, joiner.groups, joiner.order)([order])
        rows = flat.reshape(-1) if shape else flat
        batch = Collator(self.options, heterogeneous=True)([rows], order.ravel(), layout, None, keep=False)
        return batch if order.ndim == 1 else reshape(batch, order.shape)

    def _joined_marks(self, joiner: Joiner, parts: list[Part]) -> dict[Any, Any]:
        marks = {}
        for key in self._marks.union(*[part.marks for part in parts]):
            own = [part.marks.get(key) for part in parts]
            if key in _NEUTRAL:
                fill = _NEUTRAL[key]
                own = [
                    _full(part.marks["index"], *fill) if each is None else each
                    for part, each in zip(parts, own, strict=True)
                ]
            if all(getattr(each, "ndim", 0) for each in own):
                marks[key] = joiner(own, (key,))
        ids = [_full(part.marks["index"], part.member.number, "int64") for part in parts]
        marks["index"] = {"index": marks["index"], "buffer_ids": joiner(ids)}
        return marks

    def _marked(self, batch: Any, marks: dict[Any, Any]) -> tuple[Any, Any]:
        """The batch with its marks, if it has a place for them; and the info."""
        index, own = marks["index"], {key: marks[key] for key in MARKS if key in marks}
        shape = index["index"].shape
        if type(batch) is dict and any(member.options.own_keys for member in self.members):
            batch.update(own, index=dict(index))
        if self.options.numpy:
            return batch, marks | {"index": _Index(index)}
        if type(batch) is TensorDict and batch_size_of(batch) == shape and self._collate_fn is None:
            entries(batch).update(own, index=make_like(batch, dict(index)))
        elif isinstance(batch, TensorDictBase) and batch.batch_size == shape:
            batch.update(
                own
                | {"index": make(dict(index), shape, device_of(batch) if type(batch) is TensorDict else None)}
            )
        info = make(own | {"index": make(index, shape)}, shape)
        for key in marks.keys() - own.keys():
            info.set(key, marks[key])
        return batch, info


class _Index(dict[str, Any]):
    """Slots and their members, as arrays. Like any index, it has the batch's shape."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self["index"].shape


def _with_first_dimension(rows: Any) -> Any:
    if type(rows) is list:
        return [rows]
    has_shape = lambda leaf: is_batch(leaf) or isinstance(leaf, (torch.Tensor, np.ndarray))  # noqa: E731
    return tree_map(lambda leaf: leaf[None] if has_shape(leaf) else leaf, rows, is_leaf=is_batch)


def _holds(rows: Any, key: str) -> bool:
    if type(rows) is TensorDict:
        return key in entries(rows)
    return isinstance(rows, (dict, TensorDictBase)) and key in rows.keys()  # noqa: SIM118


def _require_agreement(members: Sequence[Member]) -> None:
    def differ(what: str, values: dict[str, Any], way_out: str) -> None:
        if len(set(values.values())) > 1:
            found = ", ".join(f"{value} in {name}" for name, value in values.items())
            raise Unsupported(f"Buffers that differ in {what} make no one batch: it is {found}. {way_out}")

    options = {member.name: member.options for member in members}
    outputs = {name: "'numpy'" if each.numpy else "'torch'" for name, each in options.items()}
    differ("output", outputs, "Give them the same.")
    gammas = {name: each.n_step[1] for name, each in options.items() if each.n_step and each.n_step[0] > 1}
    differ("gamma", gammas, "A loss discounts all rows alike, so give them the same.")


def _require_equal(blocks: list[tuple[list[int], list[Part]]]) -> None:
    sizes = [sum([part.marks["index"].shape[0] for part in parts]) / len(places) for places, parts in blocks]
    for size, (_, parts) in zip(sizes, blocks, strict=True):
        if size != sizes[0]:
            raise ValueError(
                f"Cannot stack a batch of {sizes[0]:g} from {blocks[0][1][0].member.name} and one of "
                f"{size:g} from {parts[0].member.name}. All need the same output_layout, a sampler without "
                "replacement that has num_slices needs drop_last=True, and a transform must keep the rows."
            )
