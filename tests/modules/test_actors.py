import copy
import pickle

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
    set_skip_existing,
)
from torch import distributions, nn

from rlrs import data, modules
from rlrs.data import Bounded, Categorical, Composite, OneHot
from rlrs.modules import (
    MLP,
    Actor,
    DistributionalQValueActor,
    EGreedyModule,
    QValueActor,
    QValueModule,
    SafeModule,
)

MODES = [None, InteractionType.RANDOM, InteractionType.DETERMINISTIC]


def batch(*shape):
    return TensorDict(observation=torch.randn(*shape, 3), batch_size=shape)


def gaussian(modules=modules, key="observation", **kwargs):
    net = nn.Sequential(modules.MLP(3, 4), modules.NormalParamExtractor())
    kwargs = {"distribution_class": modules.TanhNormal, "return_log_prob": True, **kwargs}
    return modules.ProbabilisticActor(
        TensorDictModule(net, [key], ["loc", "scale"]), ["loc", "scale"], **kwargs
    )


def discrete(modules, kind):
    net = TensorDictModule(modules.MLP(3, 4), ["observation"], ["logits"])
    return modules.ProbabilisticActor(net, ["logits"], distribution_class=kind, return_log_prob=True)


def trunk_and_heads(modules=modules):
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    value = modules.ValueOperator(nn.Linear(3, 1), ["hidden"])
    return modules.ActorValueOperator(trunk, gaussian(modules, "hidden"), value)


def epsilon_greedy(m, spec):
    actor = m.QValueActor(m.MLP(3, 4), spec=spec)
    return TensorDictSequential(actor, m.EGreedyModule(actor.spec, eps_init=0.5))


def noisy(m, d):
    spec = d.Bounded(-2, 1, (2,))
    squash = m.TanhModule(["action"], spec=spec)
    return TensorDictSequential(
        m.Actor(m.MLP(3, 2)), squash, m.AdditiveGaussianModule(spec, mean=0.1, std=0.5)
    )


