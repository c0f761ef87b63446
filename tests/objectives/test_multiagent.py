"""Losses on a group of agents, with keys as multi-agent programs set them."""

import importlib

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.modules import VDNMixer
from rlrs.objectives import QMixerLoss, SoftUpdate
from tests.capture.twins import replayed, snapshot
from tests.objectives.algorithms import FixedNoise

AGENTS, ACTIONS = 3, 4
GROUP_KEYS = {name: ("team", name) for name in ("reward", "done", "terminated")}
LOSSES = ["qmix", "vdn", "dqn", "ppo", "ddpg", "sac"]


def key(name):
    return ("team", name)


def make_batch(name, seed=0, shape=(2, 5), encoding="categorical"):
    generator = torch.Generator().manual_seed(seed)

    def group(**entries):
        mask = torch.rand(*shape, AGENTS, ACTIONS, generator=generator) < 0.6
        entries |= {
            "observation": normal(AGENTS, 6),
            "action_mask": mask.index_fill(-1, torch.tensor(0), True),
        }
        return TensorDict(entries, [*shape, AGENTS])

    def normal(*size):
        return torch.randn(*shape, *size, generator=generator)

    def outcome(*size):
        done = normal(*size) > 0.5
        return {"reward": normal(*size), "done": done, "terminated": done & (normal(*size) > 0)}

    team, action = group(action_log_prob=normal(AGENTS) / 10 - 1), normal(AGENTS, 2).tanh()
    if name in ("qmix", "vdn", "dqn"):
        action = (normal(AGENTS, ACTIONS) + 100 * team["action_mask"]).argmax(-1)
        action = action if encoding == "categorical" else nn.functional.one_hot(action, ACTIONS)
    now = {"team": team.set("action", action), "state": normal(5)}
    after = {"team": group(**outcome(AGENTS, 1)), "state": normal(5), **outcome(1)}
    after["team"]["done"] |= after["done"].unsqueeze(-2)  # Or else TorchRL's traces run on.
    return TensorDict({**now, "next": TensorDict(after, shape)}, shape)


def make_loss(name, library="rlrs", shared=False, encoding="categorical", masked=False, **options):
    modules, objectives = (importlib.import_module(f"{library}.{part}") for part in ("modules", "objectives"))
    torch.manual_seed(0)

    def network(inputs, outputs, in_keys, out_keys, *more, centralized=False):
        net = modules.MultiAgentMLP(
            inputs, outputs, AGENTS, centralized=centralized, share_params=shared, num_cells=[8]
        )
        return TensorDictModule(
            nn.Sequential(net, *more) if more else net, [*map(key, in_keys)], [*map(key, out_keys)]
        )

    def critic():
        return network(8, 1, ["observation", "action"], ["state_action_value"], centralized=True)

    if name in ("qmix", "vdn", "dqn"):
        keys = {"action_value": key("action_value"), "action": key("action")}
        greedy = modules.QValueModule(
            encoding,
            key("action_value"),
            key("action_mask") if masked else None,
            [key("action"), key("action_value"), key("chosen")],
        )
        local = TensorDictSequential(network(6, ACTIONS, ["observation"], ["action_value"]), greedy)
        if name == "dqn":
            loss = objectives.DQNLoss(local, action_space=encoding, **options)
            keys |= {"value": key("chosen"), "priority": key("td_error"), **GROUP_KEYS}
        else:
            if name == "qmix":
                mixer = TensorDictModule(
                    modules.QMixer((5,), 4, AGENTS, "cpu"), [key("chosen"), "state"], ["q"]
                )
            else:
                mixer = TensorDictModule(modules.VDNMixer(AGENTS, "cpu"), [key("chosen")], ["q"])
            loss = objectives.QMixerLoss(local, mixer, action_space=encoding, **options)
            keys |= {"local_value": key("chosen"), "global_value": "q"}
    elif name == "ddpg":
        loss = objectives.DDPGLoss(network(6, 2, ["observation"], ["action"]), critic())
        keys = {"state_action_value": key("state_action_value"), "priority": key("td_error"), **GROUP_KEYS}
    else:
        actor = modules.ProbabilisticActor(
            network(6, 4, ["observation"], ["loc", "scale"], NormalParamExtractor()),
            in_keys=[key("loc"), key("scale")],
            out_keys=[key("action")],
            distribution_class=FixedNoise,
            return_log_prob=True,
        )
        keys = {"action": key("action"), **GROUP_KEYS}
        if name == "sac":
            data = importlib.import_module(f"{library}.data")
            spec = data.Composite(
                team=data.Composite(action=data.Bounded(-1, 1, (AGENTS, 2)), shape=(AGENTS,))
            )
            loss = objectives.SACLoss(actor, [critic(), critic()], action_spec=spec)
            keys |= {"state_action_value": key("state_action_value"), "priority": key("td_error")}
        else:
            value = network(6, 1, ["observation"], ["state_value"], centralized=True)
            normalized = {"normalize_advantage": True, "normalize_advantage_exclude_dims": [-2]}
            loss = objectives.ClipPPOLoss(actor, value, entropy_bonus=False, **normalized)
            keys |= {
                "value": key("state_value"),
                "advantage": key("advantage"),
                "value_target": key("target"),
            }
    loss.set_keys(**keys)
    return loss


