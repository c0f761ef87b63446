"""The losses beside TorchRL's, and DQN, SAC and PPO beside the same mathematics in plain torch.

Batch 128, observation 8, action 4. An actor or critic is a trunk of three layers of 128 cells and a head of
two; each library runs its own networks and distribution. ``-k "not compiled"`` skips the slow compilations.
"""

import copy
import functools
import importlib
import math
import statistics

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

BATCH, OBSERVATION, ACTION, CELLS, FEATURES, ATOMS = 128, 8, 4, 128, 64, 51
GAMMA = 0.99

CLASSES = {
    "DQN": "dqn.DQNLoss",
    "DDPG": "ddpg.DDPGLoss",
    "SAC": "sac.SACLoss",
    "REDQ": "redq.REDQLoss",
    "REDQ_deprecated": "deprecated.REDQLoss_deprecated",
    "TD3": "td3.TD3Loss",
    "CQL": "cql.CQLLoss",
    "A2C": "a2c.A2CLoss",
    "PPO": "ppo.ClipPPOLoss",
    "REINFORCE": "reinforce.ReinforceLoss",
    "IQL": "iql.IQLLoss",
}
# These are timed eagerly alone, and are no part of the geometric mean.
VARIANTS = {
    "DiscreteSAC": "DiscreteSACLoss",
    "DiscreteIQL": "DiscreteIQLLoss",
    "DiscreteCQL": "DiscreteCQLLoss",
    "CrossQ": "CrossQLoss",
    "TD3BC": "TD3BCLoss",
    "C51": "DistributionalDQNLoss",
}
DISCRETE = ("DQN", "DiscreteSAC", "DiscreteIQL", "DiscreteCQL", "C51")
ON_POLICY = ("A2C", "PPO", "REINFORCE")
PASSES = {"forward": False, "with backward": True}
COMPILE_OPTIONS = {"fullgraph": {"fullgraph": True}, "reduce-overhead": {"mode": "reduce-overhead"}}


def make_loss(name, library):
    modules, objectives = (importlib.import_module(f"{library}.{part}") for part in ("modules", "objectives"))
    module, cls = f"{library}.objectives.{(CLASSES | VARIANTS)[name]}".rsplit(".", 1)
    cls = getattr(importlib.import_module(module), cls)
    torch.manual_seed(0)

    def mlp(inputs, outputs, depth):
        return modules.MLP(in_features=inputs, out_features=outputs, depth=depth, num_cells=CELLS)

    trunk = TensorDictModule(mlp(OBSERVATION, FEATURES, 3), ["observation"], ["hidden"])

    def network(head, in_keys, out_keys):
        return TensorDictSequential(trunk, TensorDictModule(head, ["hidden", *in_keys], out_keys))

    deterministic = network(mlp(FEATURES, ACTION, 2), [], ["action"])
    stochastic = modules.ProbabilisticActor(
        network(nn.Sequential(mlp(FEATURES, 2 * ACTION, 2), NormalParamExtractor()), [], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    q = network(mlp(FEATURES + ACTION, 1, 2), ["action"], ["state_action_value"])
    v = network(mlp(FEATURES, 1, 2), [], ["state_value"])

    if name in ON_POLICY:
        return cls(stochastic, v)
    if name == "CrossQ":
        return cls(stochastic, q, target_entropy=-float(ACTION))
    if name in ("DQN", "DiscreteCQL"):
        actor = modules.QValueActor(mlp(OBSERVATION, ACTION, 3), action_space="one_hot")
        loss = cls(actor, action_space="one_hot")
    elif name == "C51":
        logits, support = mlp(OBSERVATION, (ATOMS, ACTION), 3), torch.linspace(-10, 10, ATOMS)
        loss = cls(modules.DistributionalQValueActor(logits, support, action_space="one_hot"), gamma=GAMMA)
    elif name in DISCRETE:
        key = "action_value" if name == "DiscreteSAC" else "state_action_value"
        logits, q = (network(mlp(FEATURES, ACTION, 2), [], [each]) for each in ("logits", key))
        actor = modules.ProbabilisticActor(logits, ["logits"], distribution_class=modules.OneHotCategorical)
        options = {"num_actions": ACTION} if name == "DiscreteSAC" else {"value_network": v}
        loss = cls(actor, q, action_space="one_hot", **options)
    elif name == "DDPG":
        loss = cls(deterministic, q)
    elif name in ("TD3", "TD3BC"):
        loss = cls(deterministic, q, bounds=(-1.0, 1.0))
    elif name == "IQL":
        loss = cls(stochastic, q, v)
    else:
        loss = cls(stochastic, q, target_entropy=-float(ACTION))
    objectives.SoftUpdate(loss, tau=0.005)
    return loss


def make_batch(name):
    torch.manual_seed(1)
    terminated = torch.rand(BATCH, 1) < 0.1
    following = {"observation": torch.randn(BATCH, OBSERVATION), "reward": torch.randn(BATCH, 1)}
    following |= {"done": terminated.clone(), "terminated": terminated}
    batch = TensorDict(observation=torch.randn(BATCH, OBSERVATION), next=following, batch_size=[BATCH])
    batch["action"] = 0.9 * torch.randn(BATCH, ACTION).tanh()
    if name in DISCRETE:
        batch["action"] = functional.one_hot(torch.randint(ACTION, (BATCH,)), ACTION)
    if name in ON_POLICY:
        batch["action_log_prob"] = -3 + 0.3 * torch.randn(BATCH)
        batch.update({"advantage": torch.randn(BATCH, 1), "value_target": torch.randn(BATCH, 1)})
    return batch


def update(call, parameters, backward):
    """A forward pass, and with ``backward`` the gradient of the sum of its losses."""
    if not backward:
        return call

    def forward_and_backward():
        for parameter in parameters:
            parameter.grad = None
        sum(value for key, value in call().items() if key.startswith("loss")).backward()

    return forward_and_backward


def prepared(name, library, compile_options=None):
    """A function that calls the loss, and its parameters."""
    loss, batch = make_loss(name, library), make_batch(name)
    loss(batch)
    call = loss if compile_options is None else torch.compile(loss, **compile_options)
    # A fresh TensorDict each time, as from a buffer: it holds nothing that the last call wrote.
    batch = make_batch(name)
    entries, size = dict(batch.items()), batch.batch_size
    found = (lambda: call(TensorDict._new_unsafe(entries, size))), list(loss.parameters())
    for _ in range(3):
        update(*found, backward=True)()
    return found


def plain(network):
    """The layers of a network as one ``nn.Sequential``, or one for each of its MLPs."""
    mlps = [nn.Sequential(*module) for module in network.modules() if type(module).__name__ == "MLP"]
    return mlps[0] if len(mlps) == 1 else mlps


def gaussian(head, features):
    loc, raw_scale = head(features).chunk(2, -1)
    return loc, (functional.softplus(raw_scale + math.log(math.expm1(0.99))) + 0.01).clamp_min(1e-4)


def squashed_log_prob(loc, scale, raw):
    normal = -0.5 * ((raw - loc) / scale).square() - scale.log() - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - raw - functional.softplus(-2 * raw))).sum(-1)


