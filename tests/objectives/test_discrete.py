"""The losses for discrete actions, against their equations as loops, and with forbidden actions."""

import math

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.data import Categorical, MultiOneHot
from rlrs.modules import MLP, DistributionalQValueActor, MaskedCategorical, ProbabilisticActor, QValueActor
from rlrs.objectives import (
    CrossQLoss,
    DiscreteCQLLoss,
    DiscreteIQLLoss,
    DiscreteSACLoss,
    DistributionalDQNLoss,
    DQNLoss,
)
from tests.capture.twins import replayed, snapshot
from tests.recurrent import plain

from .algorithms import ATOMS, OBSERVATION, ROWS, loss_terms, make_batch, make_loss, networks, nudge, total


def test_c51_is_the_papers_loop():
    loss, batch = make_loss("c51", gamma=0.9, reduction="none"), make_batch("c51", (4, 3))
    nudge(loss.target_value_network.parameters(), 1.0)
    batch["steps_to_next_obs"] = torch.randint(1, 4, (4, 3, 1))
    batch["next", "reward"][0] = torch.tensor([[0.0], [2.0], [-9.0]])  # On an atom, on the last, and beyond.
    batch["next", "terminated"][0] = batch["next", "done"][0] = True
    z, expected = loss.value_network.support.tolist(), []
    for row in batch.reshape(-1):
        best = loss.value_network(row["next"].copy())["action"]
        next_p = loss.target_value_network(row["next"].copy())["action_value"][:, best].exp()
        log_p = loss.value_network(row.copy())["action_value"][:, row["action"]]
        discount = 0 if row["next", "terminated"] else 0.9 ** row["steps_to_next_obs"].item()
        moved = [min(2, max(-2, row["next", "reward"].item() + discount * each)) for each in z]
        shares = torch.tensor([[max(0, 1 - abs(a - b) / (z[1] - z[0])) for a in moved] for b in z])
        expected.append(-(shares @ next_p) @ log_p)
    torch.testing.assert_close(loss(batch)["loss"], torch.stack(expected).view(4, 3))


def test_c51_follows_a_new_gamma_and_a_renamed_count_of_steps():
    loss, batch = make_loss("c51", gamma=0.9), make_batch("c51")
    loss.gamma = 0.5
    loss.set_keys(steps_to_next_obs="n")
    found = loss(batch.copy().set("n", torch.full((ROWS, 1), 2)))["loss"]
    torch.testing.assert_close(found, make_loss("c51", gamma=0.25)(batch)["loss"])


@pytest.mark.parametrize("support", [[0.0, 1.0, 3.0], [2.0, 1.0, 0.0], [1.0]])
def test_c51_refuses_a_support_that_it_cannot_project_onto(support):
    actor = DistributionalQValueActor(MLP(3, (len(support), 2)), torch.tensor(support), spec=Categorical(2))
    with pytest.raises(ValueError, match="even steps"):
        DistributionalDQNLoss(actor, gamma=0.9)


def test_discrete_cql_bootstraps_from_its_target_as_dqn_does():
    cql, batch = make_loss("discrete_cql"), make_batch("dqn")
    nudge(cql.target_value_network.parameters(), 1.0)
    dqn = DQNLoss(cql.value_network)
    dqn.target_value_network = cql.target_value_network
    torch.testing.assert_close(2 * cql(batch)["loss_qvalue"], dqn(batch)["loss"])
    torch.testing.assert_close(cql.cql_loss(batch)[0], cql(batch)["loss_cql"])


class Widened(nn.Module):
    """Has a fourth action, which looks far better than the others."""

    def __init__(self, *outputs):
        super().__init__()
        self.network = MLP(OBSERVATION, outputs)

    def forward(self, x):
        y = self.network(x)
        lure = 9 * torch.arange(ATOMS).unsqueeze(-1) if y.ndim > x.ndim else 50
        return torch.cat([y, torch.zeros_like(y[..., :1]) + lure], -1)


def masked_loss(name, masks):
    """With ``masks``, on networks that have a fourth action. Its weights are the same."""
    torch.manual_seed(0)
    key, kind = "mask" if masks else None, Widened if masks else lambda *outputs: MLP(OBSERVATION, outputs)
    if name == "c51":
        z, options = torch.linspace(-2, 2, ATOMS), {"action_space": "categorical", "action_mask_key": key}
        return DistributionalDQNLoss(DistributionalQValueActor(kind(ATOMS, 3), z, **options), gamma=0.9)
    if name == "discrete_cql":
        return DiscreteCQLLoss(QValueActor(kind(3), action_space="categorical", action_mask_key=key))
    actor = ProbabilisticActor(
        TensorDictModule(kind(3), ["observation"], ["logits"]),
        ["logits", masks] if masks else ["logits"],
        spec=Categorical(4 if masks else 3),
        distribution_class=MaskedCategorical if masks else torch.distributions.Categorical,
    )
    if name == "discrete_sac":
        return DiscreteSACLoss(actor, TensorDictModule(kind(3), "observation", "action_value"), num_actions=3)
    return DiscreteIQLLoss(
        actor, TensorDictModule(kind(3), "observation", "state_action_value"), networks()["v"]
    )


