"""torch's operators that reduce, multiply, index, join or draw, in the tape's instructions.

Each rule takes the operation's first result, which gives the builder and the result's layout, and then the
arguments of the ATen operator of its name. It returns None for a result that needs no more writing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rlrs._capture._elementwise import Rule, add, by_name, clamp
from rlrs._capture._values import BOOL, FLOAT, INT, Unsupported, Value, broadcast

Values = tuple[Value, ...]

_OUT_OF_RANGE = "An index is out of range"
_NOT_A_PROBABILITY = "A probability is not between 0 and 1"


def _extreme(op: str) -> Rule:
    def rule(out: Value, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return x.reduce(op)
        if type(dim) is not int:
            raise Unsupported
        return x.reduce(op, dim, keepdim), x.reduce(f"arg{op}", dim, keepdim)

    return rule


def _quantifier(op: str) -> Rule:
    def rule(out: Value, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
        return x.to(BOOL) if dim == [] else x.to(BOOL).reduce(op, dim, keepdim)

    return rule


def var_mean(out: Any, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Values:
    mean = x.mean(dim, True)
    # Taking off the mean's rounding error makes the variance of equal values zero, as it is in torch.
    centred = x - mean
    error = centred.mean(dim, True)
    centred, mean = centred - error, error.eq(error).choose(mean + error, mean)
    freedom = max(x.count(dim) - (1 if correction is None else correction), 0)
    variance = (centred * centred).sum(dim, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


def norm(
    out: Any, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if ord not in (1, 2, math.inf) or dtype not in (None, FLOAT):
        raise Unsupported
    if ord == 2 and x.count(dim) != 1:
        return (x * x).sum(dim, keepdim).sqrt()
    return x.abs().reduce("max" if ord == math.inf else "sum", dim, keepdim)


def logsumexp(out: Value, x: Value, dim: Any, keepdim: bool = False) -> Value:
    largest = x.to(FLOAT).reduce("max", dim, True)
    shift = largest.abs().eq(math.inf).choose(0.0, largest)
    return ((x - shift).exp().sum(dim, True).log() + shift).reshape(out.shape)


def _softmax(out: Value, x: Value, dim: int, half_to_float: bool) -> Value:
    grown = (x - x.reduce("max", dim, True)).exp()
    return grown / grown.sum(dim, True)


def _log_softmax(out: Value, x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - x.reduce("max", dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def native_layer_norm(out: Value, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Values:
    dims = list(range(x.ndim - len(shape), x.ndim))
    mean = x.mean(dims, True)
    centred = x - mean
    scale = 1 / ((centred * centred).mean(dims, True) + eps).sqrt()
    y = centred * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _reduced(losses: Value, reduction: int) -> Value:
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


def _share(x: Value, target: Value, reduction: int) -> float:
    """The weight of each term of a reduced loss."""
    return 1 / max(math.prod(broadcast([x.shape, target.shape])), 1) if reduction == 1 else 1


def smooth_l1_loss(out: Value, x: Value, target: Value, reduction: int = 1, beta: float = 1.0) -> Value:
    size = (x - target).abs()
    return _reduced((size < beta).choose(size * 0.5 * size / beta, size - 0.5 * beta), reduction)


def smooth_l1_loss_backward(out: Any, grad: Value, x: Value, y: Value, reduction: int, beta: float) -> Value:
    if not beta:
        raise Unsupported
    return clamp((x - y) / beta, -1, 1) * _share(x, y, reduction) * grad


def huber_loss(out: Value, x: Value, target: Value, reduction: int = 1, delta: float = 1.0) -> Value:
    size = (x - target).abs()
    return _reduced((size < delta).choose(size * 0.5 * size, (size - 0.5 * delta) * delta), reduction)


def binary_cross_entropy(out: Value, x: Value, y: Value, weight: Any = None, reduction: int = 1) -> Value:
    if x.shape != y.shape:
        raise Unsupported
    ((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)).check(RuntimeError, _NOT_A_PROBABILITY)
    losses = (y - 1) * (-x).log1p().maximum(-100) - y * x.log().maximum(-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


def product(left: Value, right: Value) -> Value:
    """Of two matrices, or of two batches of them."""
    if left.dtype is not FLOAT:
        raise Unsupported
    out = left.builder.new((*left.shape[:-1], right.shape[-1]), FLOAT)
    batches = [each if each.ndim == 3 else each.unsqueeze(0) for each in (out, left, right)]
    left.builder.emit("product", *batches)
    return out


def addmm(out: Value, x: Value, left: Value, right: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if not alpha:
        raise Unsupported  # Whether NaN in the factors counts is up to torch's library.
    result = product(left, right)
    result = result if alpha == 1 else result * alpha
    return add(result, x, beta) if beta else result


def _gather(table: Value, index: Value, error: type[Exception]) -> Value:
    """``table`` has dimensions that broadcast to those of ``index``, and then the one to index."""
    out = table.builder.new(index.shape, table.dtype)
    source = table.expand((*index.shape, table.shape[-1]))
    table.builder.emit("gather", out, source, index, failure=(error, _OUT_OF_RANGE))
    return out


def _scatter(table: Value, index: Value, source: Any, adds: bool, error: type[Exception]) -> None:
    if type(source) is not Value:
        source = table.builder.full((), source, table.dtype)
    rows, source = table.expand((*index.shape, table.shape[-1])), source.expand(index.shape)
    table.builder.emit("scatter", rows, source, index, adds, failure=(error, _OUT_OF_RANGE))


def _along(x: Value, dim: int, index: Value) -> Value:
    """``x`` as a table whose rows run along ``dim``, with a row for each element of ``index``."""
    if not x.ndim or index.ndim != x.ndim or index.dtype is not INT:
        raise Unsupported
    strides = list(x.ref.strides)
    stride, strides[dim] = strides[dim], 0
    return x.strided((*index.shape, x.shape[dim]), (*strides, stride))


def scatter(out: Value, x: Value, dim: int, index: Value, source: Any, *, adds: bool = False) -> Any:
    if type(source) is Value and source.ndim:
        if source.ndim != index.ndim:
            raise Unsupported
        source = source.strided(index.shape, source.ref.strides)
    if out.ref == x.ref:
        # In place, the cost must not follow the table. The operands are copied, as they may be parts of it.
        source = source.clone() if type(source) is Value else source
        return _scatter(_along(x, dim, index), index.clone(), source, adds, RuntimeError)
    result = x.clone()
    _scatter(_along(result, dim, index), index, source, adds, RuntimeError)
    return result


def _spread(index: Value, dim: int, shape: Sequence[int]) -> Value:
    """A vector of indices, repeated along the other dimensions of ``shape``."""
    if not shape:
        raise Unsupported
    strides = [0] * len(shape)
    strides[dim] = index.ref.strides[0] if index.ndim else 0
    return index.strided(shape, strides)


def index_select(out: Value, x: Value, dim: int, index: Value) -> Value:
    index = _spread(index, dim, out.shape)
    return _gather(_along(x, dim, index), index, IndexError)


def embedding(out: Value, weight: Value, indices: Value, *options: Any) -> Value:
    if indices.dtype is not INT:
        raise Unsupported
    return _gather(weight.moved(0), indices.unsqueeze(-1).expand(out.shape), IndexError)


def embedding_dense_backward(
    out: Value, grad: Value, indices: Value, count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Value:
    if scale_grad_by_freq or indices.dtype is not INT:
        raise Unsupported
    result, indices = out.builder.full(out.shape, 0, out.dtype), indices.unsqueeze(-1).expand(grad.shape)
    grad = grad if padding_idx < 0 else indices.eq(padding_idx).choose(0, grad)
    _scatter(result.moved(0), indices, grad, True, IndexError)
    return result


def _linear_index(x: Value, indices: list[Value | None]) -> tuple[Value, Value]:
    """Indexing by tensors in adjacent dimensions, as a table and one index into its rows."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    are_adjacent = dims == list(range(dims[0], dims[-1] + 1))
    if not are_adjacent or any(index.dtype is not INT for index in given) or not x.count():
        raise Unsupported
    offset: Any = 0
    for dim, index in zip(dims, given, strict=True):
        size = x.shape[dim]
        ((index >= -size) & (index < size)).check(IndexError, _OUT_OF_RANGE)
        offset = (index < 0).choose(index + size, index) * x.ref.strides[dim] + offset
    before, after = slice(dims[0]), slice(dims[-1] + 1, None)
    shape = (*x.shape[before], *offset.shape, *x.shape[after])
    span = 1 + sum((x.shape[dim] - 1) * x.ref.strides[dim] for dim in dims)
    table = x.strided((*shape, span), (*x.ref.strides[before], *[0] * offset.ndim, *x.ref.strides[after], 1))
    return table, offset.reshape((*offset.shape, *[1] * len(x.shape[after]))).expand(shape)


