"""One call of a function, run eagerly, with all that is needed to repeat it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlrs import _torch
from rlrs._capture._arguments import Arguments, Edit, Template, Templates
from rlrs._capture._inspection import run_watched
from rlrs._capture._optimizers import Schedule, Steps
from rlrs._capture._recorder import Recorder, is_plain
from rlrs._capture._state import Guards, State
from rlrs._capture._trace import Ref, Trace, Unreplayable
from rlrs._capture._watcher import Watcher

#: Where a replay finds a tensor: ("argument", number), ("held", id), or ("grad", where its owner is).
Origin = tuple[str, Any]


def modes() -> tuple[Any, ...]:
    """The state of torch that decides which operations a function runs."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


class _Sighting(NamedTuple):
    """A tensor from before the call, as it was when the call could first have touched it."""

    tensor: Tensor
    origins: list[Origin]
    memory: tuple[Any, ...]
    version: int
    grad: Tensor | None
    label: Any

    def may_have_grad(self, optimized: set[int]) -> bool:
        tensor = self.tensor
        is_trained = tensor.requires_grad or isinstance(tensor, nn.Parameter) or id(tensor) in optimized
        return tensor.is_leaf and (is_trained or self.grad is not None or tensor.grad is not None)


@dataclasses.dataclass
class Behaviour:
    """What a call did. Two calls that a replay could stand for have equal ones.

    A replay has a list of *values*: the tensors of ``inputs``, and then those of ``results``.
    """

    trace: Trace
    #: Each input's buffer and origin.
    inputs: list[tuple[int, Origin]]
    results: list[Ref]
    returned: Template
    edits: list[Edit]
    #: For each tensor whose gradient matters: its place, and whether it had one before the call.
    had_grads: list[tuple[int, bool]]
    #: The places of tensors whose gradient the call replaced, and those of the new gradients.
    grads: list[tuple[int, int | None]]
    #: The place of an input, once for each step of its version counter, which views of one tensor share.
    changed: list[int] = dataclasses.field(compare=False)
    #: Origins that gave one tensor, and so must again.
    twins: list[list[Origin]]

    def inputs_moved(self, other: Behaviour) -> bool:
        """Whether the calls differ in what a replay checks first: its inputs' layouts and sharing."""
        ours, theirs = ({origin: x.trace.buffers[n] for n, origin in x.inputs} for x in (self, other))
        return self.twins != other.twins or any(
            (buffer.device, buffer.input[1:]) != (theirs[origin].device, theirs[origin].input[1:])
            for origin, buffer in ours.items()
            if origin in theirs and origin[0] != "argument"
        )

    def difference(self, other: Behaviour) -> str | None:
        for ours, theirs in itertools.zip_longest(self.trace.ops, other.trace.ops):
            if ours != theirs:
                return f"at {(theirs or ours).where}"
        return None if self == other else "in what it read or returned"


