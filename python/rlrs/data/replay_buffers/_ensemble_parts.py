"""An ensemble's storages, writers and samplers. The last also chooses among the members."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Unsupported
from rlrs.data.replay_buffers._engine import NothingToSampleError
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._mixed import MemberSampler
from rlrs.data.replay_buffers._routing import Routes, split_index
from rlrs.data.replay_buffers._storage import Storage
from rlrs.data.replay_buffers._transforms import Transform
from rlrs.data.replay_buffers.samplers import Sampler
from rlrs.data.replay_buffers.samplers._base import EngineSampler
from rlrs.data.replay_buffers.writers import Writer


def choose(index: Any, count: int) -> int | list[int]:
    """The member that an index names, or the members."""
    if index is Ellipsis or isinstance(index, slice):
        return list(range(count)[slice(None) if index is Ellipsis else index])
    plain = index.cpu() if isinstance(index, torch.Tensor) else index
    numbers = np.asarray(None if isinstance(index, Mapping) else plain)
    if numbers.dtype.kind not in "iu" or numbers.ndim > 1:
        raise TypeError(
            f"An ensemble's first index chooses members: an integer, integers or a slice; got {index!r}."
        )
    if not ((-count <= numbers) & (numbers < count)).all():
        raise IndexError(f"This ensemble has {count} members, but got the index {index!r}.")
    return (numbers.astype(np.int64) % count).tolist()


class _Listed:
    """One part of each member."""

    def __init__(self, parts: Sequence[Any], base: type) -> None:
        for part in parts:
            if not isinstance(part, base):
                raise TypeError(f"A {type(self).__name__} takes rlrs {base.__name__}s, but got {part!r}.")
        self._parts = tuple(parts)

    def _some(self, numbers: list[int]) -> Any:
        return type(self)(*(self._parts[at] for at in numbers))

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def __getitem__(self, index: Any) -> Any:
        chosen = choose(index, len(self))
        return self._parts[chosen] if isinstance(chosen, int) else self._some(chosen)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._parts))})"


class StorageEnsemble(_Listed, Storage):
    """The storages of an ensemble's members.

    Args:
        transforms: one for each storage, or None, for the member that is built on it.
    """

    def __init__(self, *storages: Storage, transforms: Sequence[Transform | None] | None = None) -> None:
        super().__init__(storages, Storage)
        if transforms is not None and len(transforms) != len(storages):
            raise TypeError(
                f"Got {len(transforms)} transforms for {len(storages)} storages. Give one for each."
            )
        self.transforms = tuple(transforms or [None] * len(storages))
        self.max_size = sum(storage.max_size for storage in storages)

    def _some(self, numbers: list[int]) -> StorageEnsemble:
        return StorageEnsemble(
            *(self[at] for at in numbers), transforms=[self.transforms[at] for at in numbers]
        )


class WriterEnsemble(_Listed, Writer):
    """The writers of an ensemble's members."""

    def __init__(self, *writers: Writer) -> None:
        super().__init__(writers, Writer)

    @property
    def tracks_generations(self) -> bool:
        return all(writer.tracks_generations for writer in self)

    def generations_of(self, index: Any) -> torch.Tensor:
        """Those of the rows that are now at an ensemble's ``index``, or -1 where there is none."""
        ids, slots = split_index(index)
        found = np.zeros(ids.size, np.int64)
        for writer, rows in Routes(self._parts, ids):
            found[rows] = writer.generations_of(slots.ravel()[rows])
        return torch.from_numpy(found).reshape(ids.shape)

    def add(self, data: Any) -> NoReturn:
        raise NotImplementedError(
            "A WriterEnsemble writes only through its buffer: call rb.add or rb.extend."
        )

    extend = add


