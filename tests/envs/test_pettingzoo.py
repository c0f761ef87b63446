"""PettingZoo, against the bare simulator and TorchRL's wrapper, and on through batches and collectors."""

import functools
import importlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer, Unbounded
from rlrs.envs import (
    Compose,
    InitTracker,
    MarlGroupMapType,
    ParallelEnv,
    PettingZooEnv,
    PettingZooWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from rlrs.modules import EGreedyModule, RandomPolicy
from rlrs.objectives.value import GAE

pettingzoo = pytest.importorskip("pettingzoo")
from pettingzoo.utils import parallel_to_aec  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:PettingZoo in TorchRL")
close = torch.testing.assert_close


class Relay(pettingzoo.ParallelEnv):
    """Each runner lives between two times, and the last is truncated. Only action ``t % 3`` is allowed."""

    metadata = {"name": "relay"}  # noqa: RUF012
    render_mode = None

    def __init__(self, lives=((0, 1), (0, 3), (0, 4)), text=False):
        self.lives = {f"runner_{index}": life for index, life in enumerate(lives)}
        self.possible_agents, self.text = list(self.lives), text

    def observation_space(self, agent):
        return spaces.Text(9) if self.text else spaces.Box(0, 9, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([self.t, len(self.agents)])

    def _seen(self):
        agents = [agent for agent, (first, last) in self.lives.items() if first <= self.t <= last]
        self.agents = [agent for agent in agents if self.t < self.lives[agent][1]]
        info = {"action_mask": np.arange(3) == self.t % 3, "time": {"left": 9 - self.t}, "name": "relay"}
        info |= {"lap": self.t, "place": [self.t, 0]} if self.t else {}
        return dict.fromkeys(agents, "t" * self.t if self.text else [self.t + 1]), dict.fromkeys(agents, info)

    def reset(self, seed=None, options=None):
        self.t = 0
        return self._seen()

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, self.t % 3)
        self.t += 1
        observations, infos = self._seen()
        ended = {agent: agent not in self.agents for agent in observations}
        truncated = {agent: ended[agent] and agent == self.possible_agents[-1] for agent in ended}
        terminated = {agent: ended[agent] and not truncated[agent] for agent in ended}
        return observations, {agent: self.reward() for agent in observations}, terminated, truncated, infos

    def reward(self):
        return self.t


class TwoGoals(Relay):
    def reward_space(self, agent):
        return spaces.Box(-9, 9, (2,))

    def reward(self):
        return np.array([self.t, -1.0])


def relay(simulator=None, **options):
    return PettingZooWrapper(simulator or Relay(), **{"use_mask": True, "done_on_any": False, **options})


def by_agent(entry):
    return entry.reshape(*entry.shape[:2]).T.tolist()


def game(task, parallel, **options):
    pytest.importorskip("pygame")
    module = importlib.import_module(f"pettingzoo.{task}")
    return (module.parallel_env if parallel else module.env)(**options)


@pytest.mark.parametrize(
    ("simulator", "options"),
    [
        (lambda: game("classic.tictactoe_v3", False), {"use_mask": True}),
        (lambda: game("classic.connect_four_v3", False), {"use_mask": True, "categorical_actions": False}),
        (lambda: game("classic.rps_v2", True, max_cycles=3), {}),
        (lambda: game("classic.rps_v2", False, max_cycles=3), {"use_mask": True}),
        (lambda: game("sisl.pursuit_v6", True, max_cycles=4, n_pursuers=2, n_evaders=2), {"use_mask": True}),
    ],
)
def test_rollouts_are_torchrls(simulator, options):
    theirs = pytest.importorskip("torchrl.envs")
    env, other = (
        make(simulator(), seed=1, **options) for make in (PettingZooWrapper, theirs.PettingZooWrapper)
    )
    steps = env.rollout(12, break_when_any_done=False)
    remaining = iter(steps.select(*env.action_keys))
    expected = other.rollout(12, lambda td: td.update(next(remaining).clone()), break_when_any_done=False)
    close(steps.to_dict(), expected.to_dict())
    assert {key: each.shape for key, each in steps.items(True)} == {
        key: each.shape for key, each in expected.items(True)
    }
    assert env.group_map == other.group_map
    env.check_env_specs()


@pytest.mark.parametrize("group_map", [None, MarlGroupMapType.ALL_IN_ONE_GROUP])
def test_a_random_game_of_tictactoe_is_legal_and_the_bare_simulators(group_map):
    bare = game("classic.tictactoe_v3", False)
    env = PettingZooEnv("tictactoe_v3", parallel=False, use_mask=True, group_map=group_map)
    places = {agent: (group, i) for group, agents in env.group_map.items() for i, agent in enumerate(agents)}
    for _ in range(3):
        bare.reset()
        for step in env.rollout(20):
            (group, index), (seen, *_) = places[bare.agent_selection], bare.last()
            own = step[group][index]
            assert own["mask"]
            assert own["observation", "observation"].tolist() == seen["observation"].tolist()
            assert own["action_mask"].tolist() == seen["action_mask"].tolist()
            assert own["action_mask"][own["action"]]
            bare.step(int(own["action"]))
            assert {
                name: step["next", g, "reward"][i].item() for name, (g, i) in places.items()
            } == bare.rewards
            assert step["next", "done"] == all(bare.terminations.values())
        assert step["next", "terminated"]


def test_agents_leave_one_by_one_and_info_and_state_pass_through():
    env = relay(return_state=True)
    env.check_env_specs()
    steps = env.rollout(9)
    after = steps["next", "runner"]
    assert by_agent(steps["runner", "mask"]) == [[1, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    assert by_agent(after["observation"]) == [[2, 0, 0, 0], [2, 3, 4, 0], [2, 3, 4, 5]]
    assert by_agent(after["reward"]) == [[1, 0, 0, 0], [1, 2, 3, 0], [1, 2, 3, 4]]
    assert by_agent(after["info", "time", "left"]) == [[8, 0, 0, 0], [8, 7, 6, 0], [8, 7, 6, 5]]
    assert by_agent(after["terminated"]) == [[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]]
    assert steps["next", "state"].tolist() == [[1, 2], [2, 2], [3, 1], [4, 0]]
    assert [steps["next", name][-1].item() for name in ("terminated", "truncated")] == [False, True]
    with pytest.raises(RuntimeError, match="Call reset"):
        env.rand_step(env.step_mdp(steps[-1]))


def test_an_episode_in_which_the_last_agents_end_in_two_ways_is_truncated():
    last = relay(Relay([(0, 2), (0, 2)])).rollout(9)["next"][-1]
    assert [last[name].item() for name in ("done", "terminated", "truncated")] == [True, False, True]


def test_an_agent_that_is_yet_to_come_has_not_ended():
    steps = relay(Relay([(0, 3), (2, 4)]), done_on_any=True).rollout(9)
    assert by_agent(steps["runner", "mask"]) == [[1, 1, 1], [0, 0, 1]]
    assert by_agent(steps["next", "runner", "done"]) == [[0, 0, 1], [0, 0, 0]]


class Crowd(Relay):
    """Its dicts also have an entry that is no agent's, as PettingZoo allows, and one of an agent to come."""

    def step(self, actions):
        observations, *rest = super().step(actions)
        return {"common": [0], "runner_1": [0]} | observations, *rest


def test_only_agents_that_have_come_can_end_an_episode():
    steps = relay(Crowd([(0, 3), (2, 4)]), done_on_any=True).rollout(9)
    assert by_agent(steps["next", "runner", "done"]) == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("members", [0, 3])
def test_modules_that_have_the_spec_draw_only_what_the_mask_allows(indices, members):
    make, key = functools.partial(relay, categorical_actions=indices), ("runner", "action")
    env = SerialEnv(members, make) if members else make()
    spec = env.full_action_spec_unbatched
    explore = EGreedyModule(spec, 1.0, 1.0, action_key=key)
    for policy in (lambda td: explore(td.update(env.full_action_spec.zero())), RandomPolicy(spec).__call__):
        steps = env.rollout(4, policy)
        chosen = steps[key] if indices else steps[key].argmax(-1)
        assert (chosen[..., -1] == torch.arange(4) % 3).all()


@pytest.mark.parametrize("shifted", [False, True])
def test_an_agents_trace_ends_with_the_environments_episode_and_with_a_slice(shifted):
    value = TensorDictModule(nn.Identity(), [("runner", "observation")], [("runner", "value")])
    gae = GAE(gamma=1.0, lmbda=1.0, value_network=value, shifted=shifted)
    gae.set_keys(**{name: ("runner", name) for name in ("value", "reward", "done", "terminated")})
    steps = relay(Relay([(0, 3), (0, 9)]), done_on_any=True).rollout(6, break_when_any_done=False)
    # The rewards are 1, 2 and 3, and the runner that is cut off is then worth 4.
    assert by_agent(gae(steps.clone())["value_target"]) == [[6, 5, 3] * 2, [10, 9, 7] * 2]
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(6), sampler=SliceSampler(slice_len=2))
    rb.extend(steps)
    targets = gae(rb.sample(60))["value_target"][:, 1].reshape(-1, 2)
    assert set(map(tuple, targets.tolist())) == {(6, 5), (9, 7)}


def test_in_turns_an_agent_that_has_ended_is_passed_over():
    env = relay(parallel_to_aec(Relay()), group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)
    steps = env.rollout(20)
    assert steps["agents", "mask"].nonzero()[:, 1].tolist() == [0, 1, 2, 1, 2, 1, 2, 2]
    assert steps["next", "agents", "reward"].sum(0).flatten().tolist() == [1, 6, 10]
    assert steps["next", "done"].flatten().tolist() == [False] * 7 + [True]


def test_vector_rewards_and_text_pass_through():
    steps = relay(TwoGoals(text=True)).rollout(2)
    assert steps["next", "runner", "reward"][1].tolist() == [[0, 0], [2, -1], [2, -1]]
    assert steps["next", "runner", "observation"] == [["t", "t", "t"], ["", "tt", "tt"]]


def test_info_keys_add_text_and_what_only_steps_have():
    assert list(relay().observation_spec["runner", "info"].keys()) == ["time"]
    env = relay(info_keys=["name", "lap"])
    env.check_env_specs()
    info = env.rollout(2)["next", "runner", "info"]
    assert info["lap"].tolist() == [[1, 1, 1], [0, 2, 2]]
    assert info["name"] == [["relay"] * 3, ["", "relay", "relay"]]
    steps = relay(info_keys={"place": Unbounded((2,), dtype=torch.int64)}).rollout(1)
    assert steps["next", "runner", "info", "place"].tolist() == [[[1, 0]] * 3]
    with pytest.raises(ValueError, match="'place' does not fit its spec"):
        relay(info_keys="place").rollout(1)


def runners(lives, done_on_any):
    return relay(Relay(lives), done_on_any=done_on_any, categorical_actions=False)


@pytest.mark.parametrize(
    ("batch", "done_on_any"), [(SerialEnv, False), (SerialEnv, True), (ParallelEnv, False)]
)
def test_a_batch_resets_whole_environments_and_its_rows_reach_n_step_windows(batch, done_on_any):
    lives = [[(0, 1), (0, 3)], [(0, 2), (0, 4)]]
    members = batch(2, [functools.partial(runners, each, done_on_any) for each in lives])
    env = TransformedEnv(members, Compose(RewardSum(), StepCounter(), InitTracker()))
    collector = Collector(env, frames_per_batch=24)
    steps = next(iter(collector))
    collector.shutdown()
    lengths = torch.tensor([[1], [2]] if done_on_any else [[3], [4]])
    clock = torch.arange(12) % lengths
    assert steps["runner"].shape == steps["next", "runner", "info"].shape == (2, 12, 2)
    assert torch.equal(steps["step_count"][..., 0], clock)
    assert torch.equal(steps["is_init"][..., 0], clock == 0)
    assert torch.equal(steps["runner", "episode_reward"][..., 1, 0], clock * (clock + 1) / 2)
    assert not steps["runner", "done"][clock == 0].any()
    assert torch.equal(steps["collector", "traj_ids"].diff() != 0, clock[:, 1:] == 0)
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(24), n_step=4, gamma=1.0)
    rb.extend(steps.reshape(-1))
    rows = rb.sample(30)
    remaining = rows["next", "runner", "episode_reward"] - rows["runner", "episode_reward"]
    assert torch.equal(rows["next", "runner", "reward"], remaining)
    assert rows["next", "done"].all()


def test_a_seed_repeats_a_task_that_is_found_by_either_name():
    pytest.importorskip("pygame")
    assert "sisl/pursuit_v6" in PettingZooEnv.available_envs
    envs = [PettingZooEnv(task, True, n_pursuers=2, seed=4) for task in ("pursuit_v6", "sisl/pursuit_v6")]
    first, second = (env.reset()["pursuer", "observation"] for env in envs)
    assert torch.equal(first, second)
    envs[0].set_seed(5)
    assert not torch.equal(envs[0].reset()["pursuer", "observation"], first)
    envs[0].set_seed(4)
    assert torch.equal(envs[0].reset()["pursuer", "observation"], first)


def step_with(action):
    env = relay()
    env.step(env.reset().update(action))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PettingZooEnv("tictactoe_v2", False), "No task 'tictactoe_v2'.*classic/tictactoe_v3"),
        (lambda: PettingZooWrapper(object()), "has possible_agents"),
        (lambda: PettingZooWrapper(parallel_to_aec(Relay())), "take turns. Pass use_mask=True"),
        (lambda: relay(use_mask=False).rollout(9), r"\['runner_0'\] have left.*use_mask=True"),
        (lambda: relay(batch_size=[2]), "batch_size"),
        (lambda: step_with({}), r"needs \('runner', 'action'\)"),
        (lambda: step_with({("runner", "action"): torch.zeros(3, 3)}), r"\[3, 3\], but its spec says \[3\]"),
        (lambda: step_with({("runner", "action"): torch.full((3,), 0.5)}), "whole numbers"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call()
