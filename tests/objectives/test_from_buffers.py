"""Losses and estimators on batches that real replay buffers drew."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.data import (
    LazyStackStorage,
    LazyTensorStorage,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlrs.objectives import DDPGLoss
from rlrs.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace

from .algorithms import OFF_POLICY, make_batch, make_loss, networks, total

PADDED_SLICES = {"slice_len": 4, "strict_length": False, "output_layout": "batch_time"}


@pytest.mark.parametrize("name", OFF_POLICY)
@pytest.mark.parametrize("kind", ["n_step", "slices", "heterogeneous"])
def test_a_losss_errors_become_priorities(name, kind):
    if kind == "slices":
        sampler = PrioritizedSliceSampler(40, 1.0, 1.0, **PADDED_SLICES)
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40), sampler=sampler)
    else:
        options = {"storage": LazyTensorStorage(40), "n_step": 3, "gamma": 0.99}
        options = options if kind == "n_step" else {"storage": LazyStackStorage(40)}
        buffer = TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, **options)
    loss = make_loss(name)
    buffer.extend(make_batch(name, (40,)))
    batch = buffer.sample(16)
    assert (batch["priority_weight"] == 1).all()
    assert total(loss(batch)).isfinite()
    buffer.update_tensordict_priority(batch)
    assert (buffer.sample(64)["priority_weight"] < 1).any()


@pytest.mark.parametrize(
    ("terminated", "targets"),
    [(True, [14.25, 14.25, 1.75, 1.5, 1]), (False, [14.25, 14.25, 14.25, 26.5, 51])],
)
def test_n_step_rows_give_a_loss_its_targets(terminated, targets):
    time = torch.arange(5.0)[:, None]
    done = time == 4
    following = {"observation": time + 1, "reward": torch.ones(5, 1), "done": done}
    following["terminated"] = done & terminated
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(5), n_step=3, gamma=0.5)
    buffer.extend(TensorDict(observation=time, action=time, next=following, batch_size=[5]))
    actor = TensorDictModule(nn.Linear(1, 1), ["observation"], ["action"])
    critic = TensorDictModule(lambda action: action * 0 + 100, ["action"], ["state_action_value"])
    batch = buffer.sample(32)
    outputs = DDPGLoss(actor, critic).make_value_estimator(gamma=0.5)(batch)
    assert outputs["target_value"].tolist() == [targets[int(t)] for t in batch["observation"]]


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("kind", [GAE, TD1Estimator, TDLambdaEstimator, VTrace])
def test_no_trace_runs_from_an_unfinished_episode_into_padding(kind, shifted):
    nets, episode = networks(), make_batch("ppo", (2,))
    episode["next", "done"] = episode["next", "terminated"] = torch.zeros(2, 1, dtype=torch.bool)
    episode["next", "observation"][0] = episode["observation"][1]
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4), sampler=SliceSampler(**PADDED_SLICES))
    buffer.extend(episode)
    options = {"actor_network": nets["stochastic"]} if kind is VTrace else {}
    options |= {"lmbda": 0.9} if kind in (GAE, TDLambdaEstimator) else {}
    estimator = kind(gamma=0.9, value_network=nets["v"], shifted=shifted, **options)
    padded, alone = estimator(buffer.sample(4)), estimator(episode)
    assert padded["collector", "mask"].tolist() == [[True, True, False, False]]
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(padded[key][0, :2], alone[key])