def total(terms):
    return sum(value for name, value in terms.items() if name.startswith("loss"))


def outcome(name, library, estimator=None, weights=False, **options):
    loss = make_loss(name, library, **options)
    batch = make_batch(name, encoding=options.get("encoding", "categorical"))
    objectives = importlib.import_module(f"{library}.objectives")
    loss.make_value_estimator(estimator and objectives.ValueEstimators[estimator], gamma=0.9)
    if weights:
        batch["priority_weight"] = torch.linspace(0.1, 1, 10).view(2, 5)
    trained = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in trained if name != "ppo" else ():
            parameter.mul_(1.5)  # Away from the targets.
    terms = loss(batch)
    total(terms).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in trained]).sort().values
    names = [name for name in terms.keys() if name.startswith("loss")]  # noqa: SIM118
    errors = [batch.get(where, None) for where in ("td_error", key("td_error"))]
    return names, [[terms[name] for name in names], gradient, errors]


CASES = [
    *[(name, {"shared": True}) for name in LOSSES],
    *[(name, {}) for name in LOSSES if name != "sac"],  # TorchRL cannot stack critics that are unshared.
    ("qmix", {"encoding": "one_hot", "loss_function": "smooth_l1"}),
    ("qmix", {"masked": True, "weights": True}),
    ("qmix", {"delay_value": False}),
    ("qmix", {"estimator": "TDLambda"}),
    ("vdn", {"estimator": "TD1"}),
    ("dqn", {"masked": True, "double_dqn": True}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_losses_gradients_and_errors_are_torchrls_and_in_its_order(name, options):
    pytest.importorskip("torchrl")
    (our_names, ours), (their_names, theirs) = (
        outcome(name, each, **options) for each in ("rlrs", "torchrl")
    )
    assert our_names == their_names
    assert ours[1].isfinite().all()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_vdn_is_its_equation_with_masks_and_n_step_rows():
    loss, batch = make_loss("vdn", masked=True), make_batch("vdn", shape=(7,))
    batch["steps_to_next_obs"] = torch.arange(1, 8).view(7, 1)
    loss.make_value_estimator(gamma=0.5)
    net, expected = loss.local_value_network[0].module, []
    for row in batch:
        now, after = net(row["team", "observation"]), net(row["next", "team", "observation"])
        q = sum(now[agent, action] for agent, action in enumerate(row["team", "action"]))
        best = sum(
            after[agent, allowed].max() for agent, allowed in enumerate(row["next", "team", "action_mask"])
        )
        bootstrap = 0 if row["next", "terminated"] else 0.5 ** row["steps_to_next_obs"] * best
        expected.append((q - row["next", "reward"] - bootstrap) ** 2)
    torch.testing.assert_close(loss(batch)["loss"], torch.stack(expected).mean())
    torch.testing.assert_close(batch["td_error"], torch.stack(expected))


def test_a_plain_mixer_reads_the_default_key_and_other_keys_are_not_mixed_up():
    local = make_loss("vdn").local_value_network
    loss = QMixerLoss(local, VDNMixer(AGENTS))
    assert loss.mixer_network.in_keys == [("agents", "chosen_action_value")]
    loss.set_keys(action=key("action"), action_value=key("action_value"), local_value=key("chosen"))
    with pytest.raises(KeyError, match="The mixer reads"):
        loss(make_batch("vdn"))
    loss = make_loss("vdn")
    loss.set_keys(reward=key("reward"))
    with pytest.raises(ValueError, match=r"'team', 'reward'\) has shape \[2, 5, 3, 1\]"):
        loss(make_batch("vdn"))


def test_sac_can_step_an_optimizer_after_each_loss_in_turn():
    loss = make_loss("sac")
    parts = {"actor": loss.actor_network, "qvalue": loss.qvalue_network}
    optimizers = {f"loss_{name}": torch.optim.SGD(part.parameters(), 0.1) for name, part in parts.items()}
    before = loss(make_batch("sac"))
    for name, term in before.items():
        if name in optimizers:
            term.backward()
            optimizers[name].step()
    assert loss(make_batch("sac"))["loss_qvalue"] != before["loss_qvalue"]
    assert loss.target_entropy == -2


@pytest.mark.parametrize(("name", "shared"), [*[(name, False) for name in LOSSES], ("qmix", True)])
def test_captured_updates_match_and_leave_nothing_to_torch(name, shared):
    def program(wrap):
        loss = make_loss(name, shared=shared, masked=True)
        optimizer = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5)
        updater = None if name == "ppo" else SoftUpdate(loss, tau=0.05)

        @wrap
        def update(batch):
            terms = loss(batch)
            optimizer.zero_grad()
            total(terms).backward()
            optimizer.step()
            if updater is not None:
                updater.step()
            return terms.detach()

        for seed in range(10):
            batch = make_batch(name, seed)
            yield update(batch).to_dict(), batch.to_dict()
        yield snapshot(loss)

    assert replayed(program, at_least=4, rtol=1e-3).in_torch == {}
