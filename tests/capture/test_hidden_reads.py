"""Reads that neither a plain variable nor an operator shows: imports, reflection, and torch's C++."""

import dataclasses
import operator
import random
import sys
import types

import pytest
import torch
from tensordict import TensorDict

import rlrs
from rlrs._tensordict import entries
from tests.capture.twins import CALLS, data, refused, replayed

beta = 1.0


@dataclasses.dataclass
class Config:
    beta: float = 1.0


def imported(x):
    from tests.capture.test_hidden_reads import beta

    return x * beta


def imported_relatively(x):
    from . import test_hidden_reads as module

    return x * module.beta


def by_keyword(config, x):
    match config:
        case Config(beta=value):
            return x * value


def by_position(config, x):
    match config:
        case Config(value):
            return x * value


def reads():
    """For each way of reading: the function, and the object whose ``beta`` it reads."""
    config, name, this = Config(), "beta", sys.modules[__name__]
    base = type("Base", (), {"beta": 1.0})
    derived, getter = type("Derived", (base,), {})(), operator.attrgetter(name)
    return {
        "import": (imported, this),
        "relative import": (imported_relatively, this),
        "base class": (lambda x: x * getattr(derived, name), base),
        "class": (lambda x: x * getattr(base, name), base),
        "result of a call": (lambda x: x * getattr((lambda: config)(), name), config),
        "result of a function": (lambda x, get=lambda: config: x * getattr(get(), name), config),
        "keyword pattern": (lambda x: by_keyword(config, x), config),
        "positional pattern": (lambda x: by_position(config, x), config),
        "attrgetter": (lambda x: x * operator.attrgetter("beta")(config), config),
        "kept attrgetter": (lambda x: x * getter(config), config),
    }


@pytest.mark.parametrize("way", reads())
def test_a_rebound_value_is_followed(way, monkeypatch):
    def program(wrap):
        read, holder = reads()[way]
        monkeypatch.setattr(holder, "beta", 1.0)
        work = wrap(read)
        for i in range(CALLS):
            if i in (10, 20):
                holder.beta = float(i)
            yield work(data(i))

    replayed(program)


def test_a_learning_rate_that_is_read_by_a_getter_is_followed():
    def program(wrap):
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
        work = wrap(lambda x: x * sum(map(operator.itemgetter("lr"), optimizer.param_groups)))
        for i in range(CALLS):
            optimizer.param_groups[0]["lr"] = float(i // 10)
            yield work(data(i))

    replayed(program)


def draws_after_an_import(x):
    import random

    return x * (random.random() < 0.9)


def draws_from_an_attribute(x, holder=types.SimpleNamespace(source=random)):  # noqa: B008
    return x * (holder.source.random() < 0.9)


@pytest.mark.parametrize("function", [draws_after_an_import, draws_from_an_attribute])
def test_pythons_random_numbers_are_refused_however_they_are_reached(function):
    def program(wrap):
        random.seed(0)
        return map(wrap(function), map(data, range(CALLS)))

    refused(program, "draws from")


def assign(x, at):
    x[:, [at, 0]] = 0
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[:, [at, 0]],
        assign,
        lambda x, at: x * x.new([at]),
        lambda x, at: torch.tensor_split(x, at[None])[0].sum(),
    ],
)
def test_values_that_torch_reads_in_cpp_are_refused(function):
    def program(wrap):
        work = wrap(function)
        return [work(data(i), torch.tensor(i // 10 + 1)) for i in range(CALLS)]

    refused(program, __file__)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_plain_tensor_that_starts_to_be_trained(by_hand):
    def program(wrap):
        weight, late = torch.ones(4, requires_grad=True), torch.zeros(4)
        optimizer = torch.optim.SGD([weight, late], 0.1)

        @wrap
        def update(x):
            (x * (weight + late)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for i in range(2 * CALLS):
            if i > 18 and by_hand:
                late.grad = torch.ones(4)
            late.requires_grad_(i > 18 and not by_hand)
            update(data(i))
            yield late.detach().clone()

    replayed(program)


def test_an_optimizer_is_still_replayed_after_torch_compile_has_wrapped_its_methods():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    def program(wrap):
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], 0.1)
        update = wrap(lambda x: (optimizer.zero_grad(), (x * weight).sum().backward(), optimizer.step()))
        for i in range(CALLS):
            update(data(i))
        return [weight.detach()]

    replayed(program)


def test_an_entry_that_rlrs_reads_from_a_lasting_tensordict_may_be_replaced():
    def program(wrap):
        first, second = torch.ones(3), torch.zeros(3)
        lasting = TensorDict({"a": first}, [3])
        # Ours, and so followed as a library is.
        reader = {"entries": entries}
        exec(compile("read = lambda held: entries(held)['a']", rlrs.__file__, "exec"), reader)
        read = reader["read"]
        total = wrap(lambda: read(lasting) + first * second)
        for i in range(CALLS):
            lasting["a"] = first if i < 11 else second
            yield total()

    replayed(program, at_least=8)
