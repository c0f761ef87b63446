import copy
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.data import Bounded, Categorical, Composite, Unbounded
from rlrs.envs import (
    Compose,
    EnvBase,
    GymEnv,
    GymWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from tests.envs.toys import Counter, Walk, assert_same, cartpole, counter, general, seeded_rollout


def test_a_users_environment_gets_its_flags_shapes_and_own_copies():
    env = Walk()
    check_env_specs(env)
    data = env.rollout(5, actions=torch.ones(5, 1), break_when_any_done=False)
    assert data["position"].flatten().tolist() == [0, 1, 2, 0, 1]
    assert data["next", "reward"].tolist() == [[1], [2], [3], [1], [2]]
    assert data["next", "terminated"].flatten().tolist() == [False, False, True, False, False]
    assert data.names == ["time"]


def test_a_users_environment_may_use_common_private_names_and_truncate_without_a_spec():
    class Timed(Walk):
        def __init__(self):
            super().__init__()
            self._make_specs()
            self._ended = self._cached = self._store = False

        def _make_specs(self):
            self.reward_spec = Unbounded((1,))

        def _step(self, tensordict):
            out = super()._step(tensordict)
            return out.update({"truncated": out.pop("done"), "terminated": False})

    assert Timed().rollout(9)["next", "done"].flatten().tolist() == [False, False, True]


def test_step_and_maybe_reset_keeps_the_final_observation():
    env = counter(1)
    step, following = env.step_and_maybe_reset(env.rand_action(env.reset()).set("note", torch.ones(())))
    assert step["next", "observation"].tolist() == [1, 1]
    assert step["next", "done"].item()
    assert following["observation"].tolist() == [2, 0]
    assert set(following.keys()) == {"observation", "done", "terminated", "truncated", "note"}


class Recurrent(nn.Module):
    def forward(self, observation, hidden):
        hidden = observation[..., :1] + (0 if hidden is None else hidden)
        return (hidden > 0).float() * torch.tensor([1.0, -1.0]), hidden


def policies():
    torch.manual_seed(1)
    body = TensorDictModule(nn.Linear(4, 8), ["observation"], [("inner", "features")])
    head = TensorDictModule(nn.Linear(8, 2), [("inner", "features")], ["action"])
    return {
        "random": None,
        "network": nn.Linear(4, 2),
        "sequence": TensorDictSequential(body, head),
        "dict": TensorDictModule(
            lambda x: {"action": x[..., :2], "y": x.sum(-1)}, ["observation"], ["y", "action"]
        ),
        "recurrent": TensorDictModule(Recurrent(), ["observation", "hidden"], ["action", ("next", "hidden")]),
        "new": lambda td: TensorDict(action=td["observation"][..., :2].bfloat16(), batch_size=td.batch_size),
        "overwrites": lambda td: td.update(
            {"observation": -td["observation"], "action": td["observation"][..., :2]}
        ),
    }


@pytest.mark.parametrize("name", list(policies()))
@pytest.mark.parametrize("make", [cartpole, lambda: SerialEnv(2, cartpole)])
def test_both_loops_give_the_same_steps(name, make):
    env = make()
    assert env._has_arrays()
    data = seeded_rollout(env, 40, policies()[name])
    assert_same(data, seeded_rollout(general(make()), 40, policies()[name]))
    assert data["next", "done"].any()


@pytest.mark.parametrize("name", ["network", "sequence", "new"])
def test_a_policys_rollout_equals_torchrl(name):
    theirs = pytest.importorskip("torchrl.envs").GymEnv("Pendulum-v1", max_episode_steps=7)
    body = TensorDictModule(nn.Linear(3, 8), ["observation"], ["features"])
    policy = {
        "network": nn.Linear(3, 1),
        "sequence": TensorDictSequential(body, TensorDictModule(nn.Linear(8, 1), ["features"], ["action"])),
        "new": lambda td: TensorDict(action=td["observation"][2:]),
    }[name]
    data = seeded_rollout(GymEnv("Pendulum-v1", max_episode_steps=7), 20, policy)
    assert_same(data, seeded_rollout(theirs, 20, policy))
    assert data["action"].requires_grad == (name != "new")


def test_a_modules_hooks_run_even_when_added_late():
    policy, calls = policies()["sequence"], []

    def add_hook(env, td):
        if not policy[1]._forward_hooks:
            policy[1].register_forward_hook(lambda *args: calls.append(1))

    cartpole().rollout(4, policy, add_hook)
    assert len(calls) == 3


def test_a_subclass_that_redefines_a_step_is_stepped_through_it():
    class Doubled(GymWrapper):
        def _step(self, tensordict):
            out = super()._step(tensordict)
            return out.set("reward", out["reward"] * 2)

    for env in (Doubled(Counter(), True), TransformedEnv(Doubled(Counter(), True), StepCounter())):
        assert env.rollout(2, actions=[1, 2])["next", "reward"].flatten().tolist() == [2, 4]


def test_a_rollout_that_may_stop_early_allocates_only_what_it_takes():
    data = counter(2500).rollout(10**12)
    assert data["next", "observation"][:, 1].tolist() == list(range(1, 2501))


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_rollout_options(wrap):
    env = wrap(counter(9))
    first = env.rollout(2, set_truncated=True, tensordict=TensorDict(note=5))
    assert first["next", "truncated"].flatten().tolist() == first["next", "done"].flatten().tolist() == [0, 1]
    assert first["note"].tolist() == [5, 5]
    out = env.rollout(2)
    more = env.rollout(2, auto_reset=False, tensordict=env.step_mdp(out[-1]), out=out)
    assert more is out
    assert out["observation"][:, 1].tolist() == [2, 3]


@pytest.mark.parametrize("make", [counter, Walk])
def test_break_when_all_done_repeats_an_ended_environments_last_step(make):
    env = SerialEnv(2, make, create_env_kwargs=[{"length": 2}, {"length": 4}])
    data = env.rollout(9, break_when_all_done=True)
    assert data["next", "done"].squeeze(-1).tolist() == [[0, 1, 1, 1], [0, 0, 0, 1]]
    assert_same(data[0, 3], data[0, 1])
    assert env.steps == [2, 4]


class Stateless(EnvBase):
    """Takes any batch size, and keeps its state in the TensorDict."""

    batch_locked = False

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(x=Unbounded(()))
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Bounded(-1, 1, (1,))

    def _reset(self, tensordict):
        size = () if tensordict is None else tensordict.batch_size
        return TensorDict(x=torch.ones(size), batch_size=size)

    def _step(self, tensordict):
        x = tensordict["x"] + tensordict["action"].squeeze(-1)
        return TensorDict(x=x, reward=-x, batch_size=tensordict.batch_size)

    def _set_seed(self, seed):
        pass


def test_a_stateless_environment_takes_any_batch_and_passes_gradients():
    env, policy = (
        TransformedEnv(Stateless(), Compose(StepCounter(2), RewardSum())),
        nn.Parameter(torch.zeros(1)),
    )
    data = env.rollout(
        3,
        lambda td: td.set("action", policy.expand(5, 1)),
        tensordict=TensorDict(batch_size=[5]),
        break_when_any_done=False,
    )
    assert data["next", "step_count"][0].flatten().tolist() == [1, 2, 1]
    data["next", "reward"].sum().backward()
    assert policy.grad.item() == -5 * (1 + 2 + 1)
    batch = SerialEnv(2, Stateless).rollout(3, actions=torch.ones(3, 2, 1))
    assert batch["next", "x"].tolist() == [[2, 3, 4]] * 2


class Team(EnvBase):
    """Two agents, with their rewards and flags in a group of a larger batch size."""

    def __init__(self):
        super().__init__()

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(2,)))

        self.observation_spec = group(t=Unbounded((2, 1)))
        self.action_spec = group(action=Bounded(-1, 1, (2, 1)))
        self.reward_spec = group(reward=Unbounded((2, 1)))
        self.done_spec = group(done=Categorical(2, (2, 1), dtype=torch.bool))

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        t = tensordict["agents", "t"] + 1
        return TensorDict(agents=TensorDict(t=t, reward=t, done=t >= 2, batch_size=[2]))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("make", [Team, lambda: SerialEnv(1, Team)])
