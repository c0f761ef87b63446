"""Running statistics of observations and of returns. Only the learner changes them."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

_LIMIT, _EPSILON = 10.0, 1e-8
# The statistics start as those of this many rows of mean 0 and variance 1.
_PRIOR = 1e-4


class NormalizedObservation(nn.Module):
    """``clip((x - mean) / std, ±10)``, by the statistics of all the rows that ``update`` has been given.

    >>> layer = NormalizedObservation(1)
    >>> layer.update(torch.tensor([[1.0], [5.0]]))
    >>> layer(torch.tensor([[5.0], [99.0]])).round()[:, 0]
    tensor([ 1., 10.])
    """

    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, size: int, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, device=device))
        self.register_buffer("std", torch.ones(size, device=device))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64, device=device))

    def forward(self, observation: Tensor) -> Tensor:
        return ((observation - self.mean) / self.std).clamp(-_LIMIT, _LIMIT)

    @torch.no_grad()
    def update(self, observations: Tensor) -> None:
        """Add the rows ``[*batch, size]``."""
        rows = observations.reshape(-1, len(self.mean))
        variance, mean = torch.var_mean(rows, 0, correction=0)
        before = self.count + _PRIOR
        old, new = before / (before + len(rows)), len(rows) / (before + len(rows))
        shift = mean - self.mean
        variance = old * self.std.square() + new * (variance + _EPSILON) + old * new * shift.square()
        self.mean.add_(new * shift)
        self.std.copy_(variance.sqrt())
        self.count.add_(len(rows))


class NormalizedRewards(nn.Module):
    """Divides a batch's rewards by the deviation of the discounted return so far, and clips them to ±10.

    Batches are ``[*envs, time]``, and each goes on from the one before.
    """

    sums: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        # The number of returns, their sum, and the sum of their squares.
        self.register_buffer("sums", torch.tensor([_PRIOR, 0, _PRIOR], dtype=torch.float64))
        # A resumed run starts new episodes, so their returns are not saved.
        self._gamma, self._return = gamma, np.zeros(1)

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        reward, done = (steps["next", key].reshape(-1, steps.shape[-1]).T for key in ("reward", "done"))
        rewards, kept = reward.numpy(force=True), self._gamma * ~done.numpy(force=True)
        returns = np.empty(rewards.shape)
        for time in range(len(returns)):
            returns[time] = self._return + rewards[time]
            self._return = kept[time] * returns[time]
        sums = np.stack([returns**power for power in range(3)], -1).sum(1).cumsum(0) + self.sums.numpy()
        self.sums.copy_(torch.from_numpy(sums[-1]))
        count, total, squares = sums.T[..., None]
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0) + _EPSILON)
        scaled = torch.from_numpy((rewards / std).clip(-_LIMIT, _LIMIT).T).to(reward)
        return steps.set(("next", "reward"), scaled.reshape_as(steps["next", "reward"]))
