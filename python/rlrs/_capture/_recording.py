"""A recorded call: whether it stands for a new one, and replaying it."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch
from torch import Tensor

from rlrs import _core, _torch
from rlrs._capture import _arguments
from rlrs._capture._cuda import GraphRunner
from rlrs._capture._gradients import Gradients
from rlrs._capture._native import NativeRunner
from rlrs._capture._observation import Behaviour, Observation, Origin, modes
from rlrs._capture._trace import Buffer, Op, Ref, Rerun, Stale, Trace, Unreplayable, contiguous_strides

_increment_version = torch.autograd.graph.increment_version
# One replay in this many is timed.
_TIMED = 64


class Recording:
    def __init__(self, observation: Observation, behaviour: Behaviour) -> None:
        self.observation, self.behaviour = observation, behaviour
        #: The number of the function's call from which the next one is recorded again, and compared.
        self.due = 0
        self.replays = self.timed_replays = 0
        self.seconds = 0.0
        self.runner: Any = None
        #: NumPy's arrays can stand for the tensors of the arguments and of the result.
        self.takes_arrays = False
        self._context = threading.get_ident(), modes()
        devices = {buffer.device for buffer in behaviour.trace.buffers} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise Unreplayable(f"its tensors are on {' and '.join(sorted(map(str, devices)))}")
        self._is_on_gpu = bool(devices)

        held, origins = observation.held, [origin for _, origin in behaviour.inputs]
        count = sum(kind == "argument" for kind, _ in origins)
        self._count = count
        self._rest = [held[key] if kind == "held" else None for kind, key in origins[count:]]
        self._rest += [None] * len(behaviour.results)
        self._grads_read = [(place, origin) for place, origin in enumerate(origins) if origin[0] == "grad"]
        self._argument_grads = [(place, had) for place, had in behaviour.had_grads if place < count]
        self._broken = observation.guards.broken
        self._first_grad_changed = _core.Guards(
            [
                ("present", self._rest[place - count], "grad", [])
                if had
                else ("attribute", self._rest[place - count], "grad", [None])
                for place, had in behaviour.had_grads
                if origins[place][0] == "held"
            ]
        ).first_broken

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
        behaviour = self.behaviour
        trace, results = (
            Trace(list(behaviour.trace.ops), list(behaviour.trace.buffers)),
            list(behaviour.results),
        )
        for index, ref in enumerate(results if copies else ()):
            results[index] = copy = Ref(
                len(trace.buffers), ref.dtype, 0, ref.shape, contiguous_strides(ref.shape)
            )
            trace.add_buffer(Buffer(ref.dtype, trace.buffers[ref.buffer].device, copy.end))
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
            self.runner = GraphRunner(trace, inputs, results, held)
        else:
            self.runner = NativeRunner(trace, inputs, results, self._count, set(offered))
        brought = [(offered[place], place) for place in sorted(self.runner.brought)]
        self._gradients = Gradients(brought, self.runner.program.make) if brought else None
        self._other_grads = [pair for pair in behaviour.grads if pair not in brought]
        returned = behaviour.returned
        self.takes_arrays = (
            copies
            and self.runner.takes_arrays
            and not (
                self._argument_grads
                or self._grads_read
                or behaviour.edits
                or behaviour.grads
                or behaviour.twins
            )
            and type(returned) is _arguments.Built
            and all(type(place) is int for place in returned.parts.values())
        )

    def suits_thread(self) -> bool:
        """Whether this is the thread that it was recorded in, in the same modes."""
        return self._context == (threading.get_ident(), modes()) and not _torch.is_observed()

    def replay(self, tensors: list[Any], containers: list[Any]) -> Any:
        """Raises ``Stale`` or ``Rerun`` if the function has to run itself."""
        behaviour, values = self.behaviour, self.values(tensors)
        start = None if self.replays % _TIMED != 1 else time.perf_counter()
        grads = (
            self._other_grads
            if self._gradients is None
            else self._other_grads + self._gradients.provide(values)
        )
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
            self.timed_replays += 1
            self.seconds += time.perf_counter() - start
        return result
