import torch

from rlrs.envs import EnvCreator, TransformedEnv, VecNorm
from tests.envs.toys import counter


def test_its_state_follows_the_shared_statistics_both_ways():
    creator = EnvCreator(lambda: TransformedEnv(counter(), VecNorm(["observation"], decay=1.0)))
    env, unused = creator(), creator.state_dict()
    fresh = env.rollout(3)["next", "observation"]
    torch.testing.assert_close(creator.state_dict(), env.state_dict())
    creator.load_state_dict(unused)
    torch.testing.assert_close(env.state_dict(), unused)
    assert torch.equal(creator().rollout(3)["next", "observation"], fresh)