class Observation:
    """With an ``earlier`` one, whose guards must hold, only the operations are recorded, for comparison."""

    def __init__(self, arguments: Arguments, earlier: Observation | None = None) -> None:
        self._arguments, self._earlier = arguments, earlier
        self._sightings: dict[int, _Sighting] = {}
        self._recorder = Recorder(lambda tensor: id(tensor) in self._sightings)
        self._state = None if earlier else State(self._see_held)
        self.schedules: dict[int, Schedule] = earlier.schedules if earlier else {}
        #: The tensors and the other objects that outlive the call, by id.
        self.held: dict[int, Tensor] = {}
        self.known: dict[int, Any] = earlier.known if earlier else self._state.known  # type: ignore[union-attr]
        #: The variable that the call changed, which a replay would not.
        self.changed_state: str | None = None

    def _see(self, tensor: Tensor, origin: Origin, label: Any) -> None:
        if id(tensor) in self._sightings:
            self._sightings[id(tensor)].origins.append(origin)
            return
        grad = tensor.grad if tensor.is_leaf else None
        sighting = _Sighting(tensor, [origin], _memory(tensor), _torch.version(tensor), grad, label)
        self._sightings[id(tensor)] = sighting
        if grad is not None and is_plain(grad):
            self._see(grad, ("grad", origin), "a gradient")

    def _see_held(self, tensor: Tensor) -> None:
        state = self._state
        with self._recorder.pause():
            if nn.parameter.is_lazy(tensor):
                self.changed_state = "a lazy layer"
            if not is_plain(tensor) or tensor.is_meta:
                return
            self.held[id(tensor)] = tensor
            self._see(tensor, ("held", id(tensor)), state and state.label)
            if state is not None and tensor.requires_grad and tensor.is_leaf:
                for name in _torch.TENSOR_HOOKS:
                    state.hooks(tensor, name)

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the function. Afterwards ``conclude`` says what it did."""
        recorder, state, arguments = self._recorder, self._state, self._arguments
        self._steps = Steps(recorder, state, self.schedules)
        for number, tensor in enumerate(arguments.tensors):
            self._see(tensor, ("argument", number), "an argument")
            recorder.add_input(tensor)
        for tensor in self._earlier.held.values() if self._earlier else ():
            self._see_held(tensor)
        if state is not None:
            state.label = "an argument"
            try:
                for root in (function, *arguments.objects):
                    state.know(root)
                    state.use(root)
            except Unreplayable as reason:
                recorder.refusal = str(reason)
        self._before, self._modes = arguments.snapshot(), modes()
        watcher = Watcher(recorder, state, self._steps)
        # A GPU's backward would otherwise run on a thread that is not watched.
        with torch.autograd.set_multithreading_enabled(False), recorder.recording():
            return run_watched(function, args, kwargs, state and watcher.trace, watcher.profile)

    def conclude(self, result: Any) -> Behaviour | None:
        """None if the call changed Python's state. Raises ``Unreplayable`` for any other obstacle."""
        recorder, state = self._recorder, self._state
        try:
            if self.changed_state:
                return None
            if recorder.refusal:
                raise Unreplayable(recorder.refusal)
            if self._earlier is not None:
                self.guards: Guards = self._earlier.guards
            elif state is not None:
                for key, tensor in self.held.items():
                    if tensor.is_floating_point() and key not in self._steps.moments:
                        state.label = self._sightings[key].label
                        state.guard("attribute", tensor, "requires_grad", self._sightings[key].memory[-1])
                self.guards = Guards(state)
            self.changed_state = self._find_change()
            return None if self.changed_state else self._behaviour(result)
        finally:
            #: The input buffers' memory, at this call.
            self.addresses = {number: tensor.data_ptr() for number, tensor in recorder.inputs.items()}
            # A recording keeps this object, which must not keep the call's own tensors alive.
            del self._recorder, self._state, self._steps, self._earlier
            del self._arguments, self._before, self._sightings

    def _find_change(self) -> str | None:
        if (broken := self.guards.broken()) is not None:
            return str(broken)
        if self._steps.was_first or any(each.values() != then for each, then in self._steps.taken):
            return "an optimizer's state or options"
        for sighting in self._sightings.values():
            if _memory(sighting.tensor) != sighting.memory:
                return f"the memory, shape or requires_grad of a tensor in {sighting.label}"
        return "torch's gradient mode or default dtype" if modes() != self._modes else None

    def _behaviour(self, result: Any) -> Behaviour:
        recorder, sightings = self._recorder, self._sightings
        for number in recorder.trace.used() & recorder.inputs.keys() if self._modes[0] else ():
            if recorder.inputs[number].grad_fn is not None:
                found = f"a tensor in {sightings[id(recorder.inputs[number])].label}"
                raise Unreplayable(f"it uses {found} that has a graph behind it. Detach that first")

        owners = [each for each in sightings.values() if each.may_have_grad(self._steps.parameters)]
        replaced = [each.tensor for each in owners if each.tensor.grad is not each.grad]
        # First all the inputs are found, since the results come after them.
        finder = Templates(self._arguments, lambda tensor: recorder.ref(tensor).buffer, self.known)
        finder.of(result), finder.edits(self._before)
        grads = [each.grad for each in replaced if each.grad is not None]
        for tensor in (*grads, *self.held.values(), *(each.tensor for each in owners)):
            recorder.ref(tensor)
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(recorder.inputs.values())))}
        results: dict[Ref, int] = {}

        def place(tensor: Tensor) -> int:
            if id(tensor) in places:
                return places[id(tensor)]
            if tensor.requires_grad and not _torch.is_spent(tensor):
                raise Unreplayable("it gives back a tensor that still needs its gradient. Detach that")
            return results.setdefault(recorder.ref(tensor), len(recorder.inputs) + len(results))

        templates, count = Templates(self._arguments, place, self.known), len(self._arguments.tensors)
        written = recorder.trace.written()
        inputs = [sightings[id(tensor)] for tensor in recorder.inputs.values()]
        origins = [("argument", number) for number in range(count)]
        origins += [max(each.origins, key=repr) for each in inputs[count:]]
        return Behaviour(
            returned=templates.of(result),
            edits=templates.edits(self._before),
            grads=sorted((place(each), None if each.grad is None else place(each.grad)) for each in replaced),
            had_grads=sorted((place(each.tensor), each.grad is not None) for each in owners),
            changed=[
                place
                for place, (buffer, each) in enumerate(zip(recorder.inputs, inputs, strict=True))
                for _ in range(_torch.version(each.tensor) - each.version if buffer in written else 0)
            ],
            twins=sorted(
                sorted(each.origins, key=repr)
                for each in sightings.values()
                if len(each.origins) > 1 and any(kind != "argument" for kind, _ in each.origins)
            ),
            trace=recorder.trace,
            inputs=list(zip(recorder.inputs, origins, strict=True)),
            results=list(results),
        )
