"""Losses, estimators and buffers give a recurrent network what it would have had step by step."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs import objectives
from rlrs.collectors import Collector
from rlrs.collectors.utils import split_trajectories
from rlrs.data import LazyTensorStorage, PrioritizedSliceSampler, SliceSampler, TensorDictReplayBuffer
from rlrs.envs import BurnInTransform, RandomCropTensorDict
from rlrs.modules import (
    MLP,
    GRUModule,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
    recurrent_mode,
    set_recurrent_mode,
)
from rlrs.objectives import ClipPPOLoss, DDPGLoss, DQNLoss, SoftUpdate
from rlrs.objectives.value import GAE, TD0Estimator, VTrace
from tests.capture.twins import replayed, snapshot

from .plain import (
    KINDS,
    actor,
    advance,
    close,
    collected,
    core,
    critic,
    head,
    q_network,
    three_envs,
    tracked,
    unrolled,
)

every_kind = pytest.mark.parametrize("kind", KINDS)


def nudged(network):
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return network


def outputs(network, steps):
    """What the head of a ``critic`` or a ``q_network`` gives for the steps and their next observations."""
    return [network[1].module(features) for features in unrolled(network, steps)[:2]]


LAYOUTS = {
    "rows": lambda steps: steps,
    "flat": lambda steps: steps.reshape(-1),
    "shuffled": lambda steps: steps.reshape(-1)[torch.randperm(steps.numel())],
    "shuffled without ids": lambda steps: steps.exclude("collector").reshape(-1)[
        torch.randperm(steps.numel())
    ],
    "time first": lambda steps: steps.transpose(0, 1),
    "chunks": lambda steps: steps.reshape(3, 2, 5),
    "padded": split_trajectories,
}


@every_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ppos_first_ratio_is_one(kind, layout):
    policy = actor(kind, num_layers=2)
    steps = LAYOUTS[layout](collected(policy, batches=2))
    steps["advantage"] = torch.ones(*steps.shape, 1)
    loss = ClipPPOLoss(policy, None, critic_coeff=None, reduction="none", clip_epsilon=0.9)
    ratios = -loss(steps)["loss_objective"][steps.get(("collector", "mask"), ...)]
    close(ratios, torch.ones_like(ratios))
    assert recurrent_mode() is None


@every_kind
@pytest.mark.parametrize("layout", ["rows", "flat"])
@pytest.mark.parametrize("double", [False, True])
def test_dqn_has_the_loss_and_gradients_of_a_loop(kind, layout, double):
    network = q_network(kind)
    steps = collected(network, batches=2)
    loss = DQNLoss(nudged(network), double_dqn=double)
    SoftUpdate(loss, tau=0.1)
    (q, next_q), (_, target_q) = outputs(network, steps), outputs(nudged(loss.target_value_network), steps)
    best = target_q.gather(-1, (next_q if double else target_q).argmax(-1, keepdim=True))
    target = steps["next", "reward"] + 0.99 * best * ~steps["next", "terminated"]
    errors = (q.gather(-1, steps["action"][..., None]) - target.detach()).square()
    batch = LAYOUTS[layout](steps.clone())
    pair = loss(batch)["loss"], errors.mean()
    close(batch["td_error"].flatten(), errors.flatten())
    close(*(torch.autograd.grad(each, [*network.parameters()]) for each in pair))


def test_a_critics_memory_is_of_the_actions_that_were_taken():
    policy = TensorDictModule(nn.Linear(2, 1), ["observation"], ["action"])
    joined = TensorDictModule(lambda x, a: torch.cat([x, a], -1), ["observation", "action"], ["x"])
    value = TensorDictSequential(joined, core("gru", inputs=3, source="x"), head(1, "state_action_value"))
    steps = collected(None, 7)
    steps["action"] = torch.randn(3, 7, 1)
    loss = DDPGLoss(policy, value, delay_value=False)
    seen = joined(steps.clone()).set("next", joined(policy(steps["next"].clone())))
    next_q = value[2].module(unrolled(value, seen)[1])
    target = steps["next", "reward"] + 0.99 * next_q * ~steps["next", "terminated"]
    terms = loss(steps)
    close(terms["target_value"], target[..., 0])

    # The actor's own action is tried at each step, after those that were taken before it.
    values, tried = [], joined(policy(steps.clone()))["x"]
    state = None
    for first, taken, own in zip(
        steps["is_init"].flatten(), seen["x"].flatten(0, 1), tried.flatten(0, 1), strict=True
    ):
        state = None if first else state
        values.append(value[2].module(advance(value[1].gru, own, state)[0]))
        state = advance(value[1].gru, taken, state)[1]
    pair = terms["loss_actor"], -torch.stack(values).mean()
    close(*pair)
    close(*(torch.autograd.grad(each, [*policy.parameters()]) for each in pair))


def off_policy_networks(discrete):
    """An actor and a critic, each with a memory of its own."""
    if discrete:
        return actor(), TensorDictSequential(core("gru", "critic_"), head(3, "action_value", "critic_"))
    body = TensorDictSequential(
        core(),
        TensorDictModule(
            nn.Sequential(nn.Linear(5, 2), NormalParamExtractor()), ["features"], ["loc", "scale"]
        ),
    )
    value = TensorDictModule(MLP(6, 1, num_cells=[4]), ["critic_features", "action"], ["state_action_value"])
    return ProbabilisticActor(body, ["loc", "scale"], distribution_class=TanhNormal), TensorDictSequential(
        core("gru", "critic_"), value
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SACLoss", {"target_entropy": -1}),
        ("REDQLoss", {"num_qvalue_nets": 2, "target_entropy": -1}),
        ("TD3Loss", {"bounds": (-1, 1)}),
        ("DiscreteSACLoss", {"action_space": "categorical", "num_actions": 3}),
    ],
)
def test_other_losses_give_the_same_for_episodes_in_rows_and_end_to_end(name, options):
    policy, value = off_policy_networks("Discrete" in name)
    steps = collected(None, 6)
    steps["action"] = steps["action"] if "Discrete" in name else torch.rand(3, 6, 1)
    loss, results = getattr(objectives, name)(policy, value, **options), []
    SoftUpdate(loss, tau=0.1)
    for batch in (steps, steps.reshape(-1)):
        torch.manual_seed(1)
        terms = loss(batch.clone())
        results.append([terms["loss_actor"], terms["loss_qvalue"]])
    close(*results)
    sum(results[0]).backward()
    assert all(each.grad.any() for key, each in loss.named_parameters() if "weight_hh" in key)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CQLLoss", {}),
        ("CrossQLoss", {}),
        ("SACLoss", {"skip_done_states": True}),
    ],
)
def test_losses_that_take_rows_out_of_their_sequences_refuse_a_memory(name, options):
    with pytest.raises(NotImplementedError, match="out of their sequences"):
        getattr(objectives, name)(*off_policy_networks(False), **options)


@every_kind
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("way", ["plain", "shifted", "chunks", "time first", "flat", "target"])
def test_next_values_are_those_of_a_further_step(kind, stored, way):
    network = critic(kind, num_layers=2)
    steps = collected(TensorDictSequential(actor(), network) if stored else actor(), batches=2)
    value, next_value = outputs(nudged(network), steps)
    options = {"shifted": {"shifted": True}, "chunks": {"num_chunks": 2}, "time first": {"time_dim": 0}}
    estimator, batch, arguments = (
        GAE(gamma=0.9, lmbda=0, value_network=network, **options.get(way, {})),
        steps.clone(),
        {},
    )
    if way == "target":
        target = nudged(copy.deepcopy(network))
        next_value, arguments = outputs(target, steps)[1], {"target_params": TensorDict.from_module(target)}
    if way == "time first":
        batch.names = None
        batch = estimator(batch.transpose(0, 1)).transpose(0, 1)
    else:
        batch = estimator(batch.reshape(-1) if way == "flat" else batch, **arguments).reshape(steps.shape)
    close([batch["state_value"], batch["next", "state_value"]], [value, next_value])
    close(batch["value_target"], steps["next", "reward"] + 0.9 * next_value * ~steps["next", "terminated"])


def test_every_estimator_runs_over_sequences():
    policy, network = actor(), critic()
    steps = collected(policy, batches=2)
    target = steps["next", "reward"] + 0.9 * outputs(network, steps)[1] * ~steps["next", "terminated"]
    close(TD0Estimator(gamma=0.9, value_network=network).value_estimate(steps.clone()), target)
    # On the policy's own steps every ratio is 1, which makes V-trace a Monte Carlo return.
    estimators = (
        VTrace(gamma=0.9, actor_network=policy, value_network=network),
        GAE(gamma=0.9, lmbda=1, value_network=network),
    )
    close(*(each(steps.clone())["value_target"] for each in estimators))
    with pytest.raises(ValueError, match="Chunks along time"):
        GAE(gamma=0.9, lmbda=1, value_network=network, num_chunks=2)(steps[0])


class Own(nn.GRUCell):
    """A user's own module, which takes single steps whatever the mode."""

    def forward(self, observation, h, is_init):
        h = super().forward(observation.flatten(0, -2), None if h is None else (h * ~is_init).flatten(0, -2))
        return (h.view(*observation.shape[:-1], 5),) * 2


