"""Replaying on the CPU: the extension runs the tape, and torch what the tape cannot do."""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlrs import _core, _torch
from rlrs._capture import _trace
from rlrs._capture._lowering import Lowering
from rlrs._capture._trace import CaptureError, Op, PythonCall, Ref, Rerun, Stale, Trace, Unreplayable, flat

_NOTHING: list[Any] = []
_MISMATCH = -1


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def overlapping(trace: Trace, addresses: dict[int, int], written: set[int]) -> dict[int, tuple[int, int]]:
    """For each input: the first that shares its memory, if any of those is written, and the bytes between."""
    buffers, homes = trace.buffers, {buffer: (buffer, 0) for buffer in addresses}
    clusters: list[list[int]] = []
    end = 0
    for buffer in sorted((each for each in addresses if buffers[each].size), key=addresses.__getitem__):
        if addresses[buffer] >= end:
            clusters.append([])
        clusters[-1].append(buffer)
        end = max(end, addresses[buffer] + buffers[buffer].size * buffers[buffer].dtype.itemsize)
    for cluster in filter(written.intersection, clusters):
        homes |= {buffer: (cluster[0], addresses[buffer] - addresses[cluster[0]]) for buffer in cluster}
    if any(start % buffers[buffer].dtype.itemsize for buffer, (_, start) in homes.items()):
        raise Unreplayable("it writes memory that tensors of different dtypes share")
    return homes


def _filler(tensor: Tensor, method: str, generator: Any, *arguments: Any) -> Callable[[], Any]:
    options = {} if generator is None else {"generator": generator}
    if method == "randperm":
        return functools.partial(torch.randperm, *arguments, out=tensor, **options)
    return functools.partial(getattr(tensor, method), *arguments, **options)