def index_put(
    out: Value, x: Value, indices: list[Any], values: Value, accumulate: bool = False, *_: Any
) -> Any:
    if len(indices) == 1 and indices[0].dtype is BOOL and values.count() == 1 and not accumulate:
        mask = indices[0].reshape((*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)))
        return mask.choose(values.reshape(()), x)
    if out.ref == x.ref:
        return _scatter(*_linear_index(x, indices), values.clone(), accumulate, IndexError)
    result = x.clone()
    _scatter(*_linear_index(result, indices), values, accumulate, IndexError)
    return result


def _view_backward(view: Callable[..., torch.Tensor]) -> Rule:
    """Zeros, with the gradient where ``view`` took its elements from."""

    def rule(out: Value, grad: Value, sizes: list[int], *arguments: Any) -> Value:
        result = out.builder.full(out.shape, 0, out.dtype)
        part = view(torch.empty(sizes, device="meta"), *arguments)
        if part.numel():
            out.builder.copy(result.strided(part.shape, part.stride(), int(part.storage_offset())), grad)
        return result

    return rule


def constant_pad_nd(out: Value, x: Value, pad: list[int], value: Any = 0) -> Value:
    result = inner = out.builder.full(out.shape, value, out.dtype)
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        size = max(x.shape[dim] + min(before, 0) + min(after, 0), 0)
        x, inner = x.narrow(dim, max(-before, 0), size), inner.narrow(dim, max(before, 0), size)
    out.builder.copy(inner, x)
    return result


