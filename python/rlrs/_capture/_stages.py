"""A recording for a GPU, cut into what runs on the host and what a CUDA graph can hold.

Operations on CPU tensors, such as an optimizer's step counts, run before the graph that reads them. One graph
is enough, but for two things that end a *stage*: a call of Python, and a check that must pass before a change
or a lookup.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rlrs import _torch
from rlrs._capture._cuda_forms import form_of
from rlrs._capture._expansions import expand
from rlrs._capture._trace import Op, Ref, Trace, Unreplayable, flat

# On bad values these assert on the device, after which the process cannot use it again.
_ASSERTING = ("embedding", "gather", "index", "multinomial", "nll_loss", "scatter", "binary_cross_entropy")


@dataclasses.dataclass
class Stage:
    #: Operations on the CPU, and copies of what they give to the device.
    on_host: list[Op] = dataclasses.field(default_factory=list)
    on_device: list[Op] = dataclasses.field(default_factory=list)
    checks: list[Op] = dataclasses.field(default_factory=list)
    call: Op | None = None
    #: No stage up to this one changes anything that outlives the call.
    is_harmless: bool = True
    graph: Any = None
    verdicts: Any = None


def upload(mirror: Tensor, source: Tensor) -> None:
    """CUDA has read ordinary memory when the call returns, but would read pinned memory later."""
    mirror.copy_(source, non_blocking=not source.is_pinned())


class Stages(list[Stage]):
    """The stages of ``trace``, which gains buffers.

    Args:
        lasting: The written buffers that outlive a call.
        fixed: The numbers of the optimizers that are fused, by the buffer of their schedule.
    """

    def __init__(
        self, trace: Trace, device: torch.device, lasting: set[int], fixed: dict[int, list[float]]
    ) -> None:
        super().__init__([Stage()])
        self._trace, self._device, self._lasting = trace, device, lasting
        #: The buffers on the device that the host copies into.
        self.uploaded: list[int] = []
        self._mirrors: dict[int, int] = {}
        for op in trace.ops:
            steps = [op] if (other := form_of(op, fixed)) is None else expand(op, other, trace)
            if steps is None:
                raise Unreplayable(f"{op.name} has no form for a CUDA graph, at {op.where}")
            for step in steps:
                self._add(step)

    def is_on_host(self, ref: Ref) -> bool:
        return self._trace.buffers[ref.buffer].device.type == "cpu"

    def _add(self, op: Op) -> None:
        asserts = op.operator is not None and op.operator.name.startswith(_ASSERTING)
        is_effect = op.is_python or any(ref.buffer in self._lasting for ref in op.written)
        if self[-1].call or (self[-1].checks and (is_effect or asserts)):
            self.append(Stage(is_harmless=self[-1].is_harmless))
        stage, outs = self[-1], [*op.written, *filter(None, op.results)]
        stage.is_harmless &= not is_effect
        if op.is_python:
            stage.call = op
            self._mirrors.clear()
        elif all(map(self.is_on_host, [*op.inputs(), *outs])):
            stage.on_host.append(op)
            for ref in outs:
                self._mirrors.pop(ref.buffer, None)
        elif any(map(self.is_on_host, outs)):
            raise Unreplayable(f"it copies from the GPU to the CPU, at {op.where}")
        elif any(isinstance(each, torch.Generator) for each in flat(list(op.mapped(id)[1].values()))):
            raise Unreplayable(f"it draws from a generator of its own on the GPU, at {op.where}")
        elif op.func is _torch.ASSERT:
            stage.checks.append(op)
        else:
            stage.on_device.append(op.translated(lambda ref: self._on_device(ref, op.where), op.where))

    def _on_device(self, ref: Ref, where: str) -> Ref:
        """``ref``; or, if it is on the CPU, a copy on the device of what it holds at this point."""
        if not self.is_on_host(ref):
            return ref
        if ref.buffer not in self._mirrors:
            whole = self._trace.whole(ref.buffer)
            mirror = self._trace.new(whole.shape, whole.dtype, self._device)
            self._mirrors[ref.buffer] = mirror.buffer
            self.uploaded.append(mirror.buffer)
            self[-1].on_host.append(Op(upload, [mirror, whole], {}, [], [], where))
        return ref._replace(buffer=self._mirrors[ref.buffer])