POLICIES = {
    "gaussian": lambda m, d: gaussian(m),
    "random_by_default": lambda m, d: gaussian(m, default_interaction_type=InteractionType.RANDOM),
    "other_keys": lambda m, d: gaussian(m, out_keys=[("agent", "move")], log_prob_key="lp"),
    "safe_normal": lambda m, d: gaussian(
        m,
        distribution_class=distributions.Normal,
        spec=d.Bounded(-0.1, 0.1, (2,)),
        safe=True,
        return_log_prob=False,  # TorchRL's is that of the action before it is projected.
    ),
    "one_hot": lambda m, d: discrete(m, m.OneHotCategorical),
    "categorical": lambda m, d: discrete(m, distributions.Categorical),
    "shared": lambda m, d: trunk_and_heads(m),
    "shared_policy": lambda m, d: trunk_and_heads(m).get_policy_operator(),
    "shared_value": lambda m, d: trunk_and_heads(m).get_value_operator(),
    "safe_actor": lambda m, d: m.Actor(m.MLP(3, 2), spec=d.Bounded(0, 0.1, (2,)), safe=True),
    "greedy_index": lambda m, d: epsilon_greedy(m, d.Categorical(4)),
    "greedy_one_hot": lambda m, d: epsilon_greedy(m, d.OneHot(4)),
    "noisy": noisy,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", POLICIES)
def test_a_seed_gives_torchrls_outputs_and_state(same_as_torchrl, name, mode):
    def run(modules, data):
        policy = POLICIES[name](modules, data)
        with set_interaction_type(mode):
            outputs = [policy(batch(*shape)).to_dict() for shape in ((), (2, 3))]
        return outputs, policy.state_dict(), [hash(key) for key in (*policy.in_keys, *policy.out_keys)]

    same_as_torchrl(run, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", POLICIES)
def test_policies_survive_copying_and_pickling(name):
    policy, rows = POLICIES[name](modules, data), batch(4)
    with set_interaction_type("deterministic"):
        expected = policy(rows.clone()).to_dict()
        for other in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
            torch.testing.assert_close(other(rows.clone()).to_dict(), expected)


@pytest.mark.parametrize("name", POLICIES)
def test_policies_compile_to_one_graph(name):
    torch.compiler.reset()
    policy, rows, results = POLICIES[name](modules, data), batch(4), []
    compiled = torch.compile(lambda rows: policy(rows), fullgraph=True, backend="eager")
    with set_interaction_type("random"):
        for call in (policy, compiled):
            torch.manual_seed(1)
            results.append(call(rows.clone()).to_dict())
    torch.testing.assert_close(*results)


def test_get_dist_compiles_with_tensor_bounds():
    actor = gaussian(distribution_kwargs={"low": -torch.ones(2), "high": torch.full((2,), 3.0)})

    def log_prob(rows):
        return actor.get_dist(rows).log_prob(torch.zeros(4, 2))

    rows = batch(4)
    compiled = torch.compile(log_prob, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(rows.clone()), log_prob(rows))


def test_every_way_of_calling_an_actor_agrees():
    actor, rows = gaussian(), batch(4)
    expected = actor(rows.clone())["action"]
    others = [
        actor(observation=rows["observation"])[2],
        actor(rows["observation"])[2],
        actor(tensordict=rows.clone())["action"],
        actor(rows.clone(), tensordict_out=TensorDict(batch_size=[4]))["action"],
        actor(lazy_stack(rows.clone().unbind(0)))["action"],
        actor[1:](actor[:1](rows.clone()))["action"],
        actor.get_dist(rows.clone()).deterministic_sample,
    ]
    torch.testing.assert_close(others, [expected] * len(others))
    done = actor(rows.clone()).detach().clone().zero_()
    with set_skip_existing(True):
        assert not actor(done)["action"].any()
    assert set(actor.select_out_keys("action")(rows.clone()).keys()) == {"observation", "action"}


def test_the_actors_default_mode_reaches_its_body():
    body = TensorDictSequential(Actor(lambda x: x[..., 0].long() * 0, out_keys=["choice"]))
    body = TensorDictSequential(body, EGreedyModule(Categorical(9), action_key="choice"), gaussian()[0])
    actor = modules.ProbabilisticActor(body, ["loc", "scale"], distribution_class=modules.TanhNormal)
    assert not actor(batch(20))["choice"].any()


def test_composite_distributions_and_several_samples_work():
    params = TensorDictModule(nn.Linear(3, 4), ["observation"], [("params", "move", "logits")])
    kinds = {"distribution_map": {"move": distributions.Categorical}}
    actor = modules.ProbabilisticActor(
        params, ["params"], distribution_class=CompositeDistribution, distribution_kwargs=kinds
    )
    with set_interaction_type("random"):
        assert actor(batch(5))["move"].shape == (5,)
        assert gaussian(num_samples=3)(batch(5))["action"].shape == (3, 5, 2)


def test_specs_are_gathered_and_follow_the_device():
    spec = Bounded(-1, 1, (2,))
    assert gaussian(spec=spec).spec["action"] == spec
    assert gaussian(spec=spec).double().spec["loc"] is None
    assert Actor(nn.Linear(3, 2), spec=spec).to("meta").spec["action"] == spec
    assert QValueActor(MLP(3, 4), spec=Composite(action=OneHot(4))).action_space == "one_hot"


def test_safe_holds_when_called_with_tensors():
    actor = Actor(lambda x: x, spec=Bounded(-1, 1, (1,)), safe=True)
    assert actor(observation=torch.tensor([5.0])) == 1


def test_equal_values_give_one_action():
    action, _, chosen = QValueModule("one-hot")(action_value=torch.tensor([1.0, 3.0, 3.0]))
    assert (action.tolist(), chosen.tolist()) == ([0, 1, 0], [3.0])


def test_several_one_hots_are_chosen_apart():
    action, _, chosen = QValueModule(spec=data.MultiOneHot([2, 2]))(action_value=torch.tensor([1.0, 2, 4, 3]))
    assert (action.tolist(), chosen.tolist()) == ([0, 1, 1, 0], [6.0])


@pytest.mark.parametrize("spec", [Categorical(4), OneHot(4)])
def test_masked_actions_are_never_taken(spec):
    rows = batch(200).set("mask", torch.tensor([False, True, True, False]).expand(200, 4))
    actor = QValueActor(MLP(3, 4), spec=spec, action_mask_key="mask")
    explore = EGreedyModule(spec, eps_init=0.5, action_mask_key="mask")
    assert set(spec.to_numpy(explore(actor(rows))["action"])) == {1, 2}
    assert explore.spec["action"].mask is None


@pytest.mark.parametrize(("spec", "shape"), [(OneHot(4, (1, 4)), (5, 4)), (Categorical(4, (3,)), (5,))])
def test_a_composite_may_hold_the_spec_of_a_batch_of_environments(spec, shape):
    assert QValueActor(MLP(3, 4), spec=Composite(action=spec))(batch(5))["action"].shape == shape


def test_strict_shape():
    with pytest.raises(RuntimeError, match=r"\[5, 4\].*\[5, 3\]"):
        QValueActor(MLP(3, 4), spec=OneHot(3))(batch(5))
    assert QValueActor(MLP(3, 4), spec=Categorical(4, (1,)), strict_shape="auto")(batch(5))[
        "action"
    ].shape == (5, 1)
    batched = Composite(action=Categorical(4)).expand(5)
    assert QValueActor(MLP(3, 4), spec=batched)(batch(5))["action"].shape == (5,)


def test_epsilon_is_the_share_of_random_actions_and_anneals():
    explore = EGreedyModule(Categorical(1000), eps_init=1.0, eps_end=0.1, annealing_num_steps=1_000_000)
    explore.step(500_000)
    assert explore.eps == pytest.approx(0.55)
    rows = explore(TensorDict(action=torch.full((10_000,), -1), batch_size=[10_000]))
    assert (rows["action"] >= 0).float().mean() == pytest.approx(0.55, abs=0.02)
    explore.step(10**9)
    assert explore.eps == pytest.approx(0.1)


def test_random_policy_fills_any_batch():
    spec = Bounded(-1, 1, (2,))
    for given in (spec, spec.expand(5, 2), Composite(action=spec), Composite(action=spec).expand(5)):
        action = modules.RandomPolicy(given)(batch(5))["action"]
        assert action.shape == (5, 2)
        assert len(action.unique()) == 10


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: QValueActor(MLP(3, 4)), ValueError, "action_space"),
        (lambda: QValueModule("categorical", spec=OneHot(3)), ValueError, "agreement"),
        (lambda: QValueModule("categorical")(batch(2)), KeyError, "action_value"),
        (lambda: Actor(MLP(3, 4), safe=True), RuntimeError, "needs a spec"),
        (lambda: EGreedyModule(OneHot(3), 0.1, 0.5), ValueError, "eps_end <= eps_init"),
        (lambda: EGreedyModule(OneHot(3))(batch(2)), KeyError, "'action'"),
        (lambda: EGreedyModule(OneHot(3))(TensorDict(action=torch.zeros(4))), ValueError, r"\[4\].*\[3\]"),
        (lambda: modules.AdditiveGaussianModule()(batch(2)), RuntimeError, "no spec"),
        (lambda: modules.TanhModule(["a"], spec=Bounded(0, 1, (1,)), low=-1), ValueError, "low=-1"),
        (lambda: modules.TanhModule(["a"], spec=data.Unbounded()), ValueError, "finite bounds"),
        (lambda: modules.TanhModule(["a"], spec=data.Categorical(3)), TypeError, "spec with bounds"),
        (lambda: modules.RandomPolicy()(batch(2)), RuntimeError, "no spec"),
    ],
)
def test_bad_input_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize("safe", [False, True])
def test_safe_modules_are_torchrls(same_as_torchrl, safe):
    def run(modules, data):
        spec = data.Composite(scale=data.Bounded(0.9, 1.0, (1,)))
        first = modules.SafeModule(nn.Linear(3, 2), ["x"], ["hidden"], data.Bounded(-0.1, 0.1, (2,)), safe)
        second = modules.SafeModule(modules.NormalParamExtractor(), ["hidden"], ["loc", "scale"], spec, safe)
        both = modules.SafeSequential(first, second)
        last = modules.SafeProbabilisticModule(
            ["loc", "scale"], ["action"], distribution_class=modules.IndependentNormal, return_log_prob=True
        )
        actor = modules.SafeProbabilisticTensorDictSequential(both, last)
        assert both.spec["hidden"] == first.spec["hidden"]
        assert both.spec["loc"] is None
        assert isinstance(modules.Actor(nn.Identity()), modules.SafeModule)
        assert isinstance(actor, modules.SafeSequential)
        return actor(TensorDict(x=torch.randn(4, 3), batch_size=[4]))

    same_as_torchrl(run)


