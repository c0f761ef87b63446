"""Losses on actions as they come: with any bounds, from several environments, stored, or with a graph."""

import functools
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import distributions, nn

import rlrs
from rlrs.data import Bounded, Categorical, Composite, LazyTensorStorage, ReplayBuffer
from rlrs.envs import ExplorationType, GymEnv, set_exploration_type
from rlrs.modules import MLP, ProbabilisticActor, QValueActor, TanhModule, TanhNormal, ValueOperator
from rlrs.objectives import ClipPPOLoss, CQLLoss, REDQLoss, SACLoss
from rlrs.objectives.deprecated import REDQLoss_deprecated
from rlrs.objectives.value import VTrace

from .algorithms import (
    ACTION,
    ALL,
    OBSERVATION,
    OFF_POLICY,
    Q_LEARNING,
    ROWS,
    make_batch,
    make_loss,
    networks,
    total,
)


class Constant(nn.Module):
    """The same ``loc`` and ``scale`` in every state."""

    def __init__(self, loc, scale, size=ACTION):
        super().__init__()
        self.loc, self.scale = (nn.Parameter(torch.full((size,), x)) for x in (loc, scale))

    def forward(self, observation):
        zero = torch.zeros_like(observation[..., :1])
        return zero + self.loc, zero + self.scale


def body(loc=0.0, scale=1.0, size=ACTION, under=()):
    return TensorDictModule(Constant(loc, scale, size), ["observation"], [(*under, "loc"), (*under, "scale")])


def normal(loc, scale):
    return distributions.Independent(distributions.Normal(loc, scale), 1)


@pytest.fixture(scope="module")
def pendulums():
    env = GymEnv("Pendulum-v1", num_envs=4)
    yield env.action_spec, env.rollout(3).reshape(-1)
    env.close()


@pytest.mark.parametrize("cls", [SACLoss, CQLLoss, REDQLoss, REDQLoss_deprecated])
@pytest.mark.parametrize("given_to", ["actor", "loss"])
@pytest.mark.parametrize("kind", [TanhNormal, normal])
def test_the_target_entropy_does_not_count_environments(pendulums, cls, given_to, kind):
    spec, batch = pendulums
    bounds = {"low": spec.space.low, "high": spec.space.high} if kind is TanhNormal else {}

    def loss_alpha(**options):
        actor = ProbabilisticActor(
            body(size=1),
            ["loc", "scale"],
            spec=spec if given_to == "actor" else None,
            distribution_class=kind,
            distribution_kwargs=bounds,
        )
        critic = ValueOperator(MLP(4, 1), ["observation", "action"])
        loss = cls(actor, critic, action_spec=spec if given_to == "loss" else None, alpha_init=0.5, **options)
        assert kind is normal or loss.target_entropy == -1
        torch.manual_seed(0)
        result = loss(batch.copy())["loss_alpha"]
        assert loss.target_entropy == -1
        return result

    assert loss_alpha() == loss_alpha(target_entropy=-1.0)


def test_the_target_entropy_counts_all_of_a_matrix_action():
    options = {"distribution_class": TanhNormal, "distribution_kwargs": {"event_dims": 2}}
    actor = ProbabilisticActor(body(), ["loc", "scale"], spec=Bounded(-1, 1, (4, 3, 2)), **options)
    assert SACLoss(actor, networks()["q"]).target_entropy == -6


def test_bounds_of_several_environments_serve_any_batch():
    one = Bounded(torch.tensor([-0.1, 0.0]), torch.tensor([0.1, 0.2]))
    results = []
    for spec in (one, one.expand(4, ACTION)):
        loss, squash = make_loss("td3", action_spec=spec), TanhModule(["action"], spec=spec)
        assert loss.state_dict()["min_action"].shape == spec.shape
        squashed = [squash(action=torch.ones(*rows, ACTION)) for rows in ((), (4,), (7,))]
        results.append([loss(make_batch("td3")).to_dict(), squashed])
    torch.testing.assert_close(*results)


