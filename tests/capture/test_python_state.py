"""Python's state is never frozen silently: it is followed, or the function runs eagerly and says why."""

import collections
import contextvars
import dataclasses
import functools
import inspect
import itertools
import operator
import os
import random
import sys
import threading
import types

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import rlrs
from rlrs.data import LazyTensorStorage, TensorDictReplayBuffer
from tests.capture.twins import CALLS, both, data, network, refused, replayed, snapshot

beta = 1.0
THIS = sys.modules[__name__]


class Plain:
    shared = 1.0

    def __init__(self):
        self.beta = 1.0

    @property
    def doubled(self):
        return 2 * self.beta

    def __call__(self, x):
        return x * self.beta


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


class Lookup(dict):
    __getattr__ = dict.__getitem__


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1.0

    def forward(self, x):
        return x * self.beta


def attribute(holder, read, name="beta"):
    return read, functools.partial(setattr, holder, name)


def item(holder, read, key="beta"):
    return read, functools.partial(holder.__setitem__, key)


def in_closure():
    value = 1.0

    def change(new):
        nonlocal value
        value = new

    return lambda x: x * value, change


def in_backward():
    plain, weight = Plain(), nn.Parameter(torch.ones(4))
    weight.register_hook(lambda grad: grad * plain.beta)
    return attribute(plain, lambda x: torch.autograd.grad((x * weight).sum(), weight)[0])


def in_called_class():
    read, change = in_closure()

    class Local:
        def __call__(self, x):
            return read(x)

    return Local(), change


def in_autograd_function():
    scale = 1.0

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * scale)

    def change(new):
        nonlocal scale
        scale = new

    return lambda x: torch.autograd.grad(Scaled.apply(y := x.clone().requires_grad_()), y, x)[0], change


def behind_built_in_code():
    read, change = in_closure()
    return lambda x, get=operator.methodcaller("pop", 0, read): get({})(x), change


def captured_too():
    read, change = in_closure()
    inner = rlrs.capture(read)
    return lambda x: inner(x) + 1, change


def in_loop():
    members = [Plain(), Plain()]

    def read(x):
        for member in members:
            x = x * member.beta
        return x

    return attribute(members[1], read)


def as_tensor(read, change):
    change(torch.tensor(1.0))
    return read, lambda value: change(torch.tensor(value))


# Each gives a function that reads a number, and one that rebinds the number.
READS = {
    "global": lambda: attribute(THIS, lambda x: x * beta),
    "module's attribute": lambda: attribute(THIS, lambda x: x * THIS.beta),
    "globals()": lambda: attribute(THIS, lambda x: x * globals()["beta"]),
    "closure": in_closure,
    "attribute": lambda: attribute(p := Plain(), lambda x: x * p.beta),
    "branch": lambda: attribute(p := Plain(), lambda x: x + 1 if p.beta > 2 else x),
    "property": lambda: attribute(p := Plain(), lambda x: x * p.doubled),
    "callable": lambda: attribute(p := Plain(), p),
    "bound method": lambda: attribute(p := Plain(), p.__call__),
    "class": lambda: attribute(Plain, lambda x, p=Plain(): x * p.shared, "shared"),  # noqa: B008
    "class of a new object": lambda: attribute(Plain, lambda x: x * Plain().shared, "shared"),
    "shadowed": lambda: attribute(p := Plain(), lambda x: x * p.shared, "shared"),
    "absent at first": lambda: attribute(p := Plain(), lambda x: x * getattr(p, "late", 1), "late"),
    "computed name": lambda: attribute(p := Plain(), lambda x, n="be": x * getattr(p, n + "ta")),
    "vars": lambda: attribute(p := Plain(), lambda x: x * sum(vars(p).values())),
    "asdict": lambda: attribute(s := Slotted(), lambda x: x * dataclasses.asdict(s)["beta"]),
    "slots": lambda: attribute(s := Slotted(), lambda x: x * s.beta),
    "namespace": lambda: attribute(n := types.SimpleNamespace(beta=1.0), lambda x: x * n.beta),
    "thread-local": lambda: attribute(t := threading.local(), lambda x: x * getattr(t, "beta", 1.0)),
    "result of a call": lambda: attribute(p := Plain(), lambda x: x * (lambda: p)().beta),
    "comprehension": lambda: attribute(
        (ps := [Plain(), Plain()])[1], lambda x: x * sum([p.beta for p in ps])
    ),
    "variable index": lambda: attribute((ps := [Plain()])[0], lambda x, i=0: x * ps[i].beta),
    "loop": in_loop,
    "autograd function": in_autograd_function,
    "behind built-in code": behind_built_in_code,
    "another captured function": captured_too,
    "cached object": lambda: attribute((get := functools.cache(Plain))(), lambda x: x * get().beta),
    "layer": lambda: attribute((net := nn.Sequential(nn.Tanh(), Scale()))[1], net),
    "backward hook": in_backward,
    "closure of __call__": in_called_class,
    "dict": lambda: item(d := {"beta": 1.0}, lambda x: x * d["beta"]),
    "get": lambda: item(d := {}, lambda x: x * d.get("beta", 1.0)),
    "keywords": lambda: item(d := {"other": 1.0}, lambda x: x.mul(**d), "other"),
    "dict as attributes": lambda: item(d := Lookup(beta=1.0), lambda x: x * d.beta),
    "nested": lambda: item((d := {"a": ([1.0],)})["a"][0], lambda x: x * d["a"][0][0], 0),
    "partial": lambda: item(d := [1.0], functools.partial(lambda values, x: x * values[0], d), 0),
    "deque": lambda: item(d := collections.deque([1.0]), lambda x: x * d[-1], 0),
    "NumPy number": lambda: item(a := np.ones(2), lambda x: x * float(a[1]), 1),
    "context variable": lambda: (
        (lambda x: x * v.get(), v.set) if (v := contextvars.ContextVar("v", default=1.0)) else 0
    ),
    "tensor in a global": lambda: as_tensor(*READS["global"]()),
    "tensor in a closure": lambda: as_tensor(*in_closure()),
    "tensor in a layer": lambda: as_tensor(*READS["layer"]()),
    "TensorDict": lambda: item(td := TensorDict(beta=1.0), lambda x: x * td["beta"]),
}


