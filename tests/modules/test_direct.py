"""The shortcut around tensordict's wrappers gives what the ordinary call gives."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequential
from tensordict.nn import set_skip_existing
from torch import nn

from rlrs.modules import MLP, Actor, _direct
from rlrs.modules._exploration_mode import ExplorationType, set_exploration_type

from ..objectives.algorithms import make_batch, make_loss, networks


def double():
    return Module(lambda x: 2 * x, ["x"], ["y"])


def hooked(module):
    module.register_forward_hook(lambda _, inputs, outputs: outputs.set("hook", outputs["x"]))
    return module


def patched(module):
    module.forward = lambda data: data.set("y", -data["x"])
    return module


class Overriding(Module):
    def forward(self, data):
        return super().forward(data).set("extra", data["x"])


NETWORKS = {
    "plain": double,
    "two outputs": lambda: Module(lambda x: (x, -x), ["x"], ["y", "z"]),
    "ignored output": lambda: Module(lambda x: x, ["x"], ["_"]),
    "dict output": lambda: Module(lambda x: {"z": x, "y": -x}, ["x"], ["y", "z"]),
    "tensordict output": lambda: Module(lambda x: TensorDict(a=x, batch_size=3), ["x"], ["y"]),
    "nested keys": lambda: Module(lambda a: -a, [("group", "a")], [("group", "b")]),
    "group as input": lambda: Module(lambda group: -group["a"], ["group"], ["y"]),
    "optional input": lambda: Module(lambda x, absent: x if absent is None else -x, ["x", "absent"], ["y"]),
    "keyword inputs": lambda: Module(lambda *, first: -first, {"first": "x"}, ["y"], out_to_in_map=True),
    "method": lambda: Module(torch, ["x"], ["y"], method="cumsum", method_kwargs={"dim": 0}),
    "not in place": lambda: Sequential(Module(torch.neg, ["x"], ["y"], inplace=False)),
    "selected outputs": lambda: Sequential(
        double(), Module(torch.neg, ["y"], ["z"]), selected_out_keys=["z"]
    ),
    "partial": lambda: Sequential(double(), Module(torch.neg, ["absent"], ["z"]), partial_tolerant=True),
    "named members": lambda: Sequential({"first": double(), "second": Module(torch.neg, ["y"], ["y"])}),
    "function member": lambda: Sequential(double(), lambda data: data.set("z", data["y"] + 1)),
    "hooked leaf": lambda: Sequential(hooked(double())),
    "hooked sequence": lambda: hooked(Sequential(double())),
    "patched": lambda: Sequential(patched(double())),
    "subclass": lambda: Sequential(Overriding(torch.neg, ["x"], ["y"])),
    "actor": lambda: Actor(nn.Identity(), in_keys=["x"]),
}


def data():
    return TensorDict(x=torch.arange(3.0), group={"a": torch.ones(3)}, batch_size=3)


@pytest.mark.parametrize("kind", NETWORKS)
def test_same_entries_as_the_ordinary_call(kind):
    network = NETWORKS[kind]()
    torch.testing.assert_close(_direct.call(network, data()).to_dict(), network(data()).to_dict())


@pytest.mark.parametrize("function", [lambda x: x[:2], lambda x: (x, x), lambda x: None])
def test_outputs_that_do_not_fit_are_refused(function):
    with pytest.raises(RuntimeError, match=r"batch dimension|out_keys"):
        _direct.call(Module(function, ["x"], ["y"]), data())


def test_skip_existing_is_obeyed():
    with set_skip_existing(True):
        assert _direct.call(double(), data().set("y", torch.zeros(3)))["y"].tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:This SACLoss has target networks")
def test_plain_networks_take_the_shortcut(monkeypatch):
    loss = make_loss("sac", trunk="shared")
    monkeypatch.setattr(Module, "_call_impl", lambda *_: pytest.fail("went through a wrapper"))
    assert loss(make_batch("sac"))["loss_actor"].isfinite()


def test_same_distribution_as_get_dist():
    actor, batch = networks("shared")["stochastic"], make_batch("sac")
    with set_exploration_type(ExplorationType.RANDOM):
        torch.testing.assert_close(
            _direct.get_dist(actor, batch.copy()).loc, actor.get_dist(batch.copy()).loc
        )


def test_global_hooks_are_obeyed():
    network, seen = Module(MLP(3, 2, num_cells=[4], activation_class=nn.ReLU), ["x"], ["y"]), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        _direct.call(network, TensorDict(x=torch.ones(3)))
    assert seen == [nn.Linear, nn.ReLU, nn.Linear, MLP, Module]
