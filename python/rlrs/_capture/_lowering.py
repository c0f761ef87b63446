"""Turning recorded operations into a tape's instructions, or else into calls back to torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlrs._capture import _elementwise, _structured
from rlrs._capture._expansions import expand, expansion_of, linear_scan
from rlrs._capture._trace import OUTSIDE_SUPPORT, Op, Ref, Trace, flat
from rlrs._capture._values import Builder, Unsupported, Value

# Operators whose result is the same at every call.
_CONSTANT = {"arange", "linspace", "logspace", "eye", "tril_indices", "triu_indices"}


class Lowering(Builder):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        #: Buffers that a rule computed a result in, and the result's own, which they are to become.
        self.renamed: dict[int, int] = {}
        #: For each instruction, the operation that it comes from.
        self.sources: list[Op] = []
        for op in trace.ops:
            self._add(op)

    def _add(self, op: Op) -> None:
        if not self._attempt(op):
            steps = op.equations and expand(op, op.equations, self.trace)
            for step in steps or ():
                self._add(step)
            if steps is None:
                self.emit("call", op)
                self.may_draw &= op.is_python or bool(op.aten and not op.aten.is_random)
        self.sources += [op] * (len(self.instructions) - len(self.sources))

    def _attempt(self, op: Op) -> bool:
        """Adds instructions for all of ``op``, or nothing."""
        marks = len(self.instructions), len(self.draws), len(self.renamed)
        try:
            self._lower(op)
        except Unsupported:
            del self.instructions[marks[0] :], self.draws[marks[1] :]
            while len(self.renamed) > marks[2]:
                self.renamed.popitem()
            return False
        return True

    def _lower(self, op: Op) -> None:
        name = op.aten.name if op.aten else "linear_scan" if op.func is linear_scan else ""
        if op.kwargs.get("pin_memory") or op.is_python:
            raise Unsupported
        if name == "empty" and not op.written and not any(ref and ref.end for ref in op.results):
            return None  # Of any dtype: batch normalization asks for no bytes.
        base = name.removeprefix("_foreach_").removesuffix("_")
        rule = _structured.RULES.get(name) or _structured.RULES.get(name.removesuffix("_"))
        if not (rule or base in _elementwise.RULES or name in _CONSTANT or name == "_assert_async"):
            return self._lower_expanded(op)
        args, kwargs = op.mapped(lambda ref: Value(self, ref))
        for each in op.operator.outs if op.operator else ():
            del kwargs[each]
        outs = [Value(self, ref) for ref in op.written or op.results if ref is not None]
        if name == "_assert_async":
            if len(args) > 1:
                return args[0].check(RuntimeError, args[1].rstrip("."))
            return args[0].check(ValueError, OUTSIDE_SUPPORT)
        if name in _CONSTANT or (args and isinstance(args[0], Tensor)):
            if op.inputs():
                raise Unsupported
            return self._assign(outs[0], self.constant(op.func(*args, **kwargs)), op)
        if not name.startswith("_foreach_"):
            return self._apply(rule, base, op, outs, args, kwargs)
        if base in ("addcmul", "addcdiv") and type(args[-1]) is Value:
            raise Unsupported  # A tensor of one number for each member.
        for i, out in enumerate(outs):
            members = [each[i] if type(each) is list else each for each in args]
            self._apply(rule, base, op, [out], members, kwargs)
        return None

    def _lower_expanded(self, op: Op) -> None:
        function = expansion_of(op)
        # Zeros of any other dtype would be made in vain.
        for ref in op.inputs():
            Value(self, ref)
        steps = function and expand(op, function, self.trace)
        if steps is None:
            raise Unsupported
        for step in steps:
            self._lower(step)

    def _apply(self, rule: Any, name: str, op: Op, outs: list[Value], args: list[Any], kwargs: Any) -> None:
        first = len(self.trace.buffers)
        try:
            if rule:
                results = rule(outs[0], *args, **kwargs)
            else:
                outs, args = _in_memory_order(outs[0], args)
                results = _elementwise.RULES[name](*args, **kwargs)
        except (TypeError, AttributeError) as error:  # An overload that the rule does not know.
            raise Unsupported from error
        results = list(flat(results))
        if len(results) != len(outs):
            raise Unsupported
        for out, result in zip(outs, results, strict=True):
            if result is not None:
                self._assign(out, result, op, first)

    def _assign(self, out: Value, result: Any, op: Op, first: int | None = None) -> None:
        """Buffers from ``first`` on are the rule's own, so one can become the result's without a copy."""
        if type(result) is Value and first is not None and not op.written:
            ref, buffers = result.ref, self.trace.buffers
            taken = self.renamed, self.constants, [draw.ref.buffer for draw in self.draws[-1:]]
            fits = _same_layout(ref, out.ref) and buffers[ref.buffer].size <= buffers[out.ref.buffer].size
            if fits and ref.buffer >= first and not any(ref.buffer in each for each in taken):
                self.renamed[ref.buffer] = out.ref.buffer
                return
        self.copy(out, result)


def _same_layout(a: Ref, b: Ref) -> bool:
    dims = zip(a.shape, a.strides, b.strides, strict=True)
    return a[1:4] == b[1:4] and all(size == 1 or x == y for size, x, y in dims)


def _in_memory_order(out: Value, args: Sequence[Any]) -> tuple[list[Value], list[Any]]:
    """The operands of an elementwise operation, permuted alike so that the result is written in order."""
    if out.ref.is_contiguous:
        return [out], list(args)
    order = sorted(range(out.ndim), key=lambda dim: -out.ref.strides[dim])
    permuted = [x.expand(out.shape).permute(order) if type(x) is Value and x.ndim else x for x in args]
    return [out.permute(order)], permuted