def squashed_sample(loc, scale):
    raw = loc + scale * torch.randn_like(loc)
    return raw.tanh(), squashed_log_prob(loc, scale, raw)


def transition(batch):
    following = batch["next"]
    flags = following["reward"].squeeze(-1), following["terminated"].squeeze(-1)
    return batch["observation"], batch["action"], following["observation"], *flags


def plain_dqn(loss, batch):
    online, target = plain(loss.value_network), plain(loss.target_value_network)
    state, action, next_state, reward, terminated = transition(batch)

    def call():
        q = (online(state) * action).sum(-1)
        with torch.no_grad():
            y = reward + GAMMA * ~terminated * target(next_state).amax(-1)
        return {"loss": functional.mse_loss(q, y), "td_error": (q.detach() - y).square()}

    return call


def plain_sac(loss, batch):
    trunk, head = plain(loss.actor_network)
    bottoms, tops = zip(*map(plain, loss.qvalue_network), strict=True)
    target_bottoms, target_tops = zip(*map(plain, loss.target_qvalue_network), strict=True)
    frozen_tops = [copy.deepcopy(top).requires_grad_(False) for top in tops]
    state, action, next_state, reward, terminated = transition(batch)
    log_alpha = loss.log_alpha

    def values(tops, features, action):
        return [top(torch.cat([x, action], -1)).squeeze(-1) for top, x in zip(tops, features, strict=True)]

    def call():
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            next_action, next_log_prob = squashed_sample(*gaussian(head, trunk(next_state)))
            next_q = values(target_tops, [bottom(next_state) for bottom in target_bottoms], next_action)
            next_value = torch.minimum(*next_q) - alpha * next_log_prob
            y = reward + GAMMA * ~terminated * next_value
        features = [bottom(state) for bottom in bottoms]
        q1, q2 = values(tops, features, action)
        new_action, log_prob = squashed_sample(*gaussian(head, trunk(state)))
        with torch.no_grad():
            features = [bottom(state) for bottom in bottoms]
        new_q = values(frozen_tops, features, new_action)
        return {
            "loss_qvalue": functional.smooth_l1_loss(q1, y) + functional.smooth_l1_loss(q2, y),
            "loss_actor": (alpha * log_prob - torch.minimum(*new_q)).mean(),
            "loss_alpha": -log_alpha * (log_prob.detach() - ACTION).mean(),
            "entropy": -log_prob.detach().mean(),
            "td_error": torch.maximum((q1.detach() - y).abs(), (q2.detach() - y).abs()),
        }

    return call


