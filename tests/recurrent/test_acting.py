"""Each episode starts with a fresh state, and within it the state is carried, wherever a policy acts."""

import functools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlrs.collectors import Collector, MultiSyncCollector
from rlrs.data import Bounded, Composite, LazyTensorStorage, TensorDictReplayBuffer, Unbounded
from rlrs.envs import (
    CatTensors,
    EnvBase,
    GymEnv,
    GymWrapper,
    InitTracker,
    SerialEnv,
    TensorDictPrimer,
    TransformedEnv,
    check_env_specs,
)
from rlrs.modules import get_primers_from_module, set_recurrent_mode
from tests.envs.toys import Counter, assert_same, counter, general, seeded_rollout

from .plain import KINDS, actor, close, q_network, three_envs, tracked, unrolled


def counts(td):
    """A user's own recurrent policy, which knows nothing of resets. Its state is its episode's step."""
    td["next", "age"] = td.get("age", torch.zeros(*td.shape, 1)) + 1
    return td.set("action", torch.zeros(td.shape, dtype=torch.int64))


def primer():
    return TensorDictPrimer(age=Unbounded(1), expand_specs=True)


def primed(length):
    return counter(length).append_transform(primer())


def batch_of(make, **options):
    return SerialEnv(3, [functools.partial(make, length) for length in (2, 3, 5)], **options)


ENVS = {
    "single": lambda: counter(3),
    "batch": lambda: batch_of(counter),
    "nested batches": lambda: SerialEnv(2, lambda: batch_of(counter)),
    "primed": lambda: primed(3),
    "primed outside": lambda: batch_of(counter).append_transform(primer()),
    "primed inside": lambda: batch_of(primed),
    "primed inside, on TensorDicts": lambda: batch_of(lambda length: general(primed(length))),
    "primed inside, without buffers": lambda: batch_of(primed, use_buffers=False),
}
every_env = pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
both_loops = pytest.mark.parametrize("wrap", [lambda env: env, general], ids=["arrays", "tensordicts"])


def assert_counts(steps):
    assert steps["next", "done"].sum() > 1
    close(
        [steps["age"], steps["next", "age"]],
        [steps["observation"][..., 1:], steps["next", "observation"][..., 1:]],
    )


@every_env
@both_loops
def test_state_follows_its_episode_in_rollouts_and_collectors(make, wrap):
    env = wrap(make())
    assert_counts(env.rollout(7, counts, break_when_any_done=False))
    assert_counts(
        torch.cat(list(Collector(env, counts, frames_per_batch=6, total_frames=24 + 6 * env.numel())), -1)
    )


@every_env
def test_state_follows_its_episode_in_a_loop_by_hand(make):
    env, steps = make(), []
    now = env.reset()
    for _ in range(7):
        step, now = env.step_and_maybe_reset(counts(now))
        steps.append(step)
    assert_counts(torch.stack(steps[1:], -1))


def test_a_rollout_that_goes_on_from_an_episodes_end_forgets_it():
    env = counter(3)
    last = env.step_mdp(env.rollout(5, counts)[-1])
    assert_counts(env.rollout(6, counts, auto_reset=False, tensordict=last, break_when_any_done=False))


