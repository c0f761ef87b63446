"""TorchRL's collectors and losses with an rlrs buffer."""

import pytest
import torch

from rlrs.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.objectives.algorithms import make_batch, make_loss, total

pytest.importorskip("torchrl")
from torchrl import collectors
from torchrl.envs import GymEnv


def cartpole():
    return GymEnv("CartPole-v1")


def seeded():
    env = cartpole()
    env.set_seed(0)
    return env


def drain(collector):
    try:
        torch.manual_seed(0)
        return [batch if batch is None else batch.clone() for batch in collector]
    finally:
        collector.shutdown()


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_its_collector_writes_the_rows_that_it_would_yield(extend_buffer):
    sizes = {"frames_per_batch": 30, "total_frames": 90}
    expected = torch.cat(drain(collectors.Collector(seeded, **sizes)))
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    drain(collectors.Collector(seeded, replay_buffer=rb, extend_buffer=extend_buffer, **sizes))
    assert len(rb) == 90
    for key in [
        "observation",
        "action",
        ("next", "observation"),
        ("next", "done"),
        ("collector", "traj_ids"),
    ]:
        assert torch.equal(rb[key], expected[key])


@pytest.mark.parametrize("kind", ["MultiSyncCollector", "MultiAsyncCollector"])
def test_its_worker_processes_write_episodes_that_can_be_sliced(kind):
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), sampler=SliceSampler(slice_len=4))
    drain(getattr(collectors, kind)([cartpole] * 2, frames_per_batch=20, total_frames=200, replay_buffer=rb))
    assert len(rb) == rb.write_count >= 200
    slices = rb.sample(400).reshape(-1, 4)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])


@pytest.mark.parametrize("name", ["dqn", "sac", "td3"])
def test_its_losses_train_from_a_prioritized_buffer(name):
    loss = make_loss(name, "torchrl")
    rb = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(32), batch_size=32)
    rb.extend(make_batch(name, (32,)))
    optimizer, errors = torch.optim.Adam(loss.parameters(), 0.01), []
    for _ in range(100):
        batch = rb.sample()
        optimizer.zero_grad()
        outputs = loss(batch)
        total(outputs).backward()
        optimizer.step()
        rb.update_tensordict_priority(batch)
        errors.append(outputs["loss" if name == "dqn" else "loss_qvalue"].item())
    assert sum(errors[-10:]) < 0.8 * sum(errors[:10])
    last = batch["index"][-1]
    torch.testing.assert_close(rb.sampler.priorities[last], batch["td_error"][-1].max())