def test_td3_keeps_each_agents_own_bounds():
    high = torch.tensor([[1.0, 1.0], [2.0, 2.0]])
    loss = make_loss("td3", action_spec=Composite(action=Bounded(-high, high), shape=(2,)))
    assert torch.equal(loss.max_action, high)


def test_a_greedy_actor_takes_the_spec_of_several_environments():
    actor = QValueActor(nn.Linear(3, 2), spec=Categorical(2).expand(4))
    assert actor(TensorDict(observation=torch.zeros(7, 3), batch_size=7))["action"].shape == (7,)


@pytest.mark.parametrize("source", ["spec", "numbers", "tensors"])
def test_cql_is_the_same_problem_in_other_units(source):
    def penalty(centre, radius):
        low, high = centre - radius, centre + radius
        bound = float if source != "tensors" else lambda x: torch.full((ACTION,), x)
        actor = ProbabilisticActor(
            body(),
            ["loc", "scale"],
            spec=Bounded(low, high, (ACTION,)) if source == "spec" else None,
            distribution_class=TanhNormal,
            distribution_kwargs={"low": bound(low), "high": bound(high)},
        )
        critic = ValueOperator(lambda a: ((a - centre) / radius).sum(-1, keepdim=True), ["action"])
        batch = make_batch("cql")
        batch["action"] = centre + radius * batch["action"]
        torch.manual_seed(0)
        return CQLLoss(actor, critic, target_entropy=-2.0)(batch)["loss_cql"]

    # Every density falls by the growth of the volume, for each of the two critics.
    torch.testing.assert_close(penalty(40.0, 5.0), penalty(0.0, 1.0) + 2 * ACTION * math.log(5))


def saturating(kind, low=-1.0, high=1.0):
    bounds = {"low": low, "high": high}
    options = {"distribution_class": TanhNormal, "distribution_kwargs": bounds, "return_log_prob": True}
    if kind == "tensordict":
        head = ProbabilisticTensorDictModule(["loc", "scale"], ["action"], **options)
        return ProbabilisticTensorDictSequential(body(5.0, 2.6), head)
    if kind == "composite":
        heads = {"distribution_map": {"action": TanhNormal}, "extra_kwargs": {"action": bounds}}
        options |= {"distribution_class": CompositeDistribution, "distribution_kwargs": heads}
        return ProbabilisticActor(body(5.0, 2.6, under=("params", "action")), ["params"], **options)
    if kind.startswith("projected"):
        options |= {"distribution_class": normal if kind == "projected" else TanhNormal, "safe": True}
        options |= {"distribution_kwargs": {}, "spec": Bounded(-0.5, 0.5, (ACTION,))}
    if kind.endswith("generator"):
        options["generator"] = torch.Generator().manual_seed(0)
    return ProbabilisticActor(body(5.0, 2.6), ["loc", "scale"], **options)


def acted(policy, grad=False):
    batch = make_batch("sac", (256,))
    with torch.set_grad_enabled(grad), set_exploration_type(ExplorationType.RANDOM):
        return policy(batch).detach()


def assert_nothing_is_clipped(actor, batch, tolerance=1e-4):
    outputs = ClipPPOLoss(actor, networks()["v"])(batch)
    assert outputs["clip_fraction"] == 0
    assert outputs["max_ratio"].item() == pytest.approx(1, abs=tolerance)
    assert outputs["kl_approx"].item() == pytest.approx(0, abs=tolerance)


@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (35.0, 45.0), (torch.tensor([-2.0, 0.1]), torch.ones(2))])
@pytest.mark.parametrize("kind", ["plain", "tensordict", "composite", "generator"])
def test_ppo_clips_nothing_before_an_update(kind, bounds):
    actor = saturating(kind, *bounds)
    buffer = ReplayBuffer(storage=LazyTensorStorage(256))
    buffer.extend(acted(actor, grad=kind != "tensordict"))
    assert_nothing_is_clipped(actor, buffer.sample(256))


