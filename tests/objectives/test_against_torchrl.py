"""With the same weights, batch and noise, outputs and gradients are those of TorchRL."""

import inspect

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

import rlrs.modules

from .algorithms import (
    ACTION,
    ACTOR_CRITIC,
    ALL,
    DISCRETE,
    HIDDEN,
    OBSERVATION,
    OFF_POLICY,
    ON_POLICY,
    ROWS,
    FixedNoise,
    Joined,
    loss_class,
    loss_terms,
    make_batch,
    make_loss,
    networks,
)

torchrl_modules = pytest.importorskip("torchrl.modules")
pytestmark = pytest.mark.filterwarnings("ignore")

NETWORKS = ["actor_network", "qvalue_network", "value_network", "critic_network"]
ESTIMATED = ["advantage", "value_target", "state_value"]


def close(ours, theirs, what):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5, msg=lambda text: f"{what}: {text}")


def twins(ours, theirs, attribute):
    """Each tensor of TorchRL's parameter set with ours: one for each member, where it stacks an ensemble."""
    if getattr(theirs, attribute, None) is None:
        return
    mine, other = getattr(ours, attribute), getattr(theirs, attribute)
    for key, tensor in other.flatten_keys().items():
        members = [mine[str(i)] for i in range(len(other))] if other.ndim else [mine]
        if "0" in mine.keys() and not other.ndim:  # noqa: SIM118
            members = [mine["0"]]
        yield f"{attribute}.{key}", [member.flatten_keys()[key] for member in members], tensor


def move_targets(ours, theirs):
    """Make the targets differ from the online networks, alike on both sides."""
    for network in NETWORKS:
        if f"target_{network}_params" in theirs._modules:
            for _, members, tensor in twins(ours, theirs, f"target_{network}_params"):
                moved = tensor + 0.1 * torch.randn(members[0].shape)
                tensor.data = moved
                for member, values in zip(members, moved.reshape(-1, *members[0].shape), strict=True):
                    member.data.copy_(values)


def gradients(term, tensors):
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found = {}
    if term.requires_grad:
        grads = torch.autograd.grad(term.sum(), wanted, retain_graph=True, allow_unused=True)
        found = {id(tensor): grad for tensor, grad in zip(wanted, grads, strict=True) if grad is not None}
    return [found.get(id(tensor), torch.zeros_like(tensor)) for tensor in tensors]


def assert_same(ours, theirs, batch, *, moved=True):
    # TorchRL's discrete CQL never reads its target.
    if moved and not isinstance(ours, loss_class("discrete_cql")):
        move_targets(ours, theirs)
    our_batch, their_batch = batch.clone(), batch.clone()
    torch.manual_seed(2)
    got = ours(our_batch)
    torch.manual_seed(2)
    expected = theirs(their_batch)

    assert got.batch_size == expected.batch_size
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    assert list(loss_terms(got)) == list(loss_terms(expected))  # Programs step optimizers in this order.
    for key, value in expected.items(True, True):
        close(got[key], value, key)
    if "td_error" in their_batch:
        close(our_batch["td_error"], their_batch["td_error"].detach(), "td_error")

    pairs = [pair for network in NETWORKS for pair in twins(ours, theirs, f"{network}_params")]
    for name in ("log_alpha", "log_alpha_prime"):
        if hasattr(theirs, name):
            pairs.append((name, [getattr(ours, name)], getattr(theirs, name)))
    for key, term in loss_terms(expected).items():
        their_grads = gradients(term, [tensor for _, _, tensor in pairs])
        our_grads = iter(gradients(got[key], [member for _, members, _ in pairs for member in members]))
        for (name, members, _), grad in zip(pairs, their_grads, strict=True):
            stacked = torch.stack([next(our_grads) for _ in members])
            close(stacked.reshape(grad.shape), grad, f"d {key} / d {name}")


def both(name, **options):
    return [make_loss(name, library, **options) for library in ("rlrs", "torchrl")]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_separate_networks(name, reduction):
    assert_same(*both(name, reduction=reduction), make_batch(name))


