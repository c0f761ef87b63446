"""Environments and policies that give the same steps on any device, and the comparison of those steps."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlrs.data import Bounded, Composite, Unbounded
from rlrs.envs import EnvBase, GymEnv
from tests.devices.device import DEVICE, assert_on


class Fleet(EnvBase):
    """Episodes of 2, 3, 4 ... steps, computed without a word from the host. It hands out its own state."""

    def __init__(self, device=None, size=(3,), labelled=True, **kwargs):
        super().__init__(device=device if labelled else None, batch_size=size, **kwargs)
        self.observation_spec = Composite(
            observation=Unbounded((*size, 3), device),
            clock=Unbounded((*size, 1), device, torch.float64),
            pixels=Bounded(0, 255, (*size, 4, 6, 3), device, torch.uint8),
            shape=size,
        )
        self.action_spec = Bounded(-1, 1, (*size, 1), device)
        count = torch.Size(size).numel()
        for name, value in {
            "length": torch.arange(2, 2 + count).reshape(*size, 1),
            "age": torch.zeros(*size, 1, dtype=torch.int64),
            "position": torch.zeros(*size, 3),
            "pattern": torch.arange(72).reshape(4, 6, 3),
        }.items():
            self.register_buffer(name, value.to(device), persistent=False)

    def _observe(self):
        pixels = (self.pattern * 3 + self.age[..., None, None] * 7).to(torch.uint8)
        return TensorDict(
            observation=self.position, clock=self.age.double(), pixels=pixels, batch_size=self.batch_size
        )

    def _reset(self, tensordict):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        mask = torch.ones_like(self.age, dtype=torch.bool) if mask is None else mask
        self.age.masked_fill_(mask, 0)
        self.position.masked_fill_(mask, 0.5)
        return self._observe()

    def _step(self, tensordict):
        self.age += 1
        self.position += (tensordict["action"] + 0.4) * self.pattern[0, 1] / self.length
        reward = self.position.sum(-1, keepdim=True) - 4
        return self._observe().update({"reward": reward, "terminated": self.age >= self.length})

    def _set_seed(self, seed):
        pass

    def lives(self):
        return 3 - int(self.age) // 2


class MaskedFleet(Fleet):
    resets_by_mask = True


def pendulum(device=None, **kwargs):
    env = GymEnv("Pendulum-v1", max_episode_steps=4, device=device, **kwargs)
    env.set_seed(0)
    return env


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.3, -0.2, 0.1]))

    def forward(self, observation):
        score = (observation * self.weight).sum(-1, keepdim=True)
        return score.tanh(), score.double(), score > 0.1


def actor(device=None):
    """Its outputs have three dtypes."""
    return TensorDictModule(Net(), ["observation"], ["action", "score", ("notes", "high")]).to(device)


def assert_matches(ours, on_host, device=DEVICE):
    """``ours`` is on ``device``, says nothing else, and is ``on_host`` to within rounding."""
    assert_on(ours, device)
    assert ours.device in (None, device)
    assert (ours.batch_size, ours.names) == (on_host.batch_size, on_host.names)
    torch.testing.assert_close(
        {key: value.detach().cpu() for key, value in ours.items(True, True)},
        {key: value.detach() for key, value in on_host.items(True, True)},
        rtol=1e-4,
        atol=1e-4,
    )


@torch.no_grad()
def run(env, policy, steps=7, **kwargs):
    return env.rollout(steps, policy, **{"break_when_any_done": False, **kwargs})
