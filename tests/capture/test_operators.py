"""Each operator that a replay does by itself gives what eager torch gives, and the others call torch."""

import itertools
import math
import re

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as N

import rlrs

from .operators import (
    FLAGS,
    INTS,
    LAYOUTS,
    ODD,
    POSITIVE,
    SPECIAL,
    B,
    F,
    I,
    X,
    accepted,
    cases,
    check,
    index,
    methods,
    tensor,
    together,
    with_gradients,
)

UNARY = methods("""
    abs neg sign sgn sqrt rsqrt reciprocal square exp expm1 log log1p sin cos tanh atanh erf sigmoid floor
    ceil round trunc nan_to_num isnan isinf isfinite logical_not clone relu relu6 leaky_relu elu selu celu
    silu mish softplus softsign logsigmoid hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink
""") | {
    "gelu": lambda x: N.gelu(x.clamp(-1e4, 1e4)),  # At infinity, torch's own kernels disagree.
    "gelu_tanh": lambda x: N.gelu(x.clamp(-1e4, 1e4), approximate="tanh"),
    "steep_softplus": lambda x: N.softplus(x, 2.5, 4),
    "other_elu": lambda x: N.elu(x, 0.3),
    "other_hardtanh": lambda x: N.hardtanh(x, -0.5, 2.5),
    "logit": lambda x: [x.detach().logit(), x.detach().logit(0.1)],
    "threshold": lambda x: N.threshold(x, 0.5, -2.0),
    "replaced": lambda x: x.nan_to_num(1, 2, 3),
    "clamps": lambda x: [x.clamp(-1, 2.5), x.clamp(min=0.5), x.clamp(max=1), x.clamp(2, 1), x.clamp_min(0)],
    "powers": lambda x: [x**power for power in (0, 1, 2, 3, 4, 2.0, 0.5, 1.5, -0.5, -1.0, -2.0)] + [2.0**x],
    "casts": lambda x: [x.float(), x.bool(), x.clamp(-9, 9).nan_to_num().long()],
}
BINARY = methods("""
    add sub rsub mul div maximum minimum clamp_min clamp_max eq ne lt le gt ge logical_and logical_or
    logical_xor logaddexp xlogy
""") | {
    "add_scaled": lambda x, y: torch.add(x, y, alpha=-1),
    "sub_scaled": lambda x, y: torch.sub(x, y, alpha=3),
    "rsub_scaled": lambda x, y: torch.rsub(x, y, alpha=2),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=-0.5),
    "pow": torch.pow,
    "remainder": torch.remainder,
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_xor": torch.bitwise_xor,
}
# With integers or booleans these may be left to torch, which alone has the bits and the errors.
PARTLY = [BINARY[name] for name in ("pow", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor", "xlogy")]
PARTLY += [BINARY["addcmul"], BINARY["add_scaled"], UNARY["powers"]]


@cases("function", **UNARY)
def test_a_function_of_one_tensor_and_its_gradient_match_in_every_layout(function):
    makers = [tensor(3, 37, layout=layout) for layout in LAYOUTS] + [tensor(), tensor(0, 3)]
    check(with_gradients(lambda *tensors: [function(each) for each in tensors]), *makers)


@cases("function", **UNARY)
def test_a_function_of_one_tensor_matches_at_edges_infinities_and_nan(function):
    check(function, ODD)
    check(with_gradients(function), tensor(9, 40, values=[x for x in SPECIAL if abs(x) < 50]))
    for make in (INTS, FLAGS):
        if accepted(function, make):
            check(function, make, in_torch=None if function in PARTLY else ())


@cases("function", **BINARY)
def test_a_function_of_two_promotes_as_torch_does(function):
    def operands(dtype):
        numbers = {F: [2.5, 0.0, -math.inf], I: [3, 1], B: [True]}[dtype]
        values = {F: SPECIAL, I: [1, 2, 3, 7] if function in PARTLY else [-3, 0, 1, 2**40 + 1], B: None}
        makers = [tensor(*shape, dtype=dtype, values=values[dtype]) for shape in ((9, 40), ())]
        return makers + [lambda number=number: number for number in numbers]

    for left, right in itertools.product((F, I, B), repeat=2):
        if function is torch.remainder and right is B:
            continue
        pairs = [(x, y) for x in operands(left)[:3] for y in operands(right) if accepted(function, x, y)]
        pairs = [(x, y) for x, y in pairs if torch.is_tensor(x()) or torch.is_tensor(y())]
        makers = [lambda x=x, y=y: (x(), y()) for x, y in pairs]
        check_pairs(function, makers, None if function in PARTLY else ())


def check_pairs(function, makers, in_torch):
    numbers = [[None if torch.is_tensor(each) else each for each in make()] for make in makers]

    def tensors():
        return [[each if torch.is_tensor(each) else torch.zeros(()) for each in make()] for make in makers]

    def applied(pairs):
        return [
            function(*(x if number is None else number for x, number in zip(pair, fixed, strict=True)))
            for pair, fixed in zip(pairs, numbers, strict=True)
        ]

    check(applied, tensors, in_torch=in_torch)


@cases("function", **{name: each for name, each in BINARY.items() if "bitwise" not in name})
def test_a_function_of_two_and_its_gradients_broadcast(function):
    def positive(*shape, layout="contiguous"):
        return tensor(*shape, layout=layout, low=0.5, high=3)

    makers = [positive(3, 4, 5, layout=layout) for layout in LAYOUTS]
    makers += [positive(4, 1), positive(5), positive(), positive(0, 1, 1, 1)]

    def applied(*tensors):
        return [function(x, y) for x, y in zip(tensors, tensors[3:] + tensors[:3], strict=True)]

    check(with_gradients(applied), *makers, in_torch=["div"] if function is torch.remainder else ())


def test_flags_are_combined_without_torch():
    check(lambda x, y: [x & y, x | y, x ^ y, ~x, x & True, x + y, x * y], FLAGS, FLAGS)


def test_logarithms_of_powers_of_their_base_are_whole():
    check(lambda x: (2.0**x).log2().floor(), tensor(500, values=range(-60, 60)), exact=True, in_torch=None)
    check(lambda x: x.log10().floor(), tensor(99, values=[10.0**i for i in range(11)]), in_torch=None)


def test_interpolation_reaches_both_ends_exactly():
    check(lambda x, y: [x.lerp(y, 0.0), x.lerp(y, 1.0), x.lerp(y, torch.ones(5))], X, X, exact=True)
    check(with_gradients(lambda x, y, w: [x.lerp(y, w), x.lerp(y, 0.2), x.lerp(y, 0.7)]), X, X, X)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_in_place_forms_change_their_argument(layout):
    def changed(x, y, mask, whole):
        steps = [
            lambda: x.add_(y, alpha=2).mul_(y).sub_(1).div_(3).clamp_(-2, 2).addcmul_(y, y, value=0.1),
            lambda: x.abs_().add_(1).sqrt_().log_().exp_().pow_(2).reciprocal_().neg_().lerp_(y, 0.3),
            lambda: x.masked_fill_(mask, 2).addcdiv_(y, x.abs() + 1).tanh_().sigmoid_().cumsum_(1),
            lambda: N.elu(N.leaky_relu(N.hardswish(N.silu(x.sub_(1), True), True), 0.1, True), 1.0, True),
            lambda: N.celu(N.hardsigmoid(N.mish(x, True), True) - 0.6, 0.5, True),
            lambda: x[1:3, ::2].copy_(whole[:2, :3]),
            lambda: x[0].fill_(y[0]),
            lambda: x[:, 1].zero_(),
            lambda: x.addmm_(y.expand(4, 5)[:, :4], x.clone(), beta=0.5, alpha=2),
            lambda: x.lt_(y),
            lambda: whole.mul_(3).add_(mask).remainder_(4).copy_(whole * 1.5),
            lambda: mask.logical_not_().bitwise_or_(whole > 2).logical_xor_(whole),
        ]
        return [step().clone() for step in steps]

    makers = [tensor(4, 5, dtype=dtype, layout=layout) for dtype in (F, B, I)]
    check(changed, makers[0], tensor(5), *makers[1:])


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_out_forms_fill_what_they_are_given(layout):
    def filled(x, whole, out, row, places):
        steps = [
            lambda: torch.add(x, whole, out=out),
            lambda: torch.mul(whole, whole, out=out),
            lambda: torch.gt(x, 0, out=out),
            lambda: torch.sub(x, out, out=out),
            lambda: torch.where(x > 0, x, out, out=out),
            lambda: torch.cat([x[:1], whole[1:]], out=out),
            lambda: torch.mm(x[:, :4], x, out=out),
            lambda: torch.cumsum(x, 0, out=out),
            lambda: torch.sum(x, 0, out=row),
            lambda: torch.sum(x, 0, out=places),
            lambda: torch.sum(whole > 0, 0, out=row),
            lambda: torch.mean(x, 0, out=row),
            lambda: torch.argmin(x, 0, out=places),
            lambda: torch.max(x, 0, out=(row, places))[0],
            lambda: torch.exp(x, out=torch.empty(0)),
            lambda: torch.full((5,), 2.5, out=row),
        ]
        return [step().clone() for step in steps]

    outs = [tensor(4, 5, layout=layout), tensor(5, layout=layout), tensor(5, dtype=I, layout=layout)]
    check(filled, X, INTS, *outs)


FOREACH = {
    **dict.fromkeys(methods("abs neg sqrt exp expm1 log log1p tanh sigmoid reciprocal sign floor"), ("",)),
    **dict.fromkeys(methods("add sub mul div maximum minimum clamp_min clamp_max pow"), ("y", "s", "n")),
    **dict.fromkeys(["addcmul", "addcdiv"], ("yy", "yys", "yyn")),
    "lerp": ("yy", "ys", "yn"),
}


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_forms_treat_each_member_alike(name):
    def members():
        shapes = [((3, 4), "transposed"), ((), "contiguous"), ((0,), "contiguous"), ((7,), "sliced")]
        return [tensor(*shape, layout=layout, low=0.5, high=1.5)() for shape, layout in shapes]

    def applied(xs, ys):
        given, results = {"y": ys, "s": 1.25, "n": [0.5, 2.0, 1.0, 0.75]}, []
        for form in FOREACH[name]:
            others = [given[letter] for letter in form]
            results += getattr(torch, f"_foreach_{name}")(xs, *others)
            getattr(torch, f"_foreach_{name}_")(xs, *others)
        return results

    check(applied, members, members)


def test_foreach_forms_take_a_tensor_copy_and_measure():
    def applied(x, y, scale):
        torch._foreach_mul_([x, y], scale)
        torch._foreach_add_([x, y], scale, alpha=2)
        results = [torch._foreach_norm([x, y], order) for order in (1, 2, math.inf)]
        torch._foreach_copy_([x], [y])
        torch._foreach_zero_([y])
        return results

    check(applied, X, X, tensor())


REDUCTIONS = methods(
    "sum mean amax amin argmax argmin max min all any logsumexp var std var_mean std_mean"
) | {
    "aminmax": lambda x, dim, keepdim: torch.aminmax(x.detach(), dim=dim, keepdim=keepdim),
    "biased_var": lambda x, dim, keepdim: x.var(dim, correction=0, keepdim=keepdim),
    "norms": lambda x, dim, keepdim: [torch.linalg.vector_norm(x, p, dim, keepdim) for p in (1, 2, math.inf)],
    "softmax": lambda x, dim, keepdim: x.softmax(dim),
    "log_softmax": lambda x, dim, keepdim: x.log_softmax(dim),
    "cumsum": lambda x, dim, keepdim: x.cumsum(dim),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@cases("function", **REDUCTIONS)
def test_a_reduction_matches_along_any_dimensions(function):
    def over(make):
        forms = [
            lambda x, dim=dim, keepdim=keepdim: function(x, dim=dim, keepdim=keepdim)
            for dim, keepdim in [(0, False), (1, True), (-1, False), ((0, -1), True), ((2, 1), False)]
        ]
        forms += [lambda x: function(x, dim=None, keepdim=True), function]
        return together(*(form for form in forms if accepted(form, make)))

    for layout in LAYOUTS:
        make = tensor(3, 5, 70, layout=layout)
        check(with_gradients(over(make)), make, atol=1e-4)
    ties = tensor(3, 4, 40, values=[-1.0, 0.5, 2.0])
    check(with_gradients(over(ties)), ties, atol=1e-4)
    # Beside an infinity, whether torch's running mean is NaN depends on where the infinity is.
    infinite = [] if function in (torch.var_mean, torch.std_mean) else [math.inf, -math.inf]
    for make in [
        tensor(3, 4, 5, values=[1.0, 2.0, -0.5] * 9 + [math.nan, *infinite]),
        tensor(3, 4, 2, values=[0.0, *infinite[1:]]),
        tensor(1, 4, 1),
        tensor(3, 4, 40, dtype=I),
        tensor(3, 4, 2, dtype=B),
    ]:
        check(over(make), make)
    for make in (tensor(), tensor(3, 0, 2)):
        check(over(make), make, in_torch=None)


def test_a_reduction_converts_first_where_it_is_given_a_dtype():
    check(lambda x: [x.sum(dtype=I), x.sum(0, dtype=B), x.cumsum(1, dtype=I), x.long().mean(dtype=F)], X)


def test_the_norm_of_one_element_does_not_underflow():
    check(lambda x: (x * 1e-30).norm(dim=1), tensor(9, 1), exact=True)


def test_equal_values_have_no_variance():
    check(lambda x: [x.expand(50, 7).var(1), x.expand(50, 999).std(1)], tensor(50, 1), exact=True)


def test_a_slice_larger_than_the_index_is_scattered_from_its_corner():
    check(lambda x, i: [x.scatter(0, i, x + 1), x.scatter_add(1, i, x)], X, index(1, 3, size=4))


def test_long_sums_keep_their_precision():
    tenths = tensor(300_000, values=[0.1])
    check(lambda x: [x.sum(), x.cumsum(0), x.view(-1, 4).mean(0)], tenths)
    check(lambda x: x.var(), tensor(5000, low=1000, high=1001))


PRODUCTS = {
    "mm": (torch.mm, (7, 19), (19, 33)),
    "thin": (torch.mm, (33, 40), (40, 1)),
    "no_terms": (torch.mm, (3, 0), (0, 2)),
    "no_rows": (torch.mm, (0, 3), (3, 2)),
    "bmm": (torch.bmm, (3, 4, 5), (3, 5, 2)),
    "mv": (torch.mv, (4, 5), (5,)),
    "dot": (torch.dot, (9,), (9,)),
    "matmul": (torch.matmul, (2, 1, 4, 5), (3, 5, 2)),
    "linear": (N.linear, (2, 3, 5), (4, 5), (4,)),
    "rectified": (lambda x, w, b: N.linear(x, w, b).relu() @ w, (9, 5), (32, 5), (32,)),
    "addmm": (lambda x, a, b: torch.addmm(x, a, b, beta=0.5, alpha=-2), (4, 1), (4, 5), (5, 3)),
    "ignored_nan": (lambda x, a, b: torch.addmm(x.detach() * math.nan, a, b, beta=0), (3,), (4, 5), (5, 3)),
    "baddbmm": (torch.baddbmm, (2, 1, 3), (2, 4, 5), (2, 5, 3)),
    "einsum": (lambda x, y: torch.einsum("bi,bij->bj", x, y), (3, 4), (3, 4, 5)),
}


@cases("case", **PRODUCTS)
def test_a_product_and_its_gradients_match_in_every_layout(case):
    function, *shapes = case
    for layout in LAYOUTS:
        check(with_gradients(function), *(tensor(*shape, layout=layout) for shape in shapes), atol=2e-4)


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def shuffled(size):
    return lambda: torch.randperm(size)


MOVES = {
    "gather": (lambda x, i: [x.gather(dim, i) for dim in (0, 1, -1)], index(2, 4, 3, size=3)),
    "scatter": (lambda x, i: x.scatter(-1, i.expand(2, 4, 5), x[1:] * 2), shuffled(5)),
    "scatter_number": (lambda x, i: x.scatter(1, i, 7), index(3, 2, 4, size=4)),
    "scatter_add": (lambda x, i: x.scatter_add(0, i, x[:, 2:]), index(3, 2, 5, size=3)),
    "index_select": (lambda x, i: [x.index_select(-2, i), x.index_select(0, i[0])], index(6, size=3)),
    "index_add": (lambda x, i: x.index_add(1, i, x), index(4, size=4)),
    "index": (
        lambda x, i: [x[i], x[:, i], x[..., i], x[i, i[0]], x[:, i, i]],
        index(2, 6, size=3, negative=True),
    ),
    "no_indices": (lambda x, i: [x[i], x.index_select(1, i)], index(0, size=3)),
    "index_put": (lambda x, i: assigned(x, (slice(None), i[:2] - 4), x[:, :1] * 2), shuffled(4)),
    "accumulate": (
        lambda x, i: x.index_put((i, i), x[0, 0], accumulate=True),
        index(9, size=3, negative=True),
    ),
    "mask": (lambda x, mask: assigned(x, mask, 3), tensor(3, 4, dtype=B)),
    "masked_fill": (
        lambda x, m: [x.masked_fill(m, 2.5), x.masked_fill(m, x[0, 0, 0])],
        tensor(4, 1, dtype=B),
    ),
    "cat": (lambda x, y: [torch.cat([x, y, x[:, :0]], -2), torch.cat([x, x.new_empty(0)])], tensor(3, 2, 5)),
    "stack": (lambda x, y: [torch.stack([x, y], dim) for dim in (0, 2, -1)], tensor(3, 4, 5, dtype=I)),
    "roll": (lambda x: [x.roll(1, 0), x.roll((-7, 4), (-1, 1))],),
    "flip": (lambda x: [x.flip(0), x.flip(-1, 1)],),
    "repeat": (lambda x: [x.repeat(2, 1, 3), x.repeat(2, 1, 1, 1), x.repeat(1, 1, 1), x.repeat(1, 0, 1)],),
    "slices": (lambda x: [x[1], x[..., -1], x[:, 1:], x[:, -3:9:2], x[2:1], x[0, 1, 2], x[:, -99:-1]],),
    "diagonal": (lambda x: [x.diagonal(), x.diagonal(1, -1, 0), x.diagonal(-2, 1, 2), x.diagonal(9)],),
    "pieces": (lambda x: [x.chunk(2, -1)[0], x.unbind(1)[1:], x.split([1, 2]), x.mT.reshape(-1)],),
    "pad": (lambda x: [N.pad(x, (1, 2)), N.pad(x, (-1, 1, 2, -3), value=1.0), N.pad(x, (-2, -1))],),
}


@cases("case", **MOVES)
def test_indexing_and_joining_match_with_their_gradients(case):
    function, *others = case
    for layout in LAYOUTS:
        check(with_gradients(function), tensor(3, 4, 5, layout=layout), *others)
    for dtype in (I, B):
        if accepted(function, make := tensor(3, 4, 5, dtype=dtype), *others):
            check(function, make, *others)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_writing_by_index_in_place_changes_only_those_elements(layout):
    def written(x, counts, y, rows):
        x[rows[:2]] = y[:2]
        x[:, rows[:1] - 4] = 2.0
        x.index_add_(0, rows, y).scatter_add_(1, rows[None], y).scatter_(0, rows[None], 7)
        counts[rows[:1], rows[1:2]] += 1
        counts.index_put_((rows % 2,), counts[0].clone(), accumulate=True)
        return []

    tables = [tensor(4, 5, dtype=dtype, layout=layout) for dtype in (F, I)]
    check(written, *tables, X, shuffled(4))


def test_writing_by_index_in_place_does_not_copy_the_table():
    table = torch.zeros(100_000, 4)
    write = rlrs.capture(lambda i, x: [table.index_put_((i,), x), table.index_add_(0, i, x)][0].shape)
    for _ in range(3):
        write(torch.arange(2), torch.ones(2, 4))
    assert re.search(r"draws, \d KiB of temporaries", write.report())


def test_new_tensors_are_filled_as_asked():
    def made(x):
        filled = [torch.zeros(2, 3), torch.ones(2, dtype=B), torch.full((3,), 2.7, dtype=I), x.new_ones(())]
        filled += [torch.zeros_like(x), torch.ones_like(x, dtype=I), torch.full_like(x, math.nan)]
        filled += [x.new_zeros(0, 2), x.new_full((2,), 3), torch.empty_like(x).fill_(2), torch.tensor([1, 2])]
        ranges = [torch.arange(5), torch.arange(1, 2, 0.25), torch.linspace(0, 1, 7), torch.eye(3)]
        return filled, ranges, torch.arange(3).add_(1), N.one_hot(x.argmax(1), 5)

    check(made, tensor(4, 5, layout="transposed"), exact=True, replays=3)


@cases(
    "case",
    gather=(lambda x, i: x.gather(0, i.view(1, 1)), 4),
    negative_gather=(lambda x, i: x.gather(0, i.view(1, 1)), -1),
    index=(lambda x, i: x[i], -5),
    second_index=(lambda x, i: x[i * 0, i], 5),
    index_put=(lambda x, i: assigned(x, i, 1.0), 4),
    embedding=(lambda x, i: N.embedding(i, x), 4),
    cross_entropy=(lambda x, i: N.cross_entropy(x[:1], i), 5),
    one_hot=(lambda x, i: N.one_hot(i, 3), 3),
    binary_cross_entropy=(lambda x, i: N.binary_cross_entropy(i * 0.75, x[0, :1].sigmoid()), 2),
    binary_target=(lambda x, i: N.binary_cross_entropy(x[0, :1].sigmoid(), i * 0.75), 2),
    bernoulli=(lambda x, i: torch.bernoulli(i * 0.75), 2),
    multinomial=(lambda x, i: torch.multinomial(x.abs() * i, 1), 0),
    deviation=(lambda x, i: torch.normal(x, i * 1.0), -1),
    scale=(lambda x, i: D.Normal(x, i * 1.0, validate_args=True).mean, 0),
    divisor=(lambda x, i: 7 % i, 0),
)
def test_a_value_that_torch_refuses_raises_in_a_replay_too(case):
    function, wrong = case
    with pytest.raises((RuntimeError, IndexError, ValueError)) as eager:
        function(X(), torch.tensor([wrong]))
    captured = rlrs.capture(function, strict=True)
    for _ in range(5):
        captured(X(), torch.tensor([1]))
    assert captured.report().replays
    with pytest.raises(eager.type):
        captured(X(), torch.tensor([wrong]))


DRAWS = {
    "rand": lambda x, **g: [torch.rand(3, 7, **g), torch.rand((), **g), torch.rand(0, **g)],
    "randn": lambda x, **g: [torch.randn(3, **g), torch.randn(5, 7, **g)],
    "like": lambda x, **g: [torch.rand_like(x, **g), torch.randn_like(x, **g), torch.randint_like(x, 9, **g)],
    "randint": lambda x, **g: [torch.randint(5, (9,), **g), torch.randint(-3, 2**40, (2, 3), **g)],
    "randperm": lambda x, **g: torch.randperm(9, **g),
    "normal_": lambda x, **g: [x.normal_(**g).clone(), x.normal_(1, **g).clone(), x.normal_(std=3, **g)],
    "uniform_": lambda x, **g: [x.uniform_(**g).clone(), x.uniform_(-2, 3, **g)],
    "exponential_": lambda x, **g: [x.exponential_(**g).clone(), x.exponential_(2.5, **g)],
    "random_": lambda x, **g: [x.random_(**g).clone(), x.random_(7, **g).clone(), x.random_(-3, 3, **g)],
    "bernoulli_": lambda x, **g: [x.bernoulli_(**g).clone(), x.bernoulli_(0.2, **g)],
    "bernoulli": lambda x, **g: [torch.bernoulli(x, **g), x.bernoulli(0.3, **g), x.bernoulli(0.5, **g)],
    "bernoulli_of": lambda x, **g: torch.empty(2, *x.shape, dtype=B).bernoulli_(x, **g),
    "normal": lambda x, **g: [
        torch.normal(x, 2.0, **g),
        torch.normal(1.0, x, **g),
        torch.normal(x[0], x, **g),
    ],
    "normal_of_size": lambda x, **g: torch.normal(1.0, 2.0, (4, 5), **g),
    "multinomial": lambda x, **g: [torch.multinomial(x, 1, **g), torch.multinomial(x[0], 1, True, **g)],
    "multinomial_of_a_part": lambda x, **g: torch.multinomial(x[1:, ::2], 1, **g),
    "unused": lambda x, **g: [torch.rand(3, **g), torch.rand(3, **g)][1],
}


@cases("function", **DRAWS)
@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_draw_gives_the_numbers_of_eager_torch(function, layout):
    make, generator = tensor(6, 8, layout=layout, low=0.05, high=0.95), torch.Generator()

    def seeded():
        generator.manual_seed(int(torch.randint(1000, ())))
        return make()

    check(function, make, exact=True, replays=2)
    check(lambda x: function(x, generator=generator), seeded, exact=True)


def test_draws_keep_their_order_around_one_that_torch_makes():
    def draws(x):
        return torch.rand(3), torch.poisson(x), torch.randn(3), torch.multinomial(x, 2), N.dropout(x)

    check(draws, POSITIVE, exact=True, in_torch=None, replays=2)