@pytest.fixture(autouse=True)
def _restored():
    yield
    THIS.beta = Plain.shared = 1.0


@pytest.mark.parametrize("place", READS)
def test_a_value_that_is_rebound_is_followed_from_the_next_call(place):
    def program(wrap):
        THIS.beta = Plain.shared = 1.0
        read, change = READS[place]()
        work = wrap(read)
        for i in range(32):
            if i in (10, 20, 26):
                change(float(i))
            yield work(data(i))

    replayed(program, at_least=16)


def test_an_attribute_that_the_function_does_not_read_may_change():
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.step, self.frames, self.log = network(), 0, 0, []
            self.config = {"scale": 2.0, "epoch": 0}
            self.optimizer = torch.optim.Adam(self.parameters())

        def update(self, x):
            self.optimizer.zero_grad()
            (self.net(x).sum() * self.config["scale"]).backward()
            self.optimizer.step()

    def program(wrap):
        trainer = Trainer()
        update = wrap(trainer.update)
        for i in range(CALLS):
            update(data(i))
            trainer.step, trainer.frames, trainer.config["epoch"], trainer.last = i, i, i, data(i)
            trainer.log.append(i)
        return snapshot(trainer)

    assert replayed(program).recordings == 1


def test_a_counter_that_changes_at_every_call_is_named():
    def program(wrap):
        work = wrap(lambda x: x + 1 if step % 2 else x - 1)
        for step in range(40):
            yield work(data(step))

    refused(program, "`step`", "keeps changing")


def test_replays_come_back_when_a_value_stops_changing():
    def program(wrap):
        plain = Plain()
        work = wrap(plain)
        for i in range(100):
            plain.beta = min(i, 15)
            yield work(data(i))

    report, messages = both(program)
    assert len(messages) == 1
    assert report.replays > 50


def counts_in_global(state):
    global beta
    beta += 1


def counts_in_attribute(state):
    state.plain.beta += 1


def keeps_a_tensor(state):
    state.plain.beta = state.net[0].bias.sum().detach()


def replaces_data(state):
    state.net[0].bias.data = state.net[0].bias.data * 0.9


def sets_lr(state):
    for group in state.optimizer.param_groups:
        group["lr"] *= 0.9


