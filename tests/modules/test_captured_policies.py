"""A collector replays policies with noise, masks and statistics, and gives the same steps."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs import modules
from rlrs.collectors import Collector
from rlrs.envs import GymEnv, InitTracker, TransformedEnv
from rlrs.modules import MLP, ProbabilisticActor, SafeModule, SafeSequential
from tests.capture.test_acting import replays, same


def correlated(spec):
    actor = ProbabilisticActor(
        SafeModule(MLP(3, 1), ["observation"], ["param"]), ["param"], distribution_class=modules.TanhDelta
    )
    return SafeSequential(actor, modules.OrnsteinUhlenbeckProcessModule(spec, sigma_min=0.1))


def normal(spec):
    network = nn.Sequential(modules.BatchRenorm1d(3).eval(), MLP(3, 2), modules.NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=modules.IndependentNormal, return_log_prob=True
    )


def rainbow(spec):
    network = MLP(4, (5, 2), layer_class=modules.NoisyLinear)
    return modules.DistributionalQValueActor(network, torch.linspace(0, 9, 5), spec=spec)


def masked(spec):
    return ProbabilisticActor(
        SafeModule(MLP(4, 2), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=modules.MaskedOneHotCategorical,
        distribution_kwargs={"mask": torch.tensor([True, False])},
        return_log_prob=True,
    )


@pytest.mark.parametrize("make", [correlated, normal, rainbow, masked])
def test_the_steps_are_those_of_eager_calls(make):
    def program(capture):
        torch.manual_seed(0)
        name = "CartPole-v1" if make in (rainbow, masked) else "Pendulum-v1"
        env = TransformedEnv(GymEnv(name, num_envs=2, max_episode_steps=7), InitTracker())
        env.set_seed(0)
        policy = make(env.action_spec_unbatched)
        collector = Collector(env, policy, frames_per_batch=30, capture_policy=capture)
        for _ in range(3):
            yield collector.next()
            policy.apply(modules.reset_noise)
        assert capture is False or replays(collector) > 20

    same(program)
