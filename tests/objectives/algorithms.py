"""Small networks and batches for each loss, built alike for rlrs and for TorchRL."""

import importlib

import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn

OBSERVATION, ACTION, HIDDEN, ROWS, ATOMS = 5, 2, 6, 8, 7

CLASSES = {
    "dqn": "dqn.DQNLoss",
    "ddpg": "ddpg.DDPGLoss",
    "sac": "sac.SACLoss",
    "sac_v1": "sac.SACLoss",
    "redq": "redq.REDQLoss",
    "redq_deprecated": "deprecated.REDQLoss_deprecated",
    "td3": "td3.TD3Loss",
    "cql": "cql.CQLLoss",
    "iql": "iql.IQLLoss",
    "a2c": "a2c.A2CLoss",
    "ppo": "ppo.PPOLoss",
    "clip_ppo": "ppo.ClipPPOLoss",
    "reinforce": "reinforce.ReinforceLoss",
}
#: Those of the first releases. The tests of stored files and of the compiler keep to these.
FIRST = list(CLASSES)
CLASSES |= {
    "discrete_sac": "DiscreteSACLoss",
    "discrete_iql": "DiscreteIQLLoss",
    "discrete_cql": "DiscreteCQLLoss",
    "crossq": "CrossQLoss",
    "td3_bc": "TD3BCLoss",
    "c51": "DistributionalDQNLoss",
}
ALL = list(CLASSES)
Q_LEARNING = ["dqn", "discrete_cql", "c51"]
DISCRETE = [*Q_LEARNING, "discrete_sac", "discrete_iql"]
ON_POLICY = ["a2c", "ppo", "clip_ppo", "reinforce"]
OFF_POLICY = [name for name in ALL if name not in ON_POLICY]
WITH_TARGETS = [name for name in OFF_POLICY if name != "crossq"]
ACTOR_CRITIC = [name for name in ALL if name not in Q_LEARNING]


class FixedNoise(torch.distributions.Distribution):
    """A diagonal normal whose noise is a function of its mean, so that no order of draws can matter."""

    has_rsample = True

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def rsample(self, sample_shape=()):
        action = self.loc + self.scale * torch.sin(3 * self.loc.detach() + 1)
        return action.expand(*sample_shape, *action.shape)

    def log_prob(self, action):
        return (-0.5 * ((action - self.loc) / self.scale) ** 2 - self.scale.log() - 0.919).sum(-1)

    @property
    def deterministic_sample(self):
        return self.loc


class Joined(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))

    def forward(self, *inputs):
        return self.layers(torch.cat(inputs, -1))


def networks(trunk="separate", distribution=FixedNoise):
    """``trunk`` is "separate", "shared" (all networks run it) or "actor" (critics read its output)."""
    key, size, before = "observation", OBSERVATION, []
    if trunk != "separate":
        layers = nn.Sequential(nn.Linear(OBSERVATION, HIDDEN), nn.Tanh())
        key, size, before = "hidden", HIDDEN, [TensorDictModule(layers, ["observation"], ["hidden"])]
    before_critic = before if trunk == "shared" else []
    head = nn.Sequential(Joined(size, 2 * ACTION), NormalParamExtractor())
    return {
        "stochastic": ProbabilisticTensorDictSequential(
            *before,
            TensorDictModule(head, [key], ["loc", "scale"]),
            ProbabilisticTensorDictModule(
                ["loc", "scale"], ["action"], distribution_class=distribution, return_log_prob=True
            ),
        ),
        "deterministic": TensorDictSequential(
            *before, TensorDictModule(Joined(size, ACTION), [key], ["action"])
        ),
        "q": TensorDictSequential(
            *before_critic,
            TensorDictModule(Joined(size + ACTION, 1), [key, "action"], ["state_action_value"]),
        ),
        "v": TensorDictSequential(*before_critic, TensorDictModule(Joined(size, 1), [key], ["state_value"])),
    }


def loss_class(name, library="rlrs"):
    module, cls = f"{library}.objectives.{CLASSES[name]}".rsplit(".", 1)
    return getattr(importlib.import_module(module), cls)