def plain_ppo(loss, batch):
    (trunk, head), (_, value_head) = plain(loss.actor_network), plain(loss.critic_network)
    state, action, old_log_prob = batch["observation"], batch["action"], batch["action_log_prob"]
    advantage, target = batch["advantage"].squeeze(-1), batch["value_target"]

    def call():
        loc, scale = gaussian(head, trunk(state))
        log_ratio = squashed_log_prob(loc, scale, action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()) - old_log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(0.8, 1.2)
        entropy = -squashed_sample(loc, scale)[1].mean()
        value = value_head(trunk(state))
        outputs = {
            "loss_objective": -torch.minimum(ratio * advantage, clipped * advantage).mean(),
            "loss_entropy": -0.01 * entropy,
            "loss_critic": functional.smooth_l1_loss(value, target),
        }
        with torch.no_grad():
            return outputs | {
                "kl_approx": -log_ratio.mean(),
                "clip_fraction": (clipped != ratio).float().mean(),
                "ESS": ratio.sum().square() / ratio.square().sum() / BATCH,
                "max_ratio": ratio.max(),
                "mean_ratio": ratio.mean(),
                "explained_variance": 1 - (target - value).var(0, correction=0) / target.var(0, correction=0),
            }

    return call


PLAIN = {"DQN": plain_dqn, "SAC": plain_sac, "PPO": plain_ppo}
LINEAR_LAYERS = {"DQN": 8, "SAC": 56, "PPO": 14}


class Products(TorchDispatchMode):
    layers = multiplications = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            self.layers += func is torch.ops.aten.addmm.default
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def work(call):
    """The linear layers that ``call`` runs forward, and the multiplications of all its matrix products."""
    with Products() as products:
        call()
    return products.layers, products.multiplications


def plain_contestant(name, backward):
    """The plain version, once it is seen to give the losses of rlrs, by the same work."""
    loss, batch = make_loss(name, "rlrs"), make_batch(name)
    call = PLAIN[name](loss, batch)
    torch.manual_seed(2)
    expected = loss(batch)
    torch.manual_seed(2)
    for key, value in call().items():
        torch.testing.assert_close(
            value, expected.get(key, batch.get(key)).view_as(value), atol=1e-4, rtol=1e-4
        )
    ours, theirs = (update(f, list(loss.parameters()), backward) for f in (lambda: loss(batch), call))
    layers, arithmetic = work(theirs)
    assert work(ours) == (layers, arithmetic)
    assert layers == LINEAR_LAYERS[name]
    return theirs


def libraries(request):
    if request.config.getoption("--no-peers"):
        return {"rlrs": "rlrs"}
    pytest.importorskip("torchrl")
    return {"rlrs": "rlrs", "TorchRL": "torchrl"}


@pytest.fixture(scope="module")
def measured():
    """The times of the races so far, by label."""
    return {}


@pytest.fixture
def report(report, measured):
    def add(label, seconds, targets=None):
        measured[label] = seconds
        report(label, seconds, targets)

    return add


@pytest.mark.parametrize("name", CLASSES | VARIANTS)
@pytest.mark.parametrize("passes", PASSES)
def test_eager(race, report, request, measured, name, passes):
    backward, racers = PASSES[passes], libraries(request)
    contestants = {label: update(*prepared(name, library), backward) for label, library in racers.items()}
    if name in PLAIN:
        contestants["plain torch"] = plain_contestant(name, backward)
    labels = {each: f"{each} loss, {passes}, eager" for each in CLASSES}
    race(f"{name} loss, {passes}, eager", contestants, {"TorchRL": 1})
    if name in CLASSES and all(label in measured for label in labels.values()):
        means = {
            racer: statistics.geometric_mean(measured[label][racer] for label in labels.values())
            for racer in racers
        }
        report(f"geometric mean of the eleven losses, {passes}, eager", means, {"TorchRL": 1})


@functools.lru_cache(maxsize=1)
def compiled(name, mode, racers):
    """Each library's compiled loss, which serves both passes, and a remark for the label."""
    torch.compiler.reset()
    found, remark = {"rlrs": prepared(name, "rlrs", COMPILE_OPTIONS[mode])}, ""
    if "TorchRL" in racers:
        try:
            found["TorchRL"] = prepared(name, "torchrl", COMPILE_OPTIONS[mode])
        except torch._dynamo.exc.TorchDynamoException as error:
            remark = f"; TorchRL does not compile ({type(error).__name__})"
    return found, remark


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("mode", COMPILE_OPTIONS)
@pytest.mark.parametrize("name", CLASSES)
def test_compiled(race, request, name, mode, passes):
    found, remark = compiled(name, mode, tuple(libraries(request)))
    contestants = {label: update(*each, PASSES[passes]) for label, each in found.items()}
    race(f"{name} loss, {passes}, compiled ({mode}){remark}", contestants, {"TorchRL": 1})
