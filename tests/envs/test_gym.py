import copy
import pickle
import sys
import warnings

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

from rlrs.envs import (
    GymEnv,
    GymWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    gym_backend,
    set_gym_backend,
)
from tests.envs.toys import Copied, Counter, assert_same, counter, general, seeded_rollout


@pytest.mark.parametrize(("name", "steps"), [("CartPole-v1", 150), ("Pendulum-v1", 210), ("ALE/Pong-v5", 20)])
def test_rollout_equals_the_bare_simulator(name, steps):
    atari = name.startswith("ALE") and pytest.importorskip("ale_py")
    env = GymEnv(name, categorical_action_encoding=True, frame_skip=4 if atari else 1)
    data, key = seeded_rollout(env, steps), "pixels" if atari else "observation"
    bare = gymnasium.make(name)
    bare.reset(seed=3)
    observation, _ = bare.reset()
    for step in data:
        np.testing.assert_array_equal(step[key], observation)
        observation, reward, terminated, truncated, _ = bare.step(step["action"].numpy()[()])
        np.testing.assert_array_equal(step["next", key], observation)
        assert step["next", "reward"].item() == np.float32(reward)
        flags = [step["next", flag].item() for flag in ("terminated", "truncated", "done")]
        assert flags == [terminated, truncated, terminated or truncated]
        if terminated or truncated:
            observation, _ = bare.reset()
    assert atari or data["next", "done"].any()


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("CartPole-v1", {}), ("Pendulum-v1", {"frame_skip": 3}), ("FrozenLake-v1", {}), ("ALE/Pong-v5", {})],
)
def test_rollout_equals_torchrl(name, options, categorical):
    their_env = pytest.importorskip("torchrl.envs").GymEnv
    ours, theirs = (
        make(name, categorical_action_encoding=categorical, **options) for make in (GymEnv, their_env)
    )
    data = seeded_rollout(ours, 5 if name.startswith("ALE") else 70)
    expected = seeded_rollout(theirs, len(data), actions=data["action"])
    assert_same(data, expected)
    assert data.names == expected.names
    assert_same(ours.fake_tensordict(), theirs.fake_tensordict())
    assert name.startswith("ALE") or ours.set_seed(7) == theirs.set_seed(7)


def test_reset_takes_the_simulators_own_seed():
    expected, _ = gymnasium.make("CartPole-v1").reset(seed=5)
    np.testing.assert_array_equal(GymEnv("CartPole-v1").reset(seed=5)["observation"], expected)


@pytest.mark.parametrize("wrap", [lambda env: env, general])
def test_steps_differ_when_the_simulator_reuses_its_array(wrap):
    data = wrap(counter(3)).rollout(5, break_when_any_done=False)
    assert data["observation"].tolist() == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1]]
    assert data["next", "observation"].tolist() == [[1, 1], [1, 2], [1, 3], [2, 1], [2, 2]]


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    data = GymWrapper(Counter(5), True, frame_skip=2).rollout(9, actions=torch.full((9,), 2))
    assert data["next", "reward"].flatten().tolist() == [4, 4, 2]
    assert data["next", "observation"][:, 1].tolist() == [2, 4, 5]


@pytest.mark.parametrize("pixels_only", [False, True])
def test_from_pixels_adds_the_rendered_frames(pixels_only):
    env = GymWrapper(Counter(), from_pixels=True, pixels_only=pixels_only)
    check_env_specs(env)
    data = env.rollout(4)
    assert ("observation" in data) != pixels_only
    assert torch.equal(data["next", "pixels"][-1], torch.from_numpy(env.render()))
    assert len(data["pixels"][:, 0, 0, 0].unique()) == 4


class Echo(gymnasium.Env):
    """Observes its last action, which it checks against its space."""

    def __init__(self, space):
        self.action_space, self.observation_space = space, spaces.Dict(echo=space)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return {"echo": action}, 0.0, False, False, {}


