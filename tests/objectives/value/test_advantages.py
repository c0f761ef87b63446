import inspect
import math
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_skip_existing,
)
from torch import nn
from torch.testing import assert_close

from rlrs.objectives import value as ours

NAMES = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]
OUTPUTS = ["advantage", "value_target", "state_value", ("next", "state_value")]
every_estimator = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("torchrl.objectives.value")


@pytest.fixture
def critic():
    torch.manual_seed(0)
    return TensorDictModule(
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), ["obs"], ["state_value"]
    )


def actor():
    torch.manual_seed(1)
    return ProbabilisticTensorDictSequential(
        TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["obs"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"], ["action"], distribution_class=torch.distributions.Normal
        ),
    )


def build(name, network, package=ours, **options):
    options |= {"lmbda": 0.8} if name in ("GAE", "TDLambdaEstimator") else {}
    options |= {"actor_network": actor()} if name == "VTrace" else {}
    return getattr(package, name)(gamma=0.9, value_network=network, **options)


def rollout(*shape):
    """Consecutive steps, of which several are truncated and several terminated."""
    torch.manual_seed(2)
    done = torch.rand(*shape, 1) < 0.3
    terminated = done & (torch.rand(*shape, 1) < 0.5)
    observations = torch.randn(*shape[:-1], shape[-1] + 1, 3)
    following = torch.where(done, torch.randn(*shape, 3), observations[..., 1:, :])
    after = {"obs": following, "done": done, "terminated": terminated, "truncated": done & ~terminated}
    after["reward"] = torch.randn(*shape, 1)
    batch = TensorDict({"obs": observations[..., :-1, :], "next": after}, shape)
    batch["action_log_prob"] = -0.5 - torch.rand(*shape, 1)
    # TorchRL scores the actor's own choice, not the stored action, so the two are made the same.
    batch["action"] = actor().get_dist(batch.copy()).mean.detach()
    return batch


def assert_same(got, expected, keys=OUTPUTS):
    for key in keys:
        assert_close(
            got[key], expected[key], rtol=1e-4, atol=1e-5, msg=lambda text, key=key: f"{key}: {text}"
        )


@every_estimator
def test_parameters_and_keys_are_those_of_torchrl(theirs, name, critic):
    def defaults(package):
        return {
            p.name: p.default for p in inspect.signature(getattr(package, name).__init__).parameters.values()
        }

    assert defaults(theirs).items() <= defaults(ours).items()
    got, expected = build(name, critic), build(name, critic, theirs)
    assert vars(got.tensor_keys) == vars(expected.tensor_keys)
    assert got.in_keys[: len(expected.in_keys)] == expected.in_keys
    assert got.out_keys == expected.out_keys
    assert got.state_dict().keys() == expected.state_dict().keys()


@every_estimator
@pytest.mark.parametrize(
    "variant", ["plain", "flat", "average", "n-step", "chunks", "params", "nan", "time first"]
)
def test_agrees_with_torchrl(theirs, name, critic, variant):
    batch, options, call = rollout(*([12] if variant == "flat" else [4, 12])), {}, {}
    if variant == "average":
        options = {{"GAE": "average_gae", "VTrace": "average_adv"}.get(name, "average_rewards"): True}
    elif variant == "n-step":
        batch["steps_to_next_obs"] = torch.randint(1, 4, (4, 12))
    elif variant == "chunks":
        options = {"num_chunks": 3}
    elif variant == "params":
        params = TensorDict.from_module(critic).detach()
        call = {"params": params * 2, "target_params": params * 3}
    elif variant == "nan":
        batch["next", "obs"][batch["next", "done"].squeeze(-1)] = math.nan
    elif variant == "time first":
        batch.names = ["time", None]
    got = build(name, critic, **options)(batch.clone(), **call)
    expected = build(name, critic, theirs, **options)(batch.clone(), **call)
    assert_same(got, expected, [*OUTPUTS[: 2 if variant == "nan" else 4], ("next", "reward")])
    assert set(expected.keys(True, True)) <= set(got.keys(True, True)) <= {*batch.keys(True, True), *OUTPUTS}


@pytest.mark.parametrize("name", NAMES[:4])
def test_value_estimate_agrees_with_torchrl(theirs, name, critic):
    got, expected = (
        build(name, critic, package).value_estimate(rollout(4, 12)) for package in (ours, theirs)
    )
    assert_close(got, expected)
    assert not got.requires_grad


