"""Symbolic tensors, whose arithmetic writes the instructions of a tape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlrs._capture._trace import Ref, Trace, contiguous_strides

FLOAT, INT, BOOL = NATIVE = torch.float32, torch.int64, torch.bool
_CPU = torch.device("cpu")
_OF_FLOATS = {"sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "div", "pow", "mul_add"}
_COMPARISONS = {"eq", "ne", "lt", "le"}


class Unsupported(Exception):
    """The tape cannot do this, so torch will."""


class Instruction(NamedTuple):
    #: A method of the extension's ``Tape``, and its arguments, with ``Ref``s for views.
    kind: str
    arguments: tuple[Any, ...]
    #: The class and the message of the error to raise if it fails.
    failure: tuple[type[Exception], str] | None = None


class Draw(NamedTuple):
    """An input that torch's generator fills before each replay, through a method of tensors."""

    ref: Ref
    method: str
    arguments: tuple[Any, ...]


class Builder:
    """The instructions of a tape so far. New buffers are added to ``trace``."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Tensor] = {}
        self.draws: list[Draw] = []
        #: Draws are made before all else. That keeps their order until an operator in torch draws too.
        self.may_draw = True

    def emit(self, kind: str, *arguments: Any, failure: tuple[type[Exception], str] | None = None) -> None:
        plain = tuple(each.ref if type(each) is Value else each for each in arguments)
        self.instructions.append(Instruction(kind, plain, failure))

    def new(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Value:
        return Value(self, self.trace.new(shape, dtype, _CPU, strides))

    def constant(self, tensor: Tensor) -> Value:
        if tensor.dtype not in NATIVE:
            raise Unsupported
        value = self.new(tensor.shape, tensor.dtype)
        self.constants[value.ref.buffer] = tensor.contiguous()
        return value

    def full(self, shape: Sequence[int], source: Any, dtype: torch.dtype) -> Value:
        """A new value that holds ``source``, a number or a value."""
        return self.copy(self.new(shape, dtype), source)

    def draw(self, like: Ref, method: str, *arguments: Any) -> Value:
        if not self.may_draw or like.dtype not in NATIVE:
            raise Unsupported
        value = self.new(like.shape, like.dtype, like.strides)
        self.draws.append(Draw(value.ref, method, arguments))
        return value

    def _operand(self, operand: Any, shape: Sequence[int], is_int: bool) -> Any:
        if type(operand) is Value:
            if (operand.dtype is INT) != is_int:
                operand = self.full(shape, operand, INT if is_int else FLOAT)
            return operand.expand(shape).ref
        if not isinstance(operand, (int, float)) or (is_int and not -(2**63) <= operand < 2**63):
            raise Unsupported
        return int(operand) if is_int else float(operand)

    def copy(self, out: Value, source: Any) -> Value:
        if type(source) is not Value:
            source = self._operand(bool(source) if out.dtype is BOOL else source, (), out.dtype is INT)
        else:
            source = source.expand(out.shape).ref
        self.emit("map", "copy", out, [source])
        return out

    def map(self, op: str, *operands: Any) -> Value:
        """An elementwise operation, with torch's broadcasting and promotion."""
        shape = broadcast([each.shape for each in operands if type(each) is Value])
        conditions = operands[: op == "where"]
        dtype = FLOAT if op in _OF_FLOATS else promoted(operands[len(conditions) :])
        inputs = [self._operand(each, shape, False) for each in conditions]
        inputs += [self._operand(each, shape, dtype is INT) for each in operands[len(conditions) :]]
        out = self.new(shape, BOOL if op in _COMPARISONS else dtype)
        self.emit("map", op, out, inputs)
        return out


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in columns)


def promoted(operands: Sequence[Any]) -> torch.dtype:
    kinds = {each.dtype if type(each) is Value else type(each) for each in operands}
    return FLOAT if kinds & {FLOAT, float} else INT if kinds & {INT, int} else BOOL


def _operator(op: str, *, reflected: bool = False) -> Any:
    def method(self: Value, *others: Any) -> Value:
        return self.builder.map(op, *others, self) if reflected else self.builder.map(op, self, *others)

    return method


