"""Random programs give what eager torch gives, whatever the planner fuses, drops, folds and reuses.

The programs keep to small whole numbers, so that rounding excuses no difference.
"""

import os
import random

import pytest
import torch
from torch.nn import functional as N

import rlrs

#: Set CAPTURE_PROGRAMS for a longer search.
PROGRAMS = int(os.environ.get("CAPTURE_PROGRAMS", "200"))
GROUPS = 10


def small(x):
    return x.clamp(-6, 6)


def places(x, size):
    return x.long() % size


# Each takes three matrices of one shape, and a number from 0 to 2.
VIEWS = [
    lambda x, y, z, n: x.t(),
    lambda x, y, z, n: x[n % len(x) :],
    lambda x, y, z, n: x[:, ::2],
    lambda x, y, z, n: x[:, -1:],
    lambda x, y, z, n: x[-1].expand_as(x),
    lambda x, y, z, n: x.reshape(x.shape[::-1]),
    lambda x, y, z, n: x.diagonal()[None],
    lambda x, y, z, n: x.detach(),
    lambda x, y, z, n: x.contiguous(),
]
VALUES = [
    lambda x, y, z, n: small(x + y),
    lambda x, y, z, n: x - n,
    lambda x, y, z, n: small(x * y + z),
    lambda x, y, z, n: -x,
    lambda x, y, z, n: x.clone(),
    lambda x, y, z, n: x.relu(),
    lambda x, y, z, n: x.maximum(y[:1]),
    lambda x, y, z, n: torch.where(x > n, y, z),
    lambda x, y, z, n: ((x < y) | (z == n)).float(),
    lambda x, y, z, n: (x.long() * 3 % 5).float(),
    lambda x, y, z, n: torch.full_like(x, n),
    lambda x, y, z, n: torch.zeros(x.shape, device=x.device),
    lambda x, y, z, n: torch.empty(x.shape).copy_(y),
    lambda x, y, z, n: torch.randint_like(x, 4),
    lambda x, y, z, n: x.sum(n % 2, keepdim=True) % 7,
    lambda x, y, z, n: x - x.amax(n % 2, keepdim=True),
    lambda x, y, z, n: x.argmax(n % 2, keepdim=True).float() % 7,
    lambda x, y, z, n: x.cumsum(n % 2) % 7,
    lambda x, y, z, n: torch.cat([x[:1], y[1:]]),
    lambda x, y, z, n: x.flip(0).roll(n, 1),
    lambda x, y, z, n: x.gather(1, places(y, x.shape[1])),
    lambda x, y, z, n: x[places(y[:, 0], len(x))],
    lambda x, y, z, n: x.scatter_add(0, places(y, len(x)), z) % 7,
]
# These are left unbounded, so that the planner finds them next to what it can fold in.
PRODUCTS = [
    lambda x, y, z, n: x @ y.t(),
    lambda x, y, z, n: N.linear(x, y, z[:, 0]),
    lambda x, y, z, n: N.linear(x.t(), y.t(), z[0]).relu(),
    lambda x, y, z, n: torch.ops.aten.threshold_backward(x @ (y.t() @ z % 5), z, 0),
    lambda x, y, z, n: (x.t() @ y + z[0]).relu_(),
]
IN_TORCH = [
    lambda x, y, z, n: x.sort(n % 2).values,
    lambda x, y, z, n: (x.double() - y).float(),
    lambda x, y, z, n: x.tril(n),
    lambda x, y, z, n: x.cummax(1).indices.float() % 7,
    lambda x, y, z, n: torch.poisson(x.abs() % 3),
]
# Each changes its first matrix, which the others do not overlap.
WRITES = [
    lambda x, y, z, n: x.add_(y).clamp_(-6, 6),
    lambda x, y, z, n: x.copy_(y),
    lambda x, y, z, n: x.copy_(y[:1]),
    lambda x, y, z, n: x.mul_(x).remainder_(5),
    lambda x, y, z, n: x.neg_(),
    lambda x, y, z, n: x.relu_(),
    lambda x, y, z, n: x[n % len(x)].fill_(n)[None],
    lambda x, y, z, n: x[:, 0].copy_(x[:, -1])[None],
    lambda x, y, z, n: x.masked_fill_(y > z, n),
    lambda x, y, z, n: torch.minimum(y, z, out=x),
    lambda x, y, z, n: x.index_put_((places(y[:1, 0], len(x)),), z[0]),
    lambda x, y, z, n: x.index_add_(0, places(y[:, 0], len(x)), z).remainder_(5),
    lambda x, y, z, n: x.random_(3),
    lambda x, y, z, n: x.triu_(n),
    lambda x, y, z, n: (torch._foreach_sub_([x], [y]), x.remainder_(5))[1],
]


def memory(x):
    return x.untyped_storage().data_ptr()


