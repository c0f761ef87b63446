"""A policy's weights in shared memory, which a learner publishes and actors take whole."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs.envs._frames import path
from rlrs.envs._shared_memory import Block, Layout

# A slot's lock keeps out other processes, and this one keeps out other threads.
_THREADS = threading.Lock()
_HEADER = 64
# Each slot starts with the version of its weights.
_VERSION = 64


def weights_of(source: Any) -> dict[str, Tensor]:
    """The tensors of a module's state, of a TensorDict or of a state dict, by dotted name."""
    if isinstance(source, TensorDictBase):
        source = {".".join(path(key)): value for key, value in source.items(True, True)}
    elif isinstance(source, nn.Module):
        source = source.state_dict(keep_vars=True)
    elif not isinstance(source, Mapping):
        raise TypeError(f"Expected a module, a TensorDict or a state dict, but got {type(source).__name__}.")
    # torch.compile wraps a module, and its names with it.
    return {
        name.replace("_orig_mod.", ""): value for name, value in source.items() if isinstance(value, Tensor)
    }


class SharedWeights:
    """Room for the weights of ``policy``, for this process and for ``workers`` others that get it pickled.

    An update is written into a slot that nobody reads, and then named the newest. There is a slot for each
    worker to be stuck in and two more, so the learner never waits. A slot takes memory once it is written.
    """

    def __init__(self, policy: nn.Module, workers: int = 0) -> None:
        weights = weights_of(policy)
        for name, value in weights.items():
            if nn.parameter.is_lazy(value):
                raise ValueError(f"The policy's {name} is not initialized. Call the policy once on a reset.")
        self._kinds = {name: (value.shape, value.dtype) for name, value in weights.items()}
        fields: Any = {name: ((value.nbytes,), np.dtype(np.uint8)) for name, value in weights.items()}
        self._layout, self._slots = Layout(fields), workers + 2
        size = _HEADER + self._slots * (_VERSION + self._layout.size)
        self._block = Block.shared(size) if workers else Block(size)
        self._map()

    def _map(self) -> None:
        self._memory = self._block.lease()
        # The number of updates times the number of slots, plus the slot of the last. That slot is whole.
        self._newest, self._taken = self._memory[:8].view(np.int64)[0, ...], 0
        self._taken_version = 0
        self._views: dict[int, dict[str, Tensor]] = {}

    def _slot(self, slot: int) -> np.ndarray:
        return self._memory[_HEADER + slot * (_VERSION + self._layout.size) :]

    def _version(self, slot: int) -> np.ndarray:
        return self._slot(slot)[:8].view(np.int64)[0, ...]

    def _tensors(self, slot: int) -> dict[str, Tensor]:
        if slot not in self._views:
            arrays = self._layout.view(self._slot(slot)[_VERSION:])
            self._views[slot] = {
                name: torch.from_numpy(arrays[name]).view(dtype).view(shape)
                for name, (shape, dtype) in self._kinds.items()
                if shape.numel()
            }
        return self._views[slot]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_kinds", "_layout", "_slots", "_block")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()

    def _lock(self, slot: int, how: int) -> bool:
        try:
            if self._block.descriptor >= 0:
                fcntl.lockf(self._block.descriptor, how, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextlib.contextmanager
    def _trying(self, slot: int, how: int) -> Iterator[bool]:
        """Whether the slot is locked for this block. The kernel releases the lock of a process that dies."""
        try:
            yield self._lock(slot, how | fcntl.LOCK_NB)
        finally:
            self._lock(slot, fcntl.LOCK_UN)

    @torch.no_grad()
    def publish(self, source: Any, version: int = 0) -> None:
        """Replace the weights, in one step as far as any reader can tell. Wrong ones change nothing."""
        weights = weights_of(source)
        for name, (shape, _) in self._kinds.items():
            if name not in weights or weights[name].shape != shape:
                got = f"shape {list(weights[name].shape)}" if name in weights else f"only {list(weights)}"
                raise ValueError(
                    f"The policy has {name} of shape {list(shape)}, but the new weights have {got}."
                )
        if isinstance(source, nn.Module) and len(weights) > len(self._kinds):
            raise ValueError(f"The policy has no place for {sorted(weights.keys() - self._kinds.keys())}.")
        with _THREADS:
            updates, newest = divmod(int(self._newest), self._slots)
            for slot in itertools.cycle(slot for slot in range(self._slots) if slot != newest):
                with self._trying(slot, fcntl.LOCK_EX) as held:
                    if held:
                        for name, shared in self._tensors(slot).items():
                            shared.copy_(weights[name])
                        self._version(slot)[...] = version
                        break
            self._newest[...] = (updates + 1) * self._slots + slot

    def relabel(self, version: int) -> None:
        """Give the newest weights another version."""
        with _THREADS:
            self._version(int(self._newest) % self._slots)[...] = version

    def take_version(self, policy: nn.Module) -> int:
        """``take``, and the version of the weights that ``policy`` then has."""
        self.take(policy)
        version = int(self._version(self._taken % self._slots))
        # A slot is written again only after another has been named the newest.
        if self._newest == self._taken:
            self._taken_version = version
        return self._taken_version

    def take(self, policy: nn.Module) -> None:
        """Copy the weights into ``policy``, if there are new ones."""
        while (seen := int(self._newest)) != self._taken:
            slot = seen % self._slots
            with torch.no_grad(), _THREADS, self._trying(slot, fcntl.LOCK_SH) as held:
                if held and self._newest == seen:
                    weights = weights_of(policy)
                    for name, shared in self._tensors(slot).items():
                        weights[name].copy_(shared)
                    self._taken, self._taken_version = seen, int(self._version(slot))
                    return
