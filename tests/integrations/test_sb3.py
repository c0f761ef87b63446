import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlrs

pytest.importorskip("stable_baselines3")
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rlrs.integrations.sb3 import SB3ReplayBuffer
from tests.data.replay.test_links import Counting

BOX = spaces.Box(-9, 9, (2,), np.float64)
DICT = spaces.Dict(a=BOX, b=spaces.Discrete(5))


def fill(*targets, observation_space, action_space, envs=3, steps=12):
    observation_space.seed(0), action_space.seed(0)
    generator = np.random.default_rng(0)

    def draw(space):
        if isinstance(space, spaces.Dict):
            return {key: draw(each) for key, each in space.items()}
        return np.stack([space.sample() for _ in range(envs)])

    observation = draw(observation_space)
    for step in range(steps):
        following, done = draw(observation_space), (generator.random(envs) < 0.3) | (step == steps - 1)
        infos = [{"TimeLimit.truncated": bool(each and generator.random() < 0.5)} for each in done]
        transition = observation, following, draw(action_space), generator.random(envs), done, infos
        for target in targets:
            target.add(*(dict(each) if isinstance(each, dict) else each for each in transition))
        observation = following


def distinct(samples):
    """The kinds of a batch's tensors, and its distinct rows."""
    leaves = [
        leaf
        for field in samples
        if field is not None
        for leaf in (field.values() if isinstance(field, dict) else [field])
    ]
    joined = torch.cat([leaf.flatten(1).double() for leaf in leaves], 1).unique(dim=0)
    return [(leaf.shape, leaf.dtype) for leaf in leaves], joined


@pytest.mark.parametrize(
    ("reference", "observation_space", "action_space", "size", "options"),
    [
        (buffers.ReplayBuffer, BOX, BOX, 25, {}),
        (buffers.ReplayBuffer, spaces.Discrete(9), spaces.Discrete(3), 25, {}),
        (buffers.ReplayBuffer, BOX, BOX, 25, {"handle_timeout_termination": False}),
        (buffers.DictReplayBuffer, DICT, spaces.Discrete(3), 25, {}),
        (buffers.NStepReplayBuffer, BOX, BOX, 99, {"n_steps": 3, "gamma": 0.5}),
    ],
)
@pytest.mark.parametrize("store_once", [False, True])
def test_it_gives_the_transitions_of_sb3s_own_buffer(
    reference, observation_space, action_space, size, options, store_once
):
    arguments = size, observation_space, action_space, "cpu", 3
    theirs, ours = (
        reference(*arguments, **options),
        SB3ReplayBuffer(*arguments, store_once=store_once, **options),
    )
    fill(theirs, ours, observation_space=observation_space, action_space=action_space)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    (kinds, rows), (their_kinds, their_rows) = distinct(ours.sample(2000)), distinct(theirs.sample(2000))
    assert kinds == their_kinds
    torch.testing.assert_close(rows, their_rows, rtol=1e-6, atol=1e-6)
    ours.reset()
    assert ours.size() == len(ours.rows) == 0


class Guess(gymnasium.Env):
    """One step, which pays for an action that matches the observation's sign."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = np.float32([self.np_random.choice([-1, 1])])
        return self.sign, {}

    def step(self, action):
        action = 2 * action - 1 if isinstance(self.action_space, spaces.Discrete) else action
        return self.sign, float((action * self.sign)[0]), True, False, {}


@pytest.mark.parametrize(
    ("algorithm", "action_space"), [(DQN, spaces.Discrete(2)), (SAC, spaces.Box(-1, 1, (1,)))]
)
def test_an_algorithm_learns_and_resumes_with_it(algorithm, action_space, tmp_path):
    env = VecNormalize(make_vec_env(lambda: Guess(action_space), 2))
    options = {"learning_rate": 0.01, "train_freq": 1, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}}
    model = algorithm(
        "MlpPolicy", env, buffer_size=1000, replay_buffer_class=SB3ReplayBuffer, seed=0, **options
    )
    model.learn(400)
    low, high = model.predict(env.normalize_obs(np.float32([[-1], [1]])), deterministic=True)[0].flatten()
    assert high - low >= 1
    model.save_replay_buffer(tmp_path / "replay")
    model.replay_buffer.reset()
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(10, reset_num_timesteps=False)
    assert len(model.replay_buffer.rows) == 410


def test_rows_in_a_directory_open_in_rlrs(tmp_path):
    fill(
        SB3ReplayBuffer(99, BOX, BOX, n_envs=3, scratch_dir=tmp_path), observation_space=BOX, action_space=BOX
    )
    assert rlrs.open(tmp_path)["next", "observation"].shape == (36, 2)


def test_optimize_memory_usage_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="optimize_memory_usage"):
        SB3ReplayBuffer(9, BOX, BOX, optimize_memory_usage=True)


def test_a_model_whose_rows_are_in_a_directory_loads_and_leaves_them_alone(tmp_path):
    options = {
        "replay_buffer_class": SB3ReplayBuffer,
        "replay_buffer_kwargs": {"scratch_dir": tmp_path / "rows"},
    }
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, **options).learn(8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1"))
    with pytest.raises(FileExistsError):
        loaded.learn(4)
    loaded.load_replay_buffer(tmp_path / "replay")
    assert len(loaded.learn(4).replay_buffer.rows) == 12
    assert len(rlrs.open(tmp_path / "rows")) == 8


def counting(envs, **options):
    options = {"learning_starts": 1000, "train_freq": 1, "policy_kwargs": {"net_arch": [4]}, **options}
    windows = {"replay_buffer_class": SB3ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5}}
    return DQN("MlpPolicy", make_vec_env(Counting, envs), buffer_size=200, seed=0, **windows, **options)


def whole_windows(model):
    """The length of the window at each (episode, step) that is drawn. None may leave its episode."""
    batch = model.replay_buffer.sample(2000)
    episodes, steps = (batch.next_observations - batch.observations).unbind(1)
    assert not episodes.any()
    torch.testing.assert_close(batch.discounts[:, 0], 0.5**steps)
    torch.testing.assert_close(batch.rewards[:, 0], 2 - 2 * 0.5**steps)
    return dict(zip(map(tuple, batch.observations.tolist()), steps.tolist(), strict=True))


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("reset_num_timesteps", [True, False])
@pytest.mark.parametrize("between", ["nothing", "set_env", "load"])
def test_no_window_spans_a_restart(envs, reset_num_timesteps, between, tmp_path):
    model = counting(envs).learn(12)
    if between == "set_env":
        model.set_env(make_vec_env(Counting, envs))
    elif between == "load":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "replay")
        model = DQN.load(tmp_path / "model", make_vec_env(Counting, envs))
        model.load_replay_buffer(tmp_path / "replay")
    windows = whole_windows(model.learn(12, reset_num_timesteps=reset_num_timesteps))
    restarts = reset_num_timesteps or between != "nothing"
    assert list(windows.values()).count(3) == 24 - 2 * envs * (1 + restarts)


def test_learning_starts_before_a_window_is_complete():
    model = counting(2, learning_starts=0).learn(2)
    assert list(whole_windows(model).values()) == [1, 1]
    assert list(whole_windows(model.learn(10, reset_num_timesteps=False)).values()) == [3] * 8


def test_vec_normalize_clips_each_reward_and_not_their_sum():
    env = VecNormalize(make_vec_env(Counting, 1), norm_obs=False, clip_reward=1.2)
    rewards = counting(1).learn(12).replay_buffer.sample(8, env).rewards
    torch.testing.assert_close(rewards, torch.full((8, 1), 1.75))
