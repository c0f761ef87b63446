"""Vector environments with wrappers that keep state, and with modes and seeds of their own."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rlrs.envs import GymWrapper
from tests.envs.toys import Copied, assert_same


def pair(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([lambda: Copied(2), lambda: Copied(5)], autoreset_mode=mode)


def run(simulator, steps=10):
    policy = lambda td: td.set("action", torch.ones(2, dtype=torch.int64))  # noqa: E731
    return GymWrapper(simulator, True).rollout(steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_episode_statistics_are_those_of_whole_episodes(mode):
    inner = wrappers.RecordEpisodeStatistics(pair(mode))
    outer = wrappers.RecordEpisodeStatistics(inner, stats_key="again")
    # The oldest Gymnasium cannot list these infos.
    run(outer if gymnasium.__version__.startswith("1.1.") else wrappers.DictInfoToList(outer))
    for each in (inner, outer):
        assert sorted(each.length_queue) == sorted(each.return_queue) == [2] * 5 + [5] * 2


def test_normalized_rewards_follow_each_environments_own_return():
    simulator = wrappers.NormalizeReward(pair(), gamma=0.5)
    run(simulator, 4)
    assert simulator.accumulated_reward[1] == 1 + 0.5 + 0.25 + 0.125


def test_normalized_observations_count_each_observation_once():
    raw, simulator = run(pair()), wrappers.NormalizeObservation(pair())
    steps = run(simulator)
    starts = raw["observation"][raw["observation"][..., 1] == 0]
    seen = torch.cat([starts, raw["next", "observation"].flatten(0, 1)]).numpy()
    np.testing.assert_allclose(simulator.obs_rms.mean, seen.mean(0), rtol=1e-4)
    expected = (raw["next", "observation"][:, -1].numpy() - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(steps["next", "observation"][:, -1], expected, rtol=1e-3)


def test_a_users_wrapper_keeps_the_state_of_episodes_that_go_on():
    class Clock(VectorWrapper):
        def reset(self, **kwargs):
            self.t = np.zeros(self.num_envs)
            return super().reset(**kwargs)

        def step(self, actions):
            observations, _, *rest = super().step(actions)
            self.t += 1
            return observations, self.t, *rest

    steps = run(Clock(pair()))
    assert torch.equal(steps["next", "reward"][..., 0], steps["next", "observation"][..., 1])


def mislabelled():
    simulator = pair(AutoresetMode.SAME_STEP)
    simulator.metadata = {**simulator.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
    return simulator


def test_the_mode_is_the_environments_own_whatever_the_metadata_says():
    simulator = wrappers.RecordEpisodeStatistics(mislabelled())
    assert_same(run(simulator), run(pair()))
    assert set(simulator.length_queue) == {2, 5}


def test_a_wrapper_that_misses_final_observations_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"NormalizeObservation.*NEXT_STEP"):
        GymWrapper(wrappers.NormalizeObservation(mislabelled()))


def test_ales_vector_env_takes_any_seed_and_keeps_its_own_mode():
    make = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    options = {"num_threads": 1, "max_num_frames_per_episode": 16, "noop_max": 0, "use_fire_reset": False}
    simulators = [make("pong", 2, autoreset_mode=mode, **options) for mode in ("SameStep", "NextStep")]
    rollouts = []
    for simulator in simulators:
        env = GymWrapper(simulator, True)
        for seed in (2**31 - 1, 2**32 - 2):
            env.set_seed(seed)
        rollouts.append(
            env.rollout(6, actions=torch.zeros(6, 2, dtype=torch.int64), break_when_any_done=False)
        )
    assert rollouts[0]["next", "done"].any()
    assert_same(*rollouts)
