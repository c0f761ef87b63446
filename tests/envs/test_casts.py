"""No value changes between a simulator and a batch, except from float64 to float32."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

from rlrs.data import Unbounded
from rlrs.envs import DMControlWrapper, GymEnv, GymWrapper, ParallelEnv, SerialEnv
from tests.envs.toys import Walk, general

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
INTEGERS = spaces.Box(-9, 9, (1,), np.int32)


class Fixed(gymnasium.Env):
    """Every step returns what it was built with."""

    def __init__(self, space=INTEGERS, seen=None, reward=0.0, terminated=False, acts=INTEGERS, first=None):
        self.observation_space, self.action_space = space, acts
        self.zero = np.zeros(space.shape, space.dtype)
        self.first = self.zero if first is None else first
        self.outcome = self.zero if seen is None else seen, reward, terminated, False, {}

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        self.action = action
        return self.outcome


def in_turn(**options):
    spec = gymnasium.envs.registration.EnvSpec("Fixed-v0", lambda: Fixed(**options), disable_env_checker=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(gymnasium.registry, spec.id, spec)
        return GymEnv(spec.id, num_envs=2)


WAYS = pytest.mark.parametrize(
    "make",
    [
        lambda **options: GymWrapper(Fixed(**options)),
        lambda **options: general(GymWrapper(Fixed(**options), frame_skip=1)),
        lambda **options: SerialEnv(2, lambda: GymWrapper(Fixed(**options))),
        in_turn,
    ],
    ids=["single", "general", "serial", "vector"],
)


@WAYS
@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("observation", {"seen": np.array([0.75])}),
        ("observation", {"first": np.array([0.75])}),
        ("observation", {"seen": np.array([2**40])}),
        ("observation", {"seen": [np.nan]}),
        ("observation", {"space": spaces.Box(0, 255, (1,), np.uint8), "seen": np.array([-1])}),
        ("observation", {"space": spaces.Discrete(3), "seen": 0.75}),
        ("observation", {"space": spaces.MultiDiscrete([3], np.int8), "seen": np.array([257])}),
        ("observation", {"space": spaces.MultiBinary(1), "seen": [0.5]}),
        ("reward", {"reward": 2**24 + 1}),
        ("reward", {"reward": None}),
        ("terminated", {"terminated": 0.5}),
    ],
)
def test_a_simulators_value_that_would_change_is_refused(make, key, options):
    with pytest.raises(ValueError, match=key):
        make(**options).rollout(2)


@WAYS
def test_a_value_that_stays_the_same_may_have_any_type(make):
    for seen, reward, ends in [
        (np.array([3.0]), 2, 1),
        ([3], np.float16(2), 1.0),
        ((3,), np.array([2]), True),
    ]:
        after = make(seen=seen, reward=reward, terminated=ends).rollout(2)["next"]
        assert after["observation"].dtype == torch.int32
        assert [after[key].unique().item() for key in ("observation", "reward", "done")] == [3, 2, True]
    assert not make(terminated=None).rollout(2)["next", "done"].any()


@WAYS
@pytest.mark.parametrize(
    ("space", "action"), [(INTEGERS, 0.75), (INTEGERS, 2**40), (spaces.MultiBinary(1), 0.5)]
)
def test_an_action_that_would_change_is_refused(make, space, action):
    env = make(acts=space)
    env.rollout(1, actions=[torch.ones(env.action_spec.shape)])
    with pytest.raises(ValueError, match="action"):
        env.rollout(1, actions=[torch.full(env.action_spec.shape, action)])


def test_observations_follow_the_rule_for_every_pair_of_dtypes():
    dtypes = [np.dtype(code) for code in ("?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8")]
    numbers = [0, 1, -1, 200, 0.75, 0.1, 2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63 + 1, np.inf]
    for target in dtypes:
        bounds = (0, 1) if target.kind != "f" else (-np.inf, np.inf)
        simulator = Fixed(spaces.Box(*bounds, (1,), target))
        env = GymWrapper(simulator)
        stored = env.observation_spec["observation"].zero().numpy().dtype
        for source, number in itertools.product(dtypes, numbers):
            with np.errstate(all="ignore"):
                simulator.first = np.array([number]).astype(source)
                expected = simulator.first.astype(stored).item()
            if expected == simulator.first.item() or (source, stored) == (np.float64, np.float32):
                assert env.reset()["observation"].item() == expected
            else:
                with pytest.raises(ValueError, match="observation"):
                    env.reset()


@pytest.mark.parametrize("final", [False, True])
def test_what_a_sync_vector_env_would_wrap_around_is_refused(final):
    make = lambda: Fixed(seen=np.array([2**40]), terminated=final)  # noqa: E731
    with pytest.raises(ValueError, match="observation"):
        GymWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)).rollout(1)


class Misdeclared(Walk):
    def __init__(self):
        super().__init__()
        self.observation_spec["position"] = Unbounded((1,), dtype=torch.int32)


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_a_batchs_shared_memory_changes_no_value(kind):
    env = kind(1, Misdeclared)
    assert env.rollout(1, actions=[torch.ones(1, 1)])["next", "position"].item() == 1
    with pytest.raises((ValueError, RuntimeError), match=r"'position' got 0\.75"):
        env.rollout(1, actions=[torch.full((1, 1), 0.75)])
    env.close()


def test_a_batch_reads_scores_as_a_single_environment_does():
    env = SerialEnv(1, lambda: GymWrapper(Fixed(acts=spaces.MultiDiscrete([2, 3]))))
    env.step(env.reset().update(TensorDict(action=[[0.1, 0.2, 0.3, 0.5, 0.4]], batch_size=1)))
    assert env.action[0].tolist() == [1, 1]


def test_a_column_does_not_round_later_actions_to_the_first_ones_dtype():
    with pytest.raises(ValueError, match=r"'action' got 0\.75"):
        GymEnv("Pendulum-v1").rollout(2, actions=[[0], [0.75]])


@pytest.mark.parametrize("wrong", ["observation", "reward", "action"])
def test_dm_control_follows_the_rule(wrong):
    dm_env = pytest.importorskip("dm_env")
    values = {"observation": 1.0, "reward": 1.0, "action": 1.0}

    class Whole(dm_env.Environment):
        observation_spec = reward_spec = action_spec = lambda self: dm_env.specs.Array((), np.int32)

        def reset(self):
            return dm_env.restart(0)

        def step(self, action):
            return dm_env.transition(values["reward"], values["observation"])

    env = DMControlWrapper(Whole())
    assert env.rollout(1, actions=[values["action"]])["next", "reward"].tolist() == [[1]]
    values[wrong] = 0.75
    with pytest.raises(ValueError, match=wrong):
        env.rollout(1, actions=[values["action"]])
