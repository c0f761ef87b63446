"""Replaying on a GPU: the recorded operations, captured as CUDA graphs.

A graph holds only work on the device, at fixed addresses. So arguments are copied in and results out.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlrs import _core, _torch
from rlrs._capture import _branches
from rlrs._capture._cuda_forms import can_fuse
from rlrs._capture._native import overlapping
from rlrs._capture._stages import Stage, Stages
from rlrs._capture._trace import OUTSIDE_SUPPORT, Buffer, Op, Ref, Rerun, Stale, Trace, Unreplayable, flat

Memory = dict[int, Tensor]
# Branches reuse no memory. With more bytes of temporaries than this, kernels fill the card by themselves.
_MOST_BRANCHED = 1 << 28
_last_streams: dict[torch.device, Any] = {}


def _empty(buffer: Buffer) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(buffer.size, dtype=buffer.dtype, device=buffer.device)


def _execute(op: Op, memory: Memory, trace: Trace) -> None:
    for target in op.written:
        if target.buffer not in memory:  # An expansion copies into results that no operation has made.
            memory[target.buffer] = _empty(trace.buffers[target.buffer])
    args, kwargs = op.mapped(lambda ref: ref.within(memory[ref.buffer]))
    returned = op.func(*args, **kwargs)
    given = {ref.buffer for ref in op.inputs()} if op.results else ()
    for ref, made in zip(op.results, flat(returned), strict=False):
        if ref is not None and ref.buffer not in given:
            if Ref.of(ref.buffer, made, made.storage_offset()) != ref:
                made = ref.within(made.new_empty(ref.end)).copy_(made)
            memory[ref.buffer] = made.as_strided((ref.end,), (1,), 0)


def _is_dense(ref: Ref) -> bool:
    """Whether its elements cover their memory once each."""
    order = sorted(zip(ref.strides, ref.shape, strict=True), reverse=True)
    strides, shape = (tuple(pair[at] for pair in order) for at in (0, 1))
    return ref._replace(shape=shape, strides=strides).is_contiguous


def _spanned(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last: unlike an expanded tensor, it can be written."""
    return tensor.as_strided((Ref.of(0, tensor).end,), (1,), tensor.storage_offset())


class _Copies:
    """Between some of a replay's values and the graph's own tensors, with one kernel for each dtype."""

    def __init__(self, pairs: Iterable[tuple[int, Tensor]]) -> None:
        self._groups: dict[torch.dtype, tuple[list[int], list[Tensor]]] = {}
        self._others: list[tuple[int, Tensor]] = []
        for place, own in pairs:
            if _is_dense(Ref.of(0, own)) and (own.is_signed() or own.itemsize == 1):
                places, tensors = self._groups.setdefault(own.dtype, ([], []))
                places.append(place)
                tensors.append(own)
            else:
                self._others.append((place, _spanned(own)))

    def take(self, values: list[Any]) -> None:
        for places, own in self._groups.values():
            _torch.foreach_copy_(own, [values[place] for place in places])
        for place, spanned in self._others:
            spanned.copy_(_spanned(values[place]))

    def give(self, values: list[Any]) -> None:
        for places, own in self._groups.values():
            _torch.foreach_copy_([values[place] for place in places], own)
        for place, spanned in self._others:
            _spanned(values[place]).copy_(spanned)


