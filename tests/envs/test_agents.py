import pytest
import torch
from tensordict import TensorDict

from rlrs.collectors import Collector
from rlrs.data import (
    Bounded,
    Categorical,
    Composite,
    LazyTensorStorage,
    SliceSampler,
    TensorDictReplayBuffer,
    Unbounded,
)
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


@pytest.mark.parametrize("has_ids", [True, False])
def test_without_a_flag_at_the_root_links_end_with_any_agents_episode(has_ids):
    steps = next(iter(Collector(Pair(), frames_per_batch=6)))
    steps["next", "agents", "done"][:, 0, 0] = torch.tensor([0, 0, 1, 0, 1, 0])
    steps["next", "agents", "terminated"] = steps["next", "agents", "done"].clone()
    steps["collector", "traj_ids"], steps["t"] = torch.tensor([0, 0, 0, 1, 1, 2]), torch.arange(6)
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(10), n_step=3, gamma=0.5)
    rb.extend(steps if has_ids else steps.exclude("collector"))
    rows = rb.sample(100)
    found = set(zip(rows["t"].tolist(), rows["next", "agents", "reward"][:, 1, 0].tolist(), strict=True))
    assert found == {(0, 1.75), (1, 1.5), (2, 1), (3, 1.5), (4, 1)}
    assert (rows["next", "agents", "terminated"][..., 0] == torch.tensor([True, False])).all()
    restored = TensorDictReplayBuffer(storage=LazyTensorStorage(10), n_step=3, gamma=0.5)
    restored.load_state_dict(rb.state_dict())
    assert set(restored.sample(100)["t"].tolist()) == set(range(5))


def two_episodes(**marks):
    agents = TensorDict(
        reward=torch.ones(6, 2, 1), done=torch.zeros(6, 2, 1, dtype=torch.bool), batch_size=[6, 2]
    )
    agents["done"][[2, 5]] = True
    return TensorDict(t=torch.arange(6), next={"agents": agents}, **marks, batch_size=6)


def test_rows_that_were_written_with_flags_only_in_groups_give_slices_but_no_windows():
    plain = TensorDictReplayBuffer(storage=LazyTensorStorage(10))
    plain.extend(two_episodes(episode=torch.arange(6) // 3))
    with pytest.raises(ValueError, match="only in groups"):
        TensorDictReplayBuffer(storage=plain.storage, n_step=3, gamma=0.5)
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(10), n_step=3, gamma=0.5)
    with pytest.raises(ValueError, match="only in groups"):
        rb.load_state_dict(plain.state_dict())
    rb.extend(plain[:])
    assert set(rb.sample(200)["t"].tolist()) == set(range(6))
    plain.set_sampler(SliceSampler(slice_len=2))
    assert set(plain.sample(200)["t"][::2].tolist()) == {0, 1, 3, 4}


def test_n_step_refuses_rows_without_any_reward():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(10), n_step=3, gamma=0.5)
    with pytest.raises(ValueError, match='a "reward" in a group'):
        rb.extend(Pair().rollout(1).exclude(("next", "agents", "reward")))
    assert len(rb) == 0
