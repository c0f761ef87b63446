"""Collectors, their workers and rollouts give the same steps whether or not they capture the policy."""

import functools
import gc
import warnings
import weakref

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import rlrs
from rlrs._capture._native import NativeRunner
from rlrs.collectors import Collector, MultiSyncCollector
from rlrs.envs import ExplorationType, GymEnv, RewardScaling, SerialEnv, TransformedEnv, set_exploration_type
from rlrs.modules import (
    MLP,
    Actor,
    AdditiveGaussianModule,
    EGreedyModule,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhModule,
    TanhNormal,
)
from tests.capture.twins import close


def greedy(spec):
    return TensorDictSequential(
        QValueActor(MLP(4, 2, depth=1), spec=spec), EGreedyModule(spec, 0.9, 0.0, 100)
    )


def categorical(spec):
    logits = TensorDictModule(MLP(4, 2, depth=1), ["observation"], ["logits"])
    return ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)


def gaussian(spec):
    head = nn.Sequential(MLP(3, 2, depth=1, dropout=0.2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        safe=True,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )


def noisy(spec):
    return TensorDictSequential(
        Actor(MLP(3, 1, depth=1)), TanhModule(["action"], spec=spec), AdditiveGaussianModule(spec)
    )


def recurrent(spec):
    cell = TensorDictModule(nn.GRUCell(3, 5), ["observation", "state"], [("next", "state")])
    return TensorDictSequential(cell, TensorDictModule(nn.Linear(5, 1), [("next", "state")], ["action"]))


def bare(spec):
    return nn.Sequential(nn.Linear(3, 1), nn.Tanh())


class Stepped(GymEnv):
    """Stepped through TensorDicts, as a user's own environment is."""

    def _step(self, tensordict):
        return super()._step(tensordict)


POLICIES = {greedy: "CartPole-v1", categorical: "CartPole-v1"} | dict.fromkeys(
    (gaussian, noisy, recurrent, bare), "Pendulum-v1"
)
ENVS = {
    "single": lambda name: TransformedEnv(GymEnv(name, max_episode_steps=15), RewardScaling(1.0, 2.0)),
    "vector": lambda name: GymEnv(name, num_envs=3, max_episode_steps=15),
    "serial": lambda name: SerialEnv(3, lambda: GymEnv(name, max_episode_steps=15)),
    "tensordicts": lambda name: Stepped(name, max_episode_steps=15),
}


@pytest.fixture
def calls(monkeypatch):
    """How many plans have been made."""
    counts, plan = {"plans": 0}, NativeRunner.__init__

    def planning(*args):
        counts["plans"] += 1
        plan(*args)

    monkeypatch.setattr(NativeRunner, "__init__", planning)
    return counts


def start(make_policy, kind="single"):
    torch.manual_seed(0)
    env = ENVS[kind](POLICIES.get(make_policy, "Pendulum-v1"))
    env.set_seed(0)
    return env, make_policy(env.action_spec_unbatched)


def replays(collector):
    """Replays, counted once a batch."""
    collector._act.begin()
    return collector._act.on_entries.report().replays + collector._act.on_tensordicts.report().replays


def same(program, **tolerance):
    eager, captured = ([batch.to_dict() for batch in program(capture)] for capture in (False, None))
    close(captured, eager, **{"atol": 1e-4} | tolerance)


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("make_policy", POLICIES)
def test_a_collector_captures_known_modules_and_gives_the_same_steps(make_policy, kind):
    def program(capture):
        env, policy = start(make_policy, kind)
        collector = Collector(env, policy, frames_per_batch=20 * env.numel(), capture_policy=capture)
        yield from (collector.next() for _ in range(4))
        assert capture is False or replays(collector) > 55

    same(program)


def _new_weights(policy, collector):
    collector.update_policy_weights_({name: value * 0.5 for name, value in policy.state_dict().items()})


CHANGES = {
    "annealed": (greedy, lambda policy, _: policy[1].step(40)),
    "weights": (gaussian, _new_weights),
    "replaced": (noisy, lambda policy, _: setattr(policy[0].module[0], "bias", nn.Parameter(torch.ones(32)))),
    "moved": (noisy, lambda policy, _: setattr(policy[0].module[0].bias, "data", torch.randn(32))),
    "eval": (gaussian, lambda policy, _: policy.train(not policy.training)),
    "attribute": (gaussian, lambda policy, _: setattr(policy[0].module[1], "scale_lb", 3.0)),
    "mode": (
        greedy,
        lambda _, collector: setattr(collector, "exploration_type", ExplorationType.DETERMINISTIC),
    ),
    "hook": (noisy, lambda policy, _: policy[0].module.register_forward_hook(lambda _, __, y: y + 1)),
    "transform": (noisy, lambda _, collector: collector.env.append_transform(rlrs.envs.InitTracker())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_in_the_next_batch(change):
    def program(capture):
        env, policy = start(CHANGES[change][0])
        collector = Collector(env, policy, frames_per_batch=20, capture_policy=capture)
        for i in range(6):
            if i == 4 or (i == 2 and change != "transform"):
                CHANGES[change][1](policy, collector)
            yield collector.next()

    same(program)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x[..., :1].tanh()


def test_a_module_of_the_users_or_a_hook_runs_at_every_step_without_a_warning():
    env, hooked, seen = GymEnv("Pendulum-v1"), Actor(nn.Linear(3, 1)), []
    hooked.module.register_forward_hook(lambda *_: seen.append(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error", rlrs.CaptureWarning)
        for policy in (own := Actor(Counting()), hooked):
            Collector(env, policy, frames_per_batch=50).next()
    assert (own.module.calls, len(seen)) == (50, 50)


def test_asked_to_capture_a_policy_with_state_it_warns_and_runs_it():
    policy = Actor(Counting())
    with pytest.warns(rlrs.CaptureWarning, match="The policy runs eagerly: it changes `self.calls`"):
        Collector(GymEnv("Pendulum-v1"), policy, frames_per_batch=50, capture_policy=True).next()
    assert policy.module.calls == 50


def test_asked_to_capture_a_function_it_follows_what_the_environment_changes():
    env = GymEnv("Pendulum-v1", max_episode_steps=25)
    simulator = env.unwrapped
    simulator.level, reset = 0, simulator.reset

    def next_level(**options):
        simulator.level += 1
        return reset(**options)

    simulator.reset = next_level
    collector = Collector(
        env,
        lambda td: td.set("action", td["observation"][:1] * 0 + simulator.level),
        frames_per_batch=100,
        capture_policy=True,
    )
    assert collector.next()["action"].view(-1).tolist() == [
        level for level in (1, 2, 3, 4) for _ in range(25)
    ]
    assert replays(collector) > 70


@pytest.mark.parametrize("options", [{}, {"callback": lambda *_: None}], ids=["plain", "callback"])
def test_short_rollouts_share_one_recording(options, calls):
    def program(capture):
        env, policy = start(gaussian)
        for mode in [ExplorationType.RANDOM] * 6 + [ExplorationType.DETERMINISTIC]:
            with torch.no_grad(), set_exploration_type(mode):
                yield env.rollout(12, policy, capture_policy=capture, **options)

    same(program)
    assert 1 <= calls["plans"] <= 4


def test_an_environment_never_replays_an_earlier_policy_and_frees_the_last_with_itself():
    env = GymEnv("Pendulum-v1")
    for level in range(4):
        policy = lambda td, level=level: td.set("action", td["observation"][:1] * 0 + level)  # noqa: E731
        assert env.rollout(6, policy, capture_policy=True)["action"].unique().tolist() == [level]
    policy.env, alive = env, weakref.ref(env)
    del env, policy
    gc.collect()
    assert alive() is None


def test_a_rollout_with_gradients_keeps_them():
    env, policy = start(gaussian)
    env.rollout(40, policy, break_when_any_done=False)["loc"].sum().backward()
    assert policy[0].module[0][-1].bias.grad[0] == 40


def test_workers_capture_and_take_new_weights():
    def program(capture):
        _, policy = start(noisy)
        make = functools.partial(GymEnv, "Pendulum-v1", max_episode_steps=15)
        collector = MultiSyncCollector([make] * 2, policy, frames_per_batch=60, capture_policy=capture)
        collector.set_seed(0)
        for _ in range(3):
            yield collector.next().clone()
            _new_weights(policy, collector)
        collector.shutdown()

    same(program)


def test_a_bad_option_is_refused():
    env, policy = start(noisy)
    with pytest.raises(TypeError, match="capture_policy must be"):
        env.rollout(3, policy, capture_policy="yes")
    with pytest.raises(ValueError, match="not both"):
        Collector(env, policy, frames_per_batch=5, capture_policy=True, compile_policy=True)