class Teams(EnvBase):
    """Two groups that end on their own, after 2 and 3 steps."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite({(name, "t"): Unbounded(1) for name in "ab"})
        self.done_spec = Composite({(name, "done"): Unbounded(1, dtype=torch.bool) for name in "ab"})
        self.action_spec = Bounded(0, 1, (1,))

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        ages = {name: tensordict[name, "t"] + 1 for name in "ab"}
        groups = {name: {"t": ages[name], "done": ages[name] >= end} for name, end in (("a", 2), ("b", 3))}
        return TensorDict(reward=0.0, **groups)

    def _set_seed(self, seed):
        pass


def test_a_group_that_ends_alone_forgets_alone():
    def policy(td):
        for name in "ab":
            td["next", name, "age"] = td.get((name, "age"), torch.zeros(1)) + 1
        return td.set("action", torch.zeros(1))

    steps = Teams().rollout(8, policy, break_when_any_done=False)
    assert steps["a", "t"].flatten().tolist() == [0, 1] * 4
    close([steps[name, "age"] for name in "ab"], [steps[name, "t"] for name in "ab"])


def test_workers_write_fresh_states_to_a_buffer():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    makers = [functools.partial(primed, 3), functools.partial(primed, 4)]
    collector = MultiSyncCollector(makers, counts, frames_per_batch=10, total_frames=30, replay_buffer=buffer)
    list(collector)
    collector.shutdown()
    assert_counts(buffer[:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_primer", [False, True])
@both_loops
def test_a_module_acts_as_a_loop_does_after_random_frames_too(kind, has_primer, wrap):
    policy, env = q_network(kind, num_layers=2, default_recurrent_mode=True), three_envs()
    env = wrap(env.append_transform(get_primers_from_module(policy)) if has_primer else env)
    with set_recurrent_mode(True):
        first, *others = Collector(env, policy, frames_per_batch=15, total_frames=60, init_random_frames=15)
    steps = torch.cat(others, 1)
    assert set(first.keys(True, True)) == set(steps.keys(True, True))
    assert not first["h"].any()
    assert not steps["h"][steps["is_init"][..., 0]].any()
    features, _, states = unrolled(policy, steps)
    close([steps["features"], steps["next", "h"]], [features, states])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_primer", [False, True])
def test_a_recurrent_policy_is_captured_by_itself(kind, has_primer):
    policy, results = actor(kind), []
    for capture in (False, None):
        env = three_envs()
        env = env.append_transform(get_primers_from_module(policy)) if has_primer else env
        with torch.no_grad():
            results.append(seeded_rollout(env, 30, policy, capture_policy=capture))
    assert_same(*results, rtol=1e-4, atol=1e-5)
    report = env._derived_values["captured_policy"]["made"].on_entries.report()
    assert report.replays
    assert report.calls < 10  # The others were replayed straight from arrays.
    assert not report.in_torch


@pytest.mark.parametrize("has_primer", [False, True])
def test_a_rollouts_gradient_goes_back_through_the_state(has_primer):
    policy, env = q_network(), tracked(3)
    env = env.append_transform(get_primers_from_module(policy)) if has_primer else env
    steps = env.rollout(5, policy, break_when_any_done=False)
    pair = steps["features"], unrolled(policy, steps.detach()[None])[0]
    close(*(torch.autograd.grad(each.sum(), [*policy[0].parameters()]) for each in pair))


@both_loops
@pytest.mark.parametrize(
    "options",
    [
        {"default_value": 2.0},
        {"default_value": lambda: torch.full((3, 1), 2.0)},
        {"default_value": {"age": 2}},
        {"default_value": 2.0, "call_before_env_reset": True},
        {
            "default_value": lambda reset: TensorDict(
                age=torch.full((int(reset.sum()), 1), 2.0), batch_size=[int(reset.sum())]
            ),
            "single_default_value": True,
        },
    ],
)
def test_a_primers_default_starts_each_episode(wrap, options):
    env = wrap(
        batch_of(counter).append_transform(TensorDictPrimer(age=Unbounded(1), expand_specs=True, **options))
    )
    check_env_specs(env)
    steps = env.rollout(7, counts, break_when_any_done=False)
    close(steps["age"], steps["observation"][..., 1:] + 2)
    assert (Collector(env, counts, frames_per_batch=18, init_random_frames=18).next()["age"] == 2).all()


@both_loops
def test_a_random_primer_is_drawn_once_for_each_episode(wrap):
    noise = TensorDictPrimer(noise=Unbounded((3, 1)), random=True, expand_specs=False)
    steps = wrap(batch_of(counter).append_transform(noise)).rollout(11, break_when_any_done=False)
    assert torch.equal(steps["noise"].diff(dim=1) != 0, steps["next", "done"][:, :-1])


def test_later_transforms_see_the_state_that_the_policy_wrote():
    env = primed(3).append_transform(CatTensors(["age", "observation"], "both", del_keys=False))
    with torch.no_grad():
        steps = env.rollout(7, counts, break_when_any_done=False)
    close(steps["next", "both"][:, 0], steps["next", "observation"][:, 1])


def test_a_primed_env_has_torchrls_specs_and_steps():
    theirs, data = pytest.importorskip("torchrl.envs"), pytest.importorskip("torchrl.data")
    policy = TensorDictSequential(
        TensorDictModule(lambda x, h: h + x[:2], ["observation", ("memory", "h")], [("next", "memory", "h")]),
        TensorDictModule(lambda h: h[:1].tanh(), [("next", "memory", "h")], ["action"]),
    )
    envs = [
        transformed(
            gym("Pendulum-v1", max_episode_steps=3), prime({("memory", "h"): spec(2)}, default_value=1.0)
        )
        for transformed, gym, prime, spec in [
            (TransformedEnv, GymEnv, TensorDictPrimer, Unbounded),
            (theirs.TransformedEnv, theirs.GymEnv, theirs.TensorDictPrimer, data.Unbounded),
        ]
    ]
    assert list(envs[0].state_keys) == list(envs[1].state_keys)
    assert_same(*(seeded_rollout(env, 8, policy) for env in envs))


@both_loops
def test_a_primer_that_does_not_fit_is_named(wrap):
    with pytest.raises(RuntimeError, match="expand_specs"):
        wrap(batch_of(counter).append_transform(TensorDictPrimer(age=Unbounded(1)))).reset()
    with pytest.raises(ValueError, match="not both"):
        TensorDictPrimer(age=Unbounded(1), random=True, default_value=1.0)
    with pytest.raises(ValueError, match="TensorDictPrimer has"), torch.no_grad():
        wrap(primed(3)).rollout(2, lambda td: counts(td).set(("next", "age"), torch.zeros(2)))


def test_a_collector_adds_the_transforms_that_a_policy_lacks():
    policy = q_network()
    for env in (
        counter(),
        counter().append_transform(InitTracker()).append_transform(get_primers_from_module(policy)),
    ):
        collector = Collector(env, policy, frames_per_batch=9, auto_register_policy_transforms=True)
        assert [type(each) for each in collector.env.transform] == [InitTracker, TensorDictPrimer]
        steps = collector.next()
        close(steps["features"], unrolled(policy, steps[None])[0][0])


def test_a_gym_env_adds_the_transforms_of_a_recurrent_policy():
    policy = q_network()
    env = GymWrapper(Counter(), categorical_action_encoding=True, policy=policy)
    assert [type(each) for each in env.transform] == [InitTracker, TensorDictPrimer]
    steps = env.rollout(9, policy, break_when_any_done=False)
    close(steps["features"], unrolled(policy, steps[None])[0][0])
    assert "h" in GymEnv("CartPole-v1", policy=policy).reset()
    assert all(type(GymEnv("CartPole-v1", policy=each)) is GymEnv for each in (None, policy[1], counts))
