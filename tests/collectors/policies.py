"""Policies and buffers that show what a collector did with them."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.envs import ExplorationType, exploration_type


class Stamp(nn.Module):
    """Acts 1, and reports the least and the greatest of its weights, and whether it explores."""

    def __init__(self, size=2):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.register_buffer("epsilon", torch.ones(()))

    def forward(self, observation):
        batch = observation.shape[:-1]
        seen = torch.stack(torch.cat([self.weight, self.epsilon[None]]).aminmax())
        explores = torch.full(batch, exploration_type() == ExplorationType.RANDOM)
        return torch.ones(batch, dtype=torch.int32), seen.expand(*batch, 2), explores


def stamp(size=2):
    return TensorDictModule(Stamp(size), ["observation"], ["action", "weights", "explores"])


def fill(policy, value):
    for tensor in policy.state_dict().values():
        tensor.fill_(value)
    return policy


def assert_episodes_are_whole(rows):
    """Each id's steps, in the order given, are the consecutive steps of one episode of a ``Counter``."""
    rows = rows.reshape(-1)
    ids = rows["collector", "traj_ids"]
    for each in ids.unique():
        episode, t = rows["observation"][ids == each].unbind(-1)
        assert len(episode.unique()) == 1
        assert t.tolist() == list(range(len(t)))
