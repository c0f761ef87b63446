import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.data import LazyTensorStorage, ReplayBuffer
from rlrs.envs import (
    CatFrames,
    Compose,
    GymWrapper,
    NoopResetEnv,
    ObservationNorm,
    Resize,
    TransformedEnv,
    VecNorm,
)
from rlrs.envs.llm import LLMEnv
from rlrs.record import VideoRecorder

OBS = ["observation"]


class Noise(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, mean, deviation):
        self.mean, self.deviation = np.float32(mean), np.float32(deviation)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.mean.shape)
        self.generator = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        noise = self.generator.standard_normal(self.mean.shape, np.float32)
        return self.mean + self.deviation * noise, 0.0, False, False, {}


MEAN, DEVIATION = torch.tensor([0, 0.1, 1000.3, 0, 5]), torch.tensor([0, 0, 0, 1e-9, 0.05])


def assert_only_the_noisy_feature_is_scaled(norm):
    moved = norm(TensorDict(observation=MEAN + 1))["observation"]
    torch.testing.assert_close(moved[:4], torch.ones(4), atol=1e-3, rtol=0)
    assert 15 < moved[4] < 25


@pytest.mark.parametrize("standard_normal", [True, False])
def test_init_stats_only_centres_a_constant_feature(standard_normal):
    norm = ObservationNorm(in_keys=OBS, standard_normal=standard_normal)
    TransformedEnv(GymWrapper(Noise(MEAN, DEVIATION)), norm)
    norm.init_stats(200)
    assert_only_the_noisy_feature_is_scaled(norm)


def test_frozen_running_statistics_only_centre_a_constant_feature():
    norm = VecNorm(OBS)
    TransformedEnv(GymWrapper(Noise(MEAN, DEVIATION)), norm).rollout(2000)
    assert_only_the_noisy_feature_is_scaled(norm.frozen_copy())
    assert_only_the_noisy_feature_is_scaled(norm.to_observation_norm())


@pytest.mark.parametrize("standard_normal", [True, False])
def test_init_stats_standardizes_large_and_small_features(standard_normal):
    norm = ObservationNorm(in_keys=OBS, standard_normal=standard_normal)
    env = TransformedEnv(GymWrapper(Noise([1e9, 0], [1e8, 1e-5])), norm)
    norm.init_stats(300)
    seen = env.rollout(300)["observation"]
    torch.testing.assert_close(
        torch.stack([seen.mean(0), seen.std(0) - 1]), torch.zeros(2, 2), atol=0.25, rtol=0
    )


@pytest.mark.parametrize(("cat_dim", "reduce_dim"), [(0, [-1, -2, -4]), (-4, [0, 2, 3])])
def test_init_stats_takes_dimensions_from_either_end(cat_dim, reduce_dim):
    norm = ObservationNorm(in_keys=OBS, standard_normal=True)
    TransformedEnv(GymWrapper(Noise(torch.arange(3)[:, None, None].expand(3, 4, 5), 0.1)), norm)
    with pytest.raises(ValueError, match="4 dimensions"):
        norm.init_stats(2, cat_dim=0, reduce_dim=[0, 6])
    with pytest.raises(ValueError, match="cat_dim must be one of"):
        norm.init_stats(2, cat_dim=1, reduce_dim=reduce_dim)
    norm.init_stats(20, cat_dim=cat_dim, reduce_dim=reduce_dim, keep_dims=[-1, -2])
    torch.testing.assert_close(norm.loc, torch.arange(3.0).reshape(3, 1, 1), atol=0.05, rtol=0)


def dropout():
    return TensorDictModule(nn.Dropout(0.9), OBS, OBS)


@pytest.mark.parametrize(
    "attach",
    [
        lambda base: TransformedEnv(base, dropout()),
        lambda base: TransformedEnv(base, Compose(Compose(dropout()))),
        lambda base: TransformedEnv(base).append_transform(dropout()),
        lambda base: TransformedEnv(base).insert_transform(0, dropout()),
    ],
)
def test_a_transform_runs_in_evaluation_mode_until_it_is_told_otherwise(attach):
    env = attach(GymWrapper(Noise(np.ones(50), 0)))
    assert (env.rollout(3)["next", "observation"] == 1).all()
    assert (env.train().rollout(3)["next", "observation"] == 0).any()


def test_a_buffers_transform_runs_in_evaluation_mode():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), transform=dropout())
    rb.extend(TensorDict(observation=torch.ones(4, 50), batch_size=4))
    assert (rb.sample(4)["observation"] == 1).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda size: CatFrames(size, -1),
        lambda size: Resize(2, size),
        NoopResetEnv,
        lambda size: VideoRecorder(None, "video", center_crop=size),
        lambda size: LLMEnv(["a"], len, repeats=size),
        lambda size: LLMEnv(["a"], len, batch_size=size),
    ],
)
def test_a_size_over_its_limit_is_refused_at_once(make):
    with pytest.raises(ValueError, match="at most"):
        make(10**9)