class SamplerEnsemble(_Listed, MemberSampler):
    """The samplers of an ensemble's members, and how members are chosen.

    The keyword arguments are those of ``ReplayBufferEnsemble``, and may be set between draws.
    """

    stacks = True

    def __init__(
        self,
        *samplers: Sampler,
        p: Any = None,
        sample_from_all: bool = False,
        num_buffer_sampled: int | None = None,
    ) -> None:
        super().__init__(samplers, Sampler)
        self.sample_from_all = bool(sample_from_all)
        self.p, self.num_buffer_sampled = p, num_buffer_sampled

    @property
    def p(self) -> Any:
        """None, ``"sampleable"``, or a copy of the members' probabilities."""
        return torch.tensor(self._p) if isinstance(self._p, list) else self._p

    @p.setter
    def p(self, value: Any) -> None:
        if value is not None and self.sample_from_all:
            raise RuntimeError("sample_from_all draws once from every member, so it takes no p.")
        weights = [1.0] * len(self)
        if isinstance(value, str):
            if value != "sampleable":
                raise ValueError(f"p must be weights, None or 'sampleable', but got {value!r}.")
        elif value is not None:
            given = torch.as_tensor(value, dtype=torch.float64)
            weights = given.flatten().tolist()
            if given.shape != (len(self),) or not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
                raise ValueError(
                    f"p must be {len(self)} finite weights, none negative, not all zero, but got {value!r}."
                )
            value = [weight / sum(weights) for weight in weights]
        self._p, self._sums = value, list(itertools.accumulate(weights))

    @property
    def num_buffer_sampled(self) -> int:
        return len(self) if self.sample_from_all or self._count is None else self._count

    @num_buffer_sampled.setter
    def num_buffer_sampled(self, value: int | None) -> None:
        self._count = None if value is None else positive("num_buffer_sampled", value)

    def _some(self, numbers: list[int]) -> SamplerEnsemble:
        return SamplerEnsemble(*(self[at] for at in numbers), **self.arguments(numbers))

    def arguments(self, numbers: Sequence[int]) -> dict[str, Any]:
        """The keyword arguments that choose among these members as this does."""
        p = [self._p[at] for at in numbers] if isinstance(self._p, list) else self._p
        return {
            "p": p,
            "sample_from_all": self.sample_from_all,
            "num_buffer_sampled": self.num_buffer_sampled,
        }

    def state_dict(self) -> dict[str, Any]:
        return self.arguments(range(len(self)))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sample_from_all = state_dict["sample_from_all"]
        self.p, self.num_buffer_sampled = state_dict["p"], state_dict["num_buffer_sampled"]

    def _terms(self) -> Any:
        own = [sampler._terms() for sampler in self if isinstance(sampler, EngineSampler)]
        return self._p, self._count, self.sample_from_all, own

    def has_fixed_odds(self) -> bool:
        return self._p != "sampleable"

    def least(self, members: Sequence[Member]) -> int:
        return self.num_buffer_sampled * super().least(members)

    def _share(self, size: int) -> int:
        share, rest = divmod(size, count := self.num_buffer_sampled)
        if rest:
            raise ValueError(f"The batch size, {size}, must be a multiple of num_buffer_sampled, {count}.")
        return share

    def check(self, members: Sequence[Member], size: int | None) -> None:
        for member in members:
            if not member.is_exact:
                raise Unsupported(
                    f"An ensemble stacks batches of one size, but the slices of {member.name} may be short. "
                    "Give its sampler pad_output=True."
                )
            if size is not None:
                member.options.units(self._share(size))

    def is_ready(self, members: Sequence[Member], size: int) -> bool:
        share = self._share(size)
        needed = itertools.compress(members, self._p) if isinstance(self._p, list) else members
        return (any if self._p == "sampleable" else all)(member.can_draw(share) for member in needed)

    def shares(self, members: Sequence[Member], size: int, seed: int) -> list[tuple[int, int]]:
        share, sums = self._share(size), self._sums
        numbers: Sequence[int] = range(len(members))
        if self._p == "sampleable":
            rows = (max(len(each.buffer), 1) if each.can_draw(share) else 0 for each in members)
            if not (sums := list(itertools.accumulate(rows)))[-1]:
                raise NothingToSampleError(f"No member can give {share} rows. Write more, or pass wait=True.")
        if not self.sample_from_all:
            numbers = random.Random(seed).choices(numbers, cum_weights=sums, k=self.num_buffer_sampled)
        return [(number, share) for number in numbers]
