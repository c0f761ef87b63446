import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlrs.data import LazyTensorStorage, SliceSampler
from rlrs.envs import GymWrapper

pytest.importorskip("minari")
import minari
from minari.data_collector import EpisodeBuffer

from rlrs.integrations.minari import load_episodes, load_replay_buffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def _datasets_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.fixture
def steps():
    """Records 100 steps of CartPole, whose last episode is cut short, and returns them."""
    env, seen = minari.DataCollector(gymnasium.make("CartPole-v1")), []
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for step in range(100):
        action = env.action_space.sample()
        following, _, terminated, _, _ = env.step(action)
        seen.append((observation, action, following, terminated))
        observation = env.reset(seed=step)[0] if terminated else following
    env.create_dataset("cartpole/random-v0")
    return [torch.tensor(np.array(column)) for column in zip(*seen, strict=True)]


def test_episodes_hold_the_recorded_steps(steps):
    episodes = list(load_episodes("cartpole/random-v0"))
    joined = torch.cat(episodes)
    for key, expected in zip(["observation", "action", ("next", "observation")], steps, strict=False):
        assert torch.equal(joined[key], expected)
    assert torch.equal(joined["next", "terminated"][:, 0], steps[3])
    for number, episode in enumerate(episodes):
        assert (episode["episode"] == number).all()
        assert episode["next", "done"].flatten().tolist() == [False] * (len(episode) - 1) + [True]


def test_a_buffer_holds_them_all_and_slices_stay_in_an_episode(steps):
    rb = load_replay_buffer("cartpole/random-v0", sampler=SliceSampler(slice_len=5))
    assert len(rb) == 100
    slices = rb.sample(1000).reshape(-1, 5)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    with pytest.raises(ValueError, match=r"100 steps.*only 99"):
        load_replay_buffer("cartpole/random-v0", storage=LazyTensorStorage(99))


def test_nested_spaces_become_nested_keys_and_an_open_end_is_truncated():
    box = spaces.Box(0, 9, (1,), np.float64)
    episode = EpisodeBuffer(
        observations={"goal": np.float64([[0], [1], [2]])},
        actions=(np.int64([1, 0]), np.float64([[3], [4]])),
        rewards=[1.0, 2.0],
        terminations=[False, False],
        truncations=[False, False],
    )
    kinds = {
        "observation_space": spaces.Dict(goal=box),
        "action_space": spaces.Tuple([spaces.Discrete(2), box]),
    }
    dataset = minari.create_dataset_from_buffers("nested/one-v0", [episode], **kinds)
    (loaded,) = load_episodes(dataset)
    assert loaded["next", "observation", "goal"].tolist() == [[1], [2]]
    assert (loaded["action", "0"].dtype, loaded["action", "1"].dtype) == (torch.int64, torch.float32)
    assert loaded["next", "truncated"].tolist() == [[False], [True]]
    assert next(load_episodes(dataset, dtype=None))["action", "1"].dtype == torch.float64


def test_a_dataset_that_is_not_here_is_not_fetched():
    with pytest.raises(FileNotFoundError, match="download=True"):
        load_episodes("cartpole/absent-v0")


def test_the_offline_example_trains_both_algorithms(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/offline.py"))
    example["main"](example["Settings"](steps=30, recorded_episodes=2, scored_episodes=1))
    results = re.findall(r"(\w+): mean return (-?\d+) untrained, (-?\d+) after", capsys.readouterr().out)
    assert [name for name, before, after in results if before != after] == ["iql", "cql"]


class Spaces(gymnasium.Env):
    """It observes the same three values in each episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space):
        self.observation_space = observation_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 2, False, {}


def recorded(space):
    env = minari.DataCollector(Spaces(space))
    env.reset(seed=0)
    env.step(1), env.step(1)
    return env.create_dataset("spaces/one-v0")


BOX = spaces.Box(0, 9, (2,))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict(observation=BOX, goal=spaces.Dict(at=BOX, kind=spaces.Discrete(3, start=1))),
        spaces.Dict(state=BOX, pair=spaces.Tuple([BOX, BOX])),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
    ],
)
def test_env_keys_gives_what_the_environment_gives(space):
    dataset = recorded(space)
    live = GymWrapper(Spaces(space), categorical_action_encoding=True).rollout(2, actions=[1, 1])
    live = live.exclude("done", "terminated", "truncated")
    for loaded in (
        next(load_episodes(dataset, env_keys=True)),
        load_replay_buffer(dataset, env_keys=True)[:].exclude("index"),
    ):
        assert loaded.pop("episode").tolist() == [0, 0]
        torch.testing.assert_close(loaded.to_dict(), live.to_dict())


def test_env_keys_refuses_an_observation_with_another_entrys_name():
    with pytest.raises(ValueError, match=r"'episode'.*env_keys=False"):
        next(load_episodes(recorded(spaces.Dict(episode=BOX)), env_keys=True))