def cat(out: Value, parts: list[Value], dim: int = 0) -> Value:
    result, start = out.builder.new(out.shape, out.dtype), 0
    for part in parts:
        if part.count():
            out.builder.copy(result.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]
    return result


def roll(out: Value, x: Value, shifts: list[int], dims: Sequence[int] = ()) -> Value:
    if not dims or not x.count():
        raise Unsupported
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = cat(out, [x.narrow(dim, cut, x.shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def flip(out: Value, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = index_select(out, x, dim, out.builder.constant(torch.arange(x.shape[dim] - 1, -1, -1)))
    return x


def repeat(out: Value, x: Value, repeats: list[int]) -> Value:
    x = x.expand((*[1] * (len(repeats) - x.ndim), *x.shape))
    shape = [each for pair in zip(repeats, x.shape, strict=True) for each in pair]
    return x.strided(shape, [each for stride in x.ref.strides for each in (0, stride)]).reshape(out.shape)


def linear_scan(out: Value, a: Value, b: Value, ends: Value, dim: int, forward: bool = False) -> Value:
    if not a.ndim:
        return a
    a, b, ends = (each.expand(out.shape).moved(dim) for each in (a, b, ends))
    result = out.builder.new(a.shape, a.dtype)
    out.builder.emit("scan", result, a, b, ends, forward)
    return result.moved(-1, dim)


def cumsum(out: Value, x: Value, dim: int, dtype: Any = None) -> Value:
    if out.dtype is BOOL:
        raise Unsupported
    one, never = out.builder.full((), 1, out.dtype), out.builder.full((), False, BOOL)
    return linear_scan(out, x.to(out.dtype), one, never, dim, True)


def _draws(out: Value, method: str, *arguments: Any, generator: Any = None, **options: Any) -> Value:
    """What ``method`` fills a tensor like the result with: the numbers that torch's operator draws."""
    if any(type(each) is Value for each in arguments):
        raise Unsupported
    return out.builder.draw(out.ref, method, generator, *arguments)


def normal(out: Value, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Value:
    if type(std) is not Value:
        noise = _draws(out, "normal_", 0 if type(mean) is Value else mean, std, **options)
        return noise + mean if type(mean) is Value else noise
    (std >= 0).check(RuntimeError, "A normal distribution's deviation is negative or NaN")
    return _draws(out, "normal_", **options) * std + mean


def bernoulli(out: Value, x: Value, p: Any = None, **options: Any) -> Value:
    """Without ``p`` the probabilities are ``x``; but not in place, where they are a half."""
    if isinstance(p, (int, float)):
        return _draws(out, "bernoulli_", p, **options)
    p = x if p is None else p
    if p.dtype is not FLOAT or not out.ref.is_contiguous:
        raise Unsupported
    ((p >= 0) & (p <= 1)).check(RuntimeError, _NOT_A_PROBABILITY)
    return _draws(out.builder.new(out.shape, FLOAT), "uniform_", **options) < p


def multinomial(out: Value, p: Value, count: int, replacement: bool = False, **options: Any) -> Value:
    if count != 1:
        raise Unsupported
    message = "A probability is infinite, NaN or negative, or all are zero"
    ((p >= 0) & (p < math.inf)).check(RuntimeError, message)
    (p.sum(-1) > 0).check(RuntimeError, message)
    # The noise is drawn in the order of its memory, which torch lays out like the probabilities.
    strides = torch.empty_like(torch.empty_strided(p.shape, p.ref.strides, device="cpu")).stride()
    return (p / _draws(p.strided(p.shape, strides), "exponential_", **options)).reduce("argmax", -1, True)


def randint(out: Value, *arguments: Any, **options: Any) -> Value:
    bounds = [each for each in arguments if type(each) is int]
    if len(bounds) != len(arguments) - 1:
        raise Unsupported
    return _draws(out, "random_", *[0, *bounds][-2:], **options)


def _fills(number: Any) -> Rule:
    return lambda out, *arguments, **options: number


RULES: dict[str, Rule] = {
    **by_name(var_mean, logsumexp, _softmax, _log_softmax, native_layer_norm, cumsum, linear_scan, addmm),
    **by_name(smooth_l1_loss, smooth_l1_loss_backward, huber_loss, binary_cross_entropy),
    **by_name(index_select, embedding, embedding_dense_backward, index_put),
    **by_name(cat, roll, flip, repeat, constant_pad_nd),
    **by_name(bernoulli, multinomial, randint, normal),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "_efficientzerotensor"), _fills(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _fills(1)),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _fills(None)),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda out, *given, **_: given[-1]),
    **dict.fromkeys(("rand", "rand_like"), lambda out, _, **options: _draws(out, "uniform_", **options)),
    **dict.fromkeys(("randn", "randn_like"), lambda out, _, **options: _draws(out, "normal_", **options)),
    **{
        name: lambda out, _, *arguments, method=name, **options: _draws(out, method, *arguments, **options)
        for name in ("normal_", "uniform_", "exponential_", "random_")
    },
    "bernoulli_": lambda out, x, p=0.5, **options: bernoulli(out, x, p, **options),
    "randint_like": randint,
    "randperm": lambda out, count, **options: _draws(out, "randperm", count, **options),
    "sum": lambda out, x, dim=None, keepdim=False, dtype=None: x.to(out.dtype).sum(dim, keepdim),
    "mean": lambda out, x, dim=None, keepdim=False, dtype=None: x.to(dtype).mean(dim, keepdim),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "amax": lambda out, x, dim=None, keepdim=False: x.reduce("max", dim, keepdim),
    "amin": lambda out, x, dim=None, keepdim=False: x.reduce("min", dim, keepdim),
    "aminmax": lambda out, x, dim=None, keepdim=False: [x.reduce(op, dim, keepdim) for op in ("min", "max")],
    "argmax": lambda out, x, dim=None, keepdim=False: x.reduce("argmax", dim, keepdim),
    "argmin": lambda out, x, dim=None, keepdim=False: x.reduce("argmin", dim, keepdim),
    **dict.fromkeys(("all", "_is_all_true"), _quantifier("min")),
    **dict.fromkeys(("any", "_is_any_true"), _quantifier("max")),
    "var": lambda *arguments, **options: var_mean(*arguments, **options)[0],
    "std": lambda *arguments, **options: var_mean(*arguments, **options)[0].sqrt(),
    "std_mean": lambda *arguments, **options: ((both := var_mean(*arguments, **options))[0].sqrt(), both[1]),
    "linalg_vector_norm": norm,
    "_foreach_norm": lambda out, x, ord=2, dtype=None: norm(out, x, ord, dtype=dtype),
    "_softmax_backward_data": lambda out, grad, y, dim, dtype: y * (grad - (grad * y).sum(dim, True)),
    "_log_softmax_backward_data": lambda out, grad, y, dim, dtype: grad - y.exp() * grad.sum(dim, True),
    "mse_loss": lambda out, x, target, reduction=1: _reduced((gap := x - target) * gap, reduction),
    "mse_loss_backward": lambda out, grad, x, y, reduction: (x - y) * (2 * _share(x, y, reduction)) * grad,
    **dict.fromkeys(("mm", "bmm"), lambda out, left, right: product(left, right)),
    "baddbmm": addmm,
    "mv": lambda out, matrix, vector: product(matrix, vector.unsqueeze(1)).reshape(out.shape),
    "dot": lambda out, x, y: (x * y).sum(),
    "gather": lambda out, x, dim, index, **_: _gather(_along(x, dim, index), index, RuntimeError),
    "scatter": lambda out, x, dim, index, source: scatter(out, x, dim, index, source),
    "scatter_add": lambda *arguments: scatter(*arguments, adds=True),
    "index_add": lambda out, x, dim, at, y: scatter(out, x, dim, _spread(at, dim, y.shape), y, adds=True),
    "index": lambda out, x, indices: _gather(*_linear_index(x, indices), IndexError),
    "select_backward": _view_backward(torch.select),
    "slice_backward": _view_backward(torch.ops.aten.slice),
    "diagonal_backward": _view_backward(torch.diagonal),
    "_index_put_impl": index_put,
    "stack": lambda out, parts, dim=0: cat(out, [part.unsqueeze(dim) for part in parts], dim),
}