@pytest.mark.parametrize("shifted", [False, True])
def test_a_users_own_cell_steps_on_from_its_stored_state(shifted):
    cell = TensorDictModule(
        Own(2, 5), ["observation", "own", "is_init"], ["critic_features", ("next", "own")]
    )
    network = TensorDictSequential(cell, head(1, "state_value", "critic_"))
    steps = collected(TensorDictSequential(actor(), network))
    expected = [
        steps["state_value"],
        network(steps["next"].clone())["state_value"] * ~steps["next", "terminated"],
    ]
    GAE(gamma=0.9, lmbda=1, value_network=network, shifted=shifted)(steps)
    close([steps["state_value"], steps["next", "state_value"] * ~steps["next", "terminated"]], expected)


def test_torchrls_module_is_refused_unless_it_is_in_its_own_recurrent_mode():
    theirs = pytest.importorskip("torchrl.modules")
    ours = q_network()
    borrowed = theirs.LSTMModule(lstm=ours[0].lstm, in_keys=ours[0].in_keys, out_keys=ours[0].out_keys)
    network = TensorDictSequential(borrowed, ours[1], QValueModule(action_space="categorical"))
    steps, loss = collected(network, batches=2), DQNLoss(network, delay_value=False)
    with pytest.raises(TypeError, match="does not follow rlrs's recurrent mode"):
        loss(steps)
    with pytest.raises(TypeError, match="does not follow rlrs's recurrent mode"):
        BurnInTransform(network, 2)(steps)
    with theirs.set_recurrent_mode(True):
        close(loss(steps)["loss"], DQNLoss(ours, delay_value=False)(steps)["loss"])


