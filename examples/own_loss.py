"""A loss of one's own: Munchausen DQN (Vieillard et al., 2020), captured and trained on CartPole.

    python examples/own_loss.py

The class is a copy of ``rlrs/objectives/dqn.py``, less the options that it does not need. Only the lines
under ``torch.no_grad()`` are new.
"""

import dataclasses

import torch
import tyro
from tensordict.nn import TensorDictSequential

import rlrs
from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, ReplayBuffer
from rlrs.envs import GymEnv
from rlrs.modules import MLP, EGreedyModule, QValueActor
from rlrs.objectives import LossModule, SoftUpdate, ValueEstimators
from rlrs.objectives import functional as F
from rlrs.objectives.batches import TransitionKeys, output, read, run
from rlrs.objectives.critics import split_greedy


class MunchausenDQNLoss(LossModule):
    """With ``π = softmax(Q_target / τ)``, ``Q(s, a)`` is regressed on::

    r + α * clip(τ log π(a|s), floor, 0) + γ * Σ_a' π(a'|s') * (Q_target(s', a') - τ log π(a'|s'))
    """

    @dataclasses.dataclass
    class _AcceptedKeys(TransitionKeys):
        action_value: str = "action_value"
        action: str = "action"
        value: str = "chosen_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_estimator_choices = (ValueEstimators.TD0,)

    def __init__(self, value_network, *, alpha=0.9, tau=0.03, floor=-1.0, loss_function="smooth_l1"):
        super().__init__(loss_function=loss_function, use_prioritized_weights="auto")
        self.alpha, self.tau, self.floor = alpha, tau, floor
        self.action_space = value_network.action_space
        self.register_network("value_network", value_network, target=True)
        self.out_keys = ["loss"]
        self.keys_changed()

    def keys_changed(self):
        observed = self.value_network.in_keys
        self.declare_inputs([self.tensor_keys.action, *observed], observed)

    def forward(self, tensordict):
        action = read(tensordict, self.tensor_keys.action).detach()
        q = F.chosen_value(self._values(self.value_network, tensordict), action, self.action_space)
        with torch.no_grad():
            log_policy = (self._values(self.target_value_network, tensordict) / self.tau).log_softmax(-1)
            bonus = (self.tau * F.chosen_value(log_policy, action, self.action_space)).clamp(self.floor, 0)
            next_values = self._values(self.target_value_network, tensordict, at_next=True)
            next_value = self.tau * (next_values / self.tau).logsumexp(-1)  # The sum over a' comes to this.
            target = self.bootstrapped_target(tensordict, next_value) + self.alpha * bonus
        loss = self.reduce_rows(F.td_loss(q, target, self.loss_function), tensordict)
        self.write_priority(tensordict, (q.detach() - target).square().unsqueeze(-1))
        return self.make_outputs({"loss": loss})

    def _values(self, network, batch, at_next=False):
        """``Q(s, ·)``, or ``Q(s', ·)`` with ``at_next``."""
        body, _ = split_greedy(network)
        return output(run(body, batch, at_next=at_next), self.tensor_keys.action_value)


def make_update(loss):
    """One step of training, as a plain function."""
    optimizer, updater = torch.optim.Adam(loss.parameters(), 1e-3), SoftUpdate(loss, tau=0.02)

    def update(batch):
        value = loss(batch)["loss"]
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        updater.step()
        return value.detach()

    return update


def main(frames: int = 20_000, seed: int = 0):
    torch.manual_seed(seed)
    env = GymEnv("CartPole-v1")
    env.set_seed(seed)
    policy = QValueActor(MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, 1.0, 0.05, frames // 4)
    update = rlrs.capture(make_update(MunchausenDQNLoss(policy)), strict=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(frames), batch_size=128)
    collector = Collector(
        env, TensorDictSequential(policy, greedy), frames_per_batch=100, total_frames=frames
    )
    for batch in collector:
        buffer.extend(batch)
        greedy.step(len(batch))
        for _ in range(50):
            update(buffer.sample())
    with torch.no_grad():
        print(f"The greedy policy keeps the pole up for {len(env.rollout(500, policy))} steps of 500.")
    collector.shutdown()
    print(update.report())


if __name__ == "__main__":
    tyro.cli(main)
