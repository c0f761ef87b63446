"""Writing down the operations of one call as they reach torch's dispatcher."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from rlrs import _torch
from rlrs._capture._inspection import DISTRIBUTIONS, caller, where
from rlrs._capture._trace import Buffer, Op, Opaque, PythonCall, Ref, Trace, Unreplayable, flat, operator_of

aten = torch.ops.aten

DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool}
DTYPES |= {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PLAIN = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
# Given their sizes in a tensor, these read its memory in C++.
_SIZED_BY_TENSOR = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
_SIZED_BY_TENSOR |= {"lstm", "gru", "rnn_tanh", "rnn_relu", "ctc_loss"}
_FROM_NUMPY = "it takes data from NumPy"
_READS_VALUE = "it reads a tensor's value in Python, as .item() and `if tensor:` do"


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def is_recording() -> bool:
    """Whether this thread's operations are being recorded, so that none may depend on a tensor's value."""
    return not is_compiling() and _thread.recorder is not None and not _thread.recorder.paused


def current() -> Recorder:
    assert _thread.recorder is not None
    return _thread.recorder


def call_at_each_replay(function: Callable[[], Any]) -> None:
    """Calls ``function``, and has each replay call it at this point, rather than repeat what it does now.

    It may read and change Python's state, and tensors that outlive the captured call.
    """
    if not is_recording():
        function()
        return
    with current().pause():
        function()
        current().add(PythonCall(function), [])


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is only a dtype, a shape and strides over its memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.dtype in DTYPES
        and not (tensor.is_nested or tensor.is_neg() or _torch.is_transformed(tensor))
    )


def depends_on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the shape of the result does."""
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None