def test_two_modules_with_one_state_are_refused():
    first, second = core("gru"), core("gru", inputs=5, source="features")
    network = TensorDictSequential(first, second, head(1, "state_value"))
    with pytest.raises(ValueError, match="keys of its own"):
        GAE(gamma=0.9, lmbda=1, value_network=network)(collected(None))
    with pytest.raises(ValueError, match="keys of its own"):
        collected(TensorDictSequential(core("gru"), actor("gru")))


def test_a_network_that_hides_its_state_is_refused():
    network = TensorDictSequential(*critic().module, selected_out_keys=["state_value"])
    with pytest.raises(ValueError, match="leave out"):
        GAE(gamma=0.9, lmbda=1, value_network=network)(collected(None))


def test_shifted_values_are_right_for_nested_keys():
    x, h = ("agents", "x"), ("agents", "h")
    module = KINDS["gru"](2, 5, in_keys=[x, h], out_keys=["features", ("next", *h)])
    network, steps = TensorDictSequential(module, head(1, "state_value")), collected(None)
    steps[x], steps["next", x] = steps["observation"], steps["next", "observation"]
    expected = outputs(network, steps)[0]
    close(GAE(gamma=0.9, lmbda=1, value_network=network, shifted=True)(steps)["state_value"], expected)


def test_a_head_that_reads_the_state_gets_it_at_every_step():
    reader = TensorDictModule(lambda h: h[..., 0, :], [("next", "h")], ["features"])
    plain = q_network("gru")
    steps = collected(plain)
    networks = plain, TensorDictSequential(plain[0], reader, *plain[1:])
    close(*(DQNLoss(each, delay_value=False)(steps)["loss"] for each in networks))


