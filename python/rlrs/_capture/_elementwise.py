"""torch's elementwise operators, in the tape's arithmetic.

Each rule has the arguments of the ATen operator of its name, and serves its in-place, ``out=`` and
``_foreach_`` forms too. A tensor is a ``Value``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rlrs._capture._values import BOOL, FLOAT, INT, Unsupported, Value, promoted

Rule = Callable[..., Any]


def by_name(*rules: Rule) -> dict[str, Rule]:
    return {rule.__name__: rule for rule in rules}


def _rounding(op: str) -> Rule:
    return lambda x: x.builder.map(op, x) if x.dtype is FLOAT else x


def _of_flags(rule: Rule) -> Rule:
    def bitwise(*operands: Any) -> Value:
        if promoted(operands) is not BOOL:
            raise Unsupported
        return rule(*operands)

    return bitwise


def add(x: Any, y: Any, alpha: Any = 1) -> Value:
    if alpha == 1:
        return x + y
    if promoted([x, y]) is BOOL:
        raise Unsupported  # torch makes ``alpha`` a boolean too.
    return y.mul_add(alpha, x) if type(y) is Value and y.dtype is FLOAT else x + y * alpha


def sub(x: Any, y: Any, alpha: Any = 1) -> Value:
    return x - y if alpha == 1 else add(x, y, -alpha)


def div(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Unsupported
    return x / y


def remainder(x: Value, y: Any) -> Value:
    if promoted([x, y]) is INT and (type(y) is Value or not y):
        raise Unsupported  # torch raises on a divisor of zero.
    return x % y


def power(x: Any, y: Any) -> Value:
    if type(y) is not Value and y in (1, 2, 3) and (x.dtype is FLOAT or type(y) is int):
        return x if y == 1 else x * x if y == 2 else x * x * x
    if promoted([x, y]) is not FLOAT:
        raise Unsupported
    if type(y) is not Value and y in (0.5, -0.5, -1, -2):
        return x.sqrt() if y == 0.5 else 1 / (x.sqrt() if y == -0.5 else x if y == -1 else x.to(FLOAT) * x)
    return (x if type(x) is Value else y).builder.map("pow", x, y)


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, so that a weight of 1 gives ``end`` exactly."""
    if type(weight) is Value:
        near = weight.abs() < 0.5
        return (end - start).mul_add(near.choose(weight, weight - 1), near.choose(start, end))
    weight, near = (weight, start) if abs(weight) < 0.5 else (weight - 1, end)
    return (end - start).mul_add(weight, near)


def addcmul(x: Value, y: Value, z: Value, value: Any = 1) -> Value:
    if promoted([x, y, z]) is FLOAT:
        return (y if value == 1 else y.to(FLOAT) * value).mul_add(z, x)
    return x + y * z * _as(value, promoted([x, y, z]))


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x.to(FLOAT)).exp())


def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if beta == 1:
        return (x > threshold).choose(x, x.exp().log1p())
    scaled = x * beta
    return (scaled > threshold).choose(x, scaled.exp().log1p() / beta)


def softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    scaled = x if beta == 1 else x * beta
    grown = scaled.exp()
    return (scaled > threshold).choose(grad, grad * grown / (grown + 1))


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x * x * x).mul_add(0.044715, x) * math.sqrt(2 / math.pi)).tanh() + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x > 0).choose(x * scale, (x * input_scale).expm1() * (alpha * scale))


def atanh(x: Value) -> Value:
    size = x.abs()
    value = (size * 2 / (1 - size)).log1p() * 0.5
    return (x < 0).choose(-value, value)


def logaddexp(x: Value, y: Value) -> Value:
    return x.eq(y).choose(x + math.log(2), x.maximum(y) + (-(x - y).abs()).exp().log1p())


def xlogy(x: Value, y: Value) -> Value:
    if type(x) is not Value or type(y) is not Value:
        raise Unsupported
    return (x.eq(0) & y.eq(y)).choose(0.0, x * y.log())


def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if x.dtype is not FLOAT:
        return x
    largest = (2 - 2**-23) * 2.0**127
    finite = x.eq(math.inf).choose(largest if posinf is None else posinf, x)
    finite = x.eq(-math.inf).choose(-largest if neginf is None else neginf, finite)
    return x.ne(x).choose(nan or 0.0, finite)


RULES: dict[str, Rule] = {
    **{op: getattr(Value, op) for op in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "abs")},
    **{op: getattr(Value, op) for op in ("eq", "ne", "maximum", "minimum")},
    **{op: getattr(operator, op) for op in ("neg", "mul", "lt", "le", "gt", "ge")},
    **{op: _rounding(op) for op in ("floor", "trunc", "round")},
    **by_name(add, sub, div, remainder, clamp, lerp, addcmul, sign, sigmoid),
    **by_name(softplus, softplus_backward, gelu, elu, atanh, logaddexp, xlogy, nan_to_num),
    "sin": lambda x: x.builder.map("sin", x.to(FLOAT)),
    "cos": lambda x: x.builder.map("cos", x.to(FLOAT)),
    "ceil": lambda x: -x.builder.map("floor", -x) if x.dtype is FLOAT else x,
    "sgn": sign,
    "pow": power,
    **dict.fromkeys(("clone", "_to_copy"), lambda x, **options: x),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: 0,
    "rsub": lambda x, y, alpha=1: sub(y, x, alpha),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "addcdiv": lambda x, y, z, value=1: x + y.to(FLOAT) * value / z,
    "clamp_min": Value.maximum,
    "clamp_max": Value.minimum,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.abs().eq(math.inf),
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda x, y: x.to(BOOL) & y.to(BOOL),
    "logical_or": lambda x, y: x.to(BOOL) | y.to(BOOL),
    "logical_xor": lambda x, y: x.to(BOOL).ne(y.to(BOOL)),
    "bitwise_not": _of_flags(lambda x: x.eq(False)),
    "bitwise_and": _of_flags(Value.__and__),
    "bitwise_or": _of_flags(Value.__or__),
    "bitwise_xor": _of_flags(Value.ne),
    "where": Value.choose,
    "masked_fill": lambda x, mask, value: mask.choose(_as(value, x.dtype), x),
    "relu": lambda x: x.maximum(0),
    "threshold": lambda x, threshold, value: (x <= _as(threshold, x.dtype)).choose(_as(value, x.dtype), x),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).choose(0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "leaky_relu": lambda x, negative_slope=0.01: (x > 0).choose(x, x * negative_slope),
    "hardtanh": lambda x, min_val=-1, max_val=1: clamp(x, _as(min_val, x.dtype), _as(max_val, x.dtype)),
    "hardshrink_backward": lambda grad, x, bound: (x.abs() <= bound).choose(0, grad),
    "softshrink_backward": lambda grad, x, bound: (x.abs() <= bound).choose(0, grad),
    "silu": lambda x: x / (1 + (-x).exp()),
    "mish": lambda x: x * x.exp().log1p().tanh(),
}


def _as(number: Any, dtype: torch.dtype) -> Any:
    if type(number) is Value:
        return number.to(dtype)
    if dtype is INT and not math.isfinite(number):
        raise Unsupported
    return {FLOAT: float, INT: int, BOOL: bool}[dtype](number)