class World:
    """One side's tensors: two that a closure keeps, and arguments that may overlap them or each other."""

    def __init__(self, seed, shape, device="cpu"):
        self.shape, self.seed, self.device = shape, seed, device
        self.generator = torch.Generator().manual_seed(seed)
        self.block = self.matrix(shape[0] + 2, shape[1])
        self.kept = [self.block[: shape[0]], self.matrix(*shape)]

    def matrix(self, *shape):
        return torch.randint(-3, 4, shape, generator=self.generator).float().to(self.device)

    def arguments(self):
        rows, columns = self.shape
        base, other = self.matrix(rows + 1, columns), self.matrix(columns, rows).t()
        first = base[:rows]
        second = [other, other, other, first, base[1:], base[:rows], self.block[2:], self.kept[1]][
            self.seed % 8
        ]
        return [first, second, self.matrix(rows, columns)]


def write_program(seed, shape, length):
    """Steps, each of which adds a matrix to the list of those so far; and which of them to return."""
    choose, world = random.Random(seed), World(seed, shape)
    values, steps, bounded = [*world.arguments(), *world.kept], [], set(range(5))
    calls_torch = choose.random() < 0.4

    def add(function, *operands):
        steps.append((function, *operands))
        values.append(function(*(values[i] for i in operands[:3]), operands[3]))
        return len(values) - 1

    def pick(among):
        return choose.choice(among[-4:] if choose.random() < 0.5 else among)

    while len(steps) < length:
        kind = choose.choices(
            [VIEWS, VALUES, PRODUCTS, IN_TORCH, WRITES, None], [3, 8, 2, calls_torch, 4, 2]
        )[0]
        if kind is None:
            pure = [step for step in steps if step[0] in VALUES + IN_TORCH]
            bounded.update([add(*choose.choice(pure))] if pure else [])
            continue
        x = pick(sorted(bounded))
        alike = [i for i in sorted(bounded) if values[i].shape == values[x].shape]
        if kind is WRITES:
            alike = [i for i in alike if memory(values[i]) != memory(values[x])]
            if not alike or any(
                n > 1 and not s for n, s in zip(values[x].shape, values[x].stride(), strict=True)
            ):
                continue
        made = add(choose.choice(kind), x, pick(alike), pick(alike), choose.randrange(3))
        if kind is PRODUCTS:
            made = add(lambda x, y, z, n: x % 7, made, made, made, 0)
        bounded.add(made)
    return steps, [len(values) - 1, *choose.choices(range(len(values)), k=choose.randrange(5))]


def function_of(steps, returned, kept):
    def program(*arguments):
        values = [*arguments, *kept]
        for function, x, y, z, n in steps:
            values.append(function(values[x], values[y], values[z], n))
        return [values[i] for i in returned]

    return program


def sharing(tensors):
    """For each tensor, the first that has its memory, and how far apart the two are."""
    first = {}
    return [
        (place, each.storage_offset() - tensors[place].storage_offset())
        for number, each in enumerate(tensors)
        for place in [first.setdefault(memory(each), number)]
    ]


def compare(seed, shape, length, device="cpu"):
    """Returns the number of replays."""
    steps, returned = write_program(seed, shape, length)
    worlds = World(seed, shape, device), World(seed, shape, device)
    eager, captured = (function_of(steps, returned, world.kept) for world in worlds)
    captured, history = rlrs.capture(captured, strict=True), ([], [])
    for call in range(6):
        for function, world, seen in zip((eager, captured), worlds, history, strict=True):
            torch.manual_seed(call)
            arguments = world.arguments()
            seen.append([*function(*arguments), *arguments, world.block, *world.kept])
        if call in (2, 4, 5):
            # The earlier calls too, whose results no later one may change.
            for theirs, ours in zip(*history, strict=True):
                assert all(map(torch.equal, ours, theirs)), f"seed {seed}, call {call}"
            assert sharing(history[1][-1]) == sharing(history[0][-1]), f"seed {seed}"
    return captured.report().replays


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("group", range(GROUPS))
def test_a_random_program_leaves_what_it_does_eagerly(group):
    shapes = [(4, 4), (3, 5), (1, 6), (2, 2), (33, 33), (16, 32), (7, 1)]
    for seed in range(group, PROGRAMS, GROUPS):
        assert compare(seed, shapes[seed % len(shapes)], 4 + seed % 29) == 3, f"seed {seed}"


def test_a_random_program_is_right_on_two_threads(threads):
    threads(2)
    for seed in range(PROGRAMS // 50):
        assert compare(seed, (190, 190), 20) == 3, f"seed {seed}"


def test_results_do_not_depend_on_the_number_of_threads(threads):
    def step(x, weight, bias):
        hidden = N.linear(x, weight, bias).relu()
        gradient = torch.ops.aten.threshold_backward(hidden.sin() @ weight.t(), hidden, 0)
        chain = (hidden.repeat(4, 1) * 0.01 + bias).tanh().exp().log1p().cos()
        return hidden, gradient.t() @ x, gradient.sum(0), chain, (x * 1e3).sin() * bias

    torch.manual_seed(0)
    arguments = torch.randn(531, 301), torch.randn(301, 301), torch.randn(301)
    captured, outcomes = rlrs.capture(step, strict=True), []
    for count in (1, 1, 1, 1, 2, 3, 1):
        threads(count)
        before, outcome = captured.report().replays, captured(*arguments)
        outcomes += [outcome] * (captured.report().replays - before)
    assert len(outcomes) == 4
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], rtol=0, atol=0)
    torch.testing.assert_close(outcomes[0][0], step(*arguments)[0], rtol=1e-4, atol=1e-3)
