import torch
from tensordict import TensorDict

from rlrs.data import Bounded, Categorical, Composite, Unbounded
from rlrs.envs import Compose, EnvBase, InitTracker, RewardSum, StepCounter, TransformedEnv


class Pair(EnvBase):
    """Two agents, and no flag at the root. Only the first ends, at every step."""

    def __init__(self):
        super().__init__()
        self.action_spec = Bounded(-1, 1, (1,))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((2, 1)), shape=(2,)))
        self.done_spec = Composite(
            agents=Composite(done=Categorical(2, (2, 1), dtype=torch.bool), shape=(2,))
        )

    def _reset(self, tensordict):
        return self.full_done_spec.zero()

    def _step(self, tensordict):
        return TensorDict(agents=TensorDict(reward=torch.ones(2, 1), done=[[True], [False]], batch_size=2))

    def _set_seed(self, seed):
        pass


def test_an_agent_goes_on_when_another_resets():
    env = TransformedEnv(Pair(), Compose(StepCounter(), RewardSum(), InitTracker()))
    last = env.rollout(3, break_when_any_done=False)[-1]["agents"]
    assert last["step_count"].tolist() == last["episode_reward"].tolist() == [[0], [2]]
    assert last["is_init"].tolist() == [[True], [False]]