class NativeRunner:
    """Fills in a replay's values: the tensors of the ``inputs``, and then those of the ``results``.

    It adds values of its own after those: constants, random numbers, and whatever torch is given or returns.

    Args:
        trace: It gains buffers.
        inputs: Their buffers in order, with their addresses when the call was recorded.
        results: The views that outlive a replay.
        checked: The number of inputs, at the start, whose layout the caller has checked already.
        offered: The places of results whose tensors the caller can bring. It must bring those of ``brought``.
    """

    def __init__(
        self, trace: Trace, inputs: dict[int, int], results: list[Ref], checked: int, offered: set[int]
    ) -> None:
        self._lowering = lowering = Lowering(trace)
        self._buffers, self._inputs = trace.buffers, inputs
        self._homes = overlapping(trace, inputs, trace.written())
        numbered = enumerate(lowering.instructions)
        self._calls = {number: each.arguments[0] for number, each in numbered if each.kind == "call"}
        # The view that each value is, and for a buffer the place of the value that owns its memory.
        self._slots: list[Any] = [*(trace.buffers[buffer].input for buffer in inputs), *results]
        self._owners = {buffer: place for place, buffer in enumerate(inputs)}
        self.extras: list[Any] = []
        self.draws: list[Callable[[], Any]] = []
        used = {self._home(buffer)[0] for buffer in trace.used()}
        roles = {
            buffer: "shared" if place >= checked or self._homes[buffer][0] in used else "temporary"
            for place, buffer in enumerate(inputs)
        }
        for buffer, tensor in lowering.constants.items():
            self._own(Ref.of(buffer, tensor), tensor)
            roles[buffer] = "shared"
        for ref, method, arguments in lowering.draws:
            with torch.inference_mode(False):
                tensor = torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device="cpu")
            self._own(ref, tensor)
            self.draws.append(_filler(tensor, method, *arguments))
            roles[ref.buffer] = "shared"
        self._place_results(results, trace)
        # Their memory may still be in use until they are written, so writing them is an effect.
        self.brought = {i for i in offered if self._is_owner(i) and self._slots[i].buffer not in self._made}
        roles = {ref.buffer: "result" for ref in results} | roles
        roles |= {self._slots[place].buffer: "shared" for place in self.brought}

        tape, self._first_effect = self._tape(roles)
        sizes = [buffer.size * buffer.dtype.itemsize for buffer in self._buffers]
        for buffer, (home, start) in self._homes.items():
            sizes[home] = max(sizes[home], start + sizes[buffer])
        spare = len(sizes)  # The buffer of the values that are views of others.
        slots: list[Any] = []
        for place, ref in enumerate(self._slots):
            owner = self._home(ref.buffer) if self._is_owner(place) else (spare, 0)
            slots.append((*owner, _dtype_name(ref.dtype), ref.shape, ref.strides))
        described = [(size, roles.get(buffer, "temporary")) for buffer, size in enumerate([*sizes, 0])]
        self.program = _core.Program(tape, described, slots)
        self._plan_steps(len(inputs) + len(results))
        del lowering.trace

    def _home(self, buffer: int) -> tuple[int, int]:
        return self._homes.get(buffer, (buffer, 0))

    def _is_owner(self, place: int) -> bool:
        return self._owners.get(self._slots[place].buffer) == place

    def _own(self, ref: Ref, value: Any = None) -> None:
        self._owners[ref.buffer] = len(self._slots)
        self._slots.append(ref)
        self.extras.append(value)

    def _covers(self, ref: Ref) -> bool:
        return ref.offset == 0 and ref.end == self._buffers[ref.buffer].size

    def _place_results(self, results: list[Ref], trace: Trace) -> None:
        """Gives an owner to each buffer that is a result or that torch touches."""
        first, made = len(self._inputs), {}
        for op in self._calls.values():
            given = {ref.buffer for ref in op.inputs()}
            for ref in op.results:
                if ref is not None and ref.buffer not in given and ref.buffer not in self._owners:
                    if ref.buffer in made or not self._covers(ref):
                        raise Unreplayable(f"{op.name} returns a part of a larger tensor, at {op.where}")
                    made[ref.buffer] = ref
        self._made = set(made)
        for place, ref in enumerate(results, first):
            if ref.buffer not in self._owners and self._covers(ref) and made.get(ref.buffer, ref) == ref:
                self._owners[ref.buffer] = place
        for ref in (*made.values(), *results, *(ref for op in self._calls.values() for ref in op.inputs())):
            if ref.buffer not in self._owners:
                self._own(ref if self._covers(ref) else trace.whole(ref.buffer))
        numbered = enumerate(results, first)
        self._views = [(i, self._owners[ref.buffer], ref) for i, ref in numbered if not self._is_owner(i)]

    def _view(self, ref: Ref) -> Any:
        home, start = self._home(self._lowering.renamed.get(ref.buffer, ref.buffer))
        return home, _dtype_name(ref.dtype), ref.offset + start // ref.dtype.itemsize, ref.shape, ref.strides

    def _tape(self, roles: dict[int, str]) -> tuple[_core.Tape, float]:
        """The tape, and the first of its instructions whose effect outlives a replay."""
        tape, effects = _core.Tape(), []
        functions: dict[Any, int] = {}
        for number, (kind, arguments, _) in enumerate(self._lowering.instructions):
            if kind == "call":
                op: Op = arguments[0]
                written = [*op.written, *(ref for ref in op.results if ref and ref.buffer in self._made)]
                reads, writes = ([self._view(ref)[0] for ref in refs] for refs in (op.inputs(), written))
                is_known = op.aten is not None
                pure = op.aten is not None and not (op.written or op.aten.is_random)
                key = repr((op.func, op.mapped(lambda ref: ref[1:]))) if pure and op.inputs() else number
                tape.call(functions.setdefault(key, len(functions)), reads, writes, pure)
            else:
                views = _trace.with_refs(list(arguments), self._view)
                getattr(tape, kind)(*views)
                is_known, writes = True, [] if kind == "check" else [views[kind in ("map", "reduce")][0]]
            if not is_known or any(roles.get(buffer) == "shared" for buffer in writes):
                effects.append(number)
        return tape, min(effects, default=math.inf)

    def _plan_steps(self, kept: int) -> None:
        """Each step is a call or None, and the values that are no longer needed after it."""
        homes = self.program.homes()
        self._steps: list[tuple[Any, list[int]]] = []
        last_use = {}
        for step, (instruction, places) in enumerate(self.program.steps()):
            call = None if instruction is None else _Call(instruction, self._calls[instruction], self, homes)
            self._steps.append((call, []))
            last_use.update(dict.fromkeys([*places, *(call.places if call else ())], step))
        needed = {owner for _, owner, _ in self._views}
        for place, step in last_use.items():
            if place >= kept and place not in needed:
                self._steps[step][1].append(place)
        # Results that nothing writes, such as those of ``torch.empty``.
        untouched = {*range(len(self._inputs), kept), *needed} - last_use.keys()
        self._blank = [place for place in untouched if place >= len(self._inputs) and self._is_owner(place)]
        self._is_one_run = len(self._steps) == 1 and self._steps[0][0] is None
        is_pure = self._first_effect == math.inf
        #: One run of the program is a whole replay, which changes no input.
        self.takes_arrays = self._is_one_run and is_pure and not (self._views or self._blank)
        calls = [call.op for call, _ in self._steps if call is not None]
        self.in_python = collections.Counter(op.name for op in calls if op.is_python)
        self.in_torch = collections.Counter(op.name for op in calls) - self.in_python
        self._seconds: Any = collections.Counter()

    def run(self, values: list[Any], timed: bool) -> None:
        values += self.extras
        run, threads = self.program.run, torch.get_num_threads()
        if self._is_one_run:
            if (outcome := run(0, values, self.draws, threads, timed, False)) is not None:
                self._fail(0, outcome)
        else:
            for step, (call, done) in enumerate(self._steps):
                if call is None or not step:
                    outcome = run(step, values, _NOTHING if step else self.draws, threads, timed, False)
                    if outcome is not None:
                        self._fail(step, outcome)
                if call is not None:
                    self._call(call, values, timed)
                for place in done:
                    values[place] = None
        for place in self._blank:
            values[place] = self.program.make(place)
        for place, owner, ref in self._views:
            values[place] = ref.within(values[owner].detach())

    def _call(self, call: _Call, values: list[Any], timed: bool) -> None:
        start = time.perf_counter() if timed else 0.0
        try:
            call(values)
        except Exception:
            if call.instruction < self._first_effect:
                raise Rerun from None
            raise
        if timed:
            self._seconds[call.op.name] += time.perf_counter() - start

    def _fail(self, step: int, outcome: int) -> None:
        if outcome == _MISMATCH:
            if not step:
                raise Stale
            raise CaptureError("A tensor was given other memory or another shape in the middle of a replay.")
        if outcome < self._first_effect:
            raise Rerun
        error, message = self._lowering.instructions[outcome].failure  # type: ignore[misc]
        raise error(f"{message}, at {self._lowering.sources[outcome].where}.")

    def make(self, place: int) -> Tensor:
        return self.program.make(place)

    def summary(self) -> str:
        kernels, size = len(self.program.times()), self.program.arena_bytes()
        return f"{kernels} kernels, {len(self.draws)} random draws, {size / 1024:,.0f} KiB of temporaries"

    def seconds(self) -> collections.Counter[str]:
        """The time of the timed replays, by kind of work."""
        seconds = self._seconds.copy()
        for kind, _, spent in self.program.times():
            seconds[kind] += spent
        return seconds


