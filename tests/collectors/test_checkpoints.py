"""Taking a checkpoint in the middle of a run loses nothing, and waits for nothing that cannot come."""

import pytest
import torch
from tensordict.nn import TensorDictModule

from rlrs.collectors import AsyncCollector
from rlrs.data import LazyTensorStorage, RateLimiter, TensorDictReplayBuffer
from rlrs.envs import GymEnv, StepCounter, TransformedEnv


def counted_steps():
    return TransformedEnv(GymEnv("Pendulum-v1"), StepCounter())


def test_a_checkpoint_drops_no_batch_and_holds_the_newest_weights():
    policy = TensorDictModule(torch.nn.Linear(3, 1), in_keys=["observation"], out_keys=["action"])
    collector = AsyncCollector(counted_steps, policy, frames_per_batch=5, total_frames=20)
    counts = []
    try:
        for number, batch in enumerate(collector):
            counts += batch["step_count"].flatten().tolist()
            policy.module.bias.data.fill_(number)
            collector.update_policy_weights_()
            state = collector.state_dict()
            assert state["frames"] == len(counts)
            assert state["worker0"]["policy_state_dict"]["module.bias"].item() == number
    finally:
        collector.shutdown()
    assert counts == list(range(20))


def test_a_checkpoint_does_not_wait_for_a_rate_limiter_and_the_held_batch_is_written_later():
    limiter = RateLimiter(samples_per_insert=1, min_size=1, slack=1)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=5, rate_limiter=limiter)
    collector = AsyncCollector(
        counted_steps, frames_per_batch=5, replay_buffer=buffer, update_at_each_batch=True
    )
    try:
        collector.next()
        assert collector.state_dict()["frames"] == len(buffer) == 5
        buffer.sample()
        collector.next()
        assert buffer["step_count"].flatten().tolist() == list(range(10))
        with pytest.raises(ValueError, match="update_at_each_batch"):
            collector.start()
    finally:
        collector.shutdown()
