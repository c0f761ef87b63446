"""Changes to a collector's batches."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn

from rlrs._arguments import positive
from rlrs.data.replay_buffers._indexing import as_path

__all__ = ["MultiStep"]


def _per_step(steps: TensorDictBase, key: str | tuple[str, ...]) -> Tensor | None:
    value = steps.get(key, None)
    if value is not None and value.numel() != steps.numel():
        raise ValueError(
            f"MultiStep needs one {key!r} for each step of a batch {list(steps.shape)}, but got the shape "
            f"{list(value.shape)}."
        )
    return None if value is None else value.reshape(steps.shape)


def _goes_on(steps: TensorDictBase) -> Tensor:
    """Whether the following step of the batch is the next one of the same episode."""
    done = _per_step(steps, ("next", "done"))
    if done is None:
        raise KeyError("MultiStep needs ('next', 'done'), to stop at the end of each episode.")
    goes_on = ~done.bool()
    goes_on[..., -1:] = False
    if (ids := _per_step(steps, ("collector", "traj_ids"))) is not None:
        goes_on &= ids == ids.roll(-1, -1)
    if (mask := _per_step(steps, ("collector", "mask"))) is not None:
        goes_on &= mask.bool() & mask.bool().roll(-1, -1)
    if (is_init := _per_step(steps, "is_init")) is not None:
        goes_on &= ~is_init.bool().roll(-1, -1)
    return goes_on


class MultiStep(nn.Module):
    """Turns the steps of a batch ``[*batch, time]`` into n-step transitions (Sutton, 1988).

    Step ``t`` gets a window of ``k = n_steps`` steps, or fewer where its episode or the batch ends::

        ("next", "reward")   = r[t] + γ r[t+1] + ... + γ^(k-1) r[t+k-1]
        ("next", ...)        = those of step t+k-1, end flags included
        "steps_to_next_obs"  = k, by which the losses discount

    It also sets ``"gamma"`` to ``γ^k``, ``"nonterminal"`` to ``k > 1``, and ``("next", "original_reward")``.
    The rewards of groups of agents are summed too. With a buffer's ``n_step=``, no batch cuts a window.

    >>> from tensordict import TensorDict
    >>> steps = TensorDict({"next": {"reward": [1.0, 1.0, 1.0], "done": [False, True, False]}}, [3])
    >>> MultiStep(gamma=0.5, n_steps=2)(steps)["next", "reward"].tolist()
    [1.5, 1.0, 1.0]
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma must be over 0 and at most 1, but got {gamma!r}.")
        self.gamma, self.n_steps = gamma, positive("n_steps", n_steps)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A new TensorDict. The one that is given stays as it is."""
        if not tensordict.ndim:
            raise ValueError("MultiStep needs a batch of steps, [*batch, time], but got a batch size of [].")
        if "steps_to_next_obs" in tensordict:
            raise ValueError("These steps have 'steps_to_next_obs', so their rewards are summed already.")
        if "time" in tensordict.names[:-1]:
            time = tensordict.names.index("time")
            return self.forward(tensordict.transpose(time, -1)).transpose(time, -1)
        goes_on, time = _goes_on(tensordict), tensordict.ndim - 1
        following = tensordict.get("next")
        rewards = {key: following[key] for key in following.keys(True, True) if as_path(key)[-1] == "reward"}
        if not rewards:
            raise KeyError("MultiStep needs ('next', 'reward'), or a 'reward' in a group under 'next'.")

        sums, is_open = dict(rewards), torch.ones_like(goes_on)
        length = torch.ones_like(goes_on, dtype=torch.int64)
        for ahead in range(1, min(self.n_steps, tensordict.shape[-1])):
            is_open = is_open & goes_on.roll(1 - ahead, -1)
            length += is_open
            for key, reward in rewards.items():
                later = self.gamma**ahead * reward.roll(-ahead, time)
                sums[key] = sums[key] + later.where(expand_as_right(is_open, later), 0)

        last = torch.arange(tensordict.numel(), device=length.device).view(length.shape) + length - 1
        following = following.reshape(-1)[last]
        for key, reward in rewards.items():
            following.set(key, sums[key]).set((*as_path(key)[:-1], "original_reward"), reward)
        added = {"steps_to_next_obs": length, "gamma": self.gamma**length, "nonterminal": length > 1}
        return tensordict.exclude("next").clone(False).update({"next": following, **added})