class Recorder(_torch.TorchDispatchMode):
    """Runs each operation, and adds it to ``trace``. Views are not operations: each use has its own strides.

    Args:
        may_read: Whether a tensor that no recorded operation made can be found again at a replay.
    """

    def __init__(self, may_read: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.trace = Trace()
        #: The tensor of each input buffer.
        self.inputs: dict[int, Tensor] = {}
        #: Why the call cannot be replayed. From then on nothing is recorded.
        self.refusal: str | None = None
        #: Not zero while operations only run, and Python is not watched.
        self.paused = 0
        #: Values that are read now decide nothing but whether to raise an error that a replay raises too.
        self.only_checks = False
        self._may_read = may_read
        # The call's own storages. Weak references keep their keys unique without keeping their memory.
        self._storages: dict[int, tuple[int, Any]] = {}
        # Inputs and their views, by id. Two inputs may share a storage now and not at a replay.
        self._views: dict[int, tuple[int, Tensor]] = {}
        self._verdicts: set[int] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer, _thread.recorder = _thread.recorder, self
        try:
            with self, _Functions(self):
                yield
        finally:
            _thread.recorder = outer

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason}, at {where()}"

    def add_input(self, tensor: Tensor) -> int:
        buffer = Buffer(tensor.dtype, tensor.device)
        number = self.trace.add_buffer(buffer)
        buffer.input = Ref.of(number, tensor)
        buffer.size, self.inputs[number] = buffer.input.end, tensor
        self._views.setdefault(id(tensor), (number, tensor))
        return number

    def ref(self, tensor: Tensor, *, is_new: bool = False) -> Ref:
        if not is_plain(tensor):
            kind = "a nested tensor" if tensor.is_nested else f"a {type(tensor).__name__} of {tensor.dtype}"
            raise Unreplayable(f"it uses {kind} with the layout {tensor.layout}")
        offset, key = tensor.storage_offset(), _torch.storage_key(tensor)
        if key in self._storages:
            number = self._storages[key][0]
        elif id(tensor) in self._views or not is_new:
            if id(tensor) not in self._views:
                if not self._may_read(tensor):
                    raise Unreplayable("it uses a tensor that came from outside torch's operations")
                self.add_input(tensor)
            number = self._views[id(tensor)][0]
            offset = offset - self.inputs[number].storage_offset()
        else:
            number = self.trace.add_buffer(Buffer(tensor.dtype, tensor.device))
            self._storages[key] = number, StorageWeakRef(tensor.untyped_storage())
        ref, buffer = Ref.of(number, tensor, offset), self.trace.buffers[number]
        if ref.dtype is not buffer.dtype:
            raise Unreplayable("it views a tensor's memory as another dtype")
        if buffer.input is None:
            buffer.size = max(buffer.size, ref.end)
        elif ref.offset < 0 or ref.end > buffer.size:
            raise Unreplayable("it views memory beyond a tensor's own")
        return ref

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        if isinstance(value, (list, tuple)):
            return [self._frozen(item) for item in value]
        if isinstance(value, torch.Generator):
            return Opaque(value, _torch.generator_key(value))
        if not isinstance(value, _PLAIN):
            raise Unreplayable(f"it passes a {type(value).__name__} to an operator")
        return math.nan if value != value else value  # One NaN, which lists find equal to itself.

    def add(self, func: Any, args: Any, kwargs: Any = None, results: Any = (), written: Any = ()) -> None:
        """Adds an operation that has just run. The recorder must be paused."""
        try:
            args, kwargs = self._frozen(args), {name: self._frozen(v) for name, v in (kwargs or {}).items()}
            made = [self.ref(x, is_new=True) if isinstance(x, Tensor) else None for x in flat(results)]
            self.trace.ops.append(Op(func, args, kwargs, made, self._frozen(written), where()))
        except Unreplayable as reason:
            self.refuse(str(reason))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, operator_of(func)
        records = not (self.paused or self.refusal or operator.namespace == "profiler")
        if records and operator.is_composite:  # Inference mode does not open these.
            with self:
                return func.decompose(*args, **kwargs)
        self.paused += 1
        # Being paused is enough, but Python would still report each call that is made here.
        trace, profile = sys.gettrace(), sys.getprofile()
        sys.setprofile(None)
        sys.settrace(None)
        try:
            sizes = [each.numel() for each in args[:1]] if operator.name.startswith("resize") else []
            result = func(*args, **kwargs)
            written = operator.changed(args, kwargs)
            if written and operator.name.startswith("_foreach_"):
                # Under a dispatch mode, these leave the counters alone.
                torch.autograd.graph.increment_version(written)
            if records and sizes and 0 < sizes[0] < args[0].numel():
                self.refuse("it makes a tensor larger in place")
            elif records:
                self._record(func, args, kwargs, result, written)
            return result
        except Unreplayable as reason:
            self.refuse(str(reason))
            return result
        except Exception:
            self.refuse("it goes on after an operation's error")
            raise
        finally:
            self.paused -= 1
            sys.settrace(trace)
            sys.setprofile(profile)

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any, written: list[Tensor]) -> None:
        operator, made = operator_of(func), [each for each in flat(result) if isinstance(each, Tensor)]
        is_aten = operator.namespace == "aten"
        if func is aten.lift_fresh.default:
            return self._record_constant(result)
        if func is _torch.ITEM:
            return self._record_reading(args[0], result)
        if any(isinstance(each, (int, float)) for each in flat(result)):
            if torch.Tag.data_dependent_output in func.tags or not is_aten:
                raise Unreplayable(_READS_VALUE)
            if not made:
                return None
        if depends_on_values(func, args, kwargs):
            name = func.overloadpacket
            raise Unreplayable(f"the shape of what {name} returns depends on a tensor's values")
        if operator.name == "set_":
            raise Unreplayable("it gives a tensor other memory")
        if is_aten and made and args and isinstance(args[0], Tensor) and all(map(is_plain, [args[0], *made])):
            key = _torch.storage_key(args[0])
            only_views = not written or torch.Tag.inplace_view in func.tags
            if only_views and all(_torch.storage_key(each) == key for each in made):
                return self._record_views(args[0], made)
        self.add(func, args, kwargs, result, written)
        if func is _torch.ALL_TRUE:
            self._verdicts.add(self.ref(result).buffer)
        return None

    def _record_views(self, base: Tensor, views: list[Tensor]) -> None:
        number = self.ref(base).buffer
        if self.trace.buffers[number].input is not None:
            self._views.update({id(view): (number, view) for view in views})

    def _record_constant(self, tensor: Tensor) -> None:
        if not tensor.untyped_storage().resizable():
            raise Unreplayable(_FROM_NUMPY)
        ref, value = self.ref(tensor, is_new=True), tensor.detach().clone()
        key = value.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() if ref.end else b""
        self.trace.ops.append(Op(aten.clone.default, [Opaque(value, key)], {}, [ref], [], where()))

    def _record_reading(self, tensor: Tensor, value: Any) -> None:
        """The checks of torch's distributions are kept as checks. No other value may reach Python."""
        if self.only_checks:
            return
        frame = caller()
        while frame is not None and frame.f_code.co_name in ("_fn", "inner"):  # The compiler's wrappers.
            frame = frame.f_back
        in_distribution = frame is not None and frame.f_code.co_filename.startswith(DISTRIBUTIONS)
        validates = self.ref(tensor).buffer in self._verdicts or in_distribution
        if not (validates and value is True):
            raise Unreplayable(_READS_VALUE)
        self.add(_torch.ASSERT, [tensor])


class _Functions(TorchFunctionMode):
    """Sees what torch's functions do out of the dispatcher's sight."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.paused:
            return func(*args, **kwargs)
        if func in _CONSTRUCTORS:
            for data in (*args, *kwargs.values()):
                if any(isinstance(each, np.ndarray) for each in flat(data)):
                    recorder.refuse(_FROM_NUMPY)
                elif not isinstance(data, Tensor) and any(isinstance(each, Tensor) for each in flat(data)):
                    recorder.refuse("it builds a tensor from a list of tensors, rather than with torch.stack")
        elif func in _INDEXING:
            indices = args[1] if type(args[1]) is tuple else args[1:2]
            lists = [each for each in indices if type(each) in (list, tuple)]
            if any(isinstance(each, Tensor) for each in flat(lists)):
                recorder.refuse("it indexes with a list of tensors, rather than with torch.stack of them")
        elif getattr(func, "__name__", None) in _SIZED_BY_TENSOR:
            sizes = (*args[1:], *kwargs.values())
            if any(isinstance(each, Tensor) and not each.is_floating_point() for each in sizes):
                recorder.refuse(f"the shapes in {func.__name__} depend on a tensor's values")
        elif func in (Tensor.__float__, Tensor.__int__, Tensor.__index__):
            recorder.refuse(_READS_VALUE)
        elif func is nn.functional.one_hot and kwargs.get("num_classes", (*args, -1, -1)[1]) > 0:
            recorder.only_checks = True  # Its scatter fails on the same classes.
            try:
                return func(*args, **kwargs)
            finally:
                recorder.only_checks = False
        return func(*args, **kwargs)