@pytest.mark.parametrize("name", ACTOR_CRITIC)
@pytest.mark.parametrize("separate_losses", [False, True])
def test_shared_trunk(name, separate_losses):
    options = {} if name == "cql" else {"separate_losses": separate_losses}
    # TorchRL runs one trunk for the target actor and the target critic together in these two.
    moved = name not in ("ddpg", "sac_v1")
    assert_same(*both(name, trunk="shared", **options), make_batch(name), moved=moved)


@pytest.mark.parametrize("name", ["ppo", "clip_ppo", "sac", "td3", "ddpg"])
@pytest.mark.parametrize("separate_losses", [False, True])
def test_critic_that_reads_the_actors_features(name, separate_losses):
    batch = make_batch(name).set("hidden", torch.randn(ROWS, HIDDEN))
    assert_same(*both(name, trunk="actor", separate_losses=separate_losses), batch)


@pytest.mark.parametrize("name", OFF_POLICY)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_priority_weights_and_mask(name, reduction):
    batch = make_batch(name).set("priority_weight", torch.rand(ROWS))
    if name != "td3_bc":  # TorchRL's clones masked rows too.
        batch["collector", "mask"] = torch.arange(ROWS) % 3 > 0
    assert_same(*both(name, reduction=reduction), batch)


@pytest.mark.parametrize("name", ON_POLICY)
def test_mask(name):
    batch = make_batch(name)
    batch["collector", "mask"] = torch.arange(ROWS) % 3 > 0
    assert_same(*both(name), batch)


@pytest.mark.parametrize(
    "name",
    ["dqn", "ddpg", "sac", "sac_v1", "td3", "cql", "discrete_sac", "discrete_cql", "crossq", "td3_bc", "c51"],
)
def test_n_step_rows(name):
    batch = make_batch(name).set("steps_to_next_obs", torch.randint(1, 4, (ROWS, 1)))
    assert_same(*both(name), batch)


@pytest.mark.parametrize("name", [name for name in ALL if name != "c51"])
def test_trajectories_with_another_estimator(name):
    ours, theirs = both(name)
    for loss in (ours, theirs):
        loss.make_value_estimator("TDLambda", gamma=0.9, lmbda=0.7)
    assert_same(ours, theirs, make_batch(name, (4, 3)).exclude(*ESTIMATED))


@pytest.mark.parametrize("name", ON_POLICY)
def test_advantage_is_estimated_when_absent(name):
    options = {"delay_value": True} if name == "reinforce" else {}
    assert_same(*both(name, **options), make_batch(name).exclude(*ESTIMATED))