def test_a_safe_module_draws_from_its_spec():
    spec = Bounded(2, 3, (2,))
    drawn = SafeModule(nn.Identity(), ["x"], ["y"], spec).random(TensorDict(batch_size=[4]))["y"]
    assert drawn.shape == (4, 2)
    assert spec.is_in(drawn)


def test_a_safe_module_refuses_a_spec_that_it_would_not_use():
    for spec in (Bounded(0, 1, (1,)), Composite(typo=Bounded(0, 1, (1,)))):
        with pytest.raises(RuntimeError, match="describe"):
            SafeModule(nn.Identity(), ["x"], ["a", "b"], spec)


@pytest.mark.parametrize("kind", ["Categorical", "OneHot"])
@pytest.mark.parametrize("shape", [(), (6,), (2, 3)])
def test_a_distributional_actor_is_torchrls(same_as_torchrl, kind, shape):
    def run(modules, data):
        support, spec = torch.linspace(-2, 1, 5), getattr(data, kind)(4)
        actor = modules.DistributionalQValueActor(modules.MLP(3, (5, 4)), support, spec=spec)
        step = actor(TensorDict(observation=torch.randn(*shape, 3), batch_size=shape))
        return step.to_dict(), dict(actor.state_dict())

    same_as_torchrl(run)


def test_a_distributional_actor_obeys_its_mask_where_all_returns_are_negative():
    support, mask = torch.linspace(-9, -1, 5), torch.tensor([0, 1, 1, 0]).expand(20, 4)
    actor = DistributionalQValueActor(MLP(3, (5, 4)), support, spec=Categorical(4), action_mask_key="mask")
    step = actor(TensorDict(observation=torch.randn(20, 3), mask=mask, batch_size=[20]))
    expected = torch.einsum("bna,n->ba", step["action_value"].exp(), support)
    assert torch.equal(step["action"], 1 + expected[:, 1:3].argmax(-1))
    assert torch.equal(step["mask"], mask)


@pytest.mark.parametrize(
    ("outputs", "normalizes", "message"),
    [(4, True, "atoms, actions"), ((4, 5), True, "5 atoms"), ((5, 4), False, "log-probabilities")],
)
def test_a_distributional_actor_refuses_what_is_no_distribution(outputs, normalizes, message):
    actor = DistributionalQValueActor(
        MLP(3, outputs), torch.arange(5), spec=Categorical(4), make_log_softmax=normalizes
    )
    with pytest.raises((ValueError, RuntimeError), match=message):
        actor(TensorDict(observation=torch.randn(5, 3), batch_size=[5]))