CHANGES = {
    "`beta`": counts_in_global,
    "`state.plain.beta`": counts_in_attribute,
    "state.plain.beta": keeps_a_tensor,
    "state.log.append": lambda state: state.log.append(1),
    "state.append": lambda state: state.append(1),
    "state.counts": lambda state: state.counts.update(["step"]),
    "state.array": lambda state: state.array.__iadd__(1),
    "state.seen": lambda state: state.seen.add(len(state.seen)),
    "lr_scheduler.py": lambda state: state.scheduler.step(),
    "`group`": sets_lr,
    "the memory": replaces_data,
    "state.log": lambda state: state.hooked(torch.ones(1)),
    "count.__next__": lambda state: next(state.count),
}


@pytest.mark.parametrize("variable", CHANGES)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_function_that_changes_python_state_runs_eagerly(variable):
    def program(wrap):
        THIS.beta, log, net = 1.0, [], network()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        state = types.SimpleNamespace(plain=Plain(), log=log, append=log.append, net=net, optimizer=optimizer)
        state.counts, state.array, state.seen, state.count = (
            collections.Counter(),
            np.zeros(2),
            set(),
            itertools.count(),
        )
        state.scheduler, state.hooked = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), nn.Tanh()
        state.hooked.register_forward_hook(lambda *_: state.log.append(1))
        change = CHANGES[variable]

        @wrap
        def work(x):
            change(state)
            return x * 2

        for i in range(CALLS):
            yield work(data(i)), beta, state.plain.beta, len(log), state.counts["step"], state.array.copy()
            yield len(state.seen), optimizer.param_groups[0]["lr"], snapshot(net), next(state.count)

    refused(program, variable)


def test_state_that_is_set_up_once_or_put_back_does_not_stop_replays():
    def program(wrap):
        plain, net = Plain(), nn.LazyLinear(3)

        @wrap
        @torch.no_grad()
        def work(x):
            if not hasattr(plain, "mask"):
                plain.mask = torch.arange(3.0)
            net.eval()
            y = net(x) * plain.mask
            net.train()
            return y

        return [work(data(i)) for i in range(CALLS)]

    replayed(program)


def test_a_flag_that_the_function_sets_is_set_again_after_it_is_cleared():
    def program(wrap):
        plain = Plain()

        @wrap
        def work(x):
            plain.dirty = True
            return x * 2

        for i in range(100):
            if i % 9 == 0:
                plain.dirty = False
            yield work(data(i)), plain.dirty

    replayed(program)


def sampling():
    table = TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=6)
    table.extend(TensorDict(x=data(0, 50), batch_size=[50]))
    return lambda x: x + table.sample()["x"]


def simulating():
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=0)
    return lambda x: x * float(env.step(np.ones(1, np.float32))[1])


def filled():
    array, generator = np.zeros(4, np.float32), np.random.default_rng(0)
    return lambda x: x + torch.from_numpy(array), lambda: generator.random(4, np.float32, array)


def draws():
    return (torch.rand(4) for _ in itertools.count())


# Each gives a function that takes something from outside the dispatcher, or lets something out of it.
OUTSIDE = {
    "item": lambda: lambda x: x * x.sum().item(),
    "float": lambda: lambda x: x * float(x[0, 0]),
    "branch": lambda: lambda x: x + 1 if x.sum() > 0 else x - 1,
    "equal": lambda: lambda x: x + torch.equal(x[0].sign(), x[1].sign()),
    "tolist": lambda: lambda x: x * x[0].tolist()[0],
    "text": lambda: lambda x: x * len(str(x)),
    "index": lambda: lambda x: x[x[:, 0].argmax()],
    "size": lambda: lambda x: torch.ones(x[0].argmax() + 1),
    "list of tensors": lambda: lambda x: torch.tensor([x[0, 0], x[1, 1]]),
    "old constructor": lambda: lambda x: torch.FloatTensor([x[0, 0], x[1, 1]]),
    "numpy": lambda: lambda x: x * float(x.numpy().max()),
    "asarray": lambda: lambda x: x * float(np.asarray(x).max()),
    "dlpack": lambda: lambda x: x * float(np.from_dlpack(x).max()),
    "mask": lambda: lambda x: x[x > 0].sum(),
    "nonzero": lambda: lambda x: (x > 0).nonzero(),
    "unique": lambda: lambda x: x.round().unique(),
    "one_hot": lambda: lambda x: nn.functional.one_hot(x[:2].argmax(1)),
    "sparse": lambda: lambda x: x.relu().to_sparse().sum(),
    "random": lambda: lambda x: -x if random.random() < 0.1 else x,
    "Random": lambda: lambda x, draw=random.Random(0).random: -x if draw() < 0.1 else x,  # noqa: B008
    "np.random": lambda: lambda x: -x if np.random.rand() < 0.1 else x,
    "Generator": lambda: lambda x, rng=np.random.default_rng(0): -x if rng.random() < 0.1 else x,  # noqa: B008
    "its method": lambda: lambda x, draw=np.random.rand: -x if draw() < 0.1 else x,
    "seed": lambda: lambda x: (torch.manual_seed(3), x + torch.rand(4))[1],
    "from_numpy": lambda: lambda x: x + torch.from_numpy(np.ones(4, np.float32)),
    "as_tensor": lambda: lambda x: x + torch.as_tensor(np.ones(4), dtype=torch.float32),
    "buffer": sampling,
    "simulator": simulating,
    "iterator": lambda: lambda x, rows=iter(list(data(0, 99))): x + next(rows),  # noqa: B008
    "generator": lambda: lambda x, rows=draws(): x + next(rows),  # noqa: B008
}