OPTIONS = [
    ("dqn", {"double_dqn": True}),
    ("dqn", {"double_dqn": True, "action_space": "one_hot", "loss_function": "l1"}),
    ("dqn", {"delay_value": False, "action_space": "one_hot"}),
    ("ddpg", {"delay_actor": True, "loss_function": "smooth_l1"}),
    ("ddpg", {"delay_value": False}),
    ("sac", {"num_qvalue_nets": 3, "delay_actor": True, "loss_function": "l2", "max_alpha": 0.5}),
    ("sac", {"delay_qvalue": False, "fixed_alpha": True, "min_alpha": 0.9}),
    ("sac", {"skip_done_states": True}),
    ("sac_v1", {"delay_actor": True, "delay_value": False}),
    ("td3", {"delay_actor": False, "num_qvalue_nets": 3, "policy_noise": 1.0, "noise_clip": 0.1}),
    ("redq", {"sub_sample_len": 3, "max_alpha": 0.5, "delay_qvalue": False}),
    ("redq_deprecated", {"sub_sample_len": 1, "max_alpha": 0.5}),
    ("cql", {"with_lagrange": True, "lagrange_thresh": 2.0, "temperature": 0.5, "min_q_weight": 3.0}),
    ("cql", {"max_q_backup": True, "num_random": 3}),
    ("cql", {"deterministic_backup": False, "with_lagrange": True, "reduction": "sum"}),
    ("iql", {"expectile": 0.8, "temperature": 30.0}),
    ("iql", {"num_qvalue_nets": 1}),
    ("discrete_sac", {"action_space": "one_hot", "num_qvalue_nets": 3, "target_entropy_weight": 0.3}),
    (
        "discrete_sac",
        {"skip_done_states": True, "delay_qvalue": False, "target_entropy": 0.2, "max_alpha": 0.5},
    ),
    (
        "discrete_iql",
        {"action_space": "one_hot", "expectile": 0.8, "temperature": 30.0, "num_qvalue_nets": 3},
    ),
    ("discrete_cql", {"action_space": "one_hot", "loss_function": "l1", "delay_value": False}),
    ("crossq", {"num_qvalue_nets": 3, "loss_function": "l2", "min_alpha": 0.9, "fixed_alpha": True}),
    ("td3_bc", {"alpha": 0.5, "delay_actor": False, "policy_noise": 1.0, "noise_clip": 0.1}),
    ("c51", {"action_space": "one_hot", "delay_value": False, "gamma": 0.5}),
    ("a2c", {"clip_value": 0.3, "critic_coeff": 0.5, "entropy_coeff": 0.2, "samples_mc_entropy": 3}),
    ("a2c", {"critic_coeff": None, "entropy_coeff": 0.0}),
    ("reinforce", {"clip_value": 0.3, "loss_critic_type": "l2"}),
    ("ppo", {"normalize_advantage": True, "entropy_bonus": False, "max_importance_ratio": 1.1}),
    ("ppo", {"critic_coeff": 0.0, "delay_actor": True}),
    ("clip_ppo", {"clip_value": True, "clip_epsilon": 0.1, "log_explained_variance": False}),
    ("clip_ppo", {"clip_epsilon": (0.1, 0.4), "delay_actor": True, "max_importance_ratio": 1.2}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options(name, options):
    batch = make_batch(name, action_space=options.get("action_space", "categorical"))
    assert_same(*both(name, **options), batch)


def test_crossq_with_batch_renormalization():
    losses = []
    for library, modules in (("rlrs", rlrs.modules), ("torchrl", torchrl_modules)):
        torch.manual_seed(0)
        norm = {
            "norm_class": modules.BatchRenorm1d,
            "norm_kwargs": {"num_features": HIDDEN, "warmup_steps": 0},
        }
        critic = modules.MLP(OBSERVATION + ACTION, 1, num_cells=[HIDDEN], **norm)
        nets = {"q": modules.ValueOperator(critic, ["observation", "action"])}
        losses.append(make_loss("crossq", library, nets=nets))
    for seed in range(3):
        assert_same(*losses, make_batch("crossq", seed=seed))
    for name, members, tensor in twins(*losses, "qvalue_network_params"):
        close(torch.stack(members), tensor, name)


def test_discrete_sac_for_agents_in_a_group():
    losses = []
    for library, modules in (("rlrs", rlrs.modules), ("torchrl", torchrl_modules)):
        torch.manual_seed(0)
        logits, critic = (
            TensorDictModule(Joined(OBSERVATION, 3), [("agents", "observation")], [("agents", key)])
            for key in ("logits", "action_value")
        )
        actor = modules.ProbabilisticActor(
            logits,
            [("agents", "logits")],
            [("agents", "action")],
            distribution_class=distributions.Categorical,
        )
        specs = pytest.importorskip(f"{library}.data")
        space = specs.Composite(agents=specs.Composite(action=specs.Categorical(3, (2,)), shape=[2]))
        loss = loss_class("discrete_sac", library)(actor, critic, action_space=space, num_actions=3)
        fields = ["action", "action_value", "reward", "done", "terminated"]
        loss.set_keys(**{field: ("agents", field) for field in fields})
        losses.append(loss)
    agents = make_batch("discrete_sac", (4, 2))
    following = agents.pop("next")
    assert_same(*losses, TensorDict(agents=agents, next={"agents": following}, batch_size=4))


def test_advantages_normalized_for_each_agent():
    losses = both("clip_ppo", normalize_advantage=True, normalize_advantage_exclude_dims=(-2,))
    batch = make_batch("clip_ppo", (4, 3))
    batch.batch_size = [4]
    assert_same(*losses, batch)


@pytest.mark.parametrize(
    "name", [name for name in ACTOR_CRITIC if name not in ("ddpg", "td3", "td3_bc", *DISCRETE)]
)
@pytest.mark.parametrize("actors", ["rlrs", "torchrl"])
def test_one_seed_gives_the_same_draws_from_tanh_normal(name, actors):
    losses = []
    for library, modules in (("rlrs", actors), ("torchrl", "torchrl")):
        modules = {"rlrs": rlrs.modules, "torchrl": torchrl_modules}[modules]
        torch.manual_seed(0)
        actor = modules.ProbabilisticActor(
            networks()["stochastic"][0],
            in_keys=["loc", "scale"],
            distribution_class=modules.TanhNormal,
            return_log_prob=True,
        )
        losses.append(make_loss(name, library, nets={"stochastic": actor}))
    assert_same(*losses, make_batch(name))


@pytest.mark.parametrize("name", ["clip_ppo", "a2c", "reinforce"])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("actors", ["rlrs", "torchrl"])
def test_discrete_actor_value_operator(name, one_hot, actors):
    losses = []
    for library, source in (("rlrs", actors), ("torchrl", "torchrl")):
        modules = {"rlrs": rlrs.modules, "torchrl": torchrl_modules}[source]
        torch.manual_seed(0)
        joint = modules.ActorValueOperator(
            TensorDictModule(Joined(OBSERVATION, HIDDEN), ["observation"], ["hidden"]),
            modules.ProbabilisticActor(
                TensorDictModule(Joined(HIDDEN, 3), ["hidden"], ["logits"]),
                in_keys=["logits"],
                distribution_class=modules.OneHotCategorical if one_hot else distributions.Categorical,
                return_log_prob=True,
            ),
            modules.ValueOperator(Joined(HIDDEN, 1), in_keys=["hidden"]),
        )
        nets = {"stochastic": joint.get_policy_operator(), "v": joint.get_value_operator()}
        losses.append(make_loss(name, library, nets=nets))
    action = make_batch("dqn", action_space="one_hot" if one_hot else "categorical")["action"]
    assert_same(*losses, make_batch(name).set("action", action))


@pytest.mark.parametrize("name", ["ddpg", "sac", "clip_ppo"])
def test_agents_in_a_group_of_their_own(name):
    def inside(*keys):
        return [("agents", key) for key in keys]

    losses = []
    for library in ("rlrs", "torchrl"):
        torch.manual_seed(0)
        plain = {key: network[0] for key, network in networks().items()}
        nets = {
            key: TensorDictModule(leaf.module, inside(*leaf.in_keys), inside(*leaf.out_keys))
            for key, leaf in plain.items()
        }
        head = ProbabilisticTensorDictModule(
            inside("loc", "scale"), inside("action"), distribution_class=FixedNoise, return_log_prob=True
        )
        nets["stochastic"] = ProbabilisticTensorDictSequential(nets["stochastic"], head)
        loss = make_loss(name, library, nets=nets)
        fields = ["reward", "done", "terminated", "value" if name == "clip_ppo" else "state_action_value"]
        loss.set_keys(**{field: ("agents", getattr(loss.tensor_keys, field)) for field in fields})
        losses.append(loss)
    agents = make_batch(name, (4, 3)).exclude(*ESTIMATED)
    following = agents.pop("next")
    assert_same(*losses, TensorDict(agents=agents, next={"agents": following}, batch_size=4))


def two_headed_actor():
    torch.manual_seed(0)
    return ProbabilisticTensorDictSequential(
        TensorDictModule(Joined(OBSERVATION, 3), ["observation"], [("params", "move", "logits")]),
        TensorDictModule(Joined(OBSERVATION, ACTION), ["observation"], [("params", "fire", "logits")]),
        ProbabilisticTensorDictModule(
            ["params"],
            distribution_class=CompositeDistribution,
            distribution_kwargs={
                "distribution_map": {"move": distributions.Categorical, "fire": distributions.Bernoulli}
            },
            return_log_prob=True,
        ),
    )


@pytest.mark.parametrize("coefficient", [0.1, {"move_entropy": 0.1, "fire_entropy": 0.3}])
def test_actor_with_two_heads(coefficient):
    batch = make_batch("ppo").exclude("action", "action_log_prob")
    batch.update({"move": torch.randint(3, (ROWS,)), "move_log_prob": -torch.rand(ROWS)})
    batch.update({"fire": torch.rand(ROWS, ACTION).round(), "fire_log_prob": -torch.rand(ROWS, ACTION)})
    ours, theirs = (
        make_loss("clip_ppo", library, nets={"stochastic": two_headed_actor()}, entropy_coeff=coefficient)
        for library in ("rlrs", "torchrl")
    )
    got = ours(batch)
    heads = ours.actor_network.get_dist(batch.copy()).dists
    move, fire = heads["move"].entropy().mean(), heads["fire"].entropy().sum(-1).mean()
    close(got["entropy"], move + fire, "entropy")
    close(got["loss_entropy"], -0.1 * move - (0.1 if coefficient == 0.1 else 0.3) * fire, "loss_entropy")
    theirs.entropy_bonus = False
    expected = theirs(batch)
    for key in ("loss_objective", "kl_approx", "clip_fraction", "ESS"):
        close(got[key], expected[key], key)


@pytest.mark.parametrize("name", ["sac", "td3", "redq", "cql", "iql"])
def test_list_of_critics(name):
    losses = []
    for library in ("rlrs", "torchrl"):
        torch.manual_seed(5)
        critics = [networks()["q"] for _ in range(4 if name == "redq" else 2)]
        losses.append(make_loss(name, library, nets={"q": critics}))
    assert_same(*losses, make_batch(name))


def test_plain_module_as_the_q_network():
    losses = []
    for library in ("rlrs", "torchrl"):
        torch.manual_seed(0)
        losses.append(loss_class("dqn", library)(nn.Linear(OBSERVATION, 3), action_space="one_hot"))
    assert_same(*losses, make_batch("dqn", action_space="one_hot"))


@pytest.mark.parametrize("name", ALL)
def test_arguments_keys_and_defaults(name):
    def arguments(library):
        classes = [loss_class(name, library), *([loss_class("ppo", library)] if name == "clip_ppo" else [])]
        found = [p for cls in classes for p in inspect.signature(cls.__init__).parameters.values()]
        positional = [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
        return positional, {p.name: p.default for p in found if p.default is not p.empty}

    (our_order, our_defaults), (their_order, their_defaults) = arguments("rlrs"), arguments("torchrl")
    assert our_order == their_order
    assert our_defaults.items() >= their_defaults.items()
    ours, theirs = both(name)
    assert vars(ours.tensor_keys) == vars(theirs.tensor_keys)
    assert ours.out_keys == (["loss"] if name == "c51" else theirs.out_keys)


@pytest.mark.parametrize("library", ["rlrs", "torchrl"])
def test_dqn_knows_a_spec_by_its_class_and_not_by_its_name(library):
    specs, make = pytest.importorskip(f"{library}.data"), loss_class("dqn")
    for spec, size, encoding in [
        (specs.OneHot, 3, "one_hot"),
        (specs.MultiOneHot, [2, 3], "mult_one_hot"),
        (specs.Binary, 3, "binary"),
        (specs.Categorical, 3, "categorical"),
    ]:
        for cls in (spec, type("Mine", (spec,), {})):
            network = TensorDictModule(nn.Linear(5, 3), ["observation"], ["action_value"])
            assert make(network, action_space=cls(size)).action_space == encoding
    for spec in (specs.MultiCategorical([2, 3]), type("OneHot", (), {})()):
        with pytest.raises(ValueError, match="Cannot tell how actions are encoded"):
            make(network, action_space=spec)