SPACES = [
    spaces.Box(-1, 2, (2, 3)),
    spaces.Box(-1, 2, ()),
    spaces.Box(0, 9, (2,), np.int32),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([3, 3]),
    spaces.MultiDiscrete([2, 5], start=[1, -1]),
    spaces.MultiDiscrete([[2, 3]]),
    spaces.MultiDiscrete([[2, 3], [4, 2]], np.int8),
    spaces.MultiBinary(3),
    spaces.MultiBinary((2, 2)),
    spaces.Tuple([spaces.Discrete(3)] * 2),
    spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    spaces.Dict(a=spaces.Discrete(2), b=spaces.Dict(c=spaces.Box(0, 1, (1,)), d=spaces.MultiBinary(2))),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("vector", [False, True])
def test_every_space_makes_the_round_trip(space, categorical, vector):
    env = GymWrapper(SyncVectorEnv([lambda: Echo(space)] * 2) if vector else Echo(space), categorical)
    check_env_specs(env)
    data = env.rollout(6)
    actions = data.select(*env.action_keys).exclude("next")
    sent = actions if isinstance(space, spaces.Dict) else actions["action"]
    assert (data["next", "echo"] == sent).all()


def makers():
    return [lambda: Counter(2), lambda: Counter(3, truncates=True), lambda: Counter(6)]


def step_index_policy(td):
    return td.set("action", td["observation"][..., 1].long() % 3)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("wrap", [lambda env: env, general, lambda env: TransformedEnv(env, StepCounter(4))])
def test_every_autoreset_mode_gives_the_same_transitions(mode, wrap):
    separate = SerialEnv(3, [lambda make=make: GymWrapper(make(), True) for make in makers()])
    expected = wrap(separate).rollout(14, step_index_policy, break_when_any_done=False)
    env = wrap(GymWrapper(SyncVectorEnv(makers(), autoreset_mode=mode, copy=False), True))
    data = env.rollout(14, step_index_policy, break_when_any_done=False)
    assert_same(data, expected)
    # No step leads from a final observation to a reset one.
    assert (data["next", "observation"] - data["observation"] == torch.tensor([0, 1])).all()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_an_asynchronous_vector_env_gives_them_too(mode):
    each = [lambda: Copied(2), lambda: Copied(3, truncates=True)]
    envs = SyncVectorEnv(each, autoreset_mode=mode), AsyncVectorEnv(each, autoreset_mode=mode, context="fork")
    assert_same(*[seeded_rollout(GymWrapper(env), 14) for env in envs])
    envs[1].close()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_refuses_a_step_from_a_final_observation(mode):
    env = GymWrapper(SyncVectorEnv(makers(), autoreset_mode=mode))
    assert env.rollout(9, break_when_all_done=True)["next", "observation"][:, -1, 1].tolist() == [2, 3, 6]
    assert env.rollout(9).shape == (3, 2)
    with pytest.raises(RuntimeError, match=r"environments \[0\] have ended"):
        env.rand_step()


def test_a_vector_env_that_cannot_reset_one_episode_is_refused():
    with pytest.raises(NotImplementedError, match="vectorization_mode"):
        GymWrapper(gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point"))


@pytest.mark.parametrize("wrap", [lambda env: env, general], ids=["fast", "general"])
@pytest.mark.parametrize(
    "make",
    [
        lambda **kwargs: GymEnv("CartPole-v1", **kwargs),
        lambda **kwargs: GymEnv("CartPole-v1", num_envs=3, **kwargs),
        lambda **kwargs: SerialEnv(3, lambda: GymEnv("CartPole-v1", **kwargs)),
        lambda **kwargs: SerialEnv(3, lambda: GymEnv("CartPole-v1", **kwargs), use_buffers=False),
    ],
)
def test_a_one_hot_environment_takes_indices(make, wrap):
    def policy(td):
        return td.set("action", (td["observation"][..., 2] > 0).long())

    each = [wrap(make(categorical_action_encoding=indices)) for indices in (False, True)]
    assert_same(*[seeded_rollout(env, 6, policy=policy) for env in each])


def test_num_envs_makes_a_batch():
    env = GymEnv("CartPole-v1", num_envs=3)
    check_env_specs(env)
    assert len(seeded_rollout(env, 2)["observation"][:, 0, 0].unique()) == 3
    assert env.action_spec_unbatched.shape == (2,)


@pytest.mark.parametrize(
    ("env", "action", "message"),
    [
        (lambda: GymEnv("CartPole-v1"), torch.tensor(1.0), "categorical_action_encoding=True"),
        (lambda: GymEnv("CartPole-v1"), torch.tensor(2), "options are 0 to 1"),
        (lambda: GymEnv("CartPole-v1", num_envs=2), torch.tensor([0, 1]), "categorical_action_encoding=True"),
        (counter, torch.tensor([0, 1, 0]), "categorical_action_encoding=False"),
        (counter, torch.tensor(0.7), "whole number"),
        (lambda: GymEnv("Pendulum-v1"), torch.zeros(2), r"shape \[2\]"),
        (lambda: SerialEnv(2, counter), torch.tensor([0.7, 1]), "whole number"),
        (lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1")), torch.tensor([0, 1]), r"shape \[2\]"),
    ],
)
def test_a_wrong_action_is_refused(env, action, message):
    env = env()
    with pytest.raises(ValueError, match=message):
        env.step(env.reset().set("action", action))


def test_gym_stands_for_gymnasium(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    with warnings.catch_warnings(), set_gym_backend(lambda: gymnasium):
        warnings.filterwarnings("error", "The backend")
        assert GymEnv("CartPole-v1", backend="gym").env_name in GymEnv.available_envs
        assert gym_backend("spaces") is gymnasium.spaces
    monkeypatch.setitem(sys.modules, "gym", gymnasium)
    with pytest.warns(UserWarning, match="old Gym"):
        set_gym_backend("gym")


def test_bad_arguments_name_themselves():
    with set_gym_backend("gymnasium"), pytest.raises(NotImplementedError, match="'jym'"):
        set_gym_backend("jym")
    with pytest.raises(ValueError, match="frame_skip"):
        GymEnv("CartPole-v1", frame_skip=0)
    with pytest.raises(TypeError, match="GymEnv"):
        GymWrapper("CartPole-v1")
    with pytest.raises(NotImplementedError, match="Sequence"):
        GymWrapper(Echo(spaces.Sequence(spaces.Discrete(3))))
    with pytest.raises(KeyError, match="action"):
        counter().step(TensorDict())


@pytest.mark.parametrize("space", ["observation_space", "action_space"])
@pytest.mark.parametrize("name", ["reward", "done", "next"])
def test_a_space_may_not_take_the_name_of_another_entry(space, name):
    env = gymnasium.make("Pendulum-v1")
    setattr(env, space, gymnasium.spaces.Dict({name: getattr(env, space)}))
    with pytest.raises(ValueError, match=f"'{name}'.*names of other entries"):
        GymWrapper(env)


def test_a_policy_may_write_a_flag_in_place():
    def policy(td):
        td["truncated"].fill_(True)
        return td.set("action", torch.zeros(1))

    env = GymEnv("Pendulum-v1")
    steps = env.rollout(5, policy)
    assert steps["truncated"].all()
    assert not steps["next", "truncated"].any()
    assert not env.rollout(5)["truncated"].any()


@pytest.mark.parametrize("mode", [None, *gymnasium.vector.AutoresetMode])
def test_a_pickle_without_the_attributes_that_the_first_release_lacked_works(mode):
    vector = {"num_envs": 2, "vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    env = GymWrapper(gymnasium.make_vec("CartPole-v1", **vector) if mode else gymnasium.make("CartPole-v1"))
    old = copy.deepcopy(env)
    for name in ("_rewards", "_has_one_reward", "_mask_keys", "_latest"):
        delattr(old, name)
    for name in ("_wrappers", "_casting") if mode else ():
        delattr(old._vector, name)
    # Protocol 2 spells a class as two lines.
    pickled = cloudpickle.dumps(old, 2)
    for name in (b"Vector", b"CopyFinal"):
        pickled = pickled.replace(b"libs._vector\n" + name, b"libs.gym\n_" + name)
    runs = []
    for each in (env, pickle.loads(pickled)):
        each.set_seed(0)
        torch.manual_seed(0)
        runs.append(each.rollout(60, break_when_any_done=False))
    assert (runs[0] == runs[1]).all()
