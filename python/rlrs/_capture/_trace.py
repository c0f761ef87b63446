"""What a recorded call consists of: operations on views of numbered buffers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlrs import _torch

OUTSIDE_SUPPORT = "A distribution's parameter or value is outside its support, or is NaN"


class CaptureError(RuntimeError):
    """A function that was captured with ``strict=True`` cannot be replayed."""

    __module__ = "rlrs"


class Unreplayable(Exception):
    """The reason why a call cannot be replayed, as a clause about the function: "it reads ..."."""


class Stale(Exception):
    """A tensor has another layout than was recorded, or overlaps another. Nothing has been changed."""


class Rerun(Exception):
    """A replay met an error before it changed anything. The function itself will say best what is wrong."""


class Ref(NamedTuple):
    """A view of a buffer. The offset and the strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(buffer: int, tensor: Tensor, offset: Any = 0) -> Ref:
        """Strides that never matter, those of one element or of none, are made the same for all tensors."""
        shape, strides = _layout(tensor.shape, tensor.stride())
        return Ref(buffer, tensor.dtype, 0 if 0 in shape else offset, shape, strides)

    @property
    def end(self) -> int:
        """The elements that the buffer needs for it."""
        return 0 if 0 in self.shape else self.offset + _span(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in pairs)

    def within(self, base: Tensor) -> Tensor:
        """This view, where ``base`` starts at the start of the buffer."""
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    usual = contiguous_strides(shape)
    kept = (usual[i] if size == 1 or 0 in shape else strides[i] for i, size in enumerate(shape))
    return tuple(shape), tuple(kept)


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclasses.dataclass
class Buffer:
    dtype: torch.dtype
    device: torch.device
    #: In elements.
    size: int = 0
    #: The view that an *input* is: a tensor that was there before the call, whose memory this buffer is.
    input: Any = None


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An argument that is compared by a key: a generator, or a tensor made from Python's numbers."""

    value: Any = dataclasses.field(compare=False)
    key: Any


@dataclasses.dataclass(frozen=True)
class PythonCall:
    """In place of an operator: a function without arguments that every replay calls."""

    function: Callable[[], Any]


@dataclasses.dataclass
class Op:
    """A call of an operator, or of a function that stands for several, with ``Ref``s for tensors."""

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    #: Flat, with None where the operator returned no tensor.
    results: list[Ref | None]
    written: list[Ref]
    #: The user's line.
    where: str = dataclasses.field(compare=False)

    @property
    def operator(self) -> Operator | None:
        return operator_of(self.func) if hasattr(self.func, "overloadpacket") else None

    @property
    def aten(self) -> Operator | None:
        """The operator, if it is one of torch's own."""
        operator = self.operator
        return operator if operator and operator.namespace == "aten" else None

    @property
    def is_python(self) -> bool:
        return isinstance(self.func, PythonCall)

    @property
    def equations(self) -> Any:
        """The function of tensors that stands for several operators, if it is a call of one."""
        return None if self.operator or self.is_python else self.func

    @property
    def name(self) -> str:
        if self.is_python:
            return self.func.function.__qualname__
        return str(self.func.overloadpacket) if self.operator else self.func.__name__

    def inputs(self) -> list[Ref]:
        return [each for each in flat([self.args, list(self.kwargs.values())]) if type(each) is Ref]

    def mapped(self, change: Callable[[Ref], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with ``change`` of each tensor."""
        args = [with_refs(value, change) for value in self.args]
        return args, {name: with_refs(value, change) for name, value in self.kwargs.items()}

    def translated(self, change: Callable[[Ref], Ref], where: str) -> Op:
        """The same operation on other views."""
        results, written = with_refs([self.results, self.written], change)
        return Op(self.func, *self.mapped(change), results, written, where)


def with_refs(value: Any, change: Callable[[Ref], Any]) -> Any:
    """An argument, or a list of them, with ``change`` of each tensor and the value of each ``Opaque``."""
    if type(value) is Ref:
        return change(value)
    if type(value) is list:
        return [with_refs(item, change) for item in value]
    return value.value if type(value) is Opaque else value


def flat(value: Any) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    if isinstance(value, (list, tuple)) and type(value) is not Ref:
        for item in value:
            yield from flat(item)
    else:
        yield value


@dataclasses.dataclass
class Trace:
    ops: list[Op] = dataclasses.field(default_factory=list)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)

    def add_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def new(self, shape: Sequence[int], dtype: torch.dtype, device: Any, strides: Any = None) -> Ref:
        """A view that has a new buffer to itself. By default it is contiguous."""
        ref = Ref(len(self.buffers), dtype, 0, tuple(shape), tuple(strides or contiguous_strides(shape)))
        self.add_buffer(Buffer(dtype, device, ref.end))
        return ref

    def whole(self, buffer: int) -> Ref:
        return Ref(buffer, self.buffers[buffer].dtype, 0, (self.buffers[buffer].size,), (1,))

    def used(self) -> set[int]:
        return {ref.buffer for op in self.ops for ref in op.inputs()}

    def written(self) -> set[int]:
        return {ref.buffer for op in self.ops for ref in op.written}


class Operator(NamedTuple):
    """What an operator's schema and tags say."""

    #: Without its namespace and overload.
    name: str
    namespace: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    #: Those of the written arguments that only receive a result.
    outs: tuple[str, ...]
    is_composite: bool
    is_random: bool

    def changed(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call writes."""
        given = dict(zip(self.arguments, args, strict=False)) | kwargs if self.written else {}
        values = [given.get(name) for name in self.written if given.get("training", True)]
        return [each for each in flat(values) if each is not None]


@functools.cache
def operator_of(func: Any) -> Operator:
    schema = _torch.schema_of(func)
    namespace, _, name = schema.name.partition("::")
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name and not written:
        written = ["running_mean", "running_var"]  # These schemas do not say so.
    return Operator(
        name,
        namespace,
        tuple(each.name for each in schema.arguments),
        tuple(written),
        tuple(each.name for each in schema.arguments if each.is_out),
        _torch.is_composite(func),
        torch.Tag.nondeterministic_seeded in func.tags,
    )