@every_estimator
def test_value_estimate_uses_the_next_value_it_is_given(name, critic):
    batch = build(name, critic)(rollout(4, 12))
    batch["next", "state_value"] += 1
    got = build(name, critic).value_estimate(batch, next_value=batch["next", "state_value"])
    assert_close(got, build(name, None)(batch)["value_target"])


@pytest.mark.parametrize(("name", "option"), [("GAE", "average_gae"), ("VTrace", "average_adv")])
def test_a_lone_advantage_is_standardised_to_zero(name, option, critic):
    assert build(name, critic, **{option: True})(rollout(1))["advantage"].tolist() == [[0]]


@pytest.mark.parametrize("options", [{"auto_reset_env": True}, {"average_gae": True}, {"time_dim": 0}])
def test_gae_with_padding_agrees_with_torchrl(theirs, critic, options):
    batch, results = rollout(4, 12), []
    batch["mask"] = torch.arange(12) < torch.tensor([[12], [7], [1], [9]])
    batch["next", "reward"][~batch["mask"]] = math.nan
    for package in (ours, theirs):
        estimator = build("GAE", critic, package, **options)
        estimator.set_keys(valid="mask")
        results.append(estimator(batch.clone()))
    assert_same(*results)


@every_estimator
@pytest.mark.parametrize("variant", ["plain", "flat", "time first", "n-step"])
def test_shifted_uses_the_true_final_observation_in_one_call(name, critic, variant):
    batch = rollout(*([30] if variant == "flat" else [4, 12]))
    if variant == "time first":
        batch = batch.transpose(0, 1).refine_names("time", None)
    elif variant == "n-step":
        batch["steps_to_next_obs"] = torch.full((4, 12), 2)
        batch["next", "obs"] = torch.randn(4, 12, 3)
    assert batch["next", "truncated"].sum() > 2
    expected, calls = build(name, critic)(batch.clone()), []
    critic.module.register_forward_hook(lambda *_: calls.append(1))
    got = build(name, critic, shifted=True)(batch)
    assert_same(got, expected, OUTPUTS[:3])
    assert got["shifted_valid"].all()
    assert len(calls) == 1


def test_shifted_runs_a_recurrent_network_as_torchrl_does_with_room_to_spare(theirs):
    network = TensorDictModule(lambda obs: obs.cumsum(-2).mean(-1, keepdim=True), ["obs"], ["state_value"])
    results = [
        build("GAE", network, p, shifted=True, shifted_budget=12)(rollout(4, 12)) for p in (ours, theirs)
    ]
    assert_same(*results)


@every_estimator
def test_differentiable_reaches_inputs_as_in_torchrl_and_never_parameters(theirs, name, critic):
    gradients = []
    for package in (ours, theirs):
        batch = rollout(4, 12)
        inputs = [batch[key].requires_grad_() for key in ("obs", ("next", "reward"))]
        assert not build(name, critic, package)(batch.copy())["advantage"].requires_grad
        estimator = build(name, critic, package, differentiable=True)
        estimator(batch)["advantage"].square().sum().backward()
        assert all(
            p.grad is None and p.requires_grad for p in [*critic.parameters(), *estimator.parameters()]
        )
        gradients.append([x.grad for x in inputs[name == "VTrace" :]])
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "context", "kept"),
    [(True, False, True), (False, True, False), (None, True, True), (None, False, False)],
)
@pytest.mark.parametrize("shifted", [False, True])
def test_skip_existing_keeps_stored_values(critic, option, context, kept, shifted):
    batch = rollout(4, 12)
    batch["state_value"], batch["next", "state_value"] = torch.ones(2, 4, 12, 1)
    with set_skip_existing(context):
        build("GAE", critic, skip_existing=option, shifted=shifted)(batch)
    assert (batch["state_value"] == 1).all() == kept


