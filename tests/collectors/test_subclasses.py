"""A subclass's own methods are called, in the foreground and in the background."""

import pytest
import torch
from tensordict.nn import TensorDictModule

from rlrs.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from rlrs.data import LazyTensorStorage, TensorDictReplayBuffer
from rlrs.envs import GymEnv
from tests.envs.toys import counter, wait_until


class Stamping(Collector):
    turns = 0

    def rollout(self):
        return super().rollout().set("stamp", torch.full((4,), self.turns))

    def iterator(self):
        for batch in super().iterator():
            self.turns += 1
            yield batch


@pytest.mark.parametrize("background", [False, True])
def test_batches_come_through_rollout_and_iterator(background):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20))
    collector = Stamping(counter(), frames_per_batch=4, total_frames=12, replay_buffer=buffer)
    if background:
        collector.start()
        wait_until(lambda: not collector.is_running())
    else:
        list(collector)
    collector.shutdown()
    assert buffer[:]["stamp"].tolist() == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("base", [MultiSyncCollector, MultiAsyncCollector])
def test_updates_at_each_batch_come_through_the_method(base):
    class Ones(base):
        def update_policy_weights_(self):
            super().update_policy_weights_({"module.weight": torch.zeros(1, 3), "module.bias": torch.ones(1)})

    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    collector = Ones([lambda: GymEnv("Pendulum-v1")], policy, frames_per_batch=4, update_at_each_batch=True)
    actions = collector.next()["action"]
    collector.shutdown()
    assert actions.flatten().tolist() == [1] * 4