@pytest.mark.parametrize("kind", ["projected", "projected, with a generator"])
def test_a_projected_action_is_the_one_that_is_scored(kind):
    actor = saturating(kind)
    assert_nothing_is_clipped(actor, acted(actor))


@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (35.0, 45.0), (torch.tensor([-2.0, 0.1]), torch.ones(2))])
def test_a_captured_policy_scores_what_it_stores(bounds):
    actor = saturating("plain", *bounds)
    policy = rlrs.capture(actor, strict=True)
    for _ in range(7):
        batch = acted(policy)
    assert policy.report().replays
    assert_nothing_is_clipped(actor, batch, tolerance=1e-3)


def test_vtrace_on_policy_has_nothing_to_correct():
    actor, critic = saturating("plain"), networks()["v"]
    batch = acted(actor)
    advantages = [
        VTrace(gamma=0.9, actor_network=actor, value_network=critic, rho_thresh=most, c_thresh=most)(
            batch.copy()
        )["advantage"]
        for most in (1.0, 100.0)
    ]
    torch.testing.assert_close(*advantages)


@pytest.mark.parametrize("name", ALL)
def test_no_gradient_reaches_what_was_recorded(name):
    options = {"action_space": "one_hot"} if name == "dqn" else {}
    loss, batch = make_loss(name, **options), make_batch(name, **options)
    batch["priority_weight"], batch["steps_to_next_obs"] = torch.rand(ROWS), torch.ones(ROWS, 1)
    source = torch.ones((), requires_grad=True)
    for key, value in list(batch.items(True, True)):
        if value.dtype != torch.bool and key not in ("observation", "action_log_prob"):
            batch[key] = value * source
    total(loss(batch)).backward()
    assert source.grad is None
    assert batch["action"].requires_grad


@pytest.mark.parametrize(
    "name", [name for name in OFF_POLICY if name not in (*Q_LEARNING, "iql", "discrete_iql")]
)
def test_a_critic_does_not_train_the_actor_through_what_it_wrote(name):
    loss, batch = make_loss(name, trunk="actor"), make_batch(name)
    outputs = loss(loss.actor_network(batch))
    sum(outputs[key] for key in ("loss_value", "loss_qvalue", "loss_cql") if key in outputs).backward()
    assert all(parameter.grad is None for parameter in loss.actor_network.parameters())


def test_vtrace_does_not_train_the_policy_that_acted():
    nets = networks()
    batch = nets["stochastic"](make_batch("sac"))
    estimator = VTrace(
        gamma=0.9, actor_network=nets["stochastic"], value_network=nets["v"], differentiable=True
    )
    assert not estimator(batch)["advantage"].requires_grad


class ReadsGroup(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(OBSERVATION + ACTION, 1)

    def forward(self, observation, action):
        return self.layer(torch.cat([observation, action["move"]], -1))


@pytest.mark.parametrize("name", ["sac", "redq", "iql"])
@pytest.mark.parametrize("skip", [False, True])
def test_heads_without_a_name_map_are_entries_of_the_action(name, skip):
    def outputs(**names):
        torch.manual_seed(0)
        kind = functools.partial(CompositeDistribution, distribution_map={"move": TanhNormal}, **names)
        spec = Composite(action={"move": Bounded(-1, 1, (ACTION,))})
        actor = ProbabilisticActor(
            body(under=("params", "move")), ["params"], spec=spec, distribution_class=kind
        )
        nets = {"stochastic": actor, "q": ValueOperator(ReadsGroup(), ["observation", "action"])}
        options = {} if name == "iql" else {"target_entropy": "auto"}
        loss = make_loss(name, nets=nets, **options, **({"skip_done_states": skip} if name == "sac" else {}))
        batch = make_batch(name)
        batch["action"] = {"move": batch["action"]}
        return loss(batch).to_dict()

    torch.testing.assert_close(outputs(), outputs(name_map={"move": ("action", "move")}))
