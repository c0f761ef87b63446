"""Settings that are assigned after a loss is built, that disagree with a buffer's, or that are too large."""

import gc
import warnings

import numpy as np
import pytest
import torch

import rlrs
from rlrs.data import Bounded, Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from rlrs.modules import MLP, ConvNet, EGreedyModule
from rlrs.objectives import LossModule, SoftUpdate
from rlrs.objectives.value import TD0Estimator, VTrace

from .algorithms import ALL, ON_POLICY, ROWS, make_batch, make_loss, networks


def outputs(name, loss):
    torch.manual_seed(0)
    return loss(make_batch(name)).to_dict()


@pytest.mark.parametrize(
    ("name", "before", "setting", "value"),
    [
        *[(name, {}, "clip_value", 0.5) for name in ON_POLICY],
        ("ppo", {}, "clip_value", 0.0),
        ("ppo", {"clip_value": 0.5}, "clip_value", None),
        ("clip_ppo", {"clip_value": 0.5}, "clip_value", True),
        ("clip_ppo", {"clip_value": 0.5}, "clip_value", False),
        ("ppo", {}, "max_importance_ratio", 1.1),
        ("ppo", {"entropy_coeff": {"a_entropy": 0.1}}, "entropy_coeff", 0.5),
        ("a2c", {"critic_coeff": None}, "critic_coeff", 0.5),
        *[(name, {}, "target_entropy", -7.0) for name in ("sac", "redq", "cql")],
        ("sac", {"target_entropy": "auto"}, "target_entropy", -7.0),
        ("sac", {"target_entropy": "auto", "action_spec": Bounded(-1, 1, (4, 2))}, "target_entropy", -7.0),
        ("sac", {"action_spec": Bounded(-1, 1, (2,)), "target_entropy": -7.0}, "target_entropy", "auto"),
    ],
)
def test_assigning_a_setting_is_like_building_with_it(name, before, setting, value):
    loss = make_loss(name, **before)
    setattr(loss, setting, np.float32(value) if type(value) is float else value)
    expected = outputs(name, make_loss(name, **before | {setting: value}))
    torch.testing.assert_close(outputs(name, loss), expected)


def test_gamma_and_epsilon_can_be_assigned():
    expected = outputs("dqn", make_loss("dqn").make_value_estimator(gamma=0.5))
    on_loss, on_estimator = make_loss("dqn"), make_loss("dqn")
    on_loss.gamma = on_estimator.value_estimator.gamma = 0.5
    torch.testing.assert_close([outputs("dqn", on_loss), outputs("dqn", on_estimator)], [expected] * 2)
    torch.testing.assert_close(outputs("dqn", on_loss.make_value_estimator()), expected)
    greedy = EGreedyModule(Categorical(2))
    greedy.eps = 0.25
    assert greedy.state_dict()["eps"] == 0.25


def test_everything_has_a_repr():
    class Own(LossModule):
        def __init__(self):
            super().__init__()
            self.convert_to_functional(networks()["v"], "value_network", create_target_params=True)

    nets = networks()
    assert "value_network" in repr(Own())
    things = [LossModule(), VTrace(gamma=0.9, actor_network=nets["deterministic"], value_network=nets["v"])]
    things += [Composite(a=Bounded(-1, 1, (2,), device="meta")), Unbounded(2, dtype=torch.complex64)]
    things += [Unbounded(2, device="meta"), Unbounded(2, dtype=torch.uint64), *map(make_loss, ALL)]
    assert all(type(thing).__name__ in repr(thing) for thing in things)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_loss("redq", num_qvalue_nets=10_001, nets={"q": []}),
        lambda: MLP(1, 1, depth=10**18),
        lambda: ConvNet(1, depth=10**18),
    ],
)
def test_an_absurd_number_of_layers_or_critics_is_refused(build):
    with pytest.raises(ValueError, match="at most 10000"):
        build()


def n_step_buffer(gamma):
    return ReplayBuffer(storage=LazyTensorStorage(8), n_step=3, gamma=gamma)


def discount_warnings(call, steps=True):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(7):
            batch = make_batch("dqn").update({"state_value": torch.zeros(ROWS, 1)})
            batch["next", "state_value"] = batch["state_value"]
            call(batch.set("steps_to_next_obs", torch.full((ROWS, 1), 3)) if steps else batch)
    return [str(each.message) for each in caught if "n_step" in str(each.message)]


@pytest.mark.parametrize("how", ["eager", "captured", "compiled"])
def test_a_gamma_unlike_the_buffers_warns_once(how):
    gc.collect()
    buffer, loss = n_step_buffer(0.9), make_loss("dqn").make_value_estimator(gamma=0.987)
    SoftUpdate(loss, tau=0.1)
    call = loss
    if how == "captured":
        call = rlrs.capture(torch.no_grad()(lambda batch: loss(batch)), strict=True)
    elif how == "compiled":
        torch.compiler.reset()
        call = torch.compile(loss, fullgraph=True, backend="eager")
    (message,) = discount_warnings(call)
    assert "0.9" in message.partition("but")[0]
    assert "gamma=0.987" in message
    assert how != "captured" or call.report().replays
    del buffer


def test_gammas_that_agree_or_do_not_meet_are_quiet():
    gc.collect()
    estimator = TD0Estimator(gamma=0.987, value_network=None)
    buffers = [n_step_buffer(0.9)]
    assert discount_warnings(estimator, steps=False) == []
    buffers.append(n_step_buffer(0.987))
    assert discount_warnings(estimator) == discount_warnings(estimator.double()) == []
    estimator.gamma.fill_(0.876)
    assert len(discount_warnings(estimator)) == 1