@every_estimator
@pytest.mark.parametrize("shifted", [False, True])
def test_nested_keys(name, critic, shifted):
    batch = rollout(4, 12)
    expected = build(name, critic)(batch.clone())
    renamed = {key: ("team", key) for key in ("reward", "done", "terminated")}
    for key in renamed:
        batch.rename_key_(("next", key), ("next", "team", key))
    batch["team", "obs"], batch["next", "team", "obs"] = batch["obs"], batch["next", "obs"]
    estimator = build(
        name, TensorDictModule(critic.module, [("team", "obs")], [("team", "v")]), shifted=shifted
    )
    estimator.set_keys(value=("team", "v"), advantage=("team", "a"), value_target="target", **renamed)
    estimator(batch)
    assert_close([batch["team", "a"], batch["target"]], [expected["advantage"], expected["value_target"]])


@pytest.mark.parametrize(
    ("terminated", "targets"), [(True, [14.25, 1.75, 1.5, 1]), (False, [14.25, 14.25, 26.5, 51])]
)
def test_steps_to_next_obs_sets_the_discount(terminated, targets):
    done = torch.tensor([[False], [True], [True], [True]])
    after = {
        "reward": torch.tensor([[1.75], [1.75], [1.5], [1]]),
        "done": done,
        "terminated": done & terminated,
    }
    batch = TensorDict({"steps_to_next_obs": torch.tensor([3, 3, 2, 1]), "next": after}, [4])
    estimator = ours.TD0Estimator(gamma=0.5, value_network=None)
    assert estimator.value_estimate(batch, next_value=torch.full((4, 1), 100.0)).flatten().tolist() == targets


def test_vtrace_scores_the_stored_action(critic):
    batch = rollout(4, 12)
    batch["action"] = torch.randn(4, 12, 1)
    batch["action_log_prob"] = actor().get_dist(batch.copy()).log_prob(batch["action"]).detach()
    # On the policy's own actions every ratio is 1, whatever the ceilings, and V-trace is TD(1).
    got = build("VTrace", critic, rho_thresh=9.0, c_thresh=9.0)(batch.clone())
    assert_same(got, build("TD1Estimator", critic)(batch), ["value_target"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("GAE", {"shifted": True, "average_gae": True}),
        ("GAE", {"skip_existing": False, "differentiable": True}),
    ],
)
def test_compiles_to_one_graph(name, critic, options):
    torch._dynamo.reset()
    estimator, batch = build(name, critic, **options), rollout(4, 12)
    batch["obs"].requires_grad_()
    got = torch.compile(estimator, fullgraph=True, backend="eager")(batch.clone())
    assert_same(got, estimator(batch))


def test_tensors_may_be_passed_by_name(critic):
    batch = rollout(4, 12)
    following = {f"next_{key}": batch["next", key] for key in ("obs", "reward", "done", "terminated")}
    advantage, _ = build("GAE", critic)(obs=batch["obs"], **following)
    assert_close(advantage, build("GAE", critic)(batch)["advantage"])


@every_estimator
def test_values_from_autocast_are_promoted(name, critic):
    with torch.autocast("cpu", torch.bfloat16):
        batch = build(name, critic)(rollout(4, 12))
    assert (batch["state_value"].dtype, batch["advantage"].dtype) == (torch.bfloat16, torch.float32)


@every_estimator
def test_survives_pickling(name, critic):
    estimator = build(name, critic)
    assert_same(pickle.loads(pickle.dumps(estimator))(rollout(4, 12)), estimator(rollout(4, 12)))


@every_estimator
def test_bad_batches_are_refused(name, critic):
    batch = build(name, critic)(rollout(4, 4))
    with pytest.raises(KeyError, match=r"needs the entry \('next', 'reward'\)"):
        build(name, critic)(batch.exclude(("next", "reward")))
    with pytest.raises(RuntimeError, match="batch size is"):
        build(name, critic)(batch[0, 0])
    with pytest.raises(ValueError, match="shape"):
        build(name, None)(batch.set("state_value", torch.ones(4, 4)))


def test_bad_options_are_refused(critic):
    with pytest.raises(NotImplementedError, match="group_key"):
        build("GAE", critic, group_key="task")
    with pytest.raises(NotImplementedError, match="set_keys"):
        build("GAE", critic, value_key="v")
    with pytest.raises(ValueError, match="num_chunks"):
        build("GAE", critic, num_chunks=0)
    with pytest.raises(KeyError, match="out_keys"):
        build("GAE", critic).set_keys(value="v")
    with pytest.raises(KeyError, match="rewards is not a key"):
        build("GAE", critic).set_keys(rewards="r")