@pytest.mark.parametrize("way", OUTSIDE)
def test_data_that_passes_outside_the_dispatcher_is_refused_with_its_line(way):
    def program(wrap):
        random.seed(0)
        np.random.seed(0)
        work = wrap(OUTSIDE[way]())
        return [work(data(i)) for i in range(CALLS)]

    code = OUTSIDE[way]().__code__
    refused(program, *[f"{code.co_filename}:{code.co_firstlineno}"] * (way != "simulator"))


def test_an_array_that_is_refilled_between_calls_is_not_frozen():
    def program(wrap):
        read, refill = filled()
        work = wrap(read)
        for i in range(CALLS):
            refill()
            yield work(data(i))

    refused(program, "NumPy")


def test_the_warning_points_at_the_call_and_names_the_line():
    def logs(x):
        return x.sum().item()

    with pytest.warns(
        rlrs.CaptureWarning, match=f"logs runs eagerly.*:{logs.__code__.co_firstlineno + 1}"
    ) as caught:
        rlrs.capture(logs)(data(0))
    assert (caught[0].filename, caught[0].lineno) == (__file__, inspect.currentframe().f_lineno - 1)


def test_one_kind_of_arguments_can_be_replayed_while_another_cannot():
    def program(wrap):
        work = wrap(lambda x, log: x.sum().item() if log else x.sum())
        return [work(data(i), i % 4 == 0) for i in range(2 * CALLS)]

    report, messages = both(program)
    assert (len(messages), report.replays > CALLS) == (1, True)


@pytest.mark.parametrize("what", ["result", "entry", "argument", "retained"])
def test_a_graph_that_crosses_the_call_is_refused(what):
    def program(wrap):
        net = network()

        @wrap
        def work(notes, x):
            if what == "argument":
                return x.sum().backward()
            notes["y" if what == "entry" else "other"] = (y := net(x).sum()) if what == "entry" else 0
            y = y if what == "entry" else net(x).sum()
            if what == "retained":
                y.backward(retain_graph=True)
            return None if what == "entry" else y

        for i in range(CALLS):
            y = work(notes := {}, net(data(i)) if what == "argument" else data(i))
            if what != "argument":
                notes.get("y", y).backward()
        return snapshot(net)

    refused(program, "graph" if what == "argument" else "needs its gradient")


def test_a_change_that_no_guard_sees_is_caught_when_the_calls_have_doubled(tmp_path):
    flag = str(tmp_path / "flag")
    work = rlrs.capture(lambda x: x + os.access(flag, os.F_OK))
    for _ in range(40):
        work(torch.zeros(1))
    (tmp_path / "flag").touch()
    with pytest.warns(rlrs.CaptureWarning, match="two calls differed"):
        results = [work(torch.zeros(1)).item() for _ in range(200)]
    assert set(results[40:]) == {1}


def test_a_debuggers_trace_function_is_put_back():
    def outer(*_):
        return None

    work, before = rlrs.capture(lambda x: x * 2), sys.gettrace()
    sys.settrace(outer)
    try:
        work(data(0)), work(data(0))
        assert (sys.gettrace(), sys.getprofile()) == (outer, None)
    finally:
        sys.settrace(before)