class Value:
    """A view, with the methods of a tensor that the rules need."""

    __slots__ = ("builder", "dtype", "ndim", "ref", "shape")

    def __init__(self, builder: Builder, ref: Ref) -> None:
        if ref.dtype not in NATIVE:
            raise Unsupported
        self.builder, self.ref = builder, ref
        self.shape, self.ndim, self.dtype = ref.shape, len(ref.shape), ref.dtype

    __add__, __sub__, __mul__ = map(_operator, ("add", "sub", "mul"))
    __truediv__, __mod__ = map(_operator, ("div", "remainder"))
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _operator("sub", reflected=True), _operator("div", reflected=True)
    __lt__, __le__, eq, ne = map(_operator, ("lt", "le", "eq", "ne"))
    __gt__, __ge__ = _operator("lt", reflected=True), _operator("le", reflected=True)
    __neg__, abs, maximum, minimum = map(_operator, ("neg", "abs", "max", "min"))
    #: Of booleans.
    __and__, __or__ = _operator("mul"), _operator("max")
    exp, expm1, log, log1p = map(_operator, ("exp", "expm1", "log", "log1p"))
    sqrt, tanh, erf = map(_operator, ("sqrt", "tanh", "erf"))
    #: ``self * a + b``, and ``a if self else b``.
    mul_add, choose = _operator("mul_add"), _operator("where")

    def __bool__(self) -> bool:
        raise Unsupported

    def to(self, dtype: torch.dtype | None) -> Value:
        return self if dtype is None or dtype is self.dtype else self.builder.full(self.shape, self, dtype)

    def strided(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> Value:
        ref = self.ref._replace(offset=self.ref.offset + skipped, shape=tuple(shape), strides=tuple(strides))
        return Value(self.builder, ref)

    def expand(self, shape: Sequence[int]) -> Value:
        if self.shape == tuple(shape):
            return self
        extra = len(shape) - self.ndim
        if extra < 0 or any(size not in (1, to) for size, to in zip(self.shape, shape[extra:], strict=True)):
            raise Unsupported
        kept = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.ref.strides, strict=True)]
        return self.strided(shape, [0] * extra + kept)

    def permute(self, order: Sequence[int]) -> Value:
        """Dimensions that are left out are taken at index zero."""
        return self.strided([self.shape[dim] for dim in order], [self.ref.strides[dim] for dim in order])

    def moved(self, dim: int, to: int = -1) -> Value:
        order = [each for each in range(self.ndim) if each != dim % self.ndim]
        order.insert(to % self.ndim, dim % self.ndim)
        return self.permute(order)

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.ndim + 1
        shape, strides = self.shape, self.ref.strides
        return self.strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def narrow(self, dim: int, start: int, size: int) -> Value:
        shape, dim = list(self.shape), dim % self.ndim
        shape[dim] = size
        return self.strided(shape, self.ref.strides, start * self.ref.strides[dim] if size else 0)

    def clone(self) -> Value:
        return self.builder.full(self.shape, self, self.dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        return (self if self.ref.is_contiguous else self.clone()).strided(shape, contiguous_strides(shape))

    def dims(self, dims: Any) -> list[int]:
        """An argument that names dimensions, as a list. None and no dimensions stand for all."""
        if dims is None or dims == [] or not self.ndim:
            return list(range(self.ndim))
        return sorted(dim % self.ndim for dim in ([dims] if isinstance(dims, int) else dims))

    def count(self, dims: Any = None) -> int:
        return math.prod(self.shape[dim] for dim in self.dims(dims))

    def reduce(self, op: str, dims: Any = None, keepdim: bool = False) -> Value:
        dims = self.dims(dims)
        kept = [dim for dim in range(self.ndim) if dim not in dims]
        if op != "sum" and not self.count(dims):
            raise Unsupported
        if self.count(dims) == 1 and not op.startswith("arg"):
            return self if keepdim else self.permute(kept)
        out = self.builder.new([self.shape[dim] for dim in kept], INT if op.startswith("arg") else self.dtype)
        self.builder.emit("reduce", op, out, self.permute(kept + dims))
        with_ones = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return out.reshape(with_ones) if keepdim else out

    def sum(self, dims: Any = None, keepdim: bool = False) -> Value:
        return self.to(INT if self.dtype is BOOL else None).reduce("sum", dims, keepdim)

    def mean(self, dims: Any = None, keepdim: bool = False) -> Value:
        return self.sum(dims, keepdim) / self.count(dims)

    def check(self, error: type[Exception], message: str) -> None:
        self.builder.emit("check", self.to(BOOL), failure=(error, message))