def filled(network, sampler, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(90, ndim=2), sampler=sampler, **options)
    list(Collector(three_envs(), network, frames_per_batch=30, total_frames=90, replay_buffer=buffer))
    return buffer


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"strict_length": False},
        {"strict_length": False, "pad_output": True},
        {"strict_length": False, "output_layout": "batch_time"},
        {"across_episodes": True},
    ],
)
@pytest.mark.parametrize("n_step", [1, 3])
def test_slices_are_valued_as_their_episodes_were(layout, n_step):
    network = q_network()
    options = {"n_step": n_step, "gamma": 0.99} if n_step > 1 else {}
    batch = filled(network, SliceSampler(slice_len=5, **layout), **options).sample(40)
    loss = DQNLoss(network, delay_value=False)
    loss(batch)
    batch = batch[batch.get(("collector", "mask"), ...)].reshape(-1)
    next_q = network(batch["next"].clone())["chosen_action_value"] * ~batch["next", "terminated"]
    discount = 0.99 ** batch.get("steps_to_next_obs", torch.ones(batch.shape)).reshape(-1, 1)
    close(
        batch["td_error"],
        (batch["chosen_action_value"] - batch["next", "reward"] - discount * next_q).square(),
    )


def test_n_step_targets_use_the_networks_own_state_as_far_as_the_slice_goes():
    network = q_network()
    sampler = SliceSampler(slice_len=7, output_layout="batch_time")
    batch = filled(network, sampler, n_step=2, gamma=0.99).sample(14)
    q = outputs(nudged(network), batch)[0]
    DQNLoss(network, delay_value=False)(batch)
    target = batch["next", "reward"][:, :5] + 0.99**2 * q[:, 2:].amax(-1, keepdim=True)
    close(batch["td_error"][:, :5], (q.gather(-1, batch["action"][..., None])[:, :5] - target).square())


@every_kind
def test_burn_in_leaves_what_the_whole_sequence_would_have_given(kind):
    network = q_network(kind, num_layers=2)
    steps = collected(network, batches=2)
    before, expected = steps.clone(), unrolled(nudged(network), steps)[0]
    for burn_in in (1, 2, 4):
        for given in (steps, steps.transpose(0, 1)):
            kept = BurnInTransform(network, burn_in)(given)
            assert not kept.requires_grad
            with set_recurrent_mode(True):
                features = network(kept)["features"]
            close(features if given is steps else features.transpose(0, 1), expected[:, burn_in:])
    assert (steps == before).all()
    for bad in (steps[0], steps[:, :4]):
        with pytest.raises(ValueError, match="batch_time"):
            BurnInTransform(network, 4)(bad)
    with pytest.raises(RuntimeError, match="not in an environment"):
        tracked().append_transform(BurnInTransform(network, 1)).rollout(2)


def test_burn_in_equals_torchrls():
    modules, envs = pytest.importorskip("torchrl.modules"), pytest.importorskip("torchrl.envs")
    ours = core("gru")
    theirs = modules.GRUModule(
        gru=ours.gru, in_keys=ours.in_keys, out_keys=ours.out_keys, default_recurrent_mode=True
    )
    steps = TensorDict(observation=torch.randn(3, 6, 2), h=torch.randn(3, 6, 1, 5), batch_size=[3, 6])
    steps["is_init"] = torch.zeros(3, 6, 1, dtype=torch.bool)
    close(BurnInTransform([ours], 2)(steps).to_dict(), envs.BurnInTransform([theirs], 2)(steps).to_dict())


@pytest.mark.parametrize("slices", [{"slice_len": 6, "output_layout": "batch_time"}, {"num_slices": 4}])
def test_stored_state_burn_in_and_prioritized_slices_combine(slices):
    network = q_network()
    sampler = PrioritizedSliceSampler(90, alpha=1.0, beta=1.0, eps=0.0, across_episodes=True, **slices)
    buffer = filled(network, sampler)
    rows = buffer[:]
    buffer.append_transform(BurnInTransform(nudged(network), 2))
    assert network.training
    batch, info = buffer.sample(24, return_info=True)
    DQNLoss(network, delay_value=False)(batch)
    index = info["index"].reshape(4, 6)
    whole = rows[index]
    q, next_q = (each[:, 2:] for each in outputs(network, whole))
    target = batch["next", "reward"] + 0.99 * next_q.amax(-1, keepdim=True) * ~batch["next", "terminated"]
    errors = (q.gather(-1, batch["action"][..., None]) - target).detach().square()
    close(batch["td_error"], errors)

    buffer.update_priority(torch.arange(90), 1e-12)
    buffer.update_slice_priority(batch, errors, eta=0.5)
    priorities = dict(zip(index[:, 0].tolist(), (errors.amax(1) + errors.mean(1)).flatten() / 2, strict=True))
    drawn = [buffer.sample(24) for _ in range(5)]
    firsts, weights = (
        torch.cat([each[key][:, 0] for each in drawn]) for key in ("slice_index", "priority_weight")
    )
    products = weights * torch.stack([priorities[first] for first in firsts.tolist()])
    assert len(firsts.unique()) > 1
    close(products / products[0], torch.ones(20))

    buffer[batch["index"]] = batch.exclude("td_error")
    assert set(buffer.storage[:].keys()) <= set(rows.keys())


