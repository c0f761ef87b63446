"""From a simulator's observation to a policy's inputs, and Atari games as papers play them."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

from rlrs.envs import GrayScale, Resize, ToTensorImage
from rlrs.recipes import DivergedError, dqn, make_env
from rlrs.recipes._environments import Training, build_env, simulator
from rlrs.recipes._observations import AsInputs, Inputs


def observed(space, value):
    env = gymnasium.Env()
    env.observation_space = space
    return AsInputs(env, Inputs(space)).observation(value)


def as_image(picture, high=255):
    return observed(spaces.Box(0, high, picture.shape, picture.dtype), picture)


PICTURE = np.random.default_rng(0).integers(0, 256, (10, 14, 3), np.uint8)
GREY = GrayScale()._apply_transform(ToTensorImage(False, dtype=torch.uint8)._apply_transform(PICTURE))


@pytest.mark.parametrize(
    ("picture", "high"),
    [
        (PICTURE, 255),
        (PICTURE.transpose(2, 0, 1), 255),
        (PICTURE.astype(np.float32) / 255, 1),
        (PICTURE.astype(np.float32), 255),
        (GREY, 255),
        (GREY[0], 255),
        (GREY[0, ..., None], 255),
    ],
)
def test_every_layout_of_a_picture_gives_the_same_frame(picture, high):
    assert as_image(picture, high).keys() == {"pixels"}
    np.testing.assert_array_equal(as_image(picture, high)["pixels"], Resize(84)._apply_transform(GREY))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("count", [2, 4])
def test_each_channel_of_what_is_not_in_colour_is_kept(axis, count):
    planes = [GREY[0] // (1 + each) for each in range(count)]
    expected = [as_image(each)["pixels"] for each in planes]
    np.testing.assert_array_equal(list(as_image(np.stack(planes, axis)).values()), expected)


def test_small_grids_are_vectors_and_an_unbounded_camera_is_not_flattened_silently():
    assert not Inputs(spaces.Box(0, 2, (3, 3), np.uint8)).images
    assert not Inputs(spaces.Box(-1, 1, (4, 17))).images
    with pytest.warns(UserWarning, match=r"\[64, 64\] is flattened"):
        assert not Inputs(spaces.Box(0, np.inf, (64, 64))).images


def test_an_image_with_nan_is_refused():
    with pytest.raises(DivergedError, match="image"):
        as_image(np.full((8, 8, 3), np.nan, np.float32), 1)


def test_torch_gives_a_batch_what_training_gives_each_step():
    others = {
        "z": spaces.Discrete(3, start=-1),
        "m": spaces.Tuple((spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), spaces.MultiBinary(2))),
        "a": spaces.Box(-1, 1, (2, 2), np.float64),
    }
    cameras = {"left": spaces.Box(0, 255, (9, 9, 3), np.uint8), "stack": spaces.Box(0, 1, (2, 3, 8, 8))}
    space = spaces.Dict([*others.items(), *cameras.items()], seed=0)
    batched = gymnasium.vector.utils.batch_space(space, 5)
    values = batched.sample()
    found = Inputs(space)(torch.utils._pytree.tree_map(torch.as_tensor, values))
    assert list(found) == ["observation", "pixels", "pixels_2", "pixels_3"]
    for row, value in enumerate(gymnasium.vector.utils.iterate(batched, values)):
        step = observed(space, value)
        flat = spaces.flatten(spaces.Dict(list(others.items())), value)
        np.testing.assert_array_equal(step["observation"], flat.astype(np.float32))
        for key, each in step.items():
            np.testing.assert_array_equal(found[key][row], each)


def test_an_action_shows_the_maximum_of_its_last_two_frames():
    pytest.importorskip("ale_py")
    ours = simulator(dqn.Settings("ALE/SpaceInvaders-v5", max_pool=True, sticky_actions=0))
    bare = gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1, repeat_action_probability=0)
    ours.reset(seed=0), bare.reset(seed=0)
    flickered = False
    for _ in range(50):
        *_, before, last = (bare.step(1)[0] for _ in range(4))
        np.testing.assert_array_equal(ours.step(1)[0], np.maximum(before, last))
        flickered |= (before > last).any()
    assert flickered


def test_lives_end_episodes_in_training_but_returns_are_those_of_whole_games(tmp_path):
    pytest.importorskip("ale_py")
    settings = dqn.Settings.for_env(
        "ALE/Asterix-v5", preset="atari", max_pool=False, env_kwargs={"obs_type": "ram"}
    )
    runs, idle = [], TensorDictModule(lambda: torch.tensor(0), [], ["action"])
    for env in (build_env(settings, 0, True, Training(tmp_path / "episodes")), make_env(settings)):
        env.set_seed(0)
        runs.append(env.rollout(800, idle, break_when_any_done=bool(runs))["next"])
    learned, played = runs
    steps = len(played)
    assert played["done"].sum() == 1
    assert learned["terminated"][:steps].sum() == 3
    assert played["reward"].max() > 1
    assert torch.equal(learned["reward"][:steps], played["reward"].clamp(-1, 1))
    assert (tmp_path / "episodes").read_text().split()[0] == f"[{played['reward'].sum().item()}]"


def test_a_game_starts_after_a_random_number_of_noops():
    pytest.importorskip("ale_py")
    env = simulator(dqn.Settings("ALE/Pong-v5", noops=3, max_pool=True))
    seeds = itertools.chain([0], [None] * 15)
    assert {env.reset(seed=seed)[1]["episode_frame_number"] for seed in seeds} == {1, 2, 3}


def test_a_game_with_continuous_actions_starts_as_the_discrete_one_does():
    pytest.importorskip("ale_py")
    games = [
        dqn.Settings("ALE/Freeway-v5", noops=9, env_kwargs={"continuous": each}) for each in (True, False)
    ]
    np.testing.assert_array_equal(*(simulator(each).reset(seed=0)[0] for each in games))


def test_a_control_task_clips_its_rewards_after_noting_them(tmp_path):
    pytest.importorskip("dm_control")
    settings = dqn.Settings("dm_control/lqr-lqr_2_1", clip_rewards=True, env_kwargs={"time_limit": 0.05})
    env = build_env(settings, 0, True, Training(tmp_path / "episodes"))
    steps = env.rollout(9, TensorDictModule(lambda: torch.full((1,), 50.0), [], ["action"]))
    assert steps["next", "reward"].unique().tolist() == [-1]
    assert float((tmp_path / "episodes").read_text().strip("[]\n")) < -10 * len(steps)