class _Call:
    """An operation that torch or Python does, on a replay's values."""

    def __init__(self, instruction: int, op: Op, runner: NativeRunner, homes: list[int]) -> None:
        self.instruction, self.op, self._make = instruction, op, runner.program.make
        # For each view: the value that owns its memory, and whether it is that value itself.
        self._sources = {}
        for ref in op.inputs():
            owner = runner._owners.get(homes[ref.buffer])
            if owner is None:
                raise Unreplayable(f"{op.name} reads memory that has no tensor, at {op.where}")
            self._sources[ref] = owner, runner._slots[owner][1:] == ref[1:]
        given = {ref.buffer for ref in self._sources}
        self._results = [
            (index, runner._owners[ref.buffer], ref)
            for index, ref in enumerate(op.results)
            if ref is not None and ref.buffer in runner._made - given
        ]
        self.places = [owner for owner, _ in self._sources.values()]
        self.places += [owner for _, owner, _ in self._results]

    def __call__(self, values: list[Any]) -> None:
        op = self.op
        if isinstance(op.func, PythonCall):
            op.func.function()
            return

        def tensor(ref: Ref) -> Tensor:
            owner, is_whole = self._sources[ref]
            if values[owner] is None:
                values[owner] = self._make(owner)
            return values[owner] if is_whole else ref.within(values[owner])

        with _torch.below_autograd():
            args, kwargs = op.mapped(tensor)
            result = op.func(*args, **kwargs)
            results = [result] if type(result) is Tensor else list(flat(result))
            for index, owner, ref in self._results:
                made = results[index]
                if made.shape != ref.shape or made.dtype is not ref.dtype:
                    message = f"{op.name} returned another shape than when it was recorded, at {op.where}."
                    raise CaptureError(message)
                values[owner] = made if Ref.of(ref.buffer, made) == ref else self._make(owner).copy_(made)
