"""Replaying on a GPU: the recorded operations, captured as CUDA graphs.

A graph holds only work on the device, at fixed addresses. So arguments are copied in and results out, and the
operations on CPU tensors, such as an optimizer's bias corrections, run before the graph that reads them. One
graph is enough, but for two things that end a *stage*: a call of Python, and a check that must pass before a
change or a lookup.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlrs import _core, _torch
from rlrs._capture._expansions import expand
from rlrs._capture._native import overlapping
from rlrs._capture._trace import OUTSIDE_SUPPORT, Buffer, Op, Ref, Rerun, Stale, Trace, Unreplayable, flat

aten = torch.ops.aten
Memory = dict[int, Tensor]
# On bad values these assert on the device, after which the process cannot use it again.
_ASSERTING = ("embedding", "gather", "index", "multinomial", "nll_loss", "scatter", "binary_cross_entropy")


def _empty(buffer: Buffer) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(buffer.size, dtype=buffer.dtype, device=buffer.device)


def _graph_of(work: Callable[[], None], device: torch.device, earlier: Any) -> Any:
    """Something whose ``replay`` does ``work``, in the memory of an ``earlier`` one. Nothing runs now."""
    graph = torch.cuda.CUDAGraph()
    pool = None if earlier is None else earlier.pool()
    # A capture that fails does not put the stream back itself.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, torch.cuda.Stream(), "thread_local"),
    ):
        work()
    return graph


def _normal(mean: Any, std: Tensor, *, generator: Any = None) -> Tensor:
    _torch.ASSERT((std >= 0).all())
    shape = torch.broadcast_shapes(torch.as_tensor(mean).shape, std.shape)
    return std.new_empty(shape).normal_(generator=generator) * std + mean


def _put_where(target: Tensor, masks: list[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if len(masks) > 1 or value.numel() > 1 or accumulate:
        raise Unreplayable("its shapes depend on a mask")
    mask = masks[0].reshape(*masks[0].shape, *[1] * (target.ndim - masks[0].ndim))
    return target.copy_(torch.where(mask, value.reshape(()), target))


def _without_waiting(op: Op) -> Any:
    """What to do in place of an operation that a graph cannot hold, as the host would wait for the device."""
    if op.func in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor):
        return _normal
    if op.func is aten.index_put_.default and any(each and each.dtype is torch.bool for each in op.args[1]):
        return _put_where
    return op.equations


def _execute(op: Op, memory: Memory, trace: Trace) -> None:
    for target in op.written:
        if target.buffer not in memory:  # An expansion copies into results that no operation has made.
            memory[target.buffer] = _empty(trace.buffers[target.buffer])
    args, kwargs = op.mapped(lambda ref: ref.within(memory[ref.buffer]))
    given = {ref.buffer for ref in op.inputs()}
    for ref, made in zip(op.results, flat(op.func(*args, **kwargs)), strict=False):
        if ref is not None and ref.buffer not in given:
            if Ref.of(ref.buffer, made, made.storage_offset()) != ref:
                made = ref.within(made.new_empty(ref.end)).copy_(made)
            memory[ref.buffer] = made.as_strided((ref.end,), (1,), 0)


@dataclasses.dataclass
class _Stage:
    #: Operations on the CPU, and copies of what they give to the device.
    on_host: list[Op] = dataclasses.field(default_factory=list)
    on_device: list[Op] = dataclasses.field(default_factory=list)
    checks: list[Op] = dataclasses.field(default_factory=list)
    call: Op | None = None
    #: No stage up to this one changes anything that outlives the call.
    is_harmless: bool = True
    graph: Any = None
    verdicts: Any = None


class GraphRunner:
    """Fills in a replay's values, as ``NativeRunner`` does. ``held``: the places of lasting inputs."""

    brought: frozenset[int] = frozenset()
    takes_arrays = False

    def __init__(self, trace: Trace, inputs: dict[int, int], results: list[Ref], held: set[int]) -> None:
        self._trace, self._inputs, self._results, self._held = trace, list(inputs), results, held
        self._device = next(buffer.device for buffer in trace.buffers if buffer.device.type != "cpu")
        self._written, self._read = trace.written() & inputs.keys(), trace.used() & inputs.keys()
        # The buffers on the device that stay where they are from one replay to the next.
        self._memory: Memory = {}
        self._stages = [_Stage()]
        self._mirrors: dict[int, int] = {}
        for op in trace.ops:
            steps = [op] if (other := _without_waiting(op)) is None else expand(op, other, trace)
            if steps is None:
                raise Unreplayable(f"{op.name} has no form for a CUDA graph, at {op.where}")
            for step in steps:
                self._add(step)
        self._copied: list[tuple[int, Ref]] | None = None
        self.in_torch = collections.Counter(op.name for stage in self._stages for op in stage.on_host)
        self.in_python = collections.Counter(stage.call.name for stage in self._stages if stage.call)

    def _is_on_host(self, ref: Ref) -> bool:
        return self._trace.buffers[ref.buffer].device.type == "cpu"

    def _add(self, op: Op) -> None:
        asserts = op.operator is not None and op.operator.name.startswith(_ASSERTING)
        is_effect = op.is_python or any(ref.buffer in self._written for ref in op.written)
        if self._stages[-1].call or (self._stages[-1].checks and (is_effect or asserts)):
            self._stages.append(_Stage(is_harmless=self._stages[-1].is_harmless))
        stage, outs = self._stages[-1], [*op.written, *filter(None, op.results)]
        stage.is_harmless &= not is_effect
        if op.is_python:
            stage.call = op
            self._mirrors.clear()
        elif all(map(self._is_on_host, [*op.inputs(), *outs])):
            stage.on_host.append(op)
            for ref in outs:
                self._mirrors.pop(ref.buffer, None)
        elif any(map(self._is_on_host, outs)):
            raise Unreplayable(f"it copies from the GPU to the CPU, at {op.where}")
        elif any(isinstance(each, torch.Generator) for each in flat(list(op.mapped(id)[1].values()))):
            raise Unreplayable(f"it draws from a generator of its own on the GPU, at {op.where}")
        elif op.func is _torch.ASSERT:
            stage.checks.append(op)
        else:
            stage.on_device.append(op.translated(lambda ref: self._on_device(ref, op.where), op.where))

    def _on_device(self, ref: Ref, where: str) -> Ref:
        """``ref``; or, if it is on the CPU, a copy on the device of what it holds at this point."""
        if not self._is_on_host(ref):
            return ref
        if ref.buffer not in self._mirrors:
            trace, whole = self._trace, self._trace.whole(ref.buffer)
            mirror = trace.new(whole.shape, whole.dtype, self._device)
            self._mirrors[ref.buffer] = mirror.buffer
            self._memory[mirror.buffer] = _empty(trace.buffers[mirror.buffer])
            arguments = [mirror, whole, not trace.buffers[ref.buffer].input]
            self._stages[-1].on_host.append(Op(aten.copy_.default, arguments, {}, [], [], where))
        return ref._replace(buffer=self._mirrors[ref.buffer])

    def _capture(self, values: list[Any]) -> None:
        buffers, held, copied = self._trace.buffers, self._held, []
        for place, buffer in enumerate(self._inputs):
            ref: Any = buffers[buffer].input
            if buffer in self._read and not self._is_on_host(ref):
                self._memory[buffer] = values[place].detach() if place in held else _empty(buffers[buffer])
                copied += [] if place in held else [(place, ref)]
        self._pinned = [place for place in held if self._inputs[place] in self._memory]
        self._addresses = [values[place].data_ptr() for place in self._pinned]
        last_use = {ref.buffer: op for each in self._stages for op in each.on_device for ref in op.inputs()}
        kept = {ref.buffer for each in self._stages for op in each.checks for ref in op.inputs()}
        kept |= {*self._memory, *(ref.buffer for ref in self._results)}

        def work(stage: _Stage) -> None:
            for op in stage.on_device:
                _execute(op, self._memory, self._trace)
                for buffer in {ref.buffer for ref in op.inputs() if last_use[ref.buffer] is op} - kept:
                    del self._memory[buffer]
            if stage.checks:
                refs = [op.args[0] for op in stage.checks]
                stage.verdicts = torch.stack([x.within(self._memory[x.buffer]).reshape(()) for x in refs])

        graph = None
        for stage in self._stages:
            if stage.on_device or stage.checks:
                try:
                    stage.graph = graph = _graph_of(lambda: work(stage), self._device, graph)  # noqa: B023
                except RuntimeError as error:
                    raise Unreplayable(f"CUDA cannot capture it ({str(error).splitlines()[0]})") from error
        self._layouts, self._copied = _core.layouts(values[: len(self._inputs)]), copied

    def _require_same_inputs(self, values: list[Any]) -> None:
        if _core.layouts(values[: len(self._inputs)]) != self._layouts:
            raise Stale
        if [values[place].data_ptr() for place in self._pinned] != self._addresses:
            raise Stale
        # A copy would not show what is written through another view of its memory.
        places = (*self._pinned, *dict(self._copied or ()))
        addresses = {self._inputs[place]: values[place].data_ptr() for place in places}
        homes = overlapping(self._trace, addresses, self._written)
        sharing = collections.Counter(home for home, _ in homes.values())
        if any(sharing[homes[ref.buffer][0]] > 1 for _, ref in self._copied or ()):
            raise Rerun

    def run(self, values: list[Any], timed: bool) -> None:
        with _torch.below_autograd():
            if self._copied is None:
                self._capture(values)
            self._require_same_inputs(values)
            memory = {buffer: values[place] for place, buffer in enumerate(self._inputs)} | self._memory
            copies = [(ref.within(memory[ref.buffer]), values[i], ref) for i, ref in self._copied or ()]
            for fixed, given, _ in copies:
                _spanned(fixed).copy_(_spanned(given))
        try:
            for stage in self._stages:
                self._run_stage(stage, memory)
        finally:
            with _torch.below_autograd():
                for fixed, given, ref in copies:
                    if ref.buffer in self._written:
                        given.copy_(fixed)
        owners = {buffer: values[place].detach() for place, buffer in enumerate(self._inputs)}
        for place, ref in enumerate(self._results, len(self._inputs)):
            if ref.buffer not in owners:
                owners[ref.buffer] = memory[ref.buffer].clone()
            values[place] = ref.within(owners[ref.buffer]).detach()

    def _run_stage(self, stage: _Stage, memory: Memory) -> None:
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
        return f"{sum(stage.graph is not None for stage in self._stages)} CUDA graphs"

    def seconds(self) -> collections.Counter[str]:
        """Nothing: the GPU works on after a replay has returned."""
        return collections.Counter()


def _spanned(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last: unlike an expanded tensor, it can be written."""
    return tensor.as_strided((Ref.of(0, tensor).end,), (1,), tensor.storage_offset())