def test_crops_are_windows_at_every_place_that_the_mask_allows():
    steps = TensorDict(t=torch.arange(6).expand(200, 6), batch_size=[200, 6], names=[None, "time"])
    steps["mask"] = steps["t"] < torch.tensor([4, 6]).repeat(100)[:, None]
    for crop, last_starts in [
        (RandomCropTensorDict(3), (3, 3)),
        (RandomCropTensorDict(3, mask_key="mask"), (1, 3)),
    ]:
        windows = crop(steps)
        assert windows.names == [None, "time"]
        assert (windows["t"].diff() == 1).all()
        for row, last in enumerate(last_starts):
            assert windows["t"][row::2, 0].unique().tolist() == list(range(last + 1))
    assert (RandomCropTensorDict(2, sample_dim=-2)(steps.transpose(0, 1))["t"].diff(dim=0) == 1).all()
    with pytest.raises(RuntimeError, match="only 4 steps"):
        RandomCropTensorDict(5, mask_key="mask")(steps)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_recurrent_update_is_replayed_wherever_episodes_end(algorithm):
    def program(wrap):
        policy = actor("gru") if algorithm == "ppo" else q_network()
        loss = ClipPPOLoss(policy, critic()) if algorithm == "ppo" else DQNLoss(policy, delay_value=False)
        burn_in, optimizer = BurnInTransform(policy, 1), torch.optim.SGD(loss.parameters(), 0.01)
        steps = collected(policy, 20, capture_policy=False)

        @wrap
        def update(batch):
            terms = loss(burn_in(batch) if algorithm == "dqn" else batch)
            optimizer.zero_grad()
            sum(value for key, value in terms.items() if key.startswith("loss")).backward()
            optimizer.step()

        for t in range(7):
            update(steps[:, t : t + 3].clone())
            yield snapshot(loss)

    assert not replayed(program, at_least=3).in_torch


def test_a_replay_follows_the_mode_and_the_weights():
    def program(wrap):
        module, steps = core(), collected(None, 3)
        features = wrap(torch.no_grad()(lambda batch: module(batch.copy())["features"]))
        for call in range(16):
            if call == 12:
                module.lstm.weight_hh_l0 = nn.Parameter(torch.randn(20, 5))
            with set_recurrent_mode(call % 3 == 0):
                yield features(steps)

    replayed(program, at_least=4)


@pytest.mark.long
def test_a_recurrent_loss_compiles_as_one_graph():
    network = q_network("gru", python_based=True)
    steps, loss = collected(network, 3, 2), DQNLoss(nudged(network), delay_value=False)
    close(torch.compile(loss, fullgraph=True, backend="eager")(steps.clone())["loss"], loss(steps)["loss"])
    torch.compiler.reset()


@pytest.mark.parametrize("memory", ["shared", "own keys", "the actor's keys"])
def test_a_critic_that_would_start_from_the_actors_state_is_warned_of(memory, recwarn):
    trunk = GRUModule(3, 4, in_key="observation", out_key="features")
    head = TensorDictModule(torch.nn.Linear(4, 2), ["features"], ["logits"])
    actor = ProbabilisticActor(
        TensorDictSequential(trunk, head), in_keys=["logits"], distribution_class=OneHotCategorical
    )
    if memory != "shared":
        state = "critic_h" if memory == "own keys" else "recurrent_state"
        trunk = GRUModule(3, 4, in_keys=["observation", state], out_keys=["features", ("next", state)])
    ClipPPOLoss(actor, TensorDictSequential(trunk, ValueOperator(torch.nn.Linear(4, 1), ["features"])))
    warned = any("the actor's state 'recurrent_state'" in str(each.message) for each in recwarn)
    assert warned == (memory == "the actor's keys")