class _Spans:
    """Ranges of addresses."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self._edges: list[int] = []
        for start, end in sorted(spans):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], end)
            elif start < end:
                self._edges += start, end

    def meet(self, start: int, end: int) -> bool:
        at = bisect.bisect_right(self._edges, start)
        return start < end and (at % 2 == 1 or (at < len(self._edges) and self._edges[at] < end))


class GraphRunner:
    """Fills in a replay's values, as ``NativeRunner`` does. ``held``: the places of lasting inputs."""

    takes_arrays = False

    def __init__(
        self, trace: Trace, inputs: dict[int, int], results: list[Ref], held: set[int], offered: set[int]
    ) -> None:
        self._recorded, self._inputs, self._held = trace, list(inputs), held
        self._results = dict(enumerate(results, len(inputs)))
        self._device = self._find_device()
        self._written, self._read = trace.written() & inputs.keys(), trace.used() & inputs.keys()
        users = collections.Counter([*inputs, *(ref.buffer for ref in results)])
        # The results that have a buffer on the device to themselves.
        self._alone = {
            place
            for place, ref in self._results.items()
            if users[ref.buffer] == 1 and trace.buffers[ref.buffer].device == self._device
        }
        self.brought = offered & self._alone
        self._stages: Any = None
        self.in_torch: collections.Counter[str] = collections.Counter()
        self.in_python = collections.Counter(op.name for op in trace.ops if op.is_python)

    def _find_device(self) -> torch.device:
        return next(buffer.device for buffer in self._recorded.buffers if buffer.device.type != "cpu")

    def make(self, place: int) -> Tensor:
        ref = self._results[place]
        return torch.empty_strided(ref.shape, ref.strides, dtype=ref.dtype, device=self._device)

    def _plan(self, values: list[Any], fuses: bool) -> None:
        """With ``fuses``, Adam's numbers other than its learning rate stay as they are now."""
        self._stages, recorded = None, self._recorded
        self._trace = trace = Trace(recorded.ops, list(recorded.buffers))
        steps = [op for op in trace.ops if op.name == "adam" and op.equations]
        fused = {op.args[1].buffer for op in steps if fuses}
        fused -= {op.args[1].buffer for op in steps if not can_fuse(op, trace)}
        self._fixed = {place: values[place].tolist()[1:] for place in map(self._inputs.index, fused)}
        numbers = {self._inputs[place]: each for place, each in self._fixed.items()}
        stages = Stages(trace, self._device, self._written, numbers)
        # The buffers on the device that stay where they are from one replay to the next.
        self._memory = {buffer: _empty(trace.buffers[buffer]) for buffer in stages.uploaded}
        self._place_inputs(values, stages)
        self._capture(stages)
        own = lambda place, ref: (place, ref.within(self._memory[ref.buffer]))  # noqa: E731
        self._out = _Copies(own(place, self._results[place]) for place in self._alone)
        self.in_torch = collections.Counter(op.name for stage in stages for op in stage.on_host)
        self._layouts, self._stages = _core.layouts(values[: len(self._inputs)]), stages

    def _place_inputs(self, values: list[Any], stages: Stages) -> None:
        """Lasting inputs are used where they are, and the others are copied."""
        buffers, memory = self._trace.buffers, self._memory
        refs = {place: buffers[buffer].input for place, buffer in enumerate(self._inputs)}
        self._on_host = [(place, ref.buffer) for place, ref in refs.items() if stages.is_on_host(ref)]
        refs = {
            at: ref for at, ref in refs.items() if ref.buffer in self._read and not stages.is_on_host(ref)
        }
        for place, ref in refs.items():
            memory[ref.buffer] = (
                values[place].detach() if place in self._held else _empty(buffers[ref.buffer])
            )
        self._kept = [place for place in refs if place in self._held]
        self._addresses = [values[place].data_ptr() for place in self._kept]
        addresses = dict(zip((refs[place].buffer for place in self._kept), self._addresses, strict=True))
        self._homes = {
            buffer: home for buffer, (home, _) in overlapping(self._trace, addresses, self._written).items()
        }
        sizes = {ref.buffer: ref.end * ref.dtype.itemsize for ref in refs.values()}
        spans = {buffer: (address, address + sizes[buffer]) for buffer, address in addresses.items()}
        self._used = _Spans(spans.values())
        self._changed = _Spans(span for buffer, span in spans.items() if buffer in self._written)
        copied = {place: ref for place, ref in refs.items() if place not in self._held}
        self._copied = [(at, sizes[ref.buffer], ref.buffer in self._written) for at, ref in copied.items()]
        own = {place: ref.within(memory[ref.buffer]) for place, ref in copied.items()}
        self._in = _Copies(own.items())
        self._back = _Copies((place, own[place]) for place, _, is_written in self._copied if is_written)

    def _capture(self, stages: Stages) -> None:
        trace, memory, ops = self._trace, self._memory, [op for each in stages for op in each.on_device]
        made = {ref.buffer for op in ops for ref in op.results if ref} - memory.keys()
        size = sum(trace.buffers[each].size * trace.buffers[each].dtype.itemsize for each in made)
        # Other people's operators may have effects that their arguments do not show.
        is_known = all(op.operator and op.operator.namespace in ("aten", "rlrs") for op in ops)
        lanes = _branches.LANES if is_known and size <= _MOST_BRANCHED else 1
        last_use = {ref.buffer: op for op in ops for ref in op.inputs()}
        kept = {ref.buffer for each in stages for op in each.checks for ref in op.inputs()}
        kept |= {*memory, *(ref.buffer for ref in self._results.values())}
        # torch would hand freed memory out again while another branch still uses it.
        alive: list[Tensor] = []

        def work(op: Op) -> None:
            _execute(op, memory, trace)
            for buffer in {ref.buffer for ref in op.inputs() if last_use[ref.buffer] is op} - kept:
                if lanes > 1:
                    alive.append(memory[buffer])
                del memory[buffer]

        def judge(stage: Stage) -> None:
            refs = [op.args[0] for op in stage.checks]
            stage.verdicts = torch.stack([ref.within(memory[ref.buffer]).reshape(()) for ref in refs])

        graph = None
        for stage in stages:
            jobs = _branches.jobs_of(stage.on_device, work, lambda at: self._homes.get(at, at), lanes)
            if stage.checks:
                ends = {job.lane: number for number, job in enumerate(jobs) if job.lane}
                jobs.append(_branches.Job(functools.partial(judge, stage), 0, list(ends.values())))
            try:
                stage.graph = _branches.graph_of(jobs, self._device, graph) if jobs else None
            except RuntimeError as error:
                raise Unreplayable(f"CUDA cannot capture it ({str(error).splitlines()[0]})") from error
            graph = stage.graph or graph

    def _require_same_inputs(self, values: list[Any]) -> None:
        if _core.layouts(values[: len(self._inputs)]) != self._layouts:
            raise Stale
        if [values[place].data_ptr() for place in self._kept] != self._addresses:
            raise Stale
        # A copy would not show what is written through another view of its memory.
        spans = [((at := values[i].data_ptr()), at + size, written) for i, size, written in self._copied]
        for span in spans:
            start, end, is_written = span
            if (self._used if is_written else self._changed).meet(start, end):
                raise Rerun
            if is_written and any(x[0] < end and start < x[1] for x in spans if x is not span):
                raise Rerun

    def _follow_stream(self) -> None:
        """The last replay may still be using this graph's memory, or the workspaces that all share."""
        stream = torch.cuda.current_stream(self._device)
        if stream != (last := _last_streams.get(self._device, stream)):
            stream.wait_stream(last)
        _last_streams[self._device] = stream

    def run(self, values: list[Any], timed: bool) -> None:
        with _torch.below_autograd():
            if self._stages is None:
                self._plan(values, fuses=True)
            self._require_same_inputs(values)
            self._follow_stream()
            if any(values[place].tolist()[1:] != numbers for place, numbers in self._fixed.items()):
                self._plan(values, fuses=False)
            self._in.take(values)
        memory: Any = collections.ChainMap({at: values[i] for i, at in self._on_host}, self._memory)
        try:
            for stage in self._stages:
                self._run_stage(stage, memory)
        finally:
            with _torch.below_autograd():
                self._back.give(values)
        owners: Memory = {}
        for place, ref in self._results.items():
            if place not in self._alone:
                if ref.buffer not in owners:
                    is_input = self._trace.buffers[ref.buffer].input is not None
                    whole = values[self._inputs.index(ref.buffer)] if is_input else memory[ref.buffer].clone()
                    owners[ref.buffer] = whole.detach()
                values[place] = ref.within(owners[ref.buffer]).detach()
            elif place not in self.brought:
                values[place] = self.make(place)
        with _torch.below_autograd():
            self._out.give(values)

    def _run_stage(self, stage: Stage, memory: Memory) -> None:
        with _torch.below_autograd():
            for op in stage.on_host:
                _execute(op, memory, self._trace)
        if stage.graph is not None:
            stage.graph.replay()
        if stage.checks and not all(verdicts := stage.verdicts.tolist()):
            if stage.is_harmless:
                raise Rerun
            raise ValueError(f"{OUTSIDE_SUPPORT}, at {stage.checks[verdicts.index(False)].where}.")
        if stage.call is not None:
            stage.call.func.function()

    def summary(self) -> str:
        return f"{sum(stage.graph is not None for stage in self._stages or ())} CUDA graphs"

    def seconds(self) -> collections.Counter[str]:
        """Nothing: the GPU works on after a replay has returned."""
        return collections.Counter()
