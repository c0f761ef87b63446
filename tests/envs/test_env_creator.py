import copy

import pytest
import torch
from tensordict import TensorDict

from rlrs import envs
from rlrs.envs import EnvCreator, TransformedEnv, VecNorm
from tests.envs.toys import counter


def test_its_state_follows_the_shared_statistics_both_ways():
    creator = EnvCreator(lambda: TransformedEnv(counter(), VecNorm(["observation"], decay=1.0)))
    env, unused = creator(), copy.deepcopy(creator.state_dict())
    fresh = env.rollout(3)["next", "observation"]
    sums = creator.state_dict()["_extra_state"]
    assert [sums[f"observation_{name}"][1] for name in ("count", "sum", "ssq")] == [4, 6, 14]
    creator.load_state_dict(unused)
    assert not env.state_dict()["transform._extra_state"]["observation"].any()
    assert torch.equal(creator().rollout(3)["next", "observation"], fresh)
    TensorDict(creator.state_dict()).zero_()
    assert not env.transform.get_extra_state()["observation"].any()


def test_the_state_of_torchrls_transforms_loads():
    theirs = pytest.importorskip("torchrl.envs")

    def make(m):
        norms = m.ObservationNorm(1.0, 2.0, ["observation"]), m.VecNorm(decay=0.9, new_api=False)
        return m.TransformedEnv(m.GymEnv("Pendulum-v1"), m.Compose(*norms))

    saved, env = make(theirs), make(envs)
    saved.transform[0].loc.fill_(3)
    saved.rollout(5)
    env.load_state_dict(saved.state_dict())
    assert env.transform[0].loc == 3
    for key in ("observation", "reward"):
        torch.testing.assert_close(env.transform[1].loc[key], saved.transform[1].loc[key])
