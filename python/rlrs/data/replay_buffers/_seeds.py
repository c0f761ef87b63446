"""One seed for each call, from torch's generators, and never the same in two processes."""

from __future__ import annotations

import os
import threading
import weakref
from multiprocessing import reduction
from typing import Any

import torch

from rlrs.data.replay_buffers._context import LENT_SEEDS
from rlrs.data.replay_buffers._sharing import is_starting_process

_live: weakref.WeakSet[Seeds] = weakref.WeakSet()


class _Scratch(threading.local):
    """A tensor to draw into. Reading it through a memoryview is quicker than ``item``."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.number = memoryview(self.tensor.numpy())  # type: ignore[arg-type]


_scratch = _Scratch()


class Seeds:
    """A child process inherits the generator's state, so it also gets a salt.

    The salt comes from the child's place in the family tree, not its process id, so a seeded run repeats.
    """

    def __init__(self, generator: torch.Generator | None, salt: int | None = None) -> None:
        self.generator = generator
        self._salt: int = _process._salt if salt is None else salt
        self._children = 0
        #: Seeds that were taken for batches that nobody got. They come first, from the end.
        self.unused: list[int] = []
        _live.add(self)

    def use(self, generator: torch.Generator | None) -> None:
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, but got {generator!r}.")
        self.generator, self.unused = generator, []

    def next(self) -> int:
        if (lent := LENT_SEEDS.get()) is not None:
            return lent()
        if self.unused:
            return self.unused.pop()
        generator = self.generator
        if generator is None:
            _scratch.tensor.random_()
        elif generator.device.type == "cpu":
            _scratch.tensor.random_(generator=generator)
        else:
            _scratch.tensor.copy_(_scratch.tensor.to(generator.device).random_(generator=generator))
        return _scratch.number[0] ^ self._salt

    def _child_salt(self) -> int:
        return hash((self._salt, self._children)) % 2**63

    def _reduce(self, salt: int) -> tuple[Any, ...]:
        if self.generator is None:
            return _restore, (None, salt)
        return _restore, ((str(self.generator.device), self.generator.get_state().numpy().tobytes()), salt)

    def share(self) -> tuple[Any, ...]:
        self._children += 1
        return self._reduce(self._child_salt())

    def __reduce__(self) -> tuple[Any, ...]:
        return self.share() if is_starting_process() else (*self._reduce(self._salt), {"unused": self.unused})


# The salt that a buffer built in this process starts with.
_process = Seeds(None, 0)


def _restore(state: tuple[str, bytes] | None, salt: int) -> Seeds:
    if state is None:
        return Seeds(None, salt)
    generator = torch.Generator(state[0])
    generator.set_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))
    return Seeds(generator, salt)


def _before_fork() -> None:
    for seeds in list(_live):
        seeds._children += 1


def _in_child() -> None:
    for seeds in list(_live):
        seeds._salt, seeds._children, seeds.unused = seeds._child_salt(), 0, []


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
reduction.register(Seeds, Seeds.share)
