"""Workers know the ids that their parent registered with Gymnasium."""

import threading

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from rlrs.collectors import MultiSyncCollector
from rlrs.envs import GymEnv, ParallelEnv
from tests.envs.toys import Copied


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    class Local(Copied):
        pass

    for spec in (
        EnvSpec("Local-v0", Local, kwargs={"length": 3}),
        EnvSpec("Locked-v0", Local, kwargs={"length": threading.Lock()}),
        EnvSpec("Pendulum-v1", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=3),
    ):
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)


@pytest.mark.parametrize("name", ["Local-v0", "Pendulum-v1"])
def test_a_parallel_env_makes_what_its_parent_would(name):
    env = ParallelEnv(1, lambda: GymEnv(name))
    assert env.rollout(9).shape == (1, 3)
    env.close()


def test_a_collectors_workers_do_too():
    collector = MultiSyncCollector([lambda: GymEnv("Local-v0")], frames_per_batch=3)
    assert collector.next()["next", "done"].flatten().tolist() == [False, False, True]
    collector.shutdown()


def test_an_id_that_cannot_be_sent_says_why():
    with pytest.raises(RuntimeError, match=r"'Locked-v0' is registered in the parent.*lock"):
        ParallelEnv(1, lambda: GymEnv("Locked-v0"))