def test_nested_keys_reset_and_keep_their_batch_size(make):
    env = TransformedEnv(make(), Compose(StepCounter(), RewardSum()))
    check_env_specs(env)
    data = env.rollout(3, break_when_any_done=False).reshape(-1)
    assert data["agents"].batch_size == (3, 2)
    assert data["next", "agents", "episode_reward"][:, 0, 0].tolist() == [1, 3, 1]
    assert ("agents", "reward") not in data.keys(True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Composite(position=Unbounded((2,))), "shape"),
        (Composite(position=Unbounded((1,), dtype=torch.float64)), "dtype"),
        (Composite(position=Bounded(5, 6, (1,))), "outside"),
        (Composite(place=Unbounded((1,))), "Only in the specs.*place.*Only in the step.*position"),
    ],
)
def test_check_env_specs_names_the_disagreement(spec, message):
    env = Walk()
    env.observation_spec = spec
    with pytest.raises(AssertionError, match=message):
        check_env_specs(env, seed=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_alone(duplicate):
    env = TransformedEnv(GymEnv("Pendulum-v1"), Compose(StepCounter(3), RewardSum()))
    expected, twin = seeded_rollout(env, 5), duplicate(env)
    assert twin.transform[1].parent.base_env is twin.base_env is not env.base_env
    assert_same(seeded_rollout(twin, 5), expected)


def test_mistakes_get_clear_errors():
    env = cartpole()
    with pytest.raises(KeyError, match="wrote no tensor at 'action'"):
        env.rollout(2, lambda td: td.set("act", td["observation"]))
    with pytest.raises(TypeError, match="returned Tensor"):
        env.rollout(2, lambda td: td["observation"])
    with pytest.raises(RuntimeError, match="batch size"):
        env.step(TensorDict(batch_size=[3]))
    with pytest.raises(ValueError, match="max_steps"):
        env.rollout(0)
    with pytest.raises(RuntimeError, match="add_truncated_keys"):
        Walk().rollout(2, set_truncated=True)
    assert Walk().add_truncated_keys().rollout(2, set_truncated=True)["next", "truncated"][-1]
    with pytest.raises(ValueError, match="batch size"):
        SerialEnv(2, cartpole).action_spec = Bounded(0, 1, (3,))
