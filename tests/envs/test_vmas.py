"""VMAS, against the bare simulator and TorchRL's wrapper, and on through collectors and buffers."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from rlrs.envs import (
    Compose,
    InitTracker,
    MarlGroupMapType,
    RewardSum,
    StepCounter,
    TransformedEnv,
    VmasEnv,
    VmasWrapper,
    check_marl_grouping,
)
from rlrs.modules import MultiAgentMLP, TanhModule

vmas = pytest.importorskip("vmas")
from vmas.simulator.core import Agent, World  # noqa: E402
from vmas.simulator.scenario import BaseScenario  # noqa: E402

close = torch.testing.assert_close


class Race(BaseScenario):
    """World ``i`` ends after ``i + 2`` steps. The agents differ in their strength and their info."""

    def make_world(self, batch_dim, device, names=("agent_0", "agent_1"), **kwargs):
        world = World(batch_dim, device)
        for index, name in enumerate(names):
            world.add_agent(Agent(name, u_range=index + 1.0, collide=False))
        self.clock = torch.zeros(batch_dim, dtype=torch.int64, device=device)
        return world

    def reset_world_at(self, env_index=None):
        self.clock[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.clock += 1

    def observation(self, agent):
        return {"position": agent.state.pos, "seen": {"clock": self.clock.float()}}

    def reward(self, agent):
        return self.clock * agent.action.u_range

    def info(self, agent):
        return {"clock": self.clock} | (
            {"extra": {"fast": self.clock > 1}} if agent.action.u_range > 1 else {}
        )

    def done(self):
        return self.clock >= torch.arange(self.world.batch_dim, device=self.clock.device) + 2


def race(**options):
    return VmasEnv(Race(), num_envs=3, **options)


def replaying(steps, keys):
    remaining = iter(steps.unbind(-1))
    return lambda tensordict: tensordict.update(next(remaining).select(*keys).clone())


@pytest.mark.parametrize("dict_spaces", [False, True])
def test_steps_are_the_bare_simulators_in_the_order_of_the_group_map(dict_spaces):
    options = {"num_envs": 2, "seed": 3, "num_adversaries": 2, "observe_same_team": False}
    bare = vmas.make_env("simple_tag", **options)
    first = bare.reset()
    groups = {"pair": ["adversary_1", "adversary_0"], "alone": ["agent_0"]}
    env = VmasWrapper(vmas.make_env("simple_tag", dict_spaces=dict_spaces, **options), group_map=groups)
    steps = env.rollout(3)
    close(steps["pair", "observation"][:, 0], torch.stack([first[1], first[0]], 1))
    for step in steps.unbind(1):
        actions = [step["pair", "action"][:, 1], step["pair", "action"][:, 0], step["alone", "action"][:, 0]]
        observations, rewards, _, _ = bare.step(actions)
        close(step["next", "pair", "observation"], torch.stack([observations[1], observations[0]], 1))
        close(step["next", "alone", "observation"][:, 0], observations[2])
        close(step["next", "alone", "reward"].flatten(), rewards[2])


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("navigation", {"n_agents": 2}),
        ("simple_speaker_listener", {"continuous_actions": False}),
        ("simple_reference", {"continuous_actions": False, "categorical_actions": False}),
        ("simple_reference", {"continuous_actions": False, "multidiscrete_actions": True}),
        (
            "simple_reference",
            {"continuous_actions": False, "multidiscrete_actions": True, "categorical_actions": False},
        ),
    ],
)
def test_rollouts_and_specs_are_torchrls(scenario, options):
    theirs = pytest.importorskip("torchrl.envs")
    options = {"num_envs": 2, "max_steps": 2, "seed": 0, "device": "cpu", **options}
    env = VmasEnv(scenario, **options)
    steps = env.rollout(3, break_when_any_done=False)
    other = theirs.VmasEnv(scenario, **options)
    expected = other.rollout(3, replaying(steps, env.action_keys), break_when_any_done=False)
    close(steps.to_dict(), expected.to_dict())
    assert {key: each.shape for key, each in steps.items(True)} == {
        key: each.shape for key, each in expected.items(True)
    }
    assert env.group_map == other.group_map
    for key in env.action_keys:
        assert type(env.full_action_spec[key]).__name__ in type(other.full_action_spec[key]).__name__
    env.check_env_specs()


def test_dict_observations_unlike_infos_and_bounds_pass_through():
    env = race()
    env.check_env_specs(break_when_any_done="both")
    assert env.full_action_spec_unbatched["agents", "action"].space.high.tolist() == [[1, 1], [2, 2]]
    last = env.rollout(5)[0, -1]["next", "agents"]
    assert last["observation", "seen", "clock"].tolist() == last["info", "clock"].tolist() == [[2], [2]]
    assert last["info", "extra", "fast"].tolist() == [[0], [1]]
    assert last["reward"].tolist() == [[2], [4]]


def test_the_time_limit_is_a_truncation_if_the_simulator_tells_them_apart():
    after = race(max_steps=3, terminated_truncated=True).rollout(3, break_when_any_done=False)["next"]
    assert after["terminated"][..., 0].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert after["truncated"][..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])


def test_worlds_reset_alone_and_their_episodes_reach_n_step_rows_and_slices():
    env = TransformedEnv(race(), Compose(RewardSum(), StepCounter(), InitTracker()))
    batch = next(iter(Collector(env, frames_per_batch=36)))
    clock = torch.arange(12) % torch.tensor([[2], [3], [4]])
    assert torch.equal(batch["step_count"][..., 0], clock)
    assert torch.equal(batch["agents", "info", "clock"][..., 1, 0], clock.float())
    assert torch.equal(batch["agents", "episode_reward"][..., 1, 0], (clock * (clock + 1)).float())
    batch["length"] = torch.tensor([[2], [3], [4]]).expand(3, 12)
    windows = TensorDictReplayBuffer(storage=LazyTensorStorage(36), n_step=3, gamma=0.5)
    windows.extend(batch.reshape(-1))
    rows = windows.sample(60)
    assert rows["agents"].shape == (60, 2)
    for row in rows:
        later = range(int(row["step_count"]) + 1, int(row["length"]) + 1)[:3]
        total = sum(0.5**k * reward for k, reward in enumerate(later))
        assert row["next", "agents", "reward"].tolist() == [[total], [2 * total]]
        assert row["steps_to_next_obs"] == len(later)
    slices = TensorDictReplayBuffer(storage=windows.storage, sampler=SliceSampler(slice_len=3))
    assert (slices.sample(30)["agents", "info", "clock"].view(10, 3, 2).diff(dim=1) == 1).all()


@pytest.mark.parametrize("shared", [False, True])
def test_a_collector_replays_a_multi_agent_policy(shared):
    net = MultiAgentMLP(2, 2, 2, centralized=True, share_params=shared, num_cells=[4])
    policy = TensorDictSequential(
        TensorDictModule(net, [("agents", "observation", "position")], [("agents", "action")]),
        TanhModule([("agents", "action")]),
    )
    env = race()
    batch = next(iter(Collector(env, policy, frames_per_batch=60)))
    close(batch["agents", "action"], net(batch["agents", "observation", "position"]).tanh())
    assert env._derived_values["captured_policy"]["made"].on_tensordicts.report().replays > 5


def test_gradients_pass_through_the_simulator():
    env = race(grad_enabled=True)
    push = torch.full((3, 2, 2), 0.5, requires_grad=True)
    env.step(env.reset().set(("agents", "action"), push))[
        "next", "agents", "observation", "position"
    ].sum().backward()
    assert (push.grad > 0).all()


@pytest.mark.parametrize(
    ("names", "given", "groups"),
    [
        (["red_1", "blue_0", "red_0"], None, {"red": ["red_1", "red_0"], "blue": ["blue_0"]}),
        (["red_0", "boss"], None, {"agents": ["red_0", "boss"]}),
        (["a_0", "b_0"], MarlGroupMapType.ALL_IN_ONE_GROUP, {"agents": ["a_0", "b_0"]}),
        (["a_0", "a_1"], MarlGroupMapType.ONE_GROUP_PER_AGENT, {"a_0": ["a_0"], "a_1": ["a_1"]}),
    ],
)
def test_agents_are_grouped(names, given, groups):
    env = race(names=names, group_map=given)
    assert env.group_map == groups
    assert sorted(env.action_keys) == sorted((group, "action") for group in groups)


def step_with(action):
    env = race()
    env.step(env.reset().set(("agents", "action"), action))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VmasEnv("Balance", num_envs=1), "no scenario 'Balance'. It has .*balance"),
        (lambda: VmasEnv("balance", num_envs=0), "num_envs must be a positive"),
        (lambda: VmasWrapper("balance"), "takes what vmas.make_env returns"),
        (lambda: race(from_pixels=True), "from_pixels"),
        (lambda: race(group_map="agents"), "group_map must be a dict"),
        (lambda: race(group_map={"next": ["agent_0", "agent_1"]}), "cannot be named 'next'"),
        (lambda: step_with(torch.zeros(3, 2, 3)), r"has shape \[3, 2, 3\], but its spec says \[3, 2, 2\]"),
        (
            lambda: VmasEnv(
                "simple_speaker_listener", num_envs=1, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP
            ),
            "(?s)'agents' differ.*observation.*ONE_GROUP_PER_AGENT",
        ),
        (lambda: check_marl_grouping({"g": ["a"]}, ["a", "b"]), r"in no group: \['b'\]"),
        (lambda: check_marl_grouping({"g": ["a"], "h": ["a"]}, ["a"]), "more than once"),
        (lambda: check_marl_grouping({"g": ["a", "z"]}, ["a"]), r"not in the environment: \['z'\]"),
        (lambda: check_marl_grouping({"g": ["a"], "h": []}, ["a"]), "empty"),
        (lambda: check_marl_grouping({"g": "a"}, ["a"]), "not a list"),
        (lambda: check_marl_grouping({"g": ["a"]}, ["a", "a"]), "several agents"),
        (lambda: check_marl_grouping({}, []), "no agents"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