def discrete_networks(nets, key, space, modules):
    """An actor and a critic for three actions, on the trunks and the devices of those in ``nets``."""
    *before, layer, _ = nets["stochastic"].module
    first, reads = layer.module[0].layers[0], layer.in_keys
    logits, values = (Joined(first.in_features, 3).to(first.weight.device) for _ in range(2))
    kind = torch.distributions.Categorical if space == "categorical" else modules.OneHotCategorical
    head = ProbabilisticTensorDictModule(
        ["logits"], ["action"], distribution_class=kind, distribution_kwargs={"validate_args": False}
    )
    return [
        ProbabilisticTensorDictSequential(*before, TensorDictModule(logits, reads, ["logits"]), head),
        TensorDictSequential(*nets["q"].module[:-1], TensorDictModule(values, reads, [key])),
    ]


def make_loss(name, library="rlrs", trunk="separate", nets=None, **options):
    torch.manual_seed(0)
    nets = {**networks(trunk), **(nets or {})}
    modules, device = importlib.import_module(f"{library}.modules"), next(nets["v"].parameters()).device
    space = options.setdefault("action_space", "categorical") if name in DISCRETE else None
    if name == "c51":
        network = nn.Sequential(Joined(OBSERVATION, 3 * ATOMS), nn.Unflatten(-1, (ATOMS, 3)))
        actor = modules.DistributionalQValueActor(network, torch.linspace(-2, 2, ATOMS), action_space=space)
        arguments = [actor.to(device)]
        del options["action_space"]
        options.setdefault("gamma", 0.99)
    elif name in Q_LEARNING:
        arguments = [modules.QValueActor(Joined(OBSERVATION, 3).to(device), action_space=space)]
    elif name == "discrete_sac":
        arguments = discrete_networks(nets, "action_value", space, modules)
        options = {"num_actions": 3, "alpha_init": 0.7, **options}
    elif name == "discrete_iql":
        arguments = [*discrete_networks(nets, "state_action_value", space, modules), nets["v"]]
    elif name in ("ddpg", "td3", "td3_bc"):
        arguments = [nets["deterministic"], nets["q"]]
    elif name in ON_POLICY:
        arguments = [nets["stochastic"], nets["v"]]
    else:
        arguments = [nets["stochastic"], nets["q"], *([nets["v"]] if name in ("iql", "sac_v1") else [])]
    if name in ("sac", "sac_v1", "redq", "redq_deprecated", "cql", "crossq"):
        options = {"target_entropy": -2.0, "alpha_init": 0.7, **options}
    if name.startswith("redq"):
        options.setdefault("num_qvalue_nets", 4)
    if name in ("td3", "td3_bc") and "action_spec" not in options:
        options.setdefault("bounds", (-0.4, 0.4))
    return loss_class(name, library)(*arguments, **options)


def make_batch(name, shape=(ROWS,), seed=1, action_space="categorical"):
    generator = torch.Generator().manual_seed(seed)

    def normal(*features):
        return torch.randn(*shape, *features, generator=generator)

    terminated = normal(1) > 0.7
    following = {"observation": normal(OBSERVATION), "reward": normal(1), "terminated": terminated}
    following["done"] = terminated | (normal(1) > 0.7)
    batch = TensorDict(observation=normal(OBSERVATION), next=following, batch_size=shape)
    batch["action"] = 0.9 * normal(ACTION).tanh()
    if name in DISCRETE:
        action = normal(3).argmax(-1)
        batch["action"] = action if action_space == "categorical" else nn.functional.one_hot(action, 3)
    if name in ON_POLICY:
        batch["action_log_prob"] = -2 + 0.4 * normal()
        batch.update({key: normal(1) for key in ("advantage", "value_target", "state_value")})
    return batch


def loss_terms(outputs):
    return {key: value for key, value in outputs.items() if key.startswith("loss")}


def total(outputs):
    return sum(term.sum() for term in loss_terms(outputs).values())


def nudge(parameters, size=0.1):
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(size * torch.randn_like(parameter))
