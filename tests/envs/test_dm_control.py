import numpy as np
import pytest
import torch

from rlrs.envs import DMControlEnv, DMControlWrapper, check_env_specs
from tests.envs.toys import assert_same, seeded_rollout


@pytest.fixture(autouse=True)
def suite():
    return pytest.importorskip("dm_control.suite")


@pytest.mark.parametrize(("domain", "task"), [("cheetah", "run"), ("walker", "walk")])
def test_rollout_equals_the_bare_simulator(suite, domain, task):
    env = DMControlEnv(domain, task, time_limit=0.2)
    check_env_specs(env)
    data = seeded_rollout(env, 45)
    bare = suite.load(domain, task, task_kwargs={"random": 3, "time_limit": 0.2})
    bare.reset()
    now = bare.reset()
    for step in data:
        after = bare.step(step["action"].numpy())
        for key in now.observation:
            np.testing.assert_array_equal(step[key], np.atleast_1d(now.observation[key]))
            np.testing.assert_array_equal(step["next", key], np.atleast_1d(after.observation[key]))
        assert step["next", "reward"].item() == after.reward
        assert step["next", "truncated"].item() == after.last()
        now = bare.reset() if after.last() else after
    assert data["next", "done"].any()
    assert not data["next", "terminated"].any()


def test_rollout_equals_torchrl():
    theirs = pytest.importorskip("torchrl.envs").DMControlEnv("cheetah", "run", frame_skip=3, time_limit=0.2)
    data = seeded_rollout(DMControlEnv("cheetah", "run", frame_skip=3, time_limit=0.2), 20)
    assert_same(data, seeded_rollout(theirs, 20, actions=data["action"]))


def test_an_end_with_discount_zero_is_a_termination_and_no_step_follows_it(suite):
    bare = suite.load("cartpole", "balance")
    bare.task.get_termination = lambda physics: 0.0
    env = DMControlWrapper(bare)
    data = env.rollout(5)
    assert (data["next", "terminated"].tolist(), data["next", "truncated"].tolist()) == ([[True]], [[False]])
    with pytest.raises(RuntimeError, match="reset"):
        env.rand_step()


def test_from_pixels_stores_what_the_camera_renders(suite, monkeypatch):
    bare = suite.load("cartpole", "balance")

    def render(physics, camera_id, height):
        return np.full((height, 2, 3), camera_id, np.uint8)[::-1]

    monkeypatch.setattr(type(bare.physics), "render", render)
    env = DMControlWrapper(bare, from_pixels=True, pixels_only=True, camera_id=1, render_kwargs={"height": 4})
    assert env.observation_keys == ["pixels"]
    assert torch.equal(env.rollout(2)["pixels"], torch.ones(2, 4, 2, 3, dtype=torch.uint8))


def test_a_composer_task_is_seeded():
    composer = pytest.importorskip("dm_control.composer")
    from dm_control.composer.observation import observable

    class Dice(composer.NullTask):
        roll = 0.0

        def initialize_episode(self, physics, random_state):
            self.roll = random_state.uniform()

        @property
        def task_observables(self):
            roll = observable.Generic(lambda physics: self.roll)
            roll.enabled = True
            return {"roll": roll}

    env = DMControlWrapper(composer.Environment(Dice(composer.Arena())))
    env.set_seed(2**32 - 2)
    assert env.reset()["roll"].item() == np.random.RandomState(2**32 - 2).uniform(size=2)[1]
