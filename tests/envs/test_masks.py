"""A random action is never one that a mask forbids."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlrs.collectors import Collector
from rlrs.envs import (
    ExcludeTransform,
    GymEnv,
    GymWrapper,
    NoopResetEnv,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)
from rlrs.modules import EGreedyModule, QValueModule, RandomPolicy
from tests.envs.toys import general


def new_mask(space, rng):
    """A mask in the form that ``space.sample`` takes, and the space of such masks."""
    if isinstance(space, spaces.Discrete):
        mask = rng.integers(2, size=space.n, dtype=np.int8)
        mask[rng.integers(space.n)] = 1
        return mask, spaces.MultiBinary(int(space.n))
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(3, size=space.shape, dtype=np.int8), spaces.Box(0, 2, space.shape, np.int8)
    if isinstance(space, spaces.Dict):
        masks, kinds = zip(*[new_mask(part, rng) for part in space.values()], strict=True)
        return dict(zip(space, masks, strict=True)), spaces.Dict(dict(zip(space, kinds, strict=True)))
    masks, kinds = zip(*[new_mask(space[i], rng) for i in range(len(space))], strict=True)
    return masks, spaces.Tuple(kinds)


def allows(space, mask, action):
    if isinstance(space, spaces.Discrete):
        return mask[action - space.start] == 1
    if isinstance(space, spaces.MultiBinary):
        return ((mask == 2) | (mask == action)).all()
    names = space if isinstance(space, spaces.Dict) else range(len(space))
    return all(allows(space[name], mask[name], action[name]) for name in names)


class Strict(gymnasium.Env):
    """Has a new mask at every step, and raises at an action that it forbids."""

    def __init__(self, where, space=None, length=3, name="action_mask"):
        self.where, self.length, self.name, self.rng = where, length, name, np.random.default_rng(length)
        self.action_space = spaces.Discrete(5) if space is None else space
        masks = {name: new_mask(self.action_space, self.rng)[1]} if where == "observation" else {}
        self.observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), **masks)

    def observe(self):
        self.mask = new_mask(self.action_space, self.rng)[0]
        seen, given = {"x": np.zeros(1, np.float32)}, {self.name: self.mask}
        return (seen | given, {}) if self.where == "observation" else (seen, given)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe()

    def step(self, action):
        assert allows(self.action_space, self.mask, action)
        self.t += 1
        seen, info = self.observe()
        return seen, 0.0, self.t == self.length, False, info


WHERE = pytest.mark.parametrize("where", ["observation", "info"])


def vector(where, mode, space=None):
    return SyncVectorEnv([lambda n=n: Strict(where, space, n) for n in (2, 3)], autoreset_mode=mode)


@WHERE
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([3, 3]),
        spaces.MultiDiscrete([2, 4]),
        spaces.MultiDiscrete([[2, 3]]),
        spaces.MultiBinary(3),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(4)]),
        spaces.Dict(move=spaces.Discrete(4), fire=spaces.Discrete(3)),
    ],
    ids=str,
)
def test_every_discrete_space_obeys_gymnasiums_masks(where, categorical, space):
    for simulator in (Strict(where, space), vector(where, AutoresetMode.NEXT_STEP, space)):
        GymWrapper(simulator, categorical).rollout(12, break_when_any_done=False)


@WHERE
@pytest.mark.parametrize(
    "make",
    [
        lambda where: general(GymWrapper(Strict(where))),
        lambda where: TransformedEnv(GymWrapper(Strict(where)), ExcludeTransform("action_mask")),
        lambda where: SerialEnv(2, [lambda n=n: GymWrapper(Strict(where, length=n)) for n in (2, 3)]),
        lambda where: GymWrapper(vector(where, AutoresetMode.SAME_STEP)),
    ],
    ids=["general", "excluded", "serial", "same step"],
)
def test_every_source_of_random_actions_obeys_the_mask(where, make):
    env = make(where)
    for policy in (None, RandomPolicy(), RandomPolicy(env.action_spec)):
        env.rollout(12, policy, break_when_any_done=False)
    for _ in range(5):
        env.reset()
        env.rand_step()
    policy = lambda td: td.set("action", env.action_spec.zero())  # noqa: E731
    batches = list(Collector(env, policy, frames_per_batch=20, total_frames=40, init_random_frames=40))
    assert len(torch.cat(batches, -1)["action"].argmax(-1).unique()) > 2


@WHERE
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_dropped_steps_of_an_ended_member_obey_its_mask(where, mode):
    env = GymWrapper(
        SyncVectorEnv([lambda n=n: Strict(where, length=n) for n in (2, 12)], autoreset_mode=mode)
    )
    steps = env.rollout(20, break_when_all_done=True)
    assert steps["next", "done"].sum((1, 2)).tolist() == [11, 1]


def test_a_mask_in_info_comes_from_worker_processes():
    env = ParallelEnv(1, lambda: GymWrapper(Strict("info")))
    env.rollout(20, break_when_any_done=False)
    env.close()


@pytest.mark.parametrize("computed", [False, True])
def test_the_warm_up_uses_the_mask_that_the_policy_names(computed):
    key = "computed" if computed else "legal"
    policy = TensorDictSequential(
        TensorDictModule(lambda legal: (torch.rand(5), legal.bool()), ["legal"], ["action_value", key]),
        QValueModule("one_hot", action_mask_key=key),
    )
    env = GymWrapper(Strict("observation", name="legal"))
    list(Collector(env, policy, frames_per_batch=20, total_frames=40, init_random_frames=20))


@pytest.mark.parametrize("count", [0, 2])
def test_taxi_takes_only_legal_actions_and_keeps_its_keys(count):
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    env, bare = GymEnv(name, num_envs=count, categorical_action_encoding=True), gymnasium.make(name).unwrapped
    steps = env.rollout(60, break_when_any_done=False).reshape(-1)
    assert env.observation_keys == ["observation"]
    pairs = zip(steps["observation"].tolist(), steps["action"].tolist(), strict=True)
    assert all(bare.action_mask(state)[action] for state, action in pairs)


@WHERE
def test_the_random_steps_of_a_reset(where):
    env = TransformedEnv(GymWrapper(Strict(where, length=12), True), NoopResetEnv(8, random=False))
    assert env.rollout(40, break_when_any_done=False)["next", "done"].sum() == 10


def test_a_q_policy_and_its_exploration_take_gymnasiums_integers():
    env = GymWrapper(Strict("observation"), True)
    policy = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(1, 5), ["x"], ["action_value"]),
        QValueModule(spec=env.action_spec, action_mask_key="action_mask"),
        EGreedyModule(env.action_spec, 0.5, 0.5, action_mask_key="action_mask"),
    )
    steps = Collector(env, policy, frames_per_batch=200).next()
    assert steps["action_mask"].gather(-1, steps["action"][:, None]).all()


def test_allowed_actions_are_equally_likely_and_none_gives_the_first():
    env = GymWrapper(Strict("observation"), True)
    start = env.reset().set("action_mask", torch.tensor([0, 1, 0, 1, 1])).expand(3000).clone()
    torch.manual_seed(0)
    counts = env.rand_action(start)["action"].bincount()
    assert counts[[0, 2]].tolist() == [0, 0]
    assert (counts[[1, 3, 4]] - 1000).abs().max() < 100
    assert not env.rand_action(start.set("action_mask", torch.zeros(3000, 5)))["action"].any()


def test_a_mask_may_list_combinations_and_one_that_fits_nothing_warns():
    env = GymWrapper(Strict("info", spaces.MultiDiscrete([2, 3])), True)
    start = env.reset().set("action_mask", torch.tensor([[0, 0, 0], [0, 0, 1]]))
    assert env.rand_action(start)["action"].tolist() == [1, 2]
    for mask in (torch.ones(4), torch.tensor([0, -torch.inf, 0, 0, 0])):
        with pytest.warns(UserWarning, match="ignore the mask"):
            env.rand_action(start.set("action_mask", mask))
