"""Captured updates beside their eager selves: the loss, backward, Adam and the target update."""

import statistics
import time

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import rlrs
from rlrs import objectives
from rlrs.data import Bounded, Categorical
from rlrs.modules import (
    MLP,
    Actor,
    BatchRenorm1d,
    ConvNet,
    DistributionalQValueActor,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from rlrs.objectives.deprecated import REDQLoss_deprecated

OBSERVATION, ACTION, ROWS = 8, 4, 128
SPEC, CHOICE = Bounded(-1, 1, (ACTION,)), Categorical(ACTION)
# Enough calls that the comparisons with an eager call, which come at doubling intervals, have become rare.
WARM_CALLS = 1100


def make_loss(name, cells):
    def mlp(inputs, outputs, **options):
        return MLP(inputs, outputs, num_cells=[cells, cells], activation_class=nn.ReLU, **options)

    def each_action(key):
        return TensorDictModule(mlp(OBSERVATION, ACTION), ["observation"], [key])

    def chooser():
        kind = torch.distributions.Categorical
        return ProbabilisticActor(each_action("logits"), ["logits"], spec=CHOICE, distribution_class=kind)

    def renormalized():
        norm = {"norm_class": BatchRenorm1d, "norm_kwargs": {"num_features": cells}}
        return ValueOperator(mlp(OBSERVATION + ACTION, 1, **norm), ["observation", "action"])

    def distributional():
        return DistributionalQValueActor(
            mlp(OBSERVATION, (51, ACTION)), torch.linspace(-10, 10, 51), spec=CHOICE
        )

    head = TensorDictModule(
        nn.Sequential(mlp(OBSERVATION, 2 * ACTION), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    actor = ProbabilisticActor(
        head, ["loc", "scale"], spec=SPEC, distribution_class=TanhNormal, return_log_prob=True
    )
    q, v = (
        ValueOperator(mlp(OBSERVATION + ACTION, 1), ["observation", "action"]),
        ValueOperator(mlp(OBSERVATION, 1)),
    )
    fixed = Actor(nn.Sequential(mlp(OBSERVATION, ACTION), nn.Tanh()))
    return {
        "DQN": lambda: objectives.DQNLoss(QValueActor(mlp(OBSERVATION, ACTION), spec=Categorical(ACTION))),
        "DDPG": lambda: objectives.DDPGLoss(fixed, q),
        "SAC": lambda: objectives.SACLoss(actor, q),
        "REDQ": lambda: objectives.REDQLoss(actor, q),
        "REDQ_deprecated": lambda: REDQLoss_deprecated(actor, q),
        "TD3": lambda: objectives.TD3Loss(fixed, q, action_spec=SPEC),
        "CQL": lambda: objectives.CQLLoss(actor, q),
        "A2C": lambda: objectives.A2CLoss(actor, v),
        "PPO": lambda: objectives.ClipPPOLoss(actor, v),
        "REINFORCE": lambda: objectives.ReinforceLoss(actor, v),
        "IQL": lambda: objectives.IQLLoss(actor, q, v),
        "DiscreteSAC": lambda: objectives.DiscreteSACLoss(
            chooser(), each_action("action_value"), num_actions=ACTION
        ),
        "DiscreteIQL": lambda: objectives.DiscreteIQLLoss(chooser(), each_action("state_action_value"), v),
        "DiscreteCQL": lambda: objectives.DiscreteCQLLoss(mlp(OBSERVATION, ACTION), action_space=CHOICE),
        "CrossQ": lambda: objectives.CrossQLoss(actor, renormalized()),
        "TD3BC": lambda: objectives.TD3BCLoss(fixed, q, action_spec=SPEC),
        "C51": lambda: objectives.DistributionalDQNLoss(distributional(), gamma=0.99),
    }[name]()


NAMES = ["DQN", "DDPG", "SAC", "REDQ", "REDQ_deprecated", "TD3", "CQL", "A2C", "PPO", "REINFORCE", "IQL"]
# These are no part of the geometric mean.
VARIANTS = ["DiscreteSAC", "DiscreteIQL", "DiscreteCQL", "CrossQ", "TD3BC", "C51"]
DISCRETE = ("DQN", "DiscreteSAC", "DiscreteIQL", "DiscreteCQL", "C51")
WITHOUT_TARGET = ("A2C", "PPO", "REINFORCE", "CrossQ")


def make_batch(discrete, observe=lambda: torch.randn(ROWS, OBSERVATION)):
    rows = len(observe())
    ends = torch.rand(rows, 1) < 0.05
    after = {
        "observation": observe(),
        "reward": torch.randn(rows, 1),
        "done": ends,
        "terminated": ends.clone(),
    }
    action = torch.randint(ACTION, (rows,)) if discrete else SPEC.rand((rows,)) * 0.9
    batch = TensorDict(observation=observe(), action=action, next=after, batch_size=[rows])
    return batch.update(
        {
            "advantage": torch.randn(rows, 1),
            "value_target": torch.randn(rows, 1),
            "action_log_prob": torch.full((rows,), -3.0),
        }
    )


def make_update(loss, batch, wrap, has_target=True):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-6, fused=True)
    updater = objectives.SoftUpdate(loss, tau=0.005) if has_target else None

    @wrap
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        sum(term for key, term in terms.items() if key.startswith("loss")).backward()
        optimizer.step()
        if updater is not None:
            updater.step()
        return terms.detach()

    return lambda: update(batch.copy())


def contestants(make, warm_calls=WARM_CALLS):
    calls = {"rlrs": make(rlrs.capture(strict=True)), "eager": make(lambda function: function)}
    for _ in range(warm_calls):
        calls["rlrs"]()
    return calls


def updating(name, cells=64):
    return lambda wrap: make_update(
        make_loss(name, cells), make_batch(name in DISCRETE), wrap, name not in WITHOUT_TARGET
    )


_seconds = {}


@pytest.mark.parametrize("name", NAMES + VARIANTS)
def test_small_networks(race, name):
    _seconds[name] = race(
        f"captured {name} update, 64 cells", contestants(updating(name)), targets={"eager": 2}
    )


def test_geometric_mean(report):
    if not all(map(_seconds.get, NAMES)):
        pytest.skip("needs the time of every loss")
    means = {who: statistics.geometric_mean(_seconds[name][who] for name in NAMES) for who in _seconds["DQN"]}
    report("geometric mean of the eleven captured updates", means, {"eager": 5})


def test_wide_networks(race):
    race(
        "captured SAC update, 1,024 cells",
        contestants(updating("SAC", 1024), 33),
        targets={"eager": 1},
        rounds=9,
    )


def test_convolutions(race):
    class FromBytes(nn.Module):
        def forward(self, pixels):
            return pixels / 255

    def make(wrap):
        trunk = ConvNet(
            4, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], activation_class=nn.ReLU
        )
        network = nn.Sequential(
            FromBytes(), trunk, MLP(3136, ACTION, num_cells=[512], activation_class=nn.ReLU)
        )
        batch = make_batch(True, lambda: torch.randint(256, (32, 4, 84, 84), dtype=torch.uint8))
        return make_update(objectives.DQNLoss(QValueActor(network, spec=Categorical(ACTION))), batch, wrap)

    race(
        "captured DQN update, Atari network, batch 32", contestants(make, 33), targets={"eager": 1}, rounds=9
    )


def test_capturing(report):
    """The calls up to the first replay: one sets up Adam, one is recorded, and one is compared."""
    update, start = updating("SAC")(rlrs.capture(strict=True)), time.perf_counter()
    for _ in range(4):
        update()
    report(
        "capturing SAC's update",
        {"rlrs": time.perf_counter() - start, "two seconds": 2.0},
        {"two seconds": 1},
    )
