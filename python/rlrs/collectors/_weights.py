"""A policy's weights in shared memory, which a learner publishes and actors take whole."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs.envs._frames import path
from rlrs.envs._shared_memory import Block, Layout

__all__: list[str] = []

# A block's lock keeps out other processes, and this one keeps out other threads.
_THREADS = threading.Lock()
_VERSION = ("version",)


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
    """Room for the weights of ``policy``. A pickled copy, or a forked one, is a view of the same memory."""

    def __init__(self, policy: nn.Module) -> None:
        weights = weights_of(policy)
        for name, value in weights.items():
            if nn.parameter.is_lazy(value):
                raise ValueError(f"The policy's {name} is not initialized. Call the policy once on a reset.")
        self._kinds = {name: (value.shape, value.dtype) for name, value in weights.items()}
        fields: Any = {name: ((value.nbytes,), np.dtype(np.uint8)) for name, value in weights.items()}
        self._layout = Layout({_VERSION: ((), np.dtype(np.int64)), **fields})
        self._block = Block.shared(self._layout.size)
        self._map()

    def _map(self) -> None:
        arrays = self._layout.view(self._block.lease())
        # The version counts the updates. It is negative during one, and stays so if Ctrl-C interrupts it.
        self._version, self._taken = arrays.pop(_VERSION), 0
        self._tensors = {
            name: torch.from_numpy(arrays[name]).view(dtype).view(shape)
            for name, (shape, dtype) in self._kinds.items()
            if shape.numel()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_kinds", "_layout", "_block")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()

    @torch.no_grad()
    def publish(self, source: Any) -> None:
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
        with _THREADS, self._block.locked():
            version = abs(int(self._version)) + 1
            self._version[...] = -version
            for name, shared in self._tensors.items():
                shared.copy_(weights[name])
            self._version[...] = version

    def take(self, policy: nn.Module) -> None:
        """Copy the weights into ``policy``, if there are new ones."""
        if self._version == self._taken:
            return
        weights = weights_of(policy)
        with torch.no_grad(), _THREADS, self._block.locked(exclusive=False):
            if self._version > 0:
                for name, shared in self._tensors.items():
                    weights[name].copy_(shared)
                self._taken = int(self._version)