def masked_batch(seed=1):
    batch = make_batch("dqn", seed=seed)
    for step in (batch, batch["next"]):
        step["mask"] = torch.tensor([1, 1, 1, 0], dtype=torch.int8).repeat(ROWS, 1)
        step["indices"] = torch.tensor([2, 0, 1]).repeat(ROWS, 1)
    batch["next", "mask"] *= ~batch["next", "terminated"]  # A game that is over allows no move.
    return batch


MASKED = ["discrete_sac", "discrete_iql", "discrete_cql", "c51"]


@pytest.mark.parametrize(
    ("name", "masks"), [*((name, "mask") for name in MASKED), ("discrete_sac", "indices")]
)
def test_a_forbidden_action_is_as_if_it_did_not_exist(name, masks):
    found = []
    for loss in (masked_loss(name, masks), masked_loss(name, None)):
        outputs = loss(masked_batch())
        found.append((outputs.to_dict(), torch.autograd.grad(total(outputs), list(loss.parameters()))))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", MASKED)
def test_masks_are_replayed(name):
    def program(wrap):
        loss = masked_loss(name, "mask")
        step = wrap(lambda batch: total(loss(batch)).backward())
        for seed in range(8):
            step(masked_batch(seed))
        return snapshot(loss)

    replayed(program, at_least=2)


def test_discrete_sac_skips_what_follows_an_episodes_end():
    loss, batch = make_loss("discrete_sac", skip_done_states=True), make_batch("discrete_sac")
    expected = loss_terms(loss(batch))
    batch["next", "observation"].masked_fill_(batch["next", "done"], math.nan)
    torch.testing.assert_close(loss_terms(loss(batch)), expected)


@pytest.mark.parametrize("name", MASKED)
def test_recurrent_networks_give_over_sequences_what_they_gave_step_by_step(name):
    def recurrent(key, outputs=3):
        return TensorDictSequential(plain.core("gru", key), plain.head(outputs, key, key))

    options = {"action_space": "categorical", "num_qvalue_nets": 1}
    if name == "discrete_sac":
        parts = [plain.actor(), recurrent("action_value")]
        loss = DiscreteSACLoss(parts[0], parts[1:], num_actions=3, skip_done_states=True, **options)
    elif name == "discrete_iql":
        parts = [plain.actor(), recurrent("state_action_value"), plain.critic()]
        loss = DiscreteIQLLoss(*parts, **options)
    elif name == "discrete_cql":
        parts = [plain.q_network()]
        loss = DiscreteCQLLoss(*parts)
    else:
        body = TensorDictSequential(
            plain.core(), TensorDictModule(MLP(5, (4, 3)), "features", "action_value")
        )
        parts = [DistributionalQValueActor(body, torch.arange(4.0), action_space="categorical")]
        loss = DistributionalDQNLoss(*parts, gamma=0.9)
    steps = plain.collected(TensorDictSequential(*parts), batches=2, capture_policy=False)
    expected = loss_terms(loss(steps.reshape(-1, 1).clone()))
    for key, state in list(steps.items()):
        if state.ndim == 4:  # Within an episode, a sequence has no use for the stored states.
            steps["next", key] = torch.zeros_like(state)
            state[:, 1:] *= steps["is_init"][:, 1:, None]
    plain.close(loss_terms(loss(steps)), expected)


def test_crossq_refuses_a_recurrent_critic():
    with pytest.raises(NotImplementedError, match="recurrent"):
        CrossQLoss(plain.actor(), plain.critic())


def test_what_is_not_one_choice_among_actions_is_refused():
    nets = networks()
    with pytest.raises(TypeError, match="must be categorical"):
        DiscreteSACLoss(nets["stochastic"], nets["q"], num_actions=2)(make_batch("sac"))
    with pytest.raises(ValueError, match="num_actions"):
        DiscreteSACLoss(nets["stochastic"], nets["q"])
    with pytest.raises(ValueError, match="mult_one_hot"):
        DiscreteCQLLoss(QValueActor(MLP(3, 5), spec=MultiOneHot([2, 3])))
    with pytest.raises(TypeError, match="needs a support"):
        DistributionalDQNLoss(QValueActor(MLP(3, 5), spec=Categorical(5)), gamma=0.9)
    with pytest.raises(ValueError, match="one_hot"):
        make_loss("discrete_sac")(make_batch("dqn", action_space="one_hot"))
