"""The losses on inputs small enough to work out by hand, and on inputs that they must refuse."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rlrs.data import Bounded, Categorical, Composite, OneHot, Unbounded
from rlrs.modules import QValueActor
from rlrs.objectives import DQNLoss, SoftUpdate

from .algorithms import (
    ACTION,
    ACTOR_CRITIC,
    ALL,
    OFF_POLICY,
    ON_POLICY,
    ROWS,
    loss_terms,
    make_batch,
    make_loss,
    networks,
    nudge,
    total,
)


def seeded(loss, batch):
    torch.manual_seed(3)
    return loss(batch)


def row_wise(name, terms):
    """The terms in which a row's loss does not depend on the other rows."""
    return [(key, term) for key, term in terms.items() if (name, key) != ("td3_bc", "loss_actor")]


def tabular_dqn(q, next_q, reward, terminated, **options):
    """A DQN loss and batch in which an observation is its own single action value."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    loss = DQNLoss(layer, action_space="categorical", **options).make_value_estimator(gamma=0.9)
    following = {"observation": next_q, "reward": reward, "terminated": terminated, "done": [True] * len(q)}
    batch = TensorDict(observation=q, next=following, batch_size=len(q)).apply(lambda x: x.unsqueeze(-1))
    return loss, batch.set("action", torch.zeros(len(q), dtype=torch.long))


def test_a_truncated_step_bootstraps_and_a_terminated_one_does_not():
    loss, batch = tabular_dqn([0.0, 0.0], [10.0, math.nan], [1.0, 1.0], [False, True], reduction="none")
    torch.testing.assert_close(loss(batch)["loss"].sqrt(), torch.tensor([10.0, 1.0]))
    torch.testing.assert_close(batch["td_error"], torch.tensor([[100.0], [1.0]]))


def test_weighted_mean_divides_by_the_weights():
    loss, batch = tabular_dqn([1.0, 3.0], [0.0, 0.0], [0.0, 0.0], [True, True], loss_function="l1")
    assert loss(batch.set("priority_weight", torch.tensor([1, 0.5])))["loss"].item() == pytest.approx(
        2.5 / 1.5
    )


@pytest.mark.parametrize("name", OFF_POLICY)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(0.01, 1), min_size=ROWS, max_size=ROWS), st.sampled_from([(ROWS,), (ROWS, 1)]))
def test_every_off_policy_loss_weighs_its_rows_alike(name, weights, shape):
    weights, batch = torch.tensor(weights), make_batch(name)
    rows = loss_terms(seeded(make_loss(name, reduction="none"), batch))
    batch["priority_weight"] = weights.reshape(shape)
    weighted = seeded(make_loss(name), batch)
    ignored = seeded(make_loss(name, use_prioritized_weights=False), batch)
    for key, term in rows.items():
        torch.testing.assert_close(weighted[key], (term * weights).sum(-1).mean() / weights.sum())
        torch.testing.assert_close(ignored[key], term.mean())


@pytest.mark.parametrize("name", OFF_POLICY)
def test_steps_to_next_obs_sets_each_rows_discount(name):
    def errors(gamma, batch):
        seeded(make_loss(name).make_value_estimator(gamma=gamma), batch)
        return batch["td_error"]

    steps = 1 + torch.arange(ROWS) % 3
    mixed = errors(0.5, make_batch(name).set("steps_to_next_obs", steps.unsqueeze(-1)))
    for n in (1, 2, 3):
        torch.testing.assert_close(mixed[steps == n], errors(0.5**n, make_batch(name))[steps == n])


@pytest.mark.parametrize("name", ALL)
def test_masked_rows_do_not_count(name):
    batch, keep = make_batch(name), torch.arange(ROWS) % 2 == 0
    rows = loss_terms(seeded(make_loss(name, reduction="none"), batch))
    loss = make_loss(name)
    loss.loss_mask_key = "real"
    masked = seeded(loss, batch.set("real", keep))
    for key, term in row_wise(name, rows):
        torch.testing.assert_close(masked[key], term[..., keep].mean())


def test_td3_bcs_two_means_leave_out_masked_rows():
    loss, batch, real = make_loss("td3_bc"), make_batch("td3_bc"), torch.arange(ROWS) % 3 > 0
    found = []
    for rows in (batch[real], batch.set(("collector", "mask"), real)):
        term, more = loss.actor_loss(rows)
        found.append((term, more["lmbd"], torch.autograd.grad(term, list(loss.actor_network.parameters()))))
    torch.testing.assert_close(*found)


def reached(term, loss):
    loss.zero_grad()
    term.backward(retain_graph=True)
    return {parameter for parameter in loss.parameters() if parameter.grad is not None}


@pytest.mark.parametrize("name", ACTOR_CRITIC)
def test_with_separate_losses_each_term_reaches_its_own_network(name):
    loss = make_loss(name, trunk="shared", **({} if name == "cql" else {"separate_losses": True}))
    actor = set(loss.actor_network.parameters())
    owners = {
        "loss_qvalue": "qvalue_network",
        "loss_cql": "qvalue_network",
        "loss_critic": "critic_network",
        "loss_value": "critic_network" if name == "reinforce" else "value_network",
    }
    for key, term in loss_terms(loss(make_batch(name))).items():
        if key == "loss_alpha":
            expected = {loss.log_alpha}
        else:
            expected = set(getattr(loss, owners[key]).parameters()) - actor if key in owners else actor
        assert reached(term, loss) == expected, key


def test_parameters_are_trainable_again_after_an_error_and_frozen_ones_stay_frozen():
    loss = make_loss("ddpg")
    first, *others = loss.value_network.parameters()
    first.requires_grad = False
    loss.value_network.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.loss_actor(make_batch("ddpg"))
    assert not first.requires_grad
    assert all(parameter.requires_grad for parameter in others)


def test_ddpg_target_uses_the_target_critics_own_trunk():
    loss, batch = make_loss("ddpg", trunk="shared"), make_batch("ddpg")
    old_critic = make_loss("ddpg", trunk="shared").value_network
    nudge(loss.parameters())
    following = batch["next"]
    next_q = old_critic(loss.actor_network(following.copy()))["state_action_value"]
    expected = following["reward"] + 0.99 * ~following["terminated"] * next_q
    torch.testing.assert_close(loss(batch)["target_value"], expected.squeeze(-1))


def test_cql_term_by_term_equals_one_call():
    loss, batch = make_loss("cql", with_lagrange=True), make_batch("cql")
    expected = seeded(loss, batch.copy())
    torch.manual_seed(3)
    got = {"loss_qvalue": loss.q_loss(batch)[0], "loss_cql": loss.cql_loss(batch)[0]}
    got["loss_alpha_prime"], got["loss_actor_bc"] = (
        loss.alpha_prime_loss(batch)[0],
        loss.actor_bc_loss(batch)[0],
    )
    got["loss_actor"], metadata = loss.actor_loss(batch)
    got["loss_alpha"] = loss.alpha_loss(metadata)[0]
    torch.testing.assert_close(got, loss_terms(expected))


def test_iql_term_by_term_equals_one_call():
    loss, batch = make_loss("iql"), make_batch("iql")
    got = {f"loss_{part}": getattr(loss, f"{part}_loss")(batch)[0] for part in ("actor", "qvalue", "value")}
    torch.testing.assert_close(got, loss_terms(loss(batch)))


def test_skip_done_states_hides_the_final_observation_from_the_actor():
    loss, batch = make_loss("sac", skip_done_states=True), make_batch("sac")
    batch["next", "done"] = batch["next", "terminated"]
    batch["next", "observation"][batch["next", "done"].squeeze(-1)] = math.nan
    seen = []
    loss.actor_network[0].module.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    assert total(loss(batch)).isfinite()
    assert torch.stack(seen).isfinite().all()


def test_scalars_can_join_unreduced_losses():
    outputs = make_loss("sac", reduction="none", scalar_output_mode="non_tensor")(make_batch("sac"))
    assert outputs.batch_size == (ROWS,)
    assert outputs["alpha"].item() == pytest.approx(0.7)


def test_target_entropy_comes_from_the_spec():
    action = Bounded(-1, 1, (4, 3))
    assert make_loss("sac", target_entropy="auto", action_spec=action).target_entropy == -12
    batched = Composite(action=action, shape=(4,))
    assert make_loss("cql", target_entropy="auto", action_spec=batched).target_entropy == -3
    loss = make_loss("redq", target_entropy="auto", action_spec=Composite(agents=batched))
    with pytest.raises(RuntimeError, match="Pass action_spec or a number as target_entropy"):
        loss(make_batch("redq"))
    loss.set_keys(action=("agents", "action"))
    assert loss.target_entropy == -3


def test_td3_bounds_come_from_the_spec():
    spec = Composite(action=Bounded(torch.tensor([-1.0, 0]), torch.tensor([2.0, 3])))
    loss = make_loss("td3", action_spec=spec)
    assert (loss.min_action.tolist(), loss.max_action.tolist()) == ([-1, 0], [2, 3])


@pytest.mark.parametrize(
    ("spec", "encoding"),
    [(OneHot(3), "one_hot"), (type("Mine", (OneHot,), {})(3), "one_hot"), (Categorical(3), "categorical")],
)
def test_dqn_reads_the_encoding_from_a_spec(spec, encoding):
    assert DQNLoss(QValueActor(nn.Linear(5, 3), spec=spec)).action_space == encoding
    assert DQNLoss(nn.Linear(5, 3), action_space=Composite(action=spec)).action_space == encoding


def required_keys(name):
    if name in ON_POLICY:
        return ["observation", "action", "value_target", *(["action_log_prob"] if "ppo" in name else [])]
    return ["observation", "action", ("next", "observation"), ("next", "reward"), ("next", "done")]


@pytest.mark.parametrize("name", ALL)
def test_a_missing_key_is_named(name):
    loss = make_loss(name)
    for key in required_keys(name):
        with pytest.raises(KeyError) as error:
            loss(make_batch(name).exclude(key))
        assert f"entry {key!r}" in error.value.args[0]


@pytest.mark.parametrize("name", ALL)
def test_a_shape_that_would_broadcast_is_named(name):
    loss = make_loss(name)
    if name in ON_POLICY:
        shapes = [("advantage", (ROWS, ROWS)), ("advantage", (ROWS, 1, 1)), ("value_target", (ROWS,))]
        shapes += [("action", (ROWS, 1)), ("action", (ROWS, 1, ACTION))]
        shapes += [("action_log_prob", (ROWS, ACTION))] if "ppo" in name else []
    else:
        shapes = [
            (("next", "reward"), (ROWS,)),
            (("next", "reward"), (ROWS, 2)),
            ("priority_weight", (ROWS, 2)),
        ]
        shapes += [(("next", "terminated"), (ROWS,))]
    for key, shape in shapes:
        value = torch.ones(shape, dtype=torch.bool if "terminated" in key else None)
        with pytest.raises((ValueError, RuntimeError), match=key if isinstance(key, str) else key[-1]):
            loss(make_batch(name).set(key, value))


@pytest.mark.parametrize(("network", "stored"), [("categorical", "one_hot"), ("one_hot", "categorical")])
def test_dqn_refuses_actions_in_the_other_encoding(network, stored):
    with pytest.raises(ValueError, match="'action' has shape"):
        make_loss("dqn", action_space=network)(make_batch("dqn", action_space=stored))


@pytest.mark.parametrize("name", ["sac", "redq", "cql", "iql", *ON_POLICY])
def test_a_log_probability_for_each_action_dimension_is_refused(name):
    actor = networks(distribution=torch.distributions.Normal)["stochastic"]
    with pytest.raises(ValueError, match="log-probability"):
        make_loss(name, nets={"stochastic": actor})(make_batch(name))


def test_stored_log_probabilities_must_be_constants():
    batch = make_batch("ppo")
    batch["action_log_prob"].requires_grad_()
    with pytest.raises(RuntimeError, match="'action_log_prob' requires a gradient"):
        make_loss("ppo")(batch)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dqn", {"gamma": 0.9}, "make_value_estimator"),
        ("dqn", {"priority_key": "p"}, r"set_keys\(priority='p'\)"),
        ("dqn", {"double_dqn": True, "delay_value": False}, "delay_value=True"),
        ("dqn", {"reduction": "max"}, "reduction must be"),
        ("ddpg", {"loss_function": "huber"}, "Unknown loss function 'huber'"),
        ("ddpg", {"nets": {"q": nn.Linear(1, 1)}}, "value_network must be a TensorDictModule"),
        ("sac", {"nets": {"stochastic": TensorDictModule(nn.Identity(), ["a"], ["b"])}}, "get_dist"),
        ("sac", {"min_alpha": 2.0, "max_alpha": 1.0}, "min_alpha <= max_alpha"),
        ("sac", {"alpha_init": 0.0}, "alpha_init"),
        ("td3", {"bounds": None}, "exactly one of action_spec and bounds"),
        ("td3", {"bounds": (1, -1)}, "must not exceed"),
        ("td3", {"action_spec": Unbounded((2,))}, "must be a Bounded spec"),
        ("redq", {"gSDE": True}, "gSDE"),
        ("iql", {"expectile": 70}, "expectile"),
        ("ppo", {"advantage_norm": object()}, "advantage_norm"),
        ("clip_ppo", {"entropy_coef": 0.1}, "entropy_coef"),
        ("clip_ppo", {"clip_epsilon": -0.1}, "clip_epsilon"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        make_loss(name, **options)


def test_scheduling_an_epsilon_that_is_not_in_use_is_refused():
    with pytest.raises(AttributeError, match="clip_epsilon_low"):
        make_loss("clip_ppo", clip_epsilon=(0.1, 0.3)).clip_epsilon = 0.2


def test_dqn_learns_the_values_of_a_chain():
    # Action 1 moves right along three states and earns 1 on leaving the last; action 0 ends the episode.
    state, action = torch.cartesian_prod(torch.arange(3), torch.arange(2)).T
    over = ((action == 0) | (state == 2)).unsqueeze(-1)
    reward = ((action == 1) & (state == 2)).float().unsqueeze(-1)
    following = {"observation": torch.eye(3)[(state + 1) % 3], "reward": reward, "done": over}
    batch = TensorDict(observation=torch.eye(3)[state], action=action, next=following, batch_size=6)
    table = nn.Linear(3, 2, bias=False)
    loss = DQNLoss(table, action_space="categorical", double_dqn=True).make_value_estimator(gamma=0.5)
    optimizer, updater = torch.optim.SGD(loss.parameters(), lr=1.5), SoftUpdate(loss, tau=0.5)
    for _ in range(60):
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        optimizer.step()
        updater.step()
    torch.testing.assert_close(table.weight, torch.tensor([[0, 0, 0], [0.25, 0.5, 1]]))
