"""A recorded call: whether it stands for a new one, and replaying it."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlrs import _core, _torch
from rlrs._capture import _arguments
from rlrs._capture._cuda import GraphRunner
from rlrs._capture._native import NativeRunner
from rlrs._capture._observation import Behaviour, Observation, Origin, modes
from rlrs._capture._trace import Op, Rerun, Stale, Trace, Unreplayable
from rlrs._torch import storage_holders, storage_key, tensor_holders

_increment_version = torch.autograd.graph.increment_version
# One replay in this many is timed.
_TIMED = 64


class _Kept:
    __slots__ = ("address", "key", "owner", "place", "storage", "tensor")

    def __init__(self, owner: int, place: int, tensor: Tensor) -> None:
        self.owner, self.place = owner, place
        self.keep(tensor)

    def keep(self, tensor: Tensor) -> None:
        self.tensor, self.storage, self.key = tensor, tensor.untyped_storage(), storage_key(tensor)
        self.address = self.storage.data_ptr()

    def holders(self) -> tuple[int, int, int, bool]:
        """Other processes do not count as holders, but the memory moves when it is shared with them."""
        counts = sys.getrefcount(self.tensor), tensor_holders(self.tensor), storage_holders(self.key)
        return *counts, self.storage.data_ptr() == self.address


@functools.cache
def _usual_holders() -> tuple[Any, Any]:
    """Those of a tensor that is only kept, and of one that is a gradient too. They vary by version."""
    with torch.inference_mode(False):
        kept, owner = _Kept(0, 0, torch.zeros(1, device="cpu")), torch.zeros(1, device="cpu")
        alone = kept.holders()
        owner.grad = kept.tensor
        return alone, kept.holders()


class _Gradients:
    """The gradients of one recording that its replays may write in place.

    Each eager call makes new tensors, and whoever kept an old one finds it unchanged. Making and freeing them
    costs a tenth of a small update, so a replay writes into its last ones if nothing else refers to them.

    Args:
        places: For each, the places of its owner and of itself among a replay's values.
        make: Gives a new tensor for a place.
    """

    def __init__(self, places: list[tuple[int, int]], make: Callable[[int], Tensor]) -> None:
        self._kept, self._make = [_Kept(owner, place, make(place)) for owner, place in places], make
        self._alone, self._attached = _usual_holders()

    def provide(self, values: list[Any]) -> list[tuple[int, int]]:
        """Puts a tensor for each gradient into ``values``. Returns the places of those not attached yet."""
        loose = []
        for kept in self._kept:
            holders = kept.holders()
            if holders != self._attached or values[kept.owner].grad is not kept.tensor:
                loose.append((kept.owner, kept.place))
                if holders != self._alone:
                    kept.keep(self._make(kept.place))
            values[kept.place] = kept.tensor
        return loose


def _counted(names: dict[str, int]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in names.items()) or "none"


class Recording:
    def __init__(self, observation: Observation, behaviour: Behaviour) -> None:
        self.observation, self.behaviour = observation, behaviour
        #: The number of the function's call from which the next one is recorded again, and compared.
        self.due = 0
        self.replays = self._timed = 0
        self._seconds = 0.0
        self.runner: Any = None
        #: NumPy's arrays can stand for the tensors of the arguments and of the result.
        self.takes_arrays = False
        self._context = threading.get_ident(), modes()
        devices = {buffer.device for buffer in behaviour.trace.buffers} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise Unreplayable(f"its tensors are on {' and '.join(sorted(map(str, devices)))}")
        self._is_on_gpu = bool(devices)

        held, origins = observation.held, [origin for _, origin in behaviour.inputs]
        self._count = count = sum(kind == "argument" for kind, _ in origins)
        self._rest = [held[key] if kind == "held" else None for kind, key in origins[count:]]
        self._rest += [None] * len(behaviour.results)
        self._grads_read = [(place, origin) for place, origin in enumerate(origins) if origin[0] == "grad"]
        self._argument_grads = [(place, had) for place, had in behaviour.had_grads if place < count]
        self._broken = observation.guards.broken
        owners = [(self._rest[i - count], had) for i, had in behaviour.had_grads if origins[i][0] == "held"]
        guards: Any = [("present", owner, "grad", []) for owner, had in owners if had]
        guards += [("attribute", owner, "grad", [None]) for owner, had in owners if not had]
        self._first_grad_changed = _core.Guards(guards).first_broken

    def _find(self, origin: Origin, tensors: list[Tensor]) -> Any:
        kind, key = origin
        if kind == "grad":
            return self._find(key, tensors).grad
        return tensors[key] if kind == "argument" else self.observation.held[key]

    def obstacle(self, tensors: list[Tensor]) -> Any:
        """What is no longer as it was when the call was recorded; None if all is."""
        if (broken := self._broken()) is not None:
            return broken
        if self._first_grad_changed() is not None:
            return "which parameters have a gradient"
        for place, had in self._argument_grads:
            if (tensors[place].grad is not None) != had:
                return "which arguments have a gradient"
        for first, *others in self.behaviour.twins:
            if any(self._find(other, tensors) is not self._find(first, tensors) for other in others):
                return "which of its tensors are one and the same"
        return None

    def values(self, tensors: list[Any]) -> list[Any]:
        values = tensors + self._rest
        for place, origin in self._grads_read:
            values[place] = self._find(origin, tensors)
        return values

    def prepare(self, copies: bool) -> None:
        """Plans the replay, with contiguous ``copies`` of the results if asked. Raises ``Unreplayable``."""
        behaviour, results = self.behaviour, list(self.behaviour.results)
        trace = Trace(list(behaviour.trace.ops), list(behaviour.trace.buffers))
        for index, ref in enumerate(results if copies else ()):
            results[index] = copy = trace.new(ref.shape, ref.dtype, trace.buffers[ref.buffer].device)
            options = {"memory_format": torch.contiguous_format}
            trace.ops.append(Op(torch.ops.aten.clone.default, [ref], options, [copy], [], "its result"))
        # A gradient that a replay reads before it replaces it cannot be overwritten.
        read = {origin for _, (_, origin) in self._grads_read}
        offered = {
            place: owner
            for owner, place in behaviour.grads
            if place is not None and place >= len(behaviour.inputs) and behaviour.inputs[owner][1] not in read
        }
        inputs = {buffer: self.observation.addresses[buffer] for buffer, _ in behaviour.inputs}
        if self._is_on_gpu:
            held = {place for place, (_, (kind, _)) in enumerate(behaviour.inputs) if kind == "held"}
            self.runner = GraphRunner(trace, inputs, results, held, set(offered))
        else:
            self.runner = NativeRunner(trace, inputs, results, self._count, set(offered))
        brought = [(offered[place], place) for place in sorted(self.runner.brought)]
        self._gradients = _Gradients(brought, self.runner.make) if brought else None
        self._other_grads = [pair for pair in behaviour.grads if pair not in brought]
        returned = behaviour.returned
        is_flat = type(returned) is _arguments.Built and all(type(x) is int for x in returned.parts.values())
        has_grads = self._argument_grads or self._grads_read or behaviour.grads
        needs_tensors = has_grads or behaviour.edits or behaviour.twins
        self.takes_arrays = copies and self.runner.takes_arrays and is_flat and not needs_tensors

    def suits_thread(self) -> bool:
        """Whether this is the thread that it was recorded in, in the same modes."""
        return self._context == (threading.get_ident(), modes()) and not _torch.is_observed()

    def replay(self, tensors: list[Any], containers: list[Any]) -> Any:
        """Raises ``Stale`` or ``Rerun`` if the function has to run itself."""
        behaviour, values = self.behaviour, self.values(tensors)
        start = None if self.replays % _TIMED != 1 else time.perf_counter()
        grads = self._other_grads
        if self._gradients is not None:
            grads = grads + self._gradients.provide(values)
        try:
            self.runner.run(values, start is not None)
        except (Stale, Rerun, Unreplayable):
            raise
        except BaseException:
            _increment_version([values[place] for place in behaviour.changed])
            raise
        if behaviour.changed:
            _increment_version([values[place] for place in behaviour.changed])
        for owner, place in grads:
            values[owner].grad = None if place is None else values[place]
        if behaviour.edits:
            _arguments.apply(behaviour.edits, values, containers)
        result = _arguments.build(behaviour.returned, values, containers)
        self.replays += 1
        if start is not None:
            self._timed += 1
            self._seconds += time.perf_counter() - start
        return result

    def describe(self) -> str:
        """Its part of a report."""
        runner, timed = self.runner, self._timed
        head = f"{len(self.behaviour.trace.ops):,} operations, {len(self.observation.guards):,} guards"
        if runner is None:
            return f"{head}, not replayed yet"
        lines = [f"{head}, {self.replays:,} replays; {runner.summary()}"]
        lines.append(f"in torch: {_counted(runner.in_torch)}")
        if runner.in_python:
            lines.append(f"in Python: {_counted(runner.in_python)}")
        if timed:
            parts = runner.seconds()
            parts["tensors in and out"] = self._seconds - sum(parts.values())
            times = ", ".join(f"{name} {1e6 * seconds / timed:,.1f}" for name, seconds in parts.most_common())
            lines.append(f"{1e6 * self._seconds / timed:,.1f} µs a replay: {times}")
        return "\n    ".join(lines)
